"""Running a view's own pipeline at a cluster time, on the collections of whichever database it names.

No command reads two databases. So a pipeline that joins a source database with the rows of views runs on
copies of all its inputs, which the server makes in the daemon's database and which are dropped afterwards.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from bson import ObjectId, Timestamp
from pymongo import IndexModel
from pymongo.errors import OperationFailure

from materializer.client.snapshots import read_at, read_with
from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.pipeline.stages import Pipeline, collections_in, renamed
from materializer.plan import Plan
from materializer.records import SCRATCH
from storage.log import list_indexes
from storage.server.driver import (
    MAJORITY,
    Database,
    Document,
    aggregate,
    bookkeeping,
    list_collections,
    resolved,
)
from storage.server.faults import is_forbidden
from storage.values.raw import Encoded

_MOST_COPIED = 10_000_000
"""Documents."""
_OF_THE_COLLECTION = ("v", "key", "ns", "unique", "expireAfterSeconds", "clustered", "prepareUnique")


@dataclass(frozen=True)
class Sources:
    """The inputs of a plan, as they were at one time."""

    db: Database
    plan: Plan
    time: Timestamp
    copies: Mapping[str, str] = field(default_factory=dict)

    async def read(self, collection: str, pipeline: Pipeline, **options: Any) -> AsyncIterator[Encoded]:
        if self.copies:
            present = (await resolved(self.db.command("ping")))["operationTime"]
            options["readConcern"] = {"level": "majority", "afterClusterTime": present}
            stages = renamed(pipeline, self.copies.__getitem__)
            found = read_with(self.db, self.copies[collection], stages, **options)
        else:
            found = read_at(self._db_of(collection), collection, list(pipeline), self.time, **options)
        async with aclosing(found):
            async for document in found:
                yield document

    async def count(self, collection: str) -> int:
        return int(await resolved(self._db_of(collection)[collection].estimated_document_count()))

    async def copy(self, collection: str) -> None:
        db, copy = self._db_of(collection), bookkeeping(self.db, self.copies[collection])
        out = [{"$out": {"db": self.db.name, "coll": copy.name}}]
        concern = {"level": "snapshot", "atClusterTime": self.time}
        await aggregate(db[collection].with_options(write_concern=MAJORITY), out, readConcern=concern)
        if indexes := await _indexes_of(db, collection):
            await resolved(copy.create_indexes(indexes))

    def _db_of(self, collection: str) -> Database:
        return sibling(self.db, self.plan.databases.get(collection))


@asynccontextmanager
async def sources_at(db: Database, plan: Plan, time: Timestamp) -> AsyncIterator[Sources]:
    names = sorted({plan.source, *collections_in(plan.as_written)})
    if not plan.spans_databases(names):
        yield Sources(db, plan, time)
        return
    start = f"{SCRATCH}.{ObjectId()}"
    sources = Sources(db, plan, time, {name: f"{start}.{number}" for number, name in enumerate(names)})
    if (size := sum([await sources.count(name) for name in names])) > _MOST_COPIED:
        raise _no_copies(f"they have {size:,} documents, where the limit is {_MOST_COPIED:,}", _COMPARE_PARTS)
    try:
        await sources.copy(names[0])
    except OperationFailure as error:
        if not is_forbidden(error):
            raise
        raise _no_copies("this user may not make them", "Use the daemon's login.") from None
    try:
        for name in names[1:]:
            await sources.copy(name)
        yield sources
    finally:
        for copy in sources.copies.values():
            await resolved(bookkeeping(db, copy).drop())


_COMPARE_PARTS = "Verify the views that it reads, and apply without --dry-run."


def _no_copies(why: str, next_step: str) -> ViewError:
    cause = (
        f"The pipeline reads two databases, so it can be run whole only on copies of its inputs, and {why}."
    )
    return ViewError(cause, next_step, code="not_verifiable")


async def _indexes_of(db: Database, collection: str) -> list[IndexModel]:
    """Those that the copy needs, for joins and for stages such as $geoNear."""

    def options(index: Document) -> Document:
        return {name: value for name, value in index.items() if name not in _OF_THE_COLLECTION}

    info = await list_collections(db, [collection])
    indexes = (
        await list_indexes(db, collection) if info.get(collection, {}).get("type") == "collection" else []
    )
    return [
        IndexModel(list(index["key"].items()), **options(index))
        for index in indexes
        if list(index["key"]) != ["_id"]
    ]
