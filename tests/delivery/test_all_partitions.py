"""One consumer for all partitions of a view, and the identities of deleted rows."""

import asyncio
import pickle
import random
from contextlib import aclosing
from datetime import datetime

import pytest
from bson import ObjectId
from pymongo import MongoClient

from storage import DocumentStorage, StorageError, sync
from tests.delivery.receiver import SECRET, Receiver
from tests.faults.observe import until
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import assert_same_rows
from tests.web.site import TOTALS, listening

pytestmark = pytest.mark.usefixtures("patient_releases")


class Mirror:
    """Each partition's rows, and which partitions' last pages had an `as_of`."""

    def __init__(self):
        self.rows, self.whole, self.resets = {}, {}, 0

    def apply(self, page):
        rows = self.rows[page.partition] = {} if page.reset else self.rows[page.partition]
        rows |= {row.key: row.value for row in page.changed}
        for key in page.deleted:
            rows.pop(key, None)
        self.whole[page.partition] = page.as_of is not None
        self.resets += page.reset


async def totals(db):
    """By tenant and key, from the server."""
    found = {}
    for org in await db.orders.distinct("org"):
        rows = await (await db.orders.aggregate([{"$match": {"org": org}}, *TOTALS])).to_list()
        found[org] = {row["_id"]: row for row in rows}
    return found


@pytest.mark.parametrize("fields", [{"together": "group"}, {}])
@pytest.mark.first_case
async def test_one_consumer_keeps_every_tenant_equal_through_breaks_and_a_rewind(harness, db, fields):
    chance, mirror, storage = random.Random(0), Mirror(), DocumentStorage(db, "view")
    tenants = ["acme", 5, "5", ObjectId()]

    async def write(count):
        orders = (
            {"org": chance.choice(tenants), "customer": f"c{chance.randrange(9)}"} for _ in range(count)
        )
        await db.orders.insert_many({**order, "amount": 1} for order in orders)
        await db.orders.delete_many({"customer": f"c{chance.randrange(9)}"})

    async def consume():
        async with aclosing(storage.consume("index", limit=3, all_partitions=True)) as pages:
            async for page in pages:
                mirror.apply(page)

    async def has_caught_up():
        [consumer] = (await harness.views.status("view")).consumers
        is_equal = {org: rows for org, rows in mirror.rows.items() if rows} == await totals(db)
        return is_equal and all(mirror.whole.values()) and (consumer.behind, consumer.partition) == (0, None)

    await write(30)
    await harness.start(max_transaction_rows=5)
    await harness.declare(TOTALS, partition_by="org", **fields)
    await harness.views.wait("view", timeout=PATIENCE)
    for _ in range(2):  # the second of these pages is not finished, and so comes again
        async with aclosing(storage.consume("index", limit=3, all_partitions=True)) as pages:
            mirror.apply(await anext(pages))
            await anext(pages)
        await write(3)
    assert (await storage.consumers())[0].behind > 0

    consuming = asyncio.create_task(consume())
    await eventually(has_caught_up)
    tenants.append("new")
    await write(40)
    await db.orders.delete_many({"org": "acme"})
    await eventually(has_caught_up)
    assert mirror.resets == len(tenants)

    with pytest.raises(StorageError, match="only one"):
        await storage.rewind_consumer("index", "1-ab-1-0")
    await storage.rewind_consumer("index")
    await until(lambda: mirror.resets == 2 * len(tenants))
    await eventually(has_caught_up)
    await storage.remove_consumer("index")
    with pytest.raises(StorageError, match="removed"):
        await asyncio.wait_for(consuming, PATIENCE)


async def test_a_blocking_consumer_takes_all_partitions_and_tombstones_wait_for_it(db, uri):
    storage = DocumentStorage(db, "things", max_tombstones=0)
    for partition in "ab":
        await storage.for_partition(partition).set_many({5: {"_id": 5}, "kept": {}})
    with MongoClient(uri) as client:
        pages = sync.DocumentStorage(client[db.name], "things").consume("all", all_partitions=True)
        assert {(await asyncio.to_thread(next, pages)).partition for _ in "ab"} == {"a", "b"}
        await storage.for_partition("a").delete(5)
        page = await asyncio.to_thread(next, pages)
        pages.close()
    assert (page.partition, page.reset, [each.identity for each in page.tombstones]) == ("a", False, [5])

    await DocumentStorage(db, "plain").set("a", {})
    for wrong, cause in [
        (DocumentStorage(db, "plain"), "no partitions"),
        (storage.for_partition("a"), "whole"),
    ]:
        with pytest.raises(StorageError, match=cause):
            await anext(wrong.consume("all", all_partitions=True))


@pytest.mark.soak
async def test_push_takes_all_partitions_along_to_another_target(harness, db, uri, spawn, cli):
    await db.orders.insert_many({"org": org, "customer": "c", "amount": 1} for org in ("acme", "globex"))
    await harness.start()
    await harness.declare(TOTALS, partition_by="org")
    row = {"c": {"_id": "c", "total": 1}}
    environment = {"MATERIALIZER_PUSH_SECRET": SECRET, "NO_PROXY": "127.0.0.1"}
    async with Receiver() as receiver:
        command = ["push", "view", receiver.url, "--uri", uri, "--database", db.name, "--consumer", "hook"]
        assert (
            "--all-partitions" in (await asyncio.to_thread(spawn(*command, env=environment).communicate))[1]
        )
        push = spawn(
            *command, "--all-partitions", "--header", "Authorization: Bearer s3cret", env=environment
        )
        await until(lambda: receiver.partitions == {'"acme"': row, '"globex"': row})
        assert receiver.headers["Authorization"] == "Bearer s3cret"

        await harness.declare([{"$match": {"org": "acme"}}, *TOTALS], partition_by="org", target="elsewhere")
        await until(lambda: receiver.partitions == {'"acme"': row, '"globex"': {}})
        receiver.partitions.clear()
        assert (await cli("consumers", "view", "--rewind", "hook")).status == 0
        await until(lambda: receiver.partitions.get('"acme"') == row)
    push.terminate()
    assert "s3cret" not in push.communicate()[1]


async def test_a_deletion_has_the_identity_as_a_value(harness, db):
    ids = [5, "6", ObjectId(), None, datetime(2026, 1, 2), {"day": 1, "of": "x"}]
    await db.orders.insert_many({"_id": each, "org": "acme", "code": [each], "n": 1} for each in ids)
    daemon, by_org = await harness.start(), {"partition_by": "org"}
    views = {
        "own": ([], {}, ids),
        "of_tenants": ([], by_org, ids),
        "dropped": ([{"$unset": "_id"}], {}, ids),
        "by_fields": (
            [],
            {"key_fields": ["code", "n"], **by_org},
            [{"code": [each], "n": 1} for each in ids],
        ),
    }
    followers = {}
    for name, (pipeline, fields, _) in views.items():
        await harness.declare(pipeline, name=name, **fields)
    for name, (_, fields, _) in views.items():
        await harness.views.wait(name, timeout=PATIENCE)
        followers[name] = DocumentStorage(db, name, partition=fields.get("partition_by") and "acme").follow()
    versions = {name: (await anext(pages)).version for name, pages in followers.items()}
    async with db.client.start_session() as session:
        await session.with_transaction(lambda session: db.orders.delete_many({}, session=session))

    for name, pages in followers.items():
        async with aclosing(pages):
            tombstones = pickle.loads(pickle.dumps((await anext(pages)).tombstones))
        assert_same_rows(
            [{"is": each.identity} for each in tombstones], [{"is": each} for each in views[name][2]]
        )
    async with listening(daemon, db) as http:
        page = (await http.get("/views/own/changes", params={"since": versions["own"]})).json()
    assert {each["key"]: each["identity"] for each in page["tombstones"]}.items() >= {
        "5": 5,
        "6": "6",
    }.items()


async def test_the_command_push_bounds_its_bodies_and_tells_what_was_deleted(harness, db, uri, spawn):
    await db.orders.insert_many({"_id": n, "text": "я" * 200} for n in range(20))
    await harness.start()
    await harness.check(await harness.declare([]))
    environment = {"MATERIALIZER_PUSH_SECRET": SECRET, "NO_PROXY": "127.0.0.1"}
    async with Receiver() as receiver:
        options = ["--uri", uri, "--database", db.name, "--max-bytes", 4000]
        push = spawn("push", "view", receiver.url, *options, env=environment)
        await until(lambda: len(receiver.rows) == 20)
        await db.orders.delete_one({"_id": 7})
        await until(lambda: len(receiver.rows) == 19)
    push.terminate()
    assert max(receiver.sizes) <= 4000 < sum(receiver.sizes)
    assert [each["identity"] for _, _, sent in receiver.requests for each in sent["data"]["tombstones"]] == [
        7
    ]
