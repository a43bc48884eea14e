"""When runs take place."""

import asyncio

import pytest

from tests.fleet.observe import heard
from tests.fleet.shop import TOTALS, check_all
from tests.support.clock import ManualClock
from tests.support.harness import eventually

pytestmark = pytest.mark.usefixtures("orders")


async def test_idle_views_cost_no_request(harness, db):
    copies = {name: await harness.declare(TOTALS, name) for name in "abc"}
    daemon = await harness.start()
    await check_all(harness, copies)
    await heard(db, daemon, times=2)
    await db.command("profile", 2)
    await db.unrelated.insert_one({})
    await heard(db, daemon, times=5)
    await db.command("profile", 0)
    touched = await db.system.profile.distinct("ns", {"appName": "materializer"})
    collections = {name.removeprefix(f"{db.name}.") for name in touched if "$cmd" not in name}
    assert collections == {"materializer.ticks", "materializer.daemons"}


async def test_slow_reruns_leave_a_place_for_a_quick_view(harness, orders, gates):
    slow = {f"slow{n}": await harness.declare(TOTALS, f"slow{n}", mode="rerun") for n in range(5)}
    quick = await harness.declare(TOTALS, "quick")
    gates.close(*slow)
    await harness.views.pause("quick")
    for name in slow:
        await harness.views.pause(name)
    await harness.start(concurrency=4, clock=ManualClock())
    await harness.views.resume("quick")
    await harness.check(quick)
    for name in slow:
        await harness.views.resume(name)
    await gates.holding(3)
    await orders.delete_one({"_id": 4})
    await harness.check(quick)
    assert len(gates.held) == 3


@pytest.mark.soak
async def test_no_more_rounds_than_concurrency_are_in_flight(harness, db, orders, gates):
    for name in "abcd":
        await db.create_collection(f"{name}_orders")
    copies = {name: await harness.declare(TOTALS, name, f"{name}_orders") for name in "abcd"}
    daemon = await harness.start(concurrency=2)
    await check_all(harness, copies)
    gates.close(*copies)
    for name in copies:  # each write makes a round of its own
        await db[f"{name}_orders"].insert_one({"amount": 1})
        await heard(db, daemon)
    await gates.holding(2)
    await heard(db, daemon, times=2)
    assert len(gates.held) == 2
    assert daemon.healthy
    gates.open()
    await check_all(harness, copies)


async def test_changes_that_come_during_a_run_cause_one_more_run(harness, db, orders, gates):
    copy = await harness.declare(TOTALS)
    daemon = await harness.start()
    await harness.check(copy)
    gates.close("view")
    await orders.delete_one({"_id": 4})
    await gates.holding()
    gates.runs.clear()
    for order in (5, 6, 7):
        await orders.delete_one({"_id": order})
        await heard(db, daemon)
    gates.open()
    await harness.check(copy)
    assert gates.runs["view"] == 1


@pytest.mark.soak
async def test_a_failing_view_waits_twice_as_long_each_time_and_holds_no_other_up(harness, orders, gates):
    clock, failing = ManualClock(), [{"$project": {"share": {"$divide": [1, "$amount"]}}}]
    await harness.declare(failing, "failing")
    await harness.start(clock=clock)

    async def next_try(failures):
        return gates.runs["failing"] == failures and clock.deadlines

    waits = []
    for failures in range(1, 9):
        (due,) = await eventually(lambda failures=failures: next_try(failures))
        waits.append(due - clock.time)
        if failures < 8:
            clock.advance(due - clock.time)
    # A failure that took long lengthens the first waits.
    assert all(wait >= least for wait, least in zip(waits, [1, 2, 4, 8, 16], strict=False))
    assert waits[5:] == pytest.approx([32, 60, 60])
    await harness.check(await harness.declare(TOTALS))
    assert (await harness.views.status("failing")).state == "errored"
    await harness.check(await harness.declare([{"$match": {"amount": {"$gt": 0}}}, *failing], "failing"))


@pytest.mark.soak
async def test_a_view_over_several_views_runs_once_when_all_have_settled(harness, db, orders, gates):
    await harness.declare(TOTALS, "totals")
    await harness.declare([{"$group": {"_id": "$customer", "top": {"$max": "$amount"}}}], "tops")
    join = {"$lookup": {"from": "tops", "localField": "_id", "foreignField": "_id", "as": "tops"}}
    pipeline = [join, {"$project": {"total": 1, "top": "$tops.top"}}]
    both = await harness.declare(pipeline, "both", "totals", max_delay="1h")
    daemon = await harness.start()
    await harness.check(both)
    gates.runs.clear()
    gates.close("tops")
    await orders.update_many({}, {"$inc": {"amount": 5}})
    await asyncio.gather(gates.holding(), harness.views.wait("totals", timeout=30))
    await heard(db, daemon, times=3)
    assert gates.runs["both"] == 0
    gates.open()
    await harness.check(both)
    assert gates.runs["both"] == 1
