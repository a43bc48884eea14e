"""What views that step at the same moment share, and how rounds are spaced."""

import pytest
from pymongo.read_concern import ReadConcern

from materializer.daemon.budget import Budget, avoidable
from materializer.engine.committer import Committer
from tests.daemon.gates import gate
from tests.daemon.samples import TOTALS, check_all, delivered, orders, until
from tests.support.clock import ManualClock
from tests.support.harness import eventually, metric


async def test_a_shared_commit_that_one_view_spoils_goes_through_for_the_others(harness, db):
    await db.orders.insert_many(orders(3))
    await db.create_collection("strict", validator={"total": {"$lt": 100}})
    await harness.start()
    inverse = [{"$project": {"inverse": {"$divide": [1, {"$subtract": ["$amount", 500]}]}}}]
    sound = [await harness.declare(TOTALS, name) for name in "ab"]
    unsound = [await harness.declare(TOTALS, "strict"), await harness.declare(inverse, "inverse")]
    await check_all(harness, [*sound, *unsound])
    await db.orders.insert_one({"customer": "c0", "amount": 500})
    await check_all(harness, sound)
    for name in ("strict", "inverse"):
        await harness.until_state(name, "errored")


@pytest.mark.parametrize("share", [0.1, 0.25, 1])
def test_work_without_end_takes_its_share_of_the_time(share):
    budget = Budget(share, clock := ManualClock())
    for _ in range(10_000):
        clock.advance(max(budget.next_start - clock.now(), 0) + 0.02)
        budget.spend(0.02)
    assert 200 / clock.now() == pytest.approx(share, rel=0.01)
    clock.advance(10)
    budget.spend(0.02)
    assert budget.next_start <= clock.now()


def test_a_pause_saves_only_what_a_round_costs_whatever_its_size():
    def pause_after(seconds, changes):
        budget = Budget(0.25, clock := ManualClock())
        for _ in range(1000):
            clock.advance(max(budget.next_start - clock.now(), 0) + seconds)
            budget.spend(avoidable(seconds, changes))
        return max(budget.next_start - clock.now(), 0)

    assert pause_after(0.3, changes=1000) == 0
    assert pause_after(0.5, changes=10) == pytest.approx(1.5, rel=0.01)


async def test_steady_writes_are_gathered_until_max_delay_or_until_a_client_waits(harness, db):
    await db.orders.insert_many(orders(3))
    daemon = await harness.start(clock=(clock := ManualClock()), max_load=0.01)
    copy = await harness.declare(TOTALS, max_delay=5)
    await harness.check(copy)
    clock.advance(100)

    async def write():
        await db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})

    def runs():
        return metric(daemon, "runs_total", view="view")

    before = runs()
    with gate(Committer, "commit") as held:
        await write()
        await held.reached()  # a lone write goes at once
        clock.advance(1)
    await until(lambda: runs() == before + 1)
    for _ in range(3):
        await write()
    await until(lambda: clock.deadlines == [106])
    assert runs() == before + 1
    clock.advance(5)
    await eventually(lambda: db.view.find_one({"total": 4}))
    await write()
    await harness.check(copy)


async def test_a_small_step_writes_no_status_until_a_client_waits(harness, db):
    await db.orders.insert_many(orders(3))
    await harness.start()
    await harness.check(await harness.declare(TOTALS))
    await harness.stop()
    await harness.start(lease="1s")
    statuses = db["materializer.status"]
    # A client reads from a snapshot, which holds a heartbeat only once a majority has it.
    daemons = db.get_collection("materializer.daemons", read_concern=ReadConcern("majority"))
    term = (await eventually(lambda: db["materializer.leases"].find_one({"holder": {"$ne": None}})))["term"]
    before = await eventually(lambda: statuses.find_one({"term": term}))
    async with db.client.start_session() as session:
        await db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}}, session=session)
        written = session.operation_time
    await eventually(lambda: daemons.find_one({"cut": {"$gt": written}, "behind": []}))
    assert await statuses.find_one() == before
    assert (await harness.views.status("view")).as_of > written
    await delivered(db)
    assert (await statuses.find_one())["as_of"] >= written
