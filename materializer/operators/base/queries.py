"""What an operator asks the server for: tables, selections of keys, and queries.

A *key* is a wrapped value: the bytes of the document `{"k": value}`. A table that holds a node's output has
one *entry* for each document of it. The first entry under a key has the key as its `_id`. Each later one
adds its place `p` to that, and repeats the key in the field `of`. Every other field of an entry wraps the
user's values too, since the server replaces a top-level `Timestamp(0, 0)` when it stores a document.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from bson import MaxKey

from materializer.pipeline.stages import Pipeline, Stage
from materializer.records import TABLES
from storage.server.driver import Document
from storage.values import raw

ONLY_KEY = raw.wrap(raw.tagged(None))
"""The key of a node whose whole output falls under one."""

_IN_ONE_BRACKET = (raw.INT, raw.LONG, raw.OBJECT_ID)
"""A query, which is faster than an expression, finds all that lies between two values of such a type."""
_PAST_EVERY_PLACE = raw.element(b"p", raw.tagged(MaxKey()))


@dataclass(frozen=True)
class Table:
    """A hidden collection of one view."""

    name: str
    holds: str
    indexes: tuple[tuple[tuple[str, int], ...], ...] = ()
    is_exact: bool = False
    """Whether its indexes, and the queries that use them, ignore the view's collation."""

    @property
    def alias(self) -> str:
        """Its name in a plan. The engine replaces that with the name that it has in the present build."""
        return f"{TABLES}.{self.name}"


@dataclass(frozen=True)
class Keys:
    keys: Sequence[bytes]

    def of_documents(self) -> Pipeline:
        """Stages that keep the documents whose `_id` is one of the keys."""
        ids = [raw.unwrap(key) for key in self.keys]
        wanted = {b"$eq": ids[0]} if len(ids) == 1 else {b"$in": raw.array(ids)}
        return [{"$match": {"_id": raw.sendable(raw.document(wanted))}}]

    def on(self, field: str) -> Document:
        """The filter for a field that holds a key."""
        return {field: {"$in": list(map(raw.sendable, self.keys))}}

    def of_entries(self) -> Document:
        return {"$or": [self.on("_id"), self.on("of")]}


@dataclass(frozen=True)
class KeyRange:
    """The keys after one and through another, in the server's order. None leaves an end open."""

    after: bytes | None = None
    through: bytes | None = None

    def of_documents(self) -> Pipeline:
        if self.after and self.through and self.after[4] == self.through[4] in _IN_ONE_BRACKET:
            ends = {name.encode(): raw.unwrap(key) for name, key in self._bounds.items()}
            return [{"$match": {"_id": raw.sendable(raw.document(ends))}}]
        # Unlike a query's `$gt`, an expression's compares across types, and it still uses the index.
        bounds = [{name: ["$_id", _literal(key)]} for name, key in self._bounds.items()]
        return [{"$match": {"$expr": {"$and": bounds}}}] if bounds else []

    def on(self, field: str) -> Document:
        return {field: {"$gt": {}, **{name: raw.sendable(key) for name, key in self._bounds.items()}}}

    def of_entries(self) -> Document:
        ends = (key and raw.framed(key[4:-1] + _PAST_EVERY_PLACE) for key in (self.after, self.through))
        return KeyRange(*ends).on("_id")

    @property
    def _bounds(self) -> dict[str, bytes]:
        return {name: key for name, key in (("$gt", self.after), ("$lte", self.through)) if key}


EVERY_KEY = KeyRange()
Selection: TypeAlias = Keys | KeyRange


@dataclass(frozen=True)
class Query:
    """A pipeline on a source at the step's cut, on a table, or on `documents`."""

    collection: str | None
    stages: Pipeline = ()
    later: Pipeline = ()
    """Row-local stages. The engine may run them in further commands, as when they join a table."""
    documents: Sequence[bytes] = ()
    overlaid: bool = False
    """Whether it allows for the step's uncommitted changes to the tables. If not, those commit first."""
    is_exact: bool = False
    """Whether `stages` compare as the collection's `_id` index does, and not by the view's collation."""

    def then(self, stages: Pipeline) -> "Query":
        return replace(self, later=[*self.later, *stages])


def id_of(document: bytes) -> bytes:
    """Of a document of a table, whose first field is an `_id` that is a document."""
    return document[9 : 9 + int.from_bytes(document[9:13], "little")]


def literal_documents(documents: Sequence[bytes]) -> Stage:
    return {"$documents": {"$literal": list(map(raw.sendable, documents))}}


def nth(number: int, key: Any) -> Pipeline:
    """Stages that give, of the documents in order, the `key` of the one at this place."""
    return [{"$skip": number - 1}, {"$limit": 1}, {"$replaceWith": key}]


def _literal(key: bytes) -> Any:
    return raw.sendable(raw.document({b"$literal": raw.unwrap(key)}))
