"""Keeping one claimed view current: when it has work, and the steps that do it."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence, Set
from datetime import UTC, datetime

import structlog
from bson import Timestamp

from materializer.causes import PLANNED, Cause
from materializer.connections import renew_connection
from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.following import INPUT_ERRORED
from materializer.daemon.rounds.scheduler import Scheduler
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.rounds.turn import Turn
from materializer.daemon.worker.announcer import Announcer, Report
from materializer.daemon.worker.inbox import Inbox
from materializer.daemon.worker.inputs import are_finished
from materializer.daemon.worker.machine import Event
from materializer.daemon.worker.opening import check_indexes, open_view
from materializer.daemon.worker.publication import Publication
from materializer.daemon.worker.recovery import Recovery
from materializer.daemon.worker.schedule import Schedule
from materializer.daemon.worker.status import ViewStatus, wall_of
from materializer.daemon.worker.turn_taking import TurnTaker
from materializer.engine import Engine, StepRequest
from materializer.feed.cuts import Cut
from materializer.feed.snapshots import MANY
from materializer.records.leases import Lease
from storage.server.faults import message_of
from storage.values.raw import Wrapped

log = structlog.get_logger()

_INPUT_PAUSE, _LONGEST_INPUT_PAUSE = 0.05, 2.0
_LEAST_WAIT = 0.01


class ViewMaintainer:
    def __init__(
        self, host: Host, status: ViewStatus, report: Report, seat: Seat, scheduler: Scheduler
    ) -> None:
        self.has_news = True
        """Whether anything has happened since the last try began."""
        self._host, self._status, self._announcer = host, status, Announcer(host, status, report)
        self._spec, self._name = status.spec, status.spec.name
        self._seat, self._turns = seat, TurnTaker(host, seat, scheduler)
        seat.due, seat.is_slow = lambda: self._own_due(news=self.has_news), self._is_slow
        self._inbox = Inbox(seat, lambda: self._max_ids)
        self._backlog = self._inbox.backlog
        self._roused: float | None = None
        """Since when another view has kept it from resting."""
        self._schedule = Schedule(self._spec.view, self._spec.plan, host.clock.now())
        self._recovery = Recovery(self._spec, host)
        self._engine: Engine | None = None
        self._publication = Publication()
        self._lease: Lease | None = None
        self._since: Timestamp | None = None
        self._request: Timestamp | None = None
        self._input_pause = _INPUT_PAUSE
        self._is_urgent = True
        self._must_move_on = self._fell_back = self._is_reindexed = self._is_upgrading = False

    @property
    def right_at(self) -> Timestamp | None:
        """The latest cut at which the rows are known to be right. A current worker is right at the feed's."""
        return self._lease.right_at if self._since and self._lease and self._lease.is_torn else self._since

    @property
    def waiting_since(self) -> datetime | None:
        is_torn = self._lease is not None and self._lease.is_torn
        walls = (
            backlog.wall for backlog in (self._inbox.in_flight, self._backlog) if backlog and not is_torn
        )
        return next(walls, None) or (wall_of(self.right_at) if self.right_at else None)

    @property
    def not_before(self) -> float:
        return self._schedule.not_before

    @property
    def is_overdue(self) -> bool:
        """Whether time alone may have changed the result by the feed's cut."""
        second = self._engine.next_change if self._engine else None
        return second is not None and self._host.feed.cut.time >= second

    def fix_time(self) -> None:
        second, cut = self._seat.expiry, self._host.feed.cut
        self._advance(cut if second > cut.time else Timestamp(max(int(second) - 1, 0), 1))

    def unread(self, cut: Cut, collection: str, ids: set[Wrapped]) -> set[Wrapped]:
        return self._inbox.unread(cut, collection, ids)

    def receive(self, cut: Cut, collection: str, ids: set[Wrapped], rerun: Cause | None) -> None:
        self.has_news = True
        self._inbox.add(self._host.clock.now(), cut, collection, ids, rerun)

    def rouse(self) -> None:
        """Look at the views that it is tied to, as something has become of one."""
        self._roused = self._host.clock.now() if self._roused is None else self._roused
        self.retry(INPUT_ERRORED)

    def leave_rounds(self) -> None:
        self._turns.leave()

    def ask(self, request: Timestamp | None) -> bool:
        """Gives whether this refresh request is a new one."""
        if request is None or request == self._request:
            return False
        self._request, self._is_urgent, self.has_news = request, True, True
        return True

    def retry(self, code: str) -> None:
        """Try again soon if the view's error has this code, because its cause may be gone."""
        self.has_news |= self._status.error is not None and self._status.error.code == code

    def distrust(self) -> None:
        """Demand a rebuild, because events were lost."""
        self._backlog.demand_rebuild("history_lost")

    def saw_indexes_change(self) -> None:
        self._is_reindexed = self.has_news = True

    def close(self) -> None:
        self.leave_rounds()
        self._backlog.close()

    @property
    def engine(self) -> Engine | None:
        return self._engine

    def due(self) -> float:
        may_rest = self._roused is not None and not (self._backlog or self._turns.is_trailing)
        if self._engine and (self._is_reindexed or (may_rest and not self._is_urgent)):
            return -math.inf
        due = self._due(news=self.has_news)
        chore = self._engine.target.next_chore() if self._engine else None
        return due if chore is None else min(due, chore)

    async def open(self, lease: Lease, catch_up: Callable[[Timestamp, Timestamp], Awaitable[None]]) -> Event:
        # Another daemon's cut may lie inside one of ours, and have had a document that ours did not.
        if self._lease is None or (lease.run, lease.time) != (self._lease.run, self._lease.time):
            self._since = None
        self._lease, self._engine, self.has_news, self._is_reindexed = lease, None, False, False
        return await self._attempt(self._open(lease, catch_up)) or Event.OPENED

    async def step(self, inputs: Sequence[Spec], may_begin: Callable[[], bool]) -> Event | None:
        """Do what is due, and return None if the worker is still behind."""
        engine, state = self._engine, self._status.state
        assert engine is not None
        if failure := await self._attempt(self._do_what_is_due(engine, inputs, may_begin)):
            return failure
        self._announcer.report(has_new_state=state != self._status.state)
        return await self._attempt(self._rest_if_idle(engine))

    async def _rest_if_idle(self, engine: Engine) -> Event | None:
        turns = self._turns
        if not (turns.is_trailing or self._backlog):
            await turns.hear_from_inputs()
        self._is_urgent |= self._is_asked(engine.lease) or self._has_urgent_work(engine) or turns.is_searching
        if turns.is_trailing:
            self.rouse()
        else:
            self._roused = None
        is_busy = self._backlog or self._is_urgent or self._schedule.failures or self._seat.turns
        return None if is_busy or turns.is_trailing or self._since is None else Event.CAUGHT_UP

    async def _attempt(self, work: Awaitable[Event | None]) -> Event | None:
        began, cut, request = time.monotonic(), self._host.feed.cut, self._request
        try:
            return await work
        except Exception as error:
            self._inbox.put_back()
            self.leave_rounds()
            event = self._recover(error, time.monotonic() - began)
            if event is Event.ERRORED:
                self._status.tried, self._status.answered = cut, request
            await renew_connection(self._host.db.client, error)
            return event

    async def _open(self, lease: Lease, catch_up: Callable[[Timestamp, Timestamp], Awaitable[None]]) -> None:
        host, status = self._host, self._status
        await host.feed.fresh_cut()  # not older than any commit that the lease records
        async with host.opening:
            engine, cause = await open_view(
                host, self._spec, lease, self._recovery, is_asked=self._is_asked(lease)
            )
            await self._publication.opened(engine, cause)
        self._backlog.may_spill = engine.taken_in_parts
        for collection in self._backlog.spilled.keys() - self._backlog.may_spill:
            self._backlog.give_up_on(collection)
        if cause is not None:
            self._since, self._is_upgrading = None, cause == "server_changed"
            self._rebuild_now(cause)
        elif lease.time is not None:
            if self._since is None and not self._backlog.rebuild:
                await catch_up(lease.time, host.feed.cut)
                self._schedule.resumed(host.feed.cut.time - (lease.checkpoint["rebuilt"] or lease.time).time)
                self._since = lease.time
            elif self._since is not None:
                self._since = max(self._since, lease.time)
            # The lease's time is then older than that of the tables, and the clock must not go back.
            self._must_move_on |= engine.state is not None and engine.state.first_waiting_node is not None
            # Only a new turn tells where to read the followed views, or brings the view's group along.
            self._must_move_on |= bool(self._spec.follows) and not engine.plan.reads_the_past
            self._must_move_on |= self._seat.has_joined and not engine.is_bound_to_its_cut
            status.answered = lease.request if lease.right_at else status.answered
        self._engine, self._is_urgent, self.has_news = engine, True, True
        self._announcer.opened(engine, rebuilds=cause is not None)

    async def _do_what_is_due(
        self, engine: Engine, inputs: Sequence[Spec], may_begin: Callable[[], bool]
    ) -> Event | None:
        host, lease = self._host, engine.lease
        if engine.target.placement.options != host.place(self._spec.view).options:
            return Event.INTERRUPTED
        if self._is_reindexed:
            self._is_reindexed = False
            await check_indexes(engine)
        refresh = lease.request
        if self._is_asked(lease):
            if engine.plan.fallbacks.are_costly and not self._recovery.learnt:
                return Event.INTERRUPTED  # opening plans it anew, without them
            # A request that comes later may be past the cut, and needs a rebuild of its own.
            refresh = self._request
            self._rebuild_now("requested")
            cut = await host.feed.fresh_cut()
            self._seat.give_up_turns(before=min(cut, refresh or cut))
        elif host.clock.now() >= self._schedule.next_change and not (engine.has_work or self.is_overdue):
            await host.feed.fresh_cut()
            self._schedule.next_change = host.clock.now() + self._until_next_change(engine)
        if host.clock.now() >= self._schedule.next_refresh and not engine.has_work:
            self._is_urgent = True
            if not engine.plan.periodic:
                self._rebuild_now("refresh_every")
        self._is_urgent |= self.is_overdue
        has_work = self._has_work(engine)
        if not has_work:
            self._is_urgent = self._turns.is_searching and self._turns.is_trailing
            host.troubles.succeeded("run", self._name)
        needs_a_turn = has_work or self._turns.is_trailing or self._seat.turns
        if needs_a_turn and self._due(news=True) <= host.clock.now():
            await self._take_a_turn(engine, inputs, refresh, may_begin)
            return None
        chore = engine.target.next_chore()
        if (math.inf if chore is None else chore) <= host.clock.now():
            async with host.slots.take(slow=True):
                await engine.target.do_chore(host.transactions([self._name]).commit)
        return None

    def _has_work(self, engine: Engine) -> bool:
        is_periodic = self._host.clock.now() >= self._schedule.next_refresh
        is_unfinished = self._schedule.failures or engine.lacks_indexes or self._has_urgent_work(engine)
        return bool(self._backlog or is_periodic or is_unfinished)

    def _has_urgent_work(self, engine: Engine) -> bool:
        """Whether it needs a step at once, even if nothing was written."""
        if engine.has_work or self.is_overdue or self._seat.is_withheld:
            return True
        if engine.state is None or engine.state.together != self._spec.view.together:
            return True
        turns = self._turns
        return not turns.is_trailing and turns.held_now(engine.plan) != set(engine.state.held)

    def _is_slow(self) -> bool:
        engine, backlog = self._engine, self._backlog
        if engine is None or (engine.has_work and not engine.is_waiting) or self._schedule.failures:
            return True
        reruns = self._costs_a_pass or self._host.clock.now() >= self._schedule.next_refresh
        return self._schedule.is_slow(rerun=reruns) or backlog.size > MANY or bool(backlog.spilled)

    async def _take_a_turn(
        self, engine: Engine, inputs: Sequence[Spec], refresh: Timestamp | None, may_begin: Callable[[], bool]
    ) -> None:
        """Make one step, at the view's own cut or to that of a round, unless something comes in between."""
        turns, backlog = self._turns, self._backlog
        for collection, spilled in list(backlog.spilled.items()):
            if spilled.count > await self._host.db[collection].estimated_document_count():
                backlog.give_up_on(collection)
        if turns.turn and turns.turn.is_lost and engine.has_work and not engine.is_bound_to_its_cut:
            has_overlays = bool(turns.inputs and turns.inputs.overlays)
            self._must_move_on |= has_overlays or (self._seat.has_joined and not self._seat.is_building)
        if self._since is None or (engine.is_bound_to_its_cut and self._must_move_on):
            backlog.demand_rebuild("interrupted")
        if self._since is not None and self._stays(engine):
            turn = turns.staying(self._since)
            async with turn.working(slow=True, upgrading=self._is_upgrading):
                if may_begin() and self._stays(engine) and not turn.is_lost:
                    await self._step(engine, turn, None, refresh)
            return
        rebuilds = bool(backlog.rebuild) or (engine.has_work and not engine.is_waiting)
        booked = await turns.moving_on(
            engine, self._latest_start, lambda: may_begin() and not self._is_reindexed, rebuilds=rebuilds
        )
        if booked is not None:
            await self._move_on(
                engine, booked, inputs, refresh, lambda: may_begin() and (rebuilds or not backlog.rebuild)
            )

    async def _move_on(
        self,
        engine: Engine,
        turn: Turn,
        plain_inputs: Sequence[Spec],
        refresh: Timestamp | None,
        may_begin: Callable[[], bool],
    ) -> None:
        host, turns = self._host, self._turns
        assert turns.inputs is not None
        self._roused, is_held = None, engine.state is not None and turns.held != set(engine.state.held)
        if not (self._has_work(engine) or turn.pact or turns.inputs.overlays or is_held):
            await turn.inputs_committed()  # there is nothing to commit, but what it has read must stand
            if may_begin() and not self._backlog:
                self._advance(turn.cut)
                turn.finish()
                return None
        async with turn.working(slow=self._is_slow(), upgrading=self._is_upgrading):
            if not may_begin() or turn.is_lost:
                return turn.lose()
            if plain_inputs and not await are_finished(host.db, plain_inputs, turn.cut):
                self._schedule.hold_until(host.clock.now() + self._input_pause)
                self._input_pause = min(1.5 * self._input_pause, _LONGEST_INPUT_PAUSE)
                return turn.lose()
            if may_begin() and not turn.is_lost:
                with_more = self._inbox.take(turn, turns.inputs, can_go_on=engine.can_go_on)
                await self._step(engine, turn, with_more, refresh)
        return None

    async def _step(
        self, engine: Engine, turn: Turn, with_more: Set[str] | None, refresh: Timestamp | None
    ) -> None:
        """`with_more` is None for a step that stays at the view's cut."""
        host, turns, began, began_by_clock = self._host, self._turns, time.monotonic(), self._host.clock.now()
        taken, had_work = self._inbox.in_flight, engine.has_work
        self.has_news = self._fell_back = False
        if taken.rebuild:
            self._fall_back(taken.rebuild)
        await engine.step(
            StepRequest(
                None if taken.rebuild else self._since,
                turn.cut,
                taken.changed,
                with_more,
                self.right_at,
                refresh,
                turn,
                turns.inputs,
                turns.held,
                self._fresh_cut,
                self._announcer.progressed,
                self._fall_back,
                self._status.costs,
            )
        )
        if not engine.has_work or engine.is_waiting:
            turn.finish()
        elif turn.pact and self._seat.is_building:  # the others would hold their offers for too long
            turn.lose()
        self._inbox.committed(turn, turns.inputs)
        self._since, self._input_pause = turn.cut, _INPUT_PAUSE
        self._is_urgent = self._must_move_on = False
        self._is_upgrading &= engine.has_work
        if not (had_work or taken.rebuild):
            self._seat.budget.spend(host.clock.now() - began_by_clock, self._spec.view.max_delay)
        await self._publication.stepped(engine)
        self._stepped(engine, taken.rebuild, had_work, time.monotonic() - began)

    def _advance(self, cut: Timestamp) -> None:
        """Note that the rows are right at a later cut, with no commit.

        A successor takes a time past the last step's to be past the commits that the step read, too.
        """
        read_at = self._engine.state.inputs.at.values() if self._engine and self._engine.state else ()
        if self._since is None or cut >= max([self._since, *read_at]):
            self._since = cut

    def _latest_start(self) -> float:
        """When a step has to start, whatever it costs."""
        if self._is_urgent or self._schedule.failures:
            return -math.inf
        first = self._backlog.first if self._backlog else self._roused
        return -math.inf if first is None else first + self._spec.view.max_delay

    def _stays(self, engine: Engine) -> bool:
        """Whether the next step goes on with unfinished work at the view's own cut."""
        backlog = self._backlog
        has_many_changes = backlog.size > self._max_ids / 2 and not backlog.spilled
        return not backlog.rebuild and engine.stays(
            must_move_on=self._must_move_on, has_many_changes=has_many_changes
        )

    async def _fresh_cut(self) -> Timestamp:
        """A cut for a build to read at. The view must not catch up with an earlier one afterwards."""
        await self._host.feed.fresh_cut()
        self._seat.give_up_turns(before=self._host.feed.cut)
        return self._host.feed.cut

    def _stepped(self, engine: Engine, rebuild: Cause | None, had_work: bool, took: float) -> None:
        host, plan = self._host, engine.plan
        self._recovery.succeeded(is_whole=not engine.has_work)
        self._seat.has_failed = False
        is_rerun = self._fell_back or plan.strategy == "rerun"
        rests = plan.strategy == "rerun" or rebuild not in PLANNED
        self._schedule.ran(host.clock.now(), took, rerun=is_rerun, rest=rests)
        if plan.periodic or (had_work and self._status.building):
            self._schedule.refreshed(host.clock.now())
        self._schedule.next_change = host.clock.now() + self._until_next_change(engine)
        self._announcer.stepped(engine, rebuild, took, fell_back=self._fell_back)

    def _until_next_change(self, engine: Engine) -> float:
        """Give the seconds until time alone changes the result, by the server's clock at the last cut."""
        stream = self._host.stream
        if engine.next_change is None or stream.wall is None:
            return math.inf
        now = stream.wall.replace(tzinfo=UTC).timestamp() + time.monotonic() - stream.heard
        return max(engine.next_change - now, _LEAST_WAIT)

    def _recover(self, error: Exception, took: float) -> Event:
        host, engine = self._host, self._engine
        remedy = self._recovery.remedy(error, engine)
        self._engine, self._is_urgent, self._must_move_on = None, True, remedy is None or remedy.moves_on
        if remedy is None:
            self._announcer.errored(error)
            self._seat.has_failed = True
            self._schedule.failed(host.clock.now(), took)
            return Event.ERRORED
        log.info("run_gave_way", view=self._name, error=message_of(error) or type(error).__name__)
        if remedy.rebuild:
            self._backlog.demand_rebuild(remedy.rebuild)
        if remedy.pause is not None:
            self._schedule.hold_until(host.clock.now() + remedy.pause)
        self.has_news = True
        return Event.INTERRUPTED

    def _fall_back(self, cause: Cause) -> None:
        self._fell_back = True
        self._announcer.fell_back(cause)

    @property
    def _max_ids(self) -> int:
        settings, is_torn = self._host.settings, self._lease is None or self._lease.is_torn
        return (
            settings.max_ids_in_a_pass
            if is_torn or self._inbox.in_flight.rebuild
            else settings.max_pending_ids
        )

    @property
    def _costs_a_pass(self) -> bool:
        plan, backlog = self._status.plan or self._spec.plan, self._backlog
        return bool(backlog.rebuild) or any(
            ids is None or plan.inputs[name].reruns or self._spec.view.mode == "rerun"
            for name, ids in backlog.changed.items()
        )

    def _due(self, *, news: bool) -> float:
        own = self._own_due(news=news)
        return max(self._turns.due(own), self._schedule.not_before) if self._seat.turns else own

    def _own_due(self, *, news: bool) -> float:
        urgent = self._is_urgent or self._seat.is_withheld
        return self._schedule.due(
            self._backlog, rerun=self._costs_a_pass, urgent=urgent, trailing=self._roused, news=news
        )

    def _is_asked(self, lease: Lease) -> bool:
        return self._request not in (None, lease.request)

    def _rebuild_now(self, cause: Cause) -> None:
        self._backlog.stamp(self._host.clock.now(), self._host.feed.wall)
        self._backlog.demand_rebuild(cause)
        self._is_urgent = True
