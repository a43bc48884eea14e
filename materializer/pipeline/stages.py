"""The shape of stages: their names, their sub-pipelines and the collections that they read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

Stage: TypeAlias = dict[str, Any]
Pipeline: TypeAlias = Sequence[Stage]
Path: TypeAlias = tuple[str, ...]

SETTERS = frozenset({"$set", "$addFields"})
REPLACERS = frozenset({"$replaceRoot", "$replaceWith"})
ROW_LOCAL = (
    SETTERS | REPLACERS | {"$match", "$project", "$unset", "$unwind", "$redact", "$lookup", "$graphLookup"}
)
"""Stages whose output for one document depends on no other document of their input."""


def parts(stage: Stage) -> tuple[str, Any]:
    return next(iter(stage.items()))


def name_of(stage: Stage) -> str:
    return next(iter(stage))


def path_of(dotted: str) -> Path:
    return tuple(dotted.split("."))


def collection_of(stage: Stage) -> str | None:
    """The other collection that the stage itself reads."""
    name, spec = parts(stage)
    if name in ("$lookup", "$graphLookup"):
        return spec.get("from")  # type: ignore[no-any-return]
    if name == "$unionWith":
        return spec if isinstance(spec, str) else spec.get("coll")
    return None


def reading(stage: Stage, collection: str, pipeline: Pipeline) -> Stage:
    """A `$lookup` or `$unionWith` like this one, on another collection and sub-pipeline."""
    name, spec = parts(stage)
    if name == "$unionWith":
        return {name: {"coll": collection, "pipeline": list(pipeline)}}
    return {name: {**spec, "from": collection, "pipeline": list(pipeline)}}


def subpipelines(stage: Stage) -> list[Pipeline]:
    name, spec = parts(stage)
    if name == "$facet":
        return list(spec.values())
    if name in ("$lookup", "$unionWith") and isinstance(spec, dict) and "pipeline" in spec:
        return [spec["pipeline"]]
    return []


def subpipeline(stage: Stage) -> Pipeline:
    """Give the sub-pipeline of a `$lookup` or `$unionWith`, which is empty if it has none."""
    return next(iter(subpipelines(stage)), ())


def map_subpipelines(stage: Stage, change: Callable[[Pipeline], Pipeline]) -> Stage:
    name, spec = parts(stage)
    if name == "$facet":
        return {name: {facet: list(change(pipeline)) for facet, pipeline in spec.items()}}
    if subpipelines(stage):
        return {name: {**spec, "pipeline": list(change(spec["pipeline"]))}}
    return stage


def all_stages(pipeline: Pipeline) -> Iterator[Stage]:
    for stage in pipeline:
        yield stage
        for inner in subpipelines(stage):
            yield from all_stages(inner)


def collections_in(pipeline: Pipeline) -> set[str]:
    return {name for stage in all_stages(pipeline) if (name := collection_of(stage))}


def fills_fixed_bounds(stage: Stage) -> bool:
    name, spec = parts(stage)
    span = spec.get("range") if name == "$densify" and isinstance(spec, dict) else None
    return isinstance(span, dict) and isinstance(span.get("bounds"), list)


def partition_of(stage: Stage) -> Any:
    """An expression whose value a window stage never looks beyond, or None if there is none."""
    name, spec = parts(stage)
    if name not in ("$setWindowFields", "$fill", "$densify") or not isinstance(spec, dict):
        return None
    if name == "$densify" and (
        not isinstance(span := spec.get("range"), dict) or span.get("bounds") == "full"
    ):
        return None
    fields = spec.get("partitionByFields")
    if fields and isinstance(fields, list):
        return [{"$ifNull": [f"${field}", None]} for field in fields]
    return None if name == "$densify" else spec.get("partitionBy")


def unwound_path(stage: Stage) -> Path:
    spec = stage["$unwind"]
    return path_of((spec if isinstance(spec, str) else spec["path"]).removeprefix("$"))


def new_root(stage: Stage) -> Any:
    name, spec = parts(stage)
    return spec.get("newRoot") if name == "$replaceRoot" else spec


def unset_paths(stage: Stage) -> list[str]:
    spec = stage["$unset"]
    return [spec] if isinstance(spec, str) else list(spec)
