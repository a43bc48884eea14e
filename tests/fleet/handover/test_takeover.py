"""Daemons that are killed or paused at the worst moment, and commits whose outcome is unknown."""

import asyncio
import signal

import pytest

from materializer.records import LEASES
from storage.log import LOGS
from tests.fleet.observe import shared_out
from tests.fleet.shop import TOTALS
from tests.support.failpoints import fail_command, failpoint
from tests.support.harness import eventually, metric

LEASE = 1
ROWS = [{"$project": {"amount": 1}}]
STEPS = {"max_transaction_rows": 10, "build_range": 10}
SIGNALS = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)


def slow_commits_after(client, count):
    """Leaves the daemon named "victim" unable to finish."""
    blocked = {"blockConnection": True, "blockTimeMS": 1000}
    return fail_command(client, "commitTransaction", skip=count, app_name="victim", **blocked)


async def end(daemon, how):
    assert await daemon.end(how) == (0 if how == signal.SIGTERM else -how), daemon.log
    assert "Traceback" not in daemon.log


@SIGNALS
@pytest.mark.parametrize("pipeline", [ROWS, TOTALS], ids=["rows", "delta"])
@pytest.mark.first_case
async def test_a_first_build_that_is_ended_half_way_is_resumed(harness, client, db, daemons, pipeline, how):
    await db.orders.insert_many({"_id": n, "customer": n % 7, "amount": n} for n in range(200))
    copy = await harness.declare(pipeline)
    async with slow_commits_after(client, 3 if pipeline is ROWS else 1) as commits:  # sums need few
        victim = daemons.spawn(app_name="victim", lease=LEASE, close_timeout=0.5, **STEPS)
        await commits.entered(timeout=60)
        await end(victim, how)
    assert (await copy.pull())[-1].as_of is None
    begun = await db[LEASES].find_one()
    assert begun["checkpoint"]["torn"] and begun["checkpoint"]["right_at"] is None
    await db.orders.update_many({"_id": {"$in": [0, 199]}}, {"$inc": {"amount": 1000}})
    await harness.start(**STEPS)
    await harness.check(copy)
    assert (await db[LEASES].find_one())["checkpoint"]["rebuilt"] == begun["checkpoint"]["rebuilt"]


@SIGNALS
@pytest.mark.first_case
async def test_a_large_step_that_is_ended_half_way_is_resumed(harness, client, db, daemons, how):
    await db.orders.insert_many({"_id": n, "customer": n, "amount": n} for n in range(200))
    copy = await harness.declare(TOTALS)
    victim = daemons.spawn(app_name="victim", lease=LEASE, close_timeout=0.5, max_transaction_rows=10)
    await victim.joined()
    await harness.check(copy)
    async with slow_commits_after(client, 3) as commits:
        async with client.start_session() as session, await session.start_transaction():  # so, in one cut
            await db.orders.update_many({}, {"$inc": {"amount": 1000}}, session=session)
        await commits.entered()
        await end(victim, how)
    await copy.pull()  # no row is written before the sums are whole, so these are right at their `as_of`
    assert (await db[LEASES].find_one())["checkpoint"]["torn"]
    successor = await harness.start()
    await harness.check(copy)
    await db.orders.update_many({}, {"$inc": {"amount": 1}})
    await harness.check(copy)
    assert copy.resets == 1
    assert metric(successor, "runs_total", strategy="rerun") == 0


@pytest.mark.parametrize("where", ["before its transaction", "inside its transaction"])
@pytest.mark.first_case
async def test_a_paused_daemon_loses_its_view_commits_nothing_and_rejoins(
    harness, client, db, daemons, orders, where
):
    copy = await harness.declare(TOTALS)
    zombie = await daemons.start(lease=LEASE)
    await harness.check(copy)
    # 1. It is paused while it reserves its numbers, or while it writes a row and so locks its lease.
    collection = LOGS if where == "before its transaction" else "view"
    async with failpoint(client, "hangDuringBatchUpdate", nss=f"{db.name}.{collection}"):
        await orders.update_many({}, {"$inc": {"amount": 1}})
        await eventually(lambda: hanging(client))
        zombie.pause()
    await harness.until_state("view", "unserved")
    # 2. Another takes over, long before the server would end that transaction, and moves on.
    successor = await harness.start(lease=600)
    await harness.check(copy)
    await orders.update_many({}, {"$inc": {"amount": 10}})
    await harness.check(copy)
    assert metric(successor, "runs_total", strategy="rerun") == metric(successor, "fallbacks_total") == 0
    stored = await db.view.find().to_list()
    # 3. It wakes, and tries to finish its run.
    zombie.resume()

    async def gave_way():
        return "run_gave_way" in zombie.log

    await eventually(gave_way)
    await successor.close()
    assert await shared_out(harness, [1]) == {"view": zombie.id}
    assert await db.view.find().to_list() == stored
    await orders.delete_one({"_id": 4})
    await harness.check(copy)


@pytest.mark.parametrize("write", ["delete", "insert"])
@pytest.mark.first_case
async def test_a_paused_daemon_does_not_take_its_successors_rows_for_a_fault(
    harness, client, db, daemons, orders, write
):
    """When it wakes, the row that it was about to remove is gone, or the one to add is there."""
    copy = await harness.declare(ROWS)
    zombie = await daemons.start(app_name="victim", lease=LEASE)
    await harness.check(copy)
    blocked = {"blockConnection": True, "blockTimeMS": 1000, "namespace": orders.full_name}
    async with fail_command(client, "aggregate", times=1, app_name="victim", **blocked) as reading:
        await (orders.delete_one({"_id": 4}) if write == "delete" else orders.insert_one({"amount": 1}))
        await reading.entered()
        zombie.pause()
    await harness.until_state("view", "unserved")
    successor = await harness.start(lease=600)
    await harness.check(copy)
    await successor.close()
    zombie.resume()
    assert await shared_out(harness, [1]) == {"view": zombie.id}
    await orders.delete_one({"_id": 5})
    await harness.check(copy)
    assert "drift" not in zombie.log and "confirming_error" not in zombie.log


@pytest.mark.soak
async def test_a_rebuild_by_a_paused_daemon_resets_no_reader(harness, client, db, daemons, orders):
    """1. A is paused as it begins a rebuild. 2. B takes over and commits. 3. A finds rows it never wrote."""
    copy = await harness.declare(TOTALS)
    zombie = await daemons.start(app_name="victim", lease=LEASE)
    await harness.check(copy)
    blocked = {"blockConnection": True, "blockTimeMS": 1000}
    async with fail_command(client, "count", times=1, app_name="victim", **blocked) as sizing:
        refresh = asyncio.create_task(harness.views.refresh("view"))
        await sizing.entered()
        zombie.pause()
    await harness.until_state("view", "unserved")
    await harness.start(lease=600)
    await asyncio.gather(refresh, return_exceptions=True)
    await orders.update_many({}, {"$inc": {"amount": 1}})
    await harness.check(copy)
    zombie.resume()

    async def gave_way():
        return "run_gave_way" in zombie.log

    await eventually(gave_way)
    await harness.check(copy)
    assert copy.resets == 1


async def hanging(client):
    operations = [{"$currentOp": {}}, {"$match": {"failpointMsg": "hangDuringBatchUpdate"}}]
    return await (await client.admin.aggregate(operations)).to_list()


@pytest.mark.parametrize("times", [1, 9], ids=["asked again", "given up"])
async def test_a_commit_whose_reply_is_lost_is_counted_once(harness, client, db, orders, times):
    copy = await harness.declare(TOTALS)
    daemon = await harness.start()
    await harness.check(copy)
    # The server commits, and then reports that it cannot tell whether it has.
    unknown = {"writeConcernError": {"code": 64, "errmsg": "timed out"}}
    async with fail_command(client, "commitTransaction", times=times, **unknown) as commits:
        await orders.update_one({"_id": 4}, {"$inc": {"amount": 100}})
        await commits.entered()
        await harness.check(copy)
    await orders.update_many({}, {"$inc": {"amount": 1}})
    await harness.check(copy)
    assert metric(daemon, "fallbacks_total") == 0
    has_claimed_again = (await db[LEASES].find_one())["claim"] > 1  # which alone tells whether it committed
    assert has_claimed_again == (times > 1)
