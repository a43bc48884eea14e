"""How one view stands, as its status and the heartbeat tell it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from bson import Timestamp

from materializer.daemon.registry import Spec
from materializer.errors import ViewError
from materializer.planner import Plan
from materializer.records import FORMAT
from materializer.records.leases import Lease
from materializer.strategies.state import share_before
from materializer.targets.placement import Placement
from storage.driver import Document


@dataclass
class Standing:
    spec: Spec
    plan: Plan | None
    placement: Placement | None
    error: ViewError | None
    inputs: frozenset[str] = frozenset()
    building: bool = True
    fraction: float = 0.0
    tried: Timestamp | None = None
    """The cut of the last run that failed."""
    answered: Timestamp | None = None
    """The last refresh request whose rerun has ended, well or badly."""

    @property
    def state(self) -> str:
        if self.spec.paused:
            return "paused"
        if self.error is not None:
            return "cycle" if self.error.code == "cycle" else "errored"
        return "building" if self.building else "ok"

    def document(self, daemon: str, lease: Lease) -> Document:
        assert self.spec.declared is not None
        progress, state = lease.progress, self.state
        status = {
            "_id": self.spec.declared.id,
            "state": state,
            "strategy": self.plan and self.plan.strategy,
            "reason": self.plan and self.plan.reason,
            "as_of": None if progress.build or progress.torn else progress.time,
            "rows": progress.rows,
            "daemon": daemon,
            "target": self.spec.declared.target,
            "partition": self.placement and self.placement.form.partition,
            "source_partition_field": next(iter(self.plan.scope), None) if self.plan else None,
            "form": self.plan and self.spec.view.form,
            "inputs": sorted(self.inputs),
            "format": FORMAT,
            "view": self.spec.name,
            "term": lease.term,
            "definition": self.spec.declared.digest,
            "by_content": progress.by_content,
            "blind": bool(self.plan and self.plan.blind),
            "tried": self.tried,
            "answered": self.answered,
        }
        if state == "building":
            status["progress"] = round(self._progress(lease), 4)
        if state in ("errored", "cycle") and self.error is not None:
            status |= {"error": str(self.error), "error_code": self.error.code}
        return status

    def _progress(self, lease: Lease) -> float:
        build = lease.progress.build
        if build is None or self.plan is None:
            return self.fraction
        share = min(build.done / max(build.total, 1), 0.99)
        if self.plan.strategy not in ("delta", "staged"):
            return share
        if build.phase == "source":
            return 0.8 * share
        return 0.8 + 0.2 * (share_before(build.boundary[0]) if build.boundary else 0)


def wall_of(time: Timestamp) -> datetime:
    return time.as_datetime().astimezone(UTC).replace(tzinfo=None)
