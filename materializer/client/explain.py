"""What a view's plan means for its owner: what each change costs, and what would make it cost less."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from materializer.client.missing_indexes import MissingIndex, missing_indexes
from materializer.planner import Facts, Join, Plan
from materializer.strategies.staged import leading_order
from storage.driver import Database


@dataclass(frozen=True)
class Cost:
    collection: str
    incremental: bool
    cost: str
    fields: tuple[str, ...] | None
    """The top-level fields whose change wakes the view, or None for all."""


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
    indexes = await missing_indexes(db, plan, facts)
    return Explanation(name, plan.strategy, plan.reason, identity, costs, tuple(_advice(plan)), indexes)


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
        if plan.group and plan.group.additive and plan.group.has_extremes:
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
