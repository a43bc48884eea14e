"""Closing a daemon, and daemons that must close themselves."""

import asyncio
import gc
import os
import signal

import pytest
from pymongo import AsyncMongoClient

from materializer import Materializer, MaterializerError, Settings
from materializer.daemon.reporter import Reporter
from materializer.daemon.worker.maintainer import ViewMaintainer
from materializer.local import ReplicaSet
from materializer.records import DAEMONS, LEASES
from storage.server import transaction
from tests.fleet.observe import heard
from tests.fleet.shop import TOTALS, check_all
from tests.support.failpoints import fail_command
from tests.support.harness import PATIENCE, Harness, eventually
from tests.support.oracle import aggregate, assert_same_rows


@pytest.fixture(autouse=True)
async def nothing_stray():
    """No task is left, and none ends with an exception that nobody looks at."""
    reported = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: reported.append(context))
    yield
    gc.collect()
    assert not reported
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("materializer")]


@pytest.mark.soak
async def test_runs_in_flight_commit_and_nothing_new_is_run_or_claimed(harness, db, orders, gates):
    copies = {"a": await harness.declare(TOTALS, "a"), "b": await harness.declare(TOTALS, "b", "refunds")}
    await db.create_collection("refunds")
    daemon = await harness.start(concurrency=1, close_timeout=600)
    await check_all(harness, copies)
    gates.close("a", "b")
    gates.runs.clear()
    await orders.delete_one({"_id": 4})
    await gates.holding()
    await db.refunds.insert_one({"amount": 1})
    await heard(db, daemon)
    (in_flight,) = gates.held
    expected = await aggregate(db, copies[in_flight].view)
    closing = asyncio.create_task(daemon.close())
    await harness.declare(TOTALS, "late")
    await orders.delete_one({"_id": 5})
    await heard(db, daemon)
    assert not daemon.healthy
    gates.open()
    await closing
    await copies[in_flight].pull()
    assert_same_rows(copies[in_flight].rows.values(), expected)
    assert gates.runs == {in_flight: 1}
    assert {lease["_id"]: lease["holder"] async for lease in db[LEASES].find()} == {"a": None, "b": None}
    await harness.start()
    await check_all(harness, copies)


@pytest.mark.soak
async def test_a_run_that_outlasts_close_timeout_is_left_to_the_next_daemon(harness, orders, gates):
    copy = await harness.declare(TOTALS)
    daemon = await harness.start(close_timeout=0.5, lease=2)
    await harness.check(copy)
    gates.close("view")
    await orders.delete_one({"_id": 4})
    await gates.holding()
    await daemon.close()
    assert not gates.held
    gates.open()
    await harness.start()
    await harness.check(copy)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
@pytest.mark.first_case
async def test_closing_does_not_wait_for_a_server_that_is_gone(monkeypatch, how):
    in_transaction = asyncio.Event()

    async def hang(*arguments):
        in_transaction.set()
        await asyncio.Event().wait()

    # Whatever waits for the server would now do so for longer than the test's patience.
    monkeypatch.setattr(transaction, "_ABORT_TIMEOUT", 600)
    with ReplicaSet() as server:
        async with AsyncMongoClient(server.uri) as client:
            harness = Harness(server.uri, client.shop)
            copy = await harness.declare(TOTALS)
            daemon = await harness.start(close_timeout=0.5, connect_timeout=600)
            await harness.check(copy)
            monkeypatch.setattr(transaction, "_commit", hang)
            await client.shop.orders.insert_one({"customer": 1, "amount": 1})
            await in_transaction.wait()
        os.kill(server.nodes[0].pid, how)
        async with asyncio.timeout(10):
            await daemon.close()


@pytest.mark.parametrize("command", ["hello", "createIndexes", "aggregate", "getMore", "find"])
async def test_closing_while_it_starts_leaves_nothing_behind(harness, client, db, uri, command):
    await harness.declare(TOTALS)
    daemon = Materializer(Settings(uri=uri, database=db.name, close_timeout=PATIENCE))
    blocked = {"blockConnection": True, "blockTimeMS": 500}
    async with fail_command(client, command, times=1, app_name="materializer", **blocked) as reached:
        starting = asyncio.create_task(daemon.start())
        await reached.entered()
        await daemon.close()
    await starting
    assert not daemon.healthy
    assert await db[DAEMONS].count_documents({}) == 0
    assert await db[LEASES].count_documents({"holder": {"$ne": None}}) == 0


@pytest.mark.parametrize(("owner", "method"), [(Reporter, "_look_around"), (ViewMaintainer, "step")])
@pytest.mark.first_case
async def test_a_task_that_fails_closes_the_daemon_with_an_error(
    harness, db, orders, monkeypatch, owner, method
):
    async def fail(*arguments):
        raise ZeroDivisionError

    copy = await harness.declare(TOTALS)
    daemon = await harness.start(lease=2)
    await harness.check(copy)
    harness.daemons.remove(daemon)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fail)
        await orders.delete_one({"_id": 4})
        with pytest.raises(MaterializerError, match="ZeroDivisionError"):
            await asyncio.wait_for(daemon.wait_closed(), PATIENCE)
    assert not daemon.healthy
    await harness.start()
    await harness.check(copy)


@pytest.mark.parametrize("name", ["Feed.follow", "Coordinator.serve", "replay", "view view"])
async def test_a_task_that_someone_else_cancels_closes_the_daemon_with_an_error(harness, name):
    daemon = await harness.start()
    await harness.check(await harness.declare(TOTALS))
    harness.daemons.remove(daemon)
    next(task for task in asyncio.all_tasks() if task.get_name() == f"materializer {name}").cancel()
    with pytest.raises(MaterializerError, match="one of its tasks failed"):
        await asyncio.wait_for(daemon.wait_closed(), PATIENCE)
    assert not daemon.healthy


async def test_it_is_not_healthy_while_its_ticks_do_not_come_back(harness, client):
    daemon = await harness.start(lease=2)

    async def health_is(expected):
        return daemon.healthy is expected

    async with fail_command(client, ["aggregate", "getMore"], app_name="materializer", errorCode=6):
        await eventually(lambda: health_is(False))
    await eventually(lambda: health_is(True))
