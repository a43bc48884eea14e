"""A small shop with a view of every strategy, and random writes to it."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from pymongo.errors import DuplicateKeyError

CUSTOMERS, ORDERS = 12, 200
TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}, "orders": {"$sum": 1}}}]
_PAID = {"$match": {"paid": True}}
_JOIN = [
    {"$lookup": {"from": "customers", "localField": "customer", "foreignField": "_id", "as": "by"}},
    {"$unwind": "$by"},
]
_EXTREMES = {"low": {"$min": "$amount"}, "high": {"$max": "$amount"}}
_LAST = {"$top": {"sortBy": {"_id": -1}, "output": "$amount"}}
_OF_ALL = {"$setWindowFields": {"output": {"of": {"$count": {}}}}}
_LISTS = [{"$sort": {"_id": 1}}, {"$group": {"_id": "$customer", "amounts": {"$push": "$amount"}}}]

# name: (strategy, source, pipeline)
VIEWS = {
    "paid": ("rows", "orders", [_PAID, {"$project": {"customer": 1, "amount": 1}}]),
    "joined": ("rows", "orders", [*_JOIN, {"$project": {"amount": 1, "region": "$by.region"}}]),
    "totals": ("delta", "orders", TOTALS),
    "extremes": ("delta", "orders", [_PAID, {"$group": {"_id": "$customer", **_EXTREMES}}]),
    "regions": ("delta", "orders", [*_JOIN, {"$group": {"_id": "$by.region", "sum": {"$sum": "$amount"}}}]),
    "lists": ("regroup", "orders", _LISTS),
    "latest": ("delta", "orders", [{"$group": {"_id": "$customer", "amount": _LAST}}]),
    "best": ("staged", "orders", [*TOTALS, {"$sort": {"total": -1, "_id": 1}}, {"$limit": 3}]),
    "largest": ("staged", "orders", [{"$sort": {"amount": -1, "_id": 1}}, {"$skip": 1}, {"$limit": 5}]),
    "counted": ("rerun", "orders", [_OF_ALL, _PAID]),
    "overall": ("delta", "totals", [{"$group": {"_id": None, "total": {"$sum": "$total"}}}]),
}
_RANK = {"partitionBy": "$customer", "sortBy": {"_id": 1}, "output": {"nth": {"$rank": {}}}}
_SEARCH = {"startWith": "$region", "connectFromField": "region", "connectToField": "_id", "as": "above"}
_LATELY = {"$gt": ["$at", {"$subtract": ["$$NOW", 5000]}]}
_DISTINCT = [{"$group": {"_id": "$paid", "n": {"$addToSet": "$customer"}}}, {"$set": {"n": {"$size": "$n"}}}]
OTHER_OPERATORS = {
    "united": (
        "delta",
        "orders",
        [{"$unionWith": "customers"}, {"$group": {"_id": "$region", "n": {"$sum": 1}}}],
    ),
    "ranked": ("regroup", "orders", [_PAID, {"$setWindowFields": _RANK}]),
    "facets": (
        "staged",
        "orders",
        [{"$facet": {"all": [{"$count": "n"}], "by": [*_DISTINCT, {"$sort": {"_id": 1}}]}}],
    ),
    "graph": (
        "rows",
        "customers",
        [{"$graphLookup": {"from": "customers", **_SEARCH}}, {"$set": {"above": {"$size": "$above"}}}],
    ),
    "lately": ("rows", "orders", [{"$match": {"$expr": _LATELY}}, {"$project": {"amount": 1}}]),
    "rest": ("staged", "customers", [{"$sort": {"region": 1, "_id": 1}}, {"$skip": 3}]),
}
_OF_CUSTOMER = {"$lookup": {"from": "customers", "localField": "_id", "foreignField": "_id", "as": "by"}}
_OF_EXTREMES = {"$lookup": {"from": "extremes", "localField": "_id", "foreignField": "_id", "as": "paid"}}
_OF_ORDERS = {"$lookup": {"from": "orders", "localField": "_id", "foreignField": "customer", "as": "own"}}
_BY_REGION = {"$group": {"_id": {"$first": "$by.region"}, "total": {"$sum": "$total"}}}
_BY_PAID = {"$group": {"_id": "$paid", "total": {"$sum": "$amount"}}}
# name: (source, pipeline, further fields)
GRAPH = {
    # A chain of three from `totals`, which joins an ordinary collection on the way.
    "by_region": ("totals", [_OF_CUSTOMER, _BY_REGION], {}),
    "best_region": ("by_region", [{"$sort": {"total": -1, "_id": 1}}, {"$limit": 1}], {}),
    # A diamond: `totals`, `extremes` and the join all come from the orders.
    "diamond": (
        "totals",
        [
            _OF_EXTREMES,
            _OF_ORDERS,
            {"$project": {"high": {"$max": "$paid.high"}, "total": 1, "again": {"$sum": "$own.amount"}}},
        ],
        {},
    ),
    # A group in which one member reads another.
    "parts": ("orders", [_BY_PAID], {"together": "dashboard"}),
    "sum_of_parts": (
        "parts",
        [{"$group": {"_id": None, "total": {"$sum": "$total"}}}],
        {"together": "dashboard"},
    ),
    "whole": ("orders", [{"$group": {"_id": None, "total": {"$sum": "$amount"}}}], {"together": "dashboard"}),
}
"""Views over views, some of which read those of `VIEWS`."""


async def stock(db, random):
    await db.customers.insert_many({"_id": n, "region": n % 3} for n in range(CUSTOMERS))
    await db.orders.insert_many({"_id": n, **_order(random)} for n in range(0, ORDERS, 2))
    await db.orders.create_index("customer")


async def declare_all(harness, views=VIEWS):
    """Gives a reader's copy of each view, by name."""
    return {name: await harness.declare(stages, name, source) for name, (_, source, stages) in views.items()}


async def declare_graph(harness):
    """Gives a reader's copy of each view of `GRAPH`, by name."""
    return {
        name: await harness.declare(stages, name, source, **fields)
        for name, (source, stages, fields) in GRAPH.items()
    }


async def check_all(harness, copies):
    await asyncio.gather(*map(harness.check, copies.values()))


async def write(db, random):
    """One write, outside any transaction."""
    order, kind = {"_id": random.randrange(ORDERS)}, random.randrange(8)
    if kind == 0:
        await db.orders.delete_one(order)
    elif kind == 1:
        await db.customers.update_one(
            {"_id": random.randrange(CUSTOMERS)}, {"$set": {"region": random.randrange(3)}}
        )
    elif kind == 2:
        await db.orders.update_many({"customer": random.randrange(CUSTOMERS)}, {"$inc": {"amount": 1}})
    elif kind == 3:
        await db.orders.update_one(order, {"$set": _order(random)})
    elif kind == 4:
        await db.orders.update_one(order, {"$inc": {"amount": random.randrange(1, 50)}})
    else:
        with suppress(DuplicateKeyError):
            await db.orders.insert_one({**order, **_order(random)})


async def transfer(db, random):
    """A transaction on an order from the lower half of the ids and one from the upper."""
    low = random.randrange(ORDERS // 2)

    async def move(session):
        for order, amount in ((low, -7), (low + ORDERS // 2, 7)):
            change = {"$inc": {"amount": amount}, "$setOnInsert": {"customer": order % CUSTOMERS}}
            await db.orders.update_one({"_id": order}, change, upsert=True, session=session)

    async with db.client.start_session() as session:
        await session.with_transaction(move)
        return session.operation_time


def _order(random):
    return {
        "customer": random.randrange(CUSTOMERS),
        "amount": random.randrange(1000),
        "at": datetime.now(UTC),
        "paid": random.random() < 0.7,
    }
