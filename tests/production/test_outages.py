"""A view that was away for longer than the server keeps snapshots catches up at the cost of what changed."""

import pytest

from materializer.records import LEASES
from tests.daemon.samples import delivered
from tests.engine.profiling import counting, settled
from tests.engine.trial import assert_no_hidden_fault
from tests.support.clock import ManualClock
from tests.support.failpoints import fail_command, forget_the_past
from tests.support.harness import eventually, metric

ORDERS = 2000
SUMS = {"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}
JOINED = {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "code", "as": "buyer"}}
VIEWS = {
    "rows": {"pipeline": [{"$match": {"amount": {"$gt": 1}}}]},
    "stored": {"pipeline": [SUMS], "old_values": "stored"},
    "top": {"pipeline": [SUMS, {"$sort": {"total": -1, "_id": 1}}, {"$limit": 3}], "old_values": "stored"},
    "joined": {"pipeline": [JOINED, {"$group": {"_id": "$buyer.name", "most": {"$max": "$amount"}}}]},
}


async def declare_all(harness, orders=ORDERS, views=VIEWS, **fields):
    db = harness.db
    await db.orders.insert_many({"_id": n, "customer": n // 4, "amount": n % 3} for n in range(orders))
    await db.customers.insert_many({"_id": n, "code": n, "name": f"c{n}"} for n in range(orders // 4))
    return [await harness.declare(name=name, **view, **fields) for name, view in views.items()]


async def outlast_the_window(db):
    """Write, and wait until the server has forgotten the time of that write."""
    await db.orders.update_many({"_id": {"$lt": 3}}, {"$inc": {"amount": 10}})
    await db.orders.delete_one({"_id": 5})
    await db.customers.update_one({"_id": 2}, {"$set": {"name": "renamed"}})
    await forget_the_past(db)


@pytest.mark.soak
async def test_after_an_outage_or_a_pause_only_what_changed_is_read(harness):
    db, views = harness.db, harness.views
    copies = await declare_all(harness)
    await harness.start()
    await settled(harness)
    await views.pause("joined")
    await harness.stop()
    await outlast_the_window(db)
    await db.create_collection("system.profile", capped=True, size=2**24)
    await db.command("profile", 2)
    daemon = await harness.start()
    await views.resume("joined")
    await settled(harness)
    await db.command("profile", 0)
    ours = {"appName": "materializer", "ns": {"$regex": r"\.(orders|customers|materializer\.tables\..*)$"}}
    assert 0 < sum([read.get("docsExamined", 0) async for read in db.system.profile.find(ours)]) < ORDERS / 10
    for copy in copies:
        await harness.check(copy)
    assert not metric(daemon, "fallbacks_total")


@pytest.mark.parametrize("changed", [1, 8])
async def test_a_snapshot_that_an_outage_cost_does_not_make_steps_small(harness, changed):
    [copy] = await declare_all(harness, 400, {"sums": {"pipeline": [SUMS]}})
    await harness.start()
    await harness.check(copy)
    await harness.stop()
    await harness.db.orders.update_many({"_id": {"$lt": changed}}, {"$inc": {"amount": 1}})
    await forget_the_past(harness.db)
    daemon = await harness.start()
    await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="snapshot_gone") == 1
    assert metric(daemon, "failures_total") == 0
    assert metric(daemon, "runs_total") < 5


async def test_plain_sums_with_a_long_debounce_need_no_snapshot(harness):
    clock, views = ManualClock(), {"sums": {"pipeline": [SUMS]}}
    [copy] = await declare_all(harness, 40, views, debounce="10m", max_delay="10m")
    daemon = await harness.start(clock=clock)
    await harness.check(copy)
    await outlast_the_window(harness.db)
    await delivered(harness.db)  # the debounce counts from when the daemon hears of the writes
    clock.advance(601)
    await harness.check(copy)
    assert not metric(daemon, "fallbacks_total")


@pytest.mark.parametrize("is_cut_off", [False, True], ids=["in one go", "cut off"])
@pytest.mark.first_case
async def test_more_changes_than_fit_in_memory_are_taken_in_parts_and_as_of_waits_for_all(
    harness, is_cut_off
):
    db, limits = harness.db, {"max_pending_ids": 20, "close_timeout": 0.001, "lease": 1}
    copies = await declare_all(harness, 400)
    await harness.start()
    await settled(harness)
    await harness.stop()
    await db.orders.update_many({"_id": {"$mod": [8, 1]}}, {"$inc": {"amount": 7}})
    await db.customers.update_many({"_id": {"$gte": 75}}, {"$set": {"name": "one"}})
    if is_cut_off:
        slow = {"blockConnection": True, "blockTimeMS": 100, "app_name": "materializer"}
        async with fail_command(db.client, "commitTransaction", **slow):
            await harness.start(**limits)
            await eventually(lambda: db[LEASES].find_one({"_id": "rows", "checkpoint.first_waiting_node": 0}))
            await harness.stop()
        assert (await copies[0].pull())[-1].as_of is None
    daemon = await harness.start(**limits)

    async def is_current():
        for copy in copies:
            await copy.pull()  # which checks every `as_of`
        return all(status.lag_seconds == 0 for status in await harness.views.list())

    await eventually(is_current)
    for copy in copies:
        await harness.check(copy)
    assert_no_hidden_fault(daemon)
    assert not metric(daemon, "fallbacks_total")


async def test_a_bulk_update_of_part_of_a_collection_does_not_read_the_rest(harness):
    db = harness.db
    [copy] = await declare_all(harness, 4000, {"rows": VIEWS["rows"]})
    daemon = await harness.start(max_pending_ids=20)
    async with counting(harness) as reads, db.client.start_session() as session:
        await session.with_transaction(
            lambda _: db.orders.update_many({"_id": {"$lt": 100}}, {"$inc": {"amount": 1}}, session=session)
        )
    await harness.check(copy)
    assert reads.count < 2000
    assert not metric(daemon, "fallbacks_total")
