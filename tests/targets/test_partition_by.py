"""One view for every tenant. The oracle is the pipeline confined to one, as `partition` confines it."""

import pytest
from bson import Binary, ObjectId

from materializer import Forbidden, ViewError, ViewStorage
from storage import DocumentStorage
from tests.engine.profiling import UNSWEPT, counting
from tests.support.harness import PATIENCE, metric
from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition

TOTALS = {"$group": {"_id": "$customer", "total": {"$sum": {"$toInt": "$amount"}}}}
BY_SKU = {"$lookup": {"from": "products", "localField": "sku", "foreignField": "sku", "as": "product"}}
RATE = {"$lookup": {"from": "rates", "localField": "sku", "foreignField": "_id", "as": "rate"}}
RANK = {"$setWindowFields": {"sortBy": {"_id": 1}, "output": {"place": {"$rank": {}}}}}
SEARCH = {
    "from": "products",
    "startWith": "$sku",
    "connectFromField": "part",
    "connectToField": "sku",
    "as": "all",
}
LOCAL = {
    "totals": [TOTALS],
    "count": [{"$count": "n"}],
    "top": [TOTALS, {"$sort": {"total": -1, "_id": 1}}, {"$limit": 2}],
    "joined": [BY_SKU, RATE, {"$project": {"_id": 0, "product.name": 1, "rate": 1}}],
    "ranked": [RANK],
    "facets": [
        {"$match": {"amount": 1}},
        {"$facet": {"n": [{"$count": "n"}], "first": [{"$sort": {"_id": 1}}, {"$limit": 1}]}},
    ],
}
OTHERS = {
    "whole": [{"$replaceWith": {"_id": "$_id", "all": "$$ROOT"}}, {"$redact": "$$KEEP"}],
    "united": [
        {"$unionWith": "rates"},
        {"$unionWith": "products"},
        {"$group": {"_id": "$sku", "n": {"$sum": 1}}},
    ],
    "searched": [{"$graphLookup": SEARCH}, {"$project": {"n": {"$size": "$all"}}}],
    "buckets": [{"$bucketAuto": {"groupBy": "$_id", "buckets": 2}}],
}


async def stock(db, tenants, first=0):
    numbered = list(enumerate(((tenant, n) for tenant in tenants for n in range(3)), first))
    await db.orders.insert_many(
        {"_id": id_, "org": t, "customer": n, "sku": n, "amount": n} for id_, (t, n) in numbered
    )
    await db.products.insert_many(
        {"_id": id_, "org": t, "sku": n, "part": n + 1, "name": f"p{id_}"} for id_, (t, n) in numbered
    )
    await db.rates.replace_one({"_id": 1}, {"rate": 2}, upsert=True)


async def declare(harness, name, pipeline, tenants, **fields):
    view = {
        "_id": name,
        "source": "orders",
        "pipeline": pipeline,
        "partition_by": "org",
        "unpartitioned": ["rates"],
        **fields,
    }
    await harness.views.declare(view)
    return [Copy(harness.db, for_partition(view, tenant)) for tenant in tenants]


async def check(harness, copies):
    await harness.views.wait(copies[0].view["_id"], timeout=PATIENCE)
    pages = [await copy.pull() for copy in copies]
    for copy in copies:
        assert copy.as_of is not None
        assert_same_rows(copy.rows.values(), await aggregate(harness.db, copy.view))
    return [sum(len(page.changed) + len(page.tombstones) for page in own) for own in pages]


@pytest.mark.soak
async def test_each_tenant_has_what_a_view_of_its_own_would_have(harness):
    db, tenants = harness.db, ["acme", 5, "5", ObjectId(), Binary(bytes(16), 4)]
    await stock(db, tenants)
    await db.orders.insert_many(
        {"_id": 90 + n, "org": odd, "amount": 1} for n, odd in enumerate([None, {}, b"x", ["acme", 5.0]])
    )
    views = [await declare(harness, name, pipeline, tenants) for name, pipeline in (LOCAL | OTHERS).items()]
    daemon = await harness.start()
    for copies in views:
        await check(harness, copies)
    await db.orders.update_one({"_id": 1}, {"$set": {"org": "5"}})
    await db.products.update_one({"_id": 5}, {"$set": {"org": "acme", "name": "moved"}})
    for copies in views:
        assert (await check(harness, copies))[3:] == [0, 0]
        assert (await harness.views.verify(copies[0].view["_id"])).ok
    assert (await harness.views.verify("top", partition=5)).rows == 2
    assert await ViewStorage(db, "count", partition="5").find() == [{"n": 4}]
    assert not metric(daemon, "fallbacks_total")


async def test_tenants_appear_and_empty_by_themselves_and_nobody_else_writes_them(harness):
    db = harness.db
    await stock(db, ["old"])
    old, new = copies = await declare(harness, "view", [TOTALS], ["old", "new"], max_tombstones=2)
    await harness.start()
    await check(harness, copies)
    for tenant in ("old", "unseen"):
        with pytest.raises(Forbidden):
            await DocumentStorage(db, "view", partition=tenant).set("key", {})
    await db.orders.update_many({}, {"$set": {"org": "new"}})
    await check(harness, copies)
    assert (len(old.rows), len(new.rows)) == (0, 3)
    assert old.resets == 2, "its own floor has passed it"
    await harness.views.reset("view")
    await check(harness, copies)
    assert (old.resets, new.resets) == (3, 3)
    await harness.views.remove("view", purge=True)
    assert await db.view.count_documents({}) == 0
    await DocumentStorage(db, "view", partition="unseen").set("key", {})


@pytest.mark.soak
async def test_a_write_costs_the_same_with_ten_times_the_tenants(harness):
    db, costs = harness.db, []
    await stock(db, range(10))
    for name, pipeline in LOCAL.items():
        await declare(harness, name, pipeline, [])
    await harness.start(**UNSWEPT)
    for amount in (7, 8):
        async with (
            counting(harness) as reads,
            db.client.start_session() as session,
            await session.start_transaction(),  # so that both writes are always in one step
        ):
            await db.orders.update_one({"_id": 1}, {"$set": {"amount": amount}}, session=session)
            await db.products.update_one({"_id": 1}, {"$set": {"name": amount}}, session=session)
        costs.append(reads.count)
        if amount == 7:
            await stock(db, range(10, 100), first=1000)
    assert 0 < costs[1] < costs[0] + 45


@pytest.mark.parametrize(
    "limits", [{}, {"max_transaction_rows": 2, "build_range": 2}], ids=["at once", "in parts"]
)
@pytest.mark.first_case
async def test_what_fails_stops_only_its_own_tenant(harness, limits):
    db, views, tenants = harness.db, harness.views, ["good", "bad", "late"]
    await stock(db, tenants)
    await db.orders.update_one({"_id": 7}, {"$set": {"amount": "twelve"}})
    share = {
        "$set": {"share": {"$divide": [1, {"$add": ["$total", 1]}]}, "at": ["$total", 0], "code": "$total"}
    }
    indexes = [{"keys": {"at": "2dsphere"}}, {"keys": {"code": 1}, "unique": True}]
    good, bad, late = await declare(harness, "view", [TOTALS, share], tenants, indexes=indexes)
    await harness.start(**limits)
    await check(harness, [good, bad])
    assert ((await late.pull())[-1].as_of, late.rows) == (None, {})
    await db.orders.update_one({"_id": 7}, {"$set": {"amount": 1}})
    for amount, kind, key in (
        ("twelve", "document", 4),
        (-1, "group", 1),
        (999, "row", "1"),
        (0, "row", None),
    ):
        await check(harness, [good, bad, late])
        rows = dict(bad.rows)
        await db.orders.update_one({"_id": 4}, {"$set": {"amount": amount}})
        await views.wait("view", timeout=PATIENCE)
        await db.orders.update_many({"customer": 2}, {"$inc": {"amount": 10}})
        await check(harness, [good, late])
        await bad.pull()
        assert bad.rows == rows
        status, [failure] = await views.status("view"), await views.failures("view", partition="bad")
        assert (status.state, status.stopped, status.error_code) == ("ok", ("bad",), "partitions_stopped")
        assert (failure.partition, failure.kind, failure.key) == ("bad", kind, key or failure.key)
        assert await views.failures("view", partition="good") == []
        assert (await views.verify("view")).ok
        await db.orders.update_one({"_id": 4}, {"$set": {"amount": 1}})
    await check(harness, [good, bad, late])
    assert (await views.status("view")).error is None


async def test_two_rows_with_one_key_stop_their_tenant_and_a_view_that_skips_stops_none(harness):
    db, tenants = harness.db, ["good", "bad"]
    await stock(db, tenants)
    keyed = await declare(harness, "keyed", [], tenants, key_fields=["customer"])
    skipping = await declare(harness, "skipping", [TOTALS], tenants, on_error="skip")
    await harness.start()
    await db.orders.insert_one({"_id": 99, "org": "bad", "customer": 1, "amount": "twelve"})
    assert (await harness.views.wait("keyed", timeout=PATIENCE)).stopped == ("bad",)
    status = await harness.views.wait("skipping", timeout=PATIENCE)
    assert (status.stopped, status.skipped, status.rows) == ((), 1, 6)
    await db.orders.delete_one({"_id": 99})
    skipping[1].checked = False  # its `as_of` is about the result without the skipped order
    for copies in (keyed, skipping):
        await check(harness, copies)


async def test_moving_from_a_view_a_tenant_and_back_sends_readers_nothing(harness):
    db, views, tenants = harness.db, harness.views, ["acme", 7]
    await stock(db, tenants)
    base = {"source": "orders", "pipeline": [TOTALS], "target": "totals"}
    each = [
        {"_id": f"of {tenant}", **base, "partition_field": "org", "partition": tenant} for tenant in tenants
    ]
    copies = [Copy(db, for_partition({"_id": "all", **base, "partition_by": "org"}, t)) for t in tenants]
    await harness.start()
    for view, copy in zip(each, copies, strict=True):
        await views.declare(view)
        await views.wait(view["_id"], timeout=PATIENCE)
        await copy.pull()
    await views.declare({"_id": "all", **base, "partition_by": "org"})
    with pytest.raises(ViewError, match="belongs to the view"):
        await views.wait("all", timeout=PATIENCE)
    for view in each:
        await views.remove(view["_id"])
    await harness.until_state("all", "ok")
    assert await check(harness, copies) == [0, 0]
    await db.orders.update_one({"_id": 0}, {"$inc": {"amount": 1}})
    assert await check(harness, copies) == [1, 0]
    await views.remove("all")
    await views.declare({**each[0], "_id": "all"})
    assert await check(harness, copies[:1]) == [0]
    assert [copy.resets for copy in copies] == [1, 1]


@pytest.mark.soak
async def test_writes_by_hand_reset_only_their_tenant_and_a_dropped_target_all(harness):
    db, tenants = harness.db, ["one", "other"]
    await stock(db, tenants)
    copies = await declare(harness, "view", [TOTALS], tenants)
    below = await declare(harness, "below", [{"$count": "n"}], tenants, source="view")
    await harness.start()
    await check(harness, copies)
    for copy in (*copies, *below):
        copy.checked = False  # until the repair, readers can see what was written by hand
    await db.view.delete_one({"org": "one"})
    await db.view.insert_many([{"total": 1}, {"org": "other", "total": 2}])
    await check(harness, copies)
    assert [copy.resets for copy in copies] == [2, 1]
    assert await db.view.count_documents({}) == 6
    await db.view.drop()
    await check(harness, copies)
    await check(harness, below)
    assert [copy.resets for copy in copies] == [3, 2]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"partition": "acme"}, "remove one of the two"),
        ({"partition_field": "other"}, "remove `partition_field`"),
        ({"form": "generations"}, "needs the form 'versioned'"),
        ({"unpartitioned": ["orders"]}, "cannot be partitioned"),
        ({"partition_by": "a.b"}, "cannot be the partition field"),
    ],
)
async def test_what_does_not_go_with_it_is_refused(harness, fields, message):
    with pytest.raises(ViewError, match=message):
        await declare(harness, "view", [], [], **fields)


async def test_a_collection_stays_confined_though_an_unpartitioned_standard_view_reads_it(harness):
    db, tenants = harness.db, ["one", "other"]
    await stock(db, tenants)
    await db.create_collection("catalogue", viewOn="products", pipeline=[{"$count": "n"}])
    pipeline = [BY_SKU, {"$lookup": {"from": "catalogue", "pipeline": [], "as": "all"}}]
    copies = await declare(harness, "view", pipeline, tenants, unpartitioned=["catalogue"])
    await harness.start()
    await check(harness, copies)
    await db.products.update_one({"_id": 1}, {"$set": {"org": "other"}})
    await check(harness, copies)


async def test_the_readers_of_each_tenant_are_told_that_the_view_was_removed(harness):
    await stock(harness.db, ["one"])
    await harness.start()
    for _ in range(2):
        [copy] = await declare(harness, "view", [TOTALS], ["one"])
        await check(harness, [copy])
        assert not (await copy.storage.changes()).orphaned
        await harness.views.remove("view")
        assert (await copy.storage.changes()).orphaned


async def test_a_pipeline_that_starts_with_a_search_is_verified_for_one_tenant(harness):
    db = harness.db
    await stock(db, ["one", "other"])
    await db.orders.update_many({}, {"$set": {"at": [1, 2]}})
    await db.orders.create_index([("at", "2dsphere")])
    near = {"$geoNear": {"near": {"type": "Point", "coordinates": [1, 2]}, "distanceField": "far"}}
    await declare(harness, "view", [near, TOTALS], [])
    await harness.start()
    verification = await harness.views.verify("view", partition="other")
    assert (verification.ok, verification.rows) == (True, 3)
