"""Which `$lookup`s can be traced from a changed document back to the rows that it touches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from materializer.pipeline.expressions import field_path
from materializer.pipeline.origin import Origin, origin
from materializer.pipeline.stages import (
    Path,
    Pipeline,
    Stage,
    collection_of,
    collections_in,
    name_of,
    path_of,
    subpipeline,
)
from materializer.planner.plan import Group, Join


def plan_joins(
    head: Pipeline, group: Group | None, after: Pipeline
) -> tuple[tuple[Join, ...], dict[str, str]]:
    """The traced joins, and for each collection that is also read in an untraced way, why."""
    stages = [*head, *([{"$group": group.spec}] if group else []), *after]
    joins: dict[int, Join] = {}
    untraced: dict[str, str] = {}
    for index, stage in enumerate(stages):
        for nested in collections_in(subpipeline(stage)):
            untraced[nested] = "it is read inside the sub-pipeline of a $lookup"
        if (collection := collection_of(stage)) is None:
            continue
        equality = equality_of(stage)
        if equality is None:
            untraced[collection] = "its $lookup has no equality between a local and a foreign field"
        elif join := _trace(collection, *equality, stages[:index], len(head), group, joins):
            joins[index] = join
        else:
            untraced[collection] = (
                f"its $lookup joins on {'.'.join(equality[0])!r}, which earlier stages compute"
            )
    return tuple(joins.values()), untraced


def equality_of(lookup: Stage) -> tuple[Path, Path, bool] | None:
    """The local path, the foreign path, and whether they are compared as a query does."""
    spec = lookup["$lookup"]
    if "localField" in spec and "foreignField" in spec:
        return path_of(spec["localField"]), path_of(spec["foreignField"]), True
    for match in takewhile(lambda stage: name_of(stage) == "$match", subpipeline(lookup)):
        for foreign, variable in _compared(match["$match"], in_expression=False):
            name, *below = variable[2:].split(".")
            if local := field_path(spec.get("let", {}).get(name)):
                return (*local, *below), foreign, False
    return None


def _compared(condition: Any, *, in_expression: bool) -> Iterator[tuple[Path, str]]:
    """The fields that a condition requires to equal, or be an element of, a variable."""
    for name, value in condition.items() if isinstance(condition, dict) else ():
        if name == "$expr" and not in_expression:
            yield from _compared(value, in_expression=True)
        elif name == "$and" and isinstance(value, list):
            for part in value:
                yield from _compared(part, in_expression=in_expression)
        elif in_expression and name in ("$eq", "$in") and isinstance(value, list) and len(value) == 2:
            for field, variable in (value, value[::-1]) if name == "$eq" else (value,):
                if (path := field_path(field)) and isinstance(variable, str) and variable.startswith("$$"):
                    yield path, variable


def _trace(
    collection: str,
    local: Path,
    foreign: Path,
    by_query: bool,
    earlier: Pipeline,
    head_length: int,
    group: Group | None,
    joins: dict[int, Join],
) -> Join | None:
    start = head_length + 1 if len(earlier) > head_length else 0
    found = origin(earlier[start:], local)
    if found is None or origin((), foreign) is None:
        return None
    if start and group and found.lookup is None:
        if group.additive:
            return Join(collection, foreign, found, on_groups=True, traces_null=True, traces_arrays=True)
        start, found = 0, _through_key(group, found)
        if found is None:
            return None
    if found.lookup is not None:
        parent = joins.get(start + found.lookup)
        return Join(collection, foreign, found, parent) if parent else None
    as_stored = by_query and found.is_direct and not found.computed
    return Join(
        collection,
        foreign,
        found,
        traces_null=as_stored or (found.is_direct and len(found.path) == 1),
        traces_arrays=as_stored,
        scans=not found.is_direct,
    )


def _through_key(group: Group, in_group: Origin) -> Origin | None:
    """The field of the source behind a part of the group's key."""
    keys = [("_id", name) for name in group.names] if group.names else [("_id",)]
    for key, in_source in zip(keys, group.origins, strict=True):
        if in_source and in_group.is_direct and in_group.path == key:
            return replace(in_source, computed=True)
    return None
