"""Getting the turn for a view's next step, and what that step reads of the views that it follows."""

import time
from collections.abc import Callable
from typing import NamedTuple

from bson import Timestamp

from materializer.daemon.host import Host
from materializer.daemon.rounds.following import held_partitions, input_rows, last_commit
from materializer.daemon.rounds.scheduler import Scheduler
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.rounds.turn import Turn, TurnLost
from materializer.engine import Engine, InputRows
from materializer.errors import ViewError
from materializer.plan import Plan

_OLDEST_BOOKING = 60.0
"""Seconds. A step to an older cut might not end while the server has its snapshot."""
_LONGEST_PAUSE = 30.0
"""A view that another waits for cuts its `debounce` or its rest short after so many seconds."""
_LONGEST_SEARCH = 30.0
"""For how long a view may look for a cut at which its inputs can be read."""


class Start(NamedTuple):
    """A turn that can begin."""

    turn: Turn
    inputs: InputRows | None
    """None for a step that goes on from an earlier claim's, whose state tells where to read them."""
    held: frozenset[str] = frozenset()
    """The partitions that are stopped in the followed views."""


class TurnTaker:
    """Takes one view's turns, one after another."""

    def __init__(self, host: Host, seat: Seat, scheduler: Scheduler) -> None:
        self.begun: Start | None = None
        """That of the last step, which the next goes on with if it stays at the cut."""
        self._host, self._seat, self._scheduler = host, seat, scheduler
        self._searching_since: float | None = None

    @property
    def is_trailing(self) -> bool:
        """Whether some view that it follows is not current, so that it is not either."""
        inputs = self._seat.inputs
        return bool(inputs) and not all(each and each.is_current(self._host.feed.cut) for each in inputs)

    def due(self, own: float, *, has_changes: bool) -> float:
        """When to take the next booked turn, given when the view would step by itself."""
        turn = next((each for each in self._seat.turns if not each.has_begun), None)
        if turn is None:
            return own
        return min(own, turn.round.began + _LONGEST_PAUSE * (turn.may_pause and has_changes))

    async def hear_from_inputs(self) -> None:
        """Wait for the events of what the followed views have committed."""
        seat = self._seat
        while seat.inputs and (time := last_commit(filter(None, seat.inputs))) > self._host.feed.cut:
            await self._host.feed.reach(time)
            if self.is_trailing:
                return

    def held_now(self, plan: Plan) -> frozenset[str]:
        """The partitions to hold back while the followed views are current."""
        if not self._seat.inputs:
            return frozenset()
        engines = ((each, each.engine) for each in self._seat.inputs if each)
        stopped = ((each, engine.state.stopped.keys()) for each, engine in engines if engine and engine.state)
        return held_partitions(self._seat, plan, stopped)

    def staying(self, cut: Timestamp) -> Start:
        """For a step that goes on at the view's own cut."""
        last = self.begun
        if last is None or last.turn.is_done or last.turn.is_lost:
            last = self.begun = Start(self._scheduler.alone(self._seat, cut), last.inputs if last else None)
        return last

    def finish(self, start: Start) -> None:
        """End a turn whose rows have committed. If they still lack an `as_of`, a meeting comes next."""
        start.turn.finish()
        meeting = self._scheduler.meeting_after(start.turn)
        self.begun = Start(meeting, None, start.held) if meeting else None

    @property
    def meeting(self) -> Start | None:
        """The turn in which the view's group is to get its `as_of`, if that is next."""
        turn = self.begun and self.begun.turn
        return self.begun if turn and turn.is_meeting and not turn.is_lost else None

    async def can_begin(self, turn: Turn, may_wait: Callable[[], bool]) -> bool:
        """Wait for the turns that this one comes after."""
        while may_wait() and not (turn.may_begin or turn.is_lost):
            await self._woken()
        return turn.may_begin and not turn.is_lost

    async def moving_on(
        self, engine: Engine, latest: Callable[[], float], may_wait: Callable[[], bool], *, builds: bool
    ) -> Start | None:
        """The turn for a step to a new cut, once its inputs can be read. None if there is none for now."""
        seat = self._seat
        if self.begun is not None:
            self.begun.turn.lose()
        try:
            while may_wait() and not seat.turns:
                self._scheduler.ask(seat, latest())
                await self._woken()
        finally:
            self._scheduler.forget(seat)
        if not seat.turns:
            return None
        turn, seat.times_due = seat.turns[0], seat.times_due + 1
        self._scheduler.poke()
        if time.monotonic() - turn.round.born > _OLDEST_BOOKING:
            turn.lose()
        if not await self.can_begin(turn, may_wait):
            return None
        return await self._with_inputs(turn, engine.plan, builds=builds)

    def leave(self) -> None:
        """Give up all turns, because the view cannot step."""
        self._seat.engine = self.begun = None
        self._seat.give_up_turns()
        self._scheduler.poke()

    async def _with_inputs(self, turn: Turn, plan: Plan, *, builds: bool) -> Start | None:
        if not turn.inputs:
            return Start(turn, InputRows())
        try:
            inputs = await input_rows(turn, plan, self._host.feed, builds=builds)
        except TurnLost:
            return None
        if inputs is None:
            turn.lose()
            await self._search_on()
            return None
        stopped = ((each.seat, each.stopped) for turns in turn.inputs.values() for each in turns)
        self._searching_since = None
        return Start(turn, inputs, held_partitions(self._seat, plan, stopped))

    async def _search_on(self) -> None:
        now = self._host.clock.now()
        self._searching_since = now if self._searching_since is None else self._searching_since
        if now - self._searching_since > _LONGEST_SEARCH:
            self._searching_since = None
            names = ", ".join(sorted(map(repr, self._seat.spec.follows)))
            raise ViewError(
                f"It has to read {names} in one snapshot, and for {_LONGEST_SEARCH:g} s the views that write "
                "there have been too busy for any to be right.",
                "Give those views `together`, if they share a target. Else join them in a view of its own, "
                "and leave to this one only the stages that `explain` lists as Whole.",
                code="inputs_too_busy",
            )
        await self.hear_from_inputs()

    @property
    def is_searching(self) -> bool:
        return self._searching_since is not None

    async def _woken(self) -> None:
        self._seat.wake.clear()
        await self._seat.wake.wait()
