"""Thawing a range of frozen rows, and refusing to lose any by it."""

import asyncio
from datetime import UTC, datetime, time, timedelta

import pytest
from pymongo import MongoClient

from materializer import ViewError, ViewStorage, sync
from materializer.records import REQUESTS
from tests.history.expiry import expire
from tests.support.harness import PATIENCE

DAY = 86400
TODAY = datetime.now(UTC).date()
TEN_DAYS = {"keyPattern": {"at": 1}, "expireAfterSeconds": 10 * DAY}


def day(age):
    return TODAY - timedelta(days=age)


def noon(age):
    return datetime.combine(day(age), time(12), UTC)


async def build(harness, life=30 * DAY, zone="UTC", **fields):
    """Days that are 5, 6 and 20 days old, each with an event of each of two tenants."""
    db = harness.db
    if life is not None:
        await db.events.create_index("at" if life else "expires", expireAfterSeconds=life)
    await db.events.insert_many({"at": noon(age), "org": org, "v": 1} for age in (5, 6, 20) for org in "ab")
    key = {"$dateTrunc": {"date": "$at", "unit": "day", "timezone": zone}}
    pipeline = [{"$group": {"_id": {"day": key}, "total": {"$sum": "$v"}}}]
    freeze = {"field": "_id.day", "after": "3d"}
    await harness.views.declare(
        {"_id": "daily", "source": "events", "pipeline": pipeline, "freeze": freeze, **fields}
    )
    await harness.start()
    await harness.views.wait("daily", timeout=PATIENCE)


async def totals(harness, **partition):
    rows = await ViewStorage(harness.db, "daily", **partition).find()
    return [row["total"] for row in sorted(rows, key=lambda row: row["_id"]["day"])]


async def test_a_thaw_over_expired_days_is_counted_and_refused(harness, cli):
    db = harness.db
    await build(harness)
    await harness.declare([], "other", "events")
    await expire(db, "events", 4, index=TEN_DAYS)
    await db.events.update_many({}, {"$inc": {"v": 1}})
    await db.events.insert_one({"at": noon(7), "v": 1})
    result = await cli("refresh", "other", "daily", "--thaw")
    assert result.status == 1
    assert "daily: a thaw would change 2 rows, add 1 and remove 1." in result.lines
    assert f"--from {day(7)}" in result.err
    with MongoClient(harness.uri) as blocking, pytest.raises(ViewError, match="--lose-history"):
        await asyncio.to_thread(sync.Views(blocking[db.name]).refresh, "daily", thaw=True, end=day(20))
    for wrong, said in ((["--from", "soon"], "not a date"), (["--partition", "a"], "no `partition_by`")):
        assert said in (await cli("refresh", "daily", "--thaw", *wrong)).err
    assert (await cli("refresh", "daily", "--from", str(day(5)))).status == 2
    assert await db[REQUESTS].find_one() is None


@pytest.mark.parametrize("end", [20, 6])
async def test_the_safe_date_is_safe_also_beyond_the_end_of_the_refused_range(harness, end):
    await build(harness, None)
    await harness.db.events.insert_one({"at": noon(4), "v": 1})
    await harness.views.refresh("daily", thaw=True)
    await harness.db.events.delete_many({"at": {"$in": [noon(20), noon(5)]}})
    with pytest.raises(ViewError, match=f"earliest safe date is {day(4)}"):
        await harness.views.refresh("daily", thaw=True, end=day(end))
    await harness.views.refresh("daily", thaw=True, start=day(4))
    assert await totals(harness) == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("life", "gone", "safe"),
    [
        (None, {"at": noon(20), "org": "a"}, 6),
        pytest.param(None, {"at": noon(6)}, 5, marks=pytest.mark.soak),
        pytest.param(0, {"at": noon(6), "org": "a"}, 5, marks=pytest.mark.soak),
        pytest.param(30 * DAY, {"at": noon(20)}, 6, marks=pytest.mark.soak),
    ],
    ids=["half of the oldest day", "a whole day", "by expiry dates", "under a shorter TTL of the past"],
)
async def test_the_source_shows_what_no_ttl_tells(harness, life, gone, safe):
    await build(harness, life)
    await harness.db.events.delete_many(gone)
    with pytest.raises(ViewError, match=f"earliest safe date is {day(safe)}"):
        await harness.views.refresh("daily", thaw=True)


async def test_a_range_is_in_the_zone_of_the_rows_and_includes_its_ends(harness, cli):
    await build(harness, zone="America/Los_Angeles", partition_by="org")
    await harness.db.events.update_many({}, {"$inc": {"v": 1}})
    result = await cli(
        "refresh", "daily", "--thaw", "--from", str(day(6)), "--to", str(day(6)), "--partition", "a"
    )
    assert result.lines[0] == "daily: a thaw would change 1 row, add 0 and remove 0."
    assert (await totals(harness, partition="a"), await totals(harness, partition="b")) == (
        [1, 2, 1],
        [1, 1, 1],
    )


@pytest.mark.soak
async def test_a_repair_from_the_safe_date_keeps_the_expired_days_until_they_are_given_up(harness):
    db = harness.db
    await build(harness)
    await expire(db, "events", 4, index=TEN_DAYS)
    await db.events.update_many({}, {"$inc": {"v": 1}})
    await harness.views.refresh("daily", thaw=True, start=day(6), timeout=PATIENCE)
    assert await totals(harness) == [2, 4, 4]
    await harness.views.refresh("daily", thaw=True, lose_history=True, timeout=PATIENCE)
    assert await totals(harness) == [4, 4]
