"""What a view's plan means for its owner: what each change costs, and what would make it cost less."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from materializer.catalog.collections import facts_of
from materializer.databases import sibling
from materializer.operators.base.description import WantedIndex
from materializer.operators.base.operator import Operator
from materializer.pipeline.analysis.equality import equality_of
from materializer.pipeline.stages import all_stages, collection_of
from materializer.plan import Facts, Owned, Plan, printed
from materializer.plan.order import option_that_clients_lack
from storage.log import list_indexes
from storage.server.driver import Database, list_collections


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
    """How a view is kept current, what each change costs, and what would make it cheaper."""

    name: str
    strategy: str
    reason: str
    identity: str
    collections: tuple[Cost, ...]
    advice: tuple[str, ...]
    indexes: tuple[MissingIndex, ...]
    plan: str = ""
    """One operator a line, with its key, its cost and its tables."""
    warnings: tuple[str, ...] = ()
    """The part of the advice that tells of a likely mistake."""


_IDENTITIES = {
    "own": "its _id",
    "former": "the _id that it had before the pipeline dropped it",
    "single": "null, as there is only one",
    "content": "its _id if it has one, else its content",
}


def explain(name: str, plan: Plan, facts: Mapping[str, Facts]) -> Explanation:
    identity = ", ".join(plan.identity.fields) or _IDENTITIES[plan.identity.kind]
    costs = tuple(
        _cost(plan, collection) for collection in sorted(plan.inputs, key=lambda c: (c != plan.source, c))
    )
    indexes: dict[str, MissingIndex] = {}
    for collection, keys, purpose in _wanted_indexes(plan, facts):
        command = _command(collection, keys, plan.collation, facts[collection])
        indexes.setdefault(command, MissingIndex(collection, keys, purpose, command))
    lines = "\n".join([printed(plan), *([_line_for(plan.into)] if plan.into else [])])
    advice = (*plan.advice, *_about_order(plan))
    return Explanation(
        name, plan.strategy, plan.reason, identity, costs, advice, tuple(indexes.values()), lines
    )


def _about_order(plan: Plan) -> Iterator[str]:
    if (field := plan.lost_sort_field) is not None:
        yield (
            f"The order of the last $sort cannot be given to readers, because the rows lack {field!r} as it "
            "was sorted. If the order matters, keep that value in a field, and sort by that field."
        )
    if plan.order and (option := option_that_clients_lack(plan.collation)):
        yield (
            "The order of the last $sort cannot be given to readers over HTTP, because JavaScript cannot "
            f"compare texts with this collation's `{option}`. If the order matters, leave that option out."
        )


async def index_for_on(db: Database, owned: Owned) -> MissingIndex | None:
    """Give the index without which each changed row costs a scan of the collection that `into` names."""
    name, given = owned.collection, list(filter(None, [owned.tenant_field]))
    documents_db = sibling(db, owned.database)
    collation = facts_of((await list_collections(documents_db, [name])).get(name)).collation
    usable = tuple(
        tuple(index["key"].items())
        for index in await list_indexes(documents_db, name)
        if not (index.get("hidden") or "partialFilterExpression" in index)
        and (collation or {}).items() <= index.get("collation", {}).items()
        and bool(collation) == ("collation" in index)
    )
    paths = [path for path in owned.on if path not in given]
    if any(Facts(indexes=usable).finds(path, given if paths else ()) for path in paths or given):
        return None
    keys = dict.fromkeys(owned.matched_by, 1)
    return MissingIndex(
        name,
        keys,
        "to find the documents of a changed row",
        _command(name, keys, None, Facts(database=owned.database)),
    )


def _line_for(owned: Owned) -> str:
    return f"Into {owned.collection}, on {', '.join(owned.matched_by)}: keeps {', '.join(owned.fields)}"


def _cost(plan: Plan, collection: str) -> Cost:
    """Give the cost of all the operators that a change to the collection reaches."""
    read = plan.inputs[collection]
    fields = None if read.fields is None else tuple(sorted(read.fields))
    if read.reruns:
        return Cost(
            collection, False, "a rerun" if plan.strategy == "rerun" else f"a rerun: {read.reruns}", fields
        )
    reached: list[Operator] = []
    for node in plan.nodes:
        reached += [operator for operator in node.operators if collection in operator.watches]
        if any(operator in reached for operator in node.operators):
            reached += [edge.reader for edge in node.edges if edge.reader not in node.joins]
    costs = list(dict.fromkeys(operator.description.cost for operator in reached))
    # "The changed documents" goes without saying where a later cost begins with it.
    return Cost(
        collection,
        True,
        "; ".join(c for c in costs if not any(o != c and o.startswith(c) for o in costs)),
        fields,
    )


def _wanted_indexes(plan: Plan, facts: Mapping[str, Facts]) -> Iterator[WantedIndex]:
    for operator in plan.operators:
        yield from operator.description.wanted_indexes
    for stage in all_stages(plan.pipeline) if plan.strategy == "rerun" else ():
        collection, equality = collection_of(stage), equality_of(stage)
        if (
            collection
            and equality
            and equality.foreign.path
            and facts[collection].kind in ("collection", "missing")
        ):
            scope = plan.scope if plan.inputs[collection].confined else {}
            if (
                not facts[collection].finds(path := ".".join(equality.foreign.path), scope)
                and not plan.collation
            ):
                yield WantedIndex(collection, dict.fromkeys([*scope, path], 1), "to join it")


def _command(collection: str, keys: dict[str, Any], wanted: Mapping[str, Any] | None, facts: Facts) -> str:
    """An index takes its collection's collation unless told otherwise, and then needs a name of its own."""
    arguments = [keys]
    if wanted != facts.collation:
        collation = dict(wanted or {"locale": "simple"})
        arguments.append({"collation": collation, "name": "_".join([*keys, collation["locale"]])})
    name, *as_json = (json.dumps(value, ensure_ascii=False) for value in (collection, *arguments))
    db = f"db.getSiblingDB({json.dumps(facts.database, ensure_ascii=False)})" if facts.database else "db"
    return f"{db}.getCollection({name}).createIndex({', '.join(as_json)})"
