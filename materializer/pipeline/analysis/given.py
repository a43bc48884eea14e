"""Which fields the documents of a pipeline's result can have, where its stages name them all."""

from collections.abc import Iterator, Mapping
from typing import Any

from materializer.pipeline.expressions import flag, is_exclusion, is_object
from materializer.pipeline.stages import (
    REPLACERS,
    SETTERS,
    Pipeline,
    Stage,
    kind_of,
    new_root,
    parts,
    subpipeline,
)


def fields_given(pipeline: Pipeline) -> list[str] | None:
    """Give dotted paths that cover every field of the result, or None if others can pass through.

    >>> fields_given([{"$group": {"_id": "$post", "n": {"$sum": 1}}}, {"$project": {"stats": {"n": "$n"}}}])
    ['_id', 'stats.n']
    """
    known: list[str] | None = None
    for stage in pipeline:
        known = _after(stage, known)
    return known


def leaves(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each entry of a projection that is not itself nested."""
    for name, value in document.items():
        if value and is_object(value):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def is_within(path: str, outer: str) -> bool:
    """Whether a dotted path is the other, or leads into it."""
    return f"{path}.".startswith(f"{outer}.")


def overlap(one: str, other: str) -> bool:
    """Whether a write to one dotted path can change the value at the other."""
    return is_within(one, other) or is_within(other, one)


def _after(stage: Stage, known: list[str] | None) -> list[str] | None:
    (name, spec), kind = parts(stage), kind_of(stage)
    if name == "$project" and not is_exclusion(spec):
        entries = leaves({"_id": 1, **spec})
        return _outermost([each for path, value in entries for each in _given_by(path, value, known)])
    if name in REPLACERS:
        return [path for path, _ in leaves(root)] if is_object(root := new_root(stage)) else None
    if kind.replaces and kind.merges:
        return list(kind.sets(spec))
    if known is None or name == "$documents":
        return None
    if name == "$unionWith":
        others = fields_given(subpipeline(stage))
        return None if others is None else _outermost([*known, *others])
    if name in ("$project", "$unset"):
        return _without(known, list(kind.removes(spec)) or [path for path, v in leaves(spec) if not flag(v)])
    values = dict(leaves(spec)) if name in SETTERS else kind.sets(spec)
    return _without(_outermost([*known, *values]), [path for path in values if values[path] == "$$REMOVE"])


def _given_by(path: str, value: Any, known: list[str] | None) -> list[str]:
    """The paths that an entry of an inclusion can give. Including one gives only what the input has of it."""
    if flag(value) and known is not None:
        return [max(path, each, key=len) for each in known if overlap(path, each)]
    return [] if flag(value) is False or value == "$$REMOVE" else [path]


def _without(paths: list[str], removed: list[str]) -> list[str]:
    return [path for path in paths if not any(is_within(path, each) for each in removed)]


def _outermost(paths: list[str]) -> list[str]:
    distinct = dict.fromkeys(paths)
    return [
        path
        for path in distinct
        if not any(path[:end] in distinct for end, letter in enumerate(path) if letter == ".")
    ]
