"""Running the `Keeper` of a view with `into` beside its worker, and telling the status what comes of it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import structlog
from bson import Timestamp
from pymongo.errors import PyMongoError

from materializer.daemon.budget import Budget
from materializer.daemon.host import Host
from materializer.daemon.routing.past_changes import changed_between
from materializer.daemon.worker.announcer import Report
from materializer.daemon.worker.failures import as_view_error
from materializer.daemon.worker.status import FieldsStatus, ViewStatus
from materializer.databases import sibling
from materializer.errors import ViewError
from materializer.feed.cuts import Cut
from materializer.into import Keeper, NotWritten, Standing, Surroundings
from materializer.logs import told
from materializer.records.leases import Lease, LeaseLost
from materializer.tasks import set_within
from storage.server.driver import Document
from storage.server.faults import Fault, fault_of, is_from_the_driver

log = structlog.get_logger()

_LOOK_AGAIN = 1.0
_RETRY_REFUSED = 60.0
"""Seconds. A document can refuse because of another one, as under a unique index, and then has no event."""


class FieldKeeping:
    """Lasts as long as its worker. It works only while `standing` gives the state of an open view."""

    def __init__(
        self, host: Host, status: ViewStatus, standing: Callable[[], Standing | None], report: Report
    ) -> None:
        view, owned, database = status.spec.view, status.spec.plan.into, status.spec.source_database
        assert owned is not None
        around = Surroundings(
            host.db,
            sibling(host.db, database),
            host.feed,
            partial(changed_between, host),
            host.settings.max_ids_in_a_pass,
        )
        self._keeper = Keeper(view, replace(owned, database=database), around)
        self.collections = frozenset(self._keeper.watches)
        """Those whose changes the feed has to bring."""
        self._host, self._status, self._standing, self._report = host, status, standing, report
        self._wake, self._budget = asyncio.Event(), Budget(host.settings.max_load, host.clock)
        self._next_retry = host.clock.now() + _RETRY_REFUSED
        self._error: ViewError | None = None
        self._tried: Timestamp | None = None
        """The cut of the last try, if that ended in the error."""
        status.fields = self._told()

    def receive(self, cut: Cut) -> None:
        if self._keeper.receive(cut):
            self._wake.set()

    def saw_catalog_change(self, cut: Cut) -> None:
        self._keeper.saw_catalog_change(cut)
        self._wake.set()

    def wake(self) -> None:
        self._wake.set()

    def entry(self, lease: Lease, cut: Timestamp) -> Document:
        """Give the view's entry in the heartbeat that has this cut. Its `time` is None for that cut."""
        keeper, is_told = self._keeper, self._told() == self._status.fields
        return {
            "view": lease.view,
            "term": keeper.term,
            "time": None if keeper.position >= cut else keeper.position,
            "since": keeper.oldest and keeper.oldest.wall,
            "busy": keeper.is_busy(lease) or self._error is not None or not is_told,
            "tried": (self._tried or (keeper.refusals.tried if keeper.is_saved else None))
            if is_told
            else None,
        }

    async def serve(self) -> None:
        host, name = self._host, self._status.spec.name
        while True:
            self._wake.clear()
            cut = host.feed.cut
            try:
                has_worked = await self._work()
            except Exception as error:
                pause = self._recover(error, cut)
                self._publish()
                await asyncio.sleep(pause)
                continue
            if has_worked or self._keeper.oldest is None:
                host.troubles.succeeded("into", name)
                self._error = self._tried = None
            self._publish()
            if has_worked:
                self._report(at_once=False)
            else:
                await set_within(self._wake, _LOOK_AGAIN)

    async def close(self) -> None:
        """Store the position, since the heartbeat is about to lose it."""
        try:
            await self._keeper.save()
        except (PyMongoError, LeaseLost) as error:  # a successor then goes on from an earlier time
            log.info("position_not_stored", view=self._status.spec.name, error=told(error))

    async def _work(self) -> bool:
        """Do what is due of the changes, and a piece of a pass. Gives whether there was anything to do."""
        host, keeper, clock = self._host, self._keeper, self._host.clock
        if (standing := self._standing()) is None:
            return False
        has_worked = await keeper.prepare(standing)
        self._publish()
        if clock.now() >= self._next_retry:
            keeper.refusals.make_due()
            self._next_retry = clock.now() + _RETRY_REFUSED
        pause = self._budget.next_start - clock.now()
        duties = (
            (keeper.has_refusals_to_try, keeper.try_refusals),
            (keeper.has_changes, keeper.follow_changes),
        )
        if pause > 0 and any(is_due(standing) for is_due, _ in duties) and not keeper.has_pass(standing):
            await clock.sleep(pause)
        for is_due, work in duties:
            if (standing := self._standing()) and is_due(standing):
                began, has_worked = clock.now(), True
                await work(standing)
                self._budget.spend(clock.now() - began, self._status.spec.view.max_delay)
        if (standing := self._standing()) and keeper.has_pass(standing):
            async with host.slots.take(slow=True):
                if (standing := self._standing()) and keeper.has_pass(standing):
                    await keeper.go_on_with_pass(standing)
            has_worked = True
        return has_worked

    def _recover(self, error: Exception, cut: Timestamp) -> float:
        """Give the seconds to wait before the next try."""
        name = self._status.spec.name
        if isinstance(error, LeaseLost):  # the worker hears of that too
            return _LOOK_AGAIN / 10
        is_lasting = fault_of(error) in (Fault.UNAUTHORIZED, Fault.OF_THE_VIEW, Fault.TOO_LARGE)
        if isinstance(error, NotWritten) or (is_from_the_driver(error) and not is_lasting):
            return self._host.troubles.failed("into", error, name)
        self._error, self._tried = as_view_error(name, error), cut
        return _LOOK_AGAIN

    def _told(self) -> FieldsStatus:
        keeper, refusals = self._keeper, self._keeper.refusals
        error = self._error or refusals.error
        return FieldsStatus(
            keeper.progress,
            None if error is None else str(error),
            None if error is None else error.code,
            refusals.skipped,
            sorted(refusals.stopped_tenants),
        )

    def _publish(self) -> None:
        status = self._status
        before, status.fields = status.fields, self._told()
        if (code := status.fields.error_code) and status.fields.error != before.error:
            log.error(
                "view_errored", view=status.spec.name, code=code, next_step="See `materializer status`."
            )
            self._host.metrics.failures.labels(status.spec.name, code).inc()
        if status.fields != before:
            self._report(at_once=status.fields.state != before.state)
