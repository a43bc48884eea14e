"""Carrying the tables of a view with `lookback` over from the format of the commit 601483b.

Any other view is rebuilt. This one would then lose the rows whose measurements have expired. So the stored
output of its Recent node is given to that node's edges again, and all other nodes are evaluated anew.
"""

import re
from contextlib import aclosing

from materializer.engine.context import StepContext
from materializer.engine.dirty import Dirty
from materializer.engine.edges import EdgePropagator
from materializer.engine.limits import StepLimits
from materializer.engine.state import ViewState
from materializer.engine.write_set import WriteSet, WriteSets
from materializer.errors import Drift, ViewError
from materializer.feed.snapshots import Batches, Snapshot
from materializer.operators.base.keys import EVERY_KEY
from materializer.operators.base.node import Edge
from materializer.operators.base.operator import Head
from materializer.pipeline.partitions import PARTITION
from materializer.pipeline.stages import Pipeline
from materializer.pipeline.tags import TAG, untagged, with_tag
from materializer.plan import Plan
from materializer.targets.naming import split_key, value_in
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Encoded

_SUMS = ("$sum", "$avg", "$count")


def needs_inheriting(checkpoint: Document) -> bool:
    """Whether a checkpoint that is still valid has its tables in the old format."""
    return "tables" in checkpoint and "phase" not in checkpoint


def check_inheritable(plan: Plan, old: Document) -> None:
    """The old format did not store the groups that a later stage compares with the clock."""
    if len(old["dirty"]) != len(plan.nodes):
        raise ViewError(
            "The view has to be built again, which would lose any rows whose measurements have expired.",
            "Give the view a `freeze`, and run `materializer refresh`. Add `--lose-history` in place of that "
            "if you can do without those rows.",
            code="refused",
        )


async def inherit(context: StepContext, state: ViewState, old: Document, limits: StepLimits) -> WriteSets:
    """Fill the tables that the Recent node feeds, and leave it as clean as it was."""
    db, nodes = context.tables.db, context.plan.nodes
    index, node = next((index, node) for index, node in enumerate(nodes) if node.head.keeps_history)
    pattern = rf"^{re.escape(old['tables'])}\.[a-z]+[0-9]+$"
    names = await db.list_collection_names(filter={"name": {"$regex": pattern}}, nameOnly=True)
    for edge in node.edges:
        stages = [{"$match": EVERY_KEY.on("_id")}, {"$sort": {"_id": 1}}, *_converted(edge)]
        entries = Snapshot(db, None).batches(
            _old_table(context, edge, names), stages, context.plan.collation, many=True
        )
        if edge.inlet.holds == "named rows":
            entries = _with_whole_rows(context.plan, entries)
        propagator = EdgePropagator(context, limits, node.head, edge, lambda _: None)
        async with aclosing(propagator.through_table(EVERY_KEY, entries)) as pauses:
            async for _ in pauses:
                yield WriteSet(state, context.pending, ends_step=False)
        yield WriteSet(state, context.pending, ends_step=False)
    if not old["skipped"].get(str(index)):  # else its slices are read again, to find those that fail
        state.dirty[index] = Dirty.of(old["dirty"][index])
    state.request, state.noted = old["request"], old["noted"] or old["time"]


def _old_table(context: StepContext, edge: Edge, names: list[str]) -> str:
    """Tables were numbered otherwise, but those of one kind came in the same order."""
    assert edge.inlet.table is not None
    kind = _kind_and_number(edge.inlet.table.name)[0]
    new, old = (
        sorted((name for name in each if _kind_and_number(name)[0] == kind), key=_kind_and_number)
        for each in ([table.name for table in context.plan.tables], names)
    )
    if len(old) != len(new):
        raise Drift("a table is missing")
    return old[new.index(edge.inlet.table.name)]


def _kind_and_number(name: str) -> tuple[str, int]:
    own = name.rpartition(".")[2]
    kind = own.rstrip("0123456789")
    return kind, int(own.removeprefix(kind) or 0)


def _converted(edge: Edge) -> Pipeline:
    """Stages from old entries to new ones. Those had their document in `d`, and their sort fields in `s`."""
    assert edge.inlet.table is not None
    id_, entry = {edge.inlet.table.id_field: {"k": f"${TAG}.k"}}, edge.inlet.entry
    renamed = {
        "k": {"$replaceOne": {"input": "$$this.k", "find": "f", "replacement": "field"}},
        "v": "$$this.v",
    }
    sort = {"$arrayToObject": {"$map": {"input": {"$objectToArray": "$s"}, "in": renamed}}}
    if "document" in entry or "rank" in entry:
        tagged = with_tag(
            {"$ifNull": ["$d", {}]}, {"k": "$_id.k", "sort": sort, "row": "$g.k", "identity": "$i"}
        )
        named = (
            {"row": f"${TAG}.row", "identity": f"${TAG}.identity"} if edge.inlet.holds == "named rows" else {}
        )
        return [tagged, {"$replaceWith": {**id_, **entry, **named}}]
    # Old probes were digests, so each key gets the probe that every change matches.
    old: Document = {"group": "$v", "value": "$v", "probes": [{"any": "value"}], "terms": _terms(edge)}
    old |= {
        name: {"k": f"$u.{name.removeprefix('distinct')}"} for name in entry if name.startswith("distinct")
    }
    return [
        {"$replaceWith": {edge.inlet.table.id_field: {"k": "$_id.k"}, **{name: old[name] for name in entry}}}
    ]


def _terms(edge: Edge) -> Document:
    """An old member had an array `t` of all distinct terms, also of the constant ones."""
    if not isinstance(edge.reader, Head) or "terms" not in edge.inlet.entry:
        return {}
    accumulators = [each for name, each in untagged(edge.reader.groups_by)["$group"].items() if name != "_id"]
    terms = (
        1 if kind == "$count" else term
        for each in accumulators
        for kind, term in each.items()
        if kind in _SUMS
    )
    slots = list(dict.fromkeys(map(raw.tagged, terms)))
    return {
        name: {"$arrayElemAt": ["$t", slots.index(raw.tagged(term))]}
        for name, term in edge.inlet.entry["terms"].items()
    }


async def _with_whole_rows(plan: Plan, entries: Batches) -> Batches:
    """Give each named row back what naming it took away, so that it can be named again."""

    def whole(entry: Encoded) -> Encoded:
        fields = raw.fields(entry)
        row, identity, document = fields.pop(b"row"), fields.pop(b"identity"), raw.inner(fields[b"document"])
        if plan.identity.kind == "former":
            document = raw.with_first(b"_id", raw.unwrap(raw.inner_wrapped(identity)), document)
        if plan.partitioning:
            partition = raw.nested({b"v": value_in(split_key(raw.text(row))[0])})
            document = raw.with_last(document, PARTITION.encode(), partition)
        return raw.document(fields | {b"document": raw.embedded(document)})

    async with aclosing(entries):
        async for batch in entries:
            yield list(map(whole, batch))
