"""Having the server gather the terms of each group, so that many documents arrive as one entry.

A *combined* entry has the group's value `v`, the number of its documents `n`, and in `t` an array of terms
for each sum. The server does not add them up, since its sums of doubles are not exact.
"""

from collections.abc import Sequence
from typing import Any

from materializer.pipeline.expressions import is_object
from materializer.pipeline.stages import Pipeline

_IN_ONE_ENTRY = 400_000
"""Terms. Each takes at most 24 bytes."""
_OF_ONE_TYPE = frozenset("$dateTrunc $dateToString $toString $toLower $concat $year $month $hour".split())


def combined(key: Any, value: Any, terms: Sequence[Any]) -> Pipeline:
    """`key` is the `_id` of the `$group`, and `value` what that gives. Constant terms have an empty array."""
    varying = {f"t{slot}": term for slot, term in enumerate(terms) if not is_constant(term)}
    pushed = {
        name: {"$push": _with(term, {"$cond": [{"$isNumber": "$$it"}, "$$it", "$$REMOVE"]})}
        for name, term in varying.items()
    }
    size = _IN_ONE_ENTRY // max(1, len(varying))
    slices = [
        {"$slice": [f"$t{slot}", "$from", size]} if f"t{slot}" in varying else []
        for slot in range(len(terms))
    ]
    count = {"$min": [size, {"$subtract": ["$n", "$from"]}]}
    return [
        # A document nested in this `_id` would take so much memory that the server spills far sooner.
        {"$group": {"_id": {"k": value, "as": _spelling(key)}, "n": {"$sum": 1}, **pushed}},
        {"$set": {"from": {"$range": [0, "$n", size]}}},
        {"$unwind": "$from"},
        {"$replaceWith": {"v": {"k": "$_id.k"}, "n": count, "t": slices}},
    ]


def is_constant(term: Any) -> bool:
    return type(term) is int and abs(term) < 2**31


def _spelling(key: Any) -> Any:
    """Differs between values that are equal but spelled differently. Where that is hard to tell, always."""
    if is_object(key):
        return list(map(_spelling, key.values()))
    if key is None or (isinstance(key, dict) and key.keys() <= _OF_ONE_TYPE):
        return None
    branches = [
        {"case": {"$in": ["$$type", ["object", "array", "javascriptWithScope"]]}, "then": {"$rand": {}}},
        {"case": {"$in": ["$$type", ["double", "decimal"]]}, "then": ["$$type", {"$toString": "$$it"}]},
    ]
    by_type = {"$switch": {"branches": branches, "default": "$$type"}}
    return _with(key, {"$let": {"vars": {"type": {"$type": "$$it"}}, "in": by_type}})


def _with(value: Any, expression: Any) -> Any:
    return {"$let": {"vars": {"it": value}, "in": expression}}
