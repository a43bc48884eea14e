"""Many users, each with ten views on one stream, and how soon a write reaches all ten."""

import asyncio
import random
import resource
import secrets
import socket
import time
from collections import Counter
from contextlib import AsyncExitStack
from typing import Any

import jwt
from more_itertools import chunked

from benchmarks import rig
from benchmarks.streams import Stream
from materializer import Views
from materializer.tasks import cancel
from storage.server.driver import Database, Document

_VIEWS = [f"by_f{number}" for number in range(10)]
_PATH = "/events?" + "&".join(f"view={name}" for name in _VIEWS)
_OPENED_AT_ONCE = 50
_BETWEEN_WRITES = 0.25
"""Long enough for the daemon to treat each as a lone write."""


async def measure(uri: str, client: Any, users: int = 2000, tenants: int = 1000) -> Document:
    """The views are `together`, and a write changes a row in all ten, or else only in the first."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, users + 1000), hard))
    db, secret = client.bench_screens, secrets.token_hex(32)
    fields = {f"f{number}": number for number in range(len(_VIEWS))} | {"extra": 0}
    await db.orders.insert_many({"_id": n, "org": n, "amount": _first(n), **fields} for n in range(tenants))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    screens = [Stream() for _ in range(users)]
    tasks: list[asyncio.Task[None]] = []
    async with AsyncExitStack() as stack:
        daemon = stack.enter_context(rig.daemon(uri, db, http=f"127.0.0.1:{port}", jwt_secret=secret))
        group = await stack.enter_async_context(asyncio.TaskGroup())
        stack.push_async_callback(cancel, tasks)
        await _build(db)
        began = time.perf_counter()
        for some in chunked(range(users), _OPENED_AT_ONCE):
            for user in some:
                claims = {"sub": str(user), "org": user % tenants, "exp": int(time.time()) + 3600}
                tasks.append(group.create_task(screens[user].read(port, _PATH, jwt.encode(claims, secret))))
            for user in some:
                await _arrival(screens[user], _first(user % tenants), len(_VIEWS))
        found = {"users": users, "views": len(_VIEWS), "all_open_s": time.perf_counter() - began}
        await asyncio.sleep(2)
        writes = Counter[int]()
        seconds = await _latencies(db, screens, tenants, writes, "amount", len(_VIEWS))
        of_one_view = await _latencies(db, screens, tenants, writes, "extra", 1)
        found |= {
            "median_ms": rig.milliseconds(seconds),
            "p99_ms": rig.milliseconds(seconds, 99),
            "one_view_median_ms": rig.milliseconds(of_one_view),
            "daemon_mb": daemon.peak_megabytes,
        }
        unread = (each.arrivals.get_nowait()[1] for each in screens for _ in range(each.arrivals.qsize()))
        assert not any(map(_totals, unread)), "A screen got a row that was not its tenant's."
    await client.drop_database(db)
    return found


async def _build(db: Database) -> None:
    shared = {"source": "orders", "partition_by": "org", "readers": {"claim": "org"}, "together": "screen"}
    for number, name in enumerate(_VIEWS):
        term = "$amount" if number else {"$add": ["$amount", "$extra"]}
        pipeline = [{"$group": {"_id": f"$f{number}", "total": {"$sum": term}}}]
        await Views(db).declare({"_id": name, "pipeline": pipeline, **shared})
    for name in _VIEWS:
        await Views(db).wait(name)


def _first(tenant: int) -> int:
    """No two tenants ever have one total."""
    return tenant * 1_000_000


def _totals(message: Document) -> list[int]:
    return [row["value"]["total"] for page in message["views"] for row in page["changed"]]


async def _arrival(screen: Stream, total: int, views: int) -> float:
    """The next message with rows must have this total in so many views."""
    while True:
        moment, message = await asyncio.wait_for(screen.arrivals.get(), 120)
        if totals := _totals(message):
            assert totals == [total] * views, message
            return moment


async def _latencies(
    db: Database, screens: list[Stream], tenants: int, writes: Counter[int], field: str, views: int
) -> list[float]:
    """From a write's acknowledgement to each screen of its tenant."""
    chance, found = random.Random(0), []
    for _ in range(rig.SAMPLES):
        await asyncio.sleep(_BETWEEN_WRITES)
        writes[tenant := chance.randrange(tenants)] += 1
        await db.orders.update_one({"_id": tenant}, {"$inc": {field: 1}})
        written, total = time.perf_counter(), _first(tenant) + writes[tenant]
        found += [await _arrival(screen, total, views) - written for screen in screens[tenant::tenants]]
    return found
