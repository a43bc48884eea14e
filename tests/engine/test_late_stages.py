"""What follows a `$group` must only ever see whole groups, and a build must end."""

import pytest

from storage import DocumentStorage

TOP = [{"$sort": {"total": -1, "_id": 1}}, {"$limit": 2}]
TOTALS = {"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}


async def test_a_stage_that_would_fail_on_a_partial_sum_waits_for_the_whole(harness, db):
    await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n // 6} for n in range(12))
    await harness.start(build_range=2, max_transaction_rows=2)
    copy = await harness.declare([TOTALS, {"$set": {"share": {"$divide": [1, "$total"]}}}, *TOP])
    await harness.check(copy)
    await db.orders.insert_one({"customer": 2, "amount": 9})
    await harness.check(copy)


@pytest.mark.soak
async def test_a_build_ends_although_each_of_its_steps_meets_a_change_that_costs_a_rerun(harness, db):
    await db.orders.insert_many({"_id": n, "customer": n % 3, "amount": n} for n in range(20))
    await harness.start(build_range=2)
    every_rate = {"$lookup": {"from": "rates", "pipeline": [{"$count": "n"}], "as": "rates"}}
    copy = await harness.declare([every_rate, TOTALS, *TOP], min_interval=0)
    for _ in range(2000):
        await db.rates.insert_one({})
        await copy.pull()
        if copy.as_of:
            break
    assert copy.checks


async def test_ties_under_a_limit_break_by_the_key_fields(harness, db):
    await db.orders.insert_many({"_id": n, "customer": n, "amount": 1} for n in range(6))
    await harness.start()
    renamed = {"$project": {"_id": 0, "who": "$_id", "total": 1}}
    await harness.declare([TOTALS, renamed, {"$sort": {"total": -1}}, {"$limit": 2}], key_fields=["who"])
    for customer in range(3):
        await db.orders.insert_one({"customer": customer, "amount": 0})
        await harness.views.wait("view", timeout=30)
        assert [row["who"] for row in await DocumentStorage(db, "view").find(sort="who")] == [0, 1]


async def test_a_renamed_sort_key_orders_a_partition_and_a_field_named_gen_is_kept(harness, db):
    await db.orders.insert_many({"_part": "t", "customer": n, "amount": 1} for n in (2, 3, 1))
    await harness.start()
    renamed = {"$project": {"_id": 0, "who": "$_id", "_gen": "$total"}}
    await harness.check(await harness.declare([TOTALS, {"$sort": {"_id": -1}}, renamed], partition="t"))
    found = await DocumentStorage(db, "view", partition="t").find()
    assert found == [{"who": who, "_gen": 1} for who in (3, 2, 1)]


async def test_a_standard_view_that_is_unpartitioned_is_whole_in_all_that_it_reads(harness, db):
    await db.orders.insert_one({"_id": 1})
    await db.rates.insert_one({"_id": 1, "rate": 2})
    join = {"$lookup": {"from": "rates", "localField": "_id", "foreignField": "_id", "as": "rates"}}
    await db.command("create", "priced", viewOn="orders", pipeline=[join])
    await harness.start()
    copy = await harness.declare([], source="priced", partition="t", unpartitioned=["priced"])
    await harness.check(copy)
    await db.rates.update_one({"_id": 1}, {"$inc": {"rate": 1}})
    await harness.check(copy)


async def test_a_document_that_fails_in_a_later_range_is_an_error_until_it_is_mended(harness, db):
    await db.orders.insert_many({"_id": n, "amount": "n/a" if n == 9 else "1"} for n in range(12))
    await harness.start(build_range=2)
    copy = await harness.declare([{"$group": {"_id": None, "total": {"$sum": {"$toInt": "$amount"}}}}])
    assert (await harness.until_state("view", "errored")).error_code == "pipeline_failed"
    await db.orders.update_one({"_id": 9}, {"$set": {"amount": "5"}})
    await harness.check(copy)
