"""The body of each element-wise op, on scalars and vectors alike."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen import math, storage
from tenjit.codegen.builder import Value
from tenjit.dialect import composites, ops
from tenjit.dialect.types import FLOATS, INT32, INT64, INTEGERS, SIGNED, DType
from tenjit.target import Processor


def lower(
    op: ops.Elementwise,
    operands: Sequence[Value],
    operand_dtypes: Sequence[DType],
    dtype: DType,
    target: Processor,
) -> Value:
    """Compute `op`. Operands and result are as `storage` holds them in registers."""
    if isinstance(op, ops.Bitcast):
        raw = storage.to_storage(operands[0], operand_dtypes[0], target)
        return storage.from_storage(raw.bitcast(storage.storage_dtype(dtype)), dtype, target)
    if isinstance(op, ops.Cast):
        if operand_dtypes[0] in FLOATS and dtype in INTEGERS:
            return _truncate(operands[0], dtype)
        return storage.rounded(operands[0], dtype, target)
    result = BODIES[type(op)](*operands, **vars(op))
    return result if isinstance(op, _EXACT) else storage.rounded(result, dtype, target)


def _truncate(x: Value, dtype: DType) -> Value:
    """Only conversions to int32 and int64 overflow the same way in scalars and in vectors."""
    if dtype != np.uint64:
        return x.astype(INT32 if np.can_cast(dtype, INT32) else INT64).astype(dtype)
    wrapped = b.select(x < 2.0**63, x, x - 2.0**64)
    return wrapped.astype(INT64).astype(dtype)


def maximum(x: Value, y: Value) -> Value:
    return _extreme(b.larger, x, y)


def minimum(x: Value, y: Value) -> Value:
    return _extreme(b.smaller, x, y)


def _extreme(pick: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """`pick` passes on a NaN in its second operand. The test of a constant first one folds away."""
    if x.dtype not in FLOATS:
        return pick(x, y)
    first, second = (y, x) if b.is_constant(y) else (x, y)
    return b.select(b.isnan(first), first, pick(first, second))


def _harmless(divisor: Value) -> Value:
    """An integer divisor, with 1 in place of those that can trap: 0 and -1."""
    traps = divisor.eq(0) | divisor.eq(-1) if divisor.dtype in SIGNED else divisor.eq(0)
    return b.select(traps, 1, divisor)


def _divide(x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        return x / y
    divisor = _harmless(y)
    return b.select(divisor.eq(y), x / divisor, x * y)


def _remainder(x: Value, y: Value) -> Value:
    return math.remainder(x, y) if x.dtype in FLOATS else x % _harmless(y)


def _shift(shift: Callable[[Value, b.Number], Value], x: Value, count: Value) -> Value:
    last = 8 * x.dtype.itemsize - 1
    return b.select((count & last).eq(count), shift(x, count & last), shift(shift(x, last), 1))


def _scale_bias(x: Value, scale: float, bias: float) -> Value:
    if bias == 0 and np.signbit(bias):
        return x if scale == 1 else -x if scale == -1 else x * scale
    return x + bias if scale == 1 else bias - x if scale == -1 else b.fma(x, scale, bias)


#: Each takes the op's operands, then its attributes by name.
BODIES: dict[type[ops.Elementwise], Callable[..., Value]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: _divide,
    ops.Rem: _remainder,
    ops.Max: maximum,
    ops.Min: minimum,
    ops.Neg: operator.neg,
    ops.Abs: abs,
    ops.And: operator.and_,
    ops.Or: operator.or_,
    ops.Xor: operator.xor,
    ops.ShiftLeft: lambda x, y: _shift(operator.lshift, x, y),
    ops.ShiftRight: lambda x, y: _shift(operator.rshift, x, y),
    ops.Equal: Value.eq,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
    ops.Select: b.select,
    ops.Copy: lambda x: x,
    ops.Floor: b.floor,
    ops.Round: b.rint,
    ops.Sqrt: b.sqrt,
    ops.Cbrt: math.cbrt,
    ops.Pow: math.power,
    ops.Exp: math.exp,
    ops.Expm1: math.expm1,
    ops.Log: math.log,
    ops.Log1p: math.log1p,
    ops.Sigmoid: math.sigmoid,
    ops.Erf: math.erf,
    ops.Sin: math.sin,
    ops.Cos: math.cos,
    ops.Tan: math.tan,
    ops.Asin: math.asin,
    ops.Acos: math.acos,
    ops.Atan2: math.atan2,
    ops.Sinh: math.sinh,
    ops.Cosh: math.cosh,
    ops.Tanh: math.tanh,
    ops.Asinh: math.asinh,
    ops.Acosh: math.acosh,
    ops.Atanh: math.atanh,
    composites.ScaleBias: _scale_bias,
    composites.Gelu: math.gelu,
}

#: Given halves, these give a half without rounding.
_EXACT = (ops.Rem, ops.Max, ops.Min, ops.Neg, ops.Abs, ops.Select, ops.Copy, ops.Floor, ops.Round)
