"""Making a view's heavy work wait for the member that is to do it, and saying so in the status."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog
from bson import Timestamp

from materializer.catalog.members import member_fault
from materializer.daemon.host import Host
from materializer.daemon.worker.announcer import Report
from materializer.daemon.worker.status import ViewStatus
from materializer.databases import is_on_primary
from materializer.tasks import first_of

log = structlog.get_logger()

_LOOK_EVERY = 2.0


class MemberWatch:
    """Exactness does not rest on this. Each read has the server wait for the time that it needs."""

    def __init__(self, host: Host, status: ViewStatus, report: Report, is_needed: Callable[[], bool]) -> None:
        self._host, self._status, self._report, self._is_needed = host, status, report, is_needed
        self._db = host.db.with_options(read_preference=host.settings.build_reads)
        self._goal: Timestamp | None = None
        """It stays until the member has reached it, so one with a steady lag is only slow."""

    async def is_ready(self) -> bool:
        if is_on_primary(self._db) or not self._is_needed():
            return True
        self._goal = self._goal or self._host.feed.cut
        fault = await member_fault(self._db, self._goal)
        if str(fault) != str(self._status.delay):
            log.info("waiting_for_member" if fault else "member_ready", view=self._status.spec.name)
            self._status.delay = fault
            self._report(at_once=True)
        self._goal = self._goal if fault else None
        return fault is None

    async def during(self, step: Awaitable[None]) -> None:
        """Run a step, and keep looking while it takes long."""

        async def look() -> None:
            while True:
                await asyncio.sleep(_LOOK_EVERY)
                await self.is_ready()

        if is_on_primary(self._db):
            return await step
        await first_of(step, look())
        self._status.delay = self._goal = None
        return None
