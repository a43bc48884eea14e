"""Confining a pipeline to one partition, in every collection that it reads."""

from collections.abc import Container
from typing import Any

from materializer.pipeline.expressions import operators
from materializer.pipeline.stages import (
    Pipeline,
    Stage,
    collection_of,
    map_subpipelines,
    parts,
    reading,
    subpipeline,
)


def confine(source: str, pipeline: Pipeline, scope: dict[str, Any], whole: Container[str]) -> Pipeline:
    """`scope` is the partition's filter, and `whole` names the collections that it does not apply to."""
    stages = _confine_others(pipeline, scope, whole)
    return stages if source in whole else _filtered(stages, scope)


def _confine_others(pipeline: Pipeline, scope: dict[str, Any], whole: Container[str]) -> Pipeline:
    return [_confine_stage(stage, scope, whole) for stage in pipeline]


def _confine_stage(stage: Stage, scope: dict[str, Any], whole: Container[str]) -> Stage:
    name, spec = parts(stage)
    collection = collection_of(stage)
    if collection is None or collection in whole:
        return map_subpipelines(stage, lambda inner: _confine_others(inner, scope, whole))
    if name == "$graphLookup":
        return {name: _narrowed(spec, "restrictSearchWithMatch", scope)}
    return reading(stage, collection, confine(collection, subpipeline(stage), scope, whole))


def _filtered(pipeline: Pipeline, scope: dict[str, Any]) -> Pipeline:
    """`$geoNear` and a `$match` with `$text` must stay first, so the filter goes into them."""
    if pipeline:
        name, spec = parts(pipeline[0])
        if name == "$documents":  # the collection is named, but not read
            return pipeline
        if name == "$geoNear":
            return [{name: _narrowed(spec, "query", scope)}, *pipeline[1:]]
        if name == "$match" and "$text" in operators(pipeline[0]):
            return [{name: {"$and": [scope, spec]}}, *pipeline[1:]]
    return [{"$match": scope}, *pipeline]


def _narrowed(spec: dict[str, Any], field: str, scope: dict[str, Any]) -> dict[str, Any]:
    return {**spec, field: {"$and": [scope, spec[field]]} if field in spec else scope}
