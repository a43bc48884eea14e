"""The stored form: a row's fields at the top level of a document, beside the bookkeeping."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import bson
from bson import Int64, Timestamp, json_util
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.errors import BSONError

from storage.server.driver import CODEC, Document
from storage.values import raw
from storage.values.decoded import decode_exactly
from storage.values.keys import canonical, default_row_key, key_of_wrapped, plain_key
from storage.values.raw import Encoded, Tagged, Wrapped

DEFAULT_PARTITION_FIELD = "_part"
GENERATION = "_gen"
BOOKKEEPING = frozenset({"_key", "_seq", "_ord", "_kid", "_kpf", "_json", GENERATION})

PASSED_THROUGH = BOOKKEEPING - {GENERATION}
"""The bookkeeping that a pipeline over a storage sees. `_gen` is absent, as none reads generations."""
NUMBERED = {"_ord": {"$exists": True}}
"""The rows in the unique index on `_key`. A query must repeat this to use that index."""

WRITTEN_AS_A_ROW = {
    "_key": {"$exists": True},
    "$or": [{"_seq": {"$exists": True}, **NUMBERED}, {GENERATION: {"$exists": True}}],
}
"""The documents with all the bookkeeping of either form. An application may use one of its names too."""

NO_ID = {"_none": True}
"""The `_kid` of a row that has no `_id`."""
_TAGGED_NO_ID = raw.tagged(NO_ID)
_RAW_BOOKKEEPING = frozenset(name.encode() for name in BOOKKEEPING)
_BESIDE_THE_ROW = frozenset({b"_id", b"_key", b"_seq", b"_ord", b"_kid", GENERATION.encode()})
_UNREADABLE = (TypeError, ValueError, KeyError, ArithmeticError, BSONError)
_EMPTY_TIMESTAMP = raw.tagged(Timestamp(0, 0))
# A row in which none of these is found can be stored flat. Each starts with a literal, which is found fast.
_BOOKKEEPING_NAME = re.compile(rb"_(?:key|seq|ord|kid|kpf|json|gen|none)\0").search
_DOLLAR_NAME = re.compile(rb"\$(?<=[\x01-\x13\x7f\xff]\$)").search
_TIMESTAMP_OF_ZEROS = re.compile(rb"\x11[^\0\x11]*+\0{9}").search
_JSON = json_util.CANONICAL_JSON_OPTIONS.with_options(datetime_conversion=DatetimeConversion.DATETIME_AUTO)


@dataclass(frozen=True)
class Form:
    """How rows are laid out in one partition, or in a collection that has none."""

    partition: Any = None
    partition_field: str = DEFAULT_PARTITION_FIELD

    @property
    def scope(self) -> Document:
        """The filter for this partition, which is also the field that its documents carry."""
        return {} if self.partition is None else {self.partition_field: self.partition}

    @property
    def scope_under_collation(self) -> Document:
        """A collation may hold "T1" equal to "t1"; a regular expression ignores collations."""
        if not isinstance(self.partition, str):
            return self.scope
        escaped = "".join(f"\\x{{{ord(character):x}}}" for character in self.partition)
        return {self.partition_field: {"$eq": self.partition, "$regex": f"^{escaped}\\z"}}

    def rows(self, key: Document | None = None, seq: Document | None = None) -> Document:
        """The filter for this partition's rows. It leaves out documents whose bookkeeping is damaged."""
        return {
            **self.scope,
            **NUMBERED,
            "_key": {**(key or {}), "$type": "string", "$not": {"$type": "array"}},
            "_seq": {**(seq or {}), "$not": {"$type": "array"}},
            # Tools that export and import JSON turn small longs into ints.
            "$nor": [{"$and": [{"_seq": {"$not": {"$type": kind}}} for kind in ("long", "int")]}],
        }

    def holds(self, stored: Mapping[str, Any]) -> bool:
        return self.partition is None or _same(stored.get(self.partition_field), self.partition)

    def is_of_another_layout(self, stored: Mapping[str, Any]) -> bool:
        """Whether a document's `_id` names another partition than this form's."""
        id_ = stored["_id"]
        return (
            isinstance(id_, Mapping)
            and "_partition" in id_
            and canonical(id_["_partition"]) != self.partition
        )

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """Whether a document is in the partition, as the server would match it, even inside an array."""
        if self.partition is None:
            return True
        value = stored.get(self.partition_field)
        if type(value) is type(self.partition) and value == self.partition:
            return True
        return any(_same(item, self.partition) for item in (value if isinstance(value, list) else [value]))

    def index(self, *keys: tuple[str, Any]) -> list[tuple[str, Any]]:
        return [*((field, 1) for field in self.scope), *keys]

    def id_of_key(self, key: str) -> Document:
        return {"_key": key} if self.partition is None else {"_partition": self.partition, "_key": key}

    def stored_id_raw(self, key: str, identity: Wrapped) -> Wrapped:
        """The `_id` under which the row with this identity is stored."""
        if self.partition is None and _can_be_id(identity):
            return identity
        return raw.wrap(raw.embedded(raw.framed(self._start_of_id + _key_element(key))))

    def identity_in(self, stored: Encoded, key: str) -> Wrapped | None:
        """A stored row's identity, if that is the document's `_id` or the row's own. `key` is its key."""
        fields = raw.fields(stored)
        if self.partition is None and _can_be_id(identity := raw.wrap(fields[b"_id"])):
            return identity
        identity = raw.wrap(fields.get(b"_kid", _TAGGED_NO_ID))
        return identity if key_of_wrapped(identity, default_row_key) == plain_key(key) else None

    def store_raw(self, key: str, stored_id: Wrapped, row: Encoded) -> Encoded:
        """The document for a row, without its numbers."""
        new_id = raw.unwrap(stored_id)
        if _BOOKKEEPING_NAME(row) or _DOLLAR_NAME(row) or _TIMESTAMP_OF_ZEROS(row):
            return self._store_by_field(key, new_id, row)
        start = raw.element(b"_id", new_id)
        if self.partition is None and row.startswith(start, 4):
            return raw.framed(row[4:-1] + _key_element(key))
        own_id = raw.id_of(row)
        is_in_order = own_id is None or row.startswith(b"_id\0", 5)
        if (
            not is_in_order
            or own_id == new_id
            or any(row.find(name + b"\0") >= 0 for name in self._raw_scope)
        ):
            return self._store_by_field(key, new_id, row)
        rest = row[4 if own_id is None else len(own_id) + 8 : -1]
        kid = raw.element(b"_kid", own_id or _TAGGED_NO_ID)
        return raw.framed(b"".join((start, rest, kid, self._scope_element, _key_element(key))))

    def _store_by_field(self, key: str, stored_id: Tagged, row: Encoded) -> Encoded:
        elements = raw.elements(row)
        own = dict(elements)
        flat = {name: value for name, value in elements if _can_be_flat(name, value)}
        stored = {b"_id": stored_id, **flat}
        stored[b"_id"] = stored_id
        own_id = own.get(b"_id", _TAGGED_NO_ID)
        if b"_id" not in own or own_id not in (stored_id, _EMPTY_TIMESTAMP):
            stored[b"_kid"] = own_id
        for name, partition in self._raw_scope.items():
            if name in flat:
                stored[b"_kpf"] = flat[name]
            stored[name] = partition
        if len(flat) < len(elements):
            stored[b"_json"] = raw.tagged(_packed(row))
        stored[b"_key"] = raw.tagged(key)
        return raw.document(stored)

    def has_its_own_id(self, stored: Encoded) -> bool:
        """Whether a glance shows that a stored document's `_id` is its row's. If not, it still may be."""
        return stored.find(b"_kid\0") < 0 and stored.find(b"_json\0") < 0

    def load_raw(self, stored: Encoded) -> Encoded:
        """The row in a stored document of either form, with its `_id` first."""
        elements = raw.elements(stored)
        found = dict(elements)
        if b"_json" in found and (packed := _unpacked(raw.decoded(found[b"_json"]))):
            return raw.id_first(packed)
        own_id = found.get(b"_kid", found[b"_id"])
        row = [] if b"_kid" in found and _is_tagged_no_id(own_id) else [(b"_id", own_id)]
        for name, value in elements:
            if name in self._raw_scope:
                row += [(name, found[b"_kpf"])] if b"_kpf" in found else []
            elif name not in _BESIDE_THE_ROW and not (name == b"_kpf" and self._raw_scope):
                row.append((name, value))
        return raw.joined(row)

    @cached_property
    def _raw_scope(self) -> dict[bytes, Tagged]:
        return {name.encode(): raw.tagged(partition) for name, partition in self.scope.items()}

    @cached_property
    def _scope_element(self) -> bytes:
        return raw.document(self._raw_scope)[4:-1]

    @cached_property
    def _start_of_id(self) -> bytes:
        return raw.joined((b"_partition", partition) for partition in self._raw_scope.values())[4:-1]

    def load(self, stored: Document, codec: CodecOptions[Any] = CODEC) -> Document:
        """The row in a stored document that a reader's `codec` has decoded. The document is used up."""
        stored.pop("_key", None)
        stored.pop("_seq", None)
        stored.pop("_ord", None)
        if "_json" in stored and (packed := _unpacked(stored["_json"])):
            row: Document = bson.decode(packed, codec)
            return row
        if "_kid" in stored:
            stored["_id"] = stored.pop("_kid")
            if _is_no_id(stored["_id"]):
                del stored["_id"]
        if self.partition is not None:
            if "_kpf" in stored:
                stored[self.partition_field] = stored.pop("_kpf")
            else:
                stored.pop(self.partition_field, None)
        return stored


def is_row(stored: Mapping[str, Any]) -> bool:
    """Whether a document has the bookkeeping of a row."""
    return (
        "_ord" in stored and isinstance(stored.get("_key"), str) and type(stored.get("_seq")) in (int, Int64)
    )


def _same(one: Any, other: Any) -> bool:
    return raw.tagged(canonical(one)) == raw.tagged(canonical(other))


def _key_element(key: str) -> bytes:
    text = key.encode()
    return b"\x02_key\0%b%b\0" % ((len(text) + 1).to_bytes(4, "little"), text)


def _can_be_id(identity: Wrapped) -> bool:
    kind = identity[4]
    if kind != raw.DOCUMENT:
        return kind not in (raw.ARRAY, raw.REGEX, raw.UNDEFINED)
    # A document with `_key` could be the stand-in of another row.
    if identity.find(b"_key\0") >= 0 and b"_key" in raw.fields(identity[7:-1]):
        return False
    return not (_DOLLAR_NAME(identity) and _has_dollar_field(identity))


def _has_dollar_field(document: Encoded) -> bool:
    return any(
        name.startswith(b"$")
        or (value[0] in (raw.DOCUMENT, raw.ARRAY) and _has_dollar_field(raw.inner(value)))
        for name, value in raw.elements(document)
    )


def _can_be_flat(name: bytes, value: Tagged) -> bool:
    # The server replaces an empty timestamp with the time of the write.
    if name in _RAW_BOOKKEEPING or name[:1] == b"$" or value == _EMPTY_TIMESTAMP:
        return False
    return not (name == b"_id" and _is_tagged_no_id(value))


def _is_tagged_no_id(value: Tagged) -> bool:
    return value[0] == raw.DOCUMENT and value.find(b"_none\0") >= 0 and _is_no_id(raw.loosely(value[1:]))


def _is_no_id(value: Any) -> bool:
    return type(value) is not str and isinstance(value, Mapping) and dict(value) == NO_ID


def _packed(row: Encoded) -> str | bytes:
    """Canonical Extended JSON, or BSON where that would be read back differently, as a field `$date` is."""
    exact = raw.id_first(row)
    with suppress(*_UNREADABLE):
        text: str = json_util.dumps(decode_exactly(row)[0], json_options=_JSON)
        if _unpacked(text) == exact:
            return text
    return exact


def _unpacked(packed: Any) -> bytes | None:
    """The row in a `_json` field. None if it holds no row, as when a raw write has a field of that name."""
    try:
        if isinstance(packed, str):
            return bson.encode(json_util.loads(packed, json_options=_JSON))
        bson.decode(packed, raw.LENIENT)
    except _UNREADABLE:
        return None
    return bytes(packed)
