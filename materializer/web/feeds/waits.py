"""The requests that wait until a view holds a write. They share one poll, and the nudges of daemons."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from bson import Timestamp

from materializer.client.present import present
from materializer.client.reports import Report, read_report, read_reports
from materializer.client.waiting import obstacle_to
from materializer.errors import MaterializerError
from materializer.feed.shards import nudge_shards
from materializer.records import NUDGE, TICKS
from materializer.tasks import cancel, set_within
from materializer.web.responses import Refusal
from storage.server.driver import Database, bookkeeping
from storage.server.faults import is_transient
from storage.server.retries import outlast

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_REST = 2
"""The pause after a poll, as a multiple of the poll's duration, however many requests come."""
_BETWEEN_NUDGES = 0.1
"""A nudge makes views step at once, whatever `max_load` says, so users must not cause them at will."""
_FURTHEST_AHEAD = 60
"""Seconds by which a time may be later than the server's last write."""


@dataclass(eq=False)
class _Wait:
    view: str
    time: Timestamp
    ended: "asyncio.Future[Report]" = field(default_factory=asyncio.Future)
    is_checked: bool = False
    is_nudged: bool = False

    def fail(self, error: Exception) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)


class Waits:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._waits: set[_Wait] = set()
        self._arrived = asyncio.Event()
        self._nudged = -float("inf")
        self._is_sharded = False
        self._polling: asyncio.Task[None] | None = None

    async def reach(self, view: str, time: Timestamp) -> Report:
        """Give the view's report once its rows are right at this time or later. Raises if it has stopped."""
        self._waits.add(wait := _Wait(view, time))
        self._arrived.set()
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll(), name="materializer waits")
        try:
            return await wait.ended
        finally:
            self._waits.remove(wait)

    async def close(self) -> None:
        await cancel(filter(None, [self._polling]))
        for wait in self._waits:
            wait.fail(Refusal(503, "not_reached", "The daemon is stopping.", "Ask again, or ask another."))

    async def _poll(self) -> None:
        pause = _FIRST_PAUSE
        while self._waits:
            pause = _FIRST_PAUSE if self._arrived.is_set() else min(1.3 * pause, _LONGEST_PAUSE)
            self._arrived.clear()
            began, waits = time.monotonic(), list(self._waits)
            try:
                await outlast(self._db, "Waiting for views", self._look, is_transient)
            except Exception as error:  # each request reports it
                for wait in waits:
                    wait.fail(error)
            await asyncio.sleep(rest := min(_REST * (time.monotonic() - began), _LONGEST_PAUSE))
            await set_within(self._arrived, pause - rest)

    async def _look(self) -> None:
        waits = list(self._waits)
        await self._check([wait for wait in waits if not wait.is_checked])
        reports = await self._reports({wait.view for wait in waits})
        for wait in (wait for wait in waits if not wait.ended.done()):
            report = reports.get(wait.view)
            if isinstance(report, MaterializerError):
                wait.fail(report)
            elif report and _has_reached(report, wait.time):
                wait.ended.set_result(report)
            elif report and obstacle_to(report, wait.time):
                wait.fail(stopped(report.status().state))
        unnudged = [wait for wait in waits if not (wait.is_nudged or wait.ended.done())]
        if unnudged and time.monotonic() - self._nudged >= _BETWEEN_NUDGES:
            await bookkeeping(self._db, TICKS).update_one({"_id": NUDGE}, {"$inc": {"count": 1}}, upsert=True)
            self._nudged = time.monotonic()
            if self._is_sharded:
                await nudge_shards(self._db)
            for wait in unnudged:
                wait.is_nudged = True

    async def _check(self, waits: list[_Wait]) -> None:
        if not waits:
            return
        now, self._is_sharded = await present(self._db)
        for wait in waits:
            if wait.time.time > now.time + _FURTHEST_AHEAD:
                next_step = "Pass the write's `operationTime`, in seconds and from this cluster."
                wait.fail(Refusal(400, "bad_parameter", "`after` is in the future.", next_step))
            # The events of a transaction across shards come later than the time that its client is told.
            wait.time, wait.is_checked = max(wait.time, now) if self._is_sharded else wait.time, True

    async def _reports(self, names: set[str]) -> dict[str, Report | MaterializerError]:
        """One view whose records cannot be read fails only its own requests."""
        found: dict[str, Report | MaterializerError] = {}
        with suppress(MaterializerError):  # it comes again when each is read alone
            found |= await read_reports(self._db, sorted(names))
        for name in names - found.keys():
            try:
                found[name] = await read_report(self._db, name)
            except MaterializerError as error:
                found[name] = error
        return found


def stopped(state: str) -> Refusal:
    """It has no words of the view's own error, which are not for users."""
    cause = f"The view is {'in a cycle' if state == 'cycle' else state}, and so does not take in writes."
    return Refusal(409, "view_stopped", cause, "`materializer status` has the cause.")


def _has_reached(report: Report, time: Timestamp) -> bool:
    is_at_work = report.is_current and report.stored["state"] == "ok" and report.stoppage is None
    return is_at_work and report.time is not None and report.time >= time and report.has_seen(time)
