"""Many users' event streams on one view with `partition_by`, and how soon a write reaches them."""

import asyncio
import json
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
from materializer.tasks import cancel
from storage.server.driver import Database, Document

_TOTALS = [{"$group": {"_id": "$customer", "total": {"$sum": "$amount"}}}]
_OPENED_AT_ONCE = 100
_BETWEEN_WRITES = 0.02


class Stream:
    """On a bare socket, because an HTTP client would take more of the processors than the daemon does."""

    def __init__(self) -> None:
        self.arrivals: asyncio.Queue[tuple[float, Document]] = asyncio.Queue()

    async def read(self, port: int, path: str, token: str) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(f"GET {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
            if b" 200 " not in (status := await reader.readline()):
                raise AssertionError(f"A stream was refused: {status + await reader.read()!r}")
            async for line in reader:
                if line.startswith(b"data:"):
                    self.arrivals.put_nowait((time.perf_counter(), json.loads(line.removeprefix(b"data:"))))
            raise AssertionError("A stream ended.")
        finally:
            writer.close()

    async def arrival_of(self, total: int) -> float:
        """The next row must have this total, so a stream that got another tenant's row fails here."""
        while True:
            moment, page = await asyncio.wait_for(self.arrivals.get(), 120)
            if page["changed"]:
                assert [row["value"]["total"] for row in page["changed"]] == [total], page
                return moment


async def measure(uri: str, client: Any, streams: int = 5000, tenants: int = 1000) -> Document:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, streams + 1000), hard))
    db, secret = client.bench_streams, secrets.token_hex(32)
    await db.orders.insert_many(
        {"_id": n, "org": n, "customer": 1, "amount": _first(n)} for n in range(tenants)
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    readers = [Stream() for _ in range(streams)]
    tasks: list[asyncio.Task[None]] = []
    async with AsyncExitStack() as stack:
        daemon = stack.enter_context(rig.daemon(uri, db, http=f"127.0.0.1:{port}", jwt_secret=secret))
        group = await stack.enter_async_context(asyncio.TaskGroup())
        stack.push_async_callback(cancel, tasks)
        await rig.build(db, "totals", _TOTALS, partition_by="org", readers={"claim": "org"})
        began = time.perf_counter()
        for users in chunked(range(streams), _OPENED_AT_ONCE):
            for user in users:
                claims = {"sub": str(user), "org": user % tenants, "exp": int(time.time()) + 3600}
                tasks.append(
                    group.create_task(
                        readers[user].read(port, "/views/totals/events", jwt.encode(claims, secret))
                    )
                )
            for user in users:
                await readers[user].arrival_of(_first(user % tenants))
        found = {"streams": streams, "tenants": tenants, "all_open_s": time.perf_counter() - began}
        await asyncio.sleep(2)
        seconds = await _latencies(db, readers, tenants)
        found |= {
            "median_ms": rig.milliseconds(seconds),
            "p99_ms": rig.milliseconds(seconds, 99),
            "daemon_mb": daemon.peak_megabytes,
        }
        unread = (each.arrivals.get_nowait()[1] for each in readers for _ in range(each.arrivals.qsize()))
        assert not any(page["changed"] for page in unread), "A stream got a row that was not its tenant's."
    await client.drop_database(db)
    return found


def _first(tenant: int) -> int:
    """No two tenants ever have one total."""
    return tenant * 1_000_000


async def _latencies(db: Database, readers: list[Stream], tenants: int) -> list[float]:
    """From a write's acknowledgement to each stream of its tenant."""
    chance, writes, found = random.Random(0), Counter[int](), []
    for _ in range(rig.SAMPLES):
        await asyncio.sleep(_BETWEEN_WRITES)
        writes[tenant := chance.randrange(tenants)] += 1
        await db.orders.update_one({"_id": tenant}, {"$inc": {"amount": 1}})
        written, total = time.perf_counter(), _first(tenant) + writes[tenant]
        found += [await reader.arrival_of(total) - written for reader in readers[tenant::tenants]]
    return found
