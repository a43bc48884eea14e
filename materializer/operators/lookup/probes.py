"""Probes: the values that a join compares, in a form by which a change finds the keys that it touches.

Two values that any form of join holds equal have a probe in common. The reverse need not hold: a needless
match only makes a key dirty whose output then turns out not to differ. A key that looked up the shops 3 and
4, and one that found the document 17 of a join that is not on `_id`:

    {"_id": {"k": 1}, "probes": [{"value": 3}, {"value": 4}]}
    {"_id": {"k": 2}, "probes": [{"value": "tea"}, {"found": 17}]}
"""

from typing import Any

from materializer.pipeline.stages import Path
from storage.values import raw
from storage.values.raw import Encoded, Tagged, Wrapped

ANY_VALUE = {"any": "value"}
"""The probe of arrays that are nested too deeply to open. It may have a value in common with anything."""
ANY_TEXT = {"any": "text"}
"""What a `$graphLookup`'s pattern has in common with the texts that it may match."""

_TOO_DEEP: Any = [[[None]]]
"""An array that is still one when two levels are opened."""
_ELEMENTS = {
    "$cond": [{"$isArray": "$$this"}, {"$cond": [{"$eq": ["$$this", []]}, [None], "$$this"]}, ["$$this"]]
}
"""The elements of `$$this` if it is an array, and else itself. An empty array joins as null."""


def probes_of(value: Any, path: Path = (), partition: Any = None) -> Any:
    """An expression for the probes of what lies at a path in a value, perhaps only within a partition."""
    within = {} if partition is None else {"partition": partition}

    def probe(leaf: str) -> Any:
        return {"$cond": [{"$isArray": leaf}, ANY_VALUE, {"value": {"$ifNull": [leaf, None]}, **within}]}

    values: Any = ["$$whole"]
    for name in path:
        values = _each(values, _one_step(name))
    of_leaves = {"$map": {"input": _opened(_opened(values)), "in": probe("$$this")}}
    usual = of_leaves if path else {"$cond": [{"$isArray": "$$whole"}, of_leaves, [probe("$$whole")]]}
    return {"$let": {"vars": {"whole": value}, "in": usual}}


def with_any_text(probes: Any, *kinds: str) -> Any:
    """An expression for the probes, and for `ANY_TEXT` too if one has a value of these types."""
    is_of_a_kind = {"$map": {"input": "$$probes", "in": {"$in": [{"$type": "$$this.value"}, list(kinds)]}}}
    more = {"$cond": [{"$anyElementTrue": [is_of_a_kind]}, [ANY_TEXT], []]}
    return {"$let": {"vars": {"probes": probes}, "in": {"$concatArrays": ["$$probes", more]}}}


def probe_of_value(value: Tagged) -> Encoded:
    """The probe of a value that is no array, such as an `_id`."""
    return raw.document({b"value": value})


def probe_of_found(id_: Wrapped) -> Encoded:
    """The probe of a document that a join found."""
    return raw.document({b"found": raw.unwrap(id_)})


def _one_step(name: str) -> Any:
    """The values that `$$this` has under a name. A dead end joins as null."""

    def field_of(value: str) -> Any:
        field = {"$getField": {"field": {"$literal": name}, "input": value}}
        cases = [
            {"case": {"$eq": [{"$type": value}, "object"]}, "then": field},
            {"case": {"$isArray": value}, "then": _TOO_DEEP},
        ]
        return {"$switch": {"branches": cases, "default": None}}

    in_elements = {"$map": {"input": _ELEMENTS, "as": "element", "in": field_of("$$element")}}
    if not (name.isascii() and name.isdigit() and int(name) < 2**31):
        return in_elements
    at_position = {"$cond": [{"$isArray": "$$this"}, [{"$arrayElemAt": ["$$this", int(name)]}], []]}
    return {"$concatArrays": [in_elements, at_position]}


def _opened(values: Any) -> Any:
    """The values, with the elements of each array in its place. `$reduce` is slow on long arrays."""
    has_an_array = {"$anyElementTrue": [{"$map": {"input": "$$values", "in": {"$isArray": "$$this"}}}]}
    opened = {"$cond": [has_an_array, _each("$$values", _ELEMENTS), "$$values"]}
    return {"$let": {"vars": {"values": values}, "in": opened}}


def _each(values: Any, replacement: Any) -> Any:
    """The values, each replaced by the array that an expression makes of `$$this`."""
    return {
        "$reduce": {"input": values, "initialValue": [], "in": {"$concatArrays": ["$$value", replacement]}}
    }
