"""Reads at a cut."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import bson
from bson import Timestamp
from bson.raw_bson import RawBSONDocument

from materializer.pipeline.stages import Pipeline, Stage
from materializer.tasks import ahead
from storage.driver import RAW, Database, Document, decode_exactly, unpack_ids

T = TypeVar("T")
Batches = AsyncGenerator[list[Document], None]

BATCH = 2000
MANY = 200
_BATCH_BYTES = 16_000_000
_COMMAND_ITEMS = 10_000
_COMMAND_BYTES = 2_000_000


@dataclass(frozen=True)
class Snapshot:
    db: Database
    time: Timestamp | None
    """None reads the present, where it does not matter or the server keeps no past."""

    async def batches(
        self,
        collection: str,
        pipeline: Pipeline,
        collation: Mapping[str, Any] | None = None,
        *,
        many: bool = False,
    ) -> Batches:
        """Raw batches decode faster, but cost one more round trip, which only `many` documents repay."""
        options = self._options | ({"collation": dict(collation)} if collation else {})
        raw = self.db.get_collection(collection, codec_options=RAW)
        if many:
            async for data in ahead(await raw.aggregate_raw_batches(list(pipeline), **options)):
                if documents := decode_exactly(data):
                    yield documents
        else:
            async for batch in _decoded(await raw.aggregate(list(pipeline), **options)):
                yield batch

    async def read(
        self, collection: str, pipeline: Pipeline, collation: Mapping[str, Any] | None = None
    ) -> list[Document]:
        return await collect(self.batches(collection, pipeline, collation))

    async def through(self, documents: list[Document], pipeline: Pipeline) -> Batches:
        """What row-local stages make of documents that are in no collection."""
        if not pipeline:
            if documents:
                yield [dict(document) for document in documents]
            return
        for chunk in in_chunks(map(bson.encode, documents), len):
            stages = [literal_documents(chunk), *pipeline]
            cursor = await self.db.with_options(codec_options=RAW).aggregate(stages, **self._options)
            async for batch in _decoded(cursor):
                yield batch

    @property
    def _options(self) -> Document:
        level = {"level": "local"} if self.time is None else {"level": "snapshot", "atClusterTime": self.time}
        return {"readConcern": level, "batchSize": BATCH, "allowDiskUse": True}


async def _decoded(cursor: AsyncIterator[RawBSONDocument]) -> Batches:
    data, count = bytearray(), 0
    async for document in cursor:
        data += document.raw
        count += 1
        if count == BATCH or len(data) > _BATCH_BYTES:
            yield decode_exactly(bytes(data))
            data, count = bytearray(), 0
    if count:
        yield decode_exactly(bytes(data))


async def collect(batches: Batches) -> list[Document]:
    return [document async for batch in batches for document in batch]


def literal_documents(encoded: Iterable[bytes]) -> Stage:
    return {"$documents": {"$literal": [RawBSONDocument(document, RAW) for document in encoded]}}


def id_filters(packed: Iterable[bytes]) -> Iterator[Document]:
    """Filters that together match the documents with these ids, each small enough for a command."""
    for chunk in in_chunks(packed, len):
        ids = unpack_ids(chunk)
        yield {"_id": {"$eq": ids[0]} if len(ids) == 1 else {"$in": ids}}


def in_chunks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if len(chunk) == _COMMAND_ITEMS or size > _COMMAND_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
