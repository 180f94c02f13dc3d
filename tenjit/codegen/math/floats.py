"""What the math functions share: the float formats, polynomials and double-double arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import frexp

from tenjit.codegen.builder import Value, constant, fma, larger, smaller
from tenjit.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType


@dataclass(frozen=True)
class FloatFormat:
    #: The signed integer of the same width.
    integer: DType
    fraction_bits: int
    bias: int

    @property
    def whole(self) -> float:
        """The magnitude from which every float is a whole number."""
        return 2.0**self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def lift(self) -> int:
        """How many doublings make a normal number of any that does not round to 0."""
        return self.fraction_bits + 1


FORMATS = {FLOAT32: FloatFormat(INT32, 23, 127), FLOAT64: FloatFormat(INT64, 52, 1023)}


@dataclass(frozen=True)
class Fit:
    """A ratio of polynomials, constant terms first, that follows a function up to `limit`."""

    limit: float
    numerator: Sequence[float]
    denominator: Sequence[float] = ()


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the constant term first."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def approximate(fits: dict[DType, Fit], x: Value) -> Value:
    """The value at `x` of the fit for its type."""
    fit = fits[x.dtype]
    numerator = polynomial(x, fit.numerator)
    return numerator / polynomial(x, fit.denominator) if fit.denominator else numerator


def odd_series(fits: dict[DType, Fit], x: Value) -> Value:
    """`x + x**3 * fit(x**2)`."""
    square = x * x
    return fma(x, square * approximate(fits, square), x)


def clamp(x: Value, low: float, high: float) -> Value:
    """`x` limited to a range. NaN stays NaN."""
    return smaller(high, larger(low, x))


def nearest_whole(x: Value, scale: Value | float, offset: Value | int = 0) -> tuple[Value, Value]:
    """`x * scale` rounded to a whole `n`, and an integer whose low bits hold `n + offset`."""
    form = FORMATS[x.dtype]
    # Adding this rounds away the fraction.
    magic = 1.5 * form.whole + offset
    total = fma(x, scale, magic)
    return total - magic, total.bitcast(form.integer)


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
class DoubleDouble:
    """A number with about 100 bits of precision, as the sum of a float64 and a far smaller one."""

    high: Value
    low: Value

    @staticmethod
    def of(number: Value | Fraction | int) -> DoubleDouble:
        if isinstance(number, Value):
            return DoubleDouble(number, constant(0, FLOAT64))
        return DoubleDouble(*(constant(part, FLOAT64) for part in split(Fraction(number), 53)))

    def __add__(self, other: DoubleDouble) -> DoubleDouble:
        total = self.high + other.high
        added = total - self.high
        lost = (self.high - (total - added)) + (other.high - added)
        return DoubleDouble(total, lost + (self.low + other.low))

    def __mul__(self, other: DoubleDouble) -> DoubleDouble:
        product = self.high * other.high
        (a, b), (c, d) = _halves(self.high), _halves(other.high)
        lost = a * c - product + a * d + b * c + b * d
        return DoubleDouble(product, lost + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: DoubleDouble) -> DoubleDouble:
        quotient = self.high / other.high
        remainder = self + other * DoubleDouble.of(-quotient)
        return DoubleDouble(quotient, remainder.value / other.high)

    @property
    def value(self) -> Value:
        return self.high + self.low


def _halves(x: Value) -> tuple[Value, Value]:
    """`x` as the sum of two floats that are short enough to multiply without an FMA."""
    high = (x.bitcast(INT64) & -(1 << 27)).bitcast(FLOAT64)
    return high, x - high
