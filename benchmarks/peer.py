"""Totals by customer beside Pathway, which has no licence key here and so sends no telemetry."""

import asyncio
import time
from pathlib import Path

from benchmarks import load, rig
from benchmarks.freshness import forget_views
from benchmarks.workloads import PIPELINES, Writes
from materializer import Views
from storage.server.driver import Database, Document

PYTHON = Path("build/pathway/bin/python")
_NAME, _TARGET = "by_customer", "by_pathway"
_COMMIT_MS = (1, 100)
"""Pathway's `autocommit_duration_ms`. Its better figure counts, in each measure."""
_AS_ITS_ROWS = [{"$project": {"_id": 0, "customer": "$_id", "total": 1, "orders": 1}}]


async def measure(uri: str, db: Database, size: int) -> Document:
    await load.add_probe(db)
    writes, backlog = await Writes.to(db, size), load.backlog_at(size)
    with rig.daemon(uri, db) as daemon:
        await rig.build(db, _NAME, PIPELINES[_NAME])
        await rig.flush(db)
        ours_ms = rig.milliseconds(await rig.reader_latencies(db, _NAME, writes.one))
        ours_per_s = backlog / await load.drain(db, daemon, _NAME, _NAME, backlog)
        await Views(db).wait(_NAME)
        await rig.check(db, _NAME, PIPELINES[_NAME])
        ours_mb = daemon.peak_megabytes
    await forget_views(db, _NAME)
    await db.command("collMod", "orders", changeStreamPreAndPostImages={"enabled": True})
    runs = [await _of_pathway(uri, db, writes, backlog, each) for each in _COMMIT_MS]
    await db.command("collMod", "orders", changeStreamPreAndPostImages={"enabled": False})
    its_ms, its_per_s, its_mb = (
        best(each) for best, each in zip((min, max, min), zip(*runs, strict=True), strict=True)
    )
    return {
        "our median ms": ours_ms,
        "its median ms": its_ms,
        "latency, ours / its": ours_ms / its_ms,
        "we drain a second": ours_per_s,
        "it drains a second": its_per_s,
        "draining, ours / its": ours_per_s / its_per_s,
        "our MB": ours_mb,
        "its MB": its_mb,
    }


async def _of_pathway(
    uri: str, db: Database, writes: Writes, backlog: int, commit_ms: int
) -> tuple[float, float, float]:
    """Its median latency, its changes drained a second, and its peak memory."""
    target = db[_TARGET]
    with rig.Child("benchmarks.pathway_sums", uri, db.name, _TARGET, commit_ms, python=PYTHON) as child:
        await _until_right(db)
        probe = {"_id": (await target.find_one({"customer": -1}))["_id"]}
        await rig.flush(db)
        median = await _median_latency(db, writes)
        last = await load.make_backlog(db, child, backlog)
        began = time.perf_counter()
        while not await target.find_one({**probe, "total": last["amount"]}):
            await asyncio.sleep(0.01)
        seconds = time.perf_counter() - began
        await _until_right(db)
        megabytes = child.peak_megabytes
    await target.drop()
    return median, backlog / seconds, megabytes


async def _median_latency(db: Database, writes: Writes) -> float:
    """One write can make it store several rows, so only the row with the write's amount counts."""
    total = {"$ifNull": ["$fullDocument.total", "$updateDescription.updatedFields.total", 0]}
    async with await db[_TARGET].watch([{"$project": {"total": total}}]) as stream:

        async def new_total() -> None:
            amount = writes.next_amount
            while (await stream.next())["total"] < amount:
                pass

        return rig.milliseconds(await rig.latencies(writes.one, new_total))


async def _until_right(db: Database) -> None:
    """It tells nobody when it is done."""
    expected = await rig.fingerprint(db.orders, [*PIPELINES[_NAME], *_AS_ITS_ROWS])
    async with asyncio.timeout(900):
        while await rig.fingerprint(db[_TARGET], [{"$unset": "_id"}]) != expected:
            await asyncio.sleep(3)
