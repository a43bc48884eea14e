"""The stored form: a row's fields at the top level of a document, beside the bookkeeping."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import bson
from bson import DBRef, Int64, ObjectId, Regex, Timestamp, json_util
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.errors import BSONError

from storage.driver import CODEC, Document, pack_id
from storage.keys import canonical

DEFAULT_PARTITION_FIELD = "_part"
GENERATION = "_gen"
BOOKKEEPING = frozenset({"_key", "_seq", "_ord", "_kid", "_kpf", "_json", GENERATION})

PASSED_THROUGH = BOOKKEEPING - {GENERATION}
"""What a pipeline over a storage can see of it. No pipeline reads generations, so a `_gen` is the row's."""
NUMBERED = {"_ord": {"$exists": True}}
"""The rows in the unique index on `_key`. A query must repeat this to use that index."""

_NO_ID = {"_none": True}
_PLAIN_IDS = (str, int, ObjectId)
_UNREADABLE = (TypeError, ValueError, KeyError, ArithmeticError, BSONError)
_EMPTY_TIMESTAMP = Timestamp(0, 0)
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
        spelled = "".join(f"\\x{{{ord(character):x}}}" for character in self.partition)
        return {self.partition_field: {"$eq": self.partition, "$regex": f"^{spelled}\\z"}}

    def rows(self, key: Document | None = None, seq: Document | None = None) -> Document:
        """The filter for this partition's rows, which leaves out what raw writes made of the bookkeeping."""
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

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """As the server matches `scope`, which also looks into an array."""
        if self.partition is None:
            return True
        value = stored.get(self.partition_field)
        if type(value) is type(self.partition) and value == self.partition:
            return True
        return any(_same(item, self.partition) for item in (value if isinstance(value, list) else [value]))

    def index(self, *keys: tuple[str, Any]) -> list[tuple[str, Any]]:
        return [*((field, 1) for field in self.scope), *keys]

    def stored_id(self, key: str, identity: Any) -> Any:
        if self.partition is None and _can_be_id(identity):
            return identity
        return self.id_of_key(key)

    def id_of_key(self, key: str) -> Document:
        return {"_key": key} if self.partition is None else {"_partition": self.partition, "_key": key}

    def store(self, key: str, stored_id: Any, value: Mapping[str, Any]) -> Document:
        """The document for a row, without its numbers."""
        stored = {"_id": None, **value}
        stored["_id"] = stored_id
        unfit = _unfit_fields(value)
        for name in unfit:
            if name != "_id":
                del stored[name]
        if "_id" not in value:
            stored["_kid"] = _NO_ID
        elif not are_identical(value["_id"], stored_id):
            stored["_kid"] = value["_id"]
        if self.partition is not None:
            if self.partition_field in value:
                stored["_kpf"] = value[self.partition_field]
            stored[self.partition_field] = self.partition
        if unfit:
            stored["_json"] = _packed(value)
        stored["_key"] = key
        return stored

    def load(self, stored: Document, codec: CodecOptions[Any] = CODEC) -> Document:
        """The row in a stored document, which is used up."""
        stored.pop("_key", None)
        stored.pop("_seq", None)
        stored.pop("_ord", None)
        if "_json" in stored:
            with suppress(*_UNREADABLE):  # a raw write's own field
                return _unpacked(stored["_json"], codec)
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


def are_identical(one: Any, other: Any) -> bool:
    """As BSON, and so also in type."""
    if one is other or (type(one) is type(other) and type(one) in _PLAIN_IDS):
        return one is other or bool(one == other)
    return pack_id(one) == pack_id(other)


def _same(one: Any, other: Any) -> bool:
    return are_identical(canonical(one), canonical(other))


def _can_be_id(identity: Any) -> bool:
    if type(identity) in _PLAIN_IDS:
        return True
    if isinstance(identity, list | tuple | Regex | re.Pattern):
        return False
    # A document with `_key` could be the stand-in of another row.
    return not (isinstance(identity, Mapping) and "_key" in identity) and not _has_dollar_field(identity)


def _has_dollar_field(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(name.startswith("$") or _has_dollar_field(item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return any(map(_has_dollar_field, value))
    return isinstance(value, DBRef)


def _unfit_fields(value: Mapping[str, Any]) -> list[str]:
    """This runs for every row, so it first rules out, cheaply, that there are any."""
    plain = BOOKKEEPING.isdisjoint(value) and "$" not in "".join(value)
    if plain and type(value.get("_id")) in _PLAIN_IDS and Timestamp not in map(type, value.values()):
        return []
    return [name for name, item in value.items() if _cannot_be_flat(name, item)]


def _cannot_be_flat(name: str, item: Any) -> bool:
    if name in BOOKKEEPING or name[:1] == "$":
        return True
    if type(item) is Timestamp:  # the server replaces an empty one with the time of the write
        return item == _EMPTY_TIMESTAMP
    return name == "_id" and _is_no_id(item)


def _is_no_id(value: Any) -> bool:
    return type(value) is not str and isinstance(value, Mapping) and dict(value) == _NO_ID


def _packed(value: Mapping[str, Any]) -> str | bytes:
    """Canonical Extended JSON, or BSON where a field such as `$date` would be read back as a type."""
    text: str = json_util.dumps(value, json_options=_JSON)
    with suppress(*_UNREADABLE):
        if bson.encode(json_util.loads(text, json_options=_JSON)) == bson.encode(value):
            return text
    return bson.encode(value)


def _unpacked(packed: str | bytes, codec: CodecOptions[Any]) -> Document:
    if isinstance(packed, str):
        packed = bson.encode(json_util.loads(packed, json_options=_JSON))
    row: Document = bson.decode(packed, codec)
    return row
