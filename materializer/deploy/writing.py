"""Writing all that one `apply` changes in one transaction, so that daemons see it at one cut."""

from collections.abc import Sequence
from typing import Any

import bson
from pymongo import DeleteMany, DeleteOne, ReadPreference, UpdateOne
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from materializer.client.declaring import as_stored, replacement_by
from materializer.deploy import sets
from materializer.deploy.changes import Change
from materializer.into.purging import forget_fields_given_up
from materializer.records import SETS, VIEWS
from materializer.targets.ownership import give_up
from storage.server.driver import CODEC, MAJORITY, Database, bookkeeping, list_collections

_MOST_BYTES = 16_000_000
"""A transaction has to fit in the server's cache, and this fits in the smallest."""
_NAMESPACE_EXISTS = 48


def too_large(edits: Sequence[Change]) -> str | None:
    """Say so if these new and edited views are too much for one transaction."""
    size = sum(len(bson.encode(each.new or {}, codec_options=CODEC)) for each in edits)
    if size <= _MOST_BYTES:
        return None
    return (
        f"The new and edited views have {size:,} bytes, and one transaction takes at most {_MOST_BYTES:,}. "
        "Nothing was written. Apply them in parts, without splitting a chain or a group."
    )


async def write(db: Database, changes: Sequence[Change], set_name: str | None, *, prunes: bool) -> None:
    """Declare the files' views and delete the removed ones. The views must have been checked."""
    removed = [change.name for change in changes if change.action == "remove"]
    writes = _writes(db, changes, removed, set_name, prunes)
    await _create(db, list(writes))
    for name in removed:
        await forget_fields_given_up(db, name)

    async def send(session: Any) -> None:
        for collection, statements in writes.items():
            await bookkeeping(db, collection).bulk_write(statements, session=session)

    async with db.client.start_session() as session:
        await session.with_transaction(send, ReadConcern("local"), MAJORITY, ReadPreference.PRIMARY)
    for name in removed:
        await give_up(db, name)  # a daemon would too, but none may be running


def _writes(
    db: Database, changes: Sequence[Change], removed: list[str], set_name: str | None, prunes: bool
) -> dict[str, list[Any]]:
    """The statements for each collection that has any."""
    declared = [change.file.definition for change in changes if change.file]
    of_views: list[Any] = [DeleteOne({"_id": name}) for name in removed]
    of_views += [
        UpdateOne({"_id": each["_id"]}, replacement_by(as_stored(db, each)), upsert=True) for each in declared
    ]
    of_sets: list[Any] = [DeleteMany({"_id.view": {"$in": removed}})] if removed else []
    if set_name:
        of_sets += [sets.enrolment(set_name, each) for each in declared]
        of_sets += [sets.keeping_only(set_name, [each["_id"] for each in declared])] if prunes else []
    return {name: statements for name, statements in {VIEWS: of_views, SETS: of_sets}.items() if statements}


async def _create(db: Database, names: list[str]) -> None:
    """Create the collections that are missing, which a transaction across shards cannot do."""
    for name in sorted(set(names) - (await list_collections(db, names)).keys()):
        try:
            await db.command({"create": name, "writeConcern": MAJORITY.document})
        except OperationFailure as error:
            if error.code != _NAMESPACE_EXISTS:
                raise
