"""From a write to a reader, beside `$out`, a hand-made consumer and the least possible time."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from benchmarks import consumer, rig
from benchmarks.workloads import PIPELINES, Writes
from materializer import Views
from storage.server.driver import Database, Document


async def measure(uri: str, db: Database, size: int, names: Sequence[str], builds: Document) -> Document:
    """`builds` holds the results of that part by size. A `$out` that it has timed is not run again."""
    writes, found = await Writes.to(db, size), {}
    for name in names:
        seconds = builds[str(size)][name]["out_s"] if str(size) in builds else await _rerun(db, name)
        result = found[name] = {"out_ms": 1000 * seconds}
        result |= await of_daemon(uri, db, name, writes)
        if name in consumer.KEYS:
            async with by_hand(uri, db, name), await db[consumer.TARGET].watch() as stream:
                result["by_hand_ms"] = rig.milliseconds(await rig.latencies(writes.one, stream.next))
    return found


async def of_daemon(uri: str, db: Database, name: str, writes: Writes) -> Document:
    with rig.daemon(uri, db):
        await rig.started(db)
        result = {"build_s": await rig.build(db, name, PIPELINES[name])}
        await rig.flush(db)
        result["least_ms"] = rig.milliseconds(await _least(db))
        seconds = await rig.reader_latencies(db, name, writes.of(name))
        result |= {"median_ms": rig.milliseconds(seconds), "p99_ms": rig.milliseconds(seconds, 99)}
        status = await Views(db).wait(name)
        result |= {"nodes": len(status.nodes), "table_mb": status.table_bytes / 1e6}
        await rig.check(db, name, PIPELINES[name])
    await forget_views(db, name)
    return result


@asynccontextmanager
async def by_hand(uri: str, db: Database, workload: str) -> AsyncIterator[rig.Child]:
    """The hand-made consumer, running. Pre-images are on only meanwhile, as they slow every write."""
    await db.command("collMod", "orders", changeStreamPreAndPostImages={"enabled": True})
    await db.orders.aggregate([*PIPELINES[workload], {"$out": consumer.TARGET}])
    with rig.Child("benchmarks.consumer", uri, db.name, workload) as child:
        while not await db.tokens.find_one():
            await asyncio.sleep(0.05)
        yield child
        await rig.check(db, consumer.TARGET, PIPELINES[workload])
    await db.command("collMod", "orders", changeStreamPreAndPostImages={"enabled": False})
    await db.tokens.drop()
    await db[consumer.TARGET].drop()


async def forget_views(db: Database, *targets: str) -> None:
    for name in await db.list_collection_names():
        if name.startswith(("materializer.", "storage.")) or name.removesuffix(".tombstones") in targets:
            await db.drop_collection(name)


async def _rerun(db: Database, name: str) -> float:
    seconds = await rig.timed(db.orders.aggregate([*PIPELINES[name], {"$out": "rerun"}]))
    await db.rerun.drop()
    return seconds


async def _least(db: Database) -> list[float]:
    """From sending one majority write until one change stream has it."""
    await db.least.replace_one({"_id": 1}, {"count": 0}, upsert=True)
    async with await db.least.watch() as stream:
        return await rig.latencies(
            lambda: db.least.update_one({"_id": 1}, {"$inc": {"count": 1}}), stream.next
        )
