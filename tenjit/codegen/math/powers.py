"""`x**y` and the cube root."""

from fractions import Fraction
from math import inf, nan

from tenjit.codegen.builder import Value, constant, copysign, isnan, select, unify
from tenjit.codegen.math import coefficients
from tenjit.codegen.math.exponentials import exp, precise_exp
from tenjit.codegen.math.floats import FORMATS, clamp, polynomial
from tenjit.codegen.math.logarithms import decompose, log
from tenjit.codegen.math.pairs import Pair
from tenjit.dialect.types import FLOAT32, FLOAT64


def cbrt(x: Value) -> Value:
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    root = guess - (guess - size / (guess * guess)) * (1 / 3)  # One step of Newton's method.
    return select((size > 0) & (size < inf), copysign(root, x), x)


def power(x: Value, y: Value) -> Value:
    x, y = unify(x, y)
    # Beyond this every exponent is even, and takes any base but 1 to 0 or infinity.
    size, y = abs(x), clamp(y, -(2.0**64), 2.0**64)
    extreme = select(
        isnan(x) | isnan(y), nan, select(size.eq(0) ^ (y > 0), inf, constant(0, x.dtype))
    )
    regular = select(_is_whole(y) | (x > 0), _positive_power(size, y), nan)
    result = select((size > 0) & (size < inf), regular, extreme)
    odd = _is_whole(y) & ~_is_whole(y * 0.5)
    return select(x.eq(1) | y.eq(0), 1, select(odd, copysign(result, x), result))


def _is_whole(x: Value) -> Value:
    size, whole = abs(x), FORMATS[x.dtype].whole
    return (size >= whole) | (size + whole - whole).eq(size)


def _positive_power(x: Value, y: Value) -> Value:
    """`exp` magnifies an error in its argument, which therefore needs twice the precision."""
    if x.dtype == FLOAT32:
        return exp(y.astype(FLOAT64) * log(x.astype(FLOAT64))).astype(FLOAT32)
    exponent = Pair.of(y) * _long_log(x)
    return precise_exp(exponent.high, select(abs(exponent.high) < 1000, exponent.low, 0))


def _long_log(x: Value) -> Pair:
    """The Taylor series of `2 * atanh(s)`, with pairs for its first two terms."""
    n, m = decompose(x)
    s = Pair.of(m - 1) / (Pair.of(m) + Pair.of(1))
    square = s * s
    rest = square.high * polynomial(square.high, [2 / k for k in range(5, 27, 2)])
    series = Pair.of(2) + square * (Pair.of(Fraction(2, 3)) + Pair.of(rest))
    return Pair.of(n) * Pair.of(coefficients.LN2) + s * series
