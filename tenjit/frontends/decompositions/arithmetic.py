"""Element-wise arithmetic on which the front ends agree. The operands share one element type."""

import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import BOOL, COMPLEXES, FLOATS, INEXACT, UNSIGNED, DType, widened

#: An element-wise function of tensors.
Body: TypeAlias = Callable[..., Tensor]


def primitive(op: ops.Elementwise) -> Body:
    return lambda *operands: elementwise(op, *operands)


def _rounding(body: Body) -> Body:
    """`body` for floats, and the identity for integers and bools."""
    return lambda x: body(x) if x.dtype in INEXACT else x


floor, ceil, rint = map(_rounding, (fn.floor, fn.ceil, primitive(ops.Round())))
truncate = _rounding(lambda x: fn.where(x < 0, fn.ceil(x), fn.floor(x)))

#: The six comparisons, by their names in the module `operator`.
COMPARISONS: dict[str, Body] = {
    "eq": Tensor.equal,
    "ne": lambda x, y: ~x.equal(y),
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
}


def add(x: Tensor, y: Tensor) -> Tensor:
    return x | y if x.dtype == BOOL else x + y


def multiply(x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype == BOOL else x * y


def absolute(x: Tensor) -> Tensor:
    return x if x.dtype == BOOL else abs(x)


def clip(x: Tensor, low: "Operand | None" = None, high: "Operand | None" = None) -> Tensor:
    x = x if low is None else fn.maximum(x, low)
    return x if high is None else fn.minimum(x, high)


def isinf(x: Tensor) -> Tensor:
    if x.dtype in COMPLEXES:
        return isinf(fn.real(x)) | isinf(fn.imag(x))
    return abs(x).equal(math.inf) if x.dtype in FLOATS else fn.full(x.graph, x.shape, 0, BOOL)


def isfinite(x: Tensor) -> Tensor:
    if x.dtype in COMPLEXES:
        return isfinite(fn.real(x)) & isfinite(fn.imag(x))
    return abs(x) < math.inf if x.dtype in FLOATS else fn.full(x.graph, x.shape, 1, BOOL)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """The bits of `x` read as `dtype`. A bool counts as a byte that is 0 or 1."""
    source, target = (np.dtype(np.uint8) if t == BOOL else t for t in (x.dtype, dtype))
    return elementwise(ops.Bitcast(target), x.astype(source)).astype(dtype)


def sign_zeros(x: Tensor, model: Tensor) -> Tensor:
    """`copysign` for an `x` that has the sign of `model` unless it is 0. Its slope is always 1."""
    return fn.where(fn.signbit(model), -(0 - x), x + 0)


def remainder(x: Tensor, y: Tensor) -> Tensor:
    """Python's `%`. A float result has the sign of `y`, even when it is zero."""
    result = fn.modulo(x, y)
    return sign_zeros(result, y) if x.dtype in FLOATS else result


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Python's `//`. `floor(x / y)` would be one too large where the quotient rounds up."""
    if x.dtype in UNSIGNED:
        return x / y
    rest = fn.rem(x, y)
    excess = (~rest.equal(0) & ((rest < 0) ^ (y < 0))).astype(x.dtype)
    if x.dtype not in FLOATS:
        return x / y - excess
    near = (x - rest) / y - excess
    whole = fn.floor(near)
    whole = fn.where(near - whole > 0.5, whole + 1, whole)
    return fn.where(y.equal(0), x / y, fn.where(near.equal(0), fn.copysign(near, x / y), whole))


#: `x ** exponent`, for the exponents at which both NumPy and PyTorch avoid calling `pow`.
POWERS: dict[float, Body] = {
    -1: lambda x: 1 / x,
    0.5: fn.sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def exp2(x: Tensor) -> Tensor:
    return fn.power(x.like(2), x)


def logarithm(base: int) -> Body:
    """The logarithm to `base`. It is exact at powers of the base, so `floor(log2(x))` is right."""

    def body(x: Tensor) -> Tensor:
        if x.dtype in COMPLEXES:
            return fn.each_part(lambda part: part * (1 / math.log(base)), fn.log(x))
        near = fn.log(x) * (1 / math.log(base))
        shift = 1.5 / float(np.finfo(wide := widened(x.dtype)).eps)
        whole = (near.astype(wide) + shift - shift).astype(x.dtype)  # `rint` would lose the slope.
        exact = fn.power(x.like(base), whole).equal(x) & (abs(near - whole) < 1e-3)
        return fn.where(exact, whole, near)

    return body


def atan(x: Tensor) -> Tensor:
    if x.dtype in COMPLEXES:
        w = elementwise(ops.Atanh(), fn.from_parts(fn.imag(x), fn.real(x)))
        return fn.from_parts(fn.imag(w), fn.real(w))
    return elementwise(ops.Atan2(), x, 1)


def angle(x: Tensor) -> Tensor:
    return elementwise(ops.Atan2(), fn.imag(x), fn.real(x))


def cast_dropping_imag(x: Tensor, dtype: DType) -> Tensor:
    """A cast as users write it, which takes the real part of a complex number if it has to."""
    return (x if dtype == BOOL or dtype in COMPLEXES else fn.real(x)).astype(dtype)
