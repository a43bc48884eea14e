"""The documents that were inserted in a past stretch of time, from the oplog. They may be gone since."""

from bson import Timestamp
from pymongo.read_concern import ReadConcern

from materializer.feed.feed import Feed
from materializer.feed.snapshots import BATCH, Batches
from materializer.feed.tokens import read_through
from materializer.feed.touched import Fields
from storage.server.driver import RAW, Database, Document
from storage.values.raw import Encoded

_BATCH_BYTES = 4_000_000
_AWAIT_MS = 50


async def inserted(
    feed: Feed, db: Database, collection: str, fields: Fields, since: Timestamp, until: Timestamp
) -> Batches:
    """Yield these fields of the collection's new documents, after one cut and through another."""
    is_plain = fields is not None and all(name and name[0] != "$" for name in fields)
    kept = [f"fullDocument.{name}" for name in {"_id", *(fields or ())}] if is_plain else ["fullDocument"]
    stages: list[Document] = [
        {"$match": {"ns.coll": collection, "operationType": "insert"}},
        {"$project": dict.fromkeys(["clusterTime", *kept], 1)},
    ]
    batch: list[Encoded] = []
    size, start = 0, Timestamp(since.time, since.inc + 1)
    raw_db = db.with_options(codec_options=RAW, read_concern=ReadConcern())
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
            if "fullDocument" in event:  # else the database was dropped
                batch.append(Encoded(bytes(event["fullDocument"].raw)))
                size += len(batch[-1])
            if len(batch) == BATCH or size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
