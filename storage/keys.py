"""Keys: a row's identity as text, the same for all values that MongoDB holds equal."""

import math
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias
from uuid import UUID

from bson import Binary, Code, DBRef, Decimal128, ObjectId, json_util
from bson.decimal128 import create_decimal128_context

RowKey: TypeAlias = Callable[[Any], str]

_DECIMAL128 = create_decimal128_context()
_PLAIN = frozenset({type(None), bool, int, ObjectId})


def default_row_key(identity: Any) -> str:
    """A text stays as it is; any other value gets its compact relaxed Extended JSON."""
    kind = type(identity)
    if isinstance(identity, str) and kind is not Code:
        return str.__str__(identity)
    if kind is int:
        return repr(identity)
    if kind is ObjectId:
        return f'{{"$oid":"{identity}"}}'
    return json_util.dumps(
        canonical(identity),
        json_options=json_util.RELAXED_JSON_OPTIONS,
        separators=(",", ":"),
        ensure_ascii=False,
    )


def key_of(key_or_identity: Any, row_key: RowKey) -> str:
    """A text is taken for a key, anything else for an identity."""
    return (default_row_key if isinstance(key_or_identity, str) else row_key)(key_or_identity)


def canonical(value: Any) -> Any:
    """The one value that stands for all those that MongoDB holds equal to this one."""
    if type(value) in _PLAIN or isinstance(value, str):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return _canonical_double(value)
    if isinstance(value, Mapping):
        return {name: canonical(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, Decimal128):
        return _canonical_decimal(value)
    if isinstance(value, datetime) and value.tzinfo is not None:
        return value.astimezone(UTC).replace(tzinfo=None)
    if isinstance(value, UUID):
        return Binary.from_uuid(value)
    if isinstance(value, DBRef):
        return canonical(value.as_doc())
    return value


def _canonical_double(value: float) -> int | float:
    if math.isnan(value):
        return math.nan
    return int(value) if value.is_integer() and -(2**63) <= value < 2**63 else value


def _canonical_decimal(value: Decimal128) -> int | float | Decimal128:
    number = value.to_decimal()
    if number.is_nan():
        return math.nan
    if -(2**63) <= number < 2**63 and number == number.to_integral_value():
        return int(number)
    # The server compares a double with a decimal after rounding the double to 34 digits.
    if _DECIMAL128.create_decimal_from_float(float(number)) == number:
        return float(number)
    return Decimal128(number.normalize(_DECIMAL128))
