"""The conditions of a `$match`: splitting them, and telling which can fail on a document."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from materializer.pipeline.expressions import LOGICAL, references

Condition: TypeAlias = dict[str, Any]
"""A query with one field."""

_WITH_EXPRESSIONS = frozenset({"$expr", *LOGICAL})
_NEVER_FAILING = frozenset(
    "$and $or $not $eq $ne $gt $gte $lt $lte $cmp $cond $ifNull $type $isArray $isNumber $toBool".split()
)


def conjuncts(query: Any) -> Iterator[Condition]:
    """The conditions that must all hold, in the order in which they were written.

    >>> list(conjuncts({"a": 1, "$expr": {"$and": ["$b", "$c"]}}))
    [{'a': 1}, {'$expr': '$b'}, {'$expr': '$c'}]
    """
    for name, value in query.items() if isinstance(query, dict) else ():
        if name == "$and" and isinstance(value, list) and value:
            for part in value:
                yield from conjuncts(part)
        elif name == "$expr" and isinstance(value, dict) and isinstance(value.get("$and"), list):
            for part in value["$and"]:
                yield from conjuncts({name: part})
        else:
            yield {name: value}


def can_fail(query: Any) -> bool:
    """Whether a query can fail on some documents and not on others. Only an `$expr` can."""
    if not isinstance(query, dict) or _WITH_EXPRESSIONS.isdisjoint(query):
        return False
    return any(
        expression_can_fail(value)
        if name == "$expr"
        else name in LOGICAL and isinstance(value, list) and any(map(can_fail, value))
        for name, value in query.items()
    )


def expression_can_fail(expression: Any) -> bool:
    if isinstance(expression, list):
        return any(map(expression_can_fail, expression))
    if not isinstance(expression, dict):
        return False
    match expression:
        case {"$literal": _}:
            return False
        case {"$in": [value, array]} if not references(array):
            return expression_can_fail(value)
    if all(name in _NEVER_FAILING or not name.startswith("$") for name in expression):
        return expression_can_fail(list(expression.values()))
    return bool(references(expression))
