"""The shape of an expression's value, as far as dates go."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from itertools import takewhile
from typing import Any

from materializer.pipeline.stages import path_of
from materializer.plan import periods
from materializer.plan.periods import ISO, LONGEST, UTC, Slice, Text, Time
from materializer.plan.shapes import (
    ARRAY,
    MISSING,
    NUMBER,
    Computed,
    Constant,
    Fields,
    NoDate,
    Part,
    Shape,
    Stored,
    at,
    either,
)

_CALENDAR = ("year", "month", "day", "hour", "minute", "second", "millisecond")
_ISO_CALENDAR = ("isoWeekYear", "isoWeek", "isoDayOfWeek", *_CALENDAR[3:])
_UNITS = {"isoWeekYear": "year", "isoWeek": "week", "isoDayOfWeek": "day"}
_PARTS = {f"${name}": name for name in (*_CALENDAR, *_ISO_CALENDAR)} | {"$dayOfMonth": "day"}
_NAMES_OF_UTC = ("UTC", "GMT", "Z", "Etc/UTC", "Etc/GMT", "+00", "+0000", "+00:00")
_NO_DATES = {
    **dict.fromkeys(("$sum", "$avg", "$count", "$size", "$multiply", "$divide", "$mod", "$round"), NUMBER),
    **dict.fromkeys(("$toInt", "$toLong", "$toDouble", "$toDecimal", "$floor", "$ceil"), NUMBER),
    **dict.fromkeys(("$week", "$dayOfYear", "$dayOfWeek", "$dateDiff", "$stdDevPop", "$stdDevSamp"), NUMBER),
    **dict.fromkeys(("$push", "$addToSet", "$map", "$filter", "$split", "$concatArrays"), ARRAY),
    **dict.fromkeys(("$topN", "$bottomN", "$firstN", "$lastN", "$minN", "$maxN"), ARRAY),
    **dict.fromkeys(("$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$and", "$or", "$not"), NoDate("a boolean")),
}


def shape_of(expression: Any, variables: Mapping[str, Shape]) -> Shape:
    """`variables` has the document as `CURRENT` and `ROOT`. The expression may be malformed."""
    if isinstance(expression, str) and expression.startswith("$"):
        name, *path = path_of(expression[2:] if expression.startswith("$$") else f"CURRENT.{expression[1:]}")
        return MISSING if name == "REMOVE" else at(variables.get(name, Computed(name)), tuple(path))
    if isinstance(expression, list):
        return ARRAY
    if not isinstance(expression, dict):
        return Computed(expression) if isinstance(expression, datetime) else Constant(expression)
    name, spec = next(iter(expression.items()), ("", None))
    if not name.startswith("$"):
        return Fields({name: shape_of(each, variables) for name, each in expression.items()}, MISSING)
    return _NO_DATES.get(name) or _of_operator(name, spec, variables) or Computed(expression)


def time_of(shape: Shape) -> Time:
    """A value that is used as a date."""
    return (
        shape if isinstance(shape, Time) else Time(shape, 0 if isinstance(shape, Stored | Computed) else None)
    )


def from_parts(parts: Mapping[str, Shape]) -> Time | None:
    """The start of the period that the year, the month and so on of one date name together."""
    names = _ISO_CALENDAR if "isoWeekYear" in parts else _CALENDAR
    year = parts.get(names[0])
    if not isinstance(year, Part):
        return None
    given = list(takewhile(lambda name: parts.get(name) == replace(year, name=name), names))
    if not given:
        return None
    size = 53 * 7 / 366 if given == ["isoWeekYear"] else 1
    slice = Slice(_UNITS.get(given[-1], given[-1]), size, year.zone)
    return periods.truncated(year.time, slice, is_by_name=True)


def _of_operator(name: str, spec: Any, variables: Mapping[str, Shape]) -> Shape | None:
    if name == "$literal":
        return Computed(spec) if isinstance(spec, dict | list | datetime) else Constant(spec)
    has_names = isinstance(spec, dict) and not any(each.startswith("$") for each in spec)
    if name == "$let" and has_names and isinstance(spec.get("vars"), dict):
        bound = {each: shape_of(value, variables) for each, value in spec["vars"].items()}
        return shape_of(spec.get("in"), {**variables, **bound})
    if name == "$switch" and has_names and isinstance(spec.get("branches"), list):
        results = [each.get("then") for each in spec["branches"] if isinstance(each, dict)]
        return either(shape_of(each, variables) for each in [*results, spec.get("default")])
    if name == "$subtract":
        return _without_remainder(spec, variables)
    if has_names and name != "$mergeObjects":
        return _with_names(name, {each: shape_of(value, variables) for each, value in spec.items()})
    arguments = [shape_of(each, variables) for each in (spec if isinstance(spec, list) else [spec])]
    return _with_arguments(name, arguments) if arguments else None


def _with_names(name: str, given: Mapping[str, Shape]) -> Shape | None:
    zone, time = _zone(given.get("timezone")), time_of(given.get("date", given.get("startDate", MISSING)))
    unit = _constant(given.get("unit"), str)
    if name in _PARTS:
        return Part(_PARTS[name], time, zone)
    if name == "$dateToParts":
        return Fields({each: Part(each, time, zone) for each in _PARTS.values()}, MISSING)
    if name == "$dateTrunc":
        size = _constant(given.get("binSize", Constant(1)), int | float)
        is_known = unit in LONGEST and size and 0 < size < 2**63
        return periods.truncated(time, Slice(unit, size, zone)) if is_known else replace(time, period=None)
    if name == "$dateToString":
        format = _constant(given.get("format", Constant(ISO + "Z" * (zone == UTC))), str)
        return Text(
            replace(time, period=None) if format is None else time, periods.written(format or ISO), zone
        )
    if name == "$dateFromParts" and (start := from_parts(given)):
        year = given.get("isoWeekYear", given.get("year"))
        return start if isinstance(year, Part) and year.zone == zone else periods.in_any_zone(start)
    if name in ("$dateAdd", "$dateSubtract") and unit in LONGEST:
        amount = _constant(given.get("amount"), int)
        return periods.shifted(time, unit, amount if name == "$dateAdd" else -amount) if amount else None
    if name == "$dateFromString":
        return _as_date(given.get("dateString", MISSING), zone)
    if name == "$convert" and given.get("to") == Constant("date"):
        return _as_date(given.get("input", MISSING), UTC)
    return either(given.get(each, MISSING) for each in ("then", "else")) if name == "$cond" else None


def _with_arguments(name: str, arguments: list[Shape]) -> Shape | None:
    first = arguments[0]
    if name in _PARTS:
        return Part(_PARTS[name], time_of(first), UTC)
    if name in ("$ifNull", "$cond"):
        return either(arguments[name == "$cond" :])
    if name == "$toDate":
        return _as_date(first, UTC)
    if name == "$toString" and isinstance(first, Time | Text | Stored):
        return Text(first, periods.written(ISO + "Z"), UTC) if isinstance(first, Time) else first
    if name in ("$substr", "$substrBytes", "$substrCP") and len(arguments) == 3:
        return _substring(first, _constant(arguments[1], int), _constant(arguments[2], int))
    if name == "$concat" and len(texts := [each for each in arguments if isinstance(each, Text)]) == 1:
        pieces = [each.sample if isinstance(each, Text) else _constant(each, str) for each in arguments]
        return None if None in pieces else replace(texts[0], sample="".join(pieces))
    return _merged(arguments) if name == "$mergeObjects" and ARRAY not in arguments else None


def _merged(documents: list[Shape]) -> Shape:
    merged = documents[0]
    for later in documents[1:]:
        if isinstance(later, Fields) and later.rest == MISSING:
            given = {name: value for name, value in later.known.items() if value != MISSING}
            merged = Fields(given, merged)
        else:
            merged = either([merged, later])
    return merged


def _substring(text: Shape, start: int | None, length: int | None) -> Shape | None:
    if start is None or length is None:
        return None
    if isinstance(text, Time):
        text = Text(text, periods.written(ISO + "Z"), UTC)
    elif isinstance(text, Stored) and start == 0:  # what is cut off may be an offset
        text = Text(Time(text), periods.written(ISO), text)
    if not isinstance(text, Text):
        return None
    return replace(text, sample=text.sample[start : None if length < 0 else start + length])


def _without_remainder(spec: Any, variables: Mapping[str, Shape]) -> Shape | None:
    """`date - date % milliseconds`, which is how dates were truncated before `$dateTrunc`."""
    match spec:
        case [_, {"$mod": [{"$toLong": date} | {"$subtract": [date, _]}, int() | float() as size]}] if (
            size >= 1
        ):
            time = time_of(shape_of(date, variables))
            return periods.truncated(time, Slice("second", size / 1000, UTC))
    return None


def _as_date(shape: Shape, zone: object) -> Shape | None:
    if isinstance(shape, Text):
        return periods.read(shape, zone)
    return shape if isinstance(shape, Stored | Time) else None


def _zone(shape: Shape | None) -> object:
    name = UTC if shape is None else _constant(shape, str)
    return UTC if name in _NAMES_OF_UTC else name or shape


def _constant(shape: Shape | None, kind: Any) -> Any:
    return shape.value if isinstance(shape, Constant) and isinstance(shape.value, kind) else None
