"""Keeping one claimed view current: opening it, doing what is due, and recovering from what fails."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime

import structlog
from bson import Timestamp

from materializer.causes import Cause
from materializer.connections import renew_connection
from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.following import INPUT_ERRORED
from materializer.daemon.rounds.scheduler import Scheduler
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.worker.agenda import Agenda
from materializer.daemon.worker.announcer import Announcer, Report
from materializer.daemon.worker.inbox import Inbox
from materializer.daemon.worker.machine import Event
from materializer.daemon.worker.member import MemberWatch
from materializer.daemon.worker.opening import check_indexes, open_view
from materializer.daemon.worker.publication import Publication
from materializer.daemon.worker.recovery import Recovery
from materializer.daemon.worker.status import ViewStatus, wall_of
from materializer.daemon.worker.stepper import Stepper, Task
from materializer.daemon.worker.turn_taking import TurnTaker
from materializer.engine import Engine
from materializer.feed.cuts import Cut
from materializer.logs import told
from materializer.records.leases import Lease
from storage.values.raw import Wrapped

log = structlog.get_logger()

_MEMBER_PAUSE = 0.5


class ViewMaintainer:
    """All that a worker keeps for a view which can run. It outlasts each claim of the view's lease."""

    def __init__(
        self, host: Host, status: ViewStatus, report: Report, seat: Seat, scheduler: Scheduler
    ) -> None:
        self.inbox, self.turns = Inbox(seat, host.settings), TurnTaker(host, seat, scheduler)
        self.agenda = Agenda(host, seat, self.inbox.backlog, self.turns)
        seat.due, seat.is_slow = self.agenda.own_due, self.agenda.is_slow
        self._host, self._status, self._seat, self._spec = host, status, seat, status.spec
        self._announcer, self._publication = Announcer(host, status, report), Publication()
        self._recovery = Recovery(self._spec, host)
        self._member = MemberWatch(host, status, report, self.agenda.is_heavy)
        self._stepper = Stepper(
            host,
            seat,
            self.inbox,
            self.turns,
            self.agenda,
            self._announcer,
            self._publication,
            self._recovery,
        )
        self._is_reindexed = False

    @property
    def right_at(self) -> Timestamp | None:
        """The latest cut at which the rows are known to be right. A current worker is right at the feed's."""
        return self._stepper.right_at

    @property
    def waiting_since(self) -> datetime | None:
        is_torn = self._stepper.lease is not None and self._stepper.lease.is_torn
        walls = (each.wall for each in (self.inbox.in_flight, self.inbox.backlog) if each and not is_torn)
        return next(walls, None) or (wall_of(self.right_at) if self.right_at else None)

    def fix_time(self) -> None:
        """Note the last cut at which the view was current."""
        second, cut = self._seat.expiry, self._host.feed.cut
        self._stepper.advance(cut if second > cut.time else Timestamp(max(int(second) - 1, 0), 1))

    def receive(self, cut: Cut, collection: str, ids: set[Wrapped], rerun: Cause | None) -> None:
        self.agenda.has_news = True
        self.inbox.add(self._host.clock.now(), cut, collection, ids, rerun)

    def rouse(self) -> None:
        """Look at the views that it is tied to, as something has become of one."""
        self.agenda.rouse()
        self.retry(INPUT_ERRORED)

    def ask(self, request: Timestamp | None) -> bool:
        """Take a refresh request. Gives whether it is a new one."""
        agenda = self.agenda
        if request is None or request == agenda.request:
            return False
        agenda.request, agenda.is_urgent, agenda.has_news = request, True, True
        return True

    def retry(self, code: str) -> None:
        """Try again soon if the view's error has this code, because its cause may be gone."""
        self.agenda.has_news |= self._status.error is not None and self._status.error.code == code

    def distrust(self) -> None:
        """Demand a rebuild, because events were lost."""
        self.inbox.backlog.demand_rebuild("history_lost")

    def saw_indexes_change(self) -> None:
        self._is_reindexed = self.agenda.has_news = True

    def close(self) -> None:
        self.turns.leave()
        self.inbox.backlog.close()

    def due(self) -> float:
        """When, on the daemon's clock, there is next something to do."""
        agenda, engine = self.agenda, self.agenda.engine
        if engine is None:
            return agenda.due()
        may_rest = agenda.roused is not None and not (self.inbox.backlog or self.turns.is_trailing)
        if self._is_reindexed or (may_rest and not agenda.is_urgent):
            return -math.inf
        chore = engine.target.next_chore()
        return min(agenda.due(), math.inf if chore is None else chore)

    async def open(self, lease: Lease, catch_up: Callable[[Timestamp, Timestamp], Awaitable[None]]) -> Event:
        # Another daemon's cut may lie inside one of ours, and have had a document that ours did not.
        last = self._stepper.lease
        if last is None or (lease.run, lease.time) != (last.run, last.time):
            self._stepper.since = None
        self._stepper.lease = lease
        self.agenda.engine, self.agenda.has_news, self._is_reindexed = None, False, False
        return await self._attempt(self._open(lease, catch_up)) or Event.OPENED

    async def step(self, plain_inputs: Sequence[Spec], may_begin: Callable[[], bool]) -> Event | None:
        """Do what is due, and return None if the worker is still behind."""
        engine, state = self.agenda.engine, self._status.state
        assert engine is not None
        if failure := await self._attempt(self._do_what_is_due(engine, plain_inputs, may_begin)):
            return failure
        self._announcer.report(has_new_state=state != self._status.state)
        return await self._attempt(self._rest_if_idle(engine))

    async def _attempt(self, work: Awaitable[Event | None]) -> Event | None:
        began, cut, request = time.monotonic(), self._host.feed.cut, self.agenda.request
        try:
            return await work
        except Exception as error:
            self.inbox.put_back()
            self.turns.leave()
            event = self._recover(error, time.monotonic() - began)
            if event is Event.ERRORED:
                self._status.tried, self._status.answered = cut, request
            await renew_connection(self._host.db.client, error)
            return event

    async def _open(self, lease: Lease, catch_up: Callable[[Timestamp, Timestamp], Awaitable[None]]) -> None:
        host, agenda, stepper, backlog = self._host, self.agenda, self._stepper, self.inbox.backlog
        await host.feed.fresh_cut()  # not older than any commit that the lease records
        async with host.opening:
            engine, cause = await open_view(
                host, self._spec, lease, self._recovery, self._seat, is_asked=self._is_asked(lease)
            )
            await self._publication.opened(engine, cause)
        backlog.may_spill = engine.taken_in_parts
        for collection in backlog.spilled.keys() - backlog.may_spill:
            backlog.give_up_on(collection)
        if cause is not None:
            stepper.since, stepper.is_upgrading = None, cause == "server_changed"
            agenda.rebuild_now(cause)
        elif lease.time is not None:
            if stepper.since is None and not backlog.rebuild:
                await catch_up(lease.time, host.feed.cut)
                agenda.schedule.resumed(host.feed.cut.time - (lease.checkpoint["rebuilt"] or lease.time).time)
                stepper.since = lease.time
            elif stepper.since is not None:
                stepper.since = max(stepper.since, lease.time)
            stepper.must_move_on |= self._needs_a_new_cut(engine)
            self._status.answered = lease.request if lease.right_at else self._status.answered
        agenda.engine, agenda.is_urgent, agenda.has_news = engine, True, True
        self._announcer.opened(engine, rebuilds=cause is not None)

    def _needs_a_new_cut(self, engine: Engine) -> bool:
        """Whether work that an earlier claim left cannot go on at the lease's time."""
        if engine.state is not None and engine.state.first_waiting_node is not None:
            return True  # that time is older than the tables', and the clock must not go back
        # Only a new turn tells where to read the followed views, or brings the view's group along.
        lacks_input_times = bool(self._spec.follows) and not engine.plan.reads_the_past
        return lacks_input_times or (self._seat.has_joined and not engine.is_bound_to_its_cut)

    async def _do_what_is_due(
        self, engine: Engine, plain_inputs: Sequence[Spec], may_begin: Callable[[], bool]
    ) -> Event | None:
        host, agenda, turns = self._host, self.agenda, self.turns
        if host.asks_for_places and engine.target.placement.options != host.place(self._spec.view).options:
            return Event.INTERRUPTED
        if self._is_reindexed:
            self._is_reindexed = False
            await check_indexes(engine)
        if self._is_asked(engine.lease) and engine.plan.fallbacks.are_costly and not self._recovery.learnt:
            return Event.INTERRUPTED  # opening plans it anew, without them
        refresh = await self._note_requests_and_timers(engine)
        has_work = agenda.has_work(engine)
        if not has_work:
            agenda.is_urgent = turns.is_searching and turns.is_trailing
            host.troubles.succeeded("run", self._spec.name)
        if (has_work or turns.is_trailing or self._seat.turns) and agenda.due(news=True) <= host.clock.now():
            task = Task(engine, plain_inputs, refresh, lambda: may_begin() and not self._is_reindexed)
            if turns.meeting or await self._member.is_ready():
                await self._member.during(self._stepper.step(task))
            else:
                agenda.schedule.hold_until(host.clock.now() + _MEMBER_PAUSE)
        elif (chore := engine.target.next_chore()) is not None and chore <= host.clock.now():
            async with host.slots.take(slow=True):
                await engine.target.do_chore(host.transactions([self._spec.name]).commit)
        return None

    async def _note_requests_and_timers(self, engine: Engine) -> Timestamp | None:
        """Put on the agenda what no change has brought. Gives the request that a rebuild would answer."""
        host, agenda, refresh = self._host, self.agenda, engine.lease.request
        if self._is_asked(engine.lease):
            refresh = agenda.request  # one that comes later may be past the cut, and needs its own rebuild
            agenda.rebuild_now("requested")
            cut = await host.feed.fresh_cut()
            self._seat.give_up_turns(before=min(cut, refresh or cut))
        elif host.clock.now() >= agenda.schedule.next_change and not (engine.has_work or agenda.is_overdue):
            await host.feed.fresh_cut()
            agenda.expect_next_change(engine)
        if agenda.is_refresh_due and not engine.has_work:
            agenda.is_urgent = True
            if not engine.plan.periodic:
                agenda.rebuild_now("refresh_every")
        agenda.is_urgent |= agenda.is_overdue
        return refresh

    async def _rest_if_idle(self, engine: Engine) -> Event | None:
        agenda, turns, backlog = self.agenda, self.turns, self.inbox.backlog
        if not (turns.is_trailing or backlog):
            await turns.hear_from_inputs()
        agenda.is_urgent |= self._is_asked(engine.lease) or agenda.has_urgent_work(engine)
        if turns.is_trailing:
            agenda.is_urgent |= turns.is_searching
            agenda.rouse()
            return None
        agenda.roused = None
        is_busy = backlog or agenda.is_urgent or agenda.schedule.failures or self._seat.turns
        return None if is_busy or self._stepper.since is None else Event.CAUGHT_UP

    def _recover(self, error: Exception, took: float) -> Event:
        agenda, now = self.agenda, self._host.clock.now()
        remedy = self._recovery.remedy(error, agenda.engine)
        agenda.engine, agenda.is_urgent = None, True
        self._stepper.must_move_on = remedy is None or remedy.moves_on
        if remedy is None:
            self._announcer.errored(error)
            self._seat.has_failed = True
            agenda.schedule.failed(now, took)
            return Event.ERRORED
        log.info("run_gave_way", view=self._spec.name, error=told(error))
        if remedy.rebuild:
            self.inbox.backlog.demand_rebuild(remedy.rebuild)
        if remedy.pause is not None:
            agenda.schedule.hold_until(now + remedy.pause)
        agenda.has_news = True
        return Event.INTERRUPTED

    def _is_asked(self, lease: Lease) -> bool:
        return self.agenda.request not in (None, lease.request)
