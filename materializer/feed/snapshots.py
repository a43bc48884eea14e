"""Reads at a cut. Documents come as the bytes that the server sent."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from bson import Timestamp
from bson.raw_bson import RawBSONDocument

from materializer.databases import is_on_primary
from materializer.pipeline.stages import Pipeline
from materializer.tasks import ahead
from storage.server.driver import RAW, Database, Document, bookkeeping
from storage.values import raw
from storage.values.raw import Encoded

Batches = AsyncGenerator[list[Encoded], None]

BATCH = 2000
MANY = 200
_BATCH_BYTES = 4_000_000


@dataclass(frozen=True)
class Snapshot:
    db: Database
    time: Timestamp | None
    """None reads the present, where it does not matter or the server keeps no past."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For each `aggregate`."""

    async def batches(
        self,
        collection: str | None,
        pipeline: Pipeline,
        collation: Mapping[str, Any] | None = None,
        *,
        many: bool = False,
    ) -> Batches:
        """Raw batches are faster, but cost one more round trip, which only `many` documents repay."""
        concern = await read_concern(self.db, self.time)
        options = {"readConcern": concern, "batchSize": BATCH, "allowDiskUse": True, **self.options}
        options |= {"collation": dict(collation)} if collation else {}
        db = self.db.with_options(codec_options=RAW)
        if many and collection is not None:
            cursor = await db[collection].aggregate_raw_batches(list(pipeline), **options)
            async with cursor, aclosing(ahead(cursor)) as replies:
                async for data in replies:
                    if data:
                        yield raw.split(data)
            return
        async with (
            await (db if collection is None else db[collection]).aggregate(
                list(pipeline), **options
            ) as cursor,
            aclosing(_gathered(cursor)) as batches,
        ):
            async for batch in batches:
                yield batch

    async def read(
        self, collection: str, pipeline: Pipeline, collation: Mapping[str, Any] | None = None
    ) -> list[Encoded]:
        return await collect(self.batches(collection, pipeline, collation))


async def read_concern(db: Database, time: Timestamp | None) -> Document:
    """For a read at a time, or of the present. Another member has to have all that the primary has now."""
    if time is not None:
        return {"level": "snapshot", "atClusterTime": time}
    if is_on_primary(db):
        return {"level": "local"}
    return {"level": "majority", "afterClusterTime": (await db.command("ping"))["operationTime"]}


async def collect(batches: Batches) -> list[Encoded]:
    documents: list[Encoded] = []
    async for batch in batches:
        documents += batch
    return documents


async def _gathered(cursor: AsyncIterator[RawBSONDocument]) -> Batches:
    batch: list[Encoded] = []
    size = 0
    async for document in cursor:
        batch.append(Encoded(bytes(document.raw)))
        size += len(batch[-1])
        if len(batch) == BATCH or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


async def find_raw(
    db: Database, collection: str, query: Document, expected: int, collation: Document | None = None
) -> Batches:
    """The present documents that match, of which there are about as many as `expected`.

    A raw `find` has its documents in the first reply, where a raw `aggregate` needs a second.
    """
    documents = bookkeeping(db, collection)
    async for data in documents.find_raw_batches(query, batch_size=expected + 1, collation=collation):
        yield raw.split(data)
