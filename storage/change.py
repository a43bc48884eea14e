"""A change to one stored row: found by comparing, and spelled as writes."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import bson
from bson.raw_bson import RawBSONDocument

from storage.driver import RAW, Document, decode_exactly
from storage.errors import Overtaken
from storage.form import are_identical
from storage.statements import Write

_CHECKED_ONE_BY_ONE = 50
_LENGTH = struct.Struct("<i")
_NUMBERS = struct.Struct("<6sq6sqx")


class Change(NamedTuple):
    """Plain bytes and numbers, so that a large run can keep its changes on disk."""

    key: str | None
    body: bytes | None
    """The new stored document without its numbers, or None to remove the row."""
    old: bytes | None = None
    """A filter that matches the stored document only as it was read, or None if there was none."""
    place: int | None = None
    """The `_ord` that the row keeps."""
    in_place: bool = False
    """Whether the `_id` stays, so that the document can be replaced."""

    @property
    def size(self) -> int:
        return len(self.body or b"") + len(self.old or b"")


def put(document: Document, stored: Document | None) -> Change | None:
    """The change that stores `document`, or None if `stored`, which is used up, already equals it."""
    key, body = document["_key"], bson.encode(document)
    if stored is None:
        return Change(key, body)
    number, place = stored.pop("_seq", None), stored.pop("_ord", None)
    if number is not None and isinstance(place, int) and bson.encode(stored) == body:
        return None
    in_place = are_identical(stored["_id"], document["_id"])
    return Change(
        key, body, _as_read(stored["_id"], number), place if isinstance(place, int) else None, in_place
    )


def removal(stored: Mapping[str, Any]) -> Change:
    key = stored.get("_key")
    return Change(key if isinstance(key, str) else None, None, _as_read(stored["_id"], stored.get("_seq")))


def as_found(stored: Mapping[str, Any]) -> Document:
    """A filter for a document until it gets a new number, whatever a raw write put in its `_seq`."""
    return {"_id": stored["_id"], "_seq": {"$eq": stored.get("_seq")}}


def numbered(body: bytes, number: int, place: int | None) -> bytes:
    tail = _NUMBERS.pack(b"\x12_ord\0", place or number, b"\x12_seq\0", number)
    return _LENGTH.pack(len(body) - 1 + _NUMBERS.size) + body[4:-1] + tail


def row_writes(collection: str, changes: Sequence[Change], *, replace: bool = True) -> Sequence[Write]:
    """Without `replace`, changed rows are deleted and inserted, so they can swap values in a unique index."""
    overtaken = Overtaken(f"A row of {collection!r} changed between reading and writing it.")
    filters = decode_exactly(b"".join(change.old for change in changes if change.old))
    checks = _one_check_for_all(filters) if len(filters) > _CHECKED_ONE_BY_ONE else []
    olds = iter(filters)
    deletes, updates, inserts = [], [], []
    for change in changes:
        if change.old and change.body and change.in_place and replace:
            updates.append((next(olds), RawBSONDocument(change.body, RAW)))
            continue
        if change.old:
            deletes.append(next(olds))
        if change.body:
            inserts.append(RawBSONDocument(change.body, RAW))
    return [
        Write.absent(collection, checks, or_else=overtaken),
        Write.delete(collection, deletes, or_else=overtaken),
        Write.update(collection, updates, or_else=overtaken),
        Write.insert(collection, inserts),
    ]


def _one_check_for_all(filters: list[Document]) -> list[Document]:
    """Take `_seq` out of the filters, and give one that finds any of their rows that has a new number.

    A statement with nothing but an `_id` needs no query plan, and takes the server less than half the time.
    """
    rows = [row for row in filters if isinstance(row.get("_seq"), int)]
    ids, numbers = [row["_id"] for row in rows], [row.pop("_seq") for row in rows]
    return [{"_id": {"$in": ids}, "_seq": {"$nin": numbers}}] if ids else []


def _as_read(stored_id: Any, number: Any) -> bytes:
    return bson.encode({"_id": stored_id, "_seq": number} if isinstance(number, int) else {"_id": stored_id})
