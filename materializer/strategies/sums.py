"""The state behind one `$sum` or `$avg`, which can be added to and taken from.

The server adds up each numeric type apart. Integers are then exact, and decimals are while no sum of
them can have been rounded. Doubles carry a bound on their error. Where that does not settle the
result, `result` raises `InDoubt` and the group is computed again.
"""

import math
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from typing import Any, Self

from bson import Decimal128, Int64
from bson.decimal128 import create_decimal128_context

_DECIMAL128 = create_decimal128_context()
_TOLERANCE = 1e-10
"""A tenth of what is promised, which leaves room for the error of the fresh run that it is compared with."""
_ROUNDING = 2.0**-53
_CANCELLATION = 2.0**-104
"""For each term, relative to the terms' magnitude: the server sums doubles with twice their precision."""


class InDoubt(Exception):
    pass


def accumulators(value: Any) -> list[Any]:
    """What the server must work out for `Sum.of`."""

    def where(kind: str, term: Any) -> Any:
        return {"$sum": {"$cond": [{"$eq": [{"$type": value}, kind]}, term, None]}}

    return [
        where("int", 1),
        where("int", value),
        where("long", 1),
        where("long", {"$toDecimal": value}),
        where("double", 1),
        where("double", value),
        where("double", {"$abs": value}),
        where("decimal", 1),
        where("decimal", value),
        where("decimal", {"$abs": value}),
    ]


@dataclass(frozen=True)
class Sum:
    ints: int = 0
    longs: int = 0
    whole: int = 0
    doubles: int = 0
    fraction: Fraction = Fraction(0)
    error: float = 0.0
    decimals: int = 0
    decimal: Decimal = Decimal(0)
    magnitude: Decimal = Decimal(0)
    """The sum of the decimals' absolute values, which has as many digits as any sum of them can."""

    @classmethod
    def of(cls, stored: list[Any]) -> Self:
        """From the server's accumulators, or from `stored`."""
        ints, small, longs, large, doubles, rounded, absolute, decimals, decimal, magnitude, *ours = stored
        if not (math.isfinite(rounded) and math.isfinite(absolute)):
            raise InDoubt
        rest, error = ours or (0, _error_of_server(doubles, rounded, absolute))
        return cls(
            ints=ints,
            longs=longs,
            whole=small + int(_decimal(large)),
            doubles=doubles,
            fraction=Fraction(rounded) + Fraction(rest),
            error=error,
            decimals=decimals,
            decimal=_decimal(decimal),
            magnitude=_unrounded(_decimal(magnitude)),
        )

    def stored(self) -> list[Any]:
        rounded = _double(self.fraction)
        rest = float(self.fraction - Fraction(rounded))
        exact = Fraction(rounded) + Fraction(rest) == self.fraction
        error = self.error + (0 if exact else math.ulp(rest))
        decimals = [Decimal128(self.decimal), Decimal128(self.magnitude)] if self.decimals else [0, 0]
        whole = (
            [self.whole, self.longs, 0]
            if _fits_long(self.whole)
            else [0, self.longs, Decimal128(str(self.whole))]
        )
        return [self.ints, *whole, self.doubles, rounded, 0, self.decimals, *decimals, rest, error]

    def plus(self, other: "Sum", sign: int) -> "Sum":
        total = Sum(
            ints=self.ints + sign * other.ints,
            longs=self.longs + sign * other.longs,
            whole=self.whole + sign * other.whole,
            doubles=self.doubles + sign * other.doubles,
            fraction=self.fraction + sign * other.fraction,
            error=self.error + other.error,
            decimals=self.decimals + sign * other.decimals,
            decimal=_DECIMAL128.fma(other.decimal, sign, self.decimal),
            magnitude=_unrounded(_DECIMAL128.fma(other.magnitude, sign, self.magnitude)),
        )
        if not total.doubles:
            total = replace(total, fraction=Fraction(0), error=0.0)
        return total if total.decimals else replace(total, decimal=Decimal(0), magnitude=Decimal(0))

    def result(self, operator: str) -> Any:
        """Of the type that the server gives: the widest among the terms."""
        terms = self.ints + self.longs + self.doubles + self.decimals
        if self.decimals:
            if self.doubles:  # the server rounds in a way that depends on their order
                raise InDoubt
            total = _DECIMAL128.add(self.decimal, self.whole)
            return Decimal128(total if operator == "$sum" else _DECIMAL128.divide(total, terms))
        if operator == "$sum" and not self.doubles and _fits_long(self.whole):
            return Int64(self.whole) if self.longs else self.whole
        rounded = _double(self.fraction + self.whole)
        if self.error > _TOLERANCE * abs(rounded):
            raise InDoubt
        if operator == "$sum":
            return rounded
        return rounded / terms if terms else None


def _error_of_server(terms: int, total: float, magnitude: float) -> float:
    return 0.0 if terms < 2 else _ROUNDING * abs(total) + _CANCELLATION * terms * magnitude


def _decimal(value: Any) -> Decimal:
    return value.to_decimal() if isinstance(value, Decimal128) else Decimal(value)


def _unrounded(magnitude: Decimal) -> Decimal:
    if not magnitude.is_finite() or len(magnitude.as_tuple().digits) >= _DECIMAL128.prec:
        raise InDoubt
    return magnitude


def _double(value: Fraction) -> float:
    try:
        return float(value)
    except OverflowError:
        raise InDoubt from None


def _fits_long(value: int) -> bool:
    return -(2**63) <= value < 2**63
