"""Dropping the hidden collections that no view needs any more."""

import re
from collections.abc import Container, Iterable
from datetime import UTC, datetime, timedelta

from bson import ObjectId

from materializer.records import BUILDS, LEASES, SCRATCH, TABLES
from materializer.records.table_names import Origin, origin_of, owner_of_view
from storage.log import collection_uuid
from storage.server.driver import CODEC, Database, bookkeeping, find

_SCRATCH_LIFE = timedelta(days=1)


async def drop_tables(db: Database, view: str, term: int, keep: str | None) -> None:
    """Drop a view's tables, but not those whose names start with `keep`.

    Nor those of a later term, so that a daemon that has lost the view cannot harm its successor.
    """
    names = await db.list_collection_names(filter=_starting(f"{TABLES}.{owner_of_view(view)}"), nameOnly=True)
    await _drop(db, (name for name in names if _is_by(name, term) and not name.startswith(f"{keep}.")))


async def drop_partials(db: Database, view: str, term: int, keep: Container[str | None] = ()) -> None:
    """Drop what the server has filled for a view up to this term, except the UUIDs to `keep`."""
    found = await partials(db, view)
    await _drop(db, (name for name, uuid in found.items() if _is_by(name, term) and uuid not in keep))


async def partials(db: Database, view: str | None = None) -> dict[str, str | None]:
    """The UUIDs, by name, of the collections that the server is filling or has left, for one view or all."""
    command = {"listCollections": 1, "filter": _starting(f"{BUILDS}.{owner_of_view(view) if view else ''}")}
    found = await (await db.cursor_command(command, codec_options=CODEC)).to_list()
    return {info["name"]: collection_uuid(info) for info in found}


async def drop_old_scratch(db: Database) -> None:
    """Drop the copies of a client that was killed. Their names have the time at which they were begun."""
    names = await db.list_collection_names(filter=_starting(f"{SCRATCH}."), nameOnly=True)
    newest = f"{SCRATCH}.{ObjectId.from_datetime(datetime.now(UTC) - _SCRATCH_LIFE)}"
    await _drop(db, (name for name in names if name < newest))


async def drop_orphans(db: Database) -> None:
    """Drop the collections of views with no lease, and what the server went on filling for an ended claim."""
    tables = await db.list_collection_names(filter=_starting(f"{TABLES}."), nameOnly=True)
    found = dict.fromkeys(tables) | await partials(db)
    if not found:
        return
    leases = await find(bookkeeping(db, LEASES), {}, projection={"term": 1, "checkpoint.fill.uuids": 1})
    terms = {owner_of_view(lease["_id"]): lease["term"] for lease in leases}
    fills = (lease.get("checkpoint", {}).get("fill") or {} for lease in leases)
    resumable = {uuid for fill in fills for uuid in fill.get("uuids", {}).values()}

    def is_orphan(name: str, origin: Origin) -> bool:
        if origin.owner not in terms:
            return True
        return name.startswith(BUILDS) and origin.term < terms[origin.owner] and found[name] not in resumable

    await _drop(db, (name for name in found if (origin := origin_of(name)) and is_orphan(name, origin)))


def _is_by(name: str, last_term: int) -> bool:
    origin = origin_of(name)
    return origin is not None and origin.term <= last_term


def _starting(start: str) -> dict[str, object]:
    return {"name": {"$regex": f"^{re.escape(start)}"}}


async def _drop(db: Database, names: Iterable[str]) -> None:
    for name in names:
        await bookkeeping(db, name).drop()
