"""Telling the status, the log and the metrics what a view's steps come to."""

from functools import cache, partial
from typing import Protocol

import structlog

from materializer.causes import PLANNED, Cause
from materializer.daemon.host import Host
from materializer.daemon.worker.failures import as_view_error
from materializer.daemon.worker.status import ViewStatus
from materializer.engine import BadData, Costs, Engine, Progress, progress_of

log = structlog.get_logger()


class Report(Protocol):
    def __call__(self, *, at_once: bool) -> None: ...


class Announcer:
    def __init__(self, host: Host, status: ViewStatus, report: Report) -> None:
        self._host, self._status, self._report = host, status, report
        self._name = status.spec.name
        self._is_unreported = True
        self._runs = cache(partial(host.metrics.runs.labels, self._name))
        self._duration = cache(partial(host.metrics.duration.labels, self._name))

    @property
    def costs(self) -> Costs:
        return self._status.costs

    @property
    def is_building(self) -> bool:
        return self._status.building

    def opened(self, engine: Engine, *, rebuilds: bool) -> None:
        status = self._status
        if status.plan and status.plan.fallbacks != engine.plan.fallbacks:
            status.costs = Costs()
        status.plan, status.placement = engine.plan, engine.target.placement
        status.building, self._is_unreported = rebuilds or engine.lease.right_at is None, True
        status.progress = progress_of(engine.state) if engine.state and status.building else Progress()
        if status.building:
            self._report(at_once=True)

    def fell_back(self, cause: Cause) -> None:
        if (self._status.plan or self._status.spec.plan).strategy != "rerun":
            log.info("rebuilding", view=self._name, reason=cause)
            if cause not in PLANNED:
                self._host.metrics.fallbacks.labels(self._name, cause).inc()

    def progressed(self, progress: Progress) -> None:
        self._status.progress = progress._replace(
            fraction=max(self._status.progress.fraction, progress.fraction)
        )
        self._report(at_once=False)

    def stepped(self, engine: Engine, rebuild: Cause | None, took: float, *, fell_back: bool) -> None:
        status, plan, lease = self._status, engine.plan, engine.lease
        log.debug("run_committed", view=self._name, rerun=rebuild, rows=lease.rows, seconds=round(took, 4))
        self._runs("rerun" if fell_back else plan.strategy).inc()
        self._duration().observe(took)
        is_built, status.steps = lease.right_at is not None, status.steps + 1
        if status.state != "ok" and is_built:
            log.info("view_ok", view=self._name, strategy=plan.strategy, rows=lease.rows)
        status.error, status.building = None, not is_built
        if is_built or rebuild:
            status.progress = Progress()
        if is_built:
            status.answered = lease.request
        elif engine.state:
            self.progressed(progress_of(engine.state))

    def errored(self, error: Exception) -> None:
        failure = as_view_error(self._name, error)
        if str(failure) != str(self._status.error):
            log.error(
                "view_errored", view=self._name, code=failure.code, next_step="See `materializer status`."
            )
        self._host.metrics.failures.labels(self._name, failure.code).inc()
        self._host.troubles.succeeded("run", self._name)  # the status tells of it from now on
        self._status.error = failure
        self._status.failure = error.failure if isinstance(error, BadData) else None

    def report(self, *, has_new_state: bool) -> None:
        self._report(at_once=self._is_unreported or has_new_state)
        self._is_unreported = False
