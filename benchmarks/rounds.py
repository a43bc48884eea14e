"""What a write costs when it touches twenty summing views against one, and the latency of a chain of four.

Costs are net of what the same daemon and server use while idle. The server's include the write itself.
A machine's speed drifts, so two daemons run side by side, and short periods of writing to each and of idling
take turns.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from bson import Timestamp
from pymongo import WriteConcern

from benchmarks import rig
from materializer import Views
from storage import DocumentStorage, Page
from storage.server.driver import RAW, Database, Document

_ORDERS, _VIEWS = 10_000, 20
_PERIOD = 1.0
"""Seconds. Each has one heartbeat of each daemon, and so the statuses that are written late."""
_LONE_TURNS, _STEADY_TURNS, _STEADY_PERIODS, _STEADY_A_SECOND = 20, 2, 6, 20
_BUSY_WRITES, _BUSY_A_SECOND = 1600, 200
_SETTLING_SECONDS = 2.5
"""For two seconds after a `wait`, a daemon reports each step at once."""
_BETWEEN_CHAIN_WRITES = 0.1


def _sum_by(key: object) -> list[Document]:
    return [{"$group": {"_id": key, "amount": {"$sum": "$amount"}}}]


_SUMS = {f"sum{n}": _sum_by({"$mod": ["$customer", 10 + n]}) for n in range(_VIEWS)}
_CHAIN = {f"link{n}": _sum_by({"$mod": ["$_id", groups]}) for n, groups in enumerate((1000, 100, 10, 2))}


@dataclass
class Usage:
    """What the server and one daemon have used in some periods."""

    seconds: float = 0
    server_ms: float = 0
    daemon_ms: float = 0
    oplog_bytes: Counter[str] = field(default_factory=Counter)
    """By namespace."""

    def for_each_of(self, writes: int, idle: "Usage") -> Document:
        """Divide among the writes what exceeds idling for as long."""

        def net(used: float, while_idle: float) -> float:
            return (used - while_idle * self.seconds / idle.seconds) / writes

        names = sorted({*self.oplog_bytes, *idle.oplog_bytes})
        oplog = {name: net(self.oplog_bytes[name], idle.oplog_bytes[name]) for name in names}
        return {
            "server_cpu_ms": net(self.server_ms, idle.server_ms),
            "daemon_cpu_ms": net(self.daemon_ms, idle.daemon_ms),
            "oplog_bytes": sum(oplog.values()),
            "oplog_bytes_by_namespace": oplog,
        }


class Side:
    """One of the two databases that are compared, with its daemon."""

    def __init__(self, db: Database, daemon: rig.Child) -> None:
        self.db, self.daemon, self.write = db, daemon, _writer(db)
        self.idle, self.lone, self.steady = Usage(), Usage(), Usage()

    @property
    def costs(self) -> Document:
        steady_writes = _STEADY_TURNS * _STEADY_PERIODS * _STEADY_A_SECOND
        costs = {
            "lone": self.lone.for_each_of(_LONE_TURNS, self.idle),
            "steady": self.steady.for_each_of(steady_writes, self.idle),
        }
        return {f"{kind}_{name}": each for kind, figures in costs.items() for name, each in figures.items()}


async def measure(uri: str, client: Any) -> Document:
    found, db, other = {}, client.bench_rounds, client.bench_single
    async with _serving(uri, db, _SUMS) as daemon:
        async with _serving(uri, other, dict(itertools.islice(_SUMS.items(), 1))) as other_daemon:
            sides = {"one": Side(other, other_daemon), "twenty": Side(db, daemon)}
            await _take_turns(list(sides.values()))
            found |= {name: side.costs for name, side in sides.items()}
        found["busy"] = await _under_busy_writer(db)
    found["chain"] = {
        "one_view_ms": await _latency_of_chain(uri, db, 1),
        "chain_of_four_ms": await _latency_of_chain(uri, db, 4),
    }
    return found


@asynccontextmanager
async def _serving(
    uri: str, db: Database, views: Document, *, chained: bool = False
) -> AsyncIterator[rig.Child]:
    """A daemon with these views over new orders. Afterwards their rows are checked against the orders."""
    await db.orders.insert_many({"_id": n, "customer": n % 997, "amount": 1} for n in range(_ORDERS))
    source, above, from_orders = "orders", [], {}
    with rig.daemon(uri, db) as daemon:
        for name, pipeline in views.items():
            await rig.build(db, name, pipeline, source=source)
            from_orders[name] = [*above, *pipeline]
            if chained:
                source, above = name, from_orders[name]
        yield daemon
        for name, pipeline in from_orders.items():
            await Views(db).wait(name)
            await rig.check(db, name, pipeline)
    await db.client.drop_database(db)


def _writer(db: Database) -> Callable[[], Awaitable[Any]]:
    """Each write adds 1 to another order's amount, and so to a row of every view."""
    orders = itertools.count(step=37)
    return lambda: db.orders.update_one({"_id": next(orders) % _ORDERS}, {"$inc": {"amount": 1}})


async def _at_a_rate(write: Callable[[], Awaitable[Any]], writes: int, a_second: float) -> None:
    began = time.perf_counter()
    for number in range(1, writes + 1):
        await write()
        await asyncio.sleep(began + number / a_second - time.perf_counter())


async def _take_turns(sides: Sequence[Side]) -> None:
    for side in sides:
        await _at_a_rate(side.write, 5, _STEADY_A_SECOND)  # the first steps open connections
    await rig.flush(sides[0].db)
    await asyncio.sleep(_SETTLING_SECONDS)
    for _ in range(_LONE_TURNS):
        async with _counting({side: side.idle for side in sides}):
            await asyncio.sleep(_PERIOD)
        for side in sides:
            async with _counting({side: side.lone}):
                await _at_a_rate(side.write, 1, 1 / _PERIOD)
    for side in _STEADY_TURNS * list(sides):
        async with _counting({side: side.steady}):
            await _at_a_rate(side.write, _STEADY_PERIODS * _STEADY_A_SECOND, _STEADY_A_SECOND)
            await asyncio.sleep(_PERIOD)
        await _check_without_waiting(side.db)


async def _check_without_waiting(db: Database) -> None:
    """A daemon that had left work for after the period would seem cheap."""
    for name in await db["materializer.views"].distinct("_id"):
        await rig.check(db, name, _SUMS[name])


@asynccontextmanager
async def _counting(usages: Mapping[Side, Usage]) -> AsyncIterator[None]:
    """Add what is used meanwhile."""
    db = next(iter(usages)).db
    pids = [
        (await db.client.admin.command("serverStatus"))["pid"],
        *(side.daemon.process.pid for side in usages),
    ]
    first = await _end_of_oplog(db)
    began, before = time.perf_counter(), [rig.processor_nanoseconds(pid) for pid in pids]
    yield
    seconds, after = time.perf_counter() - began, [rig.processor_nanoseconds(pid) for pid in pids]
    server_ms, *daemons = ((now - then) / 1e6 for then, now in zip(before, after, strict=True))
    oplog_bytes = await _oplog_bytes(db, first, await _end_of_oplog(db))
    for usage, daemon_ms in zip(usages.values(), daemons, strict=True):
        usage.seconds += seconds
        usage.server_ms += server_ms
        usage.daemon_ms += daemon_ms
        usage.oplog_bytes += oplog_bytes


async def _end_of_oplog(db: Database) -> Timestamp:
    return (await db.client.local["oplog.rs"].find_one(sort=[("$natural", -1)]))["ts"]


async def _oplog_bytes(db: Database, after: Timestamp, until: Timestamp) -> Counter[str]:
    """A transaction's writes count under their own namespaces, and what wraps them under `admin.$cmd`."""
    found, oplog = Counter(), db.client.local.get_collection("oplog.rs", codec_options=RAW)
    async for entry in oplog.find({"ts": {"$gt": after, "$lte": until}}):
        writes: Sequence[Any] = entry["o"].get("applyOps", ()) if entry["op"] == "c" else ()
        for write in writes:
            found[write["ns"]] += len(write.raw)
        found[entry["ns"] or "no-ops"] += len(entry.raw) - sum(len(write.raw) for write in writes)
    return found


async def _under_busy_writer(db: Database) -> Document:
    """Lag is the time from a write's acknowledgement until a follower has it, in the first and the last view.

    Each write adds 1, so the sum of a view's rows tells how many of them it has.
    """
    write, acknowledged = _writer(db.with_options(write_concern=WriteConcern(1))), []
    caught_up = asyncio.Barrier(3)

    async def noted_write() -> None:
        await write()
        acknowledged.append(time.perf_counter())

    async def arrivals(name: str) -> list[float]:
        amounts, arrived = {}, []

        def total_after(page: Page) -> int:
            amounts.update({row.key: row.value["amount"] for row in page.changed})
            return sum(amounts.values())

        async with aclosing(DocumentStorage(db, name).follow()) as pages:
            before = total_after(await anext(pages))
            await caught_up.wait()
            while len(arrived) < _BUSY_WRITES:
                writes = total_after(await anext(pages)) - before
                arrived += [time.perf_counter()] * (writes - len(arrived))
        return arrived

    async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
        followers = [tasks.create_task(arrivals(name)) for name in ("sum0", f"sum{_VIEWS - 1}")]
        await caught_up.wait()
        seconds = await rig.timed(_at_a_rate(noted_write, _BUSY_WRITES, _BUSY_A_SECOND))
    lags = [then - at for each in followers for at, then in zip(acknowledged, each.result(), strict=True)]
    return {
        "busy_asked_writes_per_s": _BUSY_A_SECOND,
        "busy_writes_per_s": _BUSY_WRITES / seconds,
        "busy_median_lag_ms": rig.milliseconds(lags),
        "busy_p99_lag_ms": rig.milliseconds(lags, 99),
    }


async def _latency_of_chain(uri: str, db: Database, length: int) -> float:
    """Median milliseconds from a write until a follower of the last view has it."""
    links = dict(itertools.islice(_CHAIN.items(), length))
    async with _serving(uri, db, links, chained=True):
        seconds = await rig.reader_latencies(db, list(links)[-1], _writer(db), pause=_BETWEEN_CHAIN_WRITES)
    return rig.milliseconds(seconds)
