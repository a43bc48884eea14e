"""When a view's next step is due, on the daemon's clock."""

import math

from materializer.daemon.backlog import Backlog
from materializer.plan import Plan
from materializer.views.definition import Definition

_REFRESH_EVERY = 60.0
_FIRST_RETRY, _LAST_RETRY = 1.0, 60.0
_LEAST_PAUSE = 0.1
_REST = 3
"""After a full pass or a failure, a view rests this many times as long as it took, to spare the server."""
_SLOW = 0.5
_LULL = 1.0


class Schedule:
    def __init__(self, view: Definition, plan: Plan, now: float) -> None:
        self._view = view
        followed = (plan.inputs[name] for name in plan.setting.followed if name in plan.inputs)
        self._reruns_for_inputs = plan.strategy == "rerun" or any(each.reruns for each in followed)
        self._period = view.refresh_every or (_REFRESH_EVERY if plan.periodic else math.inf)
        self.next_refresh = now + self._period
        self.next_change = math.inf
        """When a document is next expected to cross a time bound."""
        self._slow_run, self._slow_rerun = False, True
        self.failures = 0
        self._rerun_allowed = self.not_before = self._retry = -math.inf

    def due(
        self, backlog: Backlog, *, rerun: bool, urgent: bool, trailing: float | None, news: bool
    ) -> float:
        """When the next step is due.

        `trailing` is since when a view that it follows has been ahead of it or busy. `news` tells whether
        anything has happened since the last failure.
        """
        if self.failures:
            return self.not_before if news else self._retry
        if urgent:
            return self.not_before
        due = math.inf
        if backlog:
            due = min(backlog.last + self._view.debounce, backlog.first + self._view.max_delay)
            if rerun:
                # Resting spares the server while a bulk write lasts, and is of no use once that is over.
                is_bulk = backlog.has_overflowed and self._view.min_interval is None
                is_over = backlog.last_burst + _LULL if is_bulk and backlog.last_burst else math.inf
                due = max(due, min(self._rerun_allowed, is_over))
        elif trailing is not None:
            # It steps along with that view, unless it would rather wait and see what that view has changed.
            due = trailing + (self._view.max_delay if self._view.debounce else 0)
            due = max(due, self._rerun_allowed) if self._reruns_for_inputs else due
        return max(self.not_before, min(due, self.next_change, max(self.next_refresh, self._rerun_allowed)))

    def is_slow(self, *, rerun: bool) -> bool:
        """Whether the next step is likely to be slow, judging by the last one of the same kind."""
        return self._slow_rerun if rerun else self._slow_run

    def resumed(self, age: float) -> None:
        """Note that another process last rebuilt the view `age` seconds ago."""
        self.next_refresh -= min(max(age, 0), self._period) if self._period < math.inf else 0

    def ran(self, now: float, took: float, *, rerun: bool, rest: bool) -> None:
        self.failures, self.not_before = 0, -math.inf
        if not rerun:
            self._slow_run = took > _SLOW
            return
        self._slow_rerun = took > _SLOW
        self.refreshed(now)
        if rest:
            least = self._view.min_interval
            self._rerun_allowed = now + (_REST * took if least is None else least)

    def refreshed(self, now: float) -> None:
        self.next_refresh = now + self._period

    def failed(self, now: float, took: float) -> None:
        self.not_before = now + max(_LEAST_PAUSE, _REST * took)
        backoff = min(_FIRST_RETRY * 2 ** min(self.failures, 10), _LAST_RETRY)
        self._retry = max(now + backoff, self.not_before)
        self.failures += 1

    def hold_until(self, time: float) -> None:
        self.not_before = self._retry = time
