"""The inserts and updates of a past stretch of time, from the oplog. Their documents may be gone since."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from bson import Timestamp
from pymongo.read_concern import ReadConcern

from materializer.feed.feed import Feed
from materializer.feed.snapshots import BATCH
from materializer.feed.stream import CHANGED_FIELDS
from materializer.feed.tokens import read_through
from materializer.feed.touched import Fields
from storage.server.driver import RAW, Database, Document
from storage.values import raw
from storage.values.raw import Encoded, Key

_BATCH_BYTES = 4_000_000
_AWAIT_MS = 50


class PastWrites(NamedTuple):
    """Some of them."""

    documents: list[Encoded]
    """As they were inserted or replaced."""
    updated: list[Key]


async def past_writes(
    feed: Feed, db: Database, collection: str, fields: Fields, since: Timestamp, until: Timestamp
) -> AsyncGenerator[PastWrites, None]:
    """Yield the writes to these fields of a collection, after one cut and through another."""
    batch, size, start = PastWrites([], []), 0, Timestamp(since.time, since.inc + 1)
    raw_db, stages = (
        db.with_options(codec_options=RAW, read_concern=ReadConcern()),
        _stages(collection, fields),
    )
    async with await raw_db.watch(
        stages, start_at_operation_time=start, max_await_time_ms=_AWAIT_MS
    ) as events:
        feed.tick()  # only a write past the last time shows that nothing before it is missing
        while events.alive:
            event = await events.try_next()
            if event is None and read_through(events.resume_token, sharded=feed.sharded) < until:
                continue
            if event is None or event.get("clusterTime", until) > until:
                break
            if "fullDocument" in event:
                batch.documents.append(Encoded(bytes(event["fullDocument"].raw)))
            elif "documentKey" in event:  # else the database was dropped
                batch.updated.append(raw.key_of(raw.stored_id(bytes(event["documentKey"].raw))))
            size += len(event.raw)
            if len(batch.documents) + len(batch.updated) == BATCH or size > _BATCH_BYTES:
                yield batch
                batch, size = PastWrites([], []), 0
    yield batch


def _stages(collection: str, fields: Fields) -> list[Document]:
    is_plain = fields is not None and all(name and name[0] != "$" for name in fields)
    kept = [f"fullDocument.{name}" for name in {"_id", *(fields or ())}] if is_plain else ["fullDocument"]
    is_read = fields is None or {
        "$size": {"$setIntersection": [CHANGED_FIELDS, {"$literal": sorted(fields)}]}
    }
    return [
        {"$match": {"ns.coll": collection, "operationType": {"$in": ["insert", "replace", "update"]}}},
        {"$match": {"$expr": {"$cond": ["$updateDescription", is_read, True]}}},
        {"$project": dict.fromkeys(["clusterTime", "documentKey._id", *kept], 1)},
    ]
