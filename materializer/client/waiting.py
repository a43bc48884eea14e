"""Waiting until views hold what was written, or have been rebuilt."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from bson import Timestamp
from pymongo import ReturnDocument
from pymongo.errors import OperationFailure

from materializer.client.patience import Patience
from materializer.client.present import present
from materializer.client.reports import Report, read_report, read_reports, unknown
from materializer.errors import ViewError
from materializer.feed.shards import nudge_shards
from materializer.records import NUDGE, REQUESTS, TICKS, VIEWS
from materializer.views.declared import digest_of
from materializer.views.status import Status
from storage.server.driver import Database, Document, bookkeeping, resolved
from storage.server.faults import is_forbidden

_NUDGE_AGAIN = 1.5
_MOST_THAWS = 100

Until = Literal["all", "settled", "first"]


@dataclass(frozen=True)
class Outcome:
    """How one view's refresh ended: its status, and the error if it failed."""

    name: str
    status: Status | None
    error: ViewError | None = None

    @property
    def ok(self) -> bool:
        return self.error is None


class Waiter:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._may_write = True
        self._sharded = False

    async def wait(
        self,
        name: str,
        after: Timestamp | None,
        patience: Patience,
        on_status: Callable[[Status], None] | None,
    ) -> Status:
        async def attempt() -> Report:
            report = await self._wait(name, after, patience, on_status, {})
            return await self._with_fields(report, patience, on_status)

        return (await patience.persist(name, attempt)).status()

    async def refresh(
        self,
        names: Sequence[str],
        until: Until,
        patience: Patience,
        on_status: Callable[[Status], None] | None,
        thaws: Mapping[str, Document],
        *,
        lose_history: bool,
    ) -> list[Outcome]:
        """`thaws` has what to thaw, by the name of the view."""

        def request(name: str) -> Awaitable[Timestamp]:
            return self.request_rerun(name, thaws.get(name), lose_history=lose_history)

        asked: dict[str, Timestamp] = {}
        return await patience.persist(
            ", ".join(names), lambda: self._refresh(names, until, patience, on_status, asked, request)
        )

    async def _refresh(
        self,
        names: Sequence[str],
        until: Until,
        patience: Patience,
        on_status: Callable[[Status], None] | None,
        asked: dict[str, Timestamp],
        request: Callable[[str], Awaitable[Timestamp]],
    ) -> list[Outcome]:
        outcomes: dict[str, Outcome] = {}
        for name in dict.fromkeys(names):
            try:
                await read_report(self._db, name)
                asked[name] = asked.get(name) or await request(name)
            except ViewError as error:
                outcomes[name] = Outcome(name, None, error)
        await self._nudge()
        while True:
            waiting = [name for name in asked if name not in outcomes]
            reports = await read_reports(self._db, waiting)
            outcomes |= {name: end for name in waiting if (end := _ended(name, reports.get(name), asked))}
            for name in waiting:
                if name in outcomes and outcomes[name].ok and "into" in reports[name].stored:
                    outcomes[name] = await self._outcome_with_fields(reports.pop(name), patience, on_status)
            if on_status:
                for status in (report.status() for report in reports.values()):
                    if status.state != "ok" or status.name in outcomes:
                        on_status(status)
            for outcome in outcomes.values():
                if until == "first":
                    return [outcome]
                if until == "all" and outcome.error:
                    raise outcome.error
            late = next((name for name in waiting if name not in outcomes), None)
            if late is None:
                return [outcomes[name] for name in names]
            await patience.pause(late, reports.get(late))

    async def request_rerun(
        self, name: str, thaw: Document | None = None, *, lose_history: bool = False
    ) -> Timestamp:
        times = {field: {"$type": "timestamp"} for field in ["at", *["lose_history"] * lose_history]}
        pushed = {"$push": {"thaws": {"$each": [thaw], "$slice": -_MOST_THAWS}}} if thaw else {}
        request = await resolved(
            bookkeeping(self._db, REQUESTS).find_one_and_update(
                {"_id": name},
                {"$currentDate": times, **pushed},
                upsert=True,
                return_document=ReturnDocument.AFTER,
            )
        )
        at: Timestamp = request["at"]
        return at

    async def _wait(
        self,
        name: str,
        after: Timestamp | None,
        patience: Patience,
        on_status: Callable[[Status], None] | None,
        done: dict[str, Timestamp | None],
    ) -> Report:
        """Wait for a view and its inputs. `done` has those that are seen to, with the times they reached."""
        is_input = bool(done)
        done[name] = None
        now = await self._now()
        # The events of a transaction across shards come later than the time that its client is told.
        goal = wanted = now if after is None else max(after, now) if self._sharded else after
        nudged = -math.inf
        if goal >= now:  # an earlier time may well have been reported already
            nudged = time.monotonic()
            await self._nudge(name)
        asked = await self._request_by(name, wanted)
        rerun_requested, followed = False, set[str]()
        report: Report | None = None
        while True:
            report = await self._latest(name, report)
            if is_input and report.is_paused:  # it counts as the collection that it is
                return report
            if on_status:
                on_status(report.status())
            waits_for_group = report.stoppage is not None and report.stoppage.is_of_a_group
            if error := _error_of(report, wanted):
                raise error
            if waits_for_group and (error := _error_of_stoppage(report, wanted)):
                raise error
            inputs = set(report.stored["inputs"]) - followed if report.is_current else set()
            if inputs and report.stored["state"] != "cycle":
                for upstream in sorted(inputs):
                    if upstream not in done:
                        await self._wait_for_input(upstream, goal, patience, on_status, done)
                followed |= inputs
                # It has an input that it follows as soon as it has that one's time. Any other, it has
                # only after the commits that brought that one up to date.
                times = [done[each] if each in report.followed else None for each in inputs]
                wanted = await self._now() if None in times else max(wanted, *filter(None, times))
                await self._nudge(name)
                continue
            if report.is_current and report.stored["state"] == "ok" and not waits_for_group:
                reached = report.time is not None and report.time >= wanted and report.has_seen(wanted)
                if reached and (asked is None or report.has_answered(asked)):
                    return report
                if report.stored["blind"] and self._may_write and not rerun_requested:
                    rerun_requested = bool(await self.request_rerun(name))
            # An idle view with a source database moves on promptly only for a while after a nudge.
            if nudged == -math.inf or (report.is_idle and time.monotonic() > nudged + _NUDGE_AGAIN):
                nudged = time.monotonic()
                await self._nudge(name)
            await patience.pause(name, report)

    async def _wait_for_input(
        self,
        name: str,
        after: Timestamp,
        patience: Patience,
        on_status: Callable[[Status], None] | None,
        done: dict[str, Timestamp | None],
    ) -> None:
        try:
            report = await self._wait(name, after, patience, on_status, done)
            done[name] = None if report.is_paused else report.time
        except ViewError as error:
            if error.code != "unknown_view":  # the target of a removed one is any collection
                raise

    async def _with_fields(
        self, report: Report, patience: Patience, on_status: Callable[[Status], None] | None
    ) -> Report:
        """Once a view's rows are as wanted, wait until the documents of its `into` have their values."""
        if "into" not in report.stored:
            return report
        now = await self._now()  # later than the commits of those rows
        nudged = -math.inf
        while True:
            if nudged == -math.inf or (report.is_idle and time.monotonic() > nudged + _NUDGE_AGAIN):
                nudged = time.monotonic()
                await self._nudge(report.name)
            report = await read_report(self._db, report.name)
            if on_status:
                on_status(report.status())
            if report.has_fields_through(now) or (report.is_current and "into" not in report.stored):
                return report
            if error := obstacle_to(report, now) or report.error_of_fields(now):
                raise error
            await patience.pause(report.name, report)

    async def _outcome_with_fields(
        self, report: Report, patience: Patience, on_status: Callable[[Status], None] | None
    ) -> Outcome:
        try:
            return Outcome(report.name, (await self._with_fields(report, patience, on_status)).status())
        except ViewError as error:
            latest = (await read_reports(self._db, [report.name])).get(report.name)
            return Outcome(report.name, latest.status() if latest else None, error)

    async def _request_by(self, name: str, time: Timestamp) -> Timestamp | None:
        """Give the request that must be answered first. After a reset, readers get no `as_of` until it is."""
        earlier = {"_id": {"$eq": name}, "at": {"$lte": time}}
        request = await resolved(bookkeeping(self._db, REQUESTS).find_one(earlier))
        return request["at"] if request else None

    async def _latest(self, name: str, earlier: Report | None) -> Report:
        """Read the definition outside the snapshot, which may lack one that was just written with w=1."""
        if earlier is not None and earlier.is_current:
            return await read_report(self._db, name)
        definition = await resolved(bookkeeping(self._db, VIEWS).find_one({"_id": {"$eq": name}}))
        if definition is None:
            raise unknown(name)
        report = await read_report(self._db, name)
        if digest_of(report.definition) == digest_of(definition):
            return report
        return replace(report, definition=definition)

    async def _now(self) -> Timestamp:
        now, self._sharded = await present(self._db)
        return now

    async def _nudge(self, view: str | None = None) -> None:
        """Makes daemons report at once. Without the right to write, waiting takes up to a tick longer."""
        if not self._may_write:
            return
        try:
            tick = {"_id": NUDGE if view is None else f"{NUDGE}/{view}"}
            change = {"$currentDate": {"at": True}, "$inc": {"count": 1}}
            await resolved(bookkeeping(self._db, TICKS).update_one(tick, change, upsert=True))
            if self._sharded:
                await nudge_shards(self._db)
        except OperationFailure as error:
            if not is_forbidden(error):
                raise
            self._may_write = False


def obstacle_to(report: Report, time: Timestamp) -> ViewError | None:
    """Why a view will not reach this time until someone acts, if it will not."""
    return _error_of(report, time) or _error_of_stoppage(report, time)


def _error_of(report: Report, time: Timestamp) -> ViewError | None:
    if report.is_paused:
        return ViewError(f"The view {report.name!r} is paused.", "Resume it.", code="paused")
    if report.is_current and "error" in report.stored and report.has_settled(time):
        return _stored_error(report)
    return None


def _stored_error(report: Report) -> ViewError:
    return ViewError(f"The view {report.name!r} is {report.failure}", code=report.stored["error_code"])


def _error_of_stoppage(report: Report, time: Timestamp) -> ViewError | None:
    """The error for another view that holds this one up, unless the daemon may be about to clear it."""
    stoppage = report.stoppage
    if stoppage is None or not (report.is_current and report.has_seen(time)):
        return None
    if not (stoppage.at_fault.is_paused or stoppage.at_fault.has_settled(time)):
        return None
    error = stoppage.error(report)
    return ViewError(f"The view {report.name!r} is held up. {error}", code=error.code)


def _ended(name: str, report: Report | None, asked: Mapping[str, Timestamp]) -> Outcome | None:
    if report is None:
        return Outcome(name, None, unknown(name))
    answered = report.has_answered(asked[name])
    if answered and report.stored["state"] == "ok":
        return Outcome(name, report.status())
    error = _stored_error(report) if answered and "error" in report.stored else _error_of(report, asked[name])
    if error is None and report.stoppage:  # a later request of the same call may clear it
        error = _error_of_stoppage(report, max(asked.values()))
    return Outcome(name, report.status(), error) if error else None
