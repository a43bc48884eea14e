"""Holding back the cuts of a sharded cluster until they have the events of every transaction that they show.

A transaction across shards is visible from its commit time, but each shard logs it, and so gives its events,
only when the decision reaches that shard. A cut between the two shows writes that no event has told of yet.
So a cut waits for a *barrier*: a tick that is written once all transactions then in their commit have ended.
Whatever a transaction wrote before the barrier is added to the cut, where a needless id only costs a read.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from bson import Timestamp

from materializer.feed.cuts import Cut
from materializer.feed.shards import committing_transactions
from storage.reading.stream import just_before
from storage.server.driver import Database

_LOOK_AGAIN = 0.01
_MOST_HELD = 16


class Settling:
    """Holds back the cuts of one stream. A new stream starts after the last cut that was let through."""

    def __init__(self, db: Database, write_barrier: Callable[[], Awaitable[Timestamp]]) -> None:
        self._db, self._write_barrier = db, write_barrier
        self._settling: Cut | None = None
        self._later: Cut | None = None
        self.barrier = Timestamp(0, 1)

    async def settled(self, cut: Cut | None, last_tick: Timestamp) -> Cut | None:
        """Take the stream's next cut, if it has one, and give a cut that is now exact, if there is one."""
        if cut is not None:
            self._later = self._later.followed_by(cut) if self._later else cut
        later = self._later
        if later is None:
            return None
        if self._settling is None and self._is_awaited(later, last_tick):
            self._settling, self._later = later, None
            await self._outlast_commits()
            self.barrier = await self._write_barrier()
        elif self._settling is not None and later.time >= just_before(self.barrier):
            exact, self._settling = self._settling, None
            exact.absorb({name: each for name, each in later.written.items() if each.in_sharded_transaction})
            return exact
        return None

    def _is_awaited(self, cut: Cut, last_tick: Timestamp) -> bool:
        """Whether a barrier is needed.

        A cut made only by a barrier needs none, or barriers would never end.
        """
        has_tick = cut.previous < just_before(last_tick) <= cut.time or bool(cut.nudges)
        return cut.has_news or has_tick or cut.time > just_before(self.barrier)

    async def _outlast_commits(self) -> None:
        waiting = await committing_transactions(self._db)
        while waiting:
            await asyncio.sleep(_LOOK_AGAIN)
            waiting &= await committing_transactions(self._db)


class Settled(Protocol):
    """The daemon's own stream."""

    cut: Timestamp
    barrier: Timestamp

    def tick(self) -> None: ...


class SourceSettling:
    """Gives a source database the cuts of the daemon's own stream, once its events have passed their barrier.

    Events that are later than a cut are given with it, and again with the next.
    """

    def __init__(self, feed: Settled, start: Timestamp) -> None:
        self._feed, self._given, self._arrived = feed, start, start
        self._goal, self._barrier = feed.cut, feed.barrier
        self._held: list[Cut] = []

    def settled(self, cuts: Sequence[Cut]) -> list[Cut]:
        """Take the stream's next cuts, and give a cut that is now exact, if there is one."""
        feed = self._feed
        for cut in cuts:
            self._arrived = cut.time
            if cut.has_news:
                self._held.append(self._held.pop().followed_by(cut) if len(self._held) > _MOST_HELD else cut)
        if self._goal <= self._given:
            self._goal, self._barrier = feed.cut, feed.barrier
        if self._held and self._held[-1].time > feed.cut:
            feed.tick()
        if self._goal <= self._given or self._arrived < just_before(self._barrier):
            return []
        exact = Cut(self._given, self._given)
        for cut in self._held:
            exact.followed_by(cut)
        exact.time = self._given = self._goal
        self._held = [_writes_of(cut) for cut in self._held if cut.time > exact.time and cut.written]
        return [exact]


def _writes_of(cut: Cut) -> Cut:
    return Cut(cut.previous, cut.time, cut.first_wall, cut.last_wall, cut.written)
