"""Which failures of a step are not the view's fault, and how the next try should differ."""

from dataclasses import dataclass
from typing import Any

from pymongo.errors import OperationFailure

from materializer.causes import Cause
from materializer.daemon.host import Host
from materializer.daemon.registry import Spec
from materializer.daemon.rounds.turn import TurnLost
from materializer.engine import Diagnosis, Engine, Rebuild, Replan, StepLimits, StepTooLarge
from materializer.errors import Drift
from materializer.pipeline.analysis.identity import NoIdentity
from materializer.records.heartbeats import end_sessions_of_the_dead
from materializer.troubles import LASTING
from storage.errors import Overtaken
from storage.server.faults import Fault, fault_of, is_from_the_driver, may_be_of_the_request

_RETRY = 0.2
_REFUSALS = 3
"""After this many snapshots in a row were unavailable, it is the view's own time that cannot be read."""
_DRIFTS = 3
_OF_THE_VIEW = (Fault.OF_THE_VIEW, Fault.TOO_LARGE, Fault.UNAUTHORIZED)


@dataclass(frozen=True)
class Remedy:
    rebuild: Cause | None = None
    pause: float | None = None
    moves_on: bool = False
    """Whether the next step needs a new cut."""


class Recovery:
    """Chooses the remedy for a failed step, and remembers what failures have shown about the view."""

    def __init__(self, spec: Spec, host: Host) -> None:
        self.learnt: dict[str, Any] = {}
        """Fields of `PlanFallbacks` that no commit has recorded yet."""
        self.limits = StepLimits(host.settings)
        self.diagnosis = Diagnosis()
        self._host, self._name = host, spec.name
        self._refusals = self._drifts = self._unexplained = 0
        self._has_overrun = False
        """Whether a rerun has lost its snapshot since the last one that ended."""

    def succeeded(self, *, is_whole: bool) -> None:
        self._host.troubles.succeeded("run", self._name)
        self._refusals, self._unexplained, self.learnt = 0, 0, {}
        self._drifts *= not is_whole
        self._has_overrun &= not is_whole

    def remedy(self, error: Exception, engine: Engine | None) -> Remedy | None:
        """Give the remedy for an error, or None if the view itself is at fault."""
        if isinstance(error, Rebuild):
            return Remedy(error.cause)
        if isinstance(error, Drift):  # if a rebuild drifts too, the fault is the daemon's
            self._drifts += 1
            return Remedy("drift") if self._drifts < _DRIFTS else None
        if isinstance(error, Replan | NoIdentity):
            self.learnt |= error.learnt if isinstance(error, Replan) else {"by_content": True}
            return Remedy()
        if isinstance(error, StepTooLarge | TurnLost):
            return Remedy()
        if isinstance(error, Overtaken):
            return Remedy("drift" if type(error) is Overtaken else None, _RETRY)
        fault = fault_of(error)
        if not is_from_the_driver(error) or fault in _OF_THE_VIEW:
            return None
        self._unexplained += may_be_of_the_request(error)
        if may_be_of_the_request(error) and self._unexplained >= LASTING:
            return None  # before it counts against the daemon, whose restart would not help
        # Only a node with no table needs the past. Any other can simply go on at a later cut.
        lost: Cause | None = "snapshot_gone" if engine and engine.plan.reads_the_past else None
        if fault is Fault.SNAPSHOT_GONE:
            is_bound = engine is not None and engine.is_bound_to_its_cut
            # Work that is bound to its cut never moves on, so only this shows that changes outrun it.
            if engine and is_bound and engine.lease.is_torn and self.limits.overtaken():
                self.learnt["copies_sources"] = True
            # All of such work needs the same two snapshots, however many steps it takes.
            may_try_again = self.limits.overran(_age_of_snapshot(error, engine), size_matters=not is_bound)
            if engine and engine.plan.strategy == "rerun":  # the first may be gone for a pause or a failover
                may_try_again, self._has_overrun = not self._has_overrun, True
            return Remedy(lost, moves_on=True) if may_try_again else None
        pause = self._host.troubles.failed("run", error, self._name)
        if fault is Fault.CONFLICT:
            self._host.metrics.conflicts.labels(self._name).inc()
            self._host.tidy(lambda: end_sessions_of_the_dead(self._host.db))
            return Remedy(pause=self._host.settings.rewatch)
        self._refusals += fault is Fault.SNAPSHOT_UNAVAILABLE
        return Remedy(lost, pause, moves_on=True) if self._refusals >= _REFUSALS else Remedy(pause=pause)


def _age_of_snapshot(error: Exception, engine: Engine | None) -> float:
    """In seconds, of the oldest that the step read when the server refused it. It is 0 if unknown."""
    now = (error.details or {}).get("operationTime") if isinstance(error, OperationFailure) else None
    if engine is None or engine.cut is None or now is None:
        return 0
    before = engine.state.before if engine.state and engine.is_bound_to_its_cut else None
    return float(now.time - (before or engine.cut).time)
