"""What a pipeline shows about a value without running: its fields, and which of them are dates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from materializer.pipeline.stages import Path
from materializer.plan.periods import Text, Time


@dataclass(frozen=True)
class Stored:
    """A value as a document of the source has it."""

    path: Path = ()


@dataclass(frozen=True)
class Computed:
    """A value of which nothing is known. Equal expressions give equal values."""

    expression: Any = None


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class NoDate:
    what: str


@dataclass(frozen=True)
class Part:
    """A number such as the month of a date."""

    name: str
    """As `$dateFromParts` calls it."""
    time: Time
    zone: object


@dataclass(frozen=True)
class Fields:
    """A document with the `known` fields. Any other is as in `rest`."""

    known: Mapping[str, "Shape"]
    rest: "Shape"


Shape: TypeAlias = Stored | Computed | Constant | NoDate | Part | Fields | Time | Text

MISSING, NUMBER, ARRAY = NoDate("missing"), NoDate("a number"), NoDate("an array")


def at(shape: Shape, path: Path) -> Shape:
    for name in path:
        if isinstance(shape, Fields):
            shape = shape.known[name] if name in shape.known else at(shape.rest, (name,))
        elif isinstance(shape, Stored):
            shape = Stored((*shape.path, name))
        elif isinstance(shape, Computed):
            shape = Computed((shape.expression, name))
        elif shape != ARRAY:
            shape = MISSING
    return shape


def with_field(shape: Shape, path: Path, value: Shape) -> Shape:
    if not path:
        return value
    if shape == ARRAY:
        return shape
    fields = as_fields(shape)
    return Fields({**fields.known, path[0]: with_field(at(shape, path[:1]), path[1:], value)}, fields.rest)


def as_fields(shape: Shape) -> Fields:
    return shape if isinstance(shape, Fields) else Fields({}, shape)


def either(shapes: Iterable[Shape]) -> Shape:
    """What holds for a value that is one of several. Of dates, the one with the longest period counts."""
    given = list(shapes)
    options = [each for each in given if each not in (MISSING, Constant(None))] or given[-1:]
    if options and all(each == options[0] for each in options):
        return options[0]
    if any(isinstance(each, Fields) for each in options):
        names = dict.fromkeys(name for each in options for name in as_fields(each).known)
        known = {name: either(at(each, (name,)) for each in options) for name in names}
        return Fields(known, either(as_fields(each).rest for each in options))
    if texts := [each for each in options if isinstance(each, Text)]:
        coarsest = min(texts, key=lambda each: len(each.sample))
        is_one_zone = all(each.zone == coarsest.zone for each in texts)
        return coarsest if is_one_zone else Text(coarsest.time, coarsest.sample, Computed(texts))
    times = [each for each in options if isinstance(each, Time)]
    return max(times, key=lambda each: each.period or 0) if times else Computed(options)
