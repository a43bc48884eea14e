"""Reading the documents of chosen groups, through an index where one can be shown to find them all."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bson import DBRef, Regex

from materializer.feed.snapshots import in_chunks
from materializer.pipeline.origin import Origin
from materializer.pipeline.stages import Pipeline
from materializer.planner import Group, Plan
from storage.driver import Document, pack_id
from storage.keys import canonical

_TAG = "__materializer_key"


def group_of(plan: Plan) -> Group:
    assert plan.group is not None
    return plan.group


def components(group: Group, key: Any) -> list[Any]:
    """A key's parts, with null for a missing one.

    The server sometimes keeps missing and null apart and sometimes does not. Selecting by these parts
    takes both, so that it may give more groups than were asked for, but never part of one.
    """
    return [key.get(name) for name in group.names] if group.names else [key]


def selections(plan: Plan, keys: Iterable[Any]) -> Iterator[tuple[Pipeline, Pipeline]]:
    """For chunks of the keys: stages for before the head, and stages for between it and the `$group`."""
    group = group_of(plan)
    distinct = {pack_id(canonical(parts := components(group, key))): parts for key in keys}
    tag = {"parts": [{"$ifNull": [component, None]} for component in group.components]}
    for chunk in in_chunks(distinct.items(), lambda item: len(item[0])):
        wanted = [parts for _, parts in chunk]
        narrowed = [
            query
            for index, origin in enumerate(group.origins)
            if origin and (query := _superset(origin, [parts[index] for parts in wanted]))
        ]
        exact: Pipeline = [
            {"$set": {_TAG: {"$let": {"vars": {}, "in": tag}}}},
            {"$match": {_TAG: {"$in": [{"parts": parts} for parts in wanted]}}},
            {"$unset": _TAG},
        ]
        yield [{"$match": {"$and": narrowed}}] if narrowed else [], exact


def _superset(origin: Origin, values: list[Any]) -> Document | None:
    """A filter that matches at least the documents in which the field gives one of the values."""
    if any(value is None for value in values) and not origin.is_direct:
        return None
    # Through an array, `$a.b` gives an array that is stored nowhere, so no filter can name it.
    if any(isinstance(value, list) for value in values) and not (origin.is_direct and len(origin.path) == 1):
        return None
    return any_of(".".join(origin.path), values)


def any_of(path: str, values: Iterable[Any]) -> Document:
    """`$in` would take a regular expression as a pattern, and a document's `$` field as an operator."""
    plain: list[Any] = []
    clauses: list[Document] = []
    for value in {pack_id(value): value for value in values}.values():
        if isinstance(value, Regex | DBRef) or (
            isinstance(value, Mapping) and any(n[:1] == "$" for n in value)
        ):
            clauses.append({path: {"$eq": value}})
        else:
            plain.append(value)
        if value is None:
            clauses.append({path: {"$type": "undefined"}})
    return {"$or": [{path: {"$in": plain}}, *clauses]} if clauses else {path: {"$in": plain}}
