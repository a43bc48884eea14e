"""What a running daemon costs the application and the server, and what a network between them costs it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from benchmarks import rig
from benchmarks.freshness import by_hand, forget_views
from benchmarks.workloads import PIPELINES, Writes
from materializer import Views
from storage.server.driver import Database, Document

_VIEW = "by_customer"
_WRITES, _A_SECOND = 1000, 200
_ROUND_TRIP = 0.005


async def measure(uri: str, db: Database, size: int) -> Document:
    writes = await Writes.to(db, size)
    found = await _steady_writes(db, writes, "alone")
    async with by_hand(uri, db, _VIEW):
        found |= await _steady_writes(db, writes, "by_hand")
    with rig.daemon(uri, db):
        await rig.build(db, _VIEW, PIPELINES[_VIEW])
        found |= await _steady_writes(db, writes, "daemon")
        await Views(db).wait(_VIEW)
        found["near_ms"] = rig.milliseconds(await rig.reader_latencies(db, _VIEW, writes.one))
    async with _at_a_distance(uri) as distant:
        daemon = rig.daemon(distant, db)
        try:
            await Views(db).wait(_VIEW)
            found["far_ms"] = rig.milliseconds(await rig.reader_latencies(db, _VIEW, writes.one))
            await rig.check(db, _VIEW, PIPELINES[_VIEW])
        finally:
            await asyncio.to_thread(daemon.__exit__)  # it needs the relay to hand its view over
    await forget_views(db, _VIEW)
    return found


async def _steady_writes(db: Database, writes: Writes, label: str) -> Document:
    """Majority writes at a fixed rate: how long each takes, and the server's processor time for each."""
    await db.client.admin.command("fsync")
    server = (await db.client.admin.command("serverStatus"))["pid"]
    used, began, seconds = rig.processor_seconds(server), time.perf_counter(), []
    for number in range(_WRITES):
        await asyncio.sleep(began + number / _A_SECOND - time.perf_counter())
        seconds.append(await rig.timed(writes.one()))
    used, rate = rig.processor_seconds(server) - used, _WRITES / (time.perf_counter() - began)
    await asyncio.sleep(0.5)
    figures = {
        "writes_per_s": rate,
        "write_ms": rig.milliseconds(seconds),
        "server_cpu_ms": 1000 * used / _WRITES,
    }
    return {f"{label}_{name}": figure for name, figure in figures.items()}


@asynccontextmanager
async def _at_a_distance(uri: str) -> AsyncIterator[str]:
    """The URI of a relay on loopback that holds back each of the server's replies."""
    server = urlsplit(uri)

    async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(2**20):
                await asyncio.sleep(delay)
                writer.write(data)
        writer.close()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection(server.hostname, server.port)
        await asyncio.gather(pass_on(reader, requests, 0), pass_on(replies, writer, _ROUND_TRIP))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
        yield f"mongodb://127.0.0.1:{listener.sockets[0].getsockname()[1]}/?directConnection=true"
