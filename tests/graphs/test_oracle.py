"""The composed oracle, with no daemon, against rows that are worked out in the test."""

from pymongo import InsertOne

from storage import DocumentStorage
from tests.graphs.writing import in_one_transaction
from tests.support.oracle import assert_same_rows

TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
CREDITS = {"$lookup": {"from": "credits", "localField": "_id", "foreignField": "customer", "as": "credits"}}
DUE = [CREDITS, {"$project": {"due": {"$subtract": ["$total", {"$sum": "$credits.amount"}]}}}]
ALL_DUE = [{"$group": {"_id": None, "due": {"$sum": "$due"}}}]


async def test_it_composes_pipelines_at_a_time_and_reads_a_paused_input_as_it_is_stored(harness, db):
    await DocumentStorage(db, "totals").set("ada", {"_id": "ada", "total": 1000})
    await harness.declare(TOTALS, "totals")
    await harness.declare(DUE, "due", "totals")
    view = (await harness.declare(ALL_DUE, "all", "due")).view

    def order_and_credit(order, credit):
        amounts = {"orders": order, "credits": credit}.items()
        return in_one_transaction(db, [(c, InsertOne({"customer": "ada", "amount": n})) for c, n in amounts])

    first, second = await order_and_credit(10, 3), await order_and_credit(100, 20)
    await harness.views.pause("totals")
    paused = await order_and_credit(5, 7)
    for time, due in [(second, 87), (first, 7), (paused, 970), (second, 87)]:
        assert_same_rows(await harness.oracle.aggregate(view, time), [{"_id": None, "due": due}])
