"""The limits of Atlas's Free and Flex clusters, as a proxy imposes them. Atlas gives them all one code."""

import httpx
import pytest
from pymongo import AsyncMongoClient

from materializer import Views
from materializer.web.apps import monitoring_app
from tests.cli.test_doctor import cramped  # noqa: F401
from tests.faults.observe import TOTALS, assert_undisturbed, is_read, serving
from tests.support.harness import PATIENCE, eventually, metric
from tests.support.proxy import proxy_to

ATLAS = {"code": 8000, "codeName": "AtlasError"}
LATEST = [{"$group": {"_id": "$customer", "most": {"$max": "$amount"}}}]


def is_too_long(call):
    return len(call.command.get("explain", call.command).get("pipeline", ())) > 50


def is_forbidden(call):
    return call.name in ("bulkWrite", "killSessions", "getParameter") or call.mentions("$currentOp")


def makes_a_collection(call):
    return call.name in ("create", "createIndexes") and call.command[call.name] == "limited"


async def health(daemon, db):
    transport = httpx.ASGITransport(monitoring_app(daemon, db))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        return (await http.get("/healthz")).status_code


async def test_views_work_where_commands_are_forbidden(cli, harness, db, proxy, orders):
    with proxy.failing(is_forbidden, **ATLAS), proxy.failing(is_too_long, **ATLAS):
        daemon, copy = await serving(harness, LATEST)
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 100}})
        await harness.check(copy)
        doctor = await cli("doctor", "--uri", proxy.uri)
    assert_undisturbed(daemon)
    assert doctor.status == 0 and "clusterMonitor" not in doctor.out


@pytest.mark.parametrize(
    ("is_refused", "reply", "advice"),
    [
        (is_too_long, {**ATLAS, "errmsg": "Pipeline length greater than 50 not supported"}, "50 stages"),
        (makes_a_collection, {**ATLAS, "errmsg": "already using 500 collections of 500"}, "500 collections"),
        (is_read, {"code": 50, "errmsg": "operation exceeded time limit"}, "defaultMaxTimeMS"),
        (is_read, {"code": 411, "errmsg": "Query rejected by admin query settings"}, "server's log"),
    ],
    ids=["stages", "collections", "time", "query settings"],
)
@pytest.mark.first_case
async def test_a_refusal_of_one_view_stops_that_view_alone_and_skips_nothing(
    harness, db, proxy, orders, is_refused, reply, advice
):
    daemon, other = await serving(harness, lease=60)
    pipeline = [{"$set": {"amount": {"$add": ["$amount", step]}}} for step in range(51)]
    with proxy.failing(lambda call: call.command.get("comment") == "limited" and is_refused(call), **reply):
        copy = await harness.declare(pipeline, "limited", on_error="skip")

        async def is_told():
            assert await health(daemon, db) == 200
            return (status := await harness.views.status("limited")).error and status

        status = await eventually(is_told)
        assert (status.state, status.error_code, status.skipped) == ("errored", "server_refused", 0)
        assert reply["errmsg"] in status.error and advice in status.error
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        await harness.check(other)
        assert await health(daemon, db) == 200
    await harness.until_state("limited", "ok")
    await harness.check(copy)


async def test_a_built_view_that_is_refused_for_a_while_goes_on_with_no_rebuild(harness, proxy, orders):
    daemon, copy = await serving(harness, [{"$project": {"amount": 1}}])
    with proxy.failing(is_read, **ATLAS):
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        await harness.until_state("view", "errored")
    await harness.until_state("view", "ok")
    await harness.check(copy)
    assert metric(daemon, "fallbacks_total") == 0


async def test_a_reader_whom_atlas_forbids_to_write_can_wait(harness, proxy, db, orders):
    await serving(harness, TOTALS)
    async with AsyncMongoClient(proxy.uri) as reader:
        with proxy.failing(lambda call: call.name == "update" and call.mentions("wait/"), **ATLAS) as refused:
            await orders.insert_one({"customer": 0, "amount": 1})
            assert (await Views(reader[db.name]).wait("view", timeout=PATIENCE)).state == "ok"
    assert refused


async def test_doctor_advises_no_command_that_atlas_forbids(cli, cramped):  # noqa: F811
    async def with_atlas_names(hello):
        return {**hello, "hosts": ["cluster0-shard-00-00.example.mongodb.net:27017"]}

    async def be_atlas(call):
        if call.name == "hello" and call.command["$db"] == "shop":  # not those that the driver acts on
            call.on_reply = with_atlas_names

    said = ""
    async with proxy_to(cramped.nodes[0]) as proxy:
        with proxy.rule(be_atlas):
            for login, source in (
                (cramped.uri.partition("@")[0], "admin"),
                ("mongodb://read:hunter2", "shop"),
            ):
                uri = f"{proxy.uri.replace('mongodb://', f'{login}@')}&authSource={source}"
                said += (await cli("doctor", "--uri", uri, "--database", "shop")).out
    assert [word for word in ("setParameter", "replSetResizeOplog", "grantRolesToUser") if word in said] == []
    assert all(words in said for words in ("Atlas's support", "oplog window", "Database Access"))
