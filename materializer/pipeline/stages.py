"""The shape of stages: their names, their sub-pipelines and the collections that they read."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias

from materializer.pipeline.kinds import KINDS, Kind, kind_for

Stage: TypeAlias = dict[str, Any]
Pipeline: TypeAlias = Sequence[Stage]
Path: TypeAlias = tuple[str, ...]

SETTERS = frozenset({"$set", "$addFields"})
REPLACERS = frozenset({"$replaceRoot", "$replaceWith"})
"""Both pairs are two spellings of one stage."""
ROW_LOCAL = frozenset(name for name, kind in KINDS.items() if kind.is_row_local)
_WITH_MORE = frozenset({"$lookup", "$graphLookup", "$unionWith", "$facet"})


def parts(stage: Stage) -> tuple[str, Any]:
    return next(iter(stage.items()))


def name_of(stage: Stage) -> str:
    return next(iter(stage))


def kind_of(stage: Stage) -> Kind:
    return kind_for(*parts(stage))


def path_of(dotted: str) -> Path:
    return tuple(dotted.split("."))


def is_flat(pipeline: Pipeline) -> bool:
    """Whether no stage has a sub-pipeline or reads another collection, as in most of a step's commands."""
    return _WITH_MORE.isdisjoint(chain.from_iterable(pipeline))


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


def renamed(pipeline: Pipeline, new_name: Callable[[str], str]) -> list[Stage]:
    """The stages, with another name for each collection that they join or add, at any depth."""
    if is_flat(pipeline):
        return list(pipeline)
    stages = []
    for stage in pipeline:
        name, spec = parts(stage := map_subpipelines(stage, lambda inner: renamed(inner, new_name)))
        if (collection := collection_of(stage)) and (new := new_name(collection)) != collection:
            field = "coll" if name == "$unionWith" else "from"
            stage = {name: {**spec, field: new} if isinstance(spec, dict) else new}
        stages.append(stage)
    return stages


def all_stages(pipeline: Pipeline) -> Iterator[Stage]:
    for stage in pipeline:
        yield stage
        for inner in subpipelines(stage):
            yield from all_stages(inner)


def collections_in(pipeline: Pipeline) -> set[str]:
    if is_flat(pipeline):
        return set()
    return {name for stage in all_stages(pipeline) if (name := collection_of(stage))}


def united(source: str, pipeline: Pipeline) -> set[str]:
    """The collections whose documents enter the pipeline itself: its source, and those of its unions."""
    unions = [stage for stage in pipeline if name_of(stage) == "$unionWith" and collection_of(stage)]
    return {source}.union(*(united(collection_of(stage) or "", subpipeline(stage)) for stage in unions))


def must_be_first(stage: Stage) -> bool:
    """Whether the stage decides which documents are read, so that no other may come before it."""
    return name_of(stage) in ("$geoNear", "$documents") or _has_text_search(stage.get("$match"))


def at_start(stages: Pipeline, pipeline: Pipeline) -> list[Stage]:
    """Put stages at the start of a pipeline, but after a stage that must be first."""
    first = sum(map(must_be_first, pipeline[:1]))
    return [*pipeline[:first], *stages, *pipeline[first:]]


def fills_fixed_bounds(stage: Stage) -> bool:
    name, spec = parts(stage)
    span = spec.get("range") if name == "$densify" and isinstance(spec, dict) else None
    return isinstance(span, dict) and isinstance(span.get("bounds"), list)


def partition_of(stage: Stage) -> Any:
    """An expression whose value a window stage never looks beyond, or None if there is none."""
    name, spec = parts(stage)
    if name not in ("$setWindowFields", "$fill", "$densify") or not isinstance(spec, dict):
        return None
    if kind_of(stage).is_row_local:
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


def _has_text_search(query: Any) -> bool:
    if isinstance(query, list):
        return any(map(_has_text_search, query))
    return isinstance(query, dict) and (
        "$text" in query or _has_text_search([query.get("$and"), query.get("$or")])
    )
