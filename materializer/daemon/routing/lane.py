"""The cuts of the views that have a partition.

To tell whose partition a changed document is in, the router has to read it. That is done here, off the
feed's path, so these views may trail the feed while the others go on. Cuts that come meanwhile are merged.
"""

import asyncio
from collections.abc import Callable
from datetime import datetime

from bson import Timestamp

from materializer.daemon.routing.router import Router
from materializer.feed.cuts import Cut
from materializer.feed.feed import Feed


class PartitionLane:
    """Delivers cuts to the workers of views with a partition, in place of the feed."""

    def __init__(self, feed: Feed, router: Router, caught_up: Callable[[], None]) -> None:
        self.db, self.sharded, self.router = feed.db, feed.sharded, router
        self._feed, self._caught_up = feed, caught_up
        self._routing: Cut | None = None
        self._waiting: Cut | None = None
        self._offered, self._moved = asyncio.Event(), asyncio.Event()

    @property
    def unrouted(self) -> Cut | None:
        """The first cut that the feed has delivered and the lane's views do not have yet."""
        return self._routing or self._waiting

    @property
    def cut(self) -> Timestamp:
        return self.unrouted.previous if self.unrouted else self._feed.cut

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
        while self.cut < time:
            await self._moved.wait()

    def offer(self, cut: Cut) -> None:
        """Queue a cut. Call this at the moment when the feed delivers it."""
        written, tampered = self.router.share_of(cut)
        if self._waiting is None and (written or tampered):
            self._waiting = Cut(cut.previous, cut.time, cut.first_wall)
            self._offered.set()
        if self._waiting is not None:
            self._waiting.time, self._waiting.last_wall = cut.time, cut.last_wall
            self._waiting.absorb(written, tampered)

    async def serve(self) -> None:
        while True:
            await self._offered.wait()
            self._offered.clear()
            cut = self._routing = self._waiting
            self._waiting = None
            assert cut is not None
            # Nothing may suspend from here on: views get all of a cut at the moment that it becomes theirs.
            for to, collection, ids, rerun in await self.router.route(cut):
                to.receive(cut, collection, ids, rerun)
            self._routing = None
            self._moved.set()
            self._moved.clear()
            self._caught_up()
