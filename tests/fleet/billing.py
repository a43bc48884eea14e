"""For the soak: events that expire under frozen rows, and orders that fail and are mended."""

from datetime import UTC, datetime, timedelta

from tests.fleet import shop
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import Copy, aggregate, assert_same_rows

AFTER, LIFE = 45, 200
"""Seconds. The first is longer than an election delays a write, and the second than any outage."""
_PERIOD = {"$dateTrunc": {"date": "$at", "unit": "second", "binSize": 5}}
USAGE = [{"$group": {"_id": {"at": _PERIOD, "user": "$user"}, "qty": {"$sum": "$qty"}}}]
CODED = [{"$group": {"_id": "$customer", "sum": {"$sum": {"$add": ["$amount", {"$toInt": "$code"}]}}}}]


async def declare(harness):
    """Gives a reader's copy of the view that freezes, and of the one that skips."""
    db, now = harness.db, datetime.now(UTC)
    await db.events.create_index("at", expireAfterSeconds=LIFE)
    for name in ("events", "all_events"):
        await db[name].insert_many(
            {"at": now - timedelta(seconds=age), "user": 0, "qty": age} for age in range(LIFE - 80)
        )
    await db.orders.update_one({"_id": 0}, {"$set": {"code": "bad"}})
    usage = await harness.declare(USAGE, "usage", "events", freeze={"field": "_id.at", "after": AFTER})
    coded = await harness.declare(CODED, "coded", on_error="skip")
    without_the_bad = {**coded.view, "pipeline": [{"$match": {"code": {"$ne": "bad"}}}, *CODED]}
    return Copy(db, usage.view, checked=False), Copy(db, without_the_bad)


async def write(db, random):
    async def record(session):
        event = {"at": datetime.now(UTC), "user": random.randrange(3), "qty": random.randrange(1, 9)}
        for name in ("events", "all_events"):
            await db[name].insert_one(event, session=session)

    async with db.client.start_session() as session:
        await session.with_transaction(record)
    code = random.choice(["bad", "1", "2"])
    await db.orders.update_one({"_id": random.randrange(1, shop.ORDERS // 5)}, {"$set": {"code": code}})


async def check(harness, usage):
    db = harness.db

    async def some_have_expired():
        return await db.events.count_documents({}) < await db.all_events.count_documents({})

    await eventually(some_have_expired, LIFE)
    status = await harness.views.wait("usage", timeout=PATIENCE)
    await usage.pull()
    assert (status.late, status.kept, status.partial, usage.resets) == (0, 0, (), 1), (status, usage.resets)
    assert_same_rows(usage.rows.values(), await aggregate(db, {"source": "all_events", "pipeline": USAGE}))
    skipped = (await harness.views.wait("coded", timeout=PATIENCE)).skipped
    assert skipped == await db.orders.count_documents({"code": "bad"})
