"""The S-shaped functions. They follow large matmuls, so every instruction counts."""

from tenjit.codegen.builder import Value, copysign, fma, larger, select, smaller
from tenjit.codegen.math import coefficients
from tenjit.codegen.math.exponentials import expm1_nonpositive, remainder, underflow
from tenjit.codegen.math.floats import FORMATS, approximate, from_exponent, polynomial


def tanh(x: Value) -> Value:
    drop = expm1_nonpositive(-2 * smaller(20, abs(x)))
    return copysign(drop / (2 + drop), x)


def erf(x: Value) -> Value:
    """`1 - erfc(|x|)`, from the logarithm of `erfc`, which is close to a parabola."""
    size = smaller(coefficients.ERF[x.dtype].limit, abs(x))
    return copysign(expm1_nonpositive(fma(size, approximate(coefficients.ERF, size), -size)), x)


def sigmoid(x: Value) -> Value:
    # Both sides of the division are scaled up, so that only its result can be subnormal.
    doublings = 64
    bounded = larger(underflow(x.dtype), -abs(x))
    r, exponent = remainder(bounded, FORMATS[x.dtype].bias + doublings)
    small = approximate(coefficients.EXP, r) * from_exponent(exponent, x.dtype)
    one = 2.0**doublings
    return select(x < 0, small, one) / (one + small)


def gelu(x: Value, approximate: bool) -> Value:
    """The mass beyond `-|x|` and `|x|` is `(1 - t)**2 / (1 + t**2)`, where `2*t` is `|x| * p/q`.

    That takes one division and no `exp`, and the errors of `t` fade as it nears 1.
    """
    fit = (coefficients.TANH_GELU if approximate else coefficients.GELU)[x.dtype]
    square = x * x
    xp, q = abs(x) * polynomial(square, fit.numerator), polynomial(square, fit.denominator)
    gap = fma(xp, -0.5, q)
    tails = select(square < fit.limit, gap * gap / fma(xp, q, gap * gap), 0)
    return x * select(x < 0, 0.5 * tails, fma(tails, -0.5, 1))
