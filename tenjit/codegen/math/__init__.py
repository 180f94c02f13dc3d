"""Math functions of float32 and float64, built from arithmetic that every target has.

Most reduce their argument to a small range and evaluate a polynomial from `coefficients.py`. None
depends on `fma` rounding only once. The activations follow large matmuls, so every instruction in
them counts. docs/numerics.md gives the errors.
"""

from collections.abc import Callable
from fractions import Fraction
from math import inf, nan, pi

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value, copysign, fma, larger, select, smaller, sqrt
from tenjit.codegen.math import coefficients
from tenjit.codegen.math.coefficients import PI
from tenjit.codegen.math.floats import (
    FORMATS,
    DoubleDouble,
    approximate,
    clamp,
    from_exponent,
    nearest_whole,
    odd_series,
    polynomial,
    split,
)
from tenjit.dialect.types import FLOAT32, FLOAT64, INT32, INT64, DType

LN2 = float(coefficients.LN2)

#: For angles up to this, the number of quadrants times 33 bits of `pi/2` is exact.
_MODERATE = 2.0**20

#: Long numbers are held in limbs whose products fit an int64 with bits to spare.
_LIMB, _LIMBS = 28, 7
_MASK = (1 << _LIMB) - 1

#: Entry `i` holds 63 bits of `2/pi`, skipping `32*i - 64` places after the point.
_TWO_OVER_PI = [int(2 ** (32 * i) / PI) % (1 << 63) for i in range(38)]


def exp(x: Value) -> Value:
    r, exponent = _reduce_exp_clamped(x)
    return _scaled(approximate(coefficients.EXP, r), exponent)


def _reduce_exp(x: Value, offset: int) -> tuple[Value, Value]:
    """Write `e**x` as `2**n * e**r`, for a whole `n` and `|r| <= log(2) / 2`.

    Returns `r`, and an integer whose low bits hold `n + offset`.
    """
    n, exponent = nearest_whole(x, 1 / LN2, offset)
    high, low = split(coefficients.LN2, FORMATS[x.dtype].fraction_bits - 11)
    return fma(n, -low, fma(n, -high, x)), exponent


def _underflow(dtype: DType) -> float:
    """An `x` at which `e**x` rounds to 0, and `e**-x` overflows by far."""
    form = FORMATS[dtype]
    return -(form.bias + form.lift) * LN2


def _precise_exp(x: Value, tail: Value | None = None, doublings: int = 0) -> Value:
    """`e**(x + tail) * 2**doublings` for a tiny `tail`, to about 1 ulp."""
    r, exponent = _reduce_exp_clamped(x, doublings)
    return _scaled(1 + _small_expm1(r if tail is None else r + tail), exponent)


def _reduce_exp_clamped(x: Value, doublings: int = 0) -> tuple[Value, Value]:
    low = _underflow(x.dtype)
    return _reduce_exp(clamp(x, low, -low), 2 * FORMATS[x.dtype].bias + doublings)


def _scaled(x: Value, exponent: Value) -> Value:
    """`x * 2**(exponent - 2 * bias)`, in two steps so as to reach the subnormals and infinity."""
    half = exponent >> 1
    return x * from_exponent(half, x.dtype) * from_exponent(exponent - half, x.dtype)


def exp_nonpositive(x: Value) -> Value:
    """A shorter `exp` for softmax, where `x` is a difference from the maximum.

    It adds an error as large as one rounding of `x`.
    """
    return lifted_exp(x) * 2.0 ** -FORMATS[x.dtype].lift


def lifted_exp(x: Value) -> Value:
    """`exp_nonpositive(x) * 2**lift`, which keeps all its bits where `e**x` is subnormal."""
    form = FORMATS[x.dtype]
    x = larger(_underflow(x.dtype), x)
    n, exponent = nearest_whole(x, 1 / LN2, form.bias + form.lift)
    return approximate(coefficients.EXP, fma(n, -LN2, x)) * from_exponent(exponent, x.dtype)


def _small_expm1(r: Value) -> Value:
    return fma(r * r, approximate(coefficients.EXPM1, r), r)


def expm1(x: Value) -> Value:
    form = FORMATS[x.dtype]
    bounded = clamp(x, -(form.fraction_bits + 3) * LN2, (form.bias + 1.25) * LN2)
    # Work at half the size, because 2**n can overflow where the result does not.
    r, exponent = _reduce_exp(bounded, form.bias - 1)
    scale = from_exponent(exponent, x.dtype)
    return select(abs(x) < 0.25 / form.whole, x, 2 * fma(scale, _small_expm1(r), scale - 0.5))


def _expm1_nonpositive(x: Value) -> Value:
    """`expm1` for `x` from -80 to 0. The reduction is short, as its error shrinks with `e**x`."""
    n, exponent = nearest_whole(x, 1 / LN2, FORMATS[x.dtype].bias)
    scale = from_exponent(exponent, x.dtype)
    return fma(scale, _small_expm1(fma(n, -LN2, x)), scale - 1)


def sinh(x: Value) -> Value:
    half = _precise_exp(abs(x), doublings=-1)
    return select(abs(x) < 1, odd_series(coefficients.SINH, x), copysign(half - 0.25 / half, x))


def cosh(x: Value) -> Value:
    half = _precise_exp(abs(x), doublings=-1)
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    drop = _expm1_nonpositive(-2 * smaller(20, abs(x)))
    return copysign(drop / (2 + drop), x)


def erf(x: Value) -> Value:
    """`1 - erfc(|x|)`, from the logarithm of `erfc`, which is close to a parabola."""
    size = smaller(coefficients.ERF[x.dtype].limit, abs(x))
    return copysign(_expm1_nonpositive(fma(size, approximate(coefficients.ERF, size), -size)), x)


def sigmoid(x: Value) -> Value:
    # Both sides of the division are scaled up, so that only its result can be subnormal.
    doublings = 64
    bounded = larger(_underflow(x.dtype), -abs(x))
    r, exponent = _reduce_exp(bounded, FORMATS[x.dtype].bias + doublings)
    small = approximate(coefficients.EXP, r) * from_exponent(exponent, x.dtype)
    one = 2.0**doublings
    return select(x < 0, small, one) / (one + small)


def gelu(x: Value, approximate: bool) -> Value:
    """`x * cdf(x)`, from the mass of the two tails beyond `|x|`.

    That mass is fitted as `(1 - t)**2 / (1 + t**2)`, where `2*t` is `|x| * p/q` for polynomials `p`
    and `q`. It takes one division and no `exp`, and the errors of `t` fade as it nears 1.
    """
    fit = (coefficients.TANH_GELU if approximate else coefficients.GELU)[x.dtype]
    square = x * x
    xp, q = abs(x) * polynomial(square, fit.numerator), polynomial(square, fit.denominator)
    gap = fma(xp, -0.5, q)
    tails = select(square < fit.limit, gap * gap / fma(xp, q, gap * gap), 0)
    return x * select(x < 0, 0.5 * tails, fma(tails, -0.5, 1))


def _decompose_normal(x: Value) -> tuple[Value, Value]:
    form = FORMATS[x.dtype]
    bits, lowest = x.bitcast(form.integer), np.array(0.5**0.5, x.dtype).view(form.integer).item()
    n = (bits - lowest) >> form.fraction_bits
    # Few CPUs convert vectors of int64.
    return n.astype(INT32).astype(x.dtype), (bits - (n << form.fraction_bits)).bitcast(x.dtype)


def _decompose(x: Value) -> tuple[Value, Value]:
    """A positive, finite `x` as `2**n * m`, with `m` between `sqrt(1/2)` and `sqrt(2)`."""
    form = FORMATS[x.dtype]
    subnormal = x < form.smallest_normal
    n, m = _decompose_normal(select(subnormal, x * form.whole, x))
    return select(subnormal, n - form.fraction_bits, n), m


def _log(n: Value, m: Value) -> Value:
    """`log(2**n * m)`. `log(m)` is `2 * atanh(s)`, and `2 * s` is `f - s * f` for an exact `f`."""
    f = m - 1
    s = f / (m + 1)
    square = s * s
    slope = fma(square, approximate(coefficients.LOG, square), -f)
    if m.dtype != FLOAT64:
        return fma(n, LN2, fma(s, slope, f))
    # Code counts digits by `log(n) / log(10)`, so the large terms are added without a rounding.
    high, low = split(coefficients.LN2, FORMATS[m.dtype].fraction_bits - 11)
    total = fma(n, high, f)
    return total + fma(s, slope, fma(n, low, fma(n, high, -total) + f))


def _any_log(x: Value) -> Value:
    special = select(x.eq(0), -inf, select(x < 0, nan, x))
    return select((x > 0) & (x < inf), _log(*_decompose(x)), special)


def log(x: Value) -> Value:
    normal = (x >= FORMATS[x.dtype].smallest_normal) & (x < inf)
    special = b.any_lane(~normal)
    return b.if_else(special, lambda: _any_log(x), lambda: _log(*_decompose_normal(x)), like=x)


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


def cbrt(x: Value) -> Value:
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    root = guess - (guess - size / (guess * guess)) * (1 / 3)  # One step of Newton's method.
    return select((size > 0) & (size < inf), copysign(root, x), x)


def power(x: Value, y: Value) -> Value:
    x, y = b.unify(x, y)
    # Beyond this every exponent is even, and takes any base but 1 to 0 or infinity.
    size, y = abs(x), clamp(y, -(2.0**64), 2.0**64)
    undefined = b.isnan(x) | b.isnan(y)
    extreme = select(undefined, nan, select(size.eq(0) ^ (y > 0), inf, b.constant(0, x.dtype)))
    regular = select(_is_whole(y) | (x > 0), _positive_power(size, y), nan)
    result = select((size > 0) & (size < inf), regular, extreme)
    odd = _is_whole(y) & ~_is_whole(y * 0.5)
    return select(x.eq(1) | y.eq(0), 1, select(odd, copysign(result, x), result))


def _is_whole(x: Value) -> Value:
    size, whole = abs(x), FORMATS[x.dtype].whole
    return (size >= whole) | (size + whole - whole).eq(size)


def _positive_power(x: Value, y: Value) -> Value:
    """`exp(y * log(x))`, with the argument in twice the precision, as `exp` magnifies its error."""
    if x.dtype == FLOAT32:
        return exp(y.astype(FLOAT64) * log(x.astype(FLOAT64))).astype(FLOAT32)
    exponent = DoubleDouble.of(y) * _double_double_log(x)
    return _precise_exp(exponent.high, select(abs(exponent.high) < 1000, exponent.low, 0))


def _double_double_log(x: Value) -> DoubleDouble:
    """`log(x)` by the Taylor series of `2 * atanh(s)`, in double-double for its first two terms."""
    n, m = _decompose(x)
    s = DoubleDouble.of(m - 1) / (DoubleDouble.of(m) + DoubleDouble.of(1))
    square = s * s
    rest = square.high * polynomial(square.high, [2 / k for k in range(5, 27, 2)])
    series = DoubleDouble.of(2) + square * (DoubleDouble.of(Fraction(2, 3)) + DoubleDouble.of(rest))
    return DoubleDouble.of(n) * DoubleDouble.of(coefficients.LN2) + s * series


def _sine(n: Value, r: Value) -> Value:
    """`sin(n * pi/2 + r)`."""
    cosine = fma(r * r, approximate(coefficients.COS, r * r), 1)
    size = select((n & 1).eq(0), odd_series(coefficients.SIN, r), cosine)
    return select((n & 2).eq(0), size, -size)


def _tangent(n: Value, r: Value) -> Value:
    """`tan(n * pi/2 + r)`."""
    tangent = odd_series(coefficients.TAN, r)
    return select((n & 1).eq(0), tangent, -1 / tangent)


def sin(x: Value) -> Value:
    return _by_quadrant(abs(x), _sine) * copysign(1, x)


def cos(x: Value) -> Value:
    return _by_quadrant(abs(x), lambda n, r: _sine(n + 1, r))


def tan(x: Value) -> Value:
    return _by_quadrant(abs(x), _tangent) * copysign(1, x)


def atan2(y: Value, x: Value) -> Value:
    """The angle of a point, which is first reflected into the first octant."""
    y, x = b.unify(y, x)
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), (run > 0).astype(x.dtype), slope)  # For 0/0 and inf/inf.
    angle = odd_series(coefficients.ATAN, slope)
    angle = select(steep, pi / 2 - angle, angle)
    return copysign(select(x.bitcast(FORMATS[x.dtype].integer) < 0, pi - angle, angle), y)


def _other_leg(x: Value) -> Value:
    """`sqrt(1 - x**2)`, without cancellation."""
    size = abs(x)
    gap = 1 - size
    return sqrt(select(size < 0.5, fma(-x, x, 1), fma(gap, size, gap)))


def asin(x: Value) -> Value:
    return atan2(x, _other_leg(x))


def acos(x: Value) -> Value:
    return atan2(_other_leg(x), x)


def root_of_unity(k: Value, order: Value, dtype: DType) -> tuple[Value, Value]:
    """The cosine and sine of `2 * pi * k / order`, for whole float64s. Quarter turns are exact."""
    quarters, bits = nearest_whole(k, 4 / order)
    r = (fma(quarters, order * -0.25, k) * (2 * pi / order)).astype(dtype)
    n = bits.astype(INT32) if dtype == FLOAT32 else bits
    return _sine(n + 1, r), _sine(n, r)


def _by_quadrant(angle: Value, finish: Callable[[Value, Value], Value]) -> Value:
    """`finish(n, r)`, where `angle` is `n * pi/2 + r` and `|r| <= pi/4`.

    The angle may have any size, but is not negative. Only the low two bits of `n` are right.
    """
    x = angle.astype(FLOAT64)
    moderate, huge = _reduce_moderate(x), x > _MODERATE

    def finished(n: Value, remainder: Value) -> Value:
        return finish(n.astype(INT32), remainder.astype(angle.dtype))

    def mixed() -> Value:
        return finished(*(select(huge, *both) for both in zip(_reduce_huge(x), moderate)))

    return b.if_else(b.any_lane(huge), mixed, lambda: finished(*moderate), angle)


def _reduce_moderate(x: Value) -> tuple[Value, Value]:
    """Cody and Waite's method: subtract `n * pi/2` a few bits at a time."""
    n, bits = nearest_whole(x, 2 / pi)
    for part in split(PI / 2, 33, 33, 33):
        x = fma(n, -part, x)
    return bits, x


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: multiply by only those bits of `2/pi` that matter modulo 4."""
    bits = larger(x, _MODERATE).bitcast(INT64)
    significand, exponent = (bits & ((1 << 52) - 1)) | (1 << 52), (bits >> 52) - 1075
    low, high = significand & _MASK, significand >> _LIMB

    # The product has two bits before the point, and is computed from its last limb up.
    point = _LIMB - 2
    product: list[Value] = []
    carry = b.number(0)
    for limb in reversed(_two_over_pi(skip=exponent - 2)):
        column = low * limb + carry
        product.insert(0, column & _MASK)
        carry = high * limb + (column >> _LIMB)

    n = (product[0] + (1 << (point - 1))) >> point
    product[0] -= n << point
    first, *rest = (
        DoubleDouble.of(limb.astype(INT32).astype(FLOAT64) * 2.0 ** (-point - i * _LIMB))
        for i, limb in enumerate(product[:-1])
    )
    return n, select(x < inf, (sum(rest, first) * DoubleDouble.of(PI / 2)).value, nan)


def _two_over_pi(skip: Value) -> list[Value]:
    """The limbs of `2/pi` that follow the first `skip` places."""
    table = b.stack_array(INT64, len(_TWO_OVER_PI))
    table.store(b.constant(_TWO_OVER_PI, INT64, len(_TWO_OVER_PI)))
    starts = (skip + (64 + i * _LIMB) for i in range(_LIMBS))
    return [(table[start >> 5] >> (63 - _LIMB - (start & 31))) & _MASK for start in starts]


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, by binary long division, in which every step is exact.

    LLVM's own `frem` is a library call on a CPU, and inexact on a GPU.
    """
    x, y = b.unify(x, y)
    defined = (abs(x) < inf) & (abs(y) > 0)
    rest, divisor = select(defined, abs(x), 0), select(defined, abs(y), 1)
    with b.loop_while(lambda step: b.any_lane(step + step <= rest), [divisor]) as up:
        (step,) = up.carry
        up.carry = [select(step + step <= rest, step + step, step)]
    # A step below the divisor takes nothing away, so lanes that are done can idle.
    with b.loop_while(lambda rest, _: b.any_lane(rest >= divisor), [rest, *up.carry]) as down:
        rest, step = down.carry
        down.carry = [select(rest >= larger(step, divisor), rest - step, rest), step * 0.5]
    return select(defined, copysign(down.carry[0], x), nan)
