"""Views whose rows depend on the time: bounds on `$$NOW`, stamps, and `lookback` on a time series."""

from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest
from bson import Timestamp
from pymongo import AsyncMongoClient

from materializer import ViewError
from materializer.engine.dirty import Dirty
from materializer.engine.state import ViewState
from materializer.local import ReplicaSet
from materializer.operators.base.keys import KeyRange
from materializer.plan import PlanFallbacks
from storage.values import raw
from tests.engine.profiling import counting, settled
from tests.engine.shapes import soon
from tests.plan.case import BY_CUSTOMER, COUNT, TOTAL, group, lookup
from tests.support.harness import PATIENCE, Harness, eventually, metric
from tests.support.oracle import aggregate, assert_same_rows

OPEN = {"$match": {"$expr": {"$gt": ["$due", "$$NOW"]}}}
AHEAD = 6
"""Seconds, which a busy machine needs to show a row before its time is up."""
HOURLY = [group({"$dateTrunc": {"date": "$at", "unit": "hour"}}, total=TOTAL, n=COUNT)]


async def rows_once(copy, count):
    """The copy checks itself at every `as_of` on the way."""

    async def has_them():
        await copy.pull()
        return copy.as_of and len(copy.rows) == count

    await eventually(has_them)


@pytest.mark.soak
async def test_rows_leave_at_their_time_with_no_write_and_the_view_then_sleeps(harness, daemon):
    db = harness.db
    await db.orders.insert_one({"_id": 1, "customer": 1, "due": soon(10**6)})
    copies = [await harness.declare([OPEN], "open"), await harness.declare([OPEN, BY_CUSTOMER], "sums")]
    for copy in copies:
        await rows_once(copy, 1)
    await db.orders.insert_one({"_id": 2, "customer": 2, "due": (due := soon(AHEAD))})
    for count in (2, 1):
        for copy in copies:
            await rows_once(copy, count)
    assert all(copy.as_of.as_datetime() >= due.replace(tzinfo=UTC) for copy in copies)
    await settled(harness)
    runs, until = metric(daemon, "runs_total"), copies[0].as_of.time + 2

    async def has_passed():
        return (await harness.views.wait("open", timeout=PATIENCE)).as_of.time >= until

    await eventually(has_passed)
    assert metric(daemon, "runs_total") == runs


@pytest.mark.soak
async def test_a_row_leaves_at_its_time_whatever_variables_its_limit_binds(harness, daemon):
    ago = {"$subtract": ["$$NOW", "$$this"]}
    limits = [
        {"$max": {"$map": {"input": [0, 1], "in": ago}}},
        {"$reduce": {"input": [1, 0], "initialValue": None, "in": {"$max": ["$$value", ago]}}},
        {"$let": {"vars": {"this": 0, "then": 0}, "in": {"$add": [ago, "$$then"]}}},
    ]
    await harness.db.orders.insert_one({"_id": 1, "due": soon(10**6)})
    copies = [
        await harness.declare([{"$match": {"$expr": {"$gt": ["$due", limit]}}}], f"view{number}")
        for number, limit in enumerate(limits)
    ]
    await settled(harness)
    await harness.db.orders.insert_one({"_id": 2, "due": soon(AHEAD)})
    for count, copy in product((2, 1), copies):
        await rows_once(copy, count)


@pytest.mark.soak
async def test_a_crossing_while_no_daemon_runs_is_made_up_for_with_no_rebuild(harness):
    await harness.db.create_collection("orders")
    copy = await harness.declare([OPEN, BY_CUSTOMER])
    await harness.start()
    await rows_once(copy, 0)
    await harness.db.orders.insert_one({"customer": 1, "due": (due := soon(AHEAD))})
    await rows_once(copy, 1)
    await harness.stop()

    async def has_crossed():
        return not await aggregate(harness.db, copy.view) and datetime.now(UTC) > due.replace(tzinfo=UTC)

    await eventually(has_crossed)
    daemon = await harness.start()
    await rows_once(copy, 0)
    assert not metric(daemon, "fallbacks_total")


async def test_a_stamp_changes_only_with_its_row(harness, daemon):
    db, views = harness.db, harness.views
    await db.orders.insert_many([{"_id": n, "customer": n, "amount": 1} for n in (1, 2)])
    await views.declare({"_id": "view", "source": "orders", "pipeline": [BY_CUSTOMER], "stamp": "updatedAt"})
    built = (await views.wait("view", timeout=PATIENCE)).as_of
    before = await db.view.find().sort("_id").to_list()

    async def a_second_has_passed():
        return (await views.wait("view", timeout=PATIENCE)).as_of.time > built.time

    await eventually(a_second_has_passed)
    await db.orders.update_one({"_id": 2}, {"$inc": {"amount": 1}})
    await views.refresh(["view"], timeout=PATIENCE)
    after = await db.view.find().sort("_id").to_list()
    assert after[0] == before[0]
    assert after[1]["updatedAt"] > before[1]["updatedAt"]
    assert (await views.verify("view")).ok


async def test_lookback_reads_only_recent_measurements_and_a_refresh_reads_all(harness, daemon):
    db, now = harness.db, datetime.now(UTC)
    await db.create_collection("readings", timeseries={"timeField": "at"})
    await db.readings.insert_many({"at": now - timedelta(hours=n), "amount": n} for n in range(200))
    copy = await harness.declare(HOURLY, source="readings", refresh_every="100ms", lookback="2h")
    copy.checked = False

    async def assert_is_current():
        await harness.views.wait("view", timeout=PATIENCE)
        await copy.pull()
        assert_same_rows(copy.rows.values(), await aggregate(db, copy.view))

    await assert_is_current()
    runs = metric(daemon, "runs_total")
    async with counting(harness) as reads:
        await db.readings.insert_one({"at": now - timedelta(minutes=90), "amount": 7})
    assert 0 < reads.count / (metric(daemon, "runs_total") - runs) < 100
    await assert_is_current()
    await db.readings.insert_one({"at": now - timedelta(hours=50), "amount": 7})
    with pytest.raises(AssertionError):
        await assert_is_current()
    await harness.views.refresh(["view"], timeout=PATIENCE)
    await assert_is_current()


@pytest.mark.parametrize("expiry", [{}, {"expireAfterSeconds": 86_400}], ids=["deleted", "expired"])
async def test_a_join_reaches_old_slices_but_none_that_has_lost_measurements(harness, expiry):
    db, hour = harness.db, datetime.now(UTC).replace(minute=0, second=0, microsecond=0, tzinfo=None)
    await db.create_collection("readings", timeseries={"timeField": "at", "metaField": "sensor"})
    await db.readings.insert_many(
        {"at": hour - timedelta(hours=age), "sensor": [age, n], "amount": 1}
        for age in (50, 30, 5)
        for n in (0, 1)
    )
    await db.shops.insert_many({"_id": n, "code": n} for n in (1, 2))
    joins = {"probed": lookup("shops", "n"), "copied": lookup("shops", "n", "code")}
    await harness.start(max_pending_ids=3)
    for name, join in joins.items():
        await harness.declare([*HOURLY, join], name, "readings", refresh_every="100ms", lookback="2h")
        await harness.views.wait(name, timeout=PATIENCE)
    await db.readings.delete_many({"sensor.0": 50})
    if expiry:  # the buckets of one sensor go before those of another
        await db.readings.delete_many({"sensor": [30, 0]})
        await db.command("collMod", "readings", **expiry)
    else:
        await db.readings.delete_many({"sensor.0": 30})
    for rate, others in ((1, 1), (2, 9)):
        await db.shops.insert_many({"other": n} for n in range(others))
        await db.shops.update_one({"_id": 2}, {"$set": {"rate": rate}})
        for name in joins:
            await harness.views.wait(name, timeout=PATIENCE)
            rows = await db[name].find().sort("_id").to_list()
            assert [(row["total"], row["joined"][0].get("rate")) for row in rows] == [
                (2, None),
                (2, None),
                (2, rate),
            ]


@pytest.mark.soak
async def test_the_clock_reaches_groups_whose_measurements_are_gone(harness, daemon):
    db, now = harness.db, datetime.now(UTC)
    await db.create_collection("readings", timeseries={"timeField": "at"})
    due = now + timedelta(seconds=AHEAD)
    await db.readings.insert_many({"at": now - timedelta(days=n), "due": due} for n in (2, 3))
    by_hour = group(HOURLY[0]["$group"]["_id"], due={"$max": "$due"})
    marked = [by_hour, {"$set": {"is_open": OPEN["$match"]["$expr"]}}]
    for name, pipeline in {"open": [by_hour, OPEN], "marked": marked}.items():
        await harness.declare(pipeline, name, "readings", refresh_every="100ms", lookback="2h")
        await harness.views.wait(name, timeout=PATIENCE)
    await db.readings.delete_many({})
    assert await db.open.count_documents({}) == 2

    async def are_closed():
        return not await db.open.find_one() and await db.marked.count_documents({"is_open": False}) == 2

    await eventually(are_closed)


@pytest.mark.parametrize("fields", [{"on_error": "skip"}, {}])
async def test_a_bad_measurement_stops_a_view_with_lookback_and_leaves_its_rows(harness, daemon, fields):
    db, now = harness.db, datetime.now(UTC)
    await db.create_collection("readings", timeseries={"timeField": "at", "metaField": "sensor"})
    await db.readings.insert_many({"at": now - timedelta(hours=n), "amount": n} for n in range(4))
    pipeline = [{"$set": {"amount": {"$toInt": "$amount"}}}, *HOURLY]
    await harness.declare(pipeline, source="readings", refresh_every="100ms", lookback="2h", **fields)
    await harness.views.wait("view", timeout=PATIENCE)
    await db.readings.insert_one({"at": now, "amount": "x", "sensor": "bad"})
    assert "Failed to parse" in (await harness.until_state("view", "errored")).error
    assert await db.view.count_documents({}) == 4
    await db.readings.delete_many({"sensor": "bad"})
    await harness.until_state("view", "ok")


def test_recent_slices_become_dirty_while_a_pass_has_only_old_ones_left():
    earlier, later = (raw.key_of(raw.tagged(datetime(2020, 1, day))) for day in (1, 2))
    state = ViewState(
        "", PlanFallbacks(), "", None, Timestamp(1, 1), [Dirty(ranges=[KeyRange(None, earlier)]), Dirty()]
    )
    state.mark(0, KeyRange(later), 10)
    assert state.dirty[0].ranges == [KeyRange(None, earlier), KeyRange(later)]


async def test_lookback_needs_a_group_by_time(harness):
    await harness.db.create_collection("readings", timeseries={"timeField": "at"})
    with pytest.raises(ViewError, match="Group by \\$dateTrunc"):
        await harness.declare([BY_CUSTOMER], source="readings", refresh_every=1, lookback="2h")


@pytest.mark.soak
@pytest.mark.timeout(900)
async def test_a_bound_on_the_current_date_follows_the_clock(monkeypatch):
    """Only MongoDB 8.1 and later have `$currentDate`."""
    monkeypatch.setenv("MATERIALIZER_MONGOD", "")
    monkeypatch.setenv("MATERIALIZER_MONGODB_VERSION", "8")
    with ReplicaSet() as server:
        async with AsyncMongoClient(server.uri) as client, AsyncExitStack() as stack:
            harness = Harness(server.uri, client.shop)
            stack.push_async_callback(harness.stop)
            await harness.start()
            copy = await harness.declare([{"$match": {"$expr": {"$gt": ["$due", {"$currentDate": {}}]}}}])
            copy.view = {**copy.view, "pipeline": [OPEN]}  # the oracle can set no other clock to the past
            await client.shop.orders.insert_one({"due": datetime.now(UTC) + timedelta(seconds=AHEAD)})
            await rows_once(copy, 1)
            await rows_once(copy, 0)
