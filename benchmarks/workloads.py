"""The shop that is measured, and its views."""

import random
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Self

from storage.server.driver import Database

STATUSES = ("paid", "open", "shipped", "refunded")
_PAID = {"$match": {"status": "paid"}}
_SUMS = {"total": {"$sum": "$amount"}, "orders": {"$sum": 1}}
_DAY = {"$dateTrunc": {"date": "$placed_at", "unit": "day"}}
_CUSTOMER = {"from": "customers", "localField": "customer", "foreignField": "_id", "as": "buyer"}
_REGION = {"from": "regions", "localField": "region", "foreignField": "_id", "as": "region"}
_BY_CUSTOMER = {"$group": {"_id": "$customer", **_SUMS}}

PIPELINES = {
    "projection": [_PAID, {"$project": {"customer": 1, "amount": 1}}],
    "join": [
        _PAID,
        {"$lookup": _CUSTOMER},
        {"$unwind": "$buyer"},
        {"$project": {"amount": 1, "name": "$buyer.name"}},
    ],
    "by_customer": [_BY_CUSTOMER],
    "by_status": [{"$group": {"_id": "$status", **_SUMS}}],
    "daily": [{"$group": {"_id": _DAY, **_SUMS}}],
    "top_ten": [_BY_CUSTOMER, {"$sort": {"total": -1, "_id": 1}}, {"$limit": 10}],
    "distinct_a_day": [
        {"$group": {"_id": _DAY, "users": {"$addToSet": "$customer"}}},
        {"$project": {"users": {"$size": "$users"}}},
    ],
    "latest": [
        {"$group": {"_id": "$customer", "last": {"$top": {"sortBy": {"placed_at": -1}, "output": "$amount"}}}}
    ],
    "ranking": [
        _PAID,
        {"$project": {"amount": 1, "shop": {"$floor": {"$divide": ["$customer", 10]}}}},
        {
            "$setWindowFields": {
                "partitionBy": "$shop",
                "sortBy": {"amount": -1},
                "output": {"rank": {"$rank": {}}},
            }
        },
    ],
    "nested_join": [
        _PAID,
        {"$lookup": {**_CUSTOMER, "pipeline": [{"$lookup": _REGION}]}},
        {"$project": {"amount": 1, "region": "$buyer.region.name"}},
    ],
    "union": [_PAID, {"$unionWith": "refunds"}, {"$group": {"_id": "$status", **_SUMS}}],
    "last_24_hours": [
        {"$match": {"$expr": {"$gte": ["$placed_at", {"$subtract": ["$$NOW", 86_400_000]}]}}},
        {"$group": {"_id": "$status", **_SUMS}},
    ],
}
_BY_INSERTS = ("distinct_a_day", "latest", "last_24_hours")


async def load(db: Database, size: int) -> None:
    """`size` orders, and a customer, who is indexed, for every four: one of each status.

    The orders are of the last year. None is about to turn 24 hours old, so that a check needs no fixed time.
    """
    rng, now = random.Random(size), datetime.now(UTC)
    customers = [rng.sample(range(size // 4), size // 4) for _ in STATUSES]
    for start in range(0, size, 20_000):
        await db.orders.insert_many(
            {
                "_id": number,
                "customer": customers[number % 4][number // 4],
                "status": STATUSES[number % 4],
                "amount": rng.randrange(100, 50_000),
                "placed_at": now - _age(365 * 24 * (1 - number / size)),
                "note": f"order {number:09} by web, standard delivery",
            }
            for number in range(start, min(start + 20_000, size))
        )
    await db.customers.insert_many(
        {"_id": number, "name": f"customer {number}", "region": number % 100} for number in range(size // 4)
    )
    await db.regions.insert_many({"_id": number, "name": f"region {number}"} for number in range(100))
    await db.refunds.insert_many({"status": "returned", "amount": -number} for number in range(size // 100))
    await db.orders.create_index("customer")


def _age(hours: float) -> timedelta:
    return timedelta(hours=hours if hours > 24 else hours / 2)


class Writes:
    """Each changes a row of the view that it is for."""

    def __init__(self, db: Database, size: int, highest: int) -> None:
        self._db, self._size = db, size
        self._rng = random.Random(0)
        self._amount = max(highest, 1_000_000)

    @classmethod
    async def to(cls, db: Database, size: int) -> Self:
        """Goes on above the amounts of earlier parts, as writing the same amount again changes nothing."""
        return cls(db, size, (await db.orders.find_one(sort=[("amount", -1)]))["amount"])

    def of(self, workload: str) -> Callable[[], Awaitable[None]]:
        return self._insert if workload in _BY_INSERTS else self.one

    async def _insert(self) -> None:
        self._amount += 1
        order = {"customer": self._amount, "status": "paid", "amount": 1, "placed_at": datetime.now(UTC)}
        await self._db.orders.insert_one({"_id": self._size + self._amount, **order})

    @property
    def next_amount(self) -> int:
        return self._amount + 200_000  # more than three other orders can add up to

    async def one(self) -> None:
        """Raises one paid order above all others."""
        self._amount = self.next_amount
        order = 4 * self._rng.randrange(self._size // 4)
        await self._db.orders.update_one({"_id": order}, {"$set": {"amount": self._amount}})
