"""Counting, with the server's profiler, what the daemon makes it read."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

from tests.support.harness import PATIENCE

UNSWEPT = {"lease": "1h"}
"""Settings for a daemon whose counts are compared. One lease after its start, it reads about five documents
for each view to look for old tombstones, and that would fall in one count and not in the other."""
_NOT_OF_A_VIEW = "ticks|daemons|status|leases|views|requests"


@dataclass
class Reads:
    count: int = 0
    """Documents and index keys, in the sources, the targets and the tables."""


async def settled(harness):
    for status in await harness.views.list():
        await harness.views.wait(status.name, timeout=4 * PATIENCE)


async def start_profiler(db):
    """Old entries go only now, since a command that began under the last profiler adds one when it ends."""
    await db.system.profile.drop()
    await db.create_collection("system.profile", capped=True, size=2**26)
    await db.command("profile", 2)


@asynccontextmanager
async def counting(harness):
    """What it takes every view to follow the writes of the block."""
    db, reads = harness.db, Reads()
    await settled(harness)
    await start_profiler(db)
    yield reads
    await settled(harness)
    await db.command("profile", 0)
    ours = {"appName": "materializer", "ns": {"$not": {"$regex": rf"\.materializer\.({_NOT_OF_A_VIEW})$"}}}
    of_no_stream = {"originatingCommand.pipeline.0.$changeStream": {"$exists": False}}
    async for read in db.system.profile.find(
        {**ours, **of_no_stream}, {"docsExamined": 1, "keysExamined": 1}
    ):
        reads.count += sum(read.values())
