"""BSON as bytes, so that a value passes through Python exactly as the server gave it.

Decoding is not exact: the driver reads undefined as null and a symbol as a text, reorders the fields of a
DBRef, and refuses text that is not UTF-8.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NewType, cast

import bson
from bson import Binary, Code, Decimal128, UuidRepresentation
from bson.errors import InvalidBSON
from bson.raw_bson import RawBSONDocument

from storage.server.driver import CODEC, RAW, Document
from storage.values.numeric import canonical_decimal, canonical_double

Tagged = NewType("Tagged", bytes)
"""A value on its own: its type byte, followed by its bytes."""
Encoded = NewType("Encoded", bytes)
"""A document."""
Wrapped = NewType("Wrapped", Encoded)
"""The document `{"k": value}`. MongoDB stores, indexes and compares it whole, whatever the value is."""
Key = NewType("Key", Wrapped)
"""A wrapped value in canonical form. Two keys have the same bytes if MongoDB holds them equal."""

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
_WITH_SEVERAL_ENCODINGS = frozenset({DOUBLE, LONG, DECIMAL, SYMBOL, DOCUMENT, ARRAY, CODE_WITH_SCOPE})
_KINDS = [bytes([kind]) for kind in range(256)]
_INT32 = struct.Struct("<i")
_ENCODING = CODEC.with_options(uuid_representation=UuidRepresentation.STANDARD)


def split(batch: bytes) -> list[Encoded]:
    """The documents of a concatenation."""
    documents, start, size = [], 0, len(batch)
    while start < size:
        end = start + _INT32.unpack_from(batch, start)[0]
        documents.append(batch[start:end])
        start = end
    return cast("list[Encoded]", documents)


def elements(document: bytes) -> list[tuple[bytes, Tagged]]:
    """Each top-level name with its value, also where a name is repeated."""
    found: list[Any] = []
    start, last = 4, len(document) - 1
    while start < last:
        kind, value = document[start], document.index(0, start + 1) + 1
        if kind in _FIXED_SIZES:
            end = value + _FIXED_SIZES[kind]
        elif kind == DOCUMENT:
            end = value + _INT32.unpack_from(document, value)[0]
        else:
            end = _end(document, kind, value)
        found.append((document[start + 1 : value - 1], _KINDS[kind] + document[value:end]))
        start = end
    return found


def fields(document: bytes) -> dict[bytes, Tagged]:
    """Values by top-level name. Of a repeated name the first counts, as it does in the server."""
    pairs = elements(document)
    found = dict(pairs)
    if len(found) < len(pairs):
        found.update(reversed(pairs))
    return found


def field(document: bytes, name: bytes) -> Tagged:
    """The value of a field that the document must have. It is quick for one of the first."""
    start = 4
    while kind := document[start]:
        value = document.index(0, start + 1) + 1
        end = _end(document, kind, value)
        if document[start + 1 : value - 1] == name:
            return Tagged(_KINDS[kind] + document[value:end])
        start = end
    raise KeyError(name)


def id_of(document: bytes) -> Tagged | None:
    """The `_id`, if there is one."""
    if document.startswith(b"_id\0", 5):
        return Tagged(document[4:5] + document[9 : _end(document, document[4], 9)])
    return fields(document).get(b"_id")


def stored_id(document: bytes) -> Tagged:
    """The `_id` of a document that must have one, as every stored document does."""
    value = id_of(document)
    assert value is not None, "every stored document has an `_id`"
    return value


def first_value(document: bytes) -> Tagged:
    """The value of the first field."""
    start = document.index(0, 5) + 1
    return Tagged(document[4:5] + document[start : _end(document, document[4], start)])


def without_first(document: bytes) -> Encoded:
    """The document with all fields but the first."""
    return framed(document[_end(document, document[4], document.index(0, 5) + 1) : -1])


def with_first(name: bytes, value: Tagged, document: bytes) -> Encoded:
    """The document with one more field at its start."""
    return framed(element(name, value) + document[4:-1])


def with_last(document: bytes, name: bytes, value: Tagged) -> Encoded:
    """The document with one more field at its end."""
    return framed(document[4:-1] + element(name, value))


def id_first(document: bytes) -> Encoded:
    """Move `_id` to the front, as MongoDB does when it stores a document."""
    return joined(sorted(elements(document), key=lambda element: element[0] != b"_id"))


def document(fields: Mapping[bytes, Tagged]) -> Encoded:
    """The inverse of `fields`."""
    return joined(fields.items())


def joined(elements: Iterable[tuple[bytes, Tagged]]) -> Encoded:
    """The inverse of `elements`."""
    return framed(b"".join([b"%c%b\0%b" % (value[0], name, value[1:]) for name, value in elements]))


def element(name: bytes, tagged: Tagged) -> bytes:
    """One field as a document holds it."""
    return b"%c%b\0%b" % (tagged[0], name, tagged[1:])


def framed(body: bytes) -> Encoded:
    """The document whose encoded elements these are."""
    return Encoded(b"%b%b\0" % (_INT32.pack(len(body) + 5), body))


def wrap(tagged: Tagged) -> Wrapped:
    return cast("Wrapped", b"%b%ck\0%b\0" % (_INT32.pack(len(tagged) + 7), tagged[0], tagged[1:]))


def unwrap(wrapped: Wrapped) -> Tagged:
    return Tagged(wrapped[4:5] + wrapped[7:-1])


def as_wrapped(document: Encoded) -> Wrapped:
    """A document that the server made in the form `{"k": value}`."""
    return Wrapped(document)


def tagged(value: Any) -> Tagged:
    """A Python value as a tagged one."""
    if type(value) is int and -(2**31) <= value < 2**31:
        return Tagged(b"\x10" + _INT32.pack(value))
    if type(value) is str:
        text = value.encode()
        return Tagged(b"\x02%b%b\0" % (_INT32.pack(len(text) + 1), text))
    return unwrap(cast("Wrapped", bson.encode({"k": value}, codec_options=_ENCODING)))


def kind_of(tagged: Tagged) -> int:
    """The value's type, such as `TEXT`."""
    return tagged[0]


def embedded(document: bytes) -> Tagged:
    """A document as a value."""
    return Tagged(b"\x03" + document)


def inner(tagged: Tagged) -> Encoded:
    """The document that a value is. An array is one whose names are its positions."""
    return Encoded(tagged[1:])


def inner_wrapped(tagged: Tagged) -> Wrapped:
    """As `inner`, for a field that holds `{"k": value}`."""
    return cast("Wrapped", tagged[1:])


def items(tagged: Tagged) -> list[Tagged]:
    """The values in an array or a document."""
    return [value for _, value in elements(tagged[1:])]


def integer(tagged: Tagged) -> int:
    """An int or a long, or the milliseconds of a date."""
    return int.from_bytes(tagged[1:], "little", signed=True)


def text(tagged: Tagged) -> str:
    """A text, with escapes for any bytes that are not UTF-8."""
    return tagged[5:-1].decode(errors="backslashreplace")


def has_text(tagged: Tagged) -> bool:
    """Whether a text lies anywhere in the value, so that a collation can change how it compares."""
    kind = tagged[0]
    return kind in (TEXT, SYMBOL) or (kind in (DOCUMENT, ARRAY) and any(map(has_text, items(tagged))))


def index_order(wrapped: Wrapped) -> bytes:
    """A sort key that puts the usual ids roughly in the order of their index."""
    if wrapped[4] in (INT, LONG, DATE):
        return wrapped[-2:6:-1]
    return wrapped[11:] if wrapped[4] == TEXT else wrapped


def nested(fields: Mapping[bytes, Tagged]) -> Tagged:
    """The document with these fields, as a value."""
    return embedded(document(fields))


def array(items: Iterable[Tagged]) -> Tagged:
    """Values as one array."""
    return Tagged(b"\x04" + joined((b"%d" % index, item) for index, item in enumerate(items)))


def sendable(document: bytes) -> RawBSONDocument:
    """Wrap a document so that the driver sends it byte for byte, at any depth of a command."""
    return RawBSONDocument(document, RAW)


def canonical(wrapped: bytes) -> Key:
    """The one value that stands for all those that MongoDB holds equal to this one.

    Any other document is taken too.
    """
    if wrapped[4] not in _WITH_SEVERAL_ENCODINGS and _is_single(wrapped):
        return cast("Key", wrapped)
    return cast("Key", joined([(name, _canonical_value(value)) for name, value in elements(wrapped)]))


def key_of(tagged: Tagged) -> Key:
    """A value as a key."""
    return canonical(wrap(tagged))


def decoded(tagged: Tagged) -> Any:
    """As `loosely`, for one value."""
    return loosely(wrap(tagged))["k"]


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


def _canonical_value(value: Tagged) -> Tagged:
    kind = value[0]
    if kind not in _WITH_SEVERAL_ENCODINGS:
        return value
    if kind == DOCUMENT:
        return embedded(canonical(value[1:]))
    if kind == ARRAY:
        return array([_canonical_value(item) for _, item in elements(value[1:])])
    if kind == SYMBOL:
        return Tagged(b"\x02" + value[1:])
    if kind == CODE_WITH_SCOPE:
        scope = _end(value, CODE, 5)
        body = value[5:scope] + canonical(value[scope:])
        return Tagged(value[:1] + _INT32.pack(len(body) + 4) + body)
    if kind == LONG:
        return _number(int.from_bytes(value[1:], "little", signed=True))
    if kind == DOUBLE:
        return _number(canonical_double(struct.unpack_from("<d", value, 1)[0]))
    return _number(canonical_decimal(Decimal128.from_bid(value[1:])))


def _number(value: int | float | Decimal128) -> Tagged:
    if isinstance(value, int):
        is_small = -(2**31) <= value < 2**31
        return Tagged(struct.pack("<bi", INT, value) if is_small else struct.pack("<bq", LONG, value))
    return Tagged(struct.pack("<bd", DOUBLE, value) if isinstance(value, float) else b"\x13" + value.bid)


def _field_by_field(data: bytes) -> Document:
    return {name.decode(errors="backslashreplace"): _loose_value(value) for name, value in elements(data)}


def _loose_value(value: Tagged) -> Any:
    kind = value[0]
    if kind == DOCUMENT:
        return loosely(value[1:])
    if kind == ARRAY:
        return [_loose_value(item) for _, item in elements(value[1:])]
    if kind == CODE_WITH_SCOPE:
        scope = _end(value, CODE, 5)
        return Code(_loose_value(Tagged(b"\x02" + value[5:scope])), loosely(value[scope:]))
    try:
        return bson.decode(wrap(value), LENIENT)["k"]
    except InvalidBSON:  # the server checks less than the driver does
        return Binary(value[6:], value[5]) if kind == BINARY else value[1:]


def has_id_first(document: bytes) -> bool:
    """Whether the first field is `_id`."""
    return document.startswith(b"_id\0", 5)
