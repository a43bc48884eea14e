"""A joined array that is read only through `$size`, `$sum`, `$avg`, `$min` and `$max` becomes one group.

>>> join = {"$lookup": {"from": "reviews", "localField": "_id", "foreignField": "product", "as": "all"}}
>>> joined, projected = group_joined_totals([join, {"$project": {"n": {"$size": "$all"}}}])
>>> joined["$lookup"]["pipeline"]
[{'$group': {'_id': None, 'total0': {'$sum': 1}}}]
>>> projected
{'$project': {'n': {'$ifNull': [{'$first': '$all.total0'}, 0]}}}
"""

from functools import partial
from typing import Any

from materializer.pipeline.analysis.equality import equality_of, leading_matches
from materializer.pipeline.effects import discarded, meets_other_documents, passing, paths_read
from materializer.pipeline.expressions import WHOLE, map_expressions
from materializer.pipeline.stages import ROW_LOCAL, Pipeline, Stage, name_of, subpipeline

_OF_NOTHING = {"$sum": 0, "$avg": None, "$min": None, "$max": None}
_READING_ONE_DOCUMENT = (ROW_LOCAL - {"$redact"}) | {"$group", "$sort", "$skip", "$limit", "$lookup"}


def group_joined_totals(pipeline: Pipeline) -> Pipeline:
    stages = list(pipeline)
    for index, stage in enumerate(stages):
        if _may_join_many(stage):
            stages[index:] = _grouped(stage, stages[index + 1 :])
    return stages


def _may_join_many(stage: Stage) -> bool:
    equality = equality_of(stage) if "from" in stage.get("$lookup", ()) else None
    if equality is None or equality.foreign.path == ("_id",) or "." in stage["$lookup"]["as"]:
        return False
    return len(leading_matches(subpipeline(stage))) == len(subpipeline(stage))


def _grouped(join: Stage, later: Pipeline) -> Pipeline:
    """The stages as they are, unless they drop the array and read it in no other way."""
    name, totals, changed = join["$lookup"]["as"], list[Any](), []
    for stage in later:
        if name_of(stage) not in _READING_ONE_DOCUMENT or meets_other_documents(stage):
            break
        read = {path[:1] for path in paths_read(_mapped(stage, partial(_replaced, name, lambda *_: None)))}
        if read & {WHOLE, (name,)}:
            break
        changed.append(_mapped(stage, partial(_replaced, name, partial(_read_from_group, name, totals))))
        if discarded(stage, [name]) and totals:
            group = {"_id": None, **{f"total{place}": each for place, each in enumerate(totals)}}
            grouping = {**join["$lookup"], "pipeline": [*subpipeline(join), {"$group": group}]}
            return [{"$lookup": grouping}, *changed, *later[len(changed) :]]
        if not passing(stage, [name]):
            break
    return [join, *later]


def _mapped(stage: Stage, change: Any) -> Stage:
    """A `$group`'s own `$sum` of a path is an accumulator over its documents, not a read of one array."""
    if name_of(stage) != "$group":
        return map_expressions(stage, change)

    def inside(field: str, value: Any) -> Any:
        is_accumulator = field != "_id" and isinstance(value, dict)
        return {name: change(each) for name, each in value.items()} if is_accumulator else change(value)

    return {"$group": {field: inside(field, value) for field, value in stage["$group"].items()}}


def _replaced(array: str, by: Any, expression: Any) -> Any:
    if isinstance(expression, list):
        return [_replaced(array, by, item) for item in expression]
    if not isinstance(expression, dict) or "$literal" in expression:
        return expression
    for operator, argument in expression.items() if len(expression) == 1 else ():
        path = argument[0] if isinstance(argument, list) and len(argument) == 1 else argument
        if operator == "$size" and path == f"${array}":
            return by("$sum", 1)
        if operator in _OF_NOTHING and isinstance(path, str) and path.startswith(f"${array}."):
            return by(operator, "$" + path.removeprefix(f"${array}."))
    return {name: _replaced(array, by, item) for name, item in expression.items()}


def _read_from_group(array: str, totals: list[Any], operator: str, argument: Any) -> Any:
    if {operator: argument} not in totals:
        totals.append({operator: argument})
    return {
        "$ifNull": [{"$first": f"${array}.total{totals.index({operator: argument})}"}, _OF_NOTHING[operator]]
    }
