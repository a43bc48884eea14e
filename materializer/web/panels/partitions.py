"""The partitions of a view, for choosing one without knowing how it is spelled."""

from bson import Binary

from materializer.web.feeds.logs import ViewFacts
from storage.log import LOGS
from storage.server.driver import Database, Document, bookkeeping

_AT_A_TIME = 50


async def find_partitions(db: Database, view: ViewFacts, containing: str, seconds: float) -> Document:
    """Give the first partitions that have this text in their value, in any case.

    MongoDB 7.0 cannot spell a UUID, so the daemon goes through the values itself, and only as far as needed.
    """
    if view.record is None or view.record.get("partition_by") is None:
        return {"partitions": [], "has_more": False}
    heads = {"collection": view.record["target"], "partition": {"$ne": None}}
    options = {"sort": [("partition", 1)], "max_time_ms": round(seconds * 1000), "batch_size": 1000}
    found, wanted = [], containing.strip().casefold()
    async with bookkeeping(db, LOGS).find(heads, {"_id": 0, "partition": 1}, **options) as cursor:
        async for head in cursor:
            value = head["partition"]
            if wanted in str(value.as_uuid() if isinstance(value, Binary) else value).casefold():
                found.append(value)
            if len(found) > _AT_A_TIME:
                break
    return {"partitions": found[:_AT_A_TIME], "has_more": len(found) > _AT_A_TIME}
