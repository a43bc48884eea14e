"""The state of one view, from which its status document is written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from bson import Timestamp

from materializer.daemon.registry import Spec
from materializer.engine import Costs, Progress
from materializer.engine.failures.skips import skipped_in
from materializer.errors import ViewError
from materializer.plan import Plan
from materializer.plan.printing import stage_names
from materializer.records import FORMAT
from materializer.records.leases import Lease
from materializer.targets.late_spans import count_late
from materializer.targets.naming import partition_in
from materializer.targets.placement import Placement
from materializer.targets.row_dates import as_datetime
from materializer.views.definition import Definition
from materializer.views.failure import Failure
from storage.server.driver import Document

_STEPS_UNTOLD, _SECONDS_UNTOLD, _SHARE_UNTOLD = 100, 2.0, 0.1
"""Writing the status costs about as much oplog as a small step, so it waits for so many, or so much work."""


class Summary(NamedTuple):
    """The part of a status that tells whether the whole is worth writing."""

    lasting: Document
    """The fields that an ordinary step leaves as they are."""
    steps: int
    seconds: float
    table_bytes: int


class FieldsStatus(NamedTuple):
    """How the fields that a view keeps with `into` are doing. Its rows go on whatever this says."""

    progress: float | None = None
    """From 0 to 1, during a pass over all documents."""
    error: str | None = None
    error_code: str | None = None
    skipped: int = 0
    stopped: Sequence[str] = ()
    """The prefixes of the tenants in which a document refuses."""

    @property
    def state(self) -> str:
        return "errored" if self.error else "ok" if self.progress is None else "building"

    def document(self) -> Document:
        return {**self._asdict(), "state": self.state, "stopped": list(map(partition_in, self.stopped))}


@dataclass
class ViewStatus:
    spec: Spec
    plan: Plan | None
    placement: Placement | None
    error: ViewError | None
    inputs: frozenset[str] = frozenset()
    plain_inputs: frozenset[str] = frozenset()
    """Those of the inputs that it does not follow, and reads as it would any collection."""
    fellows: frozenset[str] = frozenset()
    """The other views with the same `together`."""
    failure: Failure | None = None
    """What the error was traced to."""
    delay: ViewError | None = None
    """What its work is waiting for, through no fault of its own."""
    costs: Costs = field(default_factory=Costs)
    building: bool = True
    progress: Progress = field(default_factory=Progress)
    tried: Timestamp | None = None
    """The cut of the last step that failed."""
    answered: Timestamp | None = None
    """The last refresh request whose rebuild has ended, well or badly."""
    steps: int = 0
    fields: FieldsStatus = field(default_factory=FieldsStatus)
    _written: Summary | None = None

    def summary(self, daemon: str, lease: Lease) -> Summary:
        table_bytes = sum(lease.checkpoint.get("sizes", {}).values())
        return Summary(
            self._lasting(daemon, lease), self.steps, sum(self.costs.seconds.values()), table_bytes
        )

    def is_worth_writing(self, now: Summary) -> bool:
        """Whether a status tells more than the last one, besides a later time and small costs."""
        last = self._written
        if last is None or last.lasting != now.lasting:
            return True
        if abs(now.table_bytes - last.table_bytes) > _SHARE_UNTOLD * last.table_bytes:
            return True
        return now.steps - last.steps >= _STEPS_UNTOLD or now.seconds - last.seconds >= _SECONDS_UNTOLD

    def written(self, summary: Summary) -> None:
        self._written = summary

    @property
    def state(self) -> str:
        if self.spec.paused:
            return "paused"
        if self.error is not None:
            return "cycle" if self.error.code == "cycle" else "errored"
        return "building" if self.building else "ok"

    def nodes(self, lease: Lease) -> list[Document]:
        plan, sizes = self.plan, lease.checkpoint.get("sizes", {})
        return (
            [
                {
                    "title": ", ".join(operator.description.title for operator in node.operators),
                    "stages": stage_names(node),
                    "inputs": plan.inputs_of(*node.operators),
                    "cost": "; ".join(
                        dict.fromkeys(operator.description.cost for operator in node.operators)
                    ),
                    "server_seconds": round(self.costs.seconds[index], 4),
                    "documents": self.costs.documents[index],
                    "table_bytes": sum(
                        sizes.get(table.name, 0) for each in node.operators for table in each.tables
                    ),
                }
                for index, node in enumerate(plan.nodes)
            ]
            if plan
            else []
        )

    def document(self, summary: Summary, lease: Lease, now: datetime | None) -> Document:
        costs = {"table_bytes": summary.table_bytes, "nodes": self.nodes(lease), "load": self.costs.load}
        return {**summary.lasting, "as_of": lease.right_at, **costs, "load_at": now}

    def _lasting(self, daemon: str, lease: Lease) -> Document:
        assert self.spec.declared is not None
        plan, state, together = self.plan, self.state, self.spec.declared.together
        freezing = lease.checkpoint.get("freezing", {})
        status = {
            "_id": self.spec.declared.id,
            "state": state,
            "strategy": plan and plan.strategy,
            "reason": plan and plan.reason,
            "rows": lease.rows,
            "skipped": skipped_of(lease),
            "kept": freezing.get("kept", 0),
            "late": late_of(lease),
            "partial": list(map(as_datetime, freezing.get("partial", ()))),
            "stopped": list(map(partition_in, sorted(lease.checkpoint.get("stopped", ())))),
            "daemon": daemon,
            "target": self.spec.declared.target,
            "partition": self.placement and self.placement.form.partition,
            "source_partition_field": next(iter(plan.scope), None) if plan else None,
            "form": plan and self.spec.view.form,
            "inputs": sorted(self.inputs),
            "plain_inputs": sorted(self.plain_inputs),
            "together": together,
            "joined": together is not None and lease.checkpoint.get("together") == together,
            "fellows": sorted(self.fellows),
            "format": FORMAT,
            "view": self.spec.name,
            "term": lease.term,
            "definition": self.spec.declared.digest,
            "planned_with": plan and {"setting": vars(plan.setting), "fallbacks": vars(plan.fallbacks)},
            # `wait` asks for a rebuild of such a view, which is what `lookback` is there to avoid.
            "blind": bool(plan and plan.has_no_events and not self.spec.view.lookback),
            "tried": self.tried,
            "answered": self.answered,
        }
        if isinstance(view := self.spec.declared.definition, Definition) and view.into:
            status |= {"into": view.into.collection, "fields": self.fields.document()}
        if state == "building":
            status |= {"phase": self.progress.phase, "progress": round(self.progress.fraction, 4)}
        if self.delay is not None:
            status["delay"] = {"error": str(self.delay), "code": self.delay.code}
        if state in ("errored", "cycle") and self.error is not None:
            status |= {"error": str(self.error), "error_code": self.error.code}
            status["failure"] = self.failure and self.failure.document()
        return status


def skipped_of(lease: Lease) -> int:
    return skipped_in(lease.checkpoint.get("skipped", {}))


def late_of(lease: Lease) -> int:
    return count_late(lease.checkpoint.get("freezing", {}).get("late", ()))


def wall_of(time: Timestamp) -> datetime:
    return time.as_datetime().astimezone(UTC).replace(tzinfo=None)
