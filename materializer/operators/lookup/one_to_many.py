"""Joins from the one to the many, at the cost of one of the many. Their plain twin is the Lookup.

**A join that ends in a `$group`** becomes a group of the joined collection, by the joined value as well. The
outer document then looks up its few groups in the table `joined`:

    {"id": {"k": {"value": 7}}, "probes": [{"value": 7}], "document": {"_id": null, "reviews": 5000}}

**A join on the outer document's own `_id` that is unwound** is turned round. The outer documents go to the
table `outer`, and the plan goes on from the joined collection, whose documents each look up theirs:

    {"_id": {"k": 7}, "probes": [{"value": 7}], "document": {"_id": 7, "maker": "Acme"}}

Both evaluate stages on documents that nothing joins. If those fail, the view is planned with plain joins.
"""

from collections.abc import Sequence
from typing import Any

from materializer.operators.base.description import Description, WantedIndex
from materializer.operators.base.draft import Draft
from materializer.operators.base.members import DOCUMENTS
from materializer.operators.base.operator import Inlet, Operator
from materializer.operators.base.tables import SIMPLE, Table
from materializer.operators.group.keys import group_value
from materializer.operators.lookup.exact import ExactJoin, join_to_many
from materializer.operators.lookup.stages import WANTED
from materializer.operators.lookup.tracing import IndexedLookup, ProbedLookup
from materializer.pipeline.analysis.equality import leading_matches
from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.analysis.origin import keeps, origin
from materializer.pipeline.expressions import references, variables
from materializer.pipeline.stages import Path, Pipeline, Stage, collections_in, name_of, unwound_path
from materializer.pipeline.tags import TAG, UNTAGGED, carrying
from storage.server.driver import Document

_BY_ANY_ORDER = frozenset(
    "$sum $count $avg $min $max $minN $maxN $addToSet $top $bottom $topN $bottomN".split()
)
_ONE_FOR_ONE = frozenset("$match $project $set $addFields $unset".split())
_OUTER = f"{TAG}_outer"


class _Paired(dict[str, Any]):
    """The stage that puts a joined document into its outer one. `unique` is where its `_id` then is."""

    def __init__(self, stage: Stage, unique: Path | None) -> None:
        super().__init__(stage)
        self.unique = unique


def lower_grouped(draft: Draft, stages: Pipeline) -> int:
    join = join_to_many(draft, stages[0])
    rest = _unsorted(join.rest) if join else ()
    if join is None or not rest or not _is_kept_by_changes(rest[0]) or collections_in(rest):
        return 0
    (group, *later), spec = rest, stages[0]["$lookup"]
    own = group["$group"]["_id"]
    key = join.foreign | ({} if own is None else {"own": group_value(own)})
    other = draft.on(join.collection, ends_in_order=False)
    draft.lowering.from_source(other, [*join.filters, {"$group": {**group["$group"], "_id": key}}])
    table = other.entries("joined", f"the groups of {join.collection}", draft.index([("probes", 1)]))
    lookup = _looking_up(draft, table, join.local, join.equality.local.path, join)
    entry = {
        "probes": [{name: f"$_id.{name}" for name in join.foreign}],
        "document": {"$mergeObjects": [UNTAGGED, {"_id": None if own is None else "$_id.own"}]},
    }
    other.close(lookup, Inlet(table, entry, lookup.copy_changed))
    draft.nodes += other.nodes
    inner = {"let": spec.get("let", {}), "pipeline": [DOCUMENTS, *later]} if later else {}
    draft.take(
        {"$set": {WANTED: _whole(join.local)}}, _by_probe(table, spec["as"], inner), {"$unset": WANTED}
    )
    if not later:
        draft.take({"$set": {spec["as"]: f"${spec['as']}.document"}})
    return 1


def lower_unwound(draft: Draft, stages: Pipeline) -> int:
    join = join_to_many(draft, stages[0])
    if join is None or not _can_turn(draft, join, stages):
        return 0
    name, rest = stages[0]["$lookup"]["as"], _unsorted(join.rest)
    table = draft.entries("outer", f"the documents that join {join.collection}", draft.index([("probes", 1)]))
    other = draft.on(join.collection, ends_in_order=False)
    draft.lowering.from_source(other, join.filters)
    lookup = _looking_up(other, table, join.foreign, join.equality.foreign.path, join)
    reads, local = fields_needed(stages[2:]), {path[0] for path in references(join.local)}
    entry = {"probes": [join.local], "document": UNTAGGED}
    draft.close(lookup, Inlet(table, entry, lookup.copy_changed, None if reads is None else reads | local))
    draft.nodes, draft.open = [*draft.nodes, *other.nodes], other.open
    joined: Any = "$$ROOT"
    for hidden in (WANTED, _OUTER):
        joined = {"$unsetField": {"field": hidden, "input": joined}}
    paired = {"$replaceWith": {"$mergeObjects": [f"${_OUTER}.document", {name: joined}]}}
    draft.take(
        {"$set": {WANTED: _whole(join.foreign)}},
        *(each for stage in rest for each in carrying(stage, WANTED)),
        _by_probe(table, _OUTER, {}),
        {"$unwind": f"${_OUTER}"},
        _Paired(paired, (name, "_id") if keeps(rest, ("_id",)) else None),
    )
    return 2


def is_turned(operator: Operator) -> bool:
    is_a_lookup = isinstance(operator, IndexedLookup | ProbedLookup)
    return is_a_lookup and any(table.name.startswith(("joined", "outer")) for table in operator.tables)


def _is_kept_by_changes(stage: Stage) -> bool:
    accumulators = [each for name, each in stage.get("$group", {}).items() if name != "_id"]
    is_known = all(isinstance(each, dict) and each.keys() <= _BY_ANY_ORDER for each in accumulators)
    return name_of(stage) == "$group" and is_known and not variables(stage)


def _can_turn(draft: Draft, join: ExactJoin, stages: Pipeline) -> bool:
    name, unwind = stages[0]["$lookup"]["as"], stages[1].get("$unwind") if len(stages) > 1 else None
    is_inner = isinstance(unwind, str) or (unwind and unwind.keys() <= {"path", "preserveNullAndEmptyArrays"})
    if not is_inner or unwound_path(stages[1]) != (name,) or join.collection == draft.source:
        return False
    if isinstance(unwind, dict) and unwind.get("preserveNullAndEmptyArrays", False) is not False:
        return False
    is_plain = all(name_of(each) in _ONE_FOR_ONE and not variables(each) for each in _unsorted(join.rest))
    is_plain &= () not in references(join.local)
    return is_plain and _is_own_id(draft, join.equality.local.path) and not draft.shows_order(stages[2:])


def _is_own_id(draft: Draft, path: Path | None) -> bool:
    """Whether no two keys of the open node have one value there. Else turning the join would cost more."""
    unique: Path | None = ("_id",) if draft.open.head.key_expression == "$_id" else None
    stages, start = draft.open.stages, 0
    for place, stage in enumerate(stages, 1):
        if isinstance(stage, _Paired):
            start, unique = place, stage.unique
    found = origin(stages[start:], path) if path else None
    return found is not None and found.is_direct and found.path == unique


def _looking_up(
    draft: Draft, table: Table, probe: Document, path: Path | None, join: ExactJoin
) -> IndexedLookup | ProbedLookup:
    """Add to the open node what finds its keys by a changed entry of the table."""
    node, scope = draft.open, draft.scope_of(draft.source)
    cost = "the documents whose joined value has changed"
    description = Description(f"Lookup {table.holds}", node.head.description.key, cost)
    found = (
        origin(node.stages, path) if path and draft.is_on_source and join.equality.kind == "query" else None
    )
    stored = ".".join(found.path) if found and found.is_direct and not found.computed else None
    lookup: IndexedLookup | ProbedLookup
    if stored and draft.facts[draft.source].finds(stored, scope):
        filters = leading_matches(node.stages)
        lookup = IndexedLookup(description=description, source=draft.source, path=stored, filters=filters)
    else:
        probes = draft.entries("probes", "the value that each key looked up", draft.index([("probes", 1)]))
        lookup = ProbedLookup(
            description=description,
            tables=[probes],
            probes=probes,
            filters=(),
            findable=None,
            id_collation=SIMPLE,
            takes_patterns=False,
        )
        node.feed(
            lookup,
            Inlet(probes, {"probes": "$probes"}),
            [*node.stages, {"$replaceWith": {"probes": [probe]}}],
        )
        if stored:
            keys = dict.fromkeys([*scope, stored], 1)
            description.wanted_indexes.append(
                WantedIndex(draft.source, keys, f"to save the table {probes.name}")
            )
    lookup.tables.append(table)
    node.joins.append(lookup)
    return lookup


def _by_probe(table: Table, into: str, more: Document) -> Stage:
    return {
        "$lookup": {"from": table.alias, "localField": WANTED, "foreignField": "probes", "as": into, **more}
    }


def _whole(document: Document) -> Any:
    """`$set` would merge a literal document into the field."""
    return {"$mergeObjects": [document]}


def _unsorted(stages: Pipeline) -> Sequence[Stage]:
    """Without the leading `$sort` by `_id` that only settles the order of a join."""
    return stages[list(stages[:1]) == [{"$sort": {"_id": 1}}] :]
