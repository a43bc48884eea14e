"""BSON as bytes, so that a value passes through Python exactly as the server gave it.

Decoding is not exact: the driver reads undefined as null and a symbol as a text, reorders the fields of a
DBRef, and refuses text that is not UTF-8.

A *tagged* value is its type byte followed by its bytes. A *wrapped* value is the document `{"k": value}`.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import bson
from bson import Binary, Code, Decimal128, UuidRepresentation
from bson.errors import InvalidBSON
from bson.raw_bson import RawBSONDocument

from storage.server.driver import CODEC, RAW, Document
from storage.values.numeric import canonical_decimal, canonical_double

DOUBLE, TEXT, DOCUMENT, ARRAY, BINARY, UNDEFINED, OBJECT_ID, BOOLEAN, DATE, NULL = range(1, 11)
REGEX, DB_POINTER, CODE, SYMBOL, CODE_WITH_SCOPE, INT, TIMESTAMP, LONG, DECIMAL = range(11, 20)
MAX_KEY, MIN_KEY = 0x7F, 0xFF

LENIENT = CODEC.with_options(unicode_decode_error_handler="backslashreplace")
"""Reads a byte that is not UTF-8 as its escape, such as `\\xff`."""

_FIXED_SIZES = {
    **dict.fromkeys((UNDEFINED, NULL, MIN_KEY, MAX_KEY), 0),
    **dict.fromkeys((DOUBLE, DATE, TIMESTAMP, LONG), 8),
    BOOLEAN: 1,
    INT: 4,
    OBJECT_ID: 12,
    DECIMAL: 16,
}
_BEYOND_STATED_LENGTH = {
    **dict.fromkeys((DOCUMENT, ARRAY, CODE_WITH_SCOPE), 0),
    **dict.fromkeys((TEXT, CODE, SYMBOL), 4),
    BINARY: 5,
    DB_POINTER: 16,
}
_SPELLED_MANY_WAYS = frozenset({DOUBLE, LONG, DECIMAL, SYMBOL, DOCUMENT, ARRAY, CODE_WITH_SCOPE})
_INT32 = struct.Struct("<i")
_ENCODING = CODEC.with_options(uuid_representation=UuidRepresentation.STANDARD)


def split(batch: bytes) -> list[bytes]:
    """The documents of a concatenation."""
    documents, start, size = [], 0, len(batch)
    while start < size:
        end = start + _INT32.unpack_from(batch, start)[0]
        documents.append(batch[start:end])
        start = end
    return documents


def elements(document: bytes) -> list[tuple[bytes, bytes]]:
    """Each top-level name with its tagged value, also where a name is repeated."""
    found, start, last = [], 4, len(document) - 1
    while start < last:
        value = document.index(0, start + 1) + 1
        size = _FIXED_SIZES.get(document[start])
        end = _end(document, document[start], value) if size is None else value + size
        found.append((document[start + 1 : value - 1], document[start : start + 1] + document[value:end]))
        start = end
    return found


def fields(document: bytes) -> dict[bytes, bytes]:
    """Tagged values by top-level name. Of a repeated name the first counts, as it does in the server."""
    pairs = elements(document)
    found = dict(pairs)
    if len(found) < len(pairs):
        found.update(reversed(pairs))
    return found


def id_of(document: bytes) -> bytes | None:
    """The tagged `_id`, if there is one."""
    if document.startswith(b"_id\0", 5):
        return document[4:5] + document[9 : _end(document, document[4], 9)]
    return fields(document).get(b"_id")


def id_first(document: bytes) -> bytes:
    """Move `_id` to the front, as MongoDB does when it stores a document."""
    return joined(sorted(elements(document), key=lambda element: element[0] != b"_id"))


def document(fields: Mapping[bytes, bytes]) -> bytes:
    """The inverse of `fields`."""
    return joined(fields.items())


def joined(elements: Iterable[tuple[bytes, bytes]]) -> bytes:
    """The inverse of `elements`."""
    return framed(b"".join([b"%c%b\0%b" % (value[0], name, value[1:]) for name, value in elements]))


def element(name: bytes, tagged: bytes) -> bytes:
    """One field as a document holds it."""
    return b"%c%b\0%b" % (tagged[0], name, tagged[1:])


def framed(body: bytes) -> bytes:
    """The document whose encoded elements these are."""
    return b"%b%b\0" % (_INT32.pack(len(body) + 5), body)


def wrap(tagged: bytes) -> bytes:
    return b"%b%ck\0%b\0" % (_INT32.pack(len(tagged) + 7), tagged[0], tagged[1:])


def unwrap(wrapped: bytes) -> bytes:
    return wrapped[4:5] + wrapped[7:-1]


def tagged(value: Any) -> bytes:
    """A Python value as a tagged one."""
    if type(value) is int and -(2**31) <= value < 2**31:
        return b"\x10" + _INT32.pack(value)
    if type(value) is str:
        text = value.encode()
        return b"\x02%b%b\0" % (_INT32.pack(len(text) + 1), text)
    return unwrap(bson.encode({"k": value}, codec_options=_ENCODING))


def nested(fields: Mapping[bytes, bytes]) -> bytes:
    """A document as a tagged value."""
    return b"\x03" + document(fields)


def array(items: Iterable[bytes]) -> bytes:
    """Tagged values as one tagged array."""
    return b"\x04" + joined((b"%d" % index, item) for index, item in enumerate(items))


def sendable(document: bytes) -> RawBSONDocument:
    """Wrap a document so that the driver sends it byte for byte, at any depth of a command."""
    return RawBSONDocument(document, RAW)


def canonical(wrapped: bytes) -> bytes:
    """The one value that stands for all those that MongoDB holds equal to this one.

    Any other document is taken too.
    """
    if wrapped[4] not in _SPELLED_MANY_WAYS and _is_single(wrapped):
        return wrapped
    return joined([(name, _canonical_value(value)) for name, value in elements(wrapped)])


def loosely(data: bytes) -> Document:
    """Decode any document that the server holds, to look inside it. Encoding it may give other bytes."""
    if _may_have_a_dbref(data):
        return _field_by_field(data)
    try:
        decoded: Document = bson.decode(data, LENIENT)
    except InvalidBSON:
        return _field_by_field(data)
    return decoded


def all_loosely(documents: Sequence[bytes]) -> list[Document]:
    """As `loosely` for each, but faster."""
    data = b"".join(documents)
    with suppress(InvalidBSON):
        if not _may_have_a_dbref(data):
            return bson.decode_all(data, LENIENT)
    return list(map(loosely, documents))


def _may_have_a_dbref(data: bytes) -> bool:
    """The driver puts the fields of a DBRef in another order. `find` is faster than `in`."""
    return data.find(b"$ref\0") >= 0


def _end(data: bytes, kind: int, start: int) -> int:
    """Give the offset at which the value that starts there ends."""
    size = _FIXED_SIZES.get(kind)
    if size is not None:
        return start + size
    if kind == REGEX:
        return data.index(0, data.index(0, start) + 1) + 1
    stated: int = _INT32.unpack_from(data, start)[0]
    return start + stated + _BEYOND_STATED_LENGTH[kind]


def _is_single(document: bytes) -> bool:
    return document.startswith(b"k\0", 5) and _end(document, document[4], 7) == len(document) - 1


def _canonical_value(value: bytes) -> bytes:
    kind = value[0]
    if kind not in _SPELLED_MANY_WAYS:
        return value
    if kind == DOCUMENT:
        return b"\x03" + canonical(value[1:])
    if kind == ARRAY:
        return array([_canonical_value(item) for _, item in elements(value[1:])])
    if kind == SYMBOL:
        return b"\x02" + value[1:]
    if kind == CODE_WITH_SCOPE:
        scope = _end(value, CODE, 5)
        body = value[5:scope] + canonical(value[scope:])
        return value[:1] + _INT32.pack(len(body) + 4) + body
    if kind == LONG:
        return _number(int.from_bytes(value[1:], "little", signed=True))
    if kind == DOUBLE:
        return _number(canonical_double(struct.unpack_from("<d", value, 1)[0]))
    return _number(canonical_decimal(Decimal128.from_bid(value[1:])))


def _number(value: int | float | Decimal128) -> bytes:
    if isinstance(value, int):
        return (
            struct.pack("<bi", INT, value) if -(2**31) <= value < 2**31 else struct.pack("<bq", LONG, value)
        )
    return struct.pack("<bd", DOUBLE, value) if isinstance(value, float) else b"\x13" + value.bid


def _field_by_field(data: bytes) -> Document:
    return {name.decode(errors="backslashreplace"): _loose_value(value) for name, value in elements(data)}


def _loose_value(value: bytes) -> Any:
    kind = value[0]
    if kind == DOCUMENT:
        return loosely(value[1:])
    if kind == ARRAY:
        return [_loose_value(item) for _, item in elements(value[1:])]
    if kind == CODE_WITH_SCOPE:
        scope = _end(value, CODE, 5)
        return Code(_loose_value(b"\x02" + value[5:scope]), loosely(value[scope:]))
    try:
        return bson.decode(wrap(value), LENIENT)["k"]
    except InvalidBSON:  # the server checks less than the driver does
        return Binary(value[6:], value[5]) if kind == BINARY else value[1:]
