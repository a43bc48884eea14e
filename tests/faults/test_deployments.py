"""What real deployments have and a local server lacks: options in the URI, refused commands, lost members."""

import asyncio
import json
import sys

import pytest
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient
from pymongo.server_api import ServerApi

from materializer import Views
from materializer.local import ReplicaSet
from storage import DocumentStorage
from tests.faults.observe import TOTALS, assert_undisturbed, is_commit, serving, until
from tests.support.failpoints import fail_command
from tests.support.harness import Harness, eventually

OPTIONS = [
    "readConcernLevel=local&readPreference=secondary&w=0",
    "readConcernLevel=snapshot&readPreference=nearest&w=1&journal=false&timeoutMS=3000",
    "readConcernLevel=linearizable&readPreference=secondary&w=3&wTimeoutMS=1",
]


async def command(*arguments):
    program = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "materializer", *arguments, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await program.communicate()
    return program.returncode, output.decode()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.first_case
async def test_concerns_and_preferences_in_the_uri_hinder_nothing(harness, uri, db, orders, options):
    harness.uri = f"{uri}&{options}"
    async with AsyncMongoClient(harness.uri) as client:
        harness.views = Views(client[db.name])
        daemon, copy = await serving(harness)
        await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
        await harness.check(copy)
        await harness.views.explain("view")
        assert (await harness.views.verify("view")).ok
        storage = DocumentStorage(client[db.name], "things")
        async with storage.watch(own_writes="publish") as hints:
            await storage.set("a", {"n": 1})
            assert (await anext(hints)).changed == ["a"]
        assert await storage.get("a") == {"n": 1} and await storage.count() == 1
        assert len((await storage.changes()).changed) == 1
    assert (await command("doctor", "--uri", harness.uri, "--database", db.name))[0] == 0
    assert_undisturbed(daemon)


@pytest.mark.soak
async def test_a_view_is_taken_over_where_sessions_cannot_be_killed(harness, proxy, client, uri, db, orders):
    _, copy = await serving(harness, lease=1, close_timeout=0.1)
    async with fail_command(client, "killSessions", errorCode=8000) as refusal:
        with proxy.holding(is_commit) as commits:
            await orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
            await until(lambda: commits)
            with proxy.holding(lambda call: True):  # to the server, the daemon is dead
                await harness.stop()
                harness.uri = uri
                daemon = await harness.start(lease=1)
                await refusal.entered()
                # As the server does when the transaction expires, a minute later.
                transaction = {name: commits[0].command[name] for name in ("lsid", "txnNumber", "autocommit")}
                await proxy.send({"abortTransaction": 1, **transaction, "$db": "admin"})
                await harness.check(copy)
        status, findings = await command("doctor", "--json", "--uri", uri, "--database", db.name)
    assert status == 0 and "killSessions" in json.dumps(findings)
    assert_undisturbed(daemon)


@pytest.mark.parametrize("kind", [AsyncMongoClient, AsyncIOMotorClient])
async def test_the_storage_works_under_the_strict_stable_api(uri, proxy, db, kind):
    client = kind(uri, server_api=ServerApi("1", strict=True))
    storage = DocumentStorage(client[db.name], "things")
    await storage.set("first", {})
    async with AsyncMongoClient(proxy.uri) as stopped:
        slow = DocumentStorage(stopped[db.name], "things", write_lease=0.001)
        with proxy.holding(lambda call: "findAndModify" in call.command or call.name == "delete") as held:
            writing = asyncio.create_task(slow.set("never", {}))
            await until(lambda: held)

            async def is_read():
                await storage.set("later", {})
                return [row.key for row in (await storage.changes()).changed] == ["first", "later"]

            await eventually(is_read, timeout=10)
            writing.cancel()
        await asyncio.gather(writing, return_exceptions=True)
    async with storage.watch(own_writes="publish") as hints:
        await storage.delete("first")
        assert "first" in (await anext(hints)).deleted
    await DocumentStorage(db, "others").set("a", {})
    await asyncio.gather(*filter(None, [client.close()]))


@pytest.mark.soak
async def test_three_members_through_an_election_the_loss_of_one_and_the_loss_of_a_majority():
    with ReplicaSet(3) as servers:
        async with AsyncMongoClient(servers.uri, heartbeatFrequencyMS=500) as client:
            db, harness = client.shop, Harness(servers.uri, client.shop)
            await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(9))
            copy = await harness.declare(TOTALS)

            refreshing = asyncio.create_task(harness.views.refresh("view", timeout=60))
            await eventually(lambda: db["materializer.requests"].find_one())
            await asyncio.to_thread(servers.step_down)
            await harness.start(lease=2, close_timeout=0.2)
            try:
                await refreshing
                await harness.check(copy)

                primary = await asyncio.to_thread(servers.primary)
                secondary, last = (node for node in servers.nodes if node is not primary)
                last.kill()
                copy = await harness.declare(TOTALS, indexes=[{"keys": {"total": 1}}])
                await orders_change_and_arrive(harness, copy)
                assert "total" in str(await db.view.index_information())

                await make_arbiter(client, last)
                secondary.kill()

                async def is_told():
                    return (await harness.views.status("view")).error_code == "no_majority"

                await eventually(is_told)
                where = ("--uri", servers.uri, "--database", "shop")
                (_, status), doctor = await asyncio.gather(
                    command("status", *where), command("doctor", *where)
                )
                assert "Majority writes cannot commit" in status and "Start one" not in status
                assert doctor[0] == 1 and "Majority writes cannot commit" in doctor[1]
            finally:
                await harness.stop()


async def orders_change_and_arrive(harness, copy):
    await harness.db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
    await harness.check(copy)


async def make_arbiter(client, node):
    await client.admin.command("setDefaultRWConcern", defaultWriteConcern={"w": 1})
    config = (await client.admin.command("replSetGetConfig"))["config"]
    # On a busy machine, a primary whose only other vote is the arbiter's steps down after one late reply.
    config["settings"]["electionTimeoutMillis"] = 60_000
    others = [member for member in config["members"] if member["host"] != node.address]
    for members in (others, [*others, {"_id": 9, "host": node.address, "arbiterOnly": True}]):
        config = {**config, "members": members, "version": config["version"] + 1}
        await client.admin.command("replSetReconfig", config)
    await asyncio.to_thread(node.start)

    async def has_joined():
        members = (await client.admin.command("replSetGetStatus"))["members"]
        return any(member["stateStr"] == "ARBITER" for member in members)

    await eventually(has_joined)
