"""Valid pipelines in which a stage that the planner adds could mean something else than the user's own."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.harness import PATIENCE, eventually, metric
from tests.support.oracle import Copy, aggregate, assert_same_rows, for_partition

PARENTS = [{"x": 1}, [{"x": 1}, {"x": 2}], [], [[{"x": 1}], 3], 7, None]
GROUPS = [{"g": None}, {"z": {"c": 1}}, {"g": None}, {"b": {"c": 1}}, {"g": 1, "z": 1}, {"g": 1}]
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
    "the order after a fill by two": [{"$fill": {**FILLED, "partitionByFields": ["z", "b.c"]}}, IN_ORDER],
    "a top by a double": [{"$sort": {"n": -1.0}}, {"$limit": 2}],
    "a skip by a double": [{"$sort": {"n": -1.0}}, {"$skip": 2.0}],
    "a first by a double": [{"$sort": {"n": -1.0}}, {"$group": {"_id": "$next", "n": {"$first": "$n"}}}],
    "the best by a double": [
        {"$group": {"_id": None, "n": {"$topN": {"output": "$n", "n": 2.0, "sortBy": {"n": -1.0}}}}}
    ],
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


BY_AUTHOR = {"$lookup": {"from": "authors", "localField": "stars", "foreignField": "_id", "as": "author"}}


@pytest.mark.parametrize("later", [[], [{"$project": {"_id": 0, "stars": 1}}], [BY_AUTHOR]], ids=str)
async def test_a_join_with_an_unsorted_limit_follows_the_document_that_it_shows(harness, db, later):
    """Each query of the reviews can use another index, and so find another one first."""
    await db.orders.insert_one({"_id": 1})
    await db.reviews.insert_many({"_id": n, "product": 1, "stars": n} for n in range(5))
    await db.authors.insert_many({"_id": n, "name": "old"} for n in range(5))
    for keys in (["product"], [("product", 1), ("stars", -1)], ["product", "_id"]):
        await db.reviews.create_index(keys)
    join = {"from": "reviews", "localField": "_id", "foreignField": "product", "as": "one"}
    await harness.declare([{"$lookup": {**join, "pipeline": [{"$limit": 1}, *later]}}])
    await harness.start()

    async def shown():
        await harness.views.wait("view", timeout=PATIENCE)
        return (await db.view.find_one())["one"][0]

    for _ in range(4):
        stars = (await shown())["stars"]
        await db.authors.update_one({"_id": stars}, {"$set": {"name": "new"}})
        assert all(author["name"] == "new" for author in (await shown()).get("author", ()))
        assert (await db.reviews.delete_one({"_id": stars})).deleted_count
    assert (await shown())["stars"] == (await db.reviews.find_one())["stars"]


async def test_a_place_past_the_end_of_an_array_joins_as_null(harness, db):
    values = [[{"1": 7}], [{"1": 7}, 8], [{"1": {"x": 7}}], [[5], {"1": 7}], [], [7]]
    await db.orders.insert_many({"_id": n, "a": value} for n, value in enumerate(values))
    await db.others.insert_one({"_id": 1, "k": 1})
    copies = [
        await harness.declare(
            [{"$lookup": {"from": "others", "localField": path, "foreignField": "k", "as": "j"}}], f"view{n}"
        )
        for n, path in enumerate(["a.1", "a.1.x", "a.0.1"])
    ]
    await harness.start()
    for number, document in enumerate([{"k": 2}, {}, {"k": 7}, {"k": None}], 2):
        await db.others.insert_one({"_id": number, **document})
        for copy in copies:
            await harness.check(copy)


@pytest.mark.parametrize(
    ("zone", "first_midnight"),
    [("America/Havana", datetime(2025, 11, 2, 4)), ("Atlantic/Azores", datetime(2025, 10, 26))],
)
@pytest.mark.first_case
async def test_lookback_keeps_the_first_hour_of_a_day_that_has_two_midnights(
    harness, db, zone, first_midnight
):
    await db.create_collection("readings", timeseries={"timeField": "at"})
    hours = [-12, -0.5, 0, 0.5, 1.5, 12]
    await db.readings.insert_many({"at": first_midnight + timedelta(hours=each)} for each in hours)
    reach = datetime.now(UTC) - first_midnight.replace(tzinfo=UTC, hour=18)
    keys = [{"$dateTrunc": {"date": "$at", "unit": "day", "timezone": zone}}]
    keys += [{"$dateToString": {"date": "$at", "format": "%Y-%m-%d", "timezone": zone}}]
    fields = {"source": "readings", "refresh_every": "100ms", "lookback": reach.total_seconds()}
    for number, key in enumerate(keys):
        await harness.declare([{"$group": {"_id": key, "n": {"$sum": 1}}}], f"view{number}", **fields)
    daemon = await harness.start()
    for name in 3 * ["view0", "view1"]:
        await harness.views.wait(name, timeout=PATIENCE)
        assert [row["n"] async for row in db[name].find().sort("_id")] == [2, 4]
    assert metric(daemon, "runs_total") > len(keys)


@pytest.mark.parametrize("path", ["scores.0", "items.0.p", "mixed.x"])
@pytest.mark.first_case
async def test_an_order_by_a_path_into_an_array_is_kept(harness, db, path):
    def document(id_, n):
        arrays = {"scores": [n, -n], "items": [{"p": n}, {"p": -n}], "mixed": [3, {"x": n}]}
        return {"_id": id_, "g": 1, **arrays}

    await db.orders.insert_many(map(document, range(3), (5, 9, 2)))
    every = {"$group": {"_id": "$g", "all": {"$push": "$_id"}}}
    endings = [
        [every],
        [{"$group": {"_id": "$g", "first": {"$first": "$_id"}}}],
        [{"$skip": 1}, every],
        [{"$limit": 3}, every],
        [{"$bucketAuto": {"groupBy": "$g", "buckets": 1, "output": {"all": {"$push": "$_id"}}}}],
    ]
    copies = [
        await harness.declare([{"$match": {"g": 1}}, {"$sort": {path: -1}}, *ending], f"view{n}")
        for n, ending in enumerate(endings)
    ]
    await harness.start()
    for id_, n in ((3, 3), (4, 11)):
        for copy in copies:
            await harness.check(copy)
        await db.orders.insert_one(document(id_, n))
    for copy in copies:
        await harness.check(copy)


CASELESS = {"locale": "en", "strength": 2}


@pytest.mark.parametrize(
    ("source", "own"), [({"locale": "simple"}, CASELESS), (CASELESS, {"locale": "simple"})]
)
@pytest.mark.first_case
async def test_a_build_on_the_server_filters_in_the_view_s_collation(harness, db, source, own):
    await db.create_collection("orders", collation=source)
    await db.orders.insert_many({"_id": f"id{n}", "n": n, "s": ["open", "OPEN"][n % 2]} for n in range(8))
    is_open = {"$match": {"s": "open"}}
    await harness.start(build_range=3)
    for number, first in enumerate([[{"$sort": {"n": 1}}, {"$skip": 1}], [], [{"$unionWith": "none"}]]):
        await harness.check(await harness.declare([*first, is_open], f"view{number}", collation=own))
