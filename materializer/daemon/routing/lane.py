"""The cuts of the views that cannot take them straight from the feed.

A view with a source database can go only to a time that the stream of that database has reached too. And to
tell whose partition a changed document is in, the router has to read it. Both take time, so they are done
here, off the feed's path. These views may then trail the feed while the others go on. Cuts that come
meanwhile are merged.
"""

import asyncio
from collections.abc import Callable, Sequence
from datetime import datetime

from bson import Timestamp

from materializer.daemon.routing.router import Router
from materializer.feed.cuts import Cut
from materializer.feed.feed import Feed
from materializer.feed.sources import SourceFeed


class Lane:
    """Delivers to some workers the cuts of the feed and of their source databases, as one series."""

    def __init__(
        self, feed: Feed, sources: Sequence[SourceFeed], router: Router, caught_up: Callable[[], None]
    ) -> None:
        self.db, self.sharded, self.router, self.sources = feed.db, feed.sharded, router, sources
        self._feed, self._caught_up = feed, caught_up
        self._routing: Cut | None = None
        self._waiting: Cut | None = None
        self._waits_since = feed.cut
        """No waiting change is of this time or an earlier one."""
        self._is_hurried = False
        self._offered, self._moved = asyncio.Event(), asyncio.Event()

    @property
    def unrouted(self) -> Cut | None:
        """The first cut that a stream has delivered and the lane's views do not have yet."""
        return self._routing or self._waiting

    @property
    def cut(self) -> Timestamp:
        return self.unrouted.previous if self.unrouted else self._frontier

    @property
    def wall(self) -> datetime | None:
        return self._feed.wall

    def tick(self) -> None:
        self._feed.tick()

    async def fresh_cut(self) -> Timestamp:
        await self.reach(await self._feed.fresh_cut())
        return self.cut

    async def reach(self, time: Timestamp) -> None:
        await self._feed.reach(time)
        for source in self.sources:
            await source.reach(time)
        while self.cut < time:
            await self._moved.wait()

    def hurry(self) -> None:
        """Catch up with the feed now, because a client is waiting. An idle source tells its time slowly."""
        self._is_hurried = True
        self._offered.set()

    def offer(self, cut: Cut) -> None:
        """Queue a cut. Call this at the moment when its stream delivers it."""
        written, tampered = self.router.share_of(cut)
        if not (written or tampered):
            return
        if self._waiting is None:
            self._waiting, self._waits_since = Cut(self.cut, cut.time, cut.first_wall), cut.previous
        self._waits_since = min(self._waits_since, cut.previous)
        self._waiting.time, self._waiting.last_wall = max(self._waiting.time, cut.time), cut.last_wall
        self._waiting.absorb(written, tampered)
        self._offered.set()

    async def serve(self) -> None:
        while True:
            await self._offered.wait()
            self._offered.clear()
            if self._waiting is not None:
                self._routing, self._waiting = self._waiting, None
                await self._route(self._routing)
            if self._is_hurried:
                self._is_hurried, present = False, self._feed.cut
                for source in self.sources:
                    await source.reach(present)
            self._caught_up()

    @property
    def _frontier(self) -> Timestamp:
        """The time that all streams have reached."""
        return min([self._feed.cut, *(source.cut for source in self.sources)])

    async def _route(self, cut: Cut) -> None:
        if self.sources:
            await self._feed.reach_at_once(cut.time)
            for source in self.sources:
                await source.reach(cut.time)
        # Changes that may lie on either side of the cut are given with it, and again with the next.
        if (later := self._waiting) and (self._waits_since < cut.time or later.time <= self._frontier):
            cut.absorb(later.written, later.tampered)
            if later.time <= self._frontier:
                cut.time, self._waiting = max(cut.time, later.time), None
        # Nothing may suspend after the routing: views get all of a cut at the moment that it becomes theirs.
        for to, collection, ids, rerun in await self.router.route(cut):
            to.receive(cut, collection, ids, rerun)
        self.router.tell_listeners(cut)
        self._routing = None
        if self._waiting:
            self._waiting.previous = cut.time
        self._moved.set()
        self._moved.clear()
