"""Builds that take many steps, on the server or in ranges of `_id`."""

import asyncio
from random import Random

import pytest
from bson import Decimal128, Int64, ObjectId
from pymongo import AsyncMongoClient

from materializer.engine import Engine
from materializer.engine.committer import Committer
from materializer.feed.snapshots import BATCH
from materializer.local import ReplicaSet
from tests.daemon.gates import gate
from tests.daemon.samples import delivered
from tests.engine.trial import assert_no_hidden_fault
from tests.plan.case import BY_CUSTOMER, COUNT, TOP, TOTAL, group, lookup_where, project, sort
from tests.support.failpoints import failpoint
from tests.support.harness import PATIENCE, Harness, eventually, metric
from tests.support.oracle import aggregate, same

IDS = [None, -1, 2.5, 7, "a", "b", {"x": 1}, {"x": "y"}, ObjectId(b"0" * 12), ObjectId(b"1" * 12), True]
PIPELINES = {
    "rows": [project(amount=1)],
    "regroup": [group("$customer", total=TOTAL, spread={"$stdDevPop": "$amount"})],
    "delta": [BY_CUSTOMER],
    "staged": [BY_CUSTOMER, sort(total=-1, _id=1), TOP],
}
each_strategy = pytest.mark.parametrize("strategy", PIPELINES)


class Steps:
    """Holds each step before it starts, until the test lets it go."""

    def __init__(self, monkeypatch):
        self.requests = []
        self._held, self._free = asyncio.Queue(), False
        step = Engine.step

        async def held(engine, request):
            if not self._free:
                self._held.put_nowait(turn := asyncio.Event())
                await turn.wait()
            self.requests.append(request)
            await step(engine, request)

        monkeypatch.setattr(Engine, "step", held)

    async def next(self):
        """Once this returns, the step before has committed."""
        return await asyncio.wait_for(self._held.get(), PATIENCE)

    def free(self):
        self._free = True


@pytest.fixture
async def orders(db):
    await db.orders.insert_many(
        [{"_id": id_, "customer": n % 3, "amount": 2**n} for n, id_ in enumerate(IDS)]
    )
    return db.orders


@each_strategy
@pytest.mark.first_case
async def test_ids_of_mixed_types_are_built_in_ranges_of_two_under_writes(
    harness, orders, monkeypatch, strategy
):
    steps, daemon = Steps(monkeypatch), await harness.start(build_range=2)
    copy = await harness.declare(PIPELINES[strategy])
    for step in range(5):
        turn = await steps.next()
        await orders.update_many({"_id": {"$in": [None, IDS[2 * step + 1], True]}}, {"$inc": {"customer": 1}})
        await orders.insert_one({"_id": -10 - step, "customer": step, "amount": 1})
        await orders.delete_one({"_id": -9 - step})
        turn.set()
    turn = await steps.next()
    steps.free()
    turn.set()
    await harness.check(copy)
    assert metric(daemon, "runs_total", strategy="rerun") == 1


@each_strategy
@pytest.mark.first_case
async def test_a_stopped_build_shows_progress_and_no_partial_sum_and_resumes(
    harness, orders, monkeypatch, strategy
):
    steps = Steps(monkeypatch)
    await harness.start(build_range=2, close_timeout=0.2)
    copy = await harness.declare(PIPELINES[strategy])
    whole = await aggregate(harness.db, copy.view)
    turn = await steps.next()
    for _ in range(3):
        turn.set()
        turn = await steps.next()
        await copy.pull()
        assert copy.as_of is None
        assert all(any(same(row, right) for right in whole) for row in copy.rows.values())

    async def shows_progress():
        status = await harness.views.status("view")
        return status.state == "building" and status.phase and 0 < (status.progress or 0) < 0.7

    await eventually(shows_progress)
    await harness.stop()
    await orders.update_many({"_id": {"$in": [None, True]}}, {"$inc": {"amount": 5}})
    steps.free()
    daemon = await harness.start(build_range=2)
    await harness.check(copy)
    assert [request.since for request in steps.requests].count(None) == 1, "the build began again"
    assert not metric(daemon, "fallbacks_total")


NUMBERS = [3, Int64(2**40), 0.5, Decimal128("0.25")]


@pytest.mark.parametrize("build_range", [100, 9], ids=["at once", "in ranges"])
@pytest.mark.soak
async def test_numbers_of_mixed_types_are_added_and_taken_away(harness, db, build_range):
    """Each field starts with one type. Customer 0 has no other, and each of the rest has one more."""
    fields = {f"n{index}": number for index, number in enumerate(NUMBERS)}
    strays = [{"customer": 1 + n, **dict.fromkeys(fields, value)} for n, value in enumerate([*NUMBERS, "x"])]
    documents = [*({"customer": n, **fields} for n in range(6)), *strays] * 2
    await db.orders.insert_many([{"_id": n, **document} for n, document in enumerate(documents)])
    sums = {f"{name}_{kind}": {f"${kind}": f"${name}"} for name in fields for kind in ("sum", "avg")}
    daemon = await harness.start(build_range=build_range)
    copies = [await harness.declare([group("$customer", it=it)], name) for name, it in sums.items()]
    for gone in ([], range(6, 11), range(17, 22)):
        await db.orders.delete_many({"_id": {"$in": list(gone)}})
        for copy in copies:
            await harness.check(copy)
    assert_no_hidden_fault(daemon)


@pytest.mark.parametrize("twin", [2, 4], ids=["the next step", "the one after"])
async def test_a_duplicate_key_is_found_across_the_steps_of_a_build(harness, db, twin):
    await db.orders.insert_many([{"_id": n, "code": 0 if n == twin else n} for n in range(7)])
    await harness.start(max_transaction_rows=2, build_range=2)
    await harness.declare([project(_id=0, code=1)], key_fields=["code"])
    assert (await harness.until_state("view", "errored")).error_code == "duplicate_key"


async def test_writes_to_a_range_that_is_computed_and_not_yet_committed_are_not_lost(harness, db):
    await db.orders.insert_many([{"_id": n, "amount": n} for n in range(7)])
    daemon = await harness.start(max_transaction_rows=2)
    with gate(Committer, "commit", skip=1) as commit:
        copy = await harness.declare(PIPELINES["rows"])
        await commit.reached()
        await db.orders.update_many({}, {"$inc": {"amount": 10}})
        await db.orders.delete_one({"_id": 3})
        await db.orders.insert_one({"_id": 2.5, "amount": 1})
        await delivered(db)
    await harness.check(copy)
    assert not metric(daemon, "fallbacks_total")


async def test_a_rerun_of_several_batches_writes_what_differs_and_finds_duplicates_across_them(harness, db):
    ids = [0, BATCH, 2 * BATCH]
    await db.orders.insert_many([{"_id": n, "code": n, "amount": 0} for n in range(2 * BATCH + 9)])
    await harness.start()
    copy = await harness.declare([project(_id=0)], key_fields=["code"], mode="rerun", min_interval=0)
    await harness.check(copy)
    await db.orders.update_many({"_id": {"$in": ids}}, {"$inc": {"amount": 1}})
    assert sorted(row.value["code"] for page in await harness.check(copy) for row in page.changed) == ids
    await db.orders.update_one({"_id": ids[-1]}, {"$set": {"code": 0}})
    assert (await harness.until_state("view", "errored")).error_code == "duplicate_key"


@pytest.mark.soak
async def test_a_build_under_writes_outlasts_a_snapshot_window_of_five_seconds():
    """Each order's join yields once and is then held for 25 ms, so one pass takes 8 s on any machine."""
    parameters = {
        "enableTestCommands": True,
        "minSnapshotHistoryWindowInSeconds": 5,
        "internalQueryExecYieldIterations": 20,
    }
    slow = lookup_where("rates", "$customer", {"$eq": ["$customer", "$$it"]})
    rated = {"$set": {"amount": {"$multiply": ["$amount", {"$sum": "$joined.rate"}]}}}
    with ReplicaSet(parameters=parameters) as server:
        async with AsyncMongoClient(server.uri) as client:
            harness = Harness(server.uri, db := client.shop)
            await db.rates.insert_many([{"customer": n, "rate": n} for n in range(30)])
            await db.orders.insert_many([{"_id": n, "customer": n % 30, "amount": n} for n in range(320)])
            pipeline = [slow, rated, group(None, total=TOTAL, orders=COUNT)]
            copies = [await harness.declare(pipeline, "sums"), await harness.declare([slow, rated], "rows")]
            await harness.declare(pipeline, "rerun", mode="rerun")
            writing = asyncio.create_task(write_for_ever(db.orders))
            try:
                async with failpoint(
                    client, "setYieldAllLocksWait", waitForMillis=25, namespace="shop.rates"
                ):
                    daemon = await harness.start()
                    status = await harness.until_state("rerun", "errored")
                    for copy in copies:
                        await harness.views.wait(copy.view["_id"], timeout=120)
                writing.cancel()
                await asyncio.wait([writing])
                await db.orders.insert_one(
                    {"customer": 1, "amount": 1}
                )  # an `as_of` that is still in the window
                for copy in copies:
                    await harness.check(copy)
            finally:
                writing.cancel()
                await harness.stop()
    assert "minSnapshotHistoryWindowInSeconds" in status.error, "one pass should not fit in the window"
    assert_no_hidden_fault(daemon)


async def write_for_ever(orders):
    random = Random(1)
    while True:
        await orders.update_one({"_id": random.randrange(320)}, {"$inc": {"amount": 1}})
        await asyncio.sleep(0.25)


async def test_keys_that_the_server_combines_stay_apart_where_only_some_are_missing(harness, daemon):
    values = [{}, {"k": None}, {"k": []}, {"k": [None]}, {"k": {}}, {"k": {"a": None}}, {"k": ""}]
    await harness.db.orders.insert_many({"_id": n, "amount": n, **values[n % 7]} for n in range(2100))
    keys = {"plain": "$k", "one": {"k": "$k"}, "two": {"k": "$k", "a": "$k.a"}, "constant": None}
    copies = [
        await harness.declare([{"$group": {"_id": key, "total": {"$sum": "$amount"}}}], name)
        for name, key in keys.items()
    ]
    for _ in range(2):
        for copy in copies:
            await harness.check(copy)
        await harness.db.orders.update_many({"_id": {"$lt": 300}}, {"$inc": {"amount": 1}})


async def test_sums_that_the_server_combines_keep_each_spelling_and_type(harness, daemon):
    db, keys = harness.db, [5, 5.0, Decimal128("5.0"), Decimal128("5.00"), 0.0, -0.0, {"a": 1}, {"a": 1.0}]
    amounts = [1, 0.5, Decimal128("1.10"), "no number", None]
    await db.orders.insert_many(
        {"_id": n, "k": keys[n // 201], "amount": amounts[n % 5]} for n in range(201 * len(keys))
    )
    sums = {"total": {"$sum": "$amount"}, "mean": {"$avg": "$amount"}, "twice": {"$sum": 2}}
    copies = [
        await harness.declare([{"$group": {"_id": key, **sums}}], name, spellings=True)
        for name, key in (("plain", "$k"), ("nested", {"k": "$k", "other": "$missing"}))
    ]
    for gone in ([], [0, 2], [1, 4, 6]):
        for copy in copies:
            await harness.check(copy)
        async with db.client.start_session() as session, await session.start_transaction():  # one cut
            for place in gone:
                await db.orders.delete_many(
                    {"_id": {"$gte": 201 * place, "$lt": 201 * (place + 1)}}, session=session
                )
    for copy in copies:
        copy.spellings = False  # one spelling is left of each key
        await harness.views.wait(copy.view["_id"], timeout=30)
        await harness.check(copy)
