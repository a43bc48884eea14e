"""The cuts of a past stretch of time, from a temporary stream."""

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Sequence

from bson import Timestamp
from pymongo.errors import OperationFailure

from materializer.feed.cuts import Cut
from materializer.feed.feed import Feed
from materializer.feed.stream import Filter, SourceFilter, Stream
from storage.reading.stream import just_before
from storage.server.driver import Database

_HISTORY_LOST = 286
_FASTER_THAN_WRITTEN = 10
"""The server is taken to search its oplog at least this many times as fast as it was written."""


async def replay(
    feed: Feed,
    db: Database,
    wanted: Filter,
    times: Sequence[Timestamp],
    deliver: Callable[[Cut], Awaitable[None]],
) -> None:
    """Deliver one cut for each step between the rising `times`, a large one in parts.

    `db` must have no limit on the time of a reply. The cuts of a source database have qualified names.
    """
    start, *ends = times
    is_source = isinstance(wanted, SourceFilter)
    # There the cuts are those of another stream, and one can lie inside a batch of inserts.
    opening = just_before(Timestamp(start.time, 1)) if is_source and feed.sharded else start
    cutter = feed.cutter(wanted, opening, db)
    stream = await Stream.open(db, wanted, opening, sharded=feed.sharded)

    async def give(cut: Cut) -> None:
        cut.previous = max(cut.previous, start)
        await deliver(cut.in_database(db.name) if is_source else cut)

    try:
        feed.tick()  # only a write past the last time shows that nothing before it is missing
        while ends:
            searching = (ends[-1].time - start.time) / _FASTER_THAN_WRITTEN
            reply = await stream.reply(searching, is_awaited=is_source)
            events = [each for each in reply.events if each["time"] > start or each["op"] == "insert"]
            passed = reply.read_through or (just_before(events[-1]["time"]) if events else start)
            while ends and passed >= ends[0]:
                split = bisect_right(events, ends[0], key=lambda event: event["time"])
                cutter.add(events[:split])
                events = events[split:]
                await give(cutter.cut(ends.pop(0)))
            cutter.add(events)
            if ends and (part := cutter.part(ends[0])):
                await give(part)
            if ends and stream.ended:
                raise OperationFailure("The database was dropped.", _HISTORY_LOST)
    finally:
        await stream.close()
