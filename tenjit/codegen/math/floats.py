"""The two float formats, and the steps that all the functions share.

About 100 bits of precision from two float64s.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import frexp

from tenjit.codegen.builder import Value, constant, fma, larger, smaller
from tenjit.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType


@dataclass(frozen=True)
class Format:
    #: The signed integer of the same width.
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def whole(self) -> float:
        """From here on, every float is a whole number."""
        return 2.0**self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


FORMATS = {FLOAT32: Format(INT32, 23, 127), FLOAT64: Format(INT64, 52, 1023)}


@dataclass(frozen=True)
class Fit:
    """A ratio of polynomials, constant terms first, that follows a function up to `limit`."""

    limit: float
    numerator: Sequence[float]
    denominator: Sequence[float] = ()


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def approximate(fits: dict[DType, Fit], x: Value) -> Value:
    fit = fits[x.dtype]
    numerator = polynomial(x, fit.numerator)
    return numerator / polynomial(x, fit.denominator) if fit.denominator else numerator


def odd_series(fits: dict[DType, Fit], x: Value) -> Value:
    """`x + x**3 * fit(x**2)`."""
    square = x * x
    return fma(x, square * approximate(fits, square), x)


def clamp(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN."""
    return smaller(high, larger(low, x))


def nearest_whole(x: Value, scale: float, offset: int = 0) -> tuple[Value, Value]:
    """`x * scale` rounded to a whole `n`, and an integer whose low bits hold `n + offset`."""
    form = FORMATS[x.dtype]
    # Adding this leaves no room for a fraction.
    anchor = 1.5 * form.whole + offset
    total = fma(x, scale, anchor)
    return total - anchor, total.bitcast(form.integer)


def from_exponent(biased: Value, dtype: DType) -> Value:
    """The power of two whose exponent field is the low bits of `biased`."""
    return (biased << FORMATS[dtype].fraction_bits).bitcast(dtype)


def split(number: Fraction, *widths: int) -> list[float]:
    """Floats that add up to `number`: one of each width in bits, and the rest.

    Short parts can be multiplied without rounding.
    """
    parts = []
    for width in widths:
        unit = Fraction(2) ** (frexp(number)[1] - width)
        part = round(number / unit) * unit
        parts.append(float(part))
        number -= part
    return [*parts, float(number)]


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
