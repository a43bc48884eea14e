"""Deleting a view's tombstones by their age. A key can name a person, so no consumer holds one back."""

import math
from collections.abc import Container

from storage.log import COLLECTIONS, Log, tombstones_of
from storage.server.driver import Database, Document, aggregate, bookkeeping, resolved


async def expire(db: Database, collection: str, seconds: float, logs: Container[str] | None) -> float:
    """Delete those that are older than this, in the logs with these ids or in all of the collection's.

    The floor rises first, so a reader that might miss one is told to reset. Gives an age that no tombstone
    which is left exceeds.
    """
    tombstones = bookkeeping(db, tombstones_of(collection))
    field = (await bookkeeping(db, COLLECTIONS).find_one({"_id": collection}) or {}).get("partition_field")
    age = {"$divide": [{"$subtract": ["$$NOW", "$_at"]}, 1000]}
    is_old = {"$gt": [age, seconds]}
    by_log: Document = {
        "_id": field and f"${field}",
        "last_old": {"$max": {"$cond": [is_old, "$_seq", None]}},
        "oldest_left": {"$max": {"$cond": [is_old, None, age]}},
        "has_undated": {"$max": {"$not": "$_at"}},
    }
    found = await aggregate(tombstones, [{"$group": by_log}])
    if any(each["has_undated"] for each in found):  # those of an earlier release count from now
        await tombstones.update_many({"_at": None}, {"$currentDate": {"_at": True}})
    for each in found:
        log = Log(db, collection, each["_id"], partition_field=field)
        if each["last_old"] is not None and (logs is None or log.id in logs):
            await _delete_through(log, each["last_old"])
    return max((each["oldest_left"] or 0.0 for each in found), default=0.0)


async def expire_all(log: Log) -> None:
    """Delete all tombstones of a view's log, whatever their age."""
    await _delete_through(log, math.inf)


async def _delete_through(log: Log, number: float) -> None:
    floor = min(number, (await log.state()).horizon)
    # A view that has changed to generations still owns the log in which its earlier rows were deleted.
    of_a_view = {"_id": log.head_id, "$or": [{"derived": True}, {"owner": {"$ne": None}}]}
    if (await resolved(log.logs.update_one(of_a_view, {"$max": {"floor": floor}}))).matched_count:
        passed = {**log.form.scope, "_seq": {"$lte": floor}}
        await resolved(bookkeeping(log.db, log.tombstones).delete_many(passed))
