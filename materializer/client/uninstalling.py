"""Removing everything that daemons have made in a database.

An application's own storages stay whole. The records of the targets go last, so an uninstall that is
interrupted can be run again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from more_itertools import chunked, map_reduce

from materializer.client.view_storage import form_of, rows_filter
from materializer.errors import ViewError
from materializer.into.purging import purge_fields
from materializer.into.record import Record, read_records
from materializer.records import TARGETS, VIEWS
from materializer.records.heartbeats import members
from materializer.views.definition import name_of_id
from storage.log import COLLECTIONS, CONSUMERS, LOGS, list_indexes, tombstones_of
from storage.server.driver import Database, Document, bookkeeping, find
from storage.server.indexes import drop_index
from storage.values.form import GENERATION, NO_ID

_OWN_PREFIX = "materializer."
_NUMBERS = ("_key", "_seq", "_ord", GENERATION)
_OF_A_ROW = {"_key": {"$exists": True}}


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
    records = await find(bookkeeping(db, TARGETS), {}, projection=["target", "form"])
    written = {record["target"] for record in records}
    # A view in generations has a log only to keep applications out.
    reserved = [f"{record['_id']}/head" for record in records if record["form"] == "generations"]
    of_applications = set(await logs.distinct("collection", {"derived": False, "_id": {"$nin": reserved}}))
    targets = sorted(written - of_applications)
    others = set(await bookkeeping(db, COLLECTIONS).distinct("_id")).difference(targets)
    shared = [] if others or not written else [LOGS, COLLECTIONS, CONSUMERS]
    own = {name for name in existing if name.startswith(_OWN_PREFIX)}
    declared = await find(bookkeeping(db, VIEWS), {}, projection=["_id", "into"])
    keeping = [name_of_id(each["_id"]) for each in declared if each.get("into")]
    return Installation(
        sorted(name_of_id(each["_id"]) for each in declared),
        {name: await db[name].estimated_document_count() for name in targets if name in existing},
        sorted(written & of_applications),
        sorted(own | existing.intersection([*shared, *map(tombstones_of, targets)])),
        await read_records(db, {"_id": {"$in": keeping}}),
    )


async def uninstall(db: Database, *, purge: bool) -> None:
    """Remove the bookkeeping. With `purge` the rows and owned fields go too, and the emptied targets."""
    for record in (await survey(db)).fields if purge else ():
        await purge_fields(db, record)
    found = await survey(db)
    await bookkeeping(db, VIEWS).drop()  # a daemon that starts now finds nothing to do
    records = map_reduce(await find(bookkeeping(db, TARGETS), {}), lambda record: record["target"])
    for target in sorted(records.keys() - set(found.taken_over)):
        await _forget_logs(db, target)  # readers must not get an `as_of` for what is left
        await (_purge(db, target) if purge else _keep_rows(db, target, records[target]))
    for name in sorted(found.collections, key=lambda name: name == TARGETS):
        await bookkeeping(db, name).drop()


async def _forget_logs(db: Database, target: str) -> None:
    heads = await find(bookkeeping(db, LOGS), {"collection": target}, projection=["_id"])
    for some in chunked((head["_id"].partition("/")[0] for head in heads), 500):
        of_logs = {"$or": [{"_id": {"$gt": f"{log}/", "$lt": f"{log}0"}} for log in some]}
        for name in (CONSUMERS, LOGS):
            await bookkeeping(db, name).delete_many(of_logs)
    await bookkeeping(db, COLLECTIONS).delete_one({"_id": target})


async def _purge(db: Database, target: str) -> None:
    rows = bookkeeping(db, target)
    if await rows.find_one({"$nor": [_OF_A_ROW]}, {"_id": 1}) is None:
        await rows.drop()
    else:
        await rows.delete_many(_OF_A_ROW)
        await _drop_own_indexes(db, target)


async def _keep_rows(db: Database, target: str, records: Sequence[Document]) -> None:
    """`_kid`, `_kpf` and `_json` stay wherever they hold a value of the row itself."""
    rows = bookkeeping(db, target)
    for record in (each for each in records if each["form"] == "generations"):
        others = {"$exists": True, "$ne": rows_filter(record)[GENERATION]}
        await rows.delete_many({**form_of(record).scope, GENERATION: others})
    await _drop_own_indexes(db, target)
    await rows.update_many({"_kid": NO_ID}, {"$unset": {"_kid": ""}})
    await rows.update_many(_OF_A_ROW, {"$unset": dict.fromkeys(_NUMBERS, "")})


async def _drop_own_indexes(db: Database, target: str) -> None:
    for index in await list_indexes(db, target):
        if not index["key"].keys().isdisjoint(_NUMBERS):
            await drop_index(db, target, index["name"])
