"""What two runs of a pipeline on the same documents may differ in, though both are right.

These are the limits of "equal" in docs/explanation/guarantees.md.
"""

from collections.abc import Callable, Iterator
from itertools import dropwhile
from typing import Any, TypeAlias

from bson import Decimal128

from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.effects import (
    discarded,
    fields_included,
    fields_set,
    fields_touched,
    paths_read,
    top_of,
)
from materializer.pipeline.expressions import WHOLE, expressions, is_object, operators, references
from materializer.pipeline.kinds import UNKNOWN
from materializer.pipeline.stages import (
    Path,
    Pipeline,
    Stage,
    all_stages,
    kind_of,
    name_of,
    parts,
    path_of,
    subpipelines,
)

Fields: TypeAlias = frozenset[str] | None
"""Top-level fields, or None for all."""
_Origin: TypeAlias = Callable[[Stage, str, Any], bool]

_ADDING = frozenset(
    "$sum $avg $stdDevPop $stdDevSamp $covariancePop $covarianceSamp $median $percentile $integral".split()
)
_CHOOSING = frozenset("$min $max $minN $maxN $addToSet $median $percentile".split())
_CONVERTING = frozenset({"$toDecimal", "$convert", "$map", "$reduce"})
"""The last two can bring together the elements of one field."""
_SET_OPERATORS = frozenset({"$setUnion", "$setIntersection", "$setDifference"})
_ANY_OF_THEM: Any = {"$min": None}
"""What `$densify` gives the fields that it copies from the documents of a partition."""
_NO_FIELDS: Fields = frozenset()


def rounded_fields(pipeline: Pipeline) -> Fields:
    """The fields that may come from doubles which were added up in an open order.

    >>> rounded_fields([{"$group": {"_id": None, "total": {"$sum": "$v"}, "most": {"$max": "$v"}}}])
    frozenset({'total'})
    """
    return _reached(pipeline, _adds_up, _NO_FIELDS)


def converted_fields(pipeline: Pipeline) -> Fields:
    """The fields that may come from an expression which turns a sum of doubles into a decimal.

    >>> both = {"net": {"$multiply": ["$total", "$_id"]}, "half": {"$divide": ["$total", 2]}}
    >>> converted_fields([{"$group": {"_id": "$rate", "total": {"$sum": "$v"}}}, {"$set": both}])
    frozenset({'net'})
    """

    def is_no_sum(stage: Stage) -> bool:
        return not any(_adds_up(stage, *field) for field in fields_set(stage).items())

    later = set(map(id, list(dropwhile(is_no_sum, all_stages(pipeline)))[1:]))
    return _reached(pipeline, lambda stage, _, value: id(stage) in later and _converts(value), _NO_FIELDS)


def any_encoding_fields(pipeline: Pipeline) -> Fields:
    """The fields that may come from any one of several equal values, such as 5 and 5.0."""
    return _reached(pipeline, _chooses, _NO_FIELDS)


def movable_fields(pipeline: Pipeline, *, is_narrowed: bool = False) -> tuple[set[str], set[str]]:
    """The names of the fields whose place is open: those at the top level, and those inside other values.

    A field that is set keeps the place that it had. But the server forgets that place if it has read only
    the fields that it needs, and may remember the place of a field that was removed.

    >>> movable_fields([{"$set": {"n": 1}}, {"$project": {"n": 1, "v": 1}}])
    ({'n'}, set())
    """
    top: set[str] = set()
    inside: set[str] = set()
    touched: set[str] = set()
    present: set[str] | None = None
    for index, stage in enumerate(pipeline):
        fields, included = fields_set(stage), fields_included(stage)
        narrows = is_narrowed or fields_needed(pipeline[index:]) is not None
        for inner in subpipelines(stage):
            of_top, of_inside = movable_fields(inner, is_narrowed=narrows)
            (top if name_of(stage) == "$unionWith" else inside).update(of_top)
            inside |= of_inside
        inside |= top if WHOLE in paths_read(stage) else set()
        if kind_of(stage).replaces:
            top, touched, present = (set(), set(), set(fields)) if fields else (top | inside, touched, None)
            continue
        for field, value in fields.items():
            first, *below = path_of(field)
            if first in touched or (narrows and (present is None or first in present)):
                top.add(first)
                inside.update(below, _names_in(value))
        touched |= fields_touched(stage)
        if included is not None:
            present = included | set(map(top_of, fields))
        elif name_of(stage) == "$unionWith":
            present = None
    return top, inside


def _names_in(value: Any) -> Iterator[str]:
    for name, item in value.items() if is_object(value) else ():
        yield from (*path_of(name), *_names_in(item))


def _adds_up(stage: Stage, field: str, value: Any) -> bool:
    return kind_of(stage).merges and isinstance(value, dict) and bool(value.keys() & _ADDING)


def _converts(expression: Any) -> bool:
    """Whether a number may meet a decimal in it, be that a constant or another field, or is converted."""
    if isinstance(expression, list):
        return any(map(_converts, expression))
    if not isinstance(expression, dict):
        return isinstance(expression, Decimal128)
    mixes = not is_object(expression) and len(references(expression)) > 1
    return mixes or bool(expression.keys() & _CONVERTING) or _converts(list(expression.values()))


def _chooses(stage: Stage, field: str, value: Any) -> bool:
    kind = kind_of(stage)
    is_chosen = (field == "_id" and kind.replaces) or (isinstance(value, dict) and value.keys() & _CHOOSING)
    return bool((kind.merges and is_chosen) or operators({"$replaceWith": value}) & _SET_OPERATORS)


def _reached(pipeline: Pipeline, arises: _Origin, fields: Fields) -> Fields:
    """Follow through the stages what `arises` in some of them, or is already in the input's `fields`."""
    for stage in pipeline:
        (name, spec), kind = parts(stage), kind_of(stage)
        inner = [
            _reached(each, arises, fields if name == "$facet" else _NO_FIELDS) for each in subpipelines(stage)
        ]
        if name == "$unionWith":
            fields = _united(fields, *inner)
        elif kind.replaces and not fields_set(stage):
            is_open = _meets(paths_read(stage), fields) or arises(stage, "", expressions(stage))
            fields = fields if name == "$redact" else None if is_open else _NO_FIELDS
        else:
            has_open_input = any(each != _NO_FIELDS for each in inner) or _meets(paths_read(stage), fields)
            values = (
                dict.fromkeys(kind.reads(spec), _ANY_OF_THEM) if name == "$densify" else fields_set(stage)
            )
            new = frozenset(
                top_of(field)
                for field, value in values.items()
                if (has_open_input if value is UNKNOWN else _meets(references(value), fields))
                or arises(stage, field, value)
            )
            fields = _united(new, _remaining(stage, fields))
    return fields


def _remaining(stage: Stage, fields: Fields) -> Fields:
    included = fields_included(stage)
    if included is not None:
        return frozenset(included) if fields is None else fields & included
    return fields and fields.difference(discarded(stage, fields))


def _meets(paths: set[Path], fields: Fields) -> bool:
    return any(fields is None or (bool(fields) if path == WHOLE else path[0] in fields) for path in paths)


def _united(*several: Fields) -> Fields:
    return None if None in several else frozenset().union(*filter(None, several))
