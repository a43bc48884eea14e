"""Random writes of awkward documents: missing fields, nulls, nested arrays and mixed number types."""

import math
from datetime import UTC, datetime, timedelta

from bson import Decimal128, Int64
from pymongo import DeleteMany, DeleteOne, ReplaceOne, UpdateMany, UpdateOne

COLLECTIONS = ["orders", "items", "shops"]

_IDS = [1, 2, 3, 4, 5, 6, 7, 2.5, "x", "y", {"x": 1}]
_SCALARS = [1, 1, 2, 2, 3, "x", "X", "y", 1.0, Int64(2), Decimal128("3.0")]
_NUMBERS = [0, 1, 2, 7, -3, 0.5, -2.25, 4.0, Int64(5), Decimal128("1.50"), Decimal128("-0.1")]
_EXTREMES = [1e16, math.nan, math.inf, Int64(2**63 - 1), 2**31 - 1, -0.0, "x", None, [1, 2], True]


class Shapes:
    """What each field can hold. A tame collection has no null or array where joins look."""

    def __init__(self, random):
        self.random = random
        self.oddness = random.choice([0, 0.15, 0.4])
        self.ids = _IDS
        self.fields = {
            "a": self._key,
            "b": self._key,
            "t": self._array,
            "n": self._nested,
            "v": lambda: random.choice(_EXTREMES if self.is_odd() else _NUMBERS),
            "d": lambda: datetime(random.choice([2024, 2025]), random.randint(1, 2), random.randint(1, 28)),
            "e": lambda: datetime.now(UTC) + timedelta(milliseconds=random.randint(-2000, 3000)),
        }

    def is_odd(self):
        return self.random.random() < self.oddness

    def single(self):
        """A value to join by that is no array."""
        return self.random.choice([None, {"x": 1}, math.nan] if self.is_odd() else _SCALARS)

    def _key(self):
        if self.is_odd():
            return self.random.choice([None, None, self._array(), self._array(), {"x": 1}, math.nan])
        return self.random.choice(_SCALARS)

    def _array(self):
        odd = [None, [], [1], [1, 2], {"x": 1}]
        length = self.random.randint(0, 3)
        return [self.random.choice(odd if self.is_odd() else _SCALARS) for _ in range(length)]

    def _nested(self):
        if not self.is_odd():
            return {"x": self._key()}
        several = [{"x": self._key()}, {"x": self._key()}]
        return self.random.choice([None, 1, {}, [], several, several, [several], [{}, several[0]], [1]])


def random_document(shapes):
    return {name: value() for name, value in shapes.fields.items() if not shapes.is_odd()}


def random_write(shapes):
    random = shapes.random
    one, some = {"_id": random.choice(shapes.ids)}, {"_id": {"$in": random.sample(shapes.ids, 3)}}
    field = random.choice(list(shapes.fields))
    assignment = {"$set": {field: shapes.fields[field]()}}
    return random.choice(
        [
            *[ReplaceOne(one, random_document(shapes), upsert=True)] * 4,
            *[UpdateOne(one, assignment)] * 4,
            UpdateOne(one, {"$unset": {field: 1}} if shapes.oddness else assignment),
            UpdateMany(some, assignment),
            DeleteOne(one),
            random.choice([DeleteOne(one), DeleteMany(some)]),
        ]
    )


async def fill(db, shapes_by_collection):
    for name, shapes in shapes_by_collection.items():
        ids = shapes.random.sample(shapes.ids, len(shapes.ids) * 2 // 3)
        await db[name].insert_many([{"_id": id_, **random_document(shapes)} for id_ in ids])


async def write_some(db, shapes_by_collection, name, random):
    """A few writes to one collection; now and then in a transaction with writes to another."""

    async def write(name, session=None):
        writes = [random_write(shapes_by_collection[name]) for _ in range(random.randint(1, 3))]
        await db[name].bulk_write(writes, session=session)

    if random.random() < 0.75:
        return await write(name)
    async with db.client.start_session() as session, await session.start_transaction():
        await write(name, session)
        await write(random.choice(list(shapes_by_collection)), session)
    return None
