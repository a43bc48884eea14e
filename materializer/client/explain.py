"""What a view's plan means for its owner: what each change costs, and what would make it cost less."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from materializer.planner import Facts, Join, Plan
from materializer.strategies.staged import leading_order
from storage.driver import CODEC, Database, resolved


@dataclass(frozen=True)
class Cost:
    collection: str
    incremental: bool
    cost: str
    fields: tuple[str, ...] | None
    """The top-level fields whose change wakes the view, or None for all."""


@dataclass(frozen=True)
class MissingIndex:
    collection: str
    keys: dict[str, int]
    purpose: str
    command: str


@dataclass(frozen=True)
class Explanation:
    name: str
    strategy: str
    reason: str
    identity: str
    collections: tuple[Cost, ...]
    advice: tuple[str, ...]
    indexes: tuple[MissingIndex, ...]


_IDENTITIES = {
    "own": "its _id",
    "former": "the _id that it had before the pipeline dropped it",
    "single": "null, as there is only one",
    "content": "its _id if it has one, else its content",
}
_SOURCE_COSTS = {
    "rows": "the changed documents",
    "delta": "the changed documents, whatever the size of their groups",
    "regroup": "all documents of the groups that the changed documents left or joined",
}


async def explain(db: Database, name: str, plan: Plan, facts: Mapping[str, Facts]) -> Explanation:
    identity = ", ".join(plan.identity.fields) or _IDENTITIES[plan.identity.kind]
    costs = tuple(
        _cost(plan, collection) for collection in sorted(plan.inputs, key=lambda c: (c != plan.source, c))
    )
    missing = {}
    for collection, paths, purpose in _lookups_by_field(plan):
        scope = dict(plan.scope) if plan.inputs[collection].confined else {}
        if facts[collection].kind in ("collection", "missing") and await _scans(db, collection, scope, paths):
            keys = dict.fromkeys([*scope, *paths], 1)
            spelled = [json.dumps(value, ensure_ascii=False) for value in (collection, keys)]
            command = f"db.getCollection({spelled[0]}).createIndex({spelled[1]})"
            missing[command] = MissingIndex(collection, keys, purpose, command)
    return Explanation(
        name, plan.strategy, plan.reason, identity, costs, tuple(_advice(plan)), tuple(missing.values())
    )


def _cost(plan: Plan, collection: str) -> Cost:
    read = plan.inputs[collection]
    fields = None if read.fields is None else tuple(sorted(read.fields))
    if read.reruns:
        return Cost(
            collection, False, "a rerun" if plan.strategy == "rerun" else f"a rerun: {read.reruns}", fields
        )
    parts = [_join_cost(join) for join in plan.joins if join.collection == collection]
    if collection == plan.source:
        parts.insert(
            0, _SOURCE_COSTS["rows" if not plan.group else "delta" if plan.group.additive else "regroup"]
        )
        if plan.group and plan.group.additive and _has_extremes(plan):
            parts.append("a whole group when its $min or $max leaves")
    if plan.tail:
        parts.append(
            "the later stages on "
            + ("the first stored groups" if leading_order(plan) else "all stored groups")
        )
    return Cost(collection, True, "; ".join(parts), fields)


def _join_cost(join: Join) -> str:
    if join.on_groups:
        return "the groups that join the changed documents"
    finding = ", found by a scan of the source" if join.scans else ""
    return f"the documents that join the changed ones on {'.'.join(join.local.path)}{finding}"


def _advice(plan: Plan) -> Iterator[str]:
    if plan.advice:
        yield plan.advice
    if plan.strategy == "rerun":
        return
    for collection, read in plan.inputs.items():
        if read.reruns:
            yield f"To follow {collection!r} without reruns, join it by equality on stored fields."
    if plan.group and not plan.group.additive and not any(plan.group.origins):
        yield "No index can find a computed key, so each run scans the source. Store the key as a field."
    names = [next(iter(stage)) for stage in plan.tail]
    if "$limit" in names and "$lookup" in names[: names.index("$limit")]:
        yield "Move the $lookup after the $limit, so that only the rows that are kept are joined."


def _lookups_by_field(plan: Plan) -> Iterator[tuple[str, list[str], str]]:
    if plan.scope:
        yield plan.source, [], "to read only the partition"
    if plan.group and (not plan.group.additive or _has_extremes(plan)):
        paths = [".".join(origin.path) for origin in plan.group.origins if origin]
        if paths:
            yield plan.source, paths, "to find the documents of one group"
    for join in plan.joins:
        yield join.collection, [".".join(join.foreign)], "to join it"
        if not (join.on_groups or join.scans):
            local = join.parent.collection if join.parent else plan.source
            yield (
                local,
                [".".join(join.local.path)],
                f"to find what joins a changed document of {join.collection!r}",
            )


def _has_extremes(plan: Plan) -> bool:
    accumulators = [spec for name, spec in plan.group.spec.items() if name != "_id"] if plan.group else []
    return any(spec.keys() & {"$min", "$max"} for spec in accumulators)


async def _scans(db: Database, collection: str, scope: dict[str, Any], paths: list[str]) -> bool:
    """Asks the server how it would find documents by these fields."""
    if "_id" in paths:
        return False
    query = {"find": collection, "filter": {**scope, **{path: {"$in": [1, "a"]} for path in paths}}}
    reply = await resolved(db.command({"explain": query, "verbosity": "queryPlanner"}, codec_options=CODEC))
    return not set(paths or scope) & set(_indexed_fields(reply["queryPlanner"]["winningPlan"]))


def _indexed_fields(plan: Any) -> Iterator[str]:
    if isinstance(plan, dict):
        if "rejectedPlans" in plan:  # one shard's part
            plan = plan["winningPlan"]
        yield from plan.get("keyPattern", ())
        plan = list(plan.values())
    for part in plan if isinstance(plan, list) else ():
        yield from _indexed_fields(part)
