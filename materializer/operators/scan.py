"""Scan: the documents of a collection, each under its `_id`.

Its plain twin is the collection itself. A changed document costs that document. It would be wrong if a stage
after it looked at two documents at once.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from materializer.operators.base.context import Context, Pending
from materializer.operators.base.description import Description, WantedIndex
from materializer.operators.base.draft import Draft
from materializer.operators.base.key_spaces import EntryIds, SourceIds
from materializer.operators.base.keys import Keys, Selection
from materializer.operators.base.members import DOCUMENTS
from materializer.operators.base.node import Node
from materializer.operators.base.operator import Dirtied, Entry, Everything, Head, Inlet, Subject
from materializer.operators.base.queries import Query
from materializer.operators.base.tables import SIMPLE, Table
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline
from materializer.pipeline.tags import UNTAGGED
from storage.values import raw
from storage.values.raw import Key, Wrapped

_WORTH_COMPARING = 1000
_CHEAPER_SHARE = 4
"""Reading changed documents by `_id` costs about as much as scanning this many times as many."""


@dataclass(eq=False, kw_only=True)
class Scan(Head):
    """Reads one of the user's collections."""

    key_expression: Any = "$_id"

    @property
    def read_at_once(self) -> frozenset[str]:
        return frozenset()

    async def changed(self, context: Context, collection: str, ids: Collection[Wrapped]) -> Dirtied:
        bound = len(ids) * _CHEAPER_SHARE
        if len(ids) >= _WORTH_COMPARING and await self.keys.size(context, bound) < bound:
            return Everything("cheaper")
        # The server reads neighbours in half the time that it takes for scattered documents.
        return list(map(raw.canonical, sorted(ids, key=raw.index_order)))

    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        collation = self.keys.collation if selection.has_text else None
        return [Query(self.scans, selection.of_documents(), collation=collation)]

    def subject(self, key: Key) -> Subject:
        return Subject("document", self.scans, key)


@dataclass(eq=False, kw_only=True)
class TableScan(Head):
    """Reads the stored output of another node, and gives each entry of it a key of its own."""

    table: Table
    origin: Head
    """The head of that other node."""
    repeats_keys: bool = False

    def queries(self, selection: Selection, pending: Pending) -> list[Query]:
        # An entry's id is a document, for which an index serves only under its own collation.
        collation = self.keys.collation if selection.has_text or isinstance(selection, Keys) else None
        return [Query(self.table.alias, self.entries_in(selection), collation=collation)]

    def subject(self, key: Key) -> Subject:
        return self.origin.subject(raw.key_of(raw.first_value(raw.inner(raw.unwrap(key)))))

    def entries_in(self, selection: Selection) -> Pipeline:
        if isinstance(selection, Keys):
            return selection.of_documents(self.table.id_field)
        return EntryIds(self.table).of(selection)


def scan(draft: Draft, collection: str) -> Node:
    """A node that starts from a collection."""
    head = scan_of(collection, draft.facts[collection], draft.scope_of(collection))
    head.repeats_keys = draft.is_sharded  # documents on two shards can have the same `_id`
    return Node(head)


def scan_of(collection: str, facts: Facts, scope: Mapping[str, Any]) -> Scan:
    description = Description(f"Scan {collection}", "_id", "the changed documents")
    description.wanted_indexes += [
        WantedIndex(collection, {name: 1}, "to read only the partition")
        for name in scope
        if not facts.finds(name)
    ]
    keys = SourceIds(collection, scope, facts.collation or SIMPLE)
    return Scan(description=description, keys=keys, scans=collection, watches=frozenset([collection]))


def output_table(draft: Draft, reads: frozenset[str] | None) -> tuple[Node, Inlet]:
    """A node with a key for each document of the open one, and the inlet that fills its table."""
    table = draft.entries("documents", "its input")
    head = TableScan(
        description=Description("Scan", "document", "the changed documents"),
        keys=EntryIds(table),
        key_expression=f"${table.id_field}",
        table=table,
        tables=[table],
        origin=draft.open.head,
    )
    return Node(head, [DOCUMENTS]), Inlet(table, {"document": UNTAGGED}, changed_entries, reads)


def scan_output(draft: Draft, reads: frozenset[str] | None) -> None:
    """Store the open node's output, and go on from that table."""
    node, inlet = output_table(draft, reads)
    draft.close(node.head, inlet)
    draft.open = node


async def changed_entries(context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> list[Key]:
    """The keys that a `TableScan` has for these entries."""
    return [raw.key_of(entry.get(b"id") or entry[b"_id"]) for entry in (*left, *came)]
