"""About 100 bits of precision from two float64s."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from tenjit.codegen.builder import Value, constant
from tenjit.codegen.math.floats import split
from tenjit.dialect.types import FLOAT64, INT64


@dataclass(frozen=True)
class Pair:
    """The sum of `high` and a far smaller `low`."""

    high: Value
    low: Value

    @staticmethod
    def of(number: Value | Fraction | int) -> Pair:
        if isinstance(number, Value):
            return Pair(number, constant(0, FLOAT64))
        return Pair(*(constant(part, FLOAT64) for part in split(Fraction(number), 53)))

    def __add__(self, other: Pair) -> Pair:
        total = self.high + other.high
        added = total - self.high
        lost = (self.high - (total - added)) + (other.high - added)
        return Pair(total, lost + (self.low + other.low))

    def __mul__(self, other: Pair) -> Pair:
        product = self.high * other.high
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        lost = a * c - product + a * d + b * c + b * d
        return Pair(product, lost + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: Pair) -> Pair:
        quotient = self.high / other.high
        return Pair(quotient, (self + other * Pair.of(-quotient)).value / other.high)

    @property
    def value(self) -> Value:
        return self.high + self.low


def _halves(x: Value) -> tuple[Value, Value]:
    """Two parts that are short enough to multiply without an FMA."""
    high = (x.bitcast(INT64) & -(1 << 27)).bitcast(FLOAT64)
    return high, x - high
