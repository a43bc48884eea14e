"""Results that incremental views are known to get wrong."""

import math
from random import Random

from bson import Decimal128, Int64

from tests.plan.case import TOTAL, UNWOUND, group, lookup, project
from tests.support.harness import metric

STATISTICS = group("$in", total=TOTAL, mean={"$avg": "$amount"}, least={"$min": "$amount"})


async def test_a_sum_recovers_when_the_value_that_swamped_it_leaves(harness, daemon):
    orders = harness.db.orders
    large = [
        1e16,
        1e300,
        math.nan,
        math.inf,
        -math.inf,
        Int64(2**63 - 1),
        Decimal128("1E+40"),
        Decimal128("NaN"),
    ]
    pairs = [(small, value) for small in (1.0, 1, Int64(1), Decimal128("1.0")) for value in large]
    await orders.insert_many([{"in": n, "amount": small} for n, (small, _) in enumerate(pairs)])
    copy = await harness.declare([STATISTICS])
    await harness.check(copy)
    before = dict(copy.rows)
    await orders.insert_many([{"in": n, "amount": value, "large": 1} for n, (_, value) in enumerate(pairs)])
    await harness.check(copy)
    await orders.delete_many({"large": 1})
    await harness.check(copy)
    assert repr(copy.rows) == repr(before)  # also the same types
    assert not metric(daemon, "fallbacks_total")


async def test_sums_of_cents_that_cancel_stay_within_the_bound(harness, daemon):
    random, orders = Random(1), harness.db.orders
    await orders.insert_one({"amount": 1e-7})
    copy = await harness.declare([STATISTICS])
    for _ in range(4):
        amounts = [random.randrange(10**14) / 100 for _ in range(20)]
        await orders.insert_many([{"amount": amount} for amount in amounts])
        await harness.check(copy)
        await orders.delete_many({"amount": {"$in": amounts[::2]}})
        await harness.check(copy)
        await orders.delete_many({"amount": {"$in": amounts}})
        await harness.check(copy)
    assert math.isclose(copy.rows["null"]["total"], 1e-7, rel_tol=1e-9)


async def test_a_group_left_with_only_null_has_no_mean_and_no_minimum(harness, daemon):
    await harness.db.orders.insert_many([{"amount": 5}, {"amount": None}])
    copy = await harness.declare([STATISTICS])
    await harness.check(copy)
    await harness.db.orders.delete_one({"amount": 5})
    await harness.check(copy)
    assert copy.rows == {"null": {"_id": None, "total": 0, "mean": None, "least": None}}


async def test_pulling_an_unwound_element_leaves_one_tombstone(harness, daemon):
    await harness.db.orders.insert_one({"_id": 1, "tags": ["a", "b", "c"]})
    copy = await harness.declare([{"$unwind": "$tags"}], key_fields=["_id", "tags"])
    await harness.check(copy)
    await harness.db.orders.update_one({}, {"$pull": {"tags": "b"}})
    [page] = await harness.check(copy)
    assert (list(page.changed), list(page.deleted)) == ([], ['{"_id":1,"tags":"b"}'])


async def test_joins_follow_both_sides_without_a_rebuild(harness, daemon):
    db = harness.db
    await db.orders.insert_many(
        [{"_id": 1, "items": [1, 2]}, {"_id": 2, "items": []}, {"_id": 3, "code": "x"}]
    )
    await db.items.insert_many([{"_id": n, "order": 1, "amount": n} for n in (1, 2, 3)])
    total = project(total={"$sum": "$joined.amount"})
    pipelines = {
        "by_order": [lookup("items", "_id", "order"), total],
        "on_an_array": [lookup("items", "items"), total],
        "on_a_missing_field": [lookup("items", "code", "code"), total],
        "grouped": [
            lookup("items", "_id", "order"),
            UNWOUND,
            group("$_id", total={"$sum": "$joined.amount"}),
        ],
    }
    copies = [await harness.declare(pipeline, name) for name, pipeline in pipelines.items()]

    async def check():
        for copy in copies:
            await harness.check(copy)

    await check()
    await db.items.delete_one({"_id": 1})
    await check()
    await db.items.update_one({"_id": 2}, {"$set": {"order": 2, "code": "x"}})
    await check()
    async with db.client.start_session() as session, await session.start_transaction():
        await db.orders.insert_one({"_id": 4, "items": [4]}, session=session)
        await db.items.insert_one({"_id": 4, "order": 4, "amount": 9}, session=session)
    await check()
    assert not metric(daemon, "fallbacks_total")


async def test_a_dropped_id_stays_the_key_and_a_count_has_the_key_null(harness, daemon):
    await harness.db.orders.insert_many([{"_id": "a", "amount": 1}, {"_id": "b", "amount": 1}])
    for name, drop in enumerate([project(_id=0), {"$unset": "_id"}, {"$set": {"_id": "$$REMOVE"}}]):
        copy = await harness.declare([drop], f"dropped{name}")
        await harness.check(copy)
        assert copy.rows == {"a": {"amount": 1}, "b": {"amount": 1}}
        assert sorted(await harness.db[f"dropped{name}"].distinct("_id")) == ["a", "b"]
    for name, stage in enumerate([{"$count": "n"}, {"$facet": {"all": [{"$count": "n"}]}}]):
        copy = await harness.declare([stage], f"single{name}")
        await harness.check(copy)
        assert list(copy.rows) == ["null"]


async def test_equal_rows_without_identity_are_all_kept(harness, daemon):
    await harness.db.orders.insert_many([{"_id": n, "status": "paid"} for n in range(3)])
    copy = await harness.declare([{"$replaceWith": {"status": "$status"}}])
    await harness.check(copy)
    await harness.db.orders.delete_one({"_id": 0})
    [page] = await harness.check(copy)
    assert (len(copy.rows), len(page.changed), len(page.deleted)) == (2, 0, 1)


async def test_rows_fall_back_to_their_content_when_a_dropped_id_turns_out_to_repeat(harness, daemon):
    await harness.db.items.insert_many([{"_id": 1}, {"_id": 2}])
    await harness.db.orders.insert_one({"_id": 1, "item": 1})
    copy = await harness.declare([lookup("items", "item"), UNWOUND, project(_id=0, joined=1)])
    await harness.check(copy)
    await harness.db.orders.update_one({}, {"$set": {"item": [1, 2]}})
    await harness.check(copy)
    assert len(copy.rows) == 2


async def test_find_gives_the_order_of_the_last_sort_also_when_its_field_is_renamed(harness, daemon):
    await harness.db.orders.insert_many([{"in": name, "amount": n} for n, name in enumerate("abc")])
    copy = await harness.declare(
        [STATISTICS, {"$sort": {"total": -1}}, project(_id=0, name="$_id", sum="$total")]
    )
    await harness.check(copy)
    await harness.db.orders.insert_one({"in": "b", "amount": 10})
    await harness.check(copy)
    assert [row["name"] for row in await copy.storage.find()] == ["b", "c", "a"]


async def test_ties_under_a_limit_break_by_identity(harness, daemon):
    await harness.db.orders.insert_many([{"in": name, "amount": 1} for name in "dbec"])
    copy = await harness.declare([STATISTICS, {"$sort": {"total": -1}}, {"$limit": 2}])
    copy.checked = False  # the server leaves ties open
    await harness.views.wait("view", timeout=30)
    await harness.db.orders.insert_one({"in": "a", "amount": 1})
    await harness.views.wait("view", timeout=30)
    await copy.pull()
    assert sorted(copy.rows) == ["a", "b"]


async def test_sums_of_decimals_that_need_more_than_their_digits_stay_within_the_bound(harness, daemon):
    random, orders = Random(2), harness.db.orders
    copy = await harness.declare([STATISTICS])
    for _ in range(2):
        amounts = (f"{random.randrange(10**33, 10**34)}E{random.randrange(-40, 10)}" for _ in range(50))
        await orders.insert_many({"amount": Decimal128(amount)} for amount in amounts)
        await harness.check(copy)
