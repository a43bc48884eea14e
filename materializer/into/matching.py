"""Which row a document has, and the values that each of them holds in the owned fields."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import bson

from materializer.plan import Owned
from materializer.targets.naming import partition_in, prefix_of
from storage.server.driver import Document
from storage.values import raw
from storage.values.raw import Encoded, Key, Tagged, Wrapped

BLOCKED = Tagged(b"")
"""Stands for the value at a path that leads through something other than a document.

In a row's values it stands only for an array, whose elements no field of a document can take.
"""

Values: TypeAlias = tuple[Tagged | None, ...]
"""One for each of some paths, as bytes, so that 5 differs from 5.0 and "a" from "A". None is missing."""

_NEVER_MATCHED = (raw.ARRAY, raw.REGEX, raw.UNDEFINED)


class Match(NamedTuple):
    """What a row and its documents have in common."""

    tenant: str
    """The prefix of their partition. It is empty without `partition_by`."""
    identity: Key


class Held(NamedTuple):
    """A document of the application, as far as `into` is concerned with it."""

    id: Wrapped
    tenant: str
    match: Match | None
    """None if no row can be its own."""
    matched_by: Values
    """At the paths in `Matcher.guarded`."""
    values: Values

    def differs_from(self, wanted: Values) -> bool:
        if BLOCKED in wanted:
            return True
        return self.values != wanted and tuple(value or None for value in self.values) != wanted


class Matcher:
    """Takes documents and rows apart for one view."""

    def __init__(self, owned: Owned) -> None:
        self.owned = owned
        self.guarded = [path for path in owned.matched_by if path != "_id"]
        """The fields whose change would give a document another row."""
        self.projection: Document = {"$project": dict.fromkeys(sorted(owned.watched), 1)}
        self._on, self._fields, self._guarded = map(_split, (owned.on, owned.fields, self.guarded))
        self._tenant_field = (owned.tenant_field or "").encode()
        self._only_tenant = None if owned.partition is None else prefix_of(raw.tagged(owned.partition))
        self.default = self.row(Encoded(bson.encode(owned.default)), "")[1]

    @property
    def scope(self) -> Document:
        """A filter for at least the documents that the view keeps."""
        field, partition = self.owned.tenant_field, self.owned.partition
        return {field: partition} if field and partition is not None else {}

    def document(self, document: Encoded) -> Held | None:
        """None if it belongs to another tenant than the view's one."""
        top, tenant, has_tenant = raw.fields(document), "", True
        if self._tenant_field:
            tenant = prefix_of(value) if (value := top.get(self._tenant_field)) else ""
            if self._only_tenant not in (None, tenant):
                return None
            has_tenant = bool(tenant) and partition_in(tenant) is not None
            tenant = tenant if has_tenant and self._only_tenant is None else ""
        match = self.match(_values(top, self._on), tenant) if has_tenant else None
        guarded, values = _values(top, self._guarded), _values(top, self._fields)
        return Held(raw.wrap(top[b"_id"]), tenant, match, guarded, values)

    def row(self, row: Encoded, tenant: str) -> tuple[Match | None, Values]:
        """Give what a row's documents are found by, and the values that they should have."""
        top = raw.fields(row)
        values = _values(top, self._fields)
        if BLOCKED in values:
            values = tuple(
                value or (BLOCKED if _leads_into_elements(top, path) else None)
                for path, value in zip(self._fields, values, strict=True)
            )
        return self.match(_values(top, self._on), tenant), values

    def match(self, on: Values, tenant: str) -> Match | None:
        """A missing field or an array matches nothing, and nor does null in any field but `_id`."""
        fields = {}
        for path, value in zip(self.owned.on, on, strict=True):
            kind = raw.kind_of(value) if value else raw.UNDEFINED
            if not value or kind in _NEVER_MATCHED or (kind == raw.NULL and path != "_id"):
                return None
            fields[path.encode()] = value
        return Match(tenant, raw.key_of(raw.nested(fields) if len(fields) > 1 else fields.popitem()[1]))

    def values_in(self, identity: Tagged) -> Values:
        """Give the values of the `on` fields that a row with this identity has."""
        if len(self._on) == 1:
            return (identity,)
        fields = raw.fields(raw.inner(identity)) if raw.kind_of(identity) == raw.DOCUMENT else {}
        return tuple(fields.get(path.encode()) for path in self.owned.on)


def among(values: Sequence[Tagged]) -> Tagged:
    """The condition that a field is one of these values."""
    return raw.nested({b"$in": raw.array(values)})


def _split(paths: Sequence[str]) -> list[list[bytes]]:
    return [path.encode().split(b".") for path in paths]


def _values(top: Mapping[bytes, Tagged], paths: Sequence[Sequence[bytes]]) -> Values:
    return tuple([top.get(path[0]) if len(path) == 1 else _inside(top, path) for path in paths])


def _leads_into_elements(top: Mapping[bytes, Tagged], path: Sequence[bytes]) -> bool:
    on_the_way = filter(None, (_inside(top, path[:end]) for end in range(1, len(path))))
    return any(raw.kind_of(each) == raw.ARRAY and any(raw.items(each)) for each in on_the_way)


def _inside(top: Mapping[bytes, Tagged], path: Sequence[bytes]) -> Tagged | None:
    value = top.get(path[0])
    for name in path[1:]:
        if value is None or raw.kind_of(value) != raw.DOCUMENT:
            return value and BLOCKED
        value = raw.fields(raw.inner(value)).get(name)
    return value
