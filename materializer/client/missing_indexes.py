"""The indexes that a plan's reads need and the server, asked through its own explain, does not have."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from materializer.pipeline.stages import Pipeline, all_stages, collection_of, name_of
from materializer.planner import Facts, Plan
from materializer.planner.joins import equality_of
from storage.driver import CODEC, Database, Document, resolved


@dataclass(frozen=True)
class MissingIndex:
    collection: str
    keys: dict[str, int]
    purpose: str
    command: str


class _Read(NamedTuple):
    collection: str
    paths: list[str]
    purpose: str
    filters: Pipeline = ()
    """Applied along with it, which may let a partial or compound index serve."""


async def missing_indexes(db: Database, plan: Plan, facts: Mapping[str, Facts]) -> tuple[MissingIndex, ...]:
    missing = {}
    for read in _reads(plan):
        collection = read.collection
        scope = dict(plan.scope) if plan.inputs[collection].confined else {}
        if facts[collection].kind in ("collection", "missing") and await _scans(db, plan, read, scope):
            keys = dict.fromkeys([*scope, *read.paths], 1)
            command = _command(collection, keys, plan.collation, facts[collection].collation)
            missing[command] = MissingIndex(collection, keys, read.purpose, command)
    return tuple(missing.values())


def _reads(plan: Plan) -> Iterator[_Read]:
    filters = list(takewhile(lambda stage: name_of(stage) == "$match", plan.head))
    if plan.scope:
        yield _Read(plan.source, [], "to read only the partition")
    if plan.group and (not plan.group.additive or plan.group.has_extremes):
        paths = [".".join(origin.path) for origin in plan.group.origins if origin]
        if paths:
            yield _Read(plan.source, paths, "to find the documents of one group", filters)
    for stage in all_stages(plan.pipeline):
        collection = collection_of(stage)
        if collection and name_of(stage) == "$lookup" and (equality := equality_of(stage)):
            yield _Read(collection, [".".join(equality[1])], "to join it")
    for join in plan.joins:
        if not (join.on_groups or join.scans):
            local, along = (join.parent.collection, []) if join.parent else (plan.source, filters)
            purpose = f"to find what joins a changed document of {join.collection!r}"
            yield _Read(local, [".".join(join.local.path)], purpose, along)


async def _scans(db: Database, plan: Plan, read: _Read, scope: Document) -> bool:
    """Any plan that the server considers counts: which one wins depends on the values that are asked for."""
    if "_id" in read.paths:
        return False
    by_fields = {**scope, **{path: {"$in": [1, "a"]} for path in read.paths}}
    query = {
        "find": read.collection,
        "filter": {"$and": [by_fields, *(stage["$match"] for stage in read.filters)]},
        "collation": dict(plan.collation or {"locale": "simple"}),
    }
    reply = await resolved(db.command({"explain": query, "verbosity": "queryPlanner"}, codec_options=CODEC))
    return not set(read.paths or scope) & set(_indexed_fields(reply["queryPlanner"]))


def _indexed_fields(plan: Any) -> Iterator[str]:
    if isinstance(plan, dict):
        yield from plan.get("keyPattern", ())
        plan = list(plan.values())
    for part in plan if isinstance(plan, list) else ():
        yield from _indexed_fields(part)


def _command(
    collection: str, keys: Document, wanted: Mapping[str, Any] | None, default: Mapping[str, Any] | None
) -> str:
    """An index takes its collection's collation unless told otherwise, and then needs a name of its own."""
    arguments = [keys]
    if wanted != default:
        collation = dict(wanted or {"locale": "simple"})
        arguments.append({"collation": collation, "name": "_".join([*keys, collation["locale"]])})
    name, *spelled = (json.dumps(value, ensure_ascii=False) for value in (collection, *arguments))
    return f"db.getCollection({name}).createIndex({', '.join(spelled)})"
