"""Freshness beside release 1. The same reader follows a daemon of each release in turn."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import load, rig
from benchmarks.freshness import forget_views, of_daemon
from benchmarks.releases import release_1
from benchmarks.workloads import OF_RELEASE_1, PIPELINES, Writes
from materializer import Views
from storage.server.driver import Database, Document

_TURNS = 3
"""With every core busy, one turn can be twice as slow as the next."""


async def measure(uri: str, db: Database, size: int, names: Sequence[str]) -> Document:
    writes, found = await Writes.to(db, size), {}
    with TemporaryDirectory() as directory:
        releases = release_1(Path(directory)), None
        for name in (name for name in names if name in OF_RELEASE_1):
            found[name] = _side_by_side(*[await of_daemon(uri, db, name, writes, code) for code in releases])
        await load.add_probe(db)
        for name in (name for name in names if name in load.WORKLOADS):
            turns = [
                [await _under_load(uri, db, name, size, code) for code in releases] for _ in range(_TURNS)
            ]
            found[f"{name} under load"] = _side_by_side(*map(_medians, zip(*turns, strict=True)))
    return found


async def _under_load(uri: str, db: Database, name: str, size: int, code: Path | None) -> Document:
    with rig.daemon(uri, db, code=code):
        await rig.build(db, name, PIPELINES[name])
        await db.client.admin.command("fsync")
        found = await load.under_writer(uri, db, name, size)
        await Views(db).wait(name)
        await rig.check(db, name, PIPELINES[name])
    await forget_views(db, name)
    return found


def _medians(turns: Sequence[Document]) -> Document:
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def _side_by_side(then: Document, now: Document) -> Document:
    names = [name for name in ("median_ms", "p99_ms", "writes_per_s") if name in now]
    return {name: now[name] for name in names} | {f"then_{name}": then[name] for name in names}
