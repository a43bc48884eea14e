"""Valid pipelines in which a stage that the planner adds could mean something else than the user's own."""

import pytest

from tests.support.harness import PATIENCE, eventually
from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition

PARENTS = [{"x": 1}, [{"x": 1}, {"x": 2}], [], [[{"x": 1}], 3], 7, None]
GROUPS = [{"g": None}, {}, {"g": None}, {}, {"g": 1}, {"g": 1}]
SEARCH = {"from": "orders", "startWith": "$next", "connectFromField": "far", "connectToField": "_id"}
RANKED = {"partitionBy": "$g", "sortBy": {"n": 1}, "output": {"rank": {"$rank": {}}}}
FILLED = {"partitionByFields": ["g"], "sortBy": {"n": 1}, "output": {"far": {"method": "locf"}}}
IN_ORDER = {"$group": {"_id": None, "all": {"$push": "$n"}}}
PIPELINES = {
    "a set under a path": [
        {"$setWindowFields": {"partitionBy": "$g", "output": {"a.s": {"$addToSet": "$g"}}}}
    ],
    "a search under a path": [{"$graphLookup": {**SEARCH, "as": "a.found", "depthField": "depth"}}],
    "a join under a path": [
        {"$lookup": {"from": "orders", "localField": "next", "foreignField": "_id", "as": "a.found"}}
    ],
    "the order after a window": [{"$setWindowFields": RANKED}, IN_ORDER],
    "the order after a fill": [{"$fill": FILLED}, IN_ORDER],
    "constants": [
        {"$set": {"texts": [{"$const": text} for text in ("$$ROOT", "$$NOW", "$n", {"$rand": {}})]}}
    ],
}


async def fill(db):
    await db.orders.insert_many(
        {"_id": n, "org": "t", "n": n, "next": n + 1, "a": parent, **group}
        for n, (parent, group) in enumerate(zip(PARENTS, GROUPS, strict=True))
    )


@pytest.mark.parametrize("fields", [{}, {"partition_by": "org"}], ids=str)
async def test_rows_equal_the_server_s_after_a_build_and_a_step(harness, db, fields):
    await fill(db)
    views = [
        {"_id": name, "source": "orders", "pipeline": each, **fields} for name, each in PIPELINES.items()
    ]
    for view in views:
        await harness.views.declare(view)
    await harness.start()
    copies = [Copy(db, for_partition(view, "t") if fields else view, checked=False) for view in views]
    for change in ({"n": 0}, {"n": 9, "a": [{"y": 1}]}):
        await db.orders.update_one({"_id": 0}, {"$set": change})
        wrong = {}
        for copy in copies:
            await harness.views.wait(copy.view["_id"], timeout=PATIENCE)
            await copy.pull()
            try:
                assert_same_rows(copy.rows.values(), await aggregate(db, copy.view))
            except AssertionError as error:
                wrong[copy.view["_id"]] = error
        assert not wrong, list(wrong)


@pytest.mark.parametrize(
    "stage", [{"$setWindowFields": RANKED}, {"$fill": {**RANKED, "output": FILLED["output"]}}]
)
@pytest.mark.first_case
async def test_an_array_as_a_window_s_partition_stops_its_tenant_as_it_fails_the_server(harness, db, stage):
    await fill(db)
    await db.orders.insert_one({"_id": -1, "org": "other", "n": 1, "g": [1]})
    await harness.views.declare(
        {"_id": "view", "source": "orders", "pipeline": [stage], "partition_by": "org"}
    )
    await harness.start()
    assert (await harness.views.wait("view", timeout=PATIENCE)).stopped == ("other",)
    assert await db.view.count_documents({}) == len(PARENTS)
    await db.orders.update_one({"_id": -1}, {"$set": {"g": 1}})
    await eventually(lambda: db.view.find_one({"org": "other"}))
