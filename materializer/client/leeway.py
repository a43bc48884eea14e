"""Comparing a view's row with the row of a fresh run, allowing for what the pipeline leaves open."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from bson import Decimal128
from more_itertools import constrained_batches

from materializer.pipeline.analysis.fields import fields_needed
from materializer.pipeline.analysis.openness import (
    Fields,
    any_encoding_fields,
    converted_fields,
    movable_fields,
    rounded_fields,
)
from materializer.pipeline.effects import top_of
from materializer.pipeline.facts import Facts
from materializer.pipeline.stages import Pipeline
from storage.server.driver import Database, Document, aggregate
from storage.values import raw
from storage.values.raw import Encoded, Tagged

_TOLERANCE = 1e-9
_DIGITS_OF_A_DOUBLE, _DIGITS_OF_A_DECIMAL = 15, 34
"""A decimal has so many digits if it was converted from a double, and if a sum had to round it."""
_COMMAND_BYTES = 12_000_000


@dataclass(frozen=True)
class Leeway:
    """How two rows of one pipeline may differ and both be right."""

    rounded: Fields
    converted: Fields
    reencoded: Fields
    movable: Set[str]
    movable_inside: Set[str]

    @classmethod
    def of(cls, pipeline: Pipeline, source: Facts) -> Self:
        top, inside = movable_fields(pipeline)
        # A server that reads all that it needs from one index gives the fields in that index's order.
        needed = fields_needed(pipeline) or frozenset()
        if any(needed <= {top_of(name) for name, _ in index} for index in source.indexes):
            top |= needed
        rounded, converted = rounded_fields(pipeline), converted_fields(pipeline)
        return cls(rounded, converted, any_encoding_fields(pipeline), top - {"_id"}, inside)

    async def comparable(
        self, db: Database, rows: Sequence[Encoded], collation: Mapping[str, Any] | None
    ) -> dict[Encoded, Encoded]:
        """Map each row to one with its movable fields last, and with one encoding of what is collated."""
        fields = {row: self._in_order(row, self.movable) for row in rows}
        texts = {value for each in fields.values() for name, value in each if _has(self.reencoded, name)}
        same = await _one_encoding(db, texts, collation) if collation else {}
        return {
            row: raw.joined(
                (name, same.get(value, value) if _has(self.reencoded, name) else value)
                for name, value in each
            )
            for row, each in fields.items()
        }

    def allows(self, one: Encoded, other: Encoded) -> bool:
        """Whether two rows that `comparable` gave count as equal."""
        pairs = _paired(one, other)
        return pairs is not None and all(self._are_alike(name, a, b) for name, a, b in pairs)

    def _are_alike(self, field: bytes, one: Tagged, other: Tagged) -> bool:
        """Compare two values that are in this top-level field, at any depth."""
        if one == other or (_has(self.reencoded, field) and raw.key_of(one) == raw.key_of(other)):
            return True
        if raw.kind_of(one) != raw.kind_of(other):
            return False
        if raw.kind_of(one) in (raw.DOCUMENT, raw.ARRAY):
            pairs = _paired(raw.inner(one), raw.inner(other))
            return pairs is not None and all(self._are_alike(field, a, b) for _, a, b in pairs)
        digits = _DIGITS_OF_A_DOUBLE if _has(self.converted, field) else _DIGITS_OF_A_DECIMAL
        return _has(self.rounded, field) and _is_rounding(raw.decoded(one), raw.decoded(other), digits)

    def _in_order(self, document: Encoded, movable: Set[str]) -> list[tuple[bytes, Tagged]]:
        fields = [(name, self._value_in_order(value)) for name, value in raw.elements(document)]
        return sorted(fields, key=lambda field: field[0] if _has(movable, field[0]) else b"")

    def _value_in_order(self, value: Tagged) -> Tagged:
        if self.movable_inside and raw.kind_of(value) == raw.DOCUMENT:
            return raw.embedded(raw.joined(self._in_order(raw.inner(value), self.movable_inside)))
        if self.movable_inside and raw.kind_of(value) == raw.ARRAY:
            return raw.array(map(self._value_in_order, raw.items(value)))
        return value


def _has(fields: Set[str] | None, name: bytes) -> bool:
    return fields is None or name.decode(errors="replace") in fields


async def _one_encoding(
    db: Database, values: Set[Tagged], collation: Mapping[str, Any]
) -> dict[Tagged, Tagged]:
    """Map each value to one of all those that are equal to it under the collation."""
    alike = sorted(values, key=lambda value: value.lower())
    same: dict[Tagged, Tagged] = {}
    for some in constrained_batches(alike, _COMMAND_BYTES, get_len=lambda each: len(each) + 40, strict=False):
        given = [{"n": number, "value": raw.sendable(raw.wrap(value))} for number, value in enumerate(some)]
        pipeline: list[Document] = [
            {"$documents": {"$literal": given}},
            {"$group": {"_id": "$value", "all": {"$push": "$n"}}},
        ]
        for group in await aggregate(db, [*pipeline, {"$unset": "_id"}], collation=dict(collation)):
            same |= {some[number]: some[group["all"][0]] for number in group["all"]}
    return same


def _paired(one: Encoded, other: Encoded) -> list[tuple[bytes, Tagged, Tagged]] | None:
    """Each name with its two values, or None unless the documents have the same names in the same order."""
    ones, others = raw.elements(one), raw.elements(other)
    if [name for name, _ in ones] != [name for name, _ in others]:
        return None
    return [(name, a, b) for (name, a), (_, b) in zip(ones, others, strict=True)]


def _is_rounding(one: Any, other: Any, digits: int) -> bool:
    """A decimal with fewer `digits` is exact."""
    if isinstance(one, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE) or (math.isnan(one) and math.isnan(other))
    if not isinstance(one, Decimal128):
        return False
    a, b = one.to_decimal(), other.to_decimal()
    if max(len(a.as_tuple().digits), len(b.as_tuple().digits)) < digits:
        return False
    return bool(a.is_finite() and b.is_finite() and abs(a - b) <= Decimal(_TOLERANCE) * max(abs(a), abs(b)))
