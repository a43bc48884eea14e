"""The change stream of one source database, which the daemon may only read.

No tick can be written there. So where the daemon's own stream waits for one, this goes by its resume token.
Its cuts have qualified names.
"""

import asyncio
from collections.abc import Callable

import structlog
from bson import Timestamp
from pymongo.errors import PyMongoError

from materializer.connections import renew_connection
from materializer.databases import sibling
from materializer.feed.cuts import Cut, Cutter
from materializer.feed.feed import Feed, is_beyond_reach
from materializer.feed.peeking import Peeker
from materializer.feed.settling import SourceSettling
from materializer.feed.stream import Reply, SourceFilter, Stream
from materializer.logs import told
from materializer.tasks import first_of, set_within
from materializer.troubles import Troubles
from storage.server.faults import Fault, fault_of

log = structlog.get_logger()

_EVENT_EXPECTED = 0.02


class SourceFeed:
    """Delivers the changes to one source database as cuts."""

    def __init__(
        self, feed: Feed, name: str, start: Timestamp, deliver: Callable[[Cut], None], troubles: Troubles
    ) -> None:
        self.name, self.cut = name, start
        """Every change up to the cut has been delivered."""
        self._feed, self._db, self._deliver, self._troubles = feed, sibling(feed.db, name), deliver, troubles
        self._filter, self._peeker = SourceFilter("", ()), Peeker(self._db)
        self._refiltered, self._moved = asyncio.Event(), asyncio.Event()
        self._is_lost = False

    @property
    def duty(self) -> str:
        return f"stream of {self.name}"

    def watch(self, collections: frozenset[str]) -> None:
        """Change the stream's filter. It applies to all that is after the present cut."""
        if collections != self._filter.sources:
            self._filter = SourceFilter("", (), collections)
            self._refiltered.set()

    async def reach(self, time: Timestamp) -> None:
        """Wait for a cut that is no earlier than a time which the server has reached."""
        if self._feed.sharded:
            await self._feed.reach(time)
        while self.cut < time:
            if not self._feed.sharded:
                await self._peek(time)
            if self.cut < time:
                await set_within(self._moved, _EVENT_EXPECTED)

    async def follow(self) -> None:
        """Keep the stream open. Returns if the daemon's user may no longer read the database."""
        try:
            while True:
                await self._troubles.persist(self.duty, self._follow_until_broken, unless=_is_unauthorized)
        except PyMongoError as error:
            log.warning("source_refused", database=self.name, error=told(error))
        finally:
            self._troubles.succeeded(self.duty)

    async def _peek(self, time: Timestamp) -> None:
        async with self._peeker.lock:
            if self.cut >= time:
                return
            wanted = self._filter
            try:
                quiet = await self._peeker.quiet_until(wanted, self.cut)
            except PyMongoError as error:  # the stream meets the same, and deals with it
                log.debug("peek_failed", database=self.name, error=told(error))
                await set_within(self._moved, 1)
            else:
                self._move_to(quiet if wanted is self._filter else self.cut)

    async def _follow_until_broken(self) -> None:
        self._refiltered.clear()
        try:
            await first_of(self._follow_one_stream(self._filter), self._refiltered.wait())
        except PyMongoError as error:
            self._feed.reconnects += 1
            if not self._is_lost and is_beyond_reach(error):
                self._is_lost = True
                log.warning("stream_lost", database=self.name, error=told(error))
            await renew_connection(self._db.client, error)
            raise

    async def _follow_one_stream(self, wanted: SourceFilter) -> None:
        feed = self._feed
        if self._is_lost:
            self._pass_on(Cut(self.cut, await feed.fresh_cut(), gap=True))
            self._is_lost = False
        cutter = feed.cutter(wanted, self.cut, self._db)
        settling = SourceSettling(feed, self.cut) if feed.sharded else None
        stream = await Stream.open(self._db, wanted, self.cut, sharded=feed.sharded)
        try:
            while not stream.ended:
                reply = await stream.reply(is_awaited=cutter.open.has_news)
                cuts = await _cuts_in(reply, cutter)
                if wanted is not self._filter:
                    return
                for cut in settling.settled(cuts) if settling else cuts:
                    self._pass_on(cut)
                self._troubles.succeeded(self.duty)
                if cutter.open.has_news and (feed.sharded or not reply.events):
                    feed.tick()  # the token moves on only if something is written
            self._is_lost = True  # the database was dropped
        finally:
            await stream.close()

    def _pass_on(self, cut: Cut) -> None:
        if cut.has_news:
            self._deliver(cut.in_database(self.name))
        self._move_to(cut.time)

    def _move_to(self, time: Timestamp) -> None:
        self.cut = max(self.cut, time)
        self._moved.set()
        self._moved.clear()


async def _cuts_in(reply: Reply, cutter: Cutter) -> list[Cut]:
    cuts = [await cutter.feed(reply)]
    if reply.read_through is not None:
        cuts += await cutter.through(reply.read_through)
    return list(filter(None, cuts))


def _is_unauthorized(error: BaseException) -> bool:
    return fault_of(error) is Fault.UNAUTHORIZED
