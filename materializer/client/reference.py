"""The pipelines that a view's rows are compared with: the user's own, for each partition.

They share with the plan only what a view means, and the orders that it settles. No rewrite for speed is here.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bson import DatetimeMS, Timestamp

from materializer.client.overlay import Overlay
from materializer.client.sources import Sources
from materializer.errors import ViewError
from materializer.operators.base.queries import HORIZON
from materializer.operators.group.keys import group_value
from materializer.pipeline.analysis.identity import identify
from materializer.pipeline.clock import bind_clock
from materializer.pipeline.effects import fields_set
from materializer.pipeline.facts import Facts
from materializer.pipeline.partitions import PARTITION, Gathering
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    all_stages,
    at_start,
    collection_of,
    kind_of,
    map_subpipelines,
    name_of,
    partition_of,
    reading,
    subpipeline,
    united,
)
from materializer.plan import Plan, rewrites
from materializer.plan.written import written
from materializer.targets.naming import partition_in, prefix_of
from materializer.views.definition import Definition
from materializer.views.failure import Failure
from storage.values import raw
from storage.values.form import Form

_MOST_READS = 100_000_000
"""Documents. With no index on the partition field, the run for each partition reads all of a collection."""


@dataclass(frozen=True)
class Reference:
    view: Definition
    facts: Mapping[str, Facts]
    plan: Plan
    as_of: Timestamp
    skipped: Sequence[tuple[int, Failure]]
    """What the view leaves out, each with the number of its node."""
    overlay: Overlay
    needed_from: float | None = None
    """If set, the documents that only rows with an earlier date need are left out, as the daemon does."""

    @property
    def variables(self) -> dict[str, Any]:
        return {} if self.needed_from is None else {HORIZON: DatetimeMS(math.floor(self.needed_from))}

    async def partitions(self, sources: Sources) -> list[str]:
        """The prefixes of the partitions that have a document."""
        partitioning, found = self.plan.partitioning, set[str]()
        assert partitioning is not None
        stages = [*partitioning.spreading, {"$group": {"_id": f"${PARTITION}"}}, {"$replaceWith": "$_id"}]
        names = sorted(united(self.plan.source, self.as_written) - self.plan.unpartitioned)
        for name in names:
            async for each in sources.read(name, self.overlay.applied(name, stages)):
                found.add(prefix_of(raw.fields(each)[b"v"]))
        for name in (name for name in names if not self.facts[name].finds(partitioning.field)):
            if len(found) * await sources.count(name) > _MOST_READS:
                raise ViewError(
                    f"A run for each of {len(found):,} partitions would read all of {name!r} each time.",
                    f"Create an index that starts with {partitioning.field!r}, or verify one partition.",
                    code="refused",
                )
        return sorted(prefix for prefix in found if partition_in(prefix) is not None)

    @property
    def as_written(self) -> Pipeline:
        return written(self.view, self.facts, {}).pipeline

    @property
    def breaks_ties(self) -> bool:
        """Whether an order that the pipeline leaves open shows, so that the view settles it by `_id`."""
        stages = list(self.as_written)
        return self.plan.fallbacks.refusal is None and rewrites.stabilise_order(stages) != stages

    @property
    def reordered_input(self) -> str | None:
        """A collection to which the overlay gives another order than the view saw, if that can show."""
        # After a refusal the view settles no order, and a collation can hold two `_id`s equal.
        if self.plan.fallbacks.refusal is not None or self._is_collated:
            return min(self.overlay.patches, default=None)
        return self.overlay.reordered_join(self._on_stored_rows(self.view.partition, keeps_id=False))

    @property
    def _is_collated(self) -> bool:
        return self.plan.collation is not None and self.plan.collation["locale"] != "simple"

    def pipeline(self, partition: Any, *, keeps_id: bool) -> list[Stage]:
        """The stages for one partition, or for a view with none. `keeps_id` keeps a row's former `_id`."""
        return self.overlay.applied(self.plan.source, self._on_stored_rows(partition, keeps_id=keeps_id))

    def _on_stored_rows(self, partition: Any, *, keeps_id: bool) -> list[Stage]:
        view, plan = self.view, self.plan
        form = Form(partition, view.partition_by or view.partition_field or plan.setting.partition_field)
        stages = written(
            view, self.facts, form.scope_under_collation if self._is_collated else form.scope
        ).pipeline
        if keeps_id:
            # The row of a `$count` has no `_id`, and the view knows it by that of its one group.
            of_count = {"$set": {"_id": {"$ifNull": ["$_id", None]}}}
            stages = [*identify(stages, view.key_fields, plan.fallbacks.by_content)[1], of_count]
        if plan.fallbacks.refusal is None:
            stages = rewrites.stabilise_order(rewrites.stabilise_arrays(stages), view.key_fields or ())
            if view.freeze and self.needed_from is not None:
                stages = rewrites.leave_out_frozen(rewrites.spell_out_groups(stages), view.freeze)
            stages = rewrites.order_joins(stages, self.facts)
            stages = rewrites.order_sources(plan.source, stages, self.facts, plan.copied)
        stages = self._without_documents(plan.source, self._without_groups(stages, partition))
        return [*bind_clock(stages, self.as_of), *([{"$unset": view.stamp}] if view.stamp else [])]

    def _without_documents(self, source: str, pipeline: Pipeline) -> Pipeline:
        """Leave the skipped documents out. One that the pipeline itself takes in can still be joined."""
        entering = united(source, pipeline)

        def filtered(collection: str, stages: Pipeline) -> Pipeline:
            ids = [f.key for _, f in self.skipped if (f.kind, f.collection) == ("document", collection)]
            return at_start(_unless_in("$_id", ids), stages)

        def inside(stage: Stage) -> Stage:
            stage = map_subpipelines(stage, lambda inner: list(map(inside, inner)))
            name, collection = name_of(stage), collection_of(stage)
            if collection and (name == "$unionWith" or (name == "$lookup" and collection not in entering)):
                inner = filtered(collection, subpipeline(stage))
                return reading(stage, collection, inner) if inner else stage
            return stage

        return filtered(source, list(map(inside, pipeline)))

    def _without_groups(self, pipeline: Pipeline, partition: Any) -> Pipeline:
        """Leave the skipped groups and windows out. The plan has their stages in the same order."""
        planned = [id(stage) for stage in _merging(self.plan.pipeline) if not isinstance(stage, Gathering)]
        keys: dict[int, list[Any]] = {}
        for number, failure in self.skipped:
            if failure.kind in ("group", "window") and failure.partition in (None, partition):
                head = self.plan.nodes[number].head
                if id(head.groups_by) in planned:
                    keys.setdefault(planned.index(id(head.groups_by)), []).append(failure.key)
        if not keys:
            return pipeline
        pipeline = rewrites.spell_out_groups(pipeline)
        left_out = {id(stage): keys.get(place, []) for place, stage in enumerate(_merging(pipeline))}

        def filtered(stages: Pipeline) -> Pipeline:
            return [
                each
                for stage in stages
                for each in (
                    *_unless_in(_key_of(stage), left_out.get(id(stage), ())),
                    map_subpipelines(stage, filtered),
                )
            ]

        return filtered(pipeline)


def _merging(pipeline: Pipeline) -> list[Stage]:
    return [stage for stage in all_stages(pipeline) if kind_of(stage).merges]


def _key_of(stage: Stage) -> Any:
    is_group = kind_of(stage).replaces
    return group_value(fields_set(stage).get("_id")) if is_group else {"$ifNull": [partition_of(stage), None]}


def _unless_in(value: Any, values: Sequence[Any]) -> Pipeline:
    """The limit keeps the server from moving the stages that fail ahead of the filter."""
    others = {"$match": {"$expr": {"$not": {"$in": [value, {"$literal": list(values)}]}}}}
    return [others, {"$limit": 2**62}] if values else []
