"""No error that says nothing about a view rebuilds it or makes it `errored`, and none stays hidden."""

import asyncio
from contextlib import ExitStack

import httpx
import pytest
from structlog.testing import capture_logs

from materializer.web.apps import monitoring_app
from tests.faults.observe import (
    TOTALS,
    assert_undisturbed,
    end_the_waiting_reply,
    is_claim,
    is_commit,
    is_read,
    opens_stream,
    opens_transaction,
    serving,
    until,
    until_retrying,
)
from tests.support.harness import Harness, eventually, metric
from tests.support.proxy import proxy_to

# From the server's error_codes.yml.
RETRIABLE = [6, 7, 89, 91, 134, 189, 262, 317, 358, 384, 402, 406, 407, 412, 453, 9001, 10107, 11600, 11602]
RETRIABLE += [13435, 13436, 50915, 91331, 10045600]
OVERLOAD = [365, 433, 449, 450, 462]
TIME_LIMITS_AND_RENEWALS = [18, 50, 202, 234, 290, 391]
UNKNOWN = [1, 8000]
LABELS = [
    "RetryableError",
    "SystemOverloadedError",
    "ResumableChangeStreamError",
    "TransientTransactionError",
]
ERRORS = [(code, []) for code in (*RETRIABLE, *OVERLOAD, *TIME_LIMITS_AND_RENEWALS, *UNKNOWN)]
ERRORS += [(7654321, [label]) for label in LABELS]
ERRORS += [(234, ["ResumableChangeStreamError"]), (462, ["SystemOverloadedError", "RetryableError"])]
INTERRUPTIONS = [24, 43, 90, 96, 175, 237, 279, 314, 355, 11601, 46841]
STALE_ROUTING_AND_SHORTAGES = [133, 150, 249, 261, 264, 13388]
MORE_ERRORS = [(code, []) for code in (*INTERRUPTIONS, *STALE_ROUTING_AND_SHORTAGES)]
MORE_ERRORS += [(code, [label]) for code in (*OVERLOAD, *TIME_LIMITS_AND_RENEWALS, 407) for label in LABELS]
COMMANDS = {
    "stream": lambda call: call.is_stream,
    "opening a stream": opens_stream,
    "read": is_read,
    "claim": is_claim,
    "first write": opens_transaction,
    "commit": is_commit,
}


@pytest.mark.parametrize(
    "injected",
    [pytest.param(ERRORS, id="retriable"), pytest.param(MORE_ERRORS, id="others", marks=pytest.mark.soak)],
)
@pytest.mark.soak
async def test_each_passing_error_at_each_kind_of_command_costs_only_a_retry(server, client, db, injected):
    async def go_through(errors, own):
        await own.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(9))
        async with proxy_to(server.nodes[0]) as proxy:
            harness = Harness(
                f"{proxy.uri}&retryReads=false&retryWrites=false&serverMonitoringMode=poll", own
            )
            try:
                daemon, copy = await serving(harness)
                for code, labels in errors:
                    await harness.views.pause("view")
                    await eventually(lambda: own["materializer.status"].find_one({"state": "paused"}))
                    await own.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
                    with ExitStack() as faults:
                        refused = {
                            kind: faults.enter_context(proxy.failing(when, code, times=1, errorLabels=labels))
                            for kind, when in COMMANDS.items()
                        }
                        await harness.views.resume("view")
                        await harness.check(copy)
                    assert all(refused.values()), (code, refused)
                    assert_undisturbed(daemon, (code, labels))
                assert copy.resets == 1
            finally:
                await harness.stop()
                await client.drop_database(own)

    # After some of these the driver waits half a second, so several daemons share them.
    async with asyncio.TaskGroup() as group:
        for share in range(8):
            group.create_task(go_through(injected[share::8], client[f"{db.name}_{share}"]))


@pytest.mark.parametrize(
    ("kind", "duty"),
    [("opening a stream", "stream"), ("read", "run"), ("claim", "claim"), ("first write", "run")],
)
@pytest.mark.first_case
async def test_what_keeps_failing_shows_in_the_status_the_health_and_the_log(
    harness, db, proxy, orders, kind, duty
):
    daemon, copy = await serving(harness, lease=2)
    http = httpx.AsyncClient(
        transport=httpx.ASGITransport(monitoring_app(daemon, harness.db)), base_url="http://localhost"
    )
    with capture_logs() as log, proxy.failing(COMMANDS[kind], 24 if duty == "run" else 8000):
        if duty == "stream":
            with proxy.failing(COMMANDS["stream"], 8000, times=1) as broken:
                await end_the_waiting_reply(harness.db)
                await until(lambda: broken)
        elif duty == "claim":
            await harness.declare(TOTALS, debounce=0.001)
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        status = await until_retrying(harness)
        assert duty in status.error and "Refused by the proxy" in status.error and status.state != "errored"
        health = await http.get("/healthz")
        assert health.status_code == 503 and duty in health.json()["error"]
        assert [line["duty"] for line in log if line["event"] == "keeps_failing"] == [duty]
    await harness.check(copy)
    await until(lambda: daemon.healthy)
    assert (await harness.views.wait("view")).error is None
    assert_undisturbed(daemon)


async def test_a_time_that_can_never_be_read_is_left_behind(harness, proxy, db, orders):
    """Through mongos, that is so of every time before a change to a collection's definition."""
    daemon, copy = await serving(harness)
    with proxy.holding(is_read) as held:
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        await until(lambda: held)
        changed = (await db.command("insert", "elsewhere", documents=[{}]))["operationTime"]
        faults = ExitStack()
        faults.enter_context(proxy.failing(lambda call: is_read(call) and call.read_time <= changed, 246))
        await orders.update_one({"_id": 1}, {"$inc": {"amount": 1}})
    with faults:
        await harness.check(copy)
    assert metric(daemon, "failures_total") == 0


async def test_an_overloaded_server_gets_smaller_transactions_and_no_rebuild(harness, proxy, db):
    await db.orders.insert_many({"_id": n, "text": "a" * 1000} for n in range(40))
    daemon, copy = await serving(harness, [{"$project": {"text": 1}}])
    with proxy.failing(
        lambda call: "autocommit" in call.command and len(call.message) > 15_000, 462
    ) as refused:
        async with db.client.start_session() as session, await session.start_transaction():
            await db.orders.update_many({}, {"$set": {"text": "b" * 1000}}, session=session)
        await harness.check(copy)
    assert refused
    assert_undisturbed(daemon)


async def test_connections_that_were_made_while_the_node_was_starting_are_replaced(harness, proxy, orders):
    daemon, copy = await serving(harness)
    spoiled = []

    async def without_sessions(hello):
        return {name: value for name, value in hello.items() if name != "logicalSessionTimeoutMinutes"}

    async def reconnect_to_a_starting_node(call):
        if "compression" in call.command and len(spoiled) < 6:
            call.on_reply = without_sessions
            spoiled.append(call)

    with proxy.rule(reconnect_to_a_starting_node):
        proxy.hang_up()
        await orders.update_many({}, {"$inc": {"amount": 1}})
        await harness.check(copy)
    assert spoiled
    assert_undisturbed(daemon)


@pytest.mark.parametrize("times", [1, None], ids=["once", "always"])
async def test_a_rerun_is_blamed_for_a_lost_snapshot_only_if_a_new_one_goes_too(harness, db, proxy, times):
    await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(9))
    copy = await harness.declare(TOTALS, mode="rerun")
    await harness.start()
    await harness.check(copy)

    async def is_blamed():
        return (await harness.views.status("view")).error_code == "snapshot_too_old"

    with capture_logs() as logs, proxy.failing(is_read, 239, times=times) as refused:
        await db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        await (harness.check(copy) if times else eventually(is_blamed))
    assert refused and any(entry["event"] == "view_errored" for entry in logs) == (times is None)


@pytest.mark.soak
@pytest.mark.parametrize(("refusals", "rebuilds"), [(2, 0), (3, 1)])
async def test_a_snapshot_counts_as_gone_after_three_refusals(harness, proxy, orders, refusals, rebuilds):
    daemon, copy = await serving(harness)
    times = []

    def is_of_the_old_values(call):
        times.extend([call.read_time] if is_read(call) else [])
        return is_read(call) and call.read_time == times[0]

    with proxy.failing(is_of_the_old_values, 246, times=refusals):
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="snapshot_gone") == rebuilds
