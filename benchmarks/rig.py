"""Child processes, timing, and the check that comes before any time counts."""

import asyncio
import ctypes
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any, Self

from pymongo.asynchronous.collection import AsyncCollection

from materializer import Views
from storage import DocumentStorage
from storage.reading.version import Version, parse_version
from storage.server.driver import Database, Document
from storage.values.form import BOOKKEEPING

CACHE = "--wiredTigerCacheSizeGB=4"
SAMPLES = 150
_WARM_UP = 10
_BETWEEN_WRITES = 0.05
"""Long enough for the daemon to treat each as a lone write."""
_SORTED_FIELDS = {"$sortArray": {"input": {"$objectToArray": "$$ROOT"}, "sortBy": 1}}
"""`$merge` puts fields in another order."""


class Child:
    def __init__(self, *arguments: object, python: object = sys.executable, **settings: object) -> None:
        named = {f"MATERIALIZER_{name.upper()}": str(value) for name, value in settings.items()}
        self.process = subprocess.Popen([str(python), "-m", *map(str, arguments)], env=os.environ | named)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.process.terminate()
        self.process.wait()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def processor_seconds(self) -> float:
        return processor_seconds(self.process.pid)

    @property
    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1000


def daemon(uri: str, db: Database, **settings: object) -> Child:
    return Child("materializer", "run", uri=uri, database=db.name, log_level="error", **settings)


async def started(db: Database, daemons: int = 1) -> None:
    while (
        await db["materializer.daemons"].count_documents({"$expr": {"$gt": ["$expires", "$$NOW"]}}) < daemons
    ):
        await asyncio.sleep(0.05)


async def flush(db: Database) -> None:
    """Have the server write everything to disk, so that sizes are real and no later time pays for it."""
    await db.client.admin.command("fsync")


async def timed(awaitable: Awaitable[Any]) -> float:
    began = time.perf_counter()
    await awaitable
    return time.perf_counter() - began


async def build(db: Database, name: str, pipeline: Sequence[Document], **fields: object) -> float:
    """Seconds from declaring the view until `wait` returns."""

    async def declare_and_wait() -> None:
        await Views(db).declare({"_id": name, "source": "orders", "pipeline": pipeline, **fields})
        await Views(db).wait(name)

    return await timed(declare_and_wait())


async def fingerprint(collection: AsyncCollection[Any], stages: Sequence[Document]) -> list[Document]:
    sums = {"rows": {"$sum": 1}, "sum": {"$sum": {"$toDecimal": {"$toHashedIndexKey": _SORTED_FIELDS}}}}
    return await (await collection.aggregate([*stages, {"$group": {"_id": None, **sums}}])).to_list()


async def check(
    db: Database,
    target: str,
    pipeline: Sequence[Document],
    source: str = "orders",
    *,
    rows: Document | None = None,
) -> None:
    """Raise unless the collection holds exactly what `aggregate` gives, by a sum of hashes.

    `rows` is a filter on the collection, for a pipeline that gives only those rows.
    """
    stored, fresh = (
        await fingerprint(db[target], [{"$match": rows or {}}, {"$unset": list(BOOKKEEPING)}]),
        await fingerprint(db[source], pipeline),
    )
    if not fresh or stored != fresh:
        raise AssertionError(f"{target} differs from its pipeline: {stored} against {fresh}")


async def latencies(
    write: Callable[[], Awaitable[Any]],
    arrival: Callable[[], Awaitable[Any]],
    *,
    pause: float = _BETWEEN_WRITES,
) -> list[float]:
    """Seconds from the sending of each write until `arrival` returns."""

    async def arrived() -> float:
        await arrival()
        return time.perf_counter()

    found = []
    for _ in range(_WARM_UP + SAMPLES):
        waiting = asyncio.create_task(arrived())
        await asyncio.sleep(pause)
        began = time.perf_counter()
        await write()
        found.append(await asyncio.wait_for(waiting, 60) - began)
    return found[_WARM_UP:]


async def end_of_log(storage: DocumentStorage) -> str:
    """Give the log's latest version. A page from the start knows where the log stood when it was read."""
    start = parse_version((await storage.changes(limit=1)).version)
    return str(Version(start.epoch, start.settled))


async def reader_latencies(
    db: Database,
    target: str,
    write: Callable[[], Awaitable[Any]],
    partition: object = None,
    *,
    pause: float = _BETWEEN_WRITES,
) -> list[float]:
    storage = DocumentStorage(db, target, partition=partition)
    async with aclosing(storage.follow(await end_of_log(storage))) as pages:
        await anext(pages)

        async def changed_row() -> None:
            while not (await anext(pages)).changed:
                pass

        return await latencies(write, changed_row, pause=pause)


def processor_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def processor_nanoseconds(pid: int) -> int:
    """Read a process's own clock of processor time, which also has the time of threads that have ended."""
    clock = ctypes.c_int()
    if code := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(code, os.strerror(code))
    return time.clock_gettime_ns(clock.value)


def processor_ticks() -> tuple[int, int]:
    """Since boot: those that the host of a virtual machine gave to others, and all."""
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[-1], sum(ticks)


def milliseconds(seconds: Sequence[float], percentile: int = 50) -> float:
    return 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[percentile - 1]
