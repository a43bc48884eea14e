"""BSON scalars from the forms that all formats share. Bad input raises ValueError or a Refusal."""

import base64
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from bson import Binary, Decimal128, Int64, ObjectId, Regex
from bson.datetime_ms import DatetimeMS
from bson.errors import BSONError

from materializer.literals.text import Refusal

# What the functions here, and the bson classes, raise for an argument of a wrong type, form or range.
BAD_ARGUMENT = (ValueError, TypeError, ArithmeticError, BSONError)

_EPOCH = datetime(1970, 1, 1)
_DAYS_IN_400_YEARS = 146_097
_ISO_DATE = re.compile(
    r"(?P<year>[+-]\d{6}|\d{4})(?P<day>-\d\d-\d\d|\d{4})"
    r"(?:[Tt ](?P<time>\d\d(?::?\d\d(?::?\d\d(?:\.\d+)?)?)?) ?(?P<zone>[Zz]|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)


def fits(number: float, bits: int) -> bool:
    return -(1 << (bits - 1)) <= number < 1 << (bits - 1)


def json_integer(number: int) -> int | float:
    """Extended JSON gives an integer the smallest type that holds it."""
    if fits(number, 32):
        return number
    return Int64(number) if fits(number, 64) else float(number)


def whole(value: Any, bits: int = 64) -> int:
    if isinstance(value, bool) or (isinstance(value, float) and not value.is_integer()):
        raise ValueError("not a whole number")
    if not fits(number := int(value), bits):
        raise ValueError("out of range")
    return number


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("not a text")
    return value


def decimal(value: Any) -> Decimal128:
    return Decimal128(str(value) if type(value) in (int, Int64) else text(value))


def object_id(value: Any) -> ObjectId:
    return ObjectId(bytes.fromhex(text(value)))


def uuid(value: Any) -> Binary:
    if len(data := bytes.fromhex(text(value).replace("-", ""))) != 16:
        raise ValueError("not 16 bytes")
    return Binary(data, 4)


def binary(subtype: Any, encoded: Any) -> bytes:
    data = base64.b64decode(text(encoded), validate=True)
    if (kind := whole(subtype)) in (3, 4) and len(data) != 16:
        raise ValueError("a UUID has 16 bytes")
    return Binary(data, kind) if kind else data


def regex(pattern: Any, flags: Any = "") -> Regex[str]:
    if "\0" in text(pattern):
        raise Refusal("A regular expression holds the character U+0000.", r"Write it as \x00.")
    if unknown := set(text(flags)) - set("ilmsux"):
        raise Refusal(f"MongoDB has no regular expression flag {min(unknown)!r}.", "Use i, m, s, u or x.")
    return Regex(pattern, flags)


def date(value: Any) -> datetime | DatetimeMS:
    """From ISO 8601 text (UTC unless it has an offset) or milliseconds. Naive UTC, as PyMongo reads dates."""
    if isinstance(value, datetime | DatetimeMS):
        return value
    milliseconds = _milliseconds(value) if isinstance(value, str) else whole(value)
    try:
        return _EPOCH + timedelta(milliseconds=milliseconds)
    except OverflowError:
        return DatetimeMS(milliseconds)


def has_time_without_zone(value: str) -> bool:
    found = _ISO_DATE.fullmatch(value)
    return bool(found and found["time"] and not found["zone"])


def _milliseconds(value: str) -> int:
    if not (found := _ISO_DATE.fullmatch(value)):
        raise ValueError("not ISO 8601")
    # The calendar repeats every 400 years, which brings any year into Python's range.
    cycles, year = divmod(int(found["year"]) - 2000, 400)
    time, zone = found["time"] or "00", (found["zone"] or "Z").upper()
    moment = datetime.fromisoformat(f"{2000 + year}{found['day']}T{time}{zone}")
    since_epoch = moment - _EPOCH.replace(tzinfo=UTC) + timedelta(days=cycles * _DAYS_IN_400_YEARS)
    return since_epoch // timedelta(milliseconds=1)
