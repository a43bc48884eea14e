"""Reading collections as they were at a cluster time."""

from collections.abc import AsyncGenerator
from typing import Any

import bson
from bson import Timestamp
from pymongo.errors import OperationFailure

from materializer.client.present import present
from materializer.errors import ViewError
from storage.server.driver import CODEC, RAW, Database, Document, bookkeeping, resolved
from storage.server.faults import Fault, fault_of
from storage.values.raw import Encoded

_BATCH = 2000


async def snapshot_of(db: Database, collection: str, query: Document) -> tuple[list[Document], Timestamp]:
    """Some documents as they are now, and the cluster time at which they were read."""
    now, _ = await present(db)
    return await documents_at(db, collection, query, now), now


async def documents_at(db: Database, collection: str, query: Document, time: Timestamp) -> list[Document]:
    return [bson.decode(data, CODEC) async for data in read_at(db, collection, [{"$match": query}], time)]


def read_at(
    db: Database, collection: str, pipeline: list[Document], time: Timestamp, **options: Any
) -> AsyncGenerator[Encoded, None]:
    return read_with(
        db, collection, pipeline, readConcern={"level": "snapshot", "atClusterTime": time}, **options
    )


async def read_with(
    db: Database, collection: str, pipeline: list[Document], **options: Any
) -> AsyncGenerator[Encoded, None]:
    """Run a pipeline with these options of `aggregate`, and with the read preference of `db`."""
    try:
        documents = bookkeeping(db, collection).with_options(RAW, db.read_preference)
        cursor = await resolved(documents.aggregate(pipeline, allowDiskUse=True, batchSize=_BATCH, **options))
        while batch := await resolved(cursor.to_list(_BATCH)):
            for document in batch:
                yield Encoded(bytes(document.raw))
    except OperationFailure as error:
        if fault_of(error) is not Fault.SNAPSHOT_GONE:
            raise
        raise ViewError(
            f"The server no longer keeps {collection!r} as it was at the view's time.",
            "Let a daemon bring the view up to date, or raise minSnapshotHistoryWindowInSeconds.",
            code="snapshot_too_old",
        ) from None
