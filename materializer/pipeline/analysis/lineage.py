"""What a pipeline's rows are keyed by and which fields they have, as far as its text tells.

The pipeline is run on a symbolic document. Each value is a digest of how it is made from the source, so these
two give one `_id`, and another time zone in either gives another:

    [{$set: {day: {$dateTrunc: {date: "$at", unit: "day"}}}}, {$group: {_id: "$day"}}]
    [{$match: {paid: true}}, {$group: {_id: {$dateTrunc: {date: "$at", unit: "day"}}}}]

The digests are stored in the records of targets. A release that computes them otherwise has to convert those.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from hashlib import blake2b
from typing import Any

import bson

from materializer.pipeline.effects import fields_removed, fields_set
from materializer.pipeline.expressions import field_path, flag, is_exclusion, is_object
from materializer.pipeline.stages import (
    REPLACERS,
    SETTERS,
    Path,
    Pipeline,
    Stage,
    collection_of,
    kind_of,
    new_root,
    parts,
    path_of,
    subpipeline,
)
from storage.server.driver import CODEC
from storage.values.keys import canonical

OTHERS = "*"
"""Among the names of fields: those that pass through from a document which the pipeline does not list."""

_PICKING = ("$first", "$last", "$push", "$addToSet")
"""The accumulators whose result has the fields of their argument."""
_DEFAULTS = (("timezone", "UTC"), ("binSize", 1))
_DEEPEST = 4
"""Fields are named down to this level. Each copy of `$$ROOT` into a field doubles the number of all."""


@dataclass(frozen=True, eq=False)
class Value:
    """A value of a document. An array counts as one of its elements."""

    origin: str | None = None
    """A digest of what it is made from, apart from `fields`. None if it has only those."""
    fields: Mapping[str, "Value"] = field(default_factory=dict)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        inner = [[name, value.digest] for name, value in self.fields.items()]
        object.__setattr__(
            self, "digest", self.origin if self.origin and not inner else _digest(self.origin, inner)
        )

    def at(self, path: Path) -> "Value":
        if not path:
            return self
        unlisted = Value(_digest(self.origin, path[0])) if self.origin and self is not MISSING else MISSING
        return self.fields.get(path[0], unlisted).at(path[1:])

    def with_value(self, path: Path, value: "Value") -> "Value":
        if not path:
            return value
        inner = self.at(path[:1]).with_value(path[1:], value)
        return Value(None if self is MISSING else self.origin, {**self.fields, path[0]: inner})

    def names(self, levels: int = _DEEPEST) -> Iterator[str]:
        """The dotted names of its fields. One that is removed from among `OTHERS` has a `-` before it."""
        if levels and self.origin and self.fields:
            yield OTHERS
        for name, value in self.fields.items() if levels else ():
            if value is not MISSING:
                yield from [f"{name}.{inner}" for inner in value.names(levels - 1)] or [name]
            elif self.origin:
                yield f"-{name}"


MISSING, _SOURCE = Value("missing"), Value("source")


def row_of(pipeline: Pipeline, document: Value = _SOURCE) -> Value:
    """What the pipeline makes of a document of its source."""
    return reduce(_after, pipeline, document)


def last_group_of(pipeline: Pipeline) -> Value:
    """What the last stage that groups documents does so by."""
    ends = [end for end, stage in enumerate(pipeline, 1) if kind_of(stage).merges and kind_of(stage).replaces]
    return row_of(pipeline[: ends[-1]]).at(("_id",)) if ends else MISSING


def _after(document: Value, stage: Stage) -> Value:
    (name, spec), kind = parts(stage), kind_of(stage)
    if name in REPLACERS:
        return _evaluated(new_root(stage), document)
    if name in SETTERS or name == "$project":
        return _projected(document, spec, is_projection=name == "$project")
    if name == "$unset":
        return reduce(lambda d, path: d.with_value(path_of(path), MISSING), fields_removed(stage), document)
    if name == "$lookup":
        local = document.at(path_of(spec["localField"])).digest if "localField" in spec else None
        joined = Value(_digest(collection_of(stage), local, spec.get("foreignField")))
        return document.with_value(path_of(spec["as"]), row_of(subpipeline(stage), joined))
    if name == "$unionWith":
        return _either(document, row_of(subpipeline(stage)))
    if name == "$facet":
        return Value(None, {facet: row_of(inner, document) for facet, inner in spec.items()})
    if name == "$redact":
        return document
    made = dict(fields_set(stage))
    if name in ("$bucket", "$bucketAuto"):
        made["_id"] = {name: {option: value for option, value in spec.items() if option != "output"}}
    result = Value() if kind.replaces else document
    for path, expression in made.items():
        result = result.with_value(path_of(path), _evaluated(expression, document))
    return result


def _projected(document: Value, spec: Mapping[str, Any], *, is_projection: bool) -> Value:
    result = document
    if is_projection and not is_exclusion(dict(spec)):
        names_id = any(path_of(name)[0] == "_id" for name in spec)
        result = Value(None, {} if names_id else {"_id": document.at(("_id",))})
    for path, expression in _flattened(spec, ()):
        is_kept = flag(expression) if is_projection else None
        value = _evaluated(expression, document) if is_kept is None else document.at(path)
        result = result.with_value(path, MISSING if is_kept is False else value)
    return result


def _flattened(spec: Mapping[str, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in spec.items():
        if value and is_object(value):
            yield from _flattened(value, above + path_of(name))
        else:
            yield above + path_of(name), value


def _evaluated(expression: Any, document: Value) -> Value:
    if (path := field_path(expression)) is not None:
        return document.at(path)
    if expression == "$$REMOVE":
        return MISSING
    if isinstance(expression, list):
        return Value(_digest([_evaluated(item, document).digest for item in expression]))
    if not isinstance(expression, dict):
        return Value(_digest("literal", canonical(expression)))
    if is_object(expression):
        return Value(None, {name: _evaluated(item, document) for name, item in expression.items()})
    operator, argument = parts(expression)
    if operator == "$literal":
        return Value(_digest("literal", canonical(argument)))
    if operator in _PICKING:
        picked = _evaluated(argument, document)
        return picked if picked.fields else Value(_digest(operator, picked.digest))
    if operator == "$mergeObjects" and isinstance(argument, list):
        return _merged([_evaluated(item, document) for item in argument])
    if is_object(argument):  # named arguments, whose order means nothing
        argument = {
            name: argument[name] for name in sorted(argument) if (name, argument[name]) not in _DEFAULTS
        }
    return Value(_digest(operator, _evaluated(argument, document).digest))


def _merged(values: Sequence[Value]) -> Value:
    origins = [value.origin for value in values if value.origin and value is not MISSING]
    fields = {name: inner for value in values for name, inner in value.fields.items()}
    return Value(_digest(origins) if len(origins) > 1 else next(iter(origins), None), fields)


def _either(one: Value, other: Value) -> Value:
    if one.digest == other.digest or other is MISSING:
        return one
    if one is MISSING:
        return other
    fields = {name: _either(one.at((name,)), other.at((name,))) for name in {**one.fields, **other.fields}}
    return Value(one.origin if one.origin == other.origin else _digest(one.origin, other.origin), fields)


def _digest(*values: Any) -> str:
    return blake2b(bson.encode({"of": values}, codec_options=CODEC), digest_size=12).hexdigest()
