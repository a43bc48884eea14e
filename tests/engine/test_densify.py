"""`$densify` between fixed bounds, where no document has a value. MongoDB 7.0 then fills the range anyway."""

import pytest

from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition

FILLED = {
    "$densify": {"field": "slot", "partitionByFields": ["customer"], "range": {"step": 1, "bounds": [0, 3]}}
}
PAID = {"$match": {"paid": True}}
BY_SLOT = {"$group": {"_id": {"customer": "$customer", "slot": "$slot"}, "n": {"$sum": 1}}}
PIPELINES = {
    "alone": [FILLED],
    "between stages": [PAID, FILLED, BY_SLOT],
    "in a union": [{"$unionWith": {"coll": "orders", "pipeline": [PAID, FILLED]}}, BY_SLOT],
}
CHANGES = [
    {"$set": {"paid": True}},
    {"$set": {"slot": 1}},
    {"$set": {"customer": "bo"}},
    {"$set": {"slot": None}},
    {"$set": {"paid": False}},
]


@pytest.mark.parametrize("options", [{}, {"partition_by": "org"}], ids=["one view", "for each tenant"])
@pytest.mark.parametrize("name", PIPELINES)
async def test_the_rows_are_right_as_the_last_value_comes_and_goes(harness, daemon, db, name, options):
    await db.orders.insert_many({"_id": n, "customer": f"c{n}", "org": "tu"[n % 2]} for n in range(3))
    whole = await harness.declare(PIPELINES[name], **options)
    copies = [Copy(db, for_partition(whole.view, tenant)) for tenant in "tu"] if options else [whole]

    async def check():
        await harness.views.wait("view", timeout=30)
        for copy in copies:
            await copy.pull()
            assert copy.as_of is not None
            assert_same_rows(copy.rows.values(), await aggregate(db, copy.view))

    await check()
    for change in CHANGES:
        for id_ in (0, 1):
            await db.orders.update_one({"_id": id_}, change)
            await check()


async def test_it_is_incremental_where_the_server_makes_nothing_of_nothing(harness, daemon, db):
    await db.create_collection("orders")
    of_nothing = await (await db.orders.aggregate([FILLED])).to_list()
    copy = await harness.declare([FILLED])
    await harness.check(copy)
    expected = "rerun" if of_nothing else "regroup"
    assert (await harness.views.status("view")).strategy == expected
    assert (await harness.views.explain(copy.view)).strategy == expected
