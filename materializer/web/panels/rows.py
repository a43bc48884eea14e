"""Any of a view's rows: by key, or a screenful in order."""

import re
from contextlib import suppress
from typing import Any

import bson

from materializer.client.view_storage import form_of, rows_filter
from materializer.errors import ViewError
from materializer.literals import parse_pipeline
from materializer.web.access.grants import grant_for
from materializer.web.feeds.logs import ViewFacts
from materializer.web.parameters import RowsQuery
from storage.server.driver import CODEC, Database, Document, bookkeeping
from storage.values.form import GENERATION, Form
from storage.values.keys import clash_range, default_row_key, possible_keys
from storage.values.raw import LENIENT

_ROWS = 100
_BYTES = 2_000_000
_MOST_IDENTITIES = 100
_SHOWN_BARE = {
    "Decimal128": re.compile(r"-?[0-9]+(\.[0-9]+)?(E[-+]?[0-9]+)?"),
    "ObjectId": re.compile(r"[0-9a-fA-F]{24}"),
    "UUID": re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
    "ISODate": re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(T[0-9:.]+Z)?"),
}


async def read_rows(db: Database, view: ViewFacts, query: RowsQuery, seconds: float) -> Document:
    """Read some rows for the dashboard. The server gives up after `seconds`."""
    if view.record and view.record["form"] == "generations":
        target, form, sort = view.record["target"], form_of(view.record), ("_key", 1)
        wanted = {**rows_filter(view.record), "_key": {"$type": "string"}}
    elif location := grant_for(None, view, query.partition).location(view):
        target, form = location.target, await location.log(db).locate()
        wanted, sort = form.rows(), _sort_of(form, query)
    else:
        return {"rows": [], "has_more": False}
    collection = bookkeeping(db, target).with_options(codec_options=LENIENT)
    if query.key is not None:
        identities, sort = _identities_meant_by(query.key), ("_key", 1)
        by_key = {"$or": [{**wanted, "_key": keys} for keys in _keys_of([query.key, *identities])]}
        # No index has the `_id` of a row that is known by other fields, so that search comes last.
        is_by_id = view.definition.get("key_fields") and not await collection.find_one(by_key, {"_id": 1})
        by_id = {"$expr": {"$in": [{"$ifNull": ["$_kid", "$_id"]}, {"$literal": [query.key, *identities]}]}}
        wanted = {"$and": [wanted, by_id if is_by_id else by_key]}
    window = {"skip": query.offset, "limit": _ROWS + 1, "max_time_ms": round(seconds * 1000)}
    rows: list[Document] = []
    size = 0
    async with collection.find(wanted, sort=[sort], **window) as cursor:
        async for stored in cursor:
            size += len(bson.encode(stored))
            if len(rows) == _ROWS or (rows and size > _BYTES):
                return {"rows": rows, "has_more": True}
            stored.pop(GENERATION, None)
            rows.append({"key": stored["_key"], "value": form.load(stored, LENIENT)})
    return {"rows": rows, "has_more": False}


def _sort_of(form: Form, query: RowsQuery) -> tuple[str, int]:
    """Each has an index. Keys are texts, so 10 would come before 9; an `_id` of the row's own is better."""
    if query.order == "changed":
        return "_seq", -1
    return ("_id" if form.partition is None else "_key"), 1


def _keys_of(identities: list[Any]) -> list[Document]:
    """Conditions on `_key`, also for the further rows with one identity, as after `$unwind`."""
    keys = {key for each in identities for key in possible_keys(each, default_row_key, CODEC)}
    return [{"$in": sorted(keys)}, *(clash_range(default_row_key(each)) for each in identities)]


def _identities_meant_by(text: str) -> list[Any]:
    """The values that mongosh or the dashboard spell in this way."""
    bare = text.strip()
    spellings = [bare, *(f'{kind}("{bare}")' for kind, shape in _SHOWN_BARE.items() if shape.fullmatch(bare))]
    identities: list[Any] = []
    for spelling in spellings:
        with suppress(ViewError):  # then it is no identity
            identities += parse_pipeline(f"[{spelling}]")
    return identities[:_MOST_IDENTITIES]
