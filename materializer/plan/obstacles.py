"""The things that make any stage a Whole node, such as randomness or an unknown operator."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from materializer.pipeline.analysis.repeatable import RANDOM, REPEATABLE
from materializer.pipeline.clock import CLOCK_VARIABLES
from materializer.pipeline.expressions import operators, variables
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline, all_stages, name_of

_ADVICE = {
    "$bucketAuto": "Use $bucket with fixed boundaries.",
    "$densify": 'Give it partitionByFields, and bounds of "partition" or, from MongoDB 8.0, of two values.',
}
_ADVICE_BEFORE_A_GROUP = _ADVICE | dict.fromkeys(
    ("$setWindowFields", "$fill"), "Give it a partitionBy, or put a $group before it."
)


@dataclass(frozen=True)
class Obstacle:
    reason: str
    advice: str = ""
    periodic: bool = False
    has_no_events: bool = False
    reads_everything: bool = False


def in_collections(facts: Mapping[str, Facts], has_period: bool) -> Iterator[Obstacle]:
    for name, known in facts.items():
        if known.kind == "timeseries":
            yield Obstacle(
                f"{name!r} is a time series collection, which gives no change events: rerun on refresh_every",
                "If it groups by time, set lookback to how late its data can come."
                if has_period
                else "Set refresh_every to how stale the view may be, and lookback if it groups by time.",
                periodic=True,
                has_no_events=True,
            )
        elif known.kind == "capped":
            yield Obstacle(
                f"{name!r} is a capped collection, which can lose documents with no event: "
                "rerun on a change and on refresh_every",
                "Use an ordinary collection with a TTL index.",
                periodic=True,
            )


def of_whole_stage(stages: Pipeline, is_reduced: bool) -> Obstacle:
    """Say why no rule takes the first of these stages. A reason that needs `refresh_every` comes first."""
    name = name_of(stages[0])
    advice = _ADVICE if is_reduced else _ADVICE_BEFORE_A_GROUP
    needs_all = Obstacle(f"{name} needs all of its input", advice.get(name, ""))
    first, later = list(in_stages(stages[:1])), list(in_stages(stages[1:]))
    return min([*first, needs_all, *later], key=lambda obstacle: not obstacle.periodic)


def differs_each_time(pipeline: Pipeline, *, is_periodic: bool) -> bool:
    """Whether two runs on the same documents can differ. Unless it is periodic, the clock is only a bound."""
    return any(
        name_of(stage) == "$sample"
        or operators(stage) & RANDOM
        or (is_periodic and variables(stage) & CLOCK_VARIABLES)
        for stage in all_stages(pipeline)
    )


def in_stages(pipeline: Pipeline) -> Iterator[Obstacle]:
    for stage in all_stages(pipeline):
        name, used = name_of(stage), operators(stage)
        for variable in sorted(variables(stage) & CLOCK_VARIABLES):
            yield Obstacle(
                f"{name} uses {variable} other than as a bound, so the result changes with the clock: "
                "rerun on a change and on refresh_every",
                "Compare a field with $$NOW in a $match, $set or $project of the outermost pipeline. "
                "Keep the date itself in the row, and work out ages when you read it.",
                periodic=True,
            )
        if name == "$sample" or used & RANDOM:
            random = "$sample" if name == "$sample" else f"{min(used & RANDOM)} in {name}"
            yield Obstacle(
                f"{random} gives another result each time",
                "For a stable sample of about one in 10, use "
                '{$match: {$expr: {$eq: [{$mod: [{$toHashedIndexKey: "$_id"}, 10]}, 0]}}}.',
            )
        for operator in sorted(used - REPEATABLE - RANDOM):
            yield Obstacle(
                f"{operator} in {name} is not known to depend on one document alone",
                "Leave it out of the view, and apply it when you read the rows.",
                reads_everything=True,
            )
