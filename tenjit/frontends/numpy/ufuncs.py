"""NumPy's ufuncs. NumPy picks the types of the loop, and a table here gives its body."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOATS, INT64, UNSIGNED, DType, widened
from tenjit.frontends.numpy.conversion import FUNCTIONS, as_array, as_tensor, example, implements
from tenjit.frontends.numpy.values import Traced

Body = Callable[..., Tensor]

_UINT64 = np.dtype(np.uint64)


def _primitive(op: ops.Elementwise) -> Body:
    return partial(elementwise, op)


def _by_type(floats: Body, others: Body) -> Body:
    return lambda x, *rest: (floats if x.dtype in FLOATS else others)(x, *rest)


def _or_for_bools(numbers: Body, bools: Body) -> Body:
    return lambda x, *rest: (bools if x.dtype == BOOL else numbers)(x, *rest)


def _same(x: Tensor) -> Tensor:
    return x


def _everywhere(value: bool) -> Body:
    return lambda x: x.graph.constant(value).broadcast_to(x.shape)


def _signbit(x: Tensor) -> Tensor:
    return elementwise(ops.Bitcast(np.dtype(f"i{x.dtype.itemsize}")), x) < 0


def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return fn.where(_signbit(y), -abs(x), abs(x))


def _rounds_up(remainder: Tensor, y: Tensor) -> Tensor:
    """Whether the quotient that is rounded toward zero lies above the exact one."""
    return ~remainder.equal(0) & ((remainder < 0) ^ (y < 0))


def _floor_divide_integers(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.dtype in UNSIGNED else x / y - _rounds_up(fn.rem(x, y), y).astype(x.dtype)


def _floor_divide_floats(x: Tensor, y: Tensor) -> Tensor:
    """`floor(x / y)` would be one too large where the quotient rounds up to a whole number."""
    remainder = fn.rem(x, y)
    near = (x - remainder) / y - _rounds_up(remainder, y).astype(x.dtype)
    whole = fn.floor(near)
    whole = fn.where(near - whole > 0.5, whole + 1, whole)
    return fn.where(y.equal(0), x / y, fn.where(near.equal(0), _copysign(near, x / y), whole))


def _remainder_floats(x: Tensor, y: Tensor) -> Tensor:
    remainder = fn.modulo(x, y)
    return fn.where(remainder.equal(0), _copysign(remainder, y), remainder)


_POWERS: dict[float, Body] = {
    -1: lambda x: 1 / x,
    0.5: fn.sqrt,
    1: _same,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _power_floats(x: Tensor, y: Tensor) -> Tensor:
    return _POWERS[y.scalar](x) if not y.rank and y.scalar in _POWERS else fn.power(x, y)


def _power_integers(x: Tensor, y: Tensor) -> Tensor:
    if (known := y.constant) is not None:
        if (known < 0).any():
            raise ValueError("Integers to negative integer powers are not allowed.")
    elif y.dtype not in UNSIGNED:
        # A negative power must fail the call, and an index check is what a kernel can fail.
        y = y + fn.check_index(fn.where(y < 0, 1, y.like(0)), 1).astype(y.dtype)
    return fn.power(x, y)


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = fn.maximum(abs(x), abs(y)), fn.minimum(abs(x), abs(y))
    ratio = fn.where(large.equal(0), 0, small / large)
    infinite = abs(x).equal(math.inf) | abs(y).equal(math.inf)
    return fn.where(infinite, math.inf, large * fn.sqrt(1 + ratio * ratio))


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = fn.where(x.equal(y), 0, abs(x - y))  # Equal infinities have no gap either.
    return fn.maximum(x, y) + fn.log1p(fn.exp(-gap))


def _logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    gap = fn.where(x.equal(y), 0, abs(x - y))
    return fn.maximum(x, y) + fn.log1p(fn.power(x.like(2), -gap)) * (1 / math.log(2))


def _trunc(x: Tensor) -> Tensor:
    return fn.where(x < 0, fn.ceil(x), fn.floor(x))


def _ignoring_nan(pick: Body) -> Body:
    return _by_type(
        lambda x, y: fn.where(fn.isnan(x), y, fn.where(fn.isnan(y), x, pick(x, y))), pick
    )


def _logical(combine: Body) -> Body:
    return lambda *operands: combine(*(x.astype(BOOL) for x in operands))


def _logarithm(base: int) -> Body:
    def body(x: Tensor) -> Tensor:
        """Exact at powers of the base, so that `floor(log2(x))` can be trusted."""
        near = fn.log(x) * (1 / math.log(base))
        whole = elementwise(ops.Round(), near)
        exact = fn.power(x.like(base), whole).equal(x) & (abs(near - whole) < 1e-3)
        return fn.where(exact, whole, near)

    return body


_COMPARISONS: dict[np.ufunc, Body] = {
    np.equal: Tensor.equal,
    np.not_equal: lambda x, y: ~x.equal(y),
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}

_BODIES: dict[np.ufunc, Body] = {
    **_COMPARISONS,
    np.add: _or_for_bools(operator.add, operator.or_),
    np.subtract: operator.sub,
    np.multiply: _or_for_bools(operator.mul, operator.and_),
    np.divide: operator.truediv,
    np.floor_divide: _by_type(_floor_divide_floats, _floor_divide_integers),
    np.remainder: _by_type(_remainder_floats, fn.modulo),
    np.fmod: fn.rem,
    np.power: _by_type(_power_floats, _power_integers),
    np.float_power: _power_floats,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.matmul: fn.matmul,
    np.negative: operator.neg,
    np.positive: _same,
    np.conjugate: _same,
    np.absolute: _or_for_bools(abs, _same),
    np.fabs: abs,
    np.sign: fn.sign,
    np.signbit: _signbit,
    np.copysign: _copysign,
    np.heaviside: lambda x, y: fn.where(x.equal(0), y, fn.maximum(fn.sign(x), 0)),
    np.maximum: fn.maximum,
    np.minimum: fn.minimum,
    np.fmax: _ignoring_nan(fn.maximum),
    np.fmin: _ignoring_nan(fn.minimum),
    np.floor: _by_type(fn.floor, _same),
    np.ceil: _by_type(fn.ceil, _same),
    np.trunc: _by_type(_trunc, _same),
    np.rint: _primitive(ops.Round()),
    np.isnan: _by_type(fn.isnan, _everywhere(False)),
    np.isinf: _by_type(lambda x: abs(x).equal(math.inf), _everywhere(False)),
    np.isfinite: _by_type(lambda x: abs(x) < math.inf, _everywhere(True)),
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.left_shift: _primitive(ops.ShiftLeft()),
    np.right_shift: _primitive(ops.ShiftRight()),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_xor: _logical(operator.xor),
    np.logical_not: _logical(operator.invert),
    np.sqrt: fn.sqrt,
    np.cbrt: _primitive(ops.Cbrt()),
    np.hypot: _hypot,
    np.exp: fn.exp,
    np.exp2: lambda x: fn.power(x.like(2), x),
    np.expm1: _primitive(ops.Expm1()),
    np.log: fn.log,
    np.log2: _logarithm(2),
    np.log10: _logarithm(10),
    np.log1p: fn.log1p,
    np.logaddexp: _logaddexp,
    np.logaddexp2: _logaddexp2,
    np.sin: _primitive(ops.Sin()),
    np.cos: _primitive(ops.Cos()),
    np.tan: _primitive(ops.Tan()),
    np.arcsin: _primitive(ops.Asin()),
    np.arccos: _primitive(ops.Acos()),
    np.arctan: lambda x: elementwise(ops.Atan2(), x, 1),
    np.arctan2: _primitive(ops.Atan2()),
    np.sinh: _primitive(ops.Sinh()),
    np.cosh: _primitive(ops.Cosh()),
    np.tanh: fn.tanh,
    np.arcsinh: _primitive(ops.Asinh()),
    np.arccosh: _primitive(ops.Acosh()),
    np.arctanh: _primitive(ops.Atanh()),
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: x * (180 / math.pi)),
}


def _loop_operand(value: Any) -> Any:
    """`value` as `resolve_dtypes` wants it: a dtype, or `int` or `float` if it is weakly typed."""
    sample = example(value)
    if isinstance(sample, bool):
        return BOOL
    return sample if isinstance(sample, np.dtype) else int if isinstance(sample, int) else float


def _is_integer(operand: Any) -> bool:
    return operand is int or (operand is not float and operand.kind in "iu")


def _compare_integers(ufunc: np.ufunc, values: tuple[Any, ...]) -> Tensor:
    """NumPy compares integers exactly, even when no type holds both."""
    for side, value in enumerate(values):
        other = _loop_operand(values[1 - side])
        if isinstance(value, int):
            dtype: DType = INT64 if other is int else other
            if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                return _BODIES[ufunc](*(as_tensor(v, dtype) for v in values))
            sign = 1 if value > 0 else -1
            outcome = ufunc(0, sign) if side else ufunc(sign, 0)
            return _everywhere(outcome)(as_tensor(values[1 - side]))
    x, y = map(as_tensor, values)
    if (common := np.result_type(x.dtype, y.dtype)) not in FLOATS:
        return _BODIES[ufunc](x.astype(common), y.astype(common))
    signed, outcome = (y, ufunc(0, -1)) if x.dtype == _UINT64 else (x, ufunc(-1, 0))
    return fn.where(signed < 0, outcome, _BODIES[ufunc](x.astype(_UINT64), y.astype(_UINT64)))


def _apply(ufunc: np.ufunc, *values: Any, dtype: Any = None, casting: Any = "same_kind") -> Traced:
    operands = tuple(map(_loop_operand, values))
    if ufunc in _COMPARISONS and all(map(_is_integer, operands)):
        return Traced.result(_compare_integers(ufunc, values))
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    *loop, result = ufunc.resolve_dtypes((*operands, None), signature=signature, casting=casting)
    tensors = [as_tensor(value, type) for value, type in zip(values, loop)]
    if ufunc is not np.matmul:  # Like NumPy, round halves once, at the end of the body.
        tensors = [_widen(tensor) for tensor in tensors]
    return Traced.result(_BODIES[ufunc](*tensors).astype(result))


def _widen(x: Tensor) -> Tensor:
    if x.dtype != widened(x.dtype) and not x.rank and x.scalar is not None:
        return x.graph.constant(x.scalar, widened(x.dtype))
    return x.astype(widened(x.dtype))


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Traced:
    x, y = as_tensor(a), as_tensor(b)
    columns = x.unsqueeze(*range(x.rank, x.rank + y.rank))
    return _apply(ufunc, Traced.owning(columns), Traced.owning(y))


@implements(np.modf)
def modf(x: Any) -> tuple[Any, Any]:
    x = as_array(x)
    x = x.astype(np.modf.resolve_dtypes((x.dtype, None, None))[0])
    whole = np.trunc(x)
    return np.copysign(np.where(np.isinf(x), 0, x - whole), x), whole


FUNCTIONS.update({ufunc: partial(_apply, ufunc) for ufunc in _BODIES})
FUNCTIONS.update({ufunc.outer: partial(_outer, ufunc) for ufunc in _BODIES if ufunc.nin == 2})
FUNCTIONS[np.divmod] = lambda x, y: (_apply(np.floor_divide, x, y), _apply(np.remainder, x, y))
