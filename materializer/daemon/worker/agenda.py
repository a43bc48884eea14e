"""Whether one view has work, and when it is due."""

import math
import time
from datetime import UTC

from bson import Timestamp

from materializer.causes import Cause
from materializer.daemon.backlog import Backlog
from materializer.daemon.host import Host
from materializer.daemon.rounds.seat import Seat
from materializer.daemon.worker.schedule import Schedule
from materializer.daemon.worker.turn_taking import TurnTaker
from materializer.engine import Engine
from materializer.feed.snapshots import MANY

_LEAST_WAIT = 0.01


class Agenda:
    """All reasons for a step: changes, the clock, a request, and the views that it is tied to."""

    def __init__(self, host: Host, seat: Seat, backlog: Backlog, turns: TurnTaker) -> None:
        self.engine: Engine | None = None
        """None while the view is not open."""
        self.schedule = Schedule(seat.spec.view, seat.spec.plan, host.clock.now())
        self.request: Timestamp | None = None
        """The latest refresh request."""
        self.has_news = True
        """Whether anything has happened since the last try began."""
        self.is_urgent = True
        """Whether the next step waits for no `debounce`, rest or budget."""
        self.roused: float | None = None
        """Since when another view has kept it from resting."""
        self._host, self._seat, self._backlog, self._turns = host, seat, backlog, turns

    @property
    def is_overdue(self) -> bool:
        """Whether time alone may have changed the result by the feed's cut."""
        second = self.engine.next_change if self.engine else None
        return second is not None and self._host.feed.cut.time >= second

    @property
    def is_refresh_due(self) -> bool:
        return self._host.clock.now() >= self.schedule.next_refresh

    def has_work(self, engine: Engine) -> bool:
        is_unfinished = self.schedule.failures or engine.lacks_indexes
        return bool(self._backlog or is_unfinished or self.is_refresh_due or self.has_urgent_work(engine))

    def has_urgent_work(self, engine: Engine) -> bool:
        """Whether it needs a step at once, even if nothing was written."""
        state, turns = engine.state, self._turns
        if state is None or engine.has_work or self.is_overdue:
            return True
        if self._seat.is_withheld or state.together != self._seat.spec.view.together:
            return True
        return not turns.is_trailing and turns.held_now(engine.plan) != set(state.held)

    def is_slow(self) -> bool:
        """Whether the next step is likely to take long."""
        engine, backlog = self.engine, self._backlog
        if engine is None or (engine.has_work and not engine.is_waiting) or self.schedule.failures:
            return True
        was_slow = self.schedule.is_slow(rerun=self._costs_a_pass or self.is_refresh_due)
        return was_slow or backlog.size > MANY or bool(backlog.spilled)

    def is_heavy(self) -> bool:
        """Whether the step at hand, or the next, is known to be a build, a pass or a rerun."""
        return self.engine is not None and (self.engine.is_heavy or self._costs_a_pass)

    def due(self, *, news: bool = False) -> float:
        """When the next step is due, for the view itself or for a turn that another view has booked."""
        own = self.own_due(news=news)
        if not self._seat.turns:
            return own
        has_changes = bool(self._backlog) or self.roused is not None
        return max(self._turns.due(own, has_changes=has_changes), self.schedule.not_before)

    def own_due(self, *, news: bool = False) -> float:
        return self.schedule.due(
            self._backlog,
            rerun=self._costs_a_pass,
            urgent=self.is_urgent or self._seat.is_withheld,
            trailing=self.roused,
            news=news or self.has_news,
        )

    def latest_start(self) -> float:
        """When a step has to start, whatever it costs."""
        first = self._backlog.first if self._backlog else self.roused
        if self.is_urgent or self.schedule.failures or first is None:
            return -math.inf
        return first + self._seat.spec.view.max_delay

    def rouse(self) -> None:
        self.roused = self._host.clock.now() if self.roused is None else self.roused

    def rebuild_now(self, cause: Cause) -> None:
        self._backlog.stamp(self._host.clock.now(), self._host.feed.wall)
        self._backlog.demand_rebuild(cause)
        self.is_urgent = True

    def expect_next_change(self, engine: Engine) -> None:
        """Note when time alone will change the result, going by the server's clock at the last cut."""
        stream, seconds = self._host.stream, math.inf
        if engine.next_change is not None and stream.wall is not None:
            now = stream.wall.replace(tzinfo=UTC).timestamp() + time.monotonic() - stream.heard
            seconds = max(engine.next_change - now, _LEAST_WAIT)
        self.schedule.next_change = self._host.clock.now() + seconds

    @property
    def _costs_a_pass(self) -> bool:
        spec, backlog = self._seat.spec, self._backlog
        inputs = (self.engine.plan if self.engine else spec.plan).inputs
        for name, ids in backlog.changed.items():
            if ids is None or inputs[name].reruns or spec.view.mode == "rerun":
                return True
        return bool(backlog.rebuild)
