"""A view that skips goes on beside its bad documents, and after they are mended."""

import pytest

from materializer import ViewError
from tests.support.harness import PATIENCE

AMOUNT = {"$toInt": "$amount"}


@pytest.mark.parametrize("fields", [{"on_error": "skip"}, {"partition_by": "org"}], ids=str)
@pytest.mark.first_case
async def test_a_change_to_what_a_bad_document_joins_stops_no_other(harness, db, fields):
    await db.orders.insert_many(
        {"_id": n, "org": n, "c": n, "amount": amount} for n, amount in enumerate("1x")
    )
    await db.customers.insert_many({"_id": n, "org": n, "v": 0} for n in range(2))
    await db.orders.create_index("c")
    join = {"$lookup": {"from": "customers", "localField": "c", "foreignField": "_id", "as": "who"}}
    pipeline = [{"$match": {"$expr": {"$gt": [AMOUNT, 0]}}}, join]
    await harness.start()
    await harness.views.declare({"_id": "view", "source": "orders", "pipeline": pipeline, **fields})
    for number, amount in enumerate("xx2"):
        await db.customers.update_many({}, {"$set": {"v": number}})
        await db.orders.update_one({"_id": 1}, {"$set": {"amount": amount}})
        await harness.views.wait("view", timeout=PATIENCE)
        assert [row["who"][0]["v"] async for row in db.view.find()] == [number] * (1 + amount.isdigit())


@pytest.mark.soak
async def test_a_view_far_over_its_limit_recovers_when_all_is_mended_in_several_steps(harness, db):
    await db.orders.insert_many({"_id": n, "amount": "x" if n >= 40 else "1"} for n in range(60))
    pipeline = [{"$group": {"_id": "$_id", "total": {"$sum": AMOUNT}}}]
    view = {"_id": "view", "source": "orders", "pipeline": pipeline, "on_error": "skip"}
    await harness.start(max_transaction_rows=12)
    await harness.views.declare({**view, "max_skipped": 50})
    assert (await harness.views.wait("view", timeout=PATIENCE)).skipped == 20
    await harness.views.declare({**view, "max_skipped": 2})
    await db.orders.update_one({"_id": 0}, {"$set": {"amount": "3"}})
    with pytest.raises(ViewError, match="More than 2"):
        await harness.views.wait("view", timeout=PATIENCE)
    await db.orders.update_many({}, {"$set": {"amount": 2}})
    assert (await harness.views.wait("view", timeout=PATIENCE)).skipped == 0
    assert await db.view.count_documents({"total": 2}) == 60
