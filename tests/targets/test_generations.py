"""The `generations` form."""

import asyncio
from contextlib import closing

import pytest
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import MongoClient

from materializer import ViewError, Views, ViewStorage, sync
from storage import Forbidden
from tests.support.clock import ManualClock
from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import aggregate, assert_same_rows

ROWS = [{"$project": {"n": 1}}]
TOTALS = [{"$group": {"_id": "$_id", "n": {"$sum": "$n"}}}]


async def declare(harness, pipeline=ROWS, **fields):
    return (await harness.declare(pipeline, **{"form": "generations", "min_interval": 0, **fields})).view


async def check(harness, view):
    """Gives the current generation."""
    await harness.views.wait(view["_id"], timeout=PATIENCE)
    expected = await aggregate(harness.db, view)
    assert_same_rows(await ViewStorage(harness.db, view["_id"]).find(), expected)
    query = await harness.views.filter(view["_id"])
    assert await harness.db[view.get("target", view["_id"])].count_documents(query) == len(expected)
    return query["_gen"]


async def until_generations(db, wanted):
    async def reached():
        return await db.view.distinct("_gen") == wanted

    await eventually(reached)


@pytest.fixture
async def orders(db):
    await db.orders.insert_many({"_id": k, "_part": "t", "n": 0} for k in range(12))
    return db.orders


@pytest.mark.parametrize("mode", ["auto", "rerun"])
async def test_a_small_run_writes_in_place_and_a_large_one_a_new_generation(harness, db, orders, mode):
    await harness.start(max_transaction_rows=5)
    view = await declare(harness, mode=mode)
    first = await check(harness, view)
    await orders.update_one({"_id": 0}, {"$inc": {"n": 1}})
    await orders.delete_one({"_id": 1})
    assert await check(harness, view) == first
    old = await db.view.find().to_list()
    async with db.client.start_session() as session, await session.start_transaction():
        await orders.update_many({"_id": {"$gt": 4}}, {"$inc": {"n": 1}}, session=session)
        await orders.delete_one({"_id": 2}, session=session)
    assert await check(harness, view) > first
    assert_same_rows(await db.view.find({"_gen": first}).to_list(), old)


@pytest.mark.parametrize("pipeline", [ROWS, TOTALS])
@pytest.mark.parametrize("build_range", [1000, 5])
@pytest.mark.first_case
async def test_a_reader_never_sees_two_generations_or_half_of_one(harness, db, orders, pipeline, build_range):
    await harness.start(max_transaction_rows=4, build_range=build_range, generation_grace=0)
    await check(harness, await declare(harness, pipeline))
    storage, seen, done = ViewStorage(db, "view"), set(), asyncio.Event()

    async def read():
        while not done.is_set():
            rows = await storage.find()
            assert sorted(row["_id"] for row in rows) == list(range(12))
            [value] = {(row["n"], row.get("round")) for row in rows}
            seen.add(value)
            assert await storage.count() == 12

    reading = asyncio.create_task(read())
    try:
        for number in range(3):
            async with db.client.start_session() as session, await session.start_transaction():
                await orders.update_many({}, {"$inc": {"n": 1}}, session=session)
            await harness.views.wait("view", timeout=PATIENCE)
            current = await check(harness, await declare(harness, [*pipeline, {"$set": {"round": number}}]))
        await until_generations(db, [current])
    finally:
        done.set()
        await reading
    assert len(seen) > 3


async def test_an_old_generation_stays_for_the_grace_and_no_longer(harness, db, orders):
    clock = ManualClock()
    await harness.start(clock=clock, generation_grace=60, max_transaction_rows=11)
    view = await declare(harness)
    first = await check(harness, view)
    view = await declare(harness, [{"$set": {"n": 1}}])
    second = await check(harness, view)
    clock.advance(59)
    await orders.delete_one({})
    await check(harness, view)
    assert await db.view.distinct("_gen") == [first, second]
    clock.advance(1)
    await until_generations(db, [second])
    await check(harness, view)


async def test_a_generation_that_failed_half_way_is_never_shown_and_is_cleaned_up(harness, db, orders):
    clock = ManualClock()
    await harness.start(clock=clock, max_transaction_rows=4, generation_grace=1000)
    indexes = [{"keys": {"u": 1}, "unique": True}]
    view = await declare(harness, [{"$project": {"u": "$_id"}}], indexes=indexes)
    first = await check(harness, view)
    await declare(harness, [{"$project": {"u": {"$mod": ["$_id", 9]}, "new": "yes"}}], indexes=indexes)
    assert (await harness.until_state("view", "errored")).error_code == "not_unique"
    assert len(await db.view.distinct("_gen")) > 1
    assert_same_rows(await ViewStorage(db, "view").find(), await aggregate(db, view))
    await harness.stop()
    await harness.views.declare(view)
    await harness.start(clock=clock, generation_grace=1000)
    await orders.insert_one({"_id": 100})
    assert await check(harness, view) == first
    clock.advance(1000)
    await until_generations(db, [first])


async def test_a_run_that_dies_before_its_first_group_leaves_nothing_to_switch_to(harness, db, orders):
    def target_id(key, partition, generation):
        if generation == 2:
            raise RuntimeError("no ids today")
        return f"{generation}/{key}"

    await harness.start(max_transaction_rows=4, target_id=target_id)
    view = await declare(harness, debounce=0)
    await check(harness, view)
    async with db.client.start_session() as session, await session.start_transaction():  # so, in one run
        await orders.update_many({}, {"$inc": {"n": 1}}, session=session)
    assert "no ids today" in (await harness.until_state("view", "errored")).error
    await harness.stop()
    await orders.update_many({}, {"$inc": {"n": -1}})
    await orders.insert_one({"_id": 100, "n": 0})
    await harness.start(target_id=target_id)
    await harness.until_state("view", "ok")
    await check(harness, view)


async def test_two_partitions_giving_one_id_fail_the_second_view_and_keep_the_first_row(harness, db):
    await db.orders.insert_many({"_part": p, "k": "same", "n": n} for n, p in enumerate("ab"))
    await harness.start(target_id=lambda key, partition, generation: f"{key}@{generation}")
    for partition in "ab":
        pipeline = [{"$group": {"_id": "$k", "n": {"$sum": "$n"}}}]
        await declare(harness, pipeline, name=partition, target="shared", partition=partition)
        status = await harness.until_state(partition, "ok" if partition == "a" else "errored")
    assert status.error_code == "not_unique" and "target_id" in status.error
    assert await db.shared.distinct("_id") == ["same@1"]
    assert await ViewStorage(db, "a").find() == [{"_id": "same", "n": 0}]
    assert await ViewStorage(db, "b").find() == []


async def test_a_dropped_target_is_built_again(harness, db, orders):
    await harness.start()
    view = await declare(harness)
    await check(harness, view)
    await db.view.drop()
    await check(harness, view)


@pytest.mark.parametrize("fields", [{}, {"partition": "t"}])
async def test_changing_the_form_removes_the_older_forms_rows(harness, db, orders, fields):
    await harness.start(max_transaction_rows=5)
    copy = await harness.declare(ROWS, **fields)
    await harness.check(copy)
    await check(harness, await declare(harness, **fields))
    await copy.pull()
    assert (copy.rows, copy.as_of, await db.view.count_documents({})) == ({}, None, 12)
    await harness.declare(ROWS, **fields)
    await harness.check(copy)
    assert (await db.view.count_documents({}), await db.view.find_one({"_gen": {"$gt": 0}})) == (12, None)


async def test_a_view_that_began_with_generations_gets_a_whole_change_log(harness, db, orders):
    await harness.start()
    await check(harness, await declare(harness))
    await harness.check(await harness.declare(ROWS))
    assert {"_seq_1", "_key_1"} <= set(await db.view.index_information())


@pytest.mark.soak
async def test_purging_removes_every_generation_of_one_partition(harness, db, orders):
    await orders.insert_one({"_part": "u", "n": 1})
    await harness.start()
    view = await declare(harness, partition="t")
    await declare(harness, name="other", target="view", partition="u")
    for name in ("view", "other"):
        await harness.views.wait(name, timeout=PATIENCE)
    await harness.views.reset()
    await harness.views.refresh("view", timeout=PATIENCE)
    await harness.views.remove("view", purge=True)
    assert await db.view.distinct("_part") == ["u"]
    with pytest.raises(ViewError):
        await ViewStorage(db, "view").find()
    await harness.views.declare(view)
    await harness.views.wait("view", timeout=PATIENCE)
    assert await ViewStorage(db, "view").count() == 12


@pytest.mark.parametrize("form", ["generations", "versioned"])
@pytest.mark.soak
async def test_views_are_read_alike_through_pymongo_motor_and_a_blocking_client(
    harness, db, uri, orders, form
):
    await harness.start()
    pipeline = [{"$project": {"n": {"$multiply": ["$_id", 2]}}}, {"$sort": {"n": -1}}]
    view = {"_id": "view", "source": "orders", "pipeline": pipeline, "form": form, "partition": "t"}
    motor = AsyncIOMotorClient(uri)

    def in_threads(handle):
        return lambda name, *args, **options: asyncio.to_thread(getattr(handle, name), *args, **options)

    def directly(handle):
        return lambda name, *args, **options: getattr(handle, name)(*args, **options)

    with MongoClient(uri) as blocking, closing(motor):
        handles = [
            (
                in_threads(sync.Views(blocking[db.name])),
                in_threads(sync.ViewStorage(blocking[db.name], "view")),
            ),
            *((directly(Views(each)), directly(ViewStorage(each, "view"))) for each in (db, motor[db.name])),
        ]
        for views, storage in handles:
            await views("declare", view)
            assert (await views("wait", "view", timeout=PATIENCE)).state == "ok"
            assert await storage("get", 3) == await storage("get", "3") == {"_id": 3, "n": 6}
            assert await storage("get", 99) is None
            assert list(await storage("get_many", [2, 99, 1])) == ["2", "1"]
            assert await storage("find", limit=1) == [{"_id": 11, "n": 22}]
            assert await storage("find", {"_id": {"$lt": 2}}, sort="_id") == [
                {"_id": k, "n": 2 * k} for k in (0, 1)
            ]
            assert await storage("count", {"n": {"$gt": 18}}) == 2
            assert await db.view.count_documents(await views("filter", "view")) == 12
            with pytest.raises(Forbidden):
                await storage("set", "x", {})
            await views("reset", "view")
            await views("refresh", "view", timeout=PATIENCE)
            assert await views("verify", "view")
            assert (await views("explain", "view")).strategy == "rows"
            assert (await views("preview", view)).rows == 12
            await views("pause", "view")
            await views("resume", "view")
            assert [status.name for status in await views("list")] == ["view"]
            await views("remove", "view", purge=True)
            assert await db.view.count_documents({}) == 0
    with pytest.raises(TypeError, match="blocking"):
        sync.Views(db)
