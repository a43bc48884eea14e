"""Which failures of a run are not the view's fault, and how the next attempt should differ."""

from dataclasses import dataclass

from pymongo.errors import OperationFailure

from materializer.daemon.ranges import Pace
from materializer.daemon.registry import Spec
from materializer.errors import ViewError
from materializer.faults import SNAPSHOT_UNAVAILABLE, code_of, is_passing, is_snapshot_gone
from materializer.feed.causes import Cause
from materializer.pipeline.identity import NoIdentity
from materializer.planner import Plan
from materializer.settings import Settings
from materializer.strategies.run import Rebuild
from materializer.targets.diff import Drift
from storage.errors import Overtaken
from storage.transaction import is_conflict, is_too_large

_RETRY = 0.2


@dataclass(frozen=True)
class Remedy:
    rerun: Cause | None = None
    pause: float | None = None
    """Set when the run gives way to something else."""
    wrote_nothing: bool = False
    """Otherwise it may have committed, or written half of its groups, and only the lease can tell."""


class Recovery:
    """Also keeps what failures have taught about the view."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self.by_content = False
        self.snapshots = True
        self.pace = Pace(settings.build_range)
        self._reads_capped = any(facts.kind == "capped" for facts in spec.facts.values())
        self._rewatch = settings.rewatch

    def remedy(self, error: Exception, plan: Plan, *, narrowed: bool) -> Remedy | None:
        """None if it is an error of the view. `narrowed` tells that the run read only what had changed."""
        if isinstance(error, Rebuild | Drift):
            return Remedy(error.cause if isinstance(error, Rebuild) else "drift", wrote_nothing=True)
        if isinstance(error, NoIdentity) and not self.by_content:
            self.by_content = True
            return Remedy()
        if self._reads_capped and self.snapshots and _refuses_capped(error):
            self.snapshots = False
            return Remedy()
        if is_snapshot_gone(error):
            return Remedy("snapshot_gone") if plan.strategy != "rerun" and self.pace.overran() else None
        if is_conflict(error):
            return Remedy(pause=self._rewatch)
        if isinstance(error, Overtaken):
            return Remedy("drift" if type(error) is Overtaken else None, pause=_RETRY)
        if is_passing(error) and not is_too_large(error):
            return Remedy(pause=_RETRY)
        return Remedy("confirming_error") if narrowed and _may_be_of_the_plan(error) else None


def _refuses_capped(error: Exception) -> bool:
    return code_of(error) == SNAPSHOT_UNAVAILABLE and "capped" in str(error)


def _may_be_of_the_plan(error: Exception) -> bool:
    """A narrowed pipeline can fail where the whole one does not, so only a rerun may condemn the view."""
    return isinstance(error, OperationFailure) or (
        isinstance(error, ViewError) and error.code == "duplicate_key"
    )
