"""The *members* of an operator: the entries of its input, stored so that those of one key can be read.

A member has its `document`. Where the order matters it has the fields of the last `$sort`, and where the
operator has many keys it has its own key in `group`:

    {"_id": {"k": 17}, "group": {"k": "ann"}, "document": {"amount": 5}, "sort": {"field0": 1700000000}}
"""

from collections.abc import Mapping, Sequence
from typing import Any

from materializer.operators.base.context import Context, Overlay, Pending
from materializer.operators.base.draft import Draft
from materializer.operators.base.keys import EVERY_KEY, ONLY_KEY
from materializer.operators.base.node import sorted_path
from materializer.operators.base.operator import Absorb, Dirtied, Entry, Inlet, Operator
from materializer.operators.base.queries import Query, literal_documents
from materializer.operators.base.tables import Table
from materializer.pipeline.stages import Pipeline, Stage
from materializer.pipeline.tags import TAG, UNTAGGED
from storage.server.driver import Document
from storage.values import raw

DOCUMENTS: Stage = {"$replaceWith": "$document"}
FOUND_FIRST: Stage = {"$limit": 2**62}
"""Between a filter and `in_order`, it keeps the server from reading all of `_id`'s index to spare a sort."""


def member(sort: Mapping[str, Any]) -> Document:
    """The fields that every member has."""
    return {"document": UNTAGGED, **({"sort": f"${TAG}.sort"} if sort else {})}


def in_order(table: Table, sort: Mapping[str, Any]) -> Stage:
    """Members in the order of the pipeline. Ties, and all without a `$sort`, go by key and place."""
    by_sort = {sorted_path(sort, path): direction for path, direction in sort.items()}
    # The last key decides nothing. Without it the server fetches only the paths, and loses parts of arrays.
    whole = {"sort": 1} if any("." in path for path in sort) else {}
    return {"$sort": {**by_sort, table.id_field: 1, **whole}}


def unchanged(overlay: Overlay) -> Pipeline:
    """Stages that leave out what the step has changed. A query would tempt the server to use `_id`."""
    if not overlay.ids:
        return []
    ids = raw.sendable(raw.document({b"$literal": raw.array(overlay.ids)}))
    return [{"$match": {"$expr": {"$not": {"$in": ["$_id", ids]}}}}]


def with_changed(overlay: Overlay, query: Document) -> Pipeline:
    """Stages that add those of the step's own documents that match."""
    added = [literal_documents(overlay.documents), {"$match": query}]
    return [{"$unionWith": {"pipeline": added}}] if overlay.documents else []


def matching(table: Table, query: Document, pending: Pending) -> Pipeline:
    """Stages on the table that give the documents that match, as they are once the step has committed."""
    overlay = pending.overlay(table)
    return [{"$match": query}, *unchanged(overlay), *with_changed(overlay, query)]


def members(table: Table, query: Document, pending: Pending, *stages: Stage) -> Query:
    """The `stages` on the members that match."""
    return Query(table.alias, [*matching(table, query, pending), *stages], overlaid=True)


def stored_in_order(draft: Draft, table: Table, reader: Operator, absorb: Absorb) -> Document:
    """Close the open node into the table. Gives the fields of a `$lookup` that joins all of its output."""
    order = draft.open.order
    draft.close(reader, Inlet(table, member(order), absorb, is_ordered=True))
    every = {"$match": EVERY_KEY.on(table.id_field)}
    return {"from": table.alias, "pipeline": [every, in_order(table, order), DOCUMENTS]}


async def only_key(context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
    return [ONLY_KEY]


async def groups_of_members(context: Context, left: Sequence[Entry], came: Sequence[Entry]) -> Dirtied:
    return {raw.canonical(raw.inner(entry[b"group"])) for entry in (*left, *came)}
