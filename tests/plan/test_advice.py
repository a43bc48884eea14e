"""Each piece of `explain`'s advice, once followed, is not given again and gives what it promised."""

import re
from datetime import UTC, datetime

import pytest

from materializer.literals import parse_pipeline
from tests.plan.case import BY_CUSTOMER, CUSTOMER, TOTAL, group, lookup, lookup_where

RANK = {"sortBy": {"amount": -1}, "output": {"rank": {"$rank": {}}}}
FILL = {"sortBy": {"at": 1}, "output": {"amount": {"method": "locf"}}}
DENSIFY = {"field": "amount", "range": {"step": 1, "bounds": "full"}}
DENSIFY_EACH = {**DENSIFY, "partitionByFields": ["customer"], "range": {"step": 1, "bounds": "partition"}}
BY_DAY = group({"day": {"$dateTrunc": {"date": "$at", "unit": "day"}}}, total=TOTAL)
AGE = {"$set": {"age": {"$subtract": ["$$NOW", "$at"]}}}
YOUNG = {"$match": {"$expr": {"$gt": ["$at", {"$subtract": ["$$NOW", 60_000]}]}}}


def view(*pipeline, **fields):
    return {"_id": "view", "source": "orders", "pipeline": list(pipeline), **fields}


def freezing(after):
    return view(BY_DAY, source="expiring", freeze={"field": "_id.day", "after": after})


FOLLOWED = [
    (
        "Use $bucket with fixed boundaries",
        view({"$bucketAuto": {"groupBy": "$amount", "buckets": 2}}),
        view({"$bucket": {"groupBy": "$amount", "boundaries": [0, 10, 100]}}),
    ),
    *(
        (advice, view({name: spec}), followed)
        for name, spec in [("$setWindowFields", RANK), ("$fill", FILL)]
        for advice, followed in [
            ("Give it a partitionBy", view({name: {**spec, "partitionBy": "$customer"}})),
            (
                "put a $group before it",
                view(group("$customer", amount=TOTAL, at={"$max": "$at"}), {name: spec}),
            ),
        ]
    ),
    ("Give it partitionByFields, and bounds", view({"$densify": DENSIFY}), view({"$densify": DENSIFY_EACH})),
    ("an ordinary collection with a TTL index", view(source="capped"), view(source="expiring")),
    ("Compare a field with $$NOW", view(AGE, {"$match": {"age": {"$lt": 60_000}}}), view(YOUNG)),
    ("Keep the date itself in the row", view(AGE), view({"$project": {"at": 1}})),
    ("apply it when you read", view({"$match": {"$text": {"$search": "ada"}}}), view()),
    ("Set mode to 'auto'", view(mode="rerun"), view(mode="auto")),
    (
        "join the collection itself, by an equality",
        view(lookup_where("customers", "$customer", {"$lt": ["$_id", "$$it"]})),
        view(lookup_where("customers", "$customer", {"$eq": ["$_id", "$$it"]})),
    ),
    ("join the collection itself", view(lookup("grouped", "customer")), view(CUSTOMER)),
    ('set `stamp: "seen"`', view({"$set": {"seen": "$$NOW"}}), view(stamp="seen")),
    ('{field: "_id.day", after: "3d"}', view(BY_DAY, source="expiring"), freezing("3d")),
]


@pytest.fixture
async def shop(db):
    await db.orders.insert_many(
        {"_id": number, "customer": "ada", "amount": number % 50, "at": datetime.now(UTC)}
        for number in range(200)
    )
    await db.customers.insert_one({"_id": "ada"})
    await db.orders.create_index([("customer", "text")])
    await db.expiring.create_index("at", expireAfterSeconds=7 * 86_400)
    await db.create_collection("capped", capped=True, size=4096)
    await db.create_collection("grouped", viewOn="customers", pipeline=[group("$_id")])


def is_incremental(explanation):
    return explanation.strategy != "rerun" and all(cost.incremental for cost in explanation.collections)


async def test_a_view_that_follows_the_advice_is_incremental_and_gets_no_more(harness, shop):
    failures = []
    for advice, before, after in FOLLOWED:
        given, followed = await harness.views.explain(before), await harness.views.explain(after)
        if advice not in " ".join(given.advice) or followed.advice or not is_incremental(followed):
            failures.append((advice, given.advice, followed.strategy, followed.advice))
    assert failures == []


async def test_a_union_needs_no_advice(harness, shop):
    explanation = await harness.views.explain(view({"$unionWith": "customers"}, BY_CUSTOMER))
    assert (is_incremental(explanation), explanation.advice) == (True, ())


@pytest.mark.parametrize("stage", [{"$sample": {"size": 20}}, {"$match": {"$sampleRate": 0.1}}], ids=str)
async def test_the_stage_for_a_stable_sample_can_be_pasted(harness, shop, stage):
    [advice] = (await harness.views.explain(view(stage))).advice
    followed = view(*parse_pipeline(f"[{re.search('{.*}', advice)[0]}]"))
    explanation = await harness.views.explain(followed)
    assert (is_incremental(explanation), explanation.advice) == (True, ())
    assert 10 <= (await harness.views.preview(followed)).rows <= 30


async def test_a_time_series_is_advised_only_what_its_view_lacks(harness, db):
    await db.create_collection("orders", timeseries={"timeField": "at"})
    steps = [{}, {"refresh_every": "1m"}, {"refresh_every": "1m", "lookback": "2d"}]
    bare, periodic, recent = [await harness.views.explain(view(BY_DAY, **fields)) for fields in steps]
    assert "refresh_every" in bare.advice[0]
    assert ["lookback" in each and "refresh_every" not in each for each in periodic.advice] == [True]
    assert (recent.advice, recent.strategy != "rerun") == ((), True)


async def test_mending_the_document_that_fails_in_parts_ends_the_reruns(harness, db):
    await db.orders.insert_many([{"customer": "ada", "amount": "1"}, {"customer": "bo", "amount": "twelve"}])
    await harness.start()
    copy = await harness.declare(
        [group("$customer", n={"$sum": {"$toInt": "$amount"}}), {"$match": {"_id": "ada"}}]
    )
    await harness.check(copy)
    assert "work for every document, and refresh" in (await harness.views.explain("view")).advice[0]
    await db.orders.update_one({"customer": "bo"}, {"$set": {"amount": "12"}})
    await harness.views.refresh("view")
    explanation = await harness.views.explain("view")
    assert (is_incremental(explanation), explanation.advice) == (True, ())


async def test_a_window_with_an_order_of_its_own_follows_a_union_of_sorted_branches(harness, shop):
    top = {"coll": "orders", "pipeline": [{"$sort": {"amount": -1}}, {"$limit": 3}]}
    running = {"total": {"$sum": "$amount", "window": {"documents": ["unbounded", "current"]}}}
    window = {"partitionBy": "$customer", "sortBy": {"at": 1}, "output": running}
    view = {"_id": "v", "source": "orders", "pipeline": [{"$unionWith": top}, {"$setWindowFields": window}]}
    assert "Whole" not in (await harness.views.explain(view)).plan
