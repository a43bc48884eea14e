"""The log says why a view is rebuilt, and only a rebuild that nobody expects counts as a fallback."""

from structlog.testing import capture_logs

from materializer.daemon.backlog import Backlog
from materializer.daemon.worker.schedule import Schedule
from materializer.plan import Facts, Setting, make_plan
from materializer.views.definition import Definition
from tests.daemon.samples import TOTALS, no_changes, orders, until
from tests.support.clock import ManualClock
from tests.support.harness import PATIENCE, metric

TOP = [{"$sort": {"amount": -1}}, {"$limit": 2}]


async def test_expected_rebuilds_are_logged_with_their_reasons_and_are_no_fallbacks(harness, db):
    await db.orders.insert_many(orders(3))
    clock = ManualClock()
    daemon = await harness.start(clock=clock)

    def reasons():
        return [entry["reason"] for entry in logs if entry["event"] == "rebuilding"]

    with capture_logs() as logs:
        await harness.check(await harness.declare(TOTALS))
        copy = await harness.declare(TOP, refresh_every="10m", min_interval=0)
        await harness.check(copy)
        await harness.views.refresh(["view"], timeout=PATIENCE)
        [index] = (await harness.views.explain("view")).indexes
        await db.orders.create_index(list(index.keys.items()))
        await until(lambda: len(reasons()) == 4)
        await harness.check(copy)
        await until(lambda: clock.deadlines == [600])
        clock.advance(600)
        await until(lambda: len(reasons()) == 5)
        await harness.check(copy)
    assert reasons() == ["first_build", "redefined", "requested", "replanned", "refresh_every"]
    assert metric(daemon, "fallbacks_total") == 0


async def test_a_daemon_rebuilds_rows_that_are_not_marked_as_complete(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    copy = await harness.declare(TOTALS)
    await harness.check(copy)
    await harness.stop()
    await db["storage.logs"].update_one({"unfinished": False}, {"$set": {"unfinished": True}})
    daemon = await harness.start()
    assert no_changes(await harness.check(copy))
    assert metric(daemon, "fallbacks_total", reason="interrupted") == 1


def due_after_a_bulk_write(**fields):
    """When a view is rebuilt whose last rebuild took 20 s and ended at 0, if a bulk write ends at 5."""
    view = Definition.parse({"_id": "view", "source": "orders", "pipeline": TOTALS, **fields})
    schedule = Schedule(view, make_plan(view, {"orders": Facts("collection")}, Setting("_part")), now=0)
    schedule.ran(0, took=20, rerun=True, rest=True)
    backlog = Backlog()
    backlog.stamp(5, None, changes=1000)
    backlog.give_up_on("orders")
    return schedule.due(backlog, rerun=True, urgent=False, trailing=None, news=True)


def test_a_rebuild_starts_a_second_after_a_bulk_write_unless_min_interval_is_set():
    assert due_after_a_bulk_write() == 6
    assert due_after_a_bulk_write(min_interval="30s") == 30
