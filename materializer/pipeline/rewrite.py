"""Rewrites that keep a pipeline's meaning, and settle what the server leaves open."""

from collections.abc import Sequence
from datetime import UTC
from itertools import pairwise
from typing import Any

from bson import Timestamp

from materializer.pipeline.expressions import map_expressions, map_texts
from materializer.pipeline.origin import keeps
from materializer.pipeline.stages import ROW_LOCAL, Pipeline, Stage, map_subpipelines, name_of, parts, path_of

CLOCK_VARIABLES = frozenset({"$$NOW", "$$CLUSTER_TIME"})

_BUCKET_FIELDS = {"groupBy", "boundaries", "default", "output"}


def spell_out_groups(pipeline: Pipeline) -> Pipeline:
    """`$count`, `$sortByCount` and `$bucket` as the `$group` that the server makes of them."""
    return [plain for stage in pipeline for plain in _spelled_out(stage)]


def make_repeatable(pipeline: Pipeline, key_fields: Sequence[str] = ()) -> Pipeline:
    """Order sets, and break ties under a `$limit`, so that equal input gives equal rows."""
    stages: list[Stage] = []
    for index, stage in enumerate(pipeline):
        name, spec = parts(stage)
        later = pipeline[index + 1 :]
        if name == "$sort" and spec and _is_cut_short(later):
            identity = [*(field for field in key_fields if keeps(later, path_of(field))), "_id"]
            stages.append({name: spec | {field: 1 for field in identity if field not in spec}})
        else:
            stages.append(map_subpipelines(stage, lambda inner: make_repeatable(spell_out_groups(inner))))
        if name == "$group" and (sets := _fields_of_sets(spec)):
            stages.append(
                {"$set": {field: {"$sortArray": {"input": f"${field}", "sortBy": 1}} for field in sets}}
            )
    return stages


def bind_clock(pipeline: Pipeline, as_of: Timestamp) -> Pipeline:
    values = {"$$NOW": as_of.as_datetime().astimezone(UTC), "$$CLUSTER_TIME": as_of}

    def bound(expression: Any) -> Any:
        return map_texts(expression, lambda text: {"$literal": values[text]} if text in values else text)

    return [
        map_subpipelines(map_expressions(stage, bound), lambda inner: bind_clock(inner, as_of))
        for stage in pipeline
    ]


def _spelled_out(stage: Stage) -> Pipeline:
    name, spec = parts(stage)
    if name == "$count":
        return (
            [{"$group": {"_id": None, spec: {"$sum": 1}}}, {"$project": {"_id": 0}}]
            if spec != "_id"
            else [stage]
        )
    if name == "$sortByCount":
        return [{"$group": {"_id": spec, "count": {"$sum": 1}}}, {"$sort": {"count": -1}}]
    if name == "$bucket" and _is_plain_bucket(spec):
        output = spec.get("output", {"count": {"$sum": 1}})
        return [{"$group": {"_id": _bucket_of(spec), **output}}, {"$sort": {"_id": 1}}]
    return [stage]


def _is_plain_bucket(spec: dict[str, Any]) -> bool:
    output, boundaries = spec.get("output", {}), spec.get("boundaries")
    if not (
        set(spec) <= _BUCKET_FIELDS and "groupBy" in spec and isinstance(output, dict) and "_id" not in output
    ):
        return False
    if not isinstance(boundaries, list) or len(boundaries) < 2:
        return False
    constants = [*boundaries, spec.get("default")]
    return not any(isinstance(item, dict | list) or str(item).startswith("$") for item in constants)


def _bucket_of(spec: dict[str, Any]) -> Any:
    value = spec["groupBy"]
    branches = [
        {"case": {"$and": [{"$gte": [value, low]}, {"$lt": [value, high]}]}, "then": low}
        for low, high in pairwise(spec["boundaries"])
    ]
    return {"$switch": {"branches": branches, **({"default": spec["default"]} if "default" in spec else {})}}


def _is_cut_short(later: Pipeline) -> bool:
    following = next((name for stage in later if (name := name_of(stage)) not in ROW_LOCAL), None)
    return following in ("$limit", "$skip")


def _fields_of_sets(group: dict[str, Any]) -> list[str]:
    return [
        field
        for field, accumulator in group.items()
        if field != "_id"
        and isinstance(accumulator, dict)
        and accumulator.keys() & {"$addToSet", "$setUnion"}
    ]
