"""Finding where a stage compares a document with the clock."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from materializer.pipeline.analysis.local_days import turning_times
from materializer.pipeline.analysis.time_slices import REPEATED_MS, SHORTER_THAN_A_DAY
from materializer.pipeline.conditions import can_fail, conjuncts, expression_can_fail
from materializer.pipeline.expressions import (
    expressions,
    map_expressions,
    map_texts,
    references,
    variables,
    variables_in,
)
from materializer.pipeline.stages import Stage, kind_of, name_of

NOW = "$$NOW"
_COMPARISONS = frozenset({"$gt", "$gte", "$lt", "$lte", "$eq", "$ne", "$cmp"})
_EVEN_UNITS = (*SHORTER_THAN_A_DAY, "day", "week")

_Guards: TypeAlias = tuple[dict[str, Any], ...]


class Bound(NamedTuple):
    """A comparison's result stays the same for as long as `value` stays on one side of `limit`."""

    value: Any
    """An expression of the document alone."""
    limit: Any
    """An expression of the clock alone."""
    guards: _Guards = ()
    """If the value can fail: the queries that a document matches before the stage evaluates the value."""


def without_bounds(stage: Stage) -> Stage:
    """The stage with the clock taken out of its bounds, to see what else it reads."""

    def without(expression: Any) -> Any:
        if isinstance(expression, list):
            return list(map(without, expression))
        if not _is_searched(expression):
            return expression
        if _as_bounds(expression):
            return at_time(expression, None)
        return {name: without(item) for name, item in expression.items()}

    return map_expressions(stage, without) if _can_have_bounds(stage) else stage


def bounds_in(stage: Stage) -> list[Bound]:
    if not _can_have_bounds(stage):
        return []
    is_filter = name_of(stage) == "$match"
    return list(_in_query(stage["$match"], ()) if is_filter else _in_expression(expressions(stage), ()))


def at_time(expression: Any, time: Any) -> Any:
    """With another expression in place of the clock."""
    return map_texts(expression, lambda text: time if text == NOW else text)


def only_rises(limit: Any) -> bool:
    """Whether a limit is shown never to fall as time passes. A month ago can, and so can a local time."""
    if limit == NOW:
        return True
    [(name, spec)] = limit.items() if isinstance(limit, dict) and len(limit) == 1 else [("", None)]
    if name in ("$add", "$subtract") and isinstance(spec, list) and len(spec) == 2:
        return only_rises(spec[0]) and _is_number(spec[1])
    if name in ("$dateAdd", "$dateSubtract") and isinstance(spec, dict) and "timezone" not in spec:
        is_even = spec.get("unit") in _EVEN_UNITS and _is_number(spec.get("amount"))
        return is_even and only_rises(spec.get("startDate"))
    if name == "$dateTrunc" and isinstance(spec, dict) and spec.keys() == {"date", "unit"}:
        return isinstance(spec["unit"], str) and spec["unit"].isalpha() and only_rises(spec["date"])
    return False


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _can_have_bounds(stage: Stage) -> bool:
    """`$redact` also evaluates its expression on embedded documents, and a join's feeds a search."""
    kind = kind_of(stage)
    is_own = kind.query is True or (kind.expressions is True and name_of(stage) != "$redact")
    return kind.is_row_local and is_own


def _is_searched(expression: Any) -> bool:
    return isinstance(expression, dict) and not expression.keys() & {"$literal", "$let"}


def _in_query(query: Any, guards: _Guards) -> Iterator[Bound]:
    for condition, before in _with_earlier(list(conjuncts(query))):
        [(name, value)] = condition.items()
        if name == "$expr":
            yield from _in_expression(value, (*guards, *before))
        elif name in ("$or", "$nor") and isinstance(value, list):
            for member, others in _with_earlier(value):
                yield from _in_query(member, (*guards, *before, *({"$nor": [each]} for each in others)))


def _with_earlier(queries: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each query that uses a variable, with the others that are evaluated before it."""
    plain = [(place, each) for place, each in enumerate(queries) if not variables({"$match": each})]
    first = [each for _, each in plain if not can_fail(each)]
    for place, query in enumerate(queries):
        if variables({"$match": query}):
            yield query, [*first, *(each for earlier, each in plain if earlier < place and can_fail(each))]


def _in_expression(expression: Any, guards: _Guards) -> Iterator[Bound]:
    if isinstance(expression, list):
        for item in expression:
            yield from _in_expression(item, guards)
    elif _is_searched(expression) and (bounds := _as_bounds(expression)):
        yield from (
            each._replace(guards=guards) if expression_can_fail(each.value) else each for each in bounds
        )
    elif _is_searched(expression):
        for operand, tests in _operands(expression):
            yield from _in_expression(
                operand, (*guards, *({"$expr": t} for t in tests if not variables_in(t)))
            )


def _operands(expression: dict[str, Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each operand, with the expressions that are true wherever it is evaluated."""
    match expression:
        case {"$and": list(operands)}:
            yield from ((each, operands[:place]) for place, each in enumerate(operands))
        case {"$or": list(operands)}:
            yield from (
                (each, [{"$not": [t]} for t in operands[:place]]) for place, each in enumerate(operands)
            )
        case {"$cond": [test, then, otherwise] | {"if": test, "then": then, "else": otherwise}}:
            yield from ((test, []), (then, [test]), (otherwise, [{"$not": [test]}]))
        case {"$switch": {"branches": list(branches), **rest}} if all(isinstance(b, dict) for b in branches):
            failed: list[Any] = []
            for branch in branches:
                yield from ((branch.get("case"), failed), (branch.get("then"), [*failed, branch.get("case")]))
                failed = [*failed, {"$not": [branch.get("case")]}]
            yield rest.get("default"), failed
        case _:
            yield from ((operand, []) for operand in expression.values())


def _as_bounds(expression: dict[str, Any]) -> list[Bound]:
    for name, sides in expression.items():
        if name in _COMPARISONS and isinstance(sides, list) and len(sides) == 2:
            turning = (time for pair in (sides, sides[::-1]) for time in turning_times(*pair))
            local = (Bound(time, NOW) for time in turning if references(time))
            return _bounds(*sides) or _bounds(*reversed(sides)) or list(local)
    return []


def _bounds(one: Any, other: Any) -> list[Bound]:
    if _is_of_document(one) and _is_of_clock(other):
        return [Bound(one, other)]
    if isinstance(other, float) and other.is_integer() and abs(other) < 2**53:  # as JavaScript's numbers are
        other = int(other)
    if not isinstance(one, dict) or not isinstance(other, int) or isinstance(other, bool):
        return []
    match one:
        case {"$subtract": ["$$NOW", value]} if _is_of_document(value):
            return [Bound(value, {"$subtract": [NOW, other]})]
        case {"$subtract": [value, "$$NOW"]} if _is_of_document(value):
            return [Bound(value, {"$add": [NOW, other]})]
        case {"$dateDiff": {"startDate": value, "endDate": "$$NOW", **units}} if _is_of_document(value):
            return _whole_units(value, units, -other)
        case {"$dateDiff": {"startDate": "$$NOW", "endDate": value, **units}} if _is_of_document(value):
            return _whole_units(value, units, other)
    return []


def _whole_units(value: Any, units: dict[Any, Any], ahead: int) -> list[Bound]:
    """`$dateDiff` counts the starts of units, so it equals a number from one such start to the next."""
    is_constant = all(isinstance(each, str) and not each.startswith("$") for each in units.values())
    if not is_constant or ("timezone" in units and units.get("unit") in SHORTER_THAN_A_DAY):
        return []
    date = {"$convert": {"input": value, "to": "date", "onError": None}}
    step = {name: each for name, each in units.items() if name != "startOfWeek"}
    # Summer time can skip the last hour of a day, and adding days to that hour would give the next day.
    start = {"$dateTrunc": {"date": NOW, **units}}
    moved = ({"$dateAdd": {"startDate": start, **step, "amount": ahead + more}} for more in (0, 1))
    limits: list[Any] = [{"$dateTrunc": {"date": time, **units}} for time in moved]
    if "timezone" in units:
        limits += [{"$subtract": [limit, REPEATED_MS]} for limit in limits]
    return [Bound(date, limit) for limit in limits]


def _is_of_document(expression: Any) -> bool:
    return bool(references(expression)) and not variables_in(expression)


def _is_of_clock(expression: Any) -> bool:
    return not references(expression) and variables_in(expression) == {NOW}
