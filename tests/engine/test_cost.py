"""What a step makes the server read, by its own profiler."""

import asyncio
import uuid
from contextlib import asynccontextmanager
from random import Random

import pytest

from tests.engine.nested_views import nested_view
from tests.engine.profiling import UNSWEPT, counting, settled
from tests.engine.random_writes import COLLECTIONS
from tests.engine.shapes import OF_JOINS, OF_ORDERS, change_an_order, change_what_is_joined, soon
from tests.engine.shapes import fill as fill_shop
from tests.plan.case import BY_CUSTOMER, CUSTOMER, TOTAL, UNWOUND, group, lookup_where
from tests.support.harness import Harness, eventually, metric
from tests.support.marks import soak_but

SMALL, LARGE = 30, 300
GROWTH = (LARGE - SMALL) // 3
"""A pass over the smallest collection would read three times this much more."""
ORDER = ("orders", {"$inc": {"amount": 1}})
MOVE = ("customers", {"$set": {"city": "Lima"}})
BY_CITY = group("$joined.city", total=TOTAL)


@asynccontextmanager
async def own_database(uri, client):
    harness = Harness(uri, client[f"test_{uuid.uuid4().hex[:12]}"])
    try:
        yield harness
    finally:
        await harness.stop()
        await client.drop_database(harness.db)


async def costs_at_both_sizes(uri, client, views, fill, write, *, checked=True):
    """Of all the views together, so that one which grows shows."""
    costs = []
    for size in (SMALL, LARGE):
        async with own_database(uri, client) as harness:
            await fill(harness.db, size)
            fields = {
                name: view if isinstance(view, dict) else {"pipeline": view} for name, view in views.items()
            }
            # The writes have to fall in one step at both sizes, as each further step costs reads too.
            copies = [
                await harness.declare(name=name, min_interval=0, debounce=0.3, **view)
                for name, view in fields.items()
            ]
            daemon = await harness.start(**UNSWEPT)
            async with counting(harness) as reads:
                await write(harness.db)
            costs.append(reads.count)
            for copy in copies if size == SMALL and checked else ():
                await harness.check(copy)
            assert not metric(daemon, "fallbacks_total")
    return costs


async def change_everything(db):
    await change_an_order(db)
    await change_what_is_joined(db)


@pytest.mark.parametrize(
    ("views", "indexed"),
    [(OF_ORDERS, False), *(pytest.param(OF_JOINS, each, marks=pytest.mark.soak) for each in (True, False))],
    ids=["of one collection", "joins with indexes", "joins with no index"],
)
async def test_one_write_costs_the_same_at_ten_times_the_data(uri, client, views, indexed):
    async def fill(db, size):
        await fill_shop(db, size, indexed=indexed)

    small, large = await costs_at_both_sizes(uri, client, views, fill, change_everything)
    assert len(views) < small
    assert large < small + GROWTH


async def test_the_count_sees_a_rerun_grow_with_the_data(uri, client):
    views = {"view": {"pipeline": [group(None, total=TOTAL)], "mode": "rerun"}}
    small, large = await costs_at_both_sizes(uri, client, views, fill, change_an_order)
    assert large > small + GROWTH


@pytest.mark.parametrize("indexed", soak_but([True, False], False))
@pytest.mark.soak
async def test_a_document_that_crosses_a_bound_costs_the_same_at_ten_times_the_data(uri, client, indexed):
    due = {"$match": {"$expr": {"$gt": ["$placed", "$$NOW"]}}}

    async def fill(db, size):
        await fill_shop(db, size, indexed=indexed)

    async def let_one_cross(db):
        await db.orders.insert_one({"_id": -1, "placed": soon(5), "customer": 0})
        await eventually(lambda: db.rows.find_one())
        await eventually(lambda: db["rows.tombstones"].find_one())

    views = {"rows": [due], "sums": [due, BY_CUSTOMER]}
    small, large = await costs_at_both_sizes(uri, client, views, fill, let_one_cross)
    assert 0 < large < small + GROWTH


async def generated_costs(uri, client, seed):
    """The documents that fill the collections share no value with any other."""
    random = Random(seed)
    views = {f"view{number}": nested_view(random, local=True) for number in range(4)}
    indexed = [
        (name, field) for name in COLLECTIONS for field in ("a", "b", "t", "n.x") if random.random() < 0.5
    ]

    def document(number, a, b):
        return {"_id": number, "a": a, "b": b, "t": [a], "n": {"x": b}, "v": 1, "e": soon(10**6 + number)}

    async def fill(db, size):
        for name in COLLECTIONS:
            related = [document(number, number % 3 + 1, number // 2 + 1) for number in range(1, 6)]
            await db[name].insert_many([*related, *(document(n, n, n) for n in range(1000, 1000 + size))])
        await asyncio.gather(*(db[name].create_index(field) for name, field in indexed))

    async def write(db):
        for name in COLLECTIONS:
            await db[name].update_one({"_id": 2}, {"$set": {"a": 1, "b": 3, "v": 4}})

    return views, await costs_at_both_sizes(uri, client, views, fill, write, checked=False)


@pytest.mark.parametrize("seed", soak_but(range(30), 1))
@pytest.mark.soak
async def test_one_write_to_a_generated_view_costs_the_same_at_ten_times_the_data(uri, client, seed):
    views, (small, large) = await generated_costs(uri, client, seed)
    assert 0 < large < small + 3 * GROWTH, views


async def fill(db, customers):
    await db.customers.insert_many([{"_id": number, "city": "Oslo"} for number in range(customers)])
    await db.orders.insert_many([{"_id": n, "customer": n // 4, "amount": n} for n in range(4 * customers)])
    await db.orders.create_index("customer")


async def test_an_update_to_fields_that_are_not_read_wakes_nothing(harness, daemon):
    db = harness.db
    await fill(db, 3)
    copy = await harness.declare([CUSTOMER, UNWOUND, BY_CITY])
    await harness.check(copy)
    runs = metric(daemon, "runs_total")
    await db.orders.update_many({}, {"$set": {"note": "gift", "city": "Pune"}})
    await db.customers.update_many({}, {"$set": {"amount": 3}})
    await harness.check(copy)
    assert metric(daemon, "runs_total") == runs
    await db.orders.replace_one({"_id": 1}, {"customer": 0, "amount": 50})
    await harness.check(copy)
    assert metric(daemon, "runs_total") == runs + 1


@pytest.mark.soak
async def test_a_run_rebuilds_when_most_of_the_source_changed(harness, daemon):
    db = harness.db
    await fill(db, 300)
    copy = await harness.declare([BY_CUSTOMER])
    await harness.check(copy)
    await db.orders.update_many({"_id": {"$lt": 100}}, {"$inc": {"amount": 1}})
    await harness.check(copy)
    assert not metric(daemon, "fallbacks_total")
    async with db.client.start_session() as session, await session.start_transaction():  # one cut
        await db.orders.update_many({"customer": {"$gt": 0}}, {"$inc": {"amount": 1}}, session=session)
    pages = await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="cheaper") == 1
    assert sum(len(page.changed) for page in pages) == 299


@pytest.mark.soak
@pytest.mark.parametrize(("changed", "size", "rebuilds"), [(999, 1200, 0), (1000, 4000, 0), (1000, 3999, 1)])
async def test_a_rebuild_is_cheaper_from_a_thousand_changes_and_over_a_quarter(
    harness, daemon, changed, size, rebuilds
):
    db = harness.db
    await db.orders.insert_many({"_id": n, "customer": n % 7, "amount": 1} for n in range(size))
    await harness.check(copy := await harness.declare([BY_CUSTOMER]))
    async with db.client.start_session() as session, await session.start_transaction():  # one cut
        await db.orders.update_many({"_id": {"$lt": changed}}, {"$inc": {"amount": 1}}, session=session)
    await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="cheaper") == rebuilds


@pytest.mark.soak
@pytest.mark.parametrize(
    ("reached", "size", "rebuilds"), [(19_999, 21_000, 0), (20_000, 60_000, 0), (20_000, 59_999, 1)]
)
@pytest.mark.timeout(600)  # the oracle's own joins take most of the time
async def test_a_rebuild_is_cheaper_once_a_join_reaches_20_000_documents_and_over_a_third(
    harness, daemon, reached, size, rebuilds
):
    db = harness.db
    await db.customers.insert_many({"_id": n, "region": "north"} for n in range(2))
    await db.orders.insert_many({"_id": n, "customer": int(n < reached), "amount": 1} for n in range(size))
    await db.orders.create_index("customer")
    copy = await harness.declare([CUSTOMER, UNWOUND, group("$joined.region", total=TOTAL)])
    await settled(harness)
    await db.customers.update_one({"_id": 1}, {"$set": {"region": "south"}})
    await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="cheaper") == rebuilds
    assert metric(daemon, "fallbacks_total") == rebuilds


@pytest.mark.soak
@pytest.mark.parametrize(("megabytes", "fallbacks"), [(8, 0), (9, 1)])
async def test_the_keys_of_the_documents_that_join_a_changed_one_may_take_8_mb(
    harness, daemon, megabytes, fallbacks
):
    db = harness.db
    await db.customers.insert_one({"_id": 1, "region": "north"})
    await db.orders.insert_many({"_id": f"{n:010000}", "customer": 1} for n in range(100 * megabytes))
    await db.orders.create_index("customer")
    await harness.check(copy := await harness.declare([CUSTOMER]))
    await db.customers.update_one({"_id": 1}, {"$set": {"region": "south"}})
    await harness.check(copy)
    assert metric(daemon, "fallbacks_total", reason="too_many_changes") == fallbacks


async def test_an_untraced_join_reruns_for_its_own_collection_only(harness, daemon):
    await fill(harness.db, 2)
    lower = lookup_where("customers", "$customer", {"$lt": ["$_id", "$$it"]})
    copy = await harness.declare([lower])
    await harness.check(copy)
    for collection, update, reruns in [(*ORDER, 0), (*MOVE, 1)]:
        await harness.db[collection].update_many({}, update)
        await harness.check(copy)
        assert bool(metric(daemon, "fallbacks_total", reason="untraced")) == reruns
