"""One document, group or row that fails: named if it stops the view, and left out if the view skips."""

from random import Random

import pytest
from structlog.testing import capture_logs

from materializer import Failure, ViewError
from storage import DocumentStorage
from tests.engine.profiling import counting
from tests.support.harness import PATIENCE, metric
from tests.support.oracle import aggregate, assert_same_rows

AS_INT = {"$set": {"amount": {"$toInt": "$amount"}}}
TOTALS = {"$group": {"_id": "$customer", "total": {"$sum": {"$toInt": "$amount"}}}}
JOINED = {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "code", "as": "buyer"}}
RATED = {"$set": {"rate": {"$toInt": {"$first": "$buyer.rate"}}}}
RANKED = {
    "$setWindowFields": {"partitionBy": "$customer", "sortBy": {"_id": 1}, "output": {"r": {"$rank": {}}}}
}
BY_DOCUMENT = {
    "rows": {"pipeline": [AS_INT]},
    "sums": {"pipeline": [TOTALS]},
    "keyed": {"pipeline": [AS_INT, {"$set": {"n": "$_id"}}], "key_fields": ["n"]},
    "top": {"pipeline": [AS_INT, {"$sort": {"amount": -1, "_id": 1}}, {"$limit": 3}]},
    "joined": {"pipeline": [JOINED, AS_INT, RANKED]},
    "united": {"pipeline": [{"$unionWith": "refunds"}, TOTALS]},
    "facets": {"pipeline": [{"$facet": {"n": [{"$count": "n"}], "t": [TOTALS, {"$sort": {"_id": 1}}]}}]},
    "collated": {"pipeline": [AS_INT], "collation": {"locale": "en", "strength": 2}},
}


async def stock(db, count=30):
    await db.orders.insert_many({"_id": n, "customer": n % 5, "amount": str(n + 1)} for n in range(count))
    await db.customers.insert_many({"_id": n, "code": n, "rate": "2"} for n in range(5))
    await db.refunds.insert_one({"_id": 1000, "customer": 1, "amount": "-1"})


async def declare(harness, name, **view):
    view = {"_id": name, "source": "orders", **view}
    await harness.views.declare(view)
    return view


async def stopped_at(harness, name):
    with pytest.raises(ViewError):
        await harness.views.wait(name, timeout=PATIENCE)
    [failure] = await harness.views.failures(name)
    status = await harness.views.status(name)
    assert status.state == "errored"
    assert failure.subject in status.error and failure.cause in status.error
    return failure


async def assert_is_without(harness, view, left_out, skipped):
    """`left_out` is a query for the orders that the result must do without."""
    status = await harness.views.wait(view["_id"], timeout=PATIENCE)
    rest = {**view, "pipeline": [{"$match": {"$nor": [left_out]}}, *view["pipeline"]]}
    page = await DocumentStorage(harness.db, view["_id"]).changes(limit=10_000)
    assert_same_rows([row.value for row in page.changed], await aggregate(harness.db, rest, page.as_of))
    assert page.as_of is not None
    assert (status.state, status.skipped) == ("ok", skipped)


@pytest.mark.soak
async def test_the_error_names_the_document_whether_it_was_there_or_has_just_been_written(harness, daemon):
    db, views = (
        harness.db,
        {**BY_DOCUMENT, "rerun": {"pipeline": [TOTALS], "mode": "rerun", "min_interval": 0}},
    )
    await stock(db)
    await db.orders.update_one({"_id": 17}, {"$set": {"amount": "twelve"}})
    for name, view in views.items():
        await declare(harness, name, **view)
    for bad in (17, 4):
        await db.orders.update_one({"_id": bad}, {"$set": {"amount": "twelve"}})
        for name in views:
            failure = await stopped_at(harness, name)
            assert (failure.kind, failure.collection, failure.key) == ("document", "orders", bad), name
            assert "twelve" in failure.cause
        await db.orders.update_one({"_id": bad}, {"$set": {"amount": "12"}})
        for name in views:
            await harness.views.wait(name, timeout=PATIENCE)
            assert await harness.views.failures(name) == []


async def test_the_status_names_the_document_and_the_log_only_the_view(harness):
    await harness.db.orders.insert_one({"_id": "the bad one", "amount": "twelve"})
    await declare(harness, "view", pipeline=[AS_INT])
    with capture_logs() as log:
        await harness.start()
        failure = await stopped_at(harness, "view")
    assert "the bad one" in failure.subject and "orders" in failure.subject
    assert any((event["event"], event.get("view")) == ("view_errored", "view") for event in log)
    assert "the bad one" not in str(log) and "twelve" not in str(log)


@pytest.mark.soak
async def test_a_bad_order_among_20000_costs_few_reads_once_it_is_known_and_later_writes_arrive(
    harness, daemon
):
    db = harness.db
    await stock(db, 20_000)
    await declare(harness, "stops", pipeline=[TOTALS])
    await harness.views.wait("stops", timeout=PATIENCE)
    await db.create_collection("system.profile", capped=True, size=2**24)
    await db.command("profile", 2)
    await db.orders.update_one({"_id": 12_345}, {"$set": {"amount": "twelve"}})
    assert (await stopped_at(harness, "stops")).key == 12_345
    await db.orders.update_one({"_id": 1}, {"$set": {"amount": "7"}})
    await stopped_at(harness, "stops")
    await db.command("profile", 0)
    reads = await db.system.profile.find({"ns": db.orders.full_name, "docsExamined": {"$gt": 0}}).to_list()
    assert 0 < sum(read["docsExamined"] for read in reads) < 100
    await db.system.profile.drop()
    await harness.views.remove("stops")

    view = await declare(harness, "skips", pipeline=[TOTALS], on_error="skip")
    async with counting(harness) as reads:
        await db.orders.update_one({"_id": 2}, {"$set": {"amount": "1000"}})
    await assert_is_without(harness, view, {"_id": 12_345}, 1)
    assert reads.count < 50


@pytest.mark.parametrize(
    "limits",
    [pytest.param({}, marks=pytest.mark.soak), {"build_range": 7, "max_transaction_rows": 4}],
    ids=["whole", "in parts"],
)
@pytest.mark.soak
async def test_a_view_that_skips_equals_its_pipeline_without_what_fails_now(harness, limits):
    db, random, bad = harness.db, Random(1), {0, 13, 14, 29}
    await stock(db)
    await db.orders.update_many({"_id": {"$in": list(bad)}}, {"$set": {"amount": "twelve"}})
    views = [await declare(harness, name, **view, on_error="skip") for name, view in BY_DOCUMENT.items()]
    daemon = await harness.start(**limits)
    for _ in range(2):
        for view in views:
            await assert_is_without(harness, view, {"amount": "twelve"}, len(bad))
            assert {failure.key for failure in await harness.views.failures(view["_id"])} == bad
            assert metric(daemon, "view_skipped", view=view["_id"]) == len(bad)
        gone, mended, *_ = random.sample(sorted(bad), 2)
        broken = random.sample(sorted(set(await db.orders.distinct("_id")) - bad), 2)
        await db.orders.delete_one({"_id": gone})
        await db.orders.update_one({"_id": mended}, {"$set": {"amount": "99"}})
        await db.orders.update_many({"_id": {"$in": broken}}, {"$set": {"amount": "twelve"}})
        bad = bad - {gone, mended} | set(broken)
    for view in views:
        verification = await harness.views.verify(view["_id"])
        assert (verification.ok, verification.skipped) == (True, len(bad)), view["_id"]
    assert not metric(daemon, "fallbacks_total")


@pytest.mark.parametrize(
    "pipeline",
    [[JOINED, RATED], [JOINED, RATED, {"$lookup": {**JOINED["$lookup"], "localField": "rate"}}]],
    ids=["after the join", "between two joins"],
)
async def test_a_document_that_fails_for_what_it_joins_comes_back_when_that_is_mended(
    harness, daemon, pipeline
):
    db = harness.db
    await stock(db)
    await db.customers.create_index("code")
    view = await declare(harness, "view", pipeline=pipeline, on_error="skip")
    for rate, left_out, skipped in (
        ("2", {"customer": 9}, 0),
        ("two", {"customer": 3}, 6),
        ("4", {"customer": 9}, 0),
    ):
        await db.customers.update_one({"_id": 3}, {"$set": {"rate": rate}})
        await assert_is_without(harness, view, left_out, skipped)


async def test_a_group_that_fails_is_named_by_its_key_or_skipped(harness, daemon):
    db = harness.db
    await stock(db)
    share = [TOTALS, {"$set": {"share": {"$divide": [100, "$total"]}}}]
    await declare(harness, "stops", pipeline=share)
    await declare(harness, "first", pipeline=[TOTALS, {"$sort": {"total": 1}}, {"$limit": 2}, share[1]])
    view = await declare(harness, "skips", pipeline=share, on_error="skip")
    await db.orders.update_many({"customer": 2}, {"$set": {"amount": "0"}})
    stopped = await stopped_at(harness, "stops")
    assert (stopped.kind, stopped.key) == ("group", 2)
    assert (await stopped_at(harness, "first")).key == 2
    await assert_is_without(harness, view, {"customer": 2}, 1)
    assert await harness.views.failures("skips") == [stopped]
    assert (await harness.views.verify("skips")).ok
    await db.orders.insert_one({"customer": 2, "amount": "5"})
    await assert_is_without(harness, view, {"customer": 9}, 0)


@pytest.mark.parametrize("rows", [10_000, 4], ids=["at once", "in batches"])
async def test_a_row_that_the_target_refuses_is_named_or_skipped(harness, rows):
    db, point = harness.db, {"type": "Point", "coordinates": [10, 20]}
    await db.orders.insert_many({"_id": n, "at": point, "text": "a", "language": "en"} for n in range(12))
    await db.orders.update_one({"_id": 3}, {"$set": {"language": "en-US"}})
    indexes = [{"keys": {"at": "2dsphere"}}, {"keys": {"text": "text"}}]
    await declare(harness, "stops", pipeline=[], indexes=indexes)
    view = await declare(harness, "skips", pipeline=[], indexes=indexes, on_error="skip")
    await harness.start(max_transaction_rows=rows)
    stopped = await stopped_at(harness, "stops")
    assert stopped == Failure("row", "stops", "3", stopped.cause)
    await assert_is_without(harness, view, {"_id": 3}, 1)
    await db.orders.update_many({"_id": {"$in": [8, 9]}}, {"$set": {"at.coordinates": [10, 200]}})
    await assert_is_without(harness, view, {"_id": {"$in": [3, 8, 9]}}, 3)
    assert [failure.key for failure in await harness.views.failures("skips")] == ["3", "8", "9"]
    assert (await harness.views.verify("skips")).ok
    await db.orders.update_many({"_id": {"$in": [3, 8]}}, {"$set": {"at": point, "language": "en"}})
    await db.orders.delete_one({"_id": 9})
    await assert_is_without(harness, view, {"_id": 9}, 0)


async def test_a_row_or_a_group_that_is_too_large_is_skipped(harness, daemon):
    db, text = harness.db, "x" * 6_000_000
    await db.orders.insert_many([{"_id": 1, "customer": 1, "t": "x"}, {"_id": 2, "customer": 2, "t": text}])
    thrice = {"a": "$t", "b": "$t", "c": "$t"}
    pipelines = {
        "rows": [{"$project": thrice}],
        "groups": [
            {"$group": {"_id": "$customer", "all": {"$push": "$t"}}},
            {"$set": {"a": "$all", "b": "$all"}},
        ],
    }
    for name, pipeline in pipelines.items():
        await assert_is_without(
            harness, await declare(harness, name, pipeline=pipeline, on_error="skip"), {"_id": 2}, 1
        )


async def test_past_max_skipped_the_view_is_errored_until_enough_is_mended(harness, daemon):
    db = harness.db
    await stock(db)
    view = await declare(harness, "view", pipeline=[TOTALS], on_error="skip", max_skipped=2)
    for breaking in ([1, 2], [3]):
        await assert_is_without(
            harness, view, {"amount": "?"}, await db.orders.count_documents({"amount": "?"})
        )
        await db.orders.update_many({"_id": {"$in": breaking}}, {"$set": {"amount": "?"}})
    with pytest.raises(ViewError, match="More than 2") as error:
        await harness.views.wait("view", timeout=PATIENCE)
    assert error.value.code == "too_many_skipped"
    await db.orders.delete_one({"_id": 1})
    await assert_is_without(harness, view, {"amount": "?"}, 2)


async def test_the_views_below_an_errored_one_say_so(harness, daemon):
    db, views = harness.db, harness.views
    await stock(db)
    await declare(harness, "totals", pipeline=[TOTALS])
    await declare(harness, "large", source="totals", pipeline=[{"$match": {"total": {"$gt": 1}}}])
    await declare(harness, "count", source="large", pipeline=[{"$count": "n"}])
    await views.wait("count", timeout=PATIENCE)
    await db.orders.update_one({"_id": 4}, {"$set": {"amount": "twelve"}})
    await stopped_at(harness, "totals")
    for status in (await views.status("count"), *(await views.list())[:2]):
        assert (status.state, status.error_code) == ("errored", "input_errored")
        assert "'totals'" in status.error and "_id 4" in status.error
        assert status.lag_seconds > 0
    await db.orders.delete_one({"_id": 4})
    assert (await views.wait("count", timeout=PATIENCE)).state == "ok"
