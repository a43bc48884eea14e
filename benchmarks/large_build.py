"""A build that outlasts the server's snapshots, beside a smaller one. Both are under steady writes.

The daemon of the large build is killed on the way, and another finishes it.
"""

import asyncio
import itertools
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime

from pymongo import AsyncMongoClient

from benchmarks import rig
from benchmarks.workloads import PIPELINES, STATUSES
from materializer import Views
from materializer.local import ReplicaSet
from materializer.records import STATUS
from storage.server.driver import Database, Document

SIZES = (1_000_000, 10_000_000)
_VIEW = "latest"
_SNAPSHOT_SECONDS = 5
_OPLOG_MEGABYTES = 20_000
_LEASE = "3s"
_KILLED_AT = 0.4
_BLOCK = 10_000
"""How many orders the loader makes from one array."""
_CHECKED_AT_ONCE = 100_000
"""How many customers one `aggregate` checks. Over all of them, its groups would spill to disk."""
_YEAR_MS = 365 * 86_400_000


def server() -> ReplicaSet:
    return ReplicaSet(
        parameters={"minSnapshotHistoryWindowInSeconds": _SNAPSHOT_SECONDS},
        options=[rig.CACHE, f"--oplogSize={_OPLOG_MEGABYTES}"],
    )


async def measure(uri: str, small: int, large: int) -> Document:
    found = {}
    async with AsyncMongoClient(uri, w="majority") as client:
        for run, size in {"small": small, "large": large}.items():
            await load(client.shop, size)
            await rig.flush(client.shop)
            oplog = client.local["oplog.rs"]
            began = await oplog.find_one(sort=[("$natural", -1)])
            found[run] = {"orders": size, **await _build(uri, client.shop, size, kills=run == "large")}
            oldest = await oplog.find_one(sort=[("$natural", 1)])
            assert oldest["ts"] <= began["ts"], "the oplog did not outlast the build"
            found[run]["oplog_limit_mb"] = _OPLOG_MEGABYTES
            await client.drop_database("shop")
    return found


async def load(db: Database, size: int) -> None:
    """Have the server make `size` orders of the shape that `workloads.load` gives, and nothing else."""
    customers, status = size // 4, {"$mod": ["$_id", 4]}
    factors = [_coprime(int(customers * share), customers) for share in (0.618, 0.414, 0.732, 0.236)]
    scattered = {"$multiply": [{"$toInt": {"$divide": ["$_id", 4]}}, {"$arrayElemAt": [factors, status]}]}
    digits = {"$substrBytes": [{"$toString": {"$add": ["$_id", 10**9]}}, 1, 9]}
    age = {"$multiply": [{"$subtract": [size, "$_id"]}, _YEAR_MS // size]}
    order = {
        "customer": {"$toInt": {"$mod": [scattered, customers]}},
        "status": {"$arrayElemAt": [STATUSES, status]},
        "amount": {"$toInt": {"$add": [100, {"$mod": [{"$multiply": ["$_id", 30_839]}, 49_900]}]}},
        "placed_at": {"$subtract": [datetime.now(UTC), age]},
        "note": {"$concat": ["order ", digits, " by web, standard delivery"]},
    }
    await db.aggregate(
        [
            {"$documents": [{"_id": start} for start in range(0, size, _BLOCK)]},
            {"$set": {"_id": {"$range": ["$_id", {"$min": [{"$add": ["$_id", _BLOCK]}, size]}]}}},
            {"$unwind": "$_id"},
            {"$set": order},
            {"$out": "orders"},
        ]
    )
    await db.orders.create_index("customer")


def _coprime(least: int, modulus: int) -> int:
    """Give a factor that permutes the numbers below `modulus`, so each customer has each status once."""
    return next(factor for factor in itertools.count(least) if math.gcd(factor, modulus) == 1)


async def _build(uri: str, db: Database, size: int, *, kills: bool) -> Document:
    with ExitStack() as daemons:

        def start() -> rig.Child:
            return daemons.enter_context(rig.daemon(uri, db, lease=_LEASE))

        daemon, peak, takeover = start(), 0.0, {}
        await rig.started(db)
        with rig.Child("benchmarks.steady_writer", uri, db.name, size):
            while not await _inserted(db, size):
                await asyncio.sleep(0.05)
            before = await _inserted(db, size)
            build = asyncio.create_task(rig.build(db, _VIEW, PIPELINES[_VIEW]))
            if kills:
                status = await _status_once(db, build, lambda status: _progress(status) >= _KILLED_AT)
                takeover = {"progress_before_kill": "not killed: the build ended first"}
                if status["state"] == "building":
                    peak = daemon.peak_megabytes
                    daemon.process.kill()
                    daemon.process.wait()
                    daemon = start()
                    takeover = await _takeover(db, build)
            seconds = await build
            writes = 2 * (await _inserted(db, size) - before)
        found = {"build_s": seconds, "writes_per_s": writes / seconds}
        found["catch_up_s"] = await rig.timed(Views(db).wait(_VIEW))
        found["peak_mb"] = max(peak, daemon.peak_megabytes)
        print(f"{size:,} orders, with the rows not yet checked: {found | takeover}", file=sys.stderr)
        await _check(db, customers=size // 4)
    return found | takeover


async def _check(db: Database, customers: int) -> None:
    """Check the rows by ranges of customers, and that there is no row outside them."""
    for start in range(0, customers, _CHECKED_AT_ONCE):
        within = {"$gte": start, "$lt": min(start + _CHECKED_AT_ONCE, customers)}
        pipeline = [{"$match": {"customer": within}}, *PIPELINES[_VIEW]]
        await rig.check(db, _VIEW, pipeline, rows={"_id": within})
    assert await db[_VIEW].count_documents({}) == customers, f"{_VIEW} has rows of no customer"


async def _takeover(db: Database, build: asyncio.Task[float]) -> Document:
    """Follow the successor of a daemon that was just killed.

    The time that is lost lasts until the successor shows more progress than the killed daemon did.
    """
    killed, last = time.perf_counter(), await db[STATUS].find_one({"_id": _VIEW})
    first = await _status_once(db, build, lambda status: status["daemon"] != last["daemon"])
    found = {
        "progress_before_kill": _progress(last),
        "successor_first_progress": _progress(first),
        "takeover_s": time.perf_counter() - killed,
    }
    await _status_once(db, build, lambda status: _progress(status) > _progress(last))
    return found | {"lost_s": time.perf_counter() - killed}


async def _status_once(
    db: Database, build: asyncio.Task[float], holds: Callable[[Document], bool]
) -> Document:
    """Give the view's status document once the condition holds, or the build has ended.

    Unlike `Views.status`, the document names the daemon that wrote its progress.
    """
    while not build.done():
        if (status := await db[STATUS].find_one({"_id": _VIEW})) and holds(status):
            return status
        await asyncio.wait([build], timeout=0.05)
    await build
    return await db[STATUS].find_one({"_id": _VIEW})


def _progress(status: Document) -> float:
    return 1.0 if status["state"] == "ok" else status.get("progress", 0.0)


async def _inserted(db: Database, size: int) -> int:
    """How many orders the writer has inserted. It makes as many updates."""
    return await db.orders.count_documents({"_id": {"$gte": size}})
