"""A field named like the storage's bookkeeping is a row's own, unless it comes from a storage."""

import pytest

from storage import DocumentStorage
from tests.support.harness import PATIENCE
from tests.values.watching import Watched

OWN = {"_key": "abc", "_seq": 7, "_ord": [1], "_kid": None, "_kpf": 1.5, "_json": "{}", "_gen": 2}


@pytest.mark.parametrize(
    "fields",
    [{}, {"partition": "t1"}, {"form": "generations"}, {"mode": "rerun"}, {"key_fields": ["_key"]}],
    ids=str,
)
@pytest.mark.first_case
async def test_a_source_s_own_fields_arrive(harness, db, fields):
    await db.orders.insert_one({"_id": 1, **OWN, "_part": "t1"})
    view = await Watched.declare(harness, [], **fields)
    await harness.start()
    await view.check()
    await db.orders.update_one({}, {"$inc": {"_seq": 1}})
    await view.check()
    if "form" not in fields:
        assert list(view.copy.rows.values()) == [{"_id": 1, **OWN, "_seq": 8, "_part": "t1"}]


async def test_a_field_that_the_pipeline_names_so_arrives(harness, db):
    await db.orders.insert_one({"_id": 1, "n": 3})
    view = await Watched.declare(harness, [{"$group": {"_id": None, "_seq": {"$sum": "$n"}}}])
    await harness.start()
    await view.check()
    assert view.copy.rows == {"null": {"_id": None, "_seq": 3}}


@pytest.mark.parametrize("source", ["orders", "standard"])
@pytest.mark.first_case
async def test_the_bookkeeping_of_a_storage_is_left_out(harness, db, source):
    await DocumentStorage(db, "orders").set("a", {"_id": "a", "n": 1})
    await db.create_collection("standard", viewOn="orders", pipeline=[])
    view = await Watched.declare(harness, [], source=source)
    await harness.start()
    await view.check()
    assert view.copy.rows == {"a": {"_id": "a", "n": 1}}


async def test_a_source_that_becomes_a_storage_later_has_its_bookkeeping_left_out(harness, db):
    copy = await harness.declare([])
    await harness.start()
    await harness.check(copy)
    await DocumentStorage(db, "orders").set("a", {"_id": "a", "n": 1})
    await harness.check(copy)
    assert copy.rows == {"a": {"_id": "a", "n": 1}}


JOIN = {"from": "kept", "localField": "_id", "foreignField": "_id", "as": "j"}
ONE = [{"$lookup": JOIN}, {"$unwind": "$j"}]
INNER = {"_id": "a", "_key": "mine", "_seq": 1}
STORED = {"_id": "a", "inner": INNER}
OUT = [ONE[1], {"$replaceWith": "$j"}]
KEEPING = [
    {"$filter": {"input": "$j", "cond": True}},
    {"$sortArray": {"input": "$j", "sortBy": {"_id": 1}}},
    {"$firstN": {"input": "$j", "n": 1}},
    {"$reverseArray": "$j"},
    {"$map": {"input": "$j", "in": "$$this"}},
    {"$let": {"vars": {"all": "$j"}, "in": "$$all"}},
]
BY_DEPTH = [
    *(([ONE[0], {"$set": {"j": each}}, *OUT], STORED) for each in KEEPING),
    *(([ONE[0], {"$set": {"j": each}}, ONE[1], {"$replaceWith": "$j.inner"}], INNER) for each in KEEPING),
    ([ONE[0], {"$set": {"j": {"$map": {"input": "$j", "as": "it", "in": "$$it.inner"}}}}, *OUT], INNER),
    ([{"$lookup": {**JOIN, "pipeline": [{"$replaceWith": "$inner"}]}}, *OUT], INNER),
    ([{"$lookup": {**JOIN, "pipeline": [{"$set": {"_key": 5}}]}}, *OUT], {**STORED, "_key": 5}),
    ([*ONE, {"$set": {"j._key": "$j._id"}}, OUT[1]], {**STORED, "_key": "a"}),
    ([*ONE, {"$replaceWith": "$j"}], STORED),
    ([*ONE, {"$replaceWith": "$j.inner"}], INNER),
    ([*ONE, {"$replaceWith": {"$mergeObjects": [{"_id": 1}, "$j.inner"]}}], INNER),
    ([{"$lookup": JOIN}, {"$replaceWith": {"$first": "$j.inner"}}], INNER),
    ([{"$lookup": JOIN}, {"$set": {"j": {"$first": "$j"}}}, {"$replaceWith": "$j.inner"}], INNER),
    ([*ONE, {"$set": {"j": "$j.inner"}}, {"$replaceWith": "$j"}], INNER),
    ([*ONE, {"$group": {"_id": 1, "all": {"$first": "$$ROOT"}}}, {"$replaceWith": "$all.j"}], STORED),
    ([*ONE, {"$group": {"_id": 1, "all": {"$first": "$$ROOT"}}}, {"$replaceWith": "$all.j.inner"}], INNER),
    ([*ONE, {"$set": {"x.y": {"z": "$j"}}}, {"$replaceWith": "$x.y"}, {"$replaceWith": "$z"}], STORED),
    (
        [
            {"$lookup": {**JOIN, "pipeline": [{"$project": {"me": "$$ROOT"}}]}},
            ONE[1],
            {"$replaceWith": "$j.me"},
        ],
        STORED,
    ),
    (
        [{"$match": {"_id": 0}}, {"$unionWith": {"coll": "orders", "pipeline": ONE}}, {"$replaceWith": "$j"}],
        STORED,
    ),
]


async def test_only_the_top_of_a_joined_storage_s_document_has_bookkeeping(harness, db):
    await db.orders.insert_one({"_id": "a"})
    await DocumentStorage(db, "kept").set("a", STORED)
    copies = [await harness.declare(pipeline, f"view{n}") for n, (pipeline, _) in enumerate(BY_DEPTH)]
    await harness.start()
    for copy in copies:
        copy.checked = False
        await harness.views.wait(copy.view["_id"], timeout=PATIENCE)
        await copy.pull()
    assert [list(copy.rows.values()) for copy in copies] == [[row] for _, row in BY_DEPTH]
