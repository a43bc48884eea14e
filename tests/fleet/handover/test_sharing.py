"""Several daemons on one database."""

import asyncio

import pytest

from materializer.records import DAEMONS, LEASES
from tests.fleet.observe import heard, shared_out
from tests.fleet.shop import TOTALS, check_all
from tests.support.harness import eventually, metric

pytestmark = pytest.mark.usefixtures("orders")
NEVER_EXPIRES = 3600


@pytest.mark.soak
async def test_daemons_share_evenly_and_hand_over_at_once_without_a_rebuild(harness, db, orders):
    copies = {name: await harness.declare(TOTALS, name) for name in "abcdef"}
    first = await harness.start(lease=NEVER_EXPIRES)
    await shared_out(harness, [6])
    others = []
    for shares in ([3, 3], [2, 2, 2]):
        others.append(await harness.start(lease=NEVER_EXPIRES))
        await orders.update_many({}, {"$inc": {"amount": 1}})
        await shared_out(harness, shares)
    await first.close()
    for daemon in others:  # else one could make the step of a view that it is about to hand to the other
        await heard(db, daemon)
    await orders.update_many({}, {"$inc": {"amount": 1}})
    assert set((await shared_out(harness, [3, 3])).values()) == {daemon.id for daemon in others}
    await check_all(harness, copies)
    for daemon in others:
        assert metric(daemon, "runs_total", strategy="delta") >= 3
        assert metric(daemon, "runs_total", strategy="rerun") == metric(daemon, "fallbacks_total") == 0


async def test_a_restarted_daemon_replays_what_it_missed(harness, db, orders):
    copy = await harness.declare(TOTALS)
    first = await harness.start()
    await harness.check(copy)
    await first.close()
    assert (await harness.views.status("view")).state == "unserved"
    assert await db[DAEMONS].count_documents({}) == 0
    await orders.delete_one({"_id": 4})
    second = await harness.start()
    await harness.check(copy)
    assert metric(second, "runs_total") == metric(second, "runs_total", strategy="delta") == 1


@pytest.mark.soak
async def test_idle_views_move_on_while_a_stopping_daemon_ends_its_last_run(harness, orders, gates):
    await harness.declare(TOTALS, "busy")
    leaving = await harness.start(lease=NEVER_EXPIRES, close_timeout=600)
    await shared_out(harness, [1])
    staying = await harness.start(lease=NEVER_EXPIRES)
    for name in "abc":
        await harness.declare(TOTALS, name)
    mine = [name for name, by in (await shared_out(harness, [2, 2])).items() if by == leaving.id]
    gates.close(mine[0])
    await orders.delete_one({})
    await gates.holding()
    closing = asyncio.create_task(leaving.close())
    holders = await shared_out(harness, [1, 3])
    assert [holders[name] for name in mine] == [leaving.id, staying.id]
    gates.open()
    await closing


@pytest.mark.usefixtures("patient_waits")
async def test_a_view_waits_for_a_daemon_of_its_queue(harness):
    plain, heavy = await harness.declare(TOTALS, "plain"), await harness.declare(TOTALS, "big", queue="heavy")
    general = await harness.start()
    await harness.check(plain)
    assert (await harness.views.status("big")).state == "unserved"
    with pytest.raises(TimeoutError, match="unserved"):
        await harness.views.wait("big", timeout=0.2)
    special = await harness.start(queues=["heavy", "other"])
    await harness.check(heavy)
    assert await shared_out(harness, [1, 1]) == {"plain": general.id, "big": special.id}

    await harness.declare(TOTALS, "plain", queue="other")
    assert await shared_out(harness, [2]) == {"plain": special.id, "big": special.id}
    assert metric(special, "runs_total", view="plain", strategy="rerun") == 0


async def test_a_view_without_a_queue_is_in_the_configured_default_one(harness, db):
    copy = await harness.declare(TOTALS)
    await harness.declare(TOTALS, "named", queue="default")
    daemon = await harness.start(default_queue="main")
    await harness.check(copy)
    await heard(db, daemon)
    assert await db[LEASES].distinct("_id") == ["view"]


async def test_a_daemon_whose_lease_was_deleted_claims_the_view_again(harness, db, orders):
    copy = await harness.declare(TOTALS)
    await harness.start()
    await harness.check(copy)
    await db[LEASES].delete_many({})
    await eventually(lambda: db[LEASES].find_one())
    await orders.delete_one({"_id": 4})
    await harness.check(copy)
