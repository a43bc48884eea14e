"""A `delta` view under a writer at full speed, and draining a backlog."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from benchmarks import consumer, rig
from benchmarks.freshness import by_hand, forget_views
from benchmarks.workloads import PIPELINES
from materializer import Views
from storage import DocumentStorage, Page
from storage.server.driver import Database, Document

_SECONDS = 10
_BACKLOG = 50_000
_PROBE = {"_id": -1, "customer": -1, "status": "probe"}
WORKLOADS = ("by_status", "by_customer")


async def measure(uri: str, db: Database, size: int) -> Document:
    found = {}
    await add_probe(db)
    backlog = backlog_at(size)
    for name in WORKLOADS:
        with rig.daemon(uri, db) as daemon:
            await rig.build(db, name, PIPELINES[name])
            result = found[name] = await under_writer(uri, db, name, size)
            await Views(db).wait(name)
            result["drained_per_s"] = backlog / await drain(db, daemon, name, name, backlog)
            await Views(db).wait(name)
            await rig.check(db, name, PIPELINES[name])
        await forget_views(db, name)
        async with by_hand(uri, db, name) as child:
            result["by_hand_per_s"] = backlog / await drain(db, child, consumer.TARGET, name, backlog)
    return found


def backlog_at(size: int) -> int:
    return min(_BACKLOG, size // 10)


async def add_probe(db: Database) -> None:
    """An order in groups of its own, which tells how far a view has got."""
    probe = {**_PROBE, "amount": 0, "placed_at": (await db.orders.find_one())["placed_at"]}
    await db.orders.replace_one(_PROBE, probe, upsert=True)


async def under_writer(uri: str, db: Database, name: str, size: int) -> Document:
    """Lag is the time from the acknowledgement of a probe, 20 of them a second, until a reader has it."""
    storage, acknowledged, lags = DocumentStorage(db, name), {}, []
    key = str(_PROBE["customer" if name == "by_customer" else "status"])

    async def read(pages: AsyncIterator[Page]) -> None:
        async for page in pages:
            for total in (row.value["total"] for row in page.changed if row.key == key):
                lags.extend(
                    time.perf_counter() - acknowledged.pop(n) for n in list(acknowledged) if n <= total
                )

    async with aclosing(storage.follow(await rig.end_of_log(storage), limit=10_000)) as pages:
        reader = asyncio.create_task(read(pages))
        before = await _total(db)
        with rig.Child("benchmarks.writer", uri, db.name, size):
            await asyncio.sleep(1)
            began, first = time.perf_counter(), await _updates(db)
            while time.perf_counter() < began + _SECONDS:
                probe = await db.orders.find_one_and_update(
                    _PROBE, {"$inc": {"amount": 1}}, return_document=True
                )
                acknowledged[probe["amount"]] = time.perf_counter()
                await asyncio.sleep(0.05)
            rate = (await _updates(db) - first) / (time.perf_counter() - began)
        await db.orders.update_one(_PROBE, {"$inc": {"amount": 1}})
        while acknowledged:
            await asyncio.sleep(0.01)
        reader.cancel()
        await asyncio.wait([reader])
    assert await _total(db) > before + rate * _SECONDS / 2, "the writer did not write"
    return {"writes_per_s": rate, "median_ms": rig.milliseconds(lags), "p99_ms": rig.milliseconds(lags, 99)}


async def make_backlog(db: Database, child: rig.Child, backlog: int) -> Document:
    """Update so many orders while the process is stopped, and then the probe, which it gives."""
    with child.paused():
        await db.orders.update_many({"_id": {"$gte": 0, "$lt": backlog}}, {"$inc": {"amount": 1}})
        return await db.orders.find_one_and_update(_PROBE, {"$inc": {"amount": 1}}, return_document=True)


async def drain(db: Database, child: rig.Child, target: str, workload: str, backlog: int) -> float:
    """Seconds from waking a stopped process until its target has the last write of the backlog."""
    last = await make_backlog(db, child, backlog)
    began = time.perf_counter()
    while not await db[target].find_one({"_id": consumer.KEYS[workload](last), "total": last["amount"]}):
        await asyncio.sleep(0.01)
    if target == workload:  # a run in groups may have written that row before others
        await Views(db).wait(target)
    return time.perf_counter() - began


async def _updates(db: Database) -> int:
    """How many updates the orders have had."""
    [stats] = await (await db.orders.aggregate([{"$collStats": {"latencyStats": {}}}])).to_list()
    return stats["latencyStats"]["writes"]["ops"]


async def _total(db: Database) -> int:
    [found] = await (
        await db.orders.aggregate([{"$group": {"_id": 0, "sum": {"$sum": "$amount"}}}])
    ).to_list()
    return found["sum"]
