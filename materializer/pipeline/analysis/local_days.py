"""Comparisons with the clock in a zone that the document gives, as in "the tenant's last 7 days".

No one limit serves all documents. But if the clock counts only in whole local days, the comparison changes at
most twice in a document's life. The server finds those two times by halves, and those are its values.
"""

from typing import Any

from materializer.pipeline.expressions import map_texts, variables_in

_NOW = "$$NOW"
_DAYS = ("day", "week", "month", "quarter", "year")
_EVEN_UNITS = ("millisecond", "second", "minute", "hour", "day", "week")
_SLOT_MS, _FIRST_SLOT, _HALVINGS = 60_000, 26_297_280, 27
"""A zone can be any offset in whole minutes, such as "+01:10". These cover the years 2020 to 2274."""


def turning_times(one: Any, other: Any) -> list[Any]:
    """Expressions of the document alone for the times at which the two may come to compare differently."""
    if variables_in(other) or not _goes_one_way(one):
        return []

    def order_at(slot: Any) -> Any:
        return {"$cmp": [map_texts(one, lambda text: _time_of(slot) if text == _NOW else text), other]}

    first, last = order_at(_FIRST_SLOT), order_at(_FIRST_SLOT + 2**_HALVINGS)
    return [_first_time(order_at, "$eq", first), _first_time(order_at, "$ne", last)]


def _first_time(order_at: Any, comparison: str, order: Any) -> Any:
    """The first slot at which the order no longer compares so with the given one."""
    further = {"$add": ["$$value", "$$this"]}
    steps = [2**power for power in reversed(range(_HALVINGS))]
    going_on = {"$cond": [{comparison: [order_at(further), "$$order"]}, further, "$$value"]}
    last = {"$reduce": {"input": steps, "initialValue": _FIRST_SLOT, "in": going_on}}
    return {"$let": {"vars": {"order": order}, "in": _time_of({"$add": [last, 1]})}}


def _time_of(slot: Any) -> Any:
    return {"$toDate": {"$multiply": [{"$toLong": slot}, _SLOT_MS]}}


def _goes_one_way(expression: Any) -> bool:
    """Whether it changes only at local midnights, and always in one direction."""
    if not isinstance(expression, dict) or len(expression) != 1:
        return False
    [(name, spec)] = expression.items()
    if name in ("$add", "$subtract") and isinstance(spec, list) and len(spec) == 2:
        return _goes_one_way(spec[0]) and not variables_in(spec[1])
    if not isinstance(spec, dict):
        return False
    moving = [field for field, value in spec.items() if variables_in(value)]
    if name in ("$dateAdd", "$dateSubtract"):
        return (
            moving == ["startDate"] and spec.get("unit") in _EVEN_UNITS and _goes_one_way(spec["startDate"])
        )
    is_of_now = moving in (["date"], ["startDate"], ["endDate"]) and spec[moving[0]] == _NOW
    return name in ("$dateTrunc", "$dateDiff") and is_of_now and spec.get("unit") in _DAYS
