"""One write to a document that very many others join."""

import asyncio
from random import Random

import pytest

from materializer import Views
from tests.engine.built import built_by_the_server
from tests.engine.profiling import UNSWEPT, counting
from tests.engine.test_cost import own_database
from tests.engine.test_one_to_many import AUTHOR, fill
from tests.engine.trial import assert_no_hidden_fault
from tests.plan.case import COUNT, TOP, group, lookup, lookup_where, project, sort
from tests.support.harness import PATIENCE, metric

pytestmark = pytest.mark.soak

SHOP = lookup("shops", "shop")
DUE = project(customer=1, due={"$multiply": ["$amount", {"$first": "$joined.rate"}]})
BY_CUSTOMER = group("$customer", due={"$sum": "$due"})


async def fill_shops(db, orders, shops=1):
    await db.shops.insert_many({"_id": n, "rate": 1} for n in range(shops))
    await db.orders.insert_many(
        {"_id": n, "shop": n % shops, "customer": n % 100, "amount": n} for n in range(orders)
    )


async def raise_the_rates(db):
    async with db.client.start_session() as session, await session.start_transaction():  # one cut
        await db.shops.update_many({}, {"$inc": {"rate": 1}}, session=session)


async def test_a_change_that_most_documents_join_builds_the_tables_and_steps_follow(harness):
    db = harness.db
    await fill(db, 10_500)
    by_land = [
        {"$lookup": {**AUTHOR, "localField": "author"}},
        {"$group": {"_id": "$author.land", "n": {"$sum": 1}}},
    ]
    copy = await harness.declare(by_land, source="reviews")
    daemon = await harness.start()
    await harness.check(copy)
    await db.authors.update_one({"_id": 0}, {"$set": {"land": 7}})
    await harness.check(copy)
    assert not metric(daemon, "fallbacks_total")
    async with built_by_the_server(db) as built:
        async with db.client.start_session() as session, await session.start_transaction():
            await db.authors.update_many({}, {"$inc": {"land": 1}}, session=session)
        pages = await harness.check(copy)
    assert metric(daemon, "fallbacks_total") == metric(daemon, "fallbacks_total", reason="cheaper") == 1
    assert built and not any(page.reset for page in pages)


@pytest.mark.parametrize("pipeline", [[SHOP, DUE], [SHOP, DUE, BY_CUSTOMER]], ids=["rows", "sums"])
@pytest.mark.timeout(600)
async def test_each_of_the_joining_documents_costs_about_the_same_at_ten_times_as_many(uri, client, pipeline):
    """The smaller size is taken in steps. At the larger one, the sums' tables are built anew."""
    costs = []
    for size in (2_500, 25_000):
        async with own_database(uri, client) as harness:
            await fill_shops(harness.db, size)
            await harness.db.orders.create_index("shop")
            copy = await harness.declare(pipeline)
            await harness.start(**UNSWEPT)
            async with counting(harness) as reads:
                await raise_the_rates(harness.db)
            await harness.check(copy)
            costs.append(reads.count / size)
    assert 1 < costs[1] < 1.5 * costs[0]


@pytest.mark.parametrize("pipeline", [[SHOP, DUE], [SHOP, DUE, BY_CUSTOMER]], ids=["rows", "sums"])
@pytest.mark.timeout(600)
async def test_a_view_keeps_getting_an_as_of_while_what_12_000_join_changes_without_pause(
    harness, daemon, pipeline
):
    db, times = harness.db, set()
    await fill_shops(db, 12_000)
    await db.orders.create_index("shop")
    await harness.check(copy := await harness.declare(pipeline))

    async def write():
        while True:
            await raise_the_rates(db)
            await asyncio.sleep(0.2)

    async with asyncio.timeout(8 * PATIENCE), asyncio.TaskGroup() as tasks:
        writer = tasks.create_task(write())
        while len(times) < 5:
            await copy.pull()  # which checks every `as_of`
            times.add(copy.as_of)
            await asyncio.sleep(0.01)
        writer.cancel()
    await harness.check(copy)


def fanning_view(random):
    """A join of every order to its shop, and then something that needs a table."""
    by_let = lookup_where("shops", "$shop", {"$eq": ["$_id", "$$it"]})
    first = random.choice([[], [{"$match": {"customer": {"$ne": 7}}}]])
    ends = [
        [BY_CUSTOMER],
        [BY_CUSTOMER, sort(due=-1, _id=1), TOP],
        [BY_CUSTOMER, group({"$mod": ["$due", 7]}, customers=COUNT)],
        [group("$customer", most={"$max": "$due"}, mean={"$avg": "$due"})],
        [sort(due=-1, _id=1), TOP],
    ]
    return [*first, random.choice([SHOP, by_let]), DUE, *random.choice(ends)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.timeout(900)
async def test_generated_views_equal_aggregate_through_steps_and_builds_in_turn(harness, seed):
    db, random = harness.db, Random(seed)
    await fill_shops(db, 21_000, shops=10)
    for field in ["shop"] * (seed % 2):
        await db.orders.create_index(field)
    copies = [await harness.declare(fanning_view(random), name=f"view{n}", min_interval=0) for n in range(2)]
    daemon = await harness.start()

    async def of_one_shop(db):
        await db.shops.replace_one({"_id": random.randrange(10)}, {"rate": random.randrange(-3, 9)})

    async def of_one_order(db):
        change = random.choice([{"shop": random.randrange(11)}, {"amount": random.randrange(10**6)}])
        await db.orders.update_one({"_id": random.randrange(21_000)}, {"$set": change})

    for writes in (
        [],
        [raise_the_rates],
        *(random.sample([raise_the_rates, of_one_shop], 1) for _ in range(3)),
    ):
        for write in (*writes, *[of_one_order] * random.randrange(3)):
            await write(db)
        for copy in copies:
            await Views(db).wait(copy.view["_id"], timeout=4 * PATIENCE)
            await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="cheaper") >= len(copies)
    assert {copy.resets for copy in copies} == {1}
    assert_no_hidden_fault(daemon)
