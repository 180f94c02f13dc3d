"""Logarithms, and the inverse hyperbolic functions that are made of them."""

from math import inf, nan

import numpy as np

from tenjit.codegen.builder import Value, any_lane, copysign, fma, if_else, select, sqrt
from tenjit.codegen.math import coefficients
from tenjit.codegen.math.exponentials import LN2
from tenjit.codegen.math.floats import FORMATS, approximate
from tenjit.dialect.types import INT32


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    form = FORMATS[x.dtype]
    bits, lowest = x.bitcast(form.integer), np.array(0.5**0.5, x.dtype).view(form.integer).item()
    n = (bits - lowest) >> form.fraction_bits
    # Few CPUs convert vectors of int64.
    return n.astype(INT32).astype(x.dtype), (bits - (n << form.fraction_bits)).bitcast(x.dtype)


def decompose(x: Value) -> tuple[Value, Value]:
    """A positive, finite `x` as `2**n * m`, with `m` between `sqrt(1/2)` and `sqrt(2)`."""
    form = FORMATS[x.dtype]
    subnormal = x < form.smallest_normal
    n, m = _decompose_normal(select(subnormal, x * form.whole, x))
    return select(subnormal, n - form.fraction_bits, n), m


def _log(n: Value, m: Value) -> Value:
    """`log(m)` is `2 * atanh(s)`, whose first term `2 * s` is `f - s * f` for an exact `f`."""
    f = m - 1
    s = f / (m + 1)
    square = s * s
    return fma(n, LN2, fma(s, fma(square, approximate(coefficients.LOG, square), -f), f))


def _any_log(x: Value) -> Value:
    special = select(x.eq(0), -inf, select(x < 0, nan, x))
    return select((x > 0) & (x < inf), _log(*decompose(x)), special)


def log(x: Value) -> Value:
    normal = (x >= FORMATS[x.dtype].smallest_normal) & (x < inf)
    return if_else(any_lane(~normal), lambda: _any_log(x), lambda: _log(*_decompose_normal(x)), x)


def log1p(x: Value) -> Value:
    total = 1 + x
    lost = select((total > 0) & (total < inf), (x - (total - 1)) / total, 0)
    return copysign(_any_log(total) + lost, x)


def _log1p_or_log_of_twice(x: Value, argument: Value) -> Value:
    """`log1p(argument)`, or its limit `log(2 * x)` well before the square of `x` overflows."""
    large = x > 4 * FORMATS[x.dtype].whole
    result = log1p(select(large, x, argument))
    return select(large, result + LN2, result)


def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    return copysign(_log1p_or_log_of_twice(size, size + square / (1 + sqrt(1 + square))), x)


def acosh(x: Value) -> Value:
    excess = select(x < 1, nan, x - 1)
    return _log1p_or_log_of_twice(x, excess + sqrt(fma(excess, excess, 2 * excess)))


def atanh(x: Value) -> Value:
    size = abs(x)
    return copysign(0.5 * log1p(2 * size / (1 - size)), x)
