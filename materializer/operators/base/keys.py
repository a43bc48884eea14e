"""Selections of keys, and the filters that find what lies under them.

A *key* names a part of a node's output that can be evaluated alone, such as a document or a group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from bson import MaxKey

from materializer.pipeline.stages import Pipeline
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Key

ONLY_KEY = raw.key_of(raw.tagged(None))
"""The key of a node whose whole output falls under one."""

_IN_ONE_BRACKET = (raw.INT, raw.LONG, raw.OBJECT_ID)
"""A query, which is faster than an expression, finds all that lies between two values of such a type."""
_PAST_EVERY_PLACE = raw.tagged(MaxKey())


@dataclass(frozen=True)
class Keys:
    """Some keys, by name."""

    keys: Sequence[Key]

    @property
    def has_text(self) -> bool:
        """Whether a collation can change what it selects."""
        return any(map(raw.has_text, map(raw.unwrap, self.keys)))

    def of_documents(self, field: str = "_id") -> Pipeline:
        """Stages that keep the documents whose field has the value of one of the keys."""
        values = list(map(raw.unwrap, self.keys))
        wanted = {b"$eq": values[0]} if len(values) == 1 else {b"$in": raw.array(values)}
        return [{"$match": {field: raw.sendable(raw.document(wanted))}}]

    def on(self, field: str) -> Document:
        """The filter for a field that holds a wrapped value."""
        return {field: {"$in": list(map(raw.sendable, self.keys))}}

    def of_numbered_entries(self, id_field: str) -> Document:
        """The filter for a table with several entries under one key."""
        return {"$or": [self.on(id_field), self.on("of")]}


@dataclass(frozen=True)
class KeyRange:
    """The keys after one and through another, in the server's order. None leaves an end open."""

    after: Key | None = None
    through: Key | None = None

    @property
    def has_text(self) -> bool:
        return Keys(list(self._bounds.values())).has_text

    def of_documents(self, field: str = "_id") -> Pipeline:
        ends = {name.encode(): raw.unwrap(key) for name, key in self._bounds.items()}
        kinds = [raw.kind_of(end) for end in ends.values()]
        if len(kinds) == 2 and kinds[0] == kinds[1] in _IN_ONE_BRACKET:
            return [{"$match": {field: raw.sendable(raw.document(ends))}}]
        # Unlike a query's `$gt`, an expression's compares across types, and it still uses the index.
        bounds = [{name: [f"${field}", _literal(key)]} for name, key in self._bounds.items()]
        return [{"$match": {"$expr": {"$and": bounds}}}] if bounds else []

    def of_its_first_type(self) -> Pipeline | None:
        """Quicker stages for the start of an open range: the `_id`s that have the type of its lower end."""
        if self.through or not self.after or raw.kind_of(raw.unwrap(self.after)) not in _IN_ONE_BRACKET:
            return None
        return [{"$match": {"_id": raw.sendable(raw.document({b"$gt": raw.unwrap(self.after)}))}}]

    def on(self, field: str) -> Document:
        return {field: {"$gt": {}, **{name: raw.sendable(key) for name, key in self._bounds.items()}}}

    def of_numbered_entries(self, id_field: str) -> Document:
        ends = {name: raw.with_last(key, b"place", _PAST_EVERY_PLACE) for name, key in self._bounds.items()}
        return {id_field: {"$gt": {}, **{name: raw.sendable(end) for name, end in ends.items()}}}

    @property
    def _bounds(self) -> dict[str, Key]:
        return {name: key for name, key in (("$gt", self.after), ("$lte", self.through)) if key}


EVERY_KEY = KeyRange()
Selection: TypeAlias = Keys | KeyRange


def _literal(key: Key) -> Any:
    return raw.sendable(raw.document({b"$literal": raw.unwrap(key)}))
