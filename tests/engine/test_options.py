"""A view's options, and sources that are not plain collections."""

from datetime import datetime

import pytest
from pymongo.errors import DuplicateKeyError

from materializer import ViewError
from tests.daemon.samples import OF_ALL
from tests.plan.case import BY_CUSTOMER, COUNT, PAID, group, lookup, lookup_where, project
from tests.support.clock import ManualClock
from tests.support.failpoints import fail_command
from tests.support.harness import eventually, metric


async def until_runs(daemon, number):
    async def reached():
        return metric(daemon, "runs_total") >= number

    await eventually(reached)


async def until_asleep(clock, deadline):
    async def reached():
        return deadline in clock.deadlines

    await eventually(reached)


@pytest.mark.soak
async def test_now_is_the_as_of_and_moves_on_refresh_every(harness):
    clock = ManualClock()
    daemon = await harness.start(clock=clock)
    await harness.db.orders.insert_one({"_id": 1})
    pipeline = [project(now="$$NOW", cut="$$CLUSTER_TIME", text={"$literal": "$$NOW"})]
    copy = await harness.declare(pipeline, refresh_every="10m")
    copy.checked, cuts = False, []
    for runs in (1, 2):
        await until_runs(daemon, runs)
        await copy.pull()
        now = copy.as_of.as_datetime().replace(tzinfo=None)
        assert copy.rows == {"1": {"_id": 1, "now": now, "cut": copy.as_of, "text": "$$NOW"}}
        cuts.append(copy.as_of)
        await until_asleep(clock, 600 * runs)
        await harness.views.wait("view", timeout=30)
        assert metric(daemon, "runs_total") == runs
        clock.advance(600)
    assert cuts[0] < cuts[1]


@pytest.mark.soak
async def test_min_interval_holds_the_next_rerun_back(harness):
    clock = ManualClock()
    await harness.db.create_collection("orders")
    daemon = await harness.start(clock=clock)
    copy = await harness.declare([PAID], mode="rerun", min_interval=77)
    await harness.check(copy)
    await harness.db.orders.insert_one({"status": "paid"})
    await until_asleep(clock, 77)
    assert metric(daemon, "runs_total") == 1
    clock.advance(77)
    await harness.check(copy)
    assert len(copy.rows) == 1


async def test_mode_incremental_refuses_a_pipeline_that_needs_reruns(harness):
    with pytest.raises(ViewError, match=r"mode 'incremental'.*\$setWindowFields"):
        await harness.declare([OF_ALL], mode="incremental")
    with pytest.raises(ViewError, match=r"mode 'incremental'.*'items'.*no equality"):
        await harness.declare(
            [lookup_where("items", "$amount", {"$lt": ["$price", "$$it"]})], mode="incremental"
        )


@pytest.mark.soak
async def test_a_run_past_its_timeout_is_an_error_of_the_view(harness, daemon, client):
    await harness.db.orders.insert_one({"status": "paid"})
    slow = {"blockConnection": True, "blockTimeMS": 1000, "namespace": f"{harness.db.name}.orders"}
    async with fail_command(client, "aggregate", app_name="materializer", **slow):
        await harness.declare([PAID], timeout="200ms")
        status = await harness.until_state("view", "errored")
    assert status.error_code == "timeout"


@pytest.mark.parametrize("pipeline", [[], [BY_CUSTOMER]], ids=["rows", "delta"])
@pytest.mark.soak
async def test_passing_max_rows_is_an_error_that_keeps_the_rows(harness, daemon, pipeline):
    orders = harness.db.orders
    await orders.insert_many([{"customer": 1}, {"customer": 2}])
    copy = await harness.declare(pipeline, max_rows=2)
    await harness.check(copy)
    await orders.insert_one({"customer": 3})
    assert (await harness.until_state("view", "errored")).error_code == "too_many_rows"
    assert await copy.storage.count() == 2
    await orders.delete_one({"customer": 1})
    await harness.until_state("view", "ok")
    await harness.check(copy)


async def test_indexes_are_kept_on_the_target(harness, daemon):
    await harness.db.orders.insert_one({"customer": 1, "amount": 4})
    await harness.check(
        await harness.declare([BY_CUSTOMER], indexes=[{"keys": {"total": -1}, "unique": True}])
    )
    with pytest.raises(DuplicateKeyError, match="total"):
        await harness.db.view.insert_one({"_key": "other", "total": 4})


@pytest.mark.parametrize(("collation", "groups"), [(None, 1), ({"locale": "simple"}, 2)])
async def test_the_collation_is_the_sources_unless_the_view_has_one(harness, daemon, collation, groups):
    orders = await harness.db.create_collection("orders", collation={"locale": "en", "strength": 2})
    await orders.insert_one({"_id": "a", "status": "paid"})
    fields = {"collation": collation} if collation else {}
    copy = await harness.declare([group("$status", n=COUNT)], **fields)
    await harness.check(copy)
    await orders.insert_one({"_id": "B", "status": "PAID"})
    await harness.check(copy)
    assert len(copy.rows) == groups
    assert (await harness.views.status("view")).strategy == "delta"


async def test_a_capped_source_loses_from_the_view_what_it_pushes_out(harness, daemon):
    orders = await harness.db.create_collection("orders", capped=True, size=4096, max=2)
    copy = await harness.declare([], refresh_every="1s")
    if (await harness.db.command("buildInfo"))["versionArray"] < [8]:  # it has no snapshots of one
        assert "capped" in (await harness.until_state("view", "errored")).error
        return
    for number in range(3):
        await orders.insert_one({"_id": number})
        await harness.views.wait("view", timeout=30)
    await copy.pull()
    assert sorted(copy.rows) == ["1", "2"]
    assert "capped" in (await harness.views.status("view")).reason


async def test_a_time_series_source_is_rerun_on_refresh_every(harness):
    clock = ManualClock()
    orders = await harness.db.create_collection("orders", timeseries={"timeField": "at"})
    daemon = await harness.start(clock=clock)
    copy = await harness.declare([{"$count": "n"}])
    await until_runs(daemon, 1)
    await orders.insert_one({"at": datetime(2025, 1, 1)})
    await until_asleep(clock, 60)
    assert await copy.storage.find() == []

    async def refreshed():  # the first rerun may be at a cut from just before the insert
        clock.advance(60)
        return await copy.storage.find()

    assert await eventually(refreshed) == [{"n": 1}]
    await harness.until_state("view", "ok")
    assert "time series" in (await harness.views.status("view")).reason


async def test_standard_views_are_followed_incrementally_and_when_they_are_edited(harness, daemon):
    db = harness.db
    await db.command("create", "paid", viewOn="orders", pipeline=[PAID])
    await db.command("create", "large", viewOn="paid", pipeline=[{"$match": {"amount": {"$gt": 1}}}])
    await db.command("create", "cities", viewOn="customers", pipeline=[project(city=1)])
    await db.customers.insert_one({"_id": 1, "city": "Oslo"})
    await db.orders.insert_many(
        [{"customer": 1, "status": status, "amount": 2} for status in ("paid", "open")]
    )
    copy = await harness.declare([BY_CUSTOMER, lookup("cities", "_id")], source="large")
    await harness.check(copy)
    await db.orders.update_many({}, {"$inc": {"amount": 1}})
    await db.customers.update_one({}, {"$set": {"city": "Lima"}})
    await harness.check(copy)
    assert metric(daemon, "runs_total", strategy="rerun") == 1
    await db.command("collMod", "paid", viewOn="orders", pipeline=[])
    await harness.check(copy)
    assert copy.rows["1"]["total"] == 6
    await db.archive.insert_one({"customer": 2, "amount": 5})
    await db.command("collMod", "paid", viewOn="archive", pipeline=[])
    await harness.check(copy)
    await db.archive.insert_one({"customer": 3, "amount": 5})
    await harness.check(copy)
    assert sorted(copy.rows) == ["2", "3"]
