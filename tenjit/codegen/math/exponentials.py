"""Functions of `e**x`, which is `2**n * e**r` for a whole `n` and `|r| <= log(2) / 2`."""

from tenjit.codegen.builder import Value, copysign, fma, larger, select
from tenjit.codegen.math import coefficients
from tenjit.codegen.math.floats import (
    FORMATS,
    approximate,
    clamp,
    from_exponent,
    nearest_whole,
    odd_series,
    split,
)
from tenjit.dialect.types import DType

LN2 = float(coefficients.LN2)


def remainder(x: Value, offset: int) -> tuple[Value, Value]:
    """`r`, and an integer whose low bits hold `n + offset`."""
    n, exponent = nearest_whole(x, 1 / LN2, offset)
    high, low = split(coefficients.LN2, FORMATS[x.dtype].fraction_bits - 11)
    return fma(n, -low, fma(n, -high, x)), exponent


def underflow(dtype: DType) -> float:
    """`e**x` rounds to 0 here, and far overflows at the opposite number."""
    form = FORMATS[dtype]
    return -(form.bias + form.fraction_bits + 1) * LN2


def exp(x: Value) -> Value:
    r, exponent = _wide_remainder(x)
    return _scaled(approximate(coefficients.EXP, r), exponent)


def precise_exp(x: Value, tail: Value | None = None, doublings: int = 0) -> Value:
    """`e**(x + tail) * 2**doublings` for a tiny `tail`, to about 1 ulp."""
    r, exponent = _wide_remainder(x, doublings)
    return _scaled(1 + _small_expm1(r if tail is None else r + tail), exponent)


def _wide_remainder(x: Value, doublings: int = 0) -> tuple[Value, Value]:
    low = underflow(x.dtype)
    return remainder(clamp(x, low, -low), 2 * FORMATS[x.dtype].bias + doublings)


def _scaled(x: Value, exponent: Value) -> Value:
    """Scaling in two steps, each with a bias, reaches the subnormals and infinity."""
    half = exponent >> 1
    return x * from_exponent(half, x.dtype) * from_exponent(exponent - half, x.dtype)


def exp_nonpositive(x: Value) -> Value:
    """A shorter `exp` for softmax, where `x` is a difference from the maximum.

    It adds an error as large as one rounding of `x`, and may flush subnormal results to 0.
    """
    bias = FORMATS[x.dtype].bias
    x = larger(-bias * LN2, x)
    n, exponent = nearest_whole(x, 1 / LN2, bias)
    return approximate(coefficients.EXP, fma(n, -LN2, x)) * from_exponent(exponent, x.dtype)


def _small_expm1(r: Value) -> Value:
    return fma(r * r, approximate(coefficients.EXPM1, r), r)


def expm1(x: Value) -> Value:
    form = FORMATS[x.dtype]
    bounded = clamp(x, -(form.fraction_bits + 3) * LN2, (form.bias + 1.25) * LN2)
    # Work at half the size, because 2**n can overflow where the result does not.
    r, exponent = remainder(bounded, form.bias - 1)
    scale = from_exponent(exponent, x.dtype)
    return select(abs(x) < 0.25 / form.whole, x, 2 * fma(scale, _small_expm1(r), scale - 0.5))


def expm1_nonpositive(x: Value) -> Value:
    """For `x` down to -80. The reduction can be short, since its error shrinks with `e**x`."""
    n, exponent = nearest_whole(x, 1 / LN2, FORMATS[x.dtype].bias)
    scale = from_exponent(exponent, x.dtype)
    return fma(scale, _small_expm1(fma(n, -LN2, x)), scale - 1)


def sinh(x: Value) -> Value:
    half = precise_exp(abs(x), doublings=-1)
    return select(abs(x) < 1, odd_series(coefficients.SINH, x), copysign(half - 0.25 / half, x))


def cosh(x: Value) -> Value:
    half = precise_exp(abs(x), doublings=-1)
    return half + 0.25 / half
