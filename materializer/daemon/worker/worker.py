"""Doing what each phase of `machine.py` asks, and turning the outcome into its next event."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Set
from datetime import datetime
from functools import partial
from typing import Protocol

import structlog
from bson import Timestamp

from materializer.causes import Cause
from materializer.daemon.budget import Budget
from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.scheduler import Scheduler
from materializer.daemon.rounds.seat import Seat, Seats
from materializer.daemon.routing.catch_up import CatchUp
from materializer.daemon.worker.field_keeping import FieldKeeping
from materializer.daemon.worker.machine import Action, Event, Phase, transition
from materializer.daemon.worker.maintainer import ViewMaintainer
from materializer.daemon.worker.opening import clean_up
from materializer.daemon.worker.status import ViewStatus, wall_of
from materializer.errors import ViewError
from materializer.feed.cuts import Cut
from materializer.into import Standing
from materializer.records.leases import Lease, claim, release
from materializer.tasks import cancel, first_of, set_within
from storage.errors import Overtaken
from storage.log import tombstones_of
from storage.server.driver import Document
from storage.server.faults import is_from_the_driver
from storage.values.raw import Wrapped

log = structlog.get_logger()

_ASK_AGAIN = 1.0
"""Seconds between claims of a view that another daemon holds. Its release also wakes the worker."""
_OPEN = (Phase.BEHIND, Phase.CURRENT)


class Neighbours(Seats, Protocol):
    """What a worker needs of the rest of the daemon."""

    catch_up: CatchUp

    @property
    def specs(self) -> Mapping[str, Spec]: ...

    def report(self, worker: "Worker", *, at_once: bool) -> None: ...


class Worker:
    """Lasts as long as one definition of a view, and one plan for it, stay with one daemon."""

    def __init__(self, host: Host, spec: Spec, neighbours: Neighbours, scheduler: Scheduler) -> None:
        self.spec = spec
        self.phase = Phase.UNCLAIMED
        self.status = ViewStatus(spec, spec.planned, spec.placement, spec.problem)
        self._host, self._neighbours, self._scheduler = host, neighbours, scheduler
        self._wake = asyncio.Event()
        self.seat = Seat(
            spec, neighbours, Budget(host.settings.max_load, host.clock), self._rouse, self._wake
        )
        self.maintainer = (
            ViewMaintainer(host, self.status, self._report, self.seat, scheduler) if spec.runs else None
        )
        self.fields = (
            FieldKeeping(host, self.status, self._standing, self._report)
            if spec.runs and spec.plan.into
            else None
        )
        self._work: asyncio.Task[None] | None = None
        self._born = host.feed.wall

    @property
    def lease(self) -> Lease | None:
        return self.seat.lease

    @property
    def is_stopping(self) -> bool:
        return self.phase is Phase.STOPPING

    @property
    def is_busy(self) -> bool:
        """Whether its status is about to change."""
        if self.phase is Phase.FAILED:
            return bool(self.maintainer and self.maintainer.agenda.has_news)
        return self.phase is not Phase.CURRENT

    def behind(self) -> Document | None:
        """Give the view's entry in the heartbeat, or None if it is current at the feed's cut."""
        maintainer = self.maintainer if self.maintainer and not self.spec.plan.has_no_events else None
        if maintainer and self.phase is Phase.CURRENT and not self.seat.is_current(self._host.feed.cut):
            self._rouse()
        if maintainer and self.phase is Phase.CURRENT:
            return None
        time = maintainer and maintainer.right_at
        return {
            "view": self.spec.name,
            "time": time,
            "since": self._behind_since(maintainer),
            "busy": self.is_busy,
        }

    def receive(self, cut: Cut, collection: str, ids: set[Wrapped], rerun: Cause | None) -> None:
        assert self.maintainer is not None
        if (ids := self.maintainer.inbox.unread(cut, collection, ids)) or rerun:
            self._on(Event.CHANGED)
            self.maintainer.receive(cut, collection, ids, rerun)

    def ask(self, request: Timestamp | None) -> None:
        """Tell it of the latest refresh request, if there has been one."""
        if self.maintainer and self.maintainer.ask(request):
            self._on(Event.CHANGED)

    def saw_indexes_change(self, collections: Set[str]) -> None:
        if self.maintainer and collections & {self.spec.view.target, tombstones_of(self.spec.view.target)}:
            self.maintainer.saw_indexes_change()
            self._wake.set()

    def wake(self) -> None:
        self._wake.set()

    def saw_lease(self, document: Document | None) -> None:
        if self.lease and (document is None or document["term"] > self.lease.term):
            self._on(Event.LEASE_LOST)
        self._wake.set()

    def reopen(self) -> None:
        """Claim the view and open its target again, after the step in flight."""
        self._on(Event.INTERRUPTED)

    def retire(self, *, abort: bool) -> None:
        """Take no new step. With `abort`, the one in flight does not commit either."""
        self._on(Event.ABORT if abort else Event.STOP)

    async def live(self, predecessor: "asyncio.Task[None] | None") -> None:
        if predecessor is not None:
            await asyncio.wait([predecessor])
        if self.is_stopping:
            return
        self._work = asyncio.create_task(self._serve(), name=f"materializer view {self.spec.name}")
        tasks = [self._work]
        if self.fields:
            tasks.append(asyncio.create_task(self.fields.serve(), name=f"materializer into {self.spec.name}"))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(tasks)
            if self.maintainer:
                self.maintainer.close()
        for task in tasks:
            if not task.cancelled():
                task.result()
        if self.fields:
            await self.fields.close()
        await self._release()

    def _on(self, event: Event) -> None:
        before, (self.phase, actions) = self.phase, transition(self.phase, event)
        self._wake.set()
        if Action.FIX_TIME in actions and self.maintainer:
            self.maintainer.fix_time()
        if self.phase is not before:
            self._tell_the_rounds(before)
        if Action.CANCEL_STEP in actions:
            if self.lease:  # on Python 3.11 the driver can swallow a cancellation
                self.lease.revoked = True
            if self._work:
                self._work.cancel()
        if Action.REPORT in actions:
            self._report(at_once=True)

    def _tell_the_rounds(self, before: Phase) -> None:
        """A view is current only while those that it follows are, and gets turns only while it can step."""
        seat = self.seat
        seat.is_resting = False
        if self.phase is Phase.CURRENT:
            seat.come_to_rest()
        if Phase.CURRENT in (before, self.phase):
            for follower in seat.followers:
                follower.rouse()
        seat.engine = self.maintainer.agenda.engine if self.maintainer and self.phase in _OPEN else None
        if before is Phase.OPENING:
            seat.written_at = None
        self._scheduler.poke()

    def _rouse(self) -> None:
        if self.maintainer:
            self._on(Event.CHANGED)
            self.maintainer.rouse()

    async def _serve(self) -> None:
        duties: dict[Phase, Callable[[], Awaitable[None]]] = {
            Phase.UNCLAIMED: self._claim,
            Phase.OPENING: self._open,
            Phase.BEHIND: self._step,
            Phase.CURRENT: self._rest,
            Phase.FAILED: self._rest,
        }
        while not self.is_stopping:
            self._wake.clear()
            if self.fields:
                self.fields.wake()
            if self.maintainer and self.phase not in _OPEN:
                self.maintainer.turns.leave()
            try:
                await duties[self.phase]()
            except Exception as error:
                if not (is_from_the_driver(error) or isinstance(error, Overtaken | ViewError)):
                    raise
                pause = self._host.troubles.failed("claim", error, self.spec.name)
                self._on(Event.INTERRUPTED)
                self._wake.clear()
                await set_within(self._wake, _ASK_AGAIN if isinstance(error, ViewError) else pause)

    async def _claim(self) -> None:
        host = self._host
        if self.maintainer and not await self._is_time(self.maintainer.agenda.schedule.not_before):
            return
        await host.feed.fresh_cut()
        self.seat.lease = None
        async with host.opening:
            if self.is_stopping:
                return
            digest = self.spec.declared.digest if self.spec.declared else ""
            self.seat.lease = await claim(
                host.db, self.spec.name, digest, host.id, host.next_claim(), host.feed.cut
            )
        if self.spec.declared is not None or self.lease is None:  # else the clean-up is still to come
            host.troubles.succeeded("claim", self.spec.name)
        if self.lease is None:
            await set_within(self._wake, _ASK_AGAIN)
        else:
            log.debug("view_claimed", view=self.spec.name, term=self.lease.term)
            self._on(Event.CLAIMED)

    async def _open(self) -> None:
        assert self.lease is not None
        if self.spec.declared is None:
            async with self._host.opening:
                await clean_up(self._host, self.lease)
            log.info("view_removed", view=self.spec.name)
            self._on(Event.STOP)
        elif self.maintainer is None:
            if self.status.error is not None:
                log.error("view_errored", view=self.spec.name, error=str(self.status.error))
            self._on(Event.CANNOT_RUN)
        else:
            self._on(await self.maintainer.open(self.lease, partial(self._neighbours.catch_up.replay, self)))

    async def _step(self) -> None:
        maintainer = self.maintainer
        assert maintainer is not None
        if not await self._is_time(maintainer.due()):
            return
        inputs = [spec for name in self.status.plain_inputs if (spec := self._neighbours.specs.get(name))]
        if event := await maintainer.step(inputs, lambda: self.phase is Phase.BEHIND):
            self._on(event)

    async def _rest(self) -> None:
        if await self._is_time(self.maintainer.due() if self.maintainer else math.inf):
            self._on(Event.DUE)

    async def _release(self) -> None:
        """Release the lease. Until then the heartbeat must list the view, or it would count as current."""
        host, name = self._host, self.spec.name
        time = self.maintainer.right_at if self.maintainer and not self.spec.plan.has_no_events else None
        await host.troubles.persist(
            "release", partial(release, host.db, name, host.id, self.lease, time), name
        )

    async def _is_time(self, due: float) -> bool:
        """Whether work is due. If it is not, sleep until it is or until something happens."""
        left = due - self._host.clock.now()
        if left == math.inf:
            await self._wake.wait()
        elif left > 0:
            await first_of(self._wake.wait(), self._host.clock.sleep(left))
        return left <= 0

    def _standing(self) -> Standing | None:
        """Tell the keeper of the fields how the rows stand, or give None unless the view is open."""
        engine, cut = self.maintainer.agenda.engine if self.maintainer else None, self._host.feed.cut
        if self.maintainer is None or engine is None or self.phase not in _OPEN:
            return None
        right_at = cut if self.seat.is_current(cut) else self.maintainer.right_at
        return Standing(
            engine.lease, engine.target.form, None if engine.lease.is_torn else right_at, self.seat.written_at
        )

    def _behind_since(self, maintainer: ViewMaintainer | None) -> datetime | None:
        time = self.lease.time if self.lease else None
        return (maintainer and maintainer.waiting_since) or (wall_of(time) if time else self._born)

    def _report(self, *, at_once: bool) -> None:
        self._neighbours.report(self, at_once=at_once)
