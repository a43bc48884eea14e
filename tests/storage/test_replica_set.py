"""On three nodes with authentication."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest
from bson import Timestamp
from pymongo import AsyncMongoClient, ReadPreference
from pymongo.read_concern import ReadConcern
from pymongo.uri_parser import parse_uri

from materializer.local import ReplicaSet
from storage import DocumentStorage, StorageError
from storage.log import LOGS
from tests.storage.actors import Copy, View, soon, until
from tests.support.failpoints import failpoint


@pytest.fixture(scope="module")
def server():
    with ReplicaSet(3, auth=True, parameters={"enableTestCommands": True}) as replica_set:
        yield replica_set


@pytest.fixture
async def as_role(server, db):
    clients = []

    async def connect(role):
        await db.command("createUser", role, pwd="secret", roles=[role])
        hosts = [node.address for node in server.nodes]
        clients.append(AsyncMongoClient(hosts, username=role, password="secret", authSource=db.name))
        return DocumentStorage(clients[-1][db.name], "things")

    yield connect
    for client in clients:
        await client.close()


@pytest.mark.soak
async def test_reading_needs_only_read_and_writing_only_read_write(as_role, db):
    reader, writer = await as_role("read"), await as_role("readWrite")
    await writer.set("a", {})
    assert await Copy(reader).pull() == {"a": {}}
    assert (await reader.get("a"), await reader.find(), await reader.count()) == ({}, [{}], 1)
    async with aclosing(reader.follow()) as pages, reader.watch() as hints:
        await soon(pages)
        await writer.delete("a")
        assert (await soon(pages)).deleted == (await soon(hints)).deleted == ["a"]
        await db.things.insert_one({"_id": "raw"})
        with pytest.raises(StorageError, match='raw_writes="ignore"'):
            await soon(hints)
    async with writer.watch():
        await until(lambda: reader.get("raw"))


@pytest.mark.soak
async def test_a_commit_that_lacks_a_majority_when_a_follower_starts_still_wakes_it(server, steps, db):
    """1. The secondaries stop. 2. The primary alone commits. 3. The follower starts. 4. They catch up."""
    storage = DocumentStorage(db, "things")
    await storage.set("a", {})
    login, primary = parse_uri(server.uri), server.primary()
    options = {"directConnection": True, "username": login["username"], "password": login["password"]}
    async with aclosing(storage.follow()) as pages, AsyncExitStack() as stopped:
        write = asyncio.ensure_future(DocumentStorage(steps.db, "things").set("b", {}))
        async with steps.held(write, before="commitTransaction", then_wait=False):
            for node in set(server.nodes) - {primary}:
                secondary = await stopped.enter_async_context(AsyncMongoClient(node.address, **options))
                stop = await stopped.enter_async_context(failpoint(secondary, "stopReplProducer"))
                await stop.entered()
        await until(lambda: db.things.find_one("b"))
        assert [row.key for row in (await soon(pages)).changed] == ["a"]
        await stopped.aclose()
        await write
        assert [row.key for row in (await soon(pages)).changed] == ["b"]


async def test_a_node_that_lags_behind_the_reader_neither_resets_it_nor_tells_an_old_as_of(server, steps, db):
    """1. A secondary stops. 2. A view commits. 3. The reader sees that. 4. It asks the secondary."""
    view, copy = await View(steps.db).claim(), Copy(DocumentStorage(db, "things"))
    await view.run({"a": {}}, Timestamp(1, 1))
    login, node = parse_uri(server.uri), next(iter(set(server.nodes) - {server.primary()}))
    options = {"directConnection": True, "username": login["username"], "password": login["password"]}

    async def is_waiting_or_answered():
        waiting = {"command.aggregate": LOGS, "command.readConcern.afterClusterTime": {"$exists": True}}
        found = await secondary.admin.aggregate([{"$currentOp": {}}, {"$match": waiting}])
        return read.done() or await found.to_list()

    def prefer_it(servers):
        return [one for one in servers if one.address[1] == node.port or one.is_writable]

    async with (
        AsyncMongoClient(server.uri, server_selector=prefer_it) as lagging,
        AsyncMongoClient(node.address, **options) as secondary,
        AsyncExitStack() as stopped,
    ):
        run = view.run({"b": {}}, Timestamp(2, 1))
        async with steps.held(run, before=0):
            seen = secondary[db.name].get_collection(LOGS, read_concern=ReadConcern("majority"))
            await until(lambda: seen.find_one({"last": 1}))
            await (await stopped.enter_async_context(failpoint(secondary, "stopReplProducer"))).entered()
        assert set(await copy.pull()) == {"a", "b"}
        copy.storage = DocumentStorage(lagging[db.name], "things", read_preference=ReadPreference.SECONDARY)
        read = asyncio.ensure_future(copy.step())
        await until(is_waiting_or_answered)
        await stopped.aclose()
        assert (await read).as_of == Timestamp(2, 1)
    assert copy.resets == 1


async def test_following_watching_and_writing_go_on_across_a_step_down(server, db):
    storage, writer = DocumentStorage(db, "things"), DocumentStorage(db, "things")
    await writer.set("first", {})
    copy, hinted = Copy(storage), set()
    async with aclosing(storage.follow()) as pages, storage.watch() as hints:
        copy.apply(await soon(pages))
        former = server.primary()
        stepping, written = asyncio.ensure_future(asyncio.to_thread(server.step_down)), set()
        while not stepping.done():
            written |= set(await writer.set_many({str(len(written)): {}}))
        assert stepping.result() is not former
        await db.things.insert_one({"_id": "raw"})
        while "raw" not in copy.rows:
            copy.apply(await soon(pages))
        while "raw" not in hinted:
            hint = await soon(hints)
            assert not hint.reset
            hinted.update(hint.changed)
    assert hinted == set(copy.rows) - {"first"} == written | {"raw"}
    assert copy.resets == 1
