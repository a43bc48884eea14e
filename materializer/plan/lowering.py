"""From stages to nodes, by an allow-list. What no rule takes is Whole, with the reason."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from materializer.errors import ViewError
from materializer.operators import (
    clock,
    facets,
    freeze,
    group,
    lookup,
    recent,
    skip,
    top_k,
    union,
    whole,
)
from materializer.operators.base.draft import Draft
from materializer.operators.scan import scan, scan_output
from materializer.pipeline.analysis.bounds import bounds_in, without_bounds
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.stages import (
    ROW_LOCAL,
    Pipeline,
    Stage,
    all_stages,
    collection_of,
    collections_in,
    kind_of,
    must_be_first,
    name_of,
)
from materializer.plan.obstacles import Obstacle, in_stages, of_whole_stage
from materializer.plan.rewrites import order_sources


def _row_local(draft: Draft, stages: Pipeline) -> int:
    """A `$sort` is noted here, and applied by the operator that needs the order, if any does."""
    return draft.take(stages[0]) if name_of(stages[0]) in ROW_LOCAL | {"$sort"} else 0


RULES: Sequence[Callable[[Draft, Pipeline], int]] = [
    lookup.lower_uncorrelated,
    lookup.lower_grouped,
    lookup.lower_unwound,
    lookup.lower,
    clock.lower,
    freeze.lower,
    _row_local,
    group.lower,
    group.lower_whole,
    top_k.lower,
    skip.lower,
    union.lower,
    facets.lower,
]
"""Each is given the stages that remain, and says how many it has taken. The first to take any wins."""


@dataclass
class Lowering:
    reads: Callable[[str, Pipeline], frozenset[str]]
    """Tells which collections a pipeline on a source reads, also through standard views."""
    settles_order: bool
    obstacles: list[Obstacle] = field(default_factory=list)
    """Why stages are Whole."""

    def from_source(self, draft: Draft, pipeline: Pipeline) -> None:
        if draft.facts[draft.source].kind == "view":
            self.whole(draft, pipeline, Obstacle(f"{draft.source!r} is a standard view that is read whole"))
            return
        draft.open, done = scan(draft, draft.source), 0
        if draft.copies_sources:
            done = draft.take(*_leading_filters(pipeline))
            _note(draft, pipeline[:done])
            scan_output(draft, fields_needed(pipeline[done:]))
        self.onward(draft, pipeline, done)

    def from_recent(self, draft: Draft, pipeline: Pipeline, lookback: float) -> None:
        done = recent.start(draft, pipeline, lookback)
        if not done or any(in_stages(pipeline[:done])):
            raise ViewError(
                "`lookback` needs a time series source, and a $group by its time after stages that read only "
                "one measurement.",
                "Group by $dateTrunc of the time field, or remove `lookback`.",
                code="refused",
            )
        _note(draft, pipeline[:done])
        if any(map(bounds_in, all_stages(pipeline[done:]))):  # a group can outlast its measurements
            scan_output(draft, fields_needed(pipeline[done:]))
        self.onward(draft, pipeline, done)

    def onward(self, draft: Draft, stages: Pipeline, done: int = 0) -> None:
        blocked, ends_in_order = (
            [i for i, stage in enumerate(stages) if _is_blocked(stage)],
            draft.ends_in_order,
        )
        while done < len(stages):
            end = next((index for index in blocked if index >= done), len(stages))
            draft.ends_in_order, draft.open.later = ends_in_order or end < len(stages), stages[done:]
            taken = (
                next(filter(None, (rule(draft, stages[done:end]) for rule in RULES)), 0) if end > done else 0
            )
            _note(draft, stages[done : done + taken])
            done = (
                done + taken
                if taken
                else self._whole_from(draft, stages, done, max([done, *blocked]), ends_in_order)
            )
        draft.open.later = ()

    def whole(
        self, draft: Draft, pipeline: Pipeline, obstacle: Obstacle, *, ends_in_order: bool = False
    ) -> None:
        """All of the draft's pipeline so far, in one command on its source or else on copies."""
        is_periodic = obstacle.periodic or any(each.periodic for each in in_stages(pipeline))
        ordered = order_sources(draft.source, pipeline, draft.facts, at_end=ends_in_order)
        reads = self.reads(draft.source, pipeline)
        if self.settles_order and draft.must_copy(reads) and _can_run_on_copies(draft, pipeline):
            draft.nodes, draft.open = [], scan(draft, draft.source)
            done = draft.take(*_leading_filters(pipeline))
            _note(draft, pipeline[:done])
            whole.over_table(draft, pipeline[done:], (), obstacle.reason, "rerun", is_periodic)
            _note(draft, pipeline[done:])
        else:
            stages = ordered if self.settles_order else pipeline
            whole.over_source(draft, stages, reads, obstacle.reason, is_periodic)
            _note(draft, pipeline)
        self.obstacles.append(obstacle)

    def _whole_from(self, draft: Draft, stages: Pipeline, start: int, last: int, ends_in_order: bool) -> int:
        """Later stages cost less than the Whole node, so they join it unless they read another collection."""
        goes_on = collections_in(stages[last + 1 :]) and not draft.shows_order(stages[last + 1 :])
        end = last + 1 if goes_on else len(stages)
        is_reduced = any(node.head.description.strategy != "rows" for node in (*draft.nodes, draft.open))
        own, later, obstacle = stages[start:end], stages[end:], of_whole_stage(stages[start:end], is_reduced)
        is_narrowed = any(map(_narrows, stages[:start])) and not collections_in(own)
        if (is_reduced or is_narrowed or draft.trunk) and lookup.can_copy_all(draft, own):
            strategy = "staged" if is_reduced else "rerun"
            whole.over_table(draft, own, later, obstacle.reason, strategy, obstacle.periodic)
            _note(draft, own)
            self.obstacles.append(obstacle)
        else:
            self.whole(draft, stages[:end], obstacle, ends_in_order=ends_in_order)
        if later:
            scan_output(draft, fields_needed(later))
        return end


def _note(draft: Draft, stages: Pipeline) -> None:
    """Record that the open node stands for these stages."""
    draft.open.holds = [*draft.open.holds, *stages]


def _leading_filters(pipeline: Pipeline) -> Pipeline:
    return list(takewhile(lambda stage: name_of(stage) == "$match" and not any(in_stages([stage])), pipeline))


def _can_run_on_copies(draft: Draft, pipeline: Pipeline) -> bool:
    is_ordinary = draft.facts[draft.source].kind in ("collection", "missing")
    return is_ordinary and not any(map(must_be_first, pipeline[:1])) and lookup.can_copy_all(draft, pipeline)


def _narrows(stage: Stage) -> bool:
    """Whether reading a table of the stage's output costs less than reading the collections again."""
    kind = kind_of(stage)
    return (kind.is_row_local and kind.drops and not kind.multiplies) or bool(collection_of(stage))


def _is_blocked(stage: Stage) -> bool:
    """A sub-pipeline that is lowered by itself meets its own obstacles there."""
    if name_of(stage) in ("$facet", "$unionWith") or lookup.is_uncorrelated(stage):
        return False
    return any(in_stages([without_bounds(stage)]))
