"""The S-shaped functions. They follow large matmuls, so every instruction counts."""

from tenjit.compiler.codegen.builder import Value, fma, larger, select, smaller
from tenjit.compiler.codegen.math import coefficients, exponentials
from tenjit.compiler.codegen.math.floats import (
    FORMATS,
    Fit,
    approximate,
    clamp,
    from_exponent,
    polynomial,
)


def _saturating(x: Value, fit: Fit) -> Value:
    """`x / (|x| + fit(|x|))` with one division. Errors fade with the fit as the result nears 1."""
    x = clamp(x, -fit.limit, fit.limit)
    size = abs(x)
    top = x * polynomial(size, fit.denominator)
    return top / (abs(top) + polynomial(size, fit.numerator))


def tanh(x: Value) -> Value:
    return _saturating(x, coefficients.TANH[x.dtype])


def erf(x: Value) -> Value:
    return _saturating(x, coefficients.ERF[x.dtype])


def sigmoid(x: Value) -> Value:
    # Both sides of the division are scaled up, so that only its result can be subnormal.
    doublings = 64
    bounded = larger(exponentials.underflow(x.dtype), -abs(x))
    r, exponent = exponentials.remainder(bounded, FORMATS[x.dtype].bias + doublings)
    small = approximate(coefficients.EXP, r) * from_exponent(exponent, x.dtype)
    one = 2.0**doublings
    return select(x < 0, small, one) / (one + small)


def gelu(x: Value, approximate: bool) -> Value:
    """The distribution function is `(1+t)**2 / ((1+t)**2 + (1-t)**2)` for an odd `t = x*p/q`.

    In this form one division gives both tails, and the errors of `t` fade in them.
    """
    fit = (coefficients.TANH_GELU if approximate else coefficients.GELU)[x.dtype]
    limit = fit.limit**0.5
    bounded = smaller(x, limit)
    p, q = (polynomial(bounded * bounded, part) for part in (fit.numerator, fit.denominator))
    above, below = fma(bounded, p, q), fma(-bounded, p, q)
    weight = above * above
    return x * select(x > -limit, weight / fma(below, below, weight), 0)
