"""Sorting the arrays whose order the server leaves open, so that equal input gives equal rows.

>>> stabilise_arrays([{"$group": {"_id": None, "tags": {"$addToSet": "$tag"}}}])[1:]
[{'$set': {'tags': {'$sortArray': {'input': '$tags', 'sortBy': 1}}}}]
"""

from typing import Any

from materializer.pipeline.effects import fields_set
from materializer.pipeline.expressions import map_expressions
from materializer.pipeline.stages import Pipeline, Stage, kind_of, map_subpipelines, parts
from materializer.pipeline.tags import TAG

_SET_ACCUMULATORS = {"$addToSet", "$setUnion"}
_SET_EXPRESSIONS = {"$setUnion", "$setIntersection"}


def stabilise_arrays(pipeline: Pipeline) -> Pipeline:
    stages: list[Stage] = []
    for stage in pipeline:
        stage = map_subpipelines(stage, stabilise_arrays)
        # In a stage with accumulators, a `$setUnion` may be one of them.
        stage = stage if kind_of(stage).merges else map_expressions(stage, _with_sorted_sets)
        stages += _of_window(stage) if "$setWindowFields" in stage else [stage, *sorting_after(stage)]
    return stages


def sorting_after(stage: Stage) -> Pipeline:
    name, spec = parts(stage)
    fields = [spec["as"]] if name == "$graphLookup" else []
    for field, accumulator in fields_set(stage).items() if kind_of(stage).merges else ():
        if field != "_id" and isinstance(accumulator, dict) and accumulator.keys() & _SET_ACCUMULATORS:
            fields.append(field)
    return [{"$set": {field: _sorted(f"${field}") for field in fields}}] if fields else []


def _of_window(stage: Stage) -> Pipeline:
    """A dotted output goes into each element of an array on its path, so reading it back would nest it."""
    spec, sorting = stage["$setWindowFields"], sorting_after(stage)
    sets = sorting[0]["$set"] if sorting else {}
    twins = {field: f"{TAG}_set{place}" for place, field in enumerate(sets) if "." in field}
    if not twins:
        return [stage, *sorting]
    output = spec["output"] | {twin: spec["output"][field] for field, twin in twins.items()}
    return [
        {"$setWindowFields": {**spec, "output": output}},
        {"$set": sets | {field: _sorted(f"${twin}") for field, twin in twins.items()}},
        {"$unset": list(twins.values())},
    ]


def _with_sorted_sets(expression: Any) -> Any:
    if isinstance(expression, list):
        return list(map(_with_sorted_sets, expression))
    if not isinstance(expression, dict) or "$literal" in expression:
        return expression
    inner = {name: _with_sorted_sets(item) for name, item in expression.items()}
    return _sorted(inner) if inner.keys() & _SET_EXPRESSIONS else inner


def _sorted(array: Any) -> Any:
    return {"$sortArray": {"input": array, "sortBy": 1}}
