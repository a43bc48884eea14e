"""The state behind a `$sum` or `$avg`. It is exact, so a term that leaves takes all of its effect along."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from bson import Decimal128, Int64
from bson.decimal128 import create_decimal128_context

_DECIMAL128 = create_decimal128_context()
_SCALE = 1074
"""Every finite double is a whole multiple of 2 to the minus this."""


class ExactSum:
    """Whole numbers by name. `int`, `long`, `double` and `decimal` count the terms of each type, and `nan`,
    `inf` and `-inf` those that are not finite. `whole` adds up the integers and `scaled` the doubles.
    Decimals go by exponent, which decides the result's trailing zeros: `n-2` counts those with two places,
    and `c-2` adds up their digits."""

    __slots__ = ("_parts",)

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._parts: defaultdict[str, int] = defaultdict(int)
        for name, value in stored.items():
            self._parts[name] = int(value[0], 16) << value[1] if type(value) is list else int(value)

    def stored(self) -> dict[str, Any]:
        return {name: _compact(value) for name, value in sorted(self._parts.items()) if value}

    def is_of_ints(self, count: int) -> bool:
        """Whether so many documents have each added an int, so that the total tells all the state."""
        return self._parts["int"] == count and _fits_long(self._parts["whole"])

    def add_integers(self, ints: int, longs: int, total: int, sign: int) -> None:
        """Add terms that the server has counted and added up."""
        self._parts["int"] += sign * ints
        self._parts["long"] += sign * longs
        self._parts["whole"] += sign * total

    def add(self, terms: Iterable[Any], sign: int) -> None:
        """Terms that are no numbers are ignored, as the server ignores them."""
        parts = self._parts
        for term in terms:
            kind = type(term)
            if kind is int or kind is Int64:
                parts["int" if kind is int else "long"] += sign
                parts["whole"] += sign * term
            elif kind is float:
                parts["double"] += sign
                self._add_double(term, sign)
            elif kind is Decimal128:
                parts["decimal"] += sign
                self._add_decimal(term.to_decimal(), sign)

    def total(self) -> Any:
        """Of the type that the server gives: the widest among the terms, or a wider one that it fits."""
        parts = self._parts
        if parts["decimal"]:
            return Decimal128(self._as_decimal())
        if parts["double"] or not _fits_long(parts["whole"]):
            return self._as_double()
        return Int64(parts["whole"]) if parts["long"] else int(parts["whole"])

    def average(self) -> Any:
        terms = sum(self._parts[kind] for kind in ("int", "long", "double", "decimal"))
        if self._parts["decimal"]:
            return Decimal128(_DECIMAL128.divide(self._as_decimal(), terms))
        return self._as_double() / terms if terms else None

    def _add_double(self, term: float, sign: int) -> None:
        if math.isfinite(term):
            self._parts["scaled"] += sign * _scaled(term)
        else:
            self._parts[str(term)] += sign

    def _add_decimal(self, term: Decimal, sign: int) -> None:
        exponent = term.as_tuple().exponent
        if isinstance(exponent, int):
            self._parts[f"n{exponent}"] += sign
            self._parts[f"c{exponent}"] += sign * int(term.scaleb(-exponent, _DECIMAL128))
        else:
            self._parts["nan" if term.is_nan() else str(float(term))] += sign

    @property
    def _not_finite(self) -> float:
        """Zero if all terms are finite."""
        return sum(float(name) for name in ("nan", "inf", "-inf") if self._parts[name])

    @property
    def _exact(self) -> int:
        """The terms that are no decimals, scaled."""
        return (self._parts["whole"] << _SCALE) + self._parts["scaled"]

    def _as_double(self) -> float:
        return self._not_finite or _rounded(self._exact)

    def _as_decimal(self) -> Decimal:
        """The server keeps the other terms as two doubles, and adds those to the decimals at the end."""
        high = self._as_double()
        if not math.isfinite(high):
            return Decimal(high)
        low = _rounded(self._exact - _scaled(high))
        others = _DECIMAL128.add(*map(_DECIMAL128.create_decimal_from_float, (high, low)))
        exponents = [int(name[1:]) for name, count in self._parts.items() if name[0] == "n" and count]
        least = min([0, *exponents])
        digits = sum(self._parts[f"c{exponent}"] * 10 ** (exponent - least) for exponent in exponents)
        sign, places, _ = Decimal(digits).as_tuple()
        decimals = _DECIMAL128.create_decimal(Decimal((sign, places, least)))
        return _DECIMAL128.add(decimals, others)


def _scaled(value: float) -> int:
    numerator, denominator = value.as_integer_ratio()
    return numerator << (_SCALE + 1 - denominator.bit_length())


def _rounded(scaled: int) -> float:
    try:
        return scaled / (1 << _SCALE)
    except OverflowError:
        return math.inf if scaled > 0 else -math.inf


def _compact(value: int) -> Any:
    if _fits_long(value):
        return value
    zeros = (value & -value).bit_length() - 1
    return [f"{value >> zeros:x}", zeros]


def _fits_long(value: int) -> bool:
    return -(2**63) <= value < 2**63
