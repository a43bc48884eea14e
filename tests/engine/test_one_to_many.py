"""Joins from the one to the many cost one of the many, and stay right where that cannot be had."""

from random import Random

import pytest

from tests.engine.one_to_many_views import one_to_many_view
from tests.engine.test_cost import GROWTH, costs_at_both_sizes
from tests.engine.test_generated import CONDITIONS, try_out
from tests.support.harness import eventually
from tests.support.marks import soak_but

REVIEWS = {"from": "reviews", "localField": "_id", "foreignField": "product", "as": "reviews"}
STARS = {"$group": {"_id": None, "count": {"$sum": 1}, "mean": {"$avg": "$stars"}}}
OF_PRODUCT = {"$match": {"$expr": {"$eq": ["$product", "$$id"]}}}
TOTALS = {"stock": 1, "count": {"$size": "$reviews"}, "mean": {"$avg": "$reviews.stars"}}
AUTHOR = {"from": "authors", "localField": "reviews.author", "foreignField": "_id", "as": "author"}
BY_LAND = {"_id": {"product": "$_id", "land": "$author.land"}, "stars": {"$sum": "$reviews.stars"}}
PIPELINES = {
    "grouped": [{"$lookup": {**REVIEWS, "pipeline": [STARS]}}],
    "by_let": [
        {"$lookup": {"from": "reviews", "let": {"id": "$_id"}, "pipeline": [OF_PRODUCT, STARS], "as": "all"}}
    ],
    "totals": [{"$lookup": REVIEWS}, {"$project": {**TOTALS, "best": {"$max": "$reviews.stars"}}}],
    "pairs": [
        {"$lookup": REVIEWS},
        {"$unwind": "$reviews"},
        {"$lookup": AUTHOR},
        {"$unwind": "$author"},
        {"$group": BY_LAND},
    ],
}
VIEWS = {name: {"source": "products", "pipeline": pipeline} for name, pipeline in PIPELINES.items()}


async def fill(db, size):
    await db.products.insert_many({"_id": number, "stock": 1} for number in range(3))
    await db.authors.insert_many({"_id": number, "land": number % 2} for number in range(5))
    await db.reviews.insert_many(
        {"_id": n, "product": n % 2, "stars": n % 5, "author": n % 5} for n in range(2 * size)
    )


async def review(db):
    await db.reviews.insert_one({"_id": -1, "product": 0, "stars": 5, "author": 1})
    await db.reviews.delete_one({"_id": 3})
    await db.products.update_one({"_id": 1}, {"$inc": {"stock": 1}})


async def test_a_review_and_a_change_of_stock_cost_the_same_at_ten_times_the_reviews(uri, client):
    small, large = await costs_at_both_sizes(uri, client, VIEWS, fill, review)
    assert 0 < large < small + GROWTH


async def test_a_join_with_an_unsorted_limit_costs_its_limit_with_the_index_that_explain_asks_for(
    uri, client, harness
):
    view = {"source": "products", "pipeline": [{"$lookup": {**REVIEWS, "pipeline": [{"$limit": 1}]}}]}
    await fill(harness.db, 3)
    await harness.db.reviews.create_index("product")
    [wanted] = (await harness.views.explain({"_id": "view", **view})).indexes

    async def fill_with_index(db, size):
        await fill(db, size)
        await db.reviews.create_index(wanted.keys)

    small, large = await costs_at_both_sizes(uri, client, {"view": view}, fill_with_index, review)
    assert 0 < large < small + GROWTH


@pytest.mark.parametrize("odd", soak_but([("reviews", {"product": [0, 1]}), ("reviews", {"stars": "x"})]))
async def test_an_array_or_a_failure_in_what_nothing_joins_leaves_the_rows_right(harness, odd):
    await fill(harness.db, 3)
    strict = [{"$group": {"_id": None, "stars": {"$sum": {"$toInt": "$stars"}}}}]
    views = {
        **VIEWS,
        "strict": {"source": "products", "pipeline": [{"$lookup": REVIEWS | {"pipeline": strict}}]},
    }
    copies = [await harness.declare(name=name, **view) for name, view in views.items()]
    await harness.start()
    for copy in copies:
        await harness.check(copy)
    await harness.db[odd[0]].insert_one({"product": 77, "stars": 1, "author": 0, **odd[1]})
    copies += [await harness.declare(name=f"{name}_later", **view) for name, view in views.items()]
    for copy in copies:
        await harness.check(copy)


async def test_a_joined_document_that_fails_stops_the_view(harness):
    await fill(harness.db, 3)
    strict = [{"$group": {"_id": None, "stars": {"$sum": {"$toInt": "$stars"}}}}]
    copy = await harness.declare(source="products", pipeline=[{"$lookup": REVIEWS | {"pipeline": strict}}])
    await harness.start()
    await harness.check(copy)
    await harness.db.reviews.update_one({"_id": 0}, {"$set": {"stars": "x"}})
    await eventually(lambda: harness.views.failures(copy.view["_id"]))
    await harness.db.reviews.update_one({"_id": 0}, {"$set": {"stars": 4}})
    await eventually(lambda: harness.db[copy.view["_id"]].find_one({"_id": 0, "reviews.stars": 10}))


@pytest.mark.parametrize("seed", soak_but(range(24), 0))
async def test_generated_joins_to_the_many_equal_aggregate_at_every_as_of(uri, client, seed):
    random = Random(seed)
    views = [one_to_many_view(random) for _ in range(6)]
    conditions = CONDITIONS[seed % len(CONDITIONS)]
    trial = await try_out(
        uri, client, views, random, 3, builds=seed % 2 == 1, arrays=seed % 4 == 2, **conditions
    )
    assert not trial.failures, "\n".join(trial.failures.values())
    assert trial.counts["comparisons with rows"] >= 10
