"""The documents that were inserted in a past stretch of time, from the oplog. They may be gone since."""

from bson import Timestamp
from pymongo.read_concern import ReadConcern

from materializer.feed.feed import Feed
from materializer.feed.snapshots import BATCH, Batches
from materializer.feed.touched import Fields
from materializer.records import TICKS
from storage.server.driver import RAW, Database, Document
from storage.values.raw import Encoded

_BATCH_BYTES = 4_000_000


async def inserted(
    feed: Feed, db: Database, collection: str, fields: Fields, since: Timestamp, until: Timestamp
) -> Batches:
    """Yield these fields of the collection's new documents, after one cut and through another."""
    is_plain = fields is not None and all(name and name[0] != "$" for name in fields)
    kept = [f"fullDocument.{name}" for name in {"_id", *(fields or ())}] if is_plain else ["fullDocument"]
    wanted = [{"ns.coll": collection, "operationType": "insert"}, {"ns.coll": TICKS}]
    stages: list[Document] = [
        {"$match": {"$or": wanted}},
        {"$project": dict.fromkeys(["clusterTime", "ns.coll", *kept], 1)},
    ]
    batch: list[Encoded] = []
    size, start = 0, Timestamp(since.time, since.inc + 1)
    raw_db = db.with_options(codec_options=RAW, read_concern=ReadConcern())
    async with await raw_db.watch(stages, start_at_operation_time=start) as events:
        feed.tick()  # only an event past the last time shows that nothing before it is missing
        async for event in events:
            if event["clusterTime"] > until:
                break
            if event.get("ns", {}).get("coll") == collection:
                batch.append(Encoded(bytes(event["fullDocument"].raw)))
                size += len(batch[-1])
            if len(batch) == BATCH or size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch
