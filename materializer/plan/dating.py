"""What the date in `freeze.field` stands for, found by following shapes through the pipeline.

>>> day = {"$dateToString": {"date": "$at", "format": "%Y-%m-%d", "timezone": "+09:00"}}
>>> dating_of([{"$group": {"_id": day}}, {"$project": {"day": "$_id"}}], "day")
Dating(period=86400.0, zone='+09:00', lead=0, calendar='+09:00')
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from functools import reduce
from typing import Any

from materializer.errors import ViewError
from materializer.pipeline.effects import fields_set
from materializer.pipeline.expressions import flag, is_exclusion, is_object
from materializer.pipeline.stages import (
    REPLACERS,
    SETTERS,
    Path,
    Pipeline,
    Stage,
    collection_of,
    kind_of,
    name_of,
    new_root,
    parts,
    path_of,
    subpipeline,
    united,
    unwound_path,
)
from materializer.plan import periods
from materializer.plan.date_expressions import from_parts, shape_of, time_of
from materializer.plan.periods import UTC, Text, Time
from materializer.plan.shapes import (
    MISSING,
    Computed,
    Constant,
    Fields,
    NoDate,
    Part,
    Shape,
    Stored,
    at,
    either,
    with_field,
)

_PICKING = ("$min", "$max", "$first", "$last", "$top", "$bottom")
_EXAMPLE = 'such as {$dateTrunc: {date: "$at", unit: "day"}}'


@dataclass(frozen=True)
class Dating:
    """How a row's date relates to the dates of its documents. Lengths are in seconds."""

    period: float | None
    """The longest that a row's period can be: 0 for a document's own date, and None if it is unknown."""
    zone: str | None = None
    """The zone in which the pipeline wrote the date as text, as a name or an offset. None means UTC."""
    lead: float = 0
    """How much earlier than the row's date a document can be, as when that date is a `$max`."""
    calendar: str | None = None
    """The zone in which the periods begin, also where the date is no text."""
    form: Time | Text | None = attribute(default=None, repr=False)
    """What the pipeline makes, if it shows that."""


def dating_of(pipeline: Pipeline, field: str) -> Dating:
    """Raises `ViewError` if the pipeline shows that the field holds no date that can be read."""
    row = _row_of(pipeline)
    shape = at(row, path_of(field))
    if isinstance(shape, Stored):
        return Dating(0)
    if isinstance(shape, Time):
        return Dating(shape.period, None, shape.lead, _named(shape.slice and shape.slice.zone), shape)
    if isinstance(shape, Text) and (time := periods.read(shape, _named(shape.zone) or UTC)):
        return Dating(time.period, _named(shape.zone), time.lead, _named(shape.zone), shape)
    if isinstance(shape, Computed) or (isinstance(shape, Constant) and _is_date(shape.value)):
        return Dating(None)
    dates = [".".join(path) for path, each in _leaves(row) if _is_readable(each)]
    raise ViewError(
        f"`freeze` needs a date in {field!r}, {_fault(shape)}.",
        f"Set `freeze.field` to {dates[0]!r}."
        if dates
        else f"Name a field that is a date, {_EXAMPLE}, or a text such as 2025-01 or 2025-01-31.",
        code="refused",
    )


def dating_collections(source: str, pipeline: Pipeline, field: str) -> set[str]:
    """The collections whose documents give rows their date: the source, its unions, and perhaps a join's."""
    found, joined = united(source, pipeline), Stored(("$lookup",))
    for place, stage in enumerate(pipeline):
        if name_of(stage) == "$lookup" and (collection := collection_of(stage)):
            row = with_field(_row_of(pipeline[:place]), path_of(stage["$lookup"]["as"]), joined)
            date = at(
                reduce(lambda row, later: _after(later, row), pipeline[place + 1 :], row), path_of(field)
            )
            read = time_of(date.time if isinstance(date, Text) else date).of
            found.update([collection] * (isinstance(read, Stored) and read.path[:1] == joined.path))
    return found


def _fault(shape: Shape) -> str:
    if shape == MISSING:
        return "but the pipeline gives its rows no such field"
    if isinstance(shape, Text):
        return f"but the pipeline writes a text such as {shape.sample!r:.60}, which cannot be read as one"
    if isinstance(shape, Constant):
        return f"but it is always {shape.value!r:.60}"
    what = (
        shape.what if isinstance(shape, NoDate) else "a number" if isinstance(shape, Part) else "a document"
    )
    return f"but it is {what}"


def _is_date(value: Any) -> bool:
    return isinstance(value, str) and value[:4].isdigit()


def _is_readable(shape: Shape) -> bool:
    return isinstance(shape, Time) or (isinstance(shape, Text) and periods.read(shape, UTC) is not None)


def _named(zone: object) -> str | None:
    return zone if isinstance(zone, str) and zone != UTC else None


def _leaves(shape: Shape, path: Path = ()) -> Iterator[tuple[Path, Shape]]:
    if isinstance(shape, Fields):
        for name, value in shape.known.items():
            yield from _leaves(value, (*path, name))
    else:
        yield path, shape


def _row_of(pipeline: Pipeline) -> Shape:
    row: Shape = Stored()
    for stage in pipeline:
        row = _after(stage, row)
    return row


def _after(stage: Stage, row: Shape) -> Shape:
    (name, spec), variables = parts(stage), {"CURRENT": row, "ROOT": row}
    if name in ("$group", "$sortByCount"):
        return _grouped(fields_set(stage), variables)
    if name in REPLACERS:
        return shape_of(new_root(stage), variables)
    if name == "$unionWith":
        return either([row, _row_of(subpipeline(stage))])
    if name == "$project":
        return _projected(spec, row)
    if name in SETTERS:
        for path, value in _entries(spec):
            row = with_field(row, path, shape_of(value, variables))
        return row
    if name == "$documents":
        return Computed(stage)
    if name == "$unwind" and not isinstance(at(row, unwound_path(stage)), Stored | Time | Text | Fields):
        row = with_field(row, unwound_path(stage), Computed(stage))
    for field in kind_of(stage).removes(spec) if name == "$unset" else ():
        row = with_field(row, path_of(str(field)), MISSING)
    if kind_of(stage).replaces and name != "$redact":
        row = Fields({}, MISSING)
    for field in fields_set(stage):
        row = with_field(row, path_of(str(field)), Computed((stage, field)))
    return row


def _entries(spec: Mapping[str, Any], above: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The paths that a projection names, each with its flag or expression."""
    for name, value in spec.items():
        if is_object(value) and value:
            yield from _entries(value, above + path_of(name))
        else:
            yield above + path_of(name), value


def _projected(spec: dict[str, Any], row: Shape) -> Shape:
    entries = list(_entries(spec))
    result = row
    if not is_exclusion(spec):
        names_id = any(path[0] == "_id" for path, _ in entries)
        result = Fields({} if names_id else {"_id": at(row, ("_id",))}, MISSING)
    for path, value in entries:
        if (is_kept := flag(value)) is None:
            result = with_field(result, path, shape_of(value, {"CURRENT": row, "ROOT": row}))
        else:
            result = with_field(result, path, at(row, path) if is_kept else MISSING)
    return result


def _grouped(spec: Mapping[str, Any], variables: Mapping[str, Shape]) -> Shape:
    key = shape_of(spec.get("_id"), variables)
    fields = {"_id": key}
    for field, accumulator in spec.items():
        if field == "_id":
            continue
        name, argument = (
            next(iter(accumulator.items()), ("", None)) if isinstance(accumulator, dict) else ("", None)
        )
        if name in ("$top", "$bottom") and isinstance(argument, dict):
            argument = argument.get("output")
        if name in _PICKING:
            shared = [each for _, each in _leaves(key)]
            fields[field] = _picked(shape_of(argument, variables), shared, is_least=name == "$min")
        else:
            shape = shape_of(accumulator, variables)
            fields[field] = shape if isinstance(shape, NoDate) else Computed(accumulator)
    return Fields(fields, MISSING)


def _picked(value: Shape, key: list[Shape], *, is_least: bool) -> Shape:
    """The value of one document of a group, which then stands for all of them."""
    if value in key or isinstance(value, Constant | NoDate):
        return value
    if isinstance(value, Fields):
        known = {name: _picked(each, key, is_least=False) for name, each in value.known.items()}
        return Fields(known, MISSING if value.rest == MISSING else Computed(value))
    if isinstance(value, Text | Part):
        return replace(value, time=time_of(_picked(value.time, key, is_least=is_least)))
    time = time_of(value)
    shared = [each for each in _periods_in(key) if each.of == time.of and each.period is not None]
    if not shared:
        return replace(value, period=None) if isinstance(value, Time) else Computed(value)
    shortest = min(shared, key=lambda each: (each.period or 0) + each.lead)
    span = (shortest.period or 0) + shortest.lead
    return replace(
        periods.widened(time, replace(shortest, period=span)), lead=time.lead + span * (not is_least)
    )


def _periods_in(key: list[Shape]) -> Iterator[Time]:
    """The periods that all documents of a group share."""
    for each in key:
        if isinstance(each, Time | Stored):
            yield time_of(each)
        elif isinstance(each, Text) and (time := periods.read(each, each.zone)):
            yield time
    if time := from_parts({each.name: each for each in key if isinstance(each, Part)}):
        yield time
