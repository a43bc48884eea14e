"""Removing everything that daemons have made in a database.

An application's own storages stay whole. The records of the targets go last, so an uninstall that is
interrupted can be run again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from more_itertools import chunked, map_reduce

from materializer.client.view_storage import form_of, rows_filter
from materializer.errors import ViewError
from materializer.into.purging import purge_fields, still_owned
from materializer.into.record import Record, read_records
from materializer.records import TARGETS, VIEWS
from materializer.records.heartbeats import members
from materializer.targets.ownership import give_up
from materializer.views.declared import name_of_id
from storage.log import COLLECTIONS, CONSUMERS, LOGS, collection_uuid, list_indexes, tombstones_of
from storage.server.driver import Database, Document, bookkeeping, find, list_collections
from storage.server.indexes import drop_index
from storage.values.form import GENERATION, NO_ID, WRITTEN_AS_A_ROW

_OWN_PREFIX = "materializer."
_NUMBERS = ("_key", "_seq", "_ord", GENERATION)


@dataclass(frozen=True)
class Installation:
    """What there is to remove."""

    views: Sequence[str]
    targets: dict[str, int]
    """The collections that views wrote, each with its number of documents."""
    taken_over: Sequence[str]
    """Former targets that an application has written through its storage. They stay as they are."""
    collections: Sequence[str]
    """The bookkeeping."""
    fields: Sequence[Record]
    """What views keep by `into`. Those of a removed view are the application's again, and are not here."""

    def __bool__(self) -> bool:
        return bool(self.targets or self.collections)


async def survey(db: Database) -> Installation:
    """Raises while a daemon runs."""
    if alive := [member["_id"] for member in await members(db) if member["alive"]]:
        raise ViewError(
            f"The daemon {alive[0]} is running, and would make it all again.",
            f"Stop every daemon of {db.name!r} first. Nothing was removed.",
            code="refused",
        )
    existing, logs = set(await db.list_collection_names()), bookkeeping(db, LOGS)
    records = await find(
        bookkeeping(db, TARGETS), {}, projection=["target", "form", "partition", "partition_field"]
    )
    written = {record["target"] for record in records}
    # A view in generations has a log only to keep applications out, so any row of that log is theirs.
    reserved = [
        f"{record['_id']}/head"
        for record in records
        if record["form"] == "generations"
        and not await bookkeeping(db, record["target"]).find_one(form_of(record).rows(), {"_id": 1})
    ]
    of_applications = set(await logs.distinct("collection", {"derived": False, "_id": {"$nin": reserved}}))
    targets = sorted(written - of_applications)
    others = set(await bookkeeping(db, COLLECTIONS).distinct("_id")).difference(targets)
    shared = [] if others or not written else [LOGS, COLLECTIONS, CONSUMERS]
    own = {name for name in existing if name.startswith(_OWN_PREFIX)}
    declared = await find(bookkeeping(db, VIEWS), {})
    by_name = {name_of_id(each["_id"]): each for each in declared}
    keeping = await read_records(db, {"_id": {"$in": list(by_name)}})
    return Installation(
        sorted(name_of_id(each["_id"]) for each in declared),
        {
            name: await db[name].estimated_document_count()
            for name in targets
            if name in existing and await _has_been_a_target(db, name)
        },
        sorted(written & of_applications),
        sorted(own | existing.intersection([*shared, *map(tombstones_of, targets)])),
        [left for each in keeping if (left := still_owned(each, by_name[each.view], db.name))],
    )


async def uninstall(db: Database, *, purge: bool) -> None:
    """Remove the bookkeeping. With `purge` the rows and owned fields go too, and targets that views made."""
    for record in (await survey(db)).fields if purge else ():
        await purge_fields(db, record)
    found = await survey(db)
    await bookkeeping(db, VIEWS).drop()  # a daemon that starts now finds nothing to do
    records = map_reduce(await find(bookkeeping(db, TARGETS), {}), lambda record: record["target"])
    for owner in {record["owner"] for target in found.taken_over for record in records[target]} - {None}:
        await give_up(db, owner)
    for target in sorted(records.keys() - set(found.taken_over)):
        is_own = any(record.get("own_uuid") for record in records[target]) and await _is_known(db, target)
        await _forget_logs(db, target)  # readers must not get an `as_of` for what is left
        if target in found.targets and purge:
            await _purge(db, target, was_made_by_a_view=is_own)
        elif target in found.targets:
            await _keep_rows(db, target, records[target])
    for name in sorted(found.collections, key=lambda name: name == TARGETS):
        await bookkeeping(db, name).drop()


async def _forget_logs(db: Database, target: str) -> None:
    heads = await find(bookkeeping(db, LOGS), {"collection": target}, projection=["_id"])
    for some in chunked((head["_id"].partition("/")[0] for head in heads), 500):
        of_logs = {"$or": [{"_id": {"$gt": f"{log}/", "$lt": f"{log}0"}} for log in some]}
        for name in (CONSUMERS, LOGS):
            await bookkeeping(db, name).delete_many(of_logs)
    await bookkeeping(db, COLLECTIONS).delete_one({"_id": target})


async def _has_been_a_target(db: Database, target: str) -> bool:
    """False if the collection was dropped, and the application has since made its own of that name."""
    return await _is_known(db, target) or bool(
        await bookkeeping(db, target).find_one(WRITTEN_AS_A_ROW, {"_id": 1})
    )


async def _is_known(db: Database, target: str) -> bool:
    """Whether this very collection is one that a view has opened."""
    uuid = collection_uuid((await list_collections(db, [target])).get(target))
    of_records = {"target": target, "$or": [{"uuid": uuid}, {"own_uuid": uuid}]}
    return uuid is not None and bool(
        await bookkeeping(db, TARGETS).find_one(of_records, {"_id": 1})
        or await bookkeeping(db, LOGS).find_one({"collection": target, "uuids.0": uuid}, {"_id": 1})
    )


async def _purge(db: Database, target: str, *, was_made_by_a_view: bool) -> None:
    rows = bookkeeping(db, target)
    if was_made_by_a_view and await rows.find_one({"$nor": [WRITTEN_AS_A_ROW]}, {"_id": 1}) is None:
        await rows.drop()
        return
    if not await _is_sharded(db, target):
        await _drop_own_indexes(db, target)
    await rows.delete_many(WRITTEN_AS_A_ROW)


async def _keep_rows(db: Database, target: str, records: Sequence[Document]) -> None:
    """`_kid`, `_kpf` and `_json` stay wherever they hold a value of the row itself."""
    rows, is_sharded = bookkeeping(db, target), await _is_sharded(db, target)
    if current := [rows_filter(record) for record in records if record["form"] == "generations"]:
        await rows.delete_many({**WRITTEN_AS_A_ROW, GENERATION: {"$exists": True}, "$nor": current})
    if not is_sharded:
        await _drop_own_indexes(db, target)
    await rows.update_many({"_kid": NO_ID}, {"$unset": {"_kid": ""}})
    unwanted = [name for name in _NUMBERS if not (is_sharded and name == "_key")]
    await rows.update_many(WRITTEN_AS_A_ROW, {"$unset": dict.fromkeys(unwanted, "")})


async def _is_sharded(db: Database, target: str) -> bool:
    """Then `_key` may be its shard key, and any of the daemon's indexes may be the one that this needs."""
    return bool((await db.command("collStats", target)).get("sharded"))


async def _drop_own_indexes(db: Database, target: str) -> None:
    for index in await list_indexes(db, target):
        if not index["key"].keys().isdisjoint(_NUMBERS):
            await drop_index(db, target, index["name"])
