"""The daemon's one change stream: kept open, ticked, and delivered as cuts."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Protocol

import structlog
from bson import Timestamp
from pymongo.errors import NetworkTimeout, PyMongoError

from materializer.connections import renew_connection
from materializer.feed.cuts import Cut, Cutter
from materializer.feed.peeking import Peeker
from materializer.feed.settling import Settling
from materializer.feed.shards import nudge_shards
from materializer.feed.stream import Filter, Stream
from materializer.feed.visibility import are_visible
from materializer.logs import told
from materializer.records import TICKS
from materializer.tasks import set_within
from materializer.troubles import Troubles
from storage.log import tombstones_of
from storage.reading.stream import just_before
from storage.server.driver import Database, bookkeeping
from storage.server.faults import Fault, fault_of

log = structlog.get_logger()

_EVENT_EXPECTED = 0.02
_STALLS = 3
"""After this many time-outs at one cut, while ticks succeed, the oplog past it counts as too long to read."""


def is_beyond_reach(error: BaseException) -> bool:
    """Whether reopening the stream at that time is futile, as its events are gone or one is too large."""
    return fault_of(error) in (Fault.HISTORY_LOST, Fault.TOO_LARGE)


class Cuts(Protocol):
    """The feed as one view sees it."""

    db: Database
    sharded: bool

    @property
    def cut(self) -> Timestamp:
        """The latest cut up to which the view has been given every change."""

    @property
    def wall(self) -> datetime | None: ...

    def tick(self) -> None: ...

    async def fresh_cut(self) -> Timestamp: ...

    async def reach(self, time: Timestamp) -> None: ...


class Feed:
    def __init__(
        self,
        db: Database,
        wanted: Filter,
        deliver: Callable[[Cut], Awaitable[None]],
        troubles: Troubles,
        *,
        sharded: bool,
        max_ids: int,
        period: float,
    ) -> None:
        self.db = db
        self.filter = wanted
        self.sharded = sharded
        self.cut = Timestamp(0, 0)
        """The latest cut that has been delivered."""
        self.barrier = Timestamp(0, 1)
        """On a sharded cluster, every transaction that shows at that cut has its events before this time."""
        self.wall: datetime | None = None
        """The server's clock at that cut."""
        self.heard = time.monotonic()
        self.reconnects = 0
        self._deliver = deliver
        self._troubles = troubles
        self._max_ids = max_ids
        self._period = period
        self._in_force: Filter | None = None
        self._tick_wanted = asyncio.Event()
        self._ticks_begun = 0
        self._last_tick = (0, Timestamp(0, 0))
        self._moved = asyncio.Event()
        self._stalls = 0
        self._is_lost = False
        self._peeker = Peeker(db)

    async def start(self) -> None:
        """Fix the stream's start time, so that it reports every change to what is read from now on."""
        self.cut = self.barrier = just_before(await self._write_tick())

    def cutter(self, wanted: Filter, after: Timestamp, db: Database) -> Cutter:
        return Cutter(wanted, after, partial(are_visible, db), sharded=self.sharded, max_ids=self._max_ids)

    def tick(self) -> None:
        self._tick_wanted.set()

    def watch(self, sources: frozenset[str], targets: frozenset[str], owners: frozenset[str]) -> None:
        """Change the stream's filter. It applies by the time that the next `fresh_cut` returns."""
        written = self.filter.written.union(targets, map(tombstones_of, targets))
        self.filter = replace(self.filter, sources=sources, targets=targets, owners=owners, written=written)

    async def fresh_cut(self) -> Timestamp:
        """A delivered cut that is later than this call, after which the present filter applies."""
        wanted, number = self.filter, self._ticks_begun + 1
        self.tick()
        await self._until(lambda: self._last_tick[0] >= number)
        written = self._last_tick[1]
        await self._until(lambda: self.cut >= (just_before(written) if self.sharded else written))
        await self._until(lambda: self._in_force in (wanted, self.filter))
        return self.cut

    async def reach(self, time: Timestamp) -> None:
        """Wait for a cut that has a write which was made at this time. Its own event usually brings one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_EVENT_EXPECTED):
                await self._until(lambda: self.cut >= time)
        while self.cut < time:
            await self.fresh_cut()

    async def reach_at_once(self, time: Timestamp) -> None:
        """Wait for a cut that has a write to another database, of which no event will come here."""
        async with self._peeker.lock:
            wanted = self.filter
            if self.cut < time and self._in_force == wanted and not self.sharded:
                try:
                    quiet = await self._peeker.quiet_until(wanted, self.cut)
                except PyMongoError as error:  # the stream meets the same, and deals with it
                    log.debug("peek_failed", error=told(error))
                else:
                    self.cut = max(self.cut, quiet) if self._in_force == wanted == self.filter else self.cut
                    self._announce()
        await self.reach(time)

    async def keep_ticking(self) -> None:
        while True:
            await set_within(self._tick_wanted, self._period)
            await self._troubles.persist("tick", self._tick_once)

    async def follow(self) -> None:
        while True:
            await self._troubles.persist(
                "stream",
                self._follow_until_broken,
                unless=lambda error: fault_of(error) is Fault.UNAUTHORIZED,
            )

    async def _tick_once(self) -> None:
        self._tick_wanted.clear()
        self._ticks_begun += 1
        self._last_tick = (self._ticks_begun, await self._write_tick())
        self._announce()
        if self.sharded:
            await nudge_shards(self.db)

    async def _follow_until_broken(self) -> None:
        ticks = self._ticks_begun
        try:
            await self._follow_one_stream()
        except PyMongoError as error:
            self.reconnects += 1
            is_answering = self._last_tick[0] > ticks and not self._troubles.is_failing("tick")
            self._stalls += isinstance(error, NetworkTimeout) and is_answering
            if not self._is_lost and (is_beyond_reach(error) or self._stalls >= _STALLS):
                self._is_lost = True
                log.warning("stream_lost", error=told(error))
            await renew_connection(self.db.client, error)
            raise

    async def _follow_one_stream(self) -> None:
        if self._is_lost:
            await self._skip_ahead()
        wanted = self.filter
        cutter = self.cutter(wanted, self.cut, self.db)
        settling = Settling(self.db, self._write_barrier) if self.sharded else None
        stream = await Stream.open(self.db, wanted, self.cut, sharded=self.sharded)
        try:
            self._in_force = wanted
            self._announce()
            while self.filter == wanted and not stream.ended:
                reply = await stream.reply()
                cut = await cutter.feed(reply)
                if cut := await settling.settled(cut, self._last_tick[1]) if settling else cut:
                    await self._pass_on(
                        cut, cutter.open.last_wall, settling.barrier if settling else cut.time
                    )
                    self._troubles.succeeded("stream")
                if cutter.open.has_news:
                    self.tick()
            if stream.ended:  # as after `dropDatabase`, whose own time may not have been cut yet
                await self._skip_ahead()
        finally:
            await stream.close()

    async def _skip_ahead(self) -> None:
        tick = await self._write_tick()
        await self._pass_on(Cut(self.cut, just_before(tick), gap=True), None, tick)

    async def _pass_on(self, cut: Cut, later_wall: datetime | None, barrier: Timestamp) -> None:
        cut.previous, cut.time = max(cut.previous, self.cut), max(cut.time, self.cut)  # a peek may be ahead
        await self._deliver(cut)
        self._stalls, self._is_lost, self.barrier = 0, False, barrier
        self.cut, self.wall, self.heard = cut.time, later_wall or cut.last_wall or self.wall, time.monotonic()
        self._announce()

    async def _write_barrier(self) -> Timestamp:
        written = await self._write_tick()
        await nudge_shards(self.db)
        return written

    async def _write_tick(self) -> Timestamp:
        async with self.db.client.start_session(causal_consistency=False) as session:
            change = {"$currentDate": {"at": True}, "$inc": {"count": 1}}
            ticks = bookkeeping(self.db, TICKS)
            try:
                await ticks.update_one({"_id": self.filter.daemon}, change, upsert=True, session=session)
            except PyMongoError as error:
                await renew_connection(self.db.client, error)
                raise
            written: Timestamp = session.operation_time
            return written

    def _announce(self) -> None:
        self._moved.set()
        self._moved.clear()

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            await self._moved.wait()
