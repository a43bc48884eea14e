"""Making one view's next step: at which cut, with which changes, and in which turn."""

import time
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from bson import Timestamp

from materializer.causes import PLANNED, Cause
from materializer.daemon.budget import avoidable
from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.routing.past_changes import PastChanges
from materializer.daemon.worker.agenda import Agenda
from materializer.daemon.worker.announcer import Announcer
from materializer.daemon.worker.inbox import Inbox
from materializer.daemon.worker.inputs import are_finished
from materializer.daemon.worker.publication import Publication
from materializer.daemon.worker.recovery import Recovery
from materializer.daemon.worker.turn_taking import Start, TurnTaker
from materializer.engine import Engine, StepRequest
from materializer.records.leases import Lease

_INPUT_PAUSE, _LONGEST_INPUT_PAUSE = 0.05, 2.0


class Task(NamedTuple):
    """What a worker asks of one step."""

    engine: Engine
    plain_inputs: Sequence[Spec]
    """The views that it reads and does not follow."""
    refresh: Timestamp | None
    """The latest refresh request that a rebuild answers."""
    may_begin: Callable[[], bool]


@dataclass
class Stepper:
    """Knows the cut that a view stands at, and moves it on."""

    host: Host
    seat: Seat
    inbox: Inbox
    turns: TurnTaker
    agenda: Agenda
    announcer: Announcer
    publication: Publication
    recovery: Recovery
    lease: Lease | None = None
    """That of the last claim, also while the next is being made."""
    since: Timestamp | None = None
    """The cut that the view stands at, or None if it has to be built."""
    must_move_on: bool = False
    """Whether unfinished work cannot go on at that cut."""
    is_upgrading: bool = False
    _input_pause: float = _INPUT_PAUSE
    _fell_back: bool = False

    @property
    def right_at(self) -> Timestamp | None:
        """The latest cut at which the rows are known to be right. A current worker is right at the feed's."""
        lease = self.lease
        return lease.right_at if self.since and lease and lease.is_torn else self.since

    def advance(self, cut: Timestamp) -> None:
        """Note that the rows are right at a later cut, with no commit.

        A successor takes a time past the last step's to be past the commits that the step read, too.
        """
        state = self.agenda.engine and self.agenda.engine.state
        if self.since is None or cut >= max([self.since, *(state.inputs.at.values() if state else ())]):
            self.since = cut

    async def step(self, task: Task) -> None:
        """Make one step, at the view's own cut or to that of a round, unless something comes in between."""
        engine, backlog, last = task.engine, self.inbox.backlog, self.turns.begun
        for collection, spilled in list(backlog.spilled.items()):
            if spilled.count > await self.host.db[collection].estimated_document_count():
                backlog.give_up_on(collection)
        if last and last.turn.is_lost and engine.has_work and not engine.is_bound_to_its_cut:
            # What it has read ahead may never commit, and its group has gone on without it.
            has_read_ahead = bool(last.inputs and last.inputs.overlays)
            self.must_move_on |= has_read_ahead or (self.seat.has_joined and not self.seat.is_building)
        if self.since is None or (engine.is_bound_to_its_cut and self.must_move_on):
            backlog.demand_rebuild("interrupted")
        if self.turns.meeting and engine.is_waiting and not backlog.rebuild:
            return await self._meet(task, self.turns.meeting)
        if self.since is not None and self._stays(engine):
            return await self._stay(task, self.turns.staying(self.since))
        builds = bool(backlog.rebuild) or (engine.has_work and not engine.is_waiting)
        if start := await self.turns.moving_on(
            engine, self.agenda.latest_start, task.may_begin, builds=builds
        ):
            await self._move_on(task, start, lambda: task.may_begin() and (builds or not backlog.rebuild))
        return None

    def _stays(self, engine: Engine) -> bool:
        """Whether the next step goes on with unfinished work at the view's own cut."""
        backlog = self.inbox.backlog
        has_many_changes = backlog.size > self.inbox.max_ids / 2 and not backlog.spilled
        return not backlog.rebuild and engine.stays(
            must_move_on=self.must_move_on, has_many_changes=has_many_changes
        )

    async def _stay(self, task: Task, start: Start) -> None:
        async with start.turn.working(slow=True, upgrading=self.is_upgrading):
            if task.may_begin() and self._stays(task.engine) and not start.turn.is_lost:
                await self._run(task, start, None)

    async def _meet(self, task: Task, start: Start) -> None:
        """Commit the `as_of` of the view's own cut with its group, once the rows of all are whole."""
        if await self.turns.can_begin(start.turn, task.may_begin):
            async with start.turn.working(slow=False, upgrading=False):
                if task.may_begin() and not start.turn.is_lost:
                    await self._run(task, start, None)

    async def _move_on(self, task: Task, start: Start, may_begin: Callable[[], bool]) -> None:
        (turn, inputs, held), engine = start, task.engine
        assert inputs is not None
        assert self.since is None or turn.cut >= self.since, "a view never goes back"
        self.agenda.roused = None
        is_held_anew = engine.state is not None and held != set(engine.state.held)
        if not (self.agenda.has_work(engine) or turn.pact or inputs.overlays or is_held_anew):
            await turn.inputs_committed()  # there is nothing to commit, but what it has read must stand
            if may_begin() and not self.inbox.backlog:
                self.advance(turn.cut)
                return turn.finish()
        async with turn.working(slow=self.agenda.is_slow(), upgrading=self.is_upgrading):
            is_readable = may_begin() and await self._are_finished(task.plain_inputs, turn.cut)
            if not (is_readable and may_begin()) or turn.is_lost:
                return turn.lose()
            self.turns.begun = start
            return await self._run(task, start, self.inbox.take(turn, inputs, can_go_on=engine.can_go_on))

    async def _are_finished(self, plain_inputs: Sequence[Spec], cut: Timestamp) -> bool:
        """Whether none of these is half written at the cut. If one is, the view pauses."""
        if await are_finished(self.host.db, plain_inputs, cut):
            self._input_pause = _INPUT_PAUSE
            return True
        self.agenda.schedule.hold_until(self.host.clock.now() + self._input_pause)
        self._input_pause = min(1.5 * self._input_pause, _LONGEST_INPUT_PAUSE)
        return False

    async def _run(self, task: Task, start: Start, with_more: Set[str] | None) -> None:
        """`with_more` is None for a step that stays at the view's cut."""
        (turn, inputs, held), engine, clock = start, task.engine, self.host.clock
        taken, had_work, began, began_by_clock = (
            self.inbox.in_flight,
            engine.has_work,
            time.monotonic(),
            clock.now(),
        )
        self.agenda.has_news = self._fell_back = False
        if taken.rebuild:
            self._fall_back(taken.rebuild)
        await engine.step(
            StepRequest(
                None if taken.rebuild else self.since,
                turn.cut,
                taken.changed,
                with_more,
                self.right_at,
                task.refresh,
                turn,
                inputs,
                held,
                self._fresh_cut,
                PastChanges(self.host, engine.plan),
                self.announcer.progressed,
                self._fall_back,
                self.announcer.costs,
            )
        )
        has_work = engine.has_work
        if not has_work or engine.is_waiting:
            self.seat.whole_tables = engine.lease.tables
            self.turns.finish(start)
        elif turn.pact and self.seat.is_building:  # the others would hold their offers for too long
            turn.lose()
        self.inbox.committed(turn, inputs)
        self.since, self.must_move_on, self.agenda.is_urgent = turn.cut, False, False
        self.is_upgrading &= has_work
        if not (had_work or taken.rebuild):
            self.seat.budget.spend(
                avoidable(clock.now() - began_by_clock, taken.size), self.seat.spec.view.max_delay
            )
        await self.publication.stepped(engine)
        took = time.monotonic() - began
        if not turn.is_meeting:  # which tells nothing of how long the view's steps take
            self._note_duration(engine, taken.rebuild, took)
        self._stepped(engine, taken.rebuild, had_work, took)

    async def _fresh_cut(self) -> Timestamp:
        """A cut for a build to read at. The view must not catch up with an earlier one afterwards."""
        await self.host.feed.fresh_cut()
        self.seat.give_up_turns(before=self.host.feed.cut)
        return self.host.feed.cut

    def _fall_back(self, cause: Cause) -> None:
        self._fell_back = True
        self.announcer.fell_back(cause)

    def _note_duration(self, engine: Engine, rebuild: Cause | None, took: float) -> None:
        reruns = engine.plan.strategy == "rerun"
        self.agenda.schedule.ran(
            self.host.clock.now(),
            took,
            rerun=reruns or self._fell_back,
            rest=reruns or rebuild not in PLANNED,
        )

    def _stepped(self, engine: Engine, rebuild: Cause | None, had_work: bool, took: float) -> None:
        plan, schedule, now = engine.plan, self.agenda.schedule, self.host.clock.now()
        self.recovery.succeeded(is_whole=not engine.has_work)
        self.seat.has_failed = False
        if plan.periodic or (had_work and self.announcer.is_building):
            schedule.refreshed(now)
        self.agenda.expect_next_change(engine)
        self.announcer.stepped(engine, rebuild, took, fell_back=self._fell_back)
