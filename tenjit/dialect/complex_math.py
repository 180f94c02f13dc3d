"""The arithmetic and the functions of complex numbers, in terms of their real parts.

No intermediate value overflows where the result does not. The formulas for `tanh` and the inverse
functions are those of Kahan's "Branch cuts for complex elementary functions" (1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tenjit.dialect import functions as fn
from tenjit.dialect import ops
from tenjit.dialect.graph import Tensor, elementwise

#: NumPy takes whole powers below this by repeated squaring.
_SMALL_POWER = 100


class Parts(NamedTuple):
    real: Tensor
    imag: Tensor

    def swapped(self) -> Parts:
        """The mirror image in the diagonal, which turns `sinh` into `sin`, and so on."""
        return Parts(self.imag, self.real)

    def negated(self) -> Parts:
        return Parts(-self.real, -self.imag)

    def constant(self, value: complex) -> Parts:
        return Parts(self.real.like(value.real), self.real.like(value.imag))


def _where(condition: Tensor, z: Parts, w: Parts) -> Parts:
    return Parts(fn.where(condition, z.real, w.real), fn.where(condition, z.imag, w.imag))


def _is_zero(z: Parts) -> Tensor:
    return z.real.equal(0) & z.imag.equal(0)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    return elementwise(ops.Atan2(), y, x)


def _turn(angle: Tensor) -> Parts:
    return Parts(elementwise(ops.Cos(), angle), elementwise(ops.Sin(), angle))


def multiply(z: Parts, w: Parts) -> Parts:
    (a, b), (c, d) = z, w
    return Parts(a * c - b * d, a * d + b * c)


def divide(z: Parts, w: Parts) -> Parts:
    """Smith's algorithm, as in NumPy: divide above and below by the larger part of `w`."""
    is_steep, by_zero = abs(w.real) < abs(w.imag), _is_zero(w)
    (a, b), (c, d) = (_where(is_steep, each.swapped(), each) for each in (z, w))
    ratio = d / c
    scale = 1 / (c + d * ratio)
    crossed = fn.where(is_steep, a * ratio - b, b - a * ratio)
    quotient = Parts((a + b * ratio) * scale, crossed * scale)
    return _where(by_zero, Parts(z.real * math.inf, z.imag * math.inf), quotient)


def sqrt(z: Parts) -> Parts:
    (a, b), (scale, back) = z, fn.square_safe_scale(*z)
    u, v = a * scale, b * scale
    large = fn.sqrt((abs(u) + fn.sqrt(u * u + v * v)) * 0.5) * fn.sqrt(back)
    small = fn.where(large.equal(0), 0, abs(b) / (2 * large))
    root = _where(a < 0, Parts(small, large), Parts(large, small))
    root = _where(abs(b).equal(math.inf), z.constant(complex(math.inf, math.inf)), root)
    return Parts(root.real, fn.copysign(root.imag, b))


def _halved_if_large(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether `exp(|x|)` is about to overflow, and then `x / 2` in place of `x`."""
    is_large = abs(x) > math.log(np.finfo(x.dtype).max) - 1
    return is_large, fn.where(is_large, x * 0.5, x)


def exp(z: Parts) -> Parts:
    is_large, a = _halved_if_large(z.real)
    length, (cos, sin) = fn.exp(a), _turn(fn.where(a.equal(-math.inf), 0, z.imag))
    rest = fn.where(is_large, length, 1)
    return Parts(length * cos * rest, fn.where(z.imag.equal(0), z.imag, length * sin * rest))


def expm1(z: Parts) -> Parts:
    half, whole = elementwise(ops.Sin(), z.imag * 0.5), exp(z)
    near = elementwise(ops.Expm1(), z.real) * _turn(z.imag).real - 2 * half * half
    return Parts(fn.where(abs(z.real) < 1, near, whole.real - 1), whole.imag)


def log(z: Parts) -> Parts:
    a, b = abs(z.real), abs(z.imag)
    large, small = fn.maximum(a, b), fn.minimum(a, b)
    ratio = fn.where(small.equal(large), 1, small / large)
    return Parts(fn.log(large) + fn.log1p(ratio * ratio) * 0.5, _atan2(z.imag, z.real))


def log1p(z: Parts) -> Parts:
    (a, b), far = z, log(Parts(1 + z.real, z.imag))
    near = fn.log1p(a * (2 + a) + b * b) * 0.5
    return Parts(fn.where(abs(a) + abs(b) < 0.5, near, far.real), far.imag)


def power(z: Parts, w: Parts) -> Parts:
    whole = w.real.scalar if w.imag.scalar == 0 else None
    if whole is not None and abs(whole) < _SMALL_POWER and whole == int(whole):
        result = _whole_power(z, abs(int(whole)))
        result = divide(z.constant(1), result) if whole < 0 else result
        undefined = z.constant(complex(math.nan, math.nan))
        return _where(_is_zero(z), undefined, result) if whole < 0 else result
    of_zero = fn.where(w.real > 0, 0, w.real.like(math.nan))
    result = _where(_is_zero(z), Parts(of_zero, of_zero), exp(multiply(w, log(z))))
    return _where(_is_zero(w), z.constant(1), result)


def _whole_power(z: Parts, exponent: int) -> Parts:
    if exponent < 2:
        return z if exponent else z.constant(1)
    even = _whole_power(multiply(z, z), exponent // 2)
    return multiply(z, even) if exponent % 2 else even


def _hyperbolic(z: Parts, is_cosh: bool) -> Parts:
    is_large, a = _halved_if_large(z.real)
    odd, even, (cos, sin) = elementwise(ops.Sinh(), a), elementwise(ops.Cosh(), a), _turn(z.imag)
    rest = fn.where(is_large, 2 * even, 1)
    real, imag = (even * cos, odd * sin) if is_cosh else (odd * cos, even * sin)
    flat = fn.copysign(a.like(1), a) * sin if is_cosh else sin
    return Parts(real * rest, fn.where(sin.equal(0), flat, imag * rest))


def sinh(z: Parts) -> Parts:
    return _hyperbolic(z, is_cosh=False)


def cosh(z: Parts) -> Parts:
    return _hyperbolic(z, is_cosh=True)


def tanh(z: Parts) -> Parts:
    a, t, s = z.real, elementwise(ops.Tan(), z.imag), elementwise(ops.Sinh(), z.real)
    secant2 = 1 + t * t
    below = 1 + secant2 * s * s
    near = Parts(secant2 * fn.sqrt(1 + s * s) * s / below, t / below)
    far = Parts(fn.copysign(a.like(1), a), 4 * t / secant2 * fn.exp(-2 * abs(a)))
    return _where(abs(a) > 22, far, near)


def _inverse_sine(z: Parts) -> tuple[Parts, Parts, Tensor]:
    """`sqrt(1 - z)`, `sqrt(1 + z)`, and the imaginary part of `asin(z)`."""
    minus, plus = sqrt(Parts(1 - z.real, -z.imag)), sqrt(Parts(1 + z.real, z.imag))
    # The products are as large as `|z|`. Out there, `asinh(2 * x)` is `asinh(x) + log(2)`.
    is_huge = abs(z.real) + abs(z.imag) > 2.0**60
    half = fn.where(is_huge, 0.5, z.real.like(1))
    imag = elementwise(ops.Asinh(), minus.real * half * plus.imag - minus.imag * half * plus.real)
    return minus, plus, fn.where(is_huge, imag + fn.copysign(imag.like(math.log(2)), imag), imag)


def asin(z: Parts) -> Parts:
    minus, plus, imag = _inverse_sine(z)
    across = minus.real * plus.real - minus.imag * plus.imag
    return Parts(_atan2(z.real, across), imag)


def acos(z: Parts) -> Parts:
    minus, plus, imag = _inverse_sine(z)
    return Parts(2 * _atan2(minus.real, plus.real), -imag)


def acosh(z: Parts) -> Parts:
    angle, length = acos(z)
    return Parts(abs(length), fn.copysign(angle, z.imag))


def atanh(z: Parts) -> Parts:
    above, below = log1p(z), log1p(z.negated())
    return Parts((above.real - below.real) * 0.5, (above.imag - below.imag) * 0.5)


#: The ops that do not act on each part by itself.
FUNCTIONS: dict[type[ops.Op], Callable[..., Parts]] = {
    ops.Mul: multiply,
    ops.Div: divide,
    ops.Sqrt: sqrt,
    ops.Pow: power,
    ops.Exp: exp,
    ops.Expm1: expm1,
    ops.Log: log,
    ops.Log1p: log1p,
    ops.Sin: lambda z: sinh(z.swapped()).swapped(),
    ops.Cos: lambda z: cosh(Parts(-z.imag, z.real)),
    ops.Tan: lambda z: tanh(z.swapped()).swapped(),
    ops.Asin: asin,
    ops.Acos: acos,
    ops.Sinh: sinh,
    ops.Cosh: cosh,
    ops.Tanh: tanh,
    ops.Asinh: lambda z: asin(z.swapped()).swapped(),
    ops.Acosh: acosh,
    ops.Atanh: atanh,
}
