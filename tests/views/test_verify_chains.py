"""`verify` of views over views. The oracle is `aggregate` on standard views with the same pipelines."""

import asyncio
import doctest
from datetime import datetime

import pytest

from materializer import ViewError
from materializer.client import overlay
from materializer.client.present import present
from materializer.records import LEASES, STATUS
from tests.plan.case import group, lookup, project
from tests.support.harness import PATIENCE
from tests.support.oracle import aggregate_raw, assert_same_rows, stored_rows

TOTALS = [group("$customer", total={"$sum": "$amount"})]
SUM = [group(None, total={"$sum": "$total"})]
COLLATION = {"locale": "en", "strength": 2}


def view(name, source, pipeline, **fields):
    return {"_id": name, "source": source, "pipeline": pipeline, **fields}


def joining(collection, local="customer", foreign="_id"):
    in_order = {"$sortArray": {"input": "$j.total", "sortBy": 1}}
    return [lookup(collection, local, foreign, into="j"), project(totals=in_order)]


def correlated(*stages):
    pipeline = [{"$match": {"$expr": {"$gte": ["$total", "$$amount"]}}}, *stages]
    join = {"from": "totals", "let": {"amount": "$amount"}, "pipeline": pipeline, "as": "j"}
    return [{"$lookup": join}, project(totals="$j.total")]


async def wait_and_stop(harness, views):
    await harness.start()
    for each in views:
        await harness.views.wait(each["_id"], timeout=PATIENCE)
    await harness.stop()


async def set_time(db, names, time):
    await db[LEASES].update_many({"_id": {"$in": names}}, {"$set": {"checkpoint.time": time}})
    await db[STATUS].update_many({"_id": {"$in": names}}, {"$set": {"as_of": time}})


async def as_under_writes(harness, *views):
    """Leave the views right for the time of a write, at which none of their rows was yet. Gives that time."""
    db = harness.db
    await db.orders.insert_many(
        {"_id": n, "org": "t", "customer": customer, "amount": n, "likes": likes}
        for n, (customer, likes) in enumerate([("a", ["a", "d"]), ("A", None), ("b", []), ("c", "b")], 1)
    )
    for each in views:
        await harness.views.declare(each, force=True)
    await wait_and_stop(harness, views)
    await db.orders.update_one({"_id": 1}, {"$inc": {"amount": 10}})
    await db.orders.delete_one({"_id": 3})
    await db.orders.insert_many(
        [{"_id": 5, "org": "new", "customer": "d", "amount": 5}, {"_id": 6, "org": "t", "amount": 0}]
    )
    time, _ = await present(db)
    await wait_and_stop(harness, views)
    await set_time(db, [each["_id"] for each in views], time)
    return time


async def assert_composed(db, views):
    """The stored rows are those of standard views with the same pipelines, on a copy of the orders."""
    twin = db.client[f"{db.name}_twin"]
    try:
        await twin.orders.insert_many(await db.orders.find().to_list())
        for each in views:
            await twin.create_collection(each["_id"], viewOn=each["source"], pipeline=each["pipeline"])
            assert_same_rows(await stored_rows(db, each["_id"]), await aggregate_raw(twin, each))
    finally:
        await db.client.drop_database(twin)


async def verdicts(harness, views):
    return {each["_id"]: (await harness.views.verify(each["_id"])).ok for each in views}


def test_the_example_of_an_overlay():
    assert doctest.testmod(overlay) == (0, 2)


async def test_chains_diamonds_and_joins_are_compared_with_the_composed_pipeline(harness, db):
    views = [
        view("totals", "orders", TOTALS),
        view("sum", "totals", SUM),
        view("diamond", "totals", [{"$unionWith": "sum"}, *SUM]),
        view("joined", "orders", joining("totals", "likes")),
    ]
    time = await as_under_writes(harness, *views)
    await assert_composed(db, views)
    for each in views[2:]:
        result = await harness.views.verify(each["_id"])
        assert (result.ok, result.as_of) == (True, time), result

    # A damaged input does not change what is true of its readers.
    await db.totals.update_one({"_id": "c"}, {"$set": {"total": 99}})
    await db.totals.delete_one({"_id": "d"})
    await db.totals.insert_one({"_id": "b", "total": 7, "_key": "b", "_seq": 99, "_ord": 99})
    assert await verdicts(harness, views) == {"totals": False, "sum": True, "diamond": True, "joined": True}

    # A reader that agrees with the damaged rows is wrong.
    [of_stored_rows] = await (await db.totals.aggregate(SUM)).to_list()
    await db.sum.update_one({}, {"$set": {"total": of_stored_rows["total"]}})
    [example] = (await harness.views.verify("sum")).examples
    assert example["expected"] == await (await db.orders.aggregate([*TOTALS, *SUM])).next()


async def test_an_input_that_has_gone_on_is_read_as_it_was_for_the_time_of_its_reader(harness, db):
    views = [view("totals", "orders", TOTALS, stamp="at"), view("stamps", "totals", [project(at=1)])]
    await db.orders.insert_one({"customer": "a", "amount": 1})
    for each in views:
        await harness.views.declare(each, force=True)
    await wait_and_stop(harness, views)
    for amount, committed in [(2, ["totals", "stamps"]), (3, ["totals"])]:
        await db.orders.update_one({}, {"$set": {"amount": amount}})
        await set_time(db, committed, (await present(db))[0])
        await db.totals.update_one({}, {"$set": {"total": amount}})
        for name in committed:
            await db[name].update_one({}, {"$set": {"at": datetime(2020, 1, amount)}})
    assert await verdicts(harness, views) == {"totals": True, "stamps": True}
    await db.stamps.update_one({}, {"$set": {"at": (await db.totals.find_one())["at"]}})
    assert (await harness.views.verify("stamps")).changed == 1


@pytest.mark.soak
async def test_inputs_with_options_are_read_as_their_readers_get_them(harness, db):
    shares = [project(total={"$divide": [60, "$amount"]})]
    views = [
        view("totals", "orders", TOTALS),
        view("ranked", "orders", correlated({"$sort": {"total": 1, "_id": 1}}, {"$limit": 2})),
        view("collated", "totals", [project(total=1)], collation=COLLATION),
        view("collated_join", "orders", joining("totals"), collation=COLLATION),
        view("whole_rows", "orders", [lookup("totals", "customer", "_id", into="j")]),
        view("skipping", "orders", shares, on_error="skip"),
        view("over_skipping", "skipping", SUM),
        view("keyed", "orders", [project(_id=0, n="$_id", total="$amount")], key_fields=["n"]),
        view("over_keyed", "keyed", [project(total=1)]),
        view("nameless", "orders", [project(_id=0, total="$amount")]),
        view("over_nameless", "nameless", [{"$limit": 2}]),
        view("tenants", "orders", TOTALS, partition_by="org"),
        view("each_tenant", "tenants", SUM, partition_by="org"),
        view("one_tenant", "tenants", SUM, partition="new", partition_field="org"),
        view("all_tenants", "tenants", SUM),
        view("first", "orders", TOTALS, target="parts", partition="t", partition_field="org"),
        view("second", "orders", TOTALS, target="parts", partition="new", partition_field="org"),
        view("over_parts", "parts", SUM),
    ]
    await as_under_writes(harness, *views)
    assert await verdicts(harness, views) == {each["_id"]: True for each in views}
    assert (await harness.views.verify("each_tenant", partition="new")).rows == 1
    for damaged in ("tenants", "parts", "keyed"):
        await db[damaged].update_many({}, {"$inc": {"total": 1}})
    wrong = [name for name, ok in (await verdicts(harness, views)).items() if not ok]
    assert wrong == ["keyed", "tenants", "first", "second"]
    for damaged, reader in [("totals", "whole_rows"), ("nameless", "over_nameless")]:
        await db[damaged].update_many({}, {"$inc": {"total": 1}})
        with pytest.raises(ViewError, match=f"the input '{damaged}' differ"):
            await harness.views.verify(reader)


@pytest.mark.soak
async def test_there_is_no_verdict_where_the_rows_for_the_time_cannot_be_read(harness, db, monkeypatch):
    search = {"from": "totals", "startWith": "$customer", "connectFromField": "x", "connectToField": "_id"}
    await db.create_collection("standard", viewOn="totals", pipeline=[group("$total", total={"$sum": 1})])
    views = [
        view("totals", "orders", TOTALS),
        view("searched", "orders", [{"$graphLookup": {**search, "as": "j"}}, project(totals="$j.total")]),
        view("hidden", "orders", joining("standard", "amount")),
        view("joined", "orders", joining("totals")),
    ]
    await as_under_writes(harness, *views)
    monkeypatch.setattr(overlay, "_MOST_JOINED", 1)
    for name, cause in [
        ("searched", "graphLookup"),
        ("hidden", "standard view"),
        ("joined", "Too many rows"),
    ]:
        with pytest.raises(ViewError, match=cause) as raised:
            await harness.views.verify(name)
        assert raised.value.code == "not_verifiable"
    await wait_and_stop(harness, views)
    assert all((await verdicts(harness, views)).values())
    await harness.views.declare(view("totals", "orders", SUM))
    with pytest.raises(ViewError, match="'totals', which 'joined' reads, was changed"):
        await harness.views.verify("joined")


@pytest.mark.soak
async def test_an_order_that_a_join_leaves_open_gives_no_false_difference(harness, db):
    await as_under_writes(
        harness, view("totals", "orders", TOTALS), view("any", "orders", correlated({"$limit": 1}))
    )
    try:
        assert await harness.views.verify("any")
    except ViewError as error:
        assert error.code == "not_verifiable"


@pytest.mark.soak
async def test_a_paused_input_counts_as_the_collection_that_it_is(harness, db):
    await db.orders.insert_one({"customer": "a", "amount": 1})
    await harness.start()
    await harness.declare(TOTALS, "totals")
    await harness.declare(SUM, "sum", "totals")
    await harness.views.wait("sum", timeout=PATIENCE)
    await harness.views.pause("totals")
    await harness.until_state("totals", "paused")
    await db.orders.insert_one({"customer": "b", "amount": 1})
    assert (await harness.views.wait("sum", timeout=PATIENCE)).state == "ok"
    assert await harness.views.verify("sum")
    assert_same_rows(await stored_rows(db, "sum"), await aggregate_raw(db, view("sum", "totals", SUM)))


@pytest.mark.soak
async def test_a_diamond_has_no_false_difference_under_constant_writes(harness, db):
    async def write_for_ever():
        while True:
            await db.orders.update_many({"customer": {"$lt": 2}}, {"$inc": {"amount": 0.1}})

    await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(6))
    await harness.start()
    await harness.declare(TOTALS, "totals")
    await harness.declare(SUM, "sum", "totals")
    await harness.declare([{"$unionWith": "sum"}, *SUM], "diamond", "totals")
    await harness.declare(joining("totals"), "joined")
    writer = asyncio.create_task(write_for_ever())
    try:
        results = [await harness.views.verify(name) for _ in range(5) for name in ("diamond", "joined")]
    finally:
        writer.cancel()
        await asyncio.wait([writer])
    assert [result for result in results if not result.ok] == []
