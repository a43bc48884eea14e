"""The daemon's one change stream: kept open, ticked, and delivered as cuts."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime

import structlog
from bson import Timestamp
from pymongo.errors import NetworkTimeout, OperationFailure, PyMongoError

from materializer.faults import UNAUTHORIZED, is_passing, message_of, renew_connections
from materializer.feed.cuts import Cut, Cutter
from materializer.feed.shards import nudge_shards
from materializer.feed.stream import Filter, Stream
from materializer.records import TICKS
from materializer.tasks import set_within
from storage.driver import Database, bookkeeping
from storage.log import tombstones_of
from storage.stream import just_before

log = structlog.get_logger()

_RETRY = 0.2
_STALLS = 3
"""Time-outs at one cut after which the oplog that follows it counts as too long to read."""


class Feed:
    def __init__(
        self,
        db: Database,
        wanted: Filter,
        deliver: Callable[[Cut], Awaitable[None]],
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
        self.wall: datetime | None = None
        """The server's clock at that cut."""
        self.heard = time.monotonic()
        self.reconnects = 0
        self._deliver = deliver
        self._max_ids = max_ids
        self._period = period
        self._in_force: Filter | None = None
        self._tick_wanted = asyncio.Event()
        self._ticks_begun = 0
        self._last_tick = (0, Timestamp(0, 0))
        self._moved = asyncio.Event()

    async def start(self) -> None:
        """Fix the time that the stream starts at. Whatever is read from now on, it guards."""
        self.cut = just_before(await self._write_tick())

    def cutter(self, wanted: Filter, after: Timestamp) -> Cutter:
        return Cutter(wanted, after, sharded=self.sharded, max_ids=self._max_ids)

    def tick(self) -> None:
        self._tick_wanted.set()

    def watch(self, sources: frozenset[str], targets: frozenset[str]) -> None:
        """Takes effect by the next `fresh_cut`."""
        written = self.filter.written.union(targets, map(tombstones_of, targets))
        self.filter = replace(self.filter, sources=sources, targets=targets, written=written)

    async def fresh_cut(self) -> Timestamp:
        """A delivered cut that is later than this call, after which the present filter applies."""
        wanted, number = self.filter, self._ticks_begun + 1
        self.tick()
        await self._until(lambda: self._last_tick[0] >= number)
        written = self._last_tick[1]
        await self._until(lambda: self.cut >= (just_before(written) if self.sharded else written))
        await self._until(lambda: self._in_force in (wanted, self.filter))
        return self.cut

    async def keep_ticking(self) -> None:
        while True:
            await set_within(self._tick_wanted, self._period)
            self._tick_wanted.clear()
            self._ticks_begun += 1
            try:
                self._last_tick = (self._ticks_begun, await self._write_tick())
                self._announce()
                if self.sharded:
                    await nudge_shards(self.db)
            except PyMongoError as error:
                log.warning("tick_failed", error=message_of(error))
                await asyncio.sleep(_RETRY)
                self.tick()

    async def follow(self) -> None:
        lost = False
        stalls: Counter[tuple[int, int]] = Counter()
        while True:
            try:
                if lost:
                    await self._skip_ahead()
                    lost = False
                await self._follow_one_stream()
            except PyMongoError as error:
                if isinstance(error, OperationFailure) and error.code == UNAUTHORIZED:
                    raise
                place = (self.cut.time, self.cut.inc)
                stalls = Counter({place: stalls[place] + isinstance(error, NetworkTimeout)})
                lost = lost or not is_passing(error) or stalls[place] >= _STALLS
                self.reconnects += 1
                log.warning("stream_lost" if lost else "stream_interrupted", error=message_of(error))
                await asyncio.sleep(_RETRY)

    async def _follow_one_stream(self) -> None:
        wanted = self.filter
        cutter = self.cutter(wanted, self.cut)
        stream = await Stream.open(self.db, wanted, self.cut, sharded=self.sharded)
        try:
            self._in_force = wanted
            self._announce()
            while self.filter == wanted and not stream.ended:
                if cut := cutter.feed(await stream.batch()):
                    await self._pass_on(cut, cutter.open.last_wall)
                if cutter.open.has_news:
                    self.tick()
            if stream.ended:  # as after `dropDatabase`, whose own time may not have been cut yet
                await self._skip_ahead()
        finally:
            await stream.close()

    async def _skip_ahead(self) -> None:
        await self._pass_on(Cut(self.cut, just_before(await self._write_tick()), gap=True), None)

    async def _pass_on(self, cut: Cut, later_wall: datetime | None) -> None:
        await self._deliver(cut)
        self.cut, self.wall, self.heard = cut.time, later_wall or cut.last_wall or self.wall, time.monotonic()
        self._announce()

    async def _write_tick(self) -> Timestamp:
        async with self.db.client.start_session(causal_consistency=False) as session:
            change = {"$currentDate": {"at": True}, "$inc": {"count": 1}}
            ticks = bookkeeping(self.db, TICKS)
            try:
                await ticks.update_one({"_id": self.filter.daemon}, change, upsert=True, session=session)
            except PyMongoError as error:
                await renew_connections(self.db.client, error)
                raise
            written: Timestamp = session.operation_time
            return written

    def _announce(self) -> None:
        self._moved.set()
        self._moved.clear()

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            await self._moved.wait()
