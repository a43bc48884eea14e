"""Delivering a view's pages from whichever target has its rows, and never another view's."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

import structlog

from materializer.cli.delivering.location import locate, locate_all
from materializer.errors import ViewError
from materializer.records import TARGETS
from materializer.tasks import first_of
from materializer.web.feeds.logs import Location
from materializer.web.feeds.messages import logs_of
from storage import Wakeup
from storage.consuming.all_partitions import Bookmarks, deliveries_of_all
from storage.consuming.deliveries import Delivery, deliveries
from storage.consuming.hold import KEPT_TOMBSTONES, Hold
from storage.consuming.records import rewind
from storage.log import log_id
from storage.reading.size import PageSize
from storage.server.driver import Database, bookkeeping
from storage.server.retries import may_retry, outlast

log = structlog.get_logger()

_LOOK_AGAIN = 0.5


class _Moved(Exception):
    """The view's rows are no longer in the change log that is being read."""


@dataclass(frozen=True)
class ViewConsumer:
    db: Database
    view: str
    partition: str | None
    name: str
    lease: float
    size: PageSize
    all_partitions: bool = False

    async def serve(self, deliver: Callable[[Hold, AsyncGenerator[Delivery, None]], Awaitable[None]]) -> None:
        """Call `deliver` for each target that the view has in turn, until it raises."""
        location = await self._once_opened()
        while True:
            hold, is_orphaned = self._hold(location), asyncio.Event()
            log.info("pushing", view=self.view, consumer=self.name, target=location.target)
            with suppress(_Moved):
                return await first_of(
                    deliver(hold, self._deliveries(location, hold, is_orphaned)),
                    self._watch(location, is_orphaned),
                )
            # The receiver's copy is about to be another log's, so a position in either would skip changes.
            await self._start_over(location)
            left, location = location, await self._once_opened()
            await self._start_over(location)
            await self._take_along_partitions(left, location)

    async def _deliveries(
        self, location: Location, hold: Hold, is_orphaned: asyncio.Event
    ) -> AsyncGenerator[Delivery, None]:
        deliver = deliveries_of_all if self.all_partitions else deliveries
        async with aclosing(deliver(hold, logs_of(self.db), self.size, Wakeup(hold.log))) as read:
            async for delivery in read:
                await self._confirm(location)
                (is_orphaned.set if delivery.page.orphaned else is_orphaned.clear)()
                yield delivery

    async def _watch(self, location: Location, is_orphaned: asyncio.Event) -> None:
        """A log that its view has left has no further page, by which to notice where the view went."""
        while await is_orphaned.wait():
            await asyncio.sleep(_LOOK_AGAIN)
            await self._confirm(location)

    async def _confirm(self, location: Location) -> None:
        check = partial(self._has_its_rows, location)
        if not await outlast(self.db, f"Finding the view {self.view!r}", check, may_retry):
            raise _Moved

    async def _has_its_rows(self, location: Location) -> bool:
        try:
            return await self._locate() == location
        except ViewError as error:
            if error.code != "unknown_view":
                raise
        # A removed view's rows stay its own, until another view takes the target.
        places = [log_id(location.target, partition) for partition in (location.partition, None)]
        others = [{field: {"$nin": [None, self.view]}} for field in ("owner", "left_by")]
        if await bookkeeping(self.db, TARGETS).find_one({"_id": {"$in": places}, "$or": others}):
            raise ViewError(
                f"The view {self.view!r} was removed, and another has taken its target {location.target!r}.",
                "Push that view by its own name, if the receiver should have its rows.",
                code="unknown_view",
            )
        return True

    async def _once_opened(self) -> Location:
        if (location := await self._locate()) is None:
            log.info("waiting_for_a_daemon", view=self.view)
        while location is None:
            await asyncio.sleep(_LOOK_AGAIN)
            location = await self._locate()
        return location

    async def _locate(self) -> Location | None:
        if self.all_partitions:
            return await locate_all(self.db, self.view)
        return await locate(self.db, self.view, self.partition)

    async def _take_along_partitions(self, left: Location, location: Location) -> None:
        """Have each partition that the receiver knows start over, even one that the new target lacks."""
        bookmarks = Bookmarks(self._hold(location))
        for known in await Bookmarks(self._hold(left)).all():
            await bookmarks.set(bookmarks.log_of(known["partition"]))

    async def _start_over(self, location: Location) -> None:
        hold = self._hold(location)
        await hold.register(of_all_partitions=self.all_partitions)
        await rewind(hold.log, self.name, None)

    def _hold(self, location: Location) -> Hold:
        return Hold(location.log(self.db), self.name, self.lease, KEPT_TOMBSTONES)
