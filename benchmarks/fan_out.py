"""One write to a document that very many rows join."""

import asyncio
import time
from typing import Any

from pymongo import AsyncMongoClient

from benchmarks import rig
from materializer import Views
from storage import DocumentStorage
from storage.server.driver import Database, Document

_LARGE, _STEADY, _WRITES = 100_000, 12_000, 20
_JOINED = [
    {"$lookup": {"from": "shops", "localField": "shop", "foreignField": "_id", "as": "shop"}},
    {"$project": {"customer": 1, "due": {"$multiply": ["$amount", {"$first": "$shop.rate"}]}}},
]
_PIPELINES = {"rows": _JOINED, "sums": [*_JOINED, {"$group": {"_id": "$customer", "due": {"$sum": "$due"}}}]}


async def measure(uri: str, client: AsyncMongoClient[Any]) -> Document:
    found = {}
    for name, pipeline in _PIPELINES.items():
        for size in (_LARGE, _STEADY):
            db = client.fan_out
            await db.shops.insert_one({"_id": 0, "rate": 1})
            await db.orders.insert_many(
                {"_id": number, "shop": 0, "customer": number % 100, "amount": number}
                for number in range(size)
            )
            await db.orders.create_index("shop")
            with rig.daemon(uri, db):
                await rig.started(db)
                built = await rig.build(db, name, pipeline)
                if size == _LARGE:
                    await _raise_the_rate(db)
                    written = await rig.timed(Views(db).wait(name))
                    found |= {f"{name}: first build s": built, f"{name}: one write / that": written / built}
                else:
                    found[f"{name}: times told in {_WRITES} writes"] = await _times_told(db, name)
                    await Views(db).wait(name)
                await rig.check(db, name, pipeline)
            await client.drop_database(db)
    return found


async def _raise_the_rate(db: Database) -> None:
    await db.shops.update_one({"_id": 0}, {"$inc": {"rate": 1}})


async def _times_told(db: Database, name: str) -> int:
    """How many different `as_of`s a reader gets who polls, under one write a second."""
    storage = DocumentStorage(db, name)
    version, times = await rig.end_of_log(storage), set()
    for _ in range(_WRITES):
        began = time.perf_counter()
        await _raise_the_rate(db)
        while time.perf_counter() < began + 1:
            page = await storage.changes(version, limit=_STEADY + 1)
            version = page.version
            times.add(page.as_of)
            await asyncio.sleep(0.05)
    return len(times - {None})
