"""The state behind one `$sum` or `$avg`, which can be added to and taken from.

The server adds up each numeric type apart. Integers are then exact, and decimals are while no sum of
them can have been rounded. Doubles carry a bound on their error. Where that does not settle the
result, `result` raises `InDoubt` and the group is computed again.
"""

import math
from collections.abc import Collection, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from bson import Decimal128, Int64
from bson.decimal128 import create_decimal128_context

KINDS = ("int", "long", "double", "decimal")

_ACCUMULATORS = 10
_DECIMAL128 = create_decimal128_context()
_TOLERANCE = 1e-10
"""A tenth of what is promised, which leaves room for the error of the fresh run that it is compared with."""
_ROUNDING = 2.0**-53
_CANCELLATION = 2.0**-104
"""For each term, relative to the terms' magnitude: the server sums doubles with twice their precision."""


class InDoubt(Exception):
    pass


def accumulators(value: Any, kinds: Collection[str] = KINDS) -> list[Any]:
    """What the server must work out for `Sum.of`, with None for the `kinds` of number that are left out.

    If one of those turns up after all, the first accumulator gives NaN.
    """
    kind_of, others = {"$type": value}, [kind for kind in KINDS if kind not in kinds]
    stray = {"$cond": [{"$in": [kind_of, others]}, math.nan, None]} if others else None

    def where(kind: str, term: Any, otherwise: Any = None) -> Any:
        return {"$sum": {"$cond": [{"$eq": [kind_of, kind]}, term, otherwise]}}

    def of_kind(kind: str, term: Any) -> Any:
        return where(kind, term) if kind in kinds else None

    def total(kind: str) -> Any:
        """Where it can be, the very accumulator that the view asks for, which is then shared."""
        return {"$sum": value} if list(kinds) == [kind] else of_kind(kind, value)

    found = [
        where("int", 1 if "int" in kinds else math.nan, stray),
        total("int"),
        of_kind("long", 1),
        of_kind("long", {"$toDecimal": value}),
        of_kind("double", 1),
        total("double"),
        of_kind("double", {"$abs": value}),
        of_kind("decimal", 1),
        total("decimal"),
        of_kind("decimal", {"$abs": value}),
    ]
    while found[-1] is None:
        found.pop()
    return found


class Sum(NamedTuple):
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
    def of(cls, stored: Sequence[Any]) -> "Sum":
        """From the server's accumulators, or from `stored`. Both may leave out the zeros at their end."""
        if not any(stored[2:]):
            return cls(stored[0], 0, int(stored[1]))
        stored = [*stored, *[0] * (_ACCUMULATORS - len(stored))]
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

    @property
    def has_only_ints(self) -> bool:
        return not (self.longs or self.doubles or self.decimals) and _fits_long(self.whole)

    def stored(self) -> list[Any]:
        if self.has_only_ints:
            return [self.ints, self.whole]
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
        if self.has_only_ints and other.has_only_ints:
            return Sum(self.ints + sign * other.ints, 0, self.whole + sign * other.whole)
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
            total = total._replace(fraction=Fraction(0), error=0.0)
        return total if total.decimals else total._replace(decimal=Decimal(0), magnitude=Decimal(0))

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
