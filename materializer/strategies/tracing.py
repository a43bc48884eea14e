"""From changes in joined collections back to the source documents, or the groups, that they touch.

A document that did not change itself has the same local value then and now. So it is touched only
if that value matches what a changed foreign document held then, or holds now.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from bson import DBRef

from materializer.feed.snapshots import id_filters, in_chunks
from materializer.pipeline.stages import Path, name_of
from materializer.planner import Join
from materializer.strategies.run import Rebuild, Run
from materializer.strategies.selection import any_of
from materializer.tasks import together
from storage.driver import Document, pack_id


@dataclass
class Traced:
    documents: set[bytes]
    """The source documents whose rows or contributions may differ."""
    joined_values: list[Any] = field(default_factory=list)
    """The values by which stored groups may join other documents than before."""


async def trace(run: Run) -> Traced:
    traced = Traced(set(run.changed.get(run.plan.source, ())))
    touched = {join: set(run.changed.get(join.collection, ())) for join in run.plan.joins}
    for join in reversed(run.plan.joins):  # a join's parent comes before it
        if not touched[join]:
            continue
        values = await _foreign_values(run, join, touched[join])
        if join.on_groups:
            traced.joined_values += values
        elif join.parent is not None:
            touched[join.parent] |= await _joining(run, join, values)
        else:
            traced.documents |= await _joining(run, join, values)
    return traced


def values_at(value: Any, path: Path) -> Iterator[Any]:
    """Everything at the path that a join could compare: arrays, their elements, and null for a dead end."""
    if isinstance(value, list):
        if not value or path:  # whether an array on the way yields null depends on what is in it
            yield from () if value and all(isinstance(item, Mapping) for item in value) else (None,)
        yield value
        for item in value:
            yield from values_at(item, path)
    elif not path:
        yield value
    elif isinstance(value, Mapping | DBRef):
        fields = value.as_doc() if isinstance(value, DBRef) else value
        yield from values_at(fields.get(path[0]), path[1:])
    else:
        yield None


async def _foreign_values(run: Run, join: Join, ids: set[bytes]) -> list[Any]:
    values: dict[bytes, Any] = {}
    for query in id_filters(ids):
        stages: list[Document] = [{"$match": query}, {"$project": {join.foreign[0]: 1}}]
        then, now = await together(
            run.before.read(join.collection, stages), run.now.read(join.collection, stages)
        )
        for value in (value for document in then + now for value in values_at(document, join.foreign)):
            if (value is None and not join.traces_null) or (
                isinstance(value, list) and not join.traces_arrays
            ):
                raise Rebuild("untraced")
            values[pack_id(value)] = value
    return list(values.values())


async def _joining(run: Run, join: Join, values: list[Any]) -> set[bytes]:
    """The documents on the local side that may join one of the values."""
    collection = join.parent.collection if join.parent else run.plan.source
    filters = [] if join.parent else list(takewhile(lambda stage: name_of(stage) == "$match", run.plan.head))
    found: set[bytes] = set()
    for chunk in in_chunks(values, lambda value: len(pack_id(value))):
        stages = [
            {"$match": joining(join, chunk)},
            *filters,
            {"$limit": run.max_ids + 1},
            {"$project": {"_id": 1}},
        ]
        documents = await run.now.read(collection, stages, None if join.parent else run.plan.collation)
        found.update(pack_id(document["_id"]) for document in documents)
        if len(found) > run.max_ids:
            raise Rebuild("too_many_changes")
    return found


def joining(join: Join, values: list[Any]) -> Document:
    path = ".".join(join.local.path)
    clauses = [any_of(path, values)]
    if any(value is None for value in values):  # a local field with no value at all joins as null
        clauses += [{path: {"$eq": []}}, {path: {"$exists": False}}]
    if join.scans and join.local.unwound:
        clauses.append({".".join(join.local.unwound): {"$elemMatch": {"$type": "array"}}})
    return clauses[0] if len(clauses) == 1 else {"$or": clauses}
