"""The code for each element-wise op, and for conversions between memory and registers.

The same code serves scalars and vectors. Some types have two forms. A bool is a byte in memory and
an `i1` in registers. A half (float16 or bfloat16) is a uint16 in memory and a float32 in registers,
which is rounded to the half's precision after each op.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen import math
from tenjit.codegen.builder import Value
from tenjit.dialect import composites, ops
from tenjit.dialect.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INT64,
    INTEGERS,
    SIGNED,
    DType,
)
from tenjit.target import Gpu, Processor


def lower(
    op: ops.Elementwise,
    operands: Sequence[Value],
    operand_dtypes: Sequence[DType],
    dtype: DType,
    target: Processor,
) -> Value:
    """Emit `op`. The operands and the result are in their register form."""
    if isinstance(op, ops.Bitcast):
        raw = stored(operands[0], operand_dtypes[0], target)
        return from_storage(raw.bitcast(storage_dtype(dtype)), dtype, target)
    if isinstance(op, ops.Cast):
        if operand_dtypes[0] in FLOATS and dtype in INTEGERS:
            return _truncate(operands[0], dtype)
        if op.flush and dtype == BFLOAT16 and operands[0].dtype == FLOAT32:
            return from_storage(to_flushed_bfloat16(operands[0], target), dtype, target)
        return rounded(operands[0], dtype, target)
    result = BODIES[type(op)](*operands, **vars(op))
    return result if isinstance(op, _EXACT) else rounded(result, dtype, target)


def _truncate(x: Value, dtype: DType) -> Value:
    """Convert a float to an integer. It goes through int32 or int64, as only those conversions
    overflow the same way in scalars and in vectors."""
    if dtype != np.uint64:
        return x.astype(INT32 if np.can_cast(dtype, INT32) else INT64).astype(dtype)
    wrapped = b.select(x < 2.0**63, x, x - 2.0**64)
    return wrapped.astype(INT64).astype(dtype)


def _extreme(pick: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """A maximum or minimum that propagates NaN. `pick` already does so for its second operand, and
    a constant goes first so that its test folds away."""
    if x.dtype not in FLOATS:
        return pick(x, y)
    first, second = (y, x) if b.is_constant(y) else (x, y)
    return b.select(b.isnan(first), first, pick(first, second))


def _safe_divisor(divisor: Value) -> Value:
    """An integer divisor, with 1 in place of the values that can trap: 0 and -1."""
    traps = divisor.eq(0) | divisor.eq(-1) if divisor.dtype in SIGNED else divisor.eq(0)
    return b.select(traps, 1, divisor)


def _divide(x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        return x / y
    divisor = _safe_divisor(y)
    return b.select(divisor.eq(y), x / divisor, x * y)


def _remainder(x: Value, y: Value) -> Value:
    return math.remainder(x, y) if x.dtype in FLOATS else x % _safe_divisor(y)


def _shift(shift: Callable[[Value, b.Number], Value], x: Value, count: Value) -> Value:
    """A shift that is defined for every count: one out of range shifts all the bits out."""
    last = 8 * x.dtype.itemsize - 1
    return b.select((count & last).eq(count), shift(x, count & last), shift(shift(x, last), 1))


def _scale_bias(x: Value, scale: float, bias: float) -> Value:
    """`x * scale + bias`: one FMA, or less where a coefficient is trivial."""
    has_bias = bias != 0 or not np.signbit(bias)
    if scale == 1:
        return x + bias if has_bias else x
    if scale == -1:
        return bias - x if has_bias else -x
    return b.fma(x, scale, bias) if has_bias else x * scale


#: The body of each op. It takes the op's operands, then its attributes by name.
BODIES: dict[type[ops.Elementwise], Callable[..., Value]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: _divide,
    ops.Rem: _remainder,
    ops.Max: partial(_extreme, b.larger),
    ops.Min: partial(_extreme, b.smaller),
    ops.Neg: operator.neg,
    ops.Abs: abs,
    ops.And: operator.and_,
    ops.Or: operator.or_,
    ops.Xor: operator.xor,
    ops.ShiftLeft: partial(_shift, operator.lshift),
    ops.ShiftRight: partial(_shift, operator.rshift),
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

#: The ops whose result for halves is already a half, and needs no rounding.
_EXACT = (ops.Rem, ops.Max, ops.Min, ops.Neg, ops.Abs, ops.Select, ops.Copy, ops.Floor, ops.Round)


# Memory form and register form

_UINT8, _UINT16, _UINT32 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32))
_EXPONENT = 0x7F80_0000  # Of a float32.


def storage_dtype(dtype: DType) -> DType:
    """The type of an element of `dtype` in memory."""
    return _UINT8 if dtype == BOOL else _UINT16 if dtype in HALVES else dtype


def from_storage(raw: Value, dtype: DType, target: Processor) -> Value:
    """Convert an element from its memory form to its register form."""
    if dtype == BFLOAT16:
        return (raw.astype(_UINT32) << 16).bitcast(FLOAT32)
    if dtype == FLOAT16:
        if target.converts_float16:
            return raw.bitcast(FLOAT16).astype(FLOAT32)
        return _from_float16(raw.astype(_UINT32))
    return raw.astype(dtype)


def to_storage(value: Value, dtype: DType, target: Processor) -> Value:
    """Convert an element to its memory form. Halves round to nearest, ties to even."""
    if dtype == BFLOAT16:
        if isinstance(target, Gpu):
            return _truncf_to_bfloat16(value)
        return _to_bfloat16(value).astype(_UINT16)
    if dtype == FLOAT16:
        if target.converts_float16:
            return value.astype(FLOAT16).bitcast(_UINT16)
        return _to_float16(value).astype(_UINT16)
    return value.astype(storage_dtype(dtype))


def stored(value: Value, dtype: DType, target: Processor) -> Value:
    """`to_storage` for a value in its register form, which needs no rounding."""
    if dtype == BFLOAT16:
        return (value.bitcast(_UINT32) >> 16).astype(_UINT16)
    return to_storage(value, dtype, target)


def to_flushed_bfloat16(x: Value, target: Processor) -> Value:
    """`to_storage` for bfloat16, by the CPU's instruction, if any, which flushes subnormals."""
    return _truncf_to_bfloat16(x) if target.converts_bfloat16 else to_storage(x, BFLOAT16, target)


def _truncf_to_bfloat16(x: Value) -> Value:
    type = "bf16" if x.lanes == 1 else f"vector<{x.lanes}xbf16>"
    narrow = b.create("llvm.fptrunc", [b.named_type(type)], [x.ssa]).result
    return b.emit("llvm.bitcast", [narrow], _UINT16, x.lanes)


def rounded(value: Value, dtype: DType, target: Processor) -> Value:
    """The `dtype` nearest to `value`, in its register form."""
    if dtype not in HALVES:
        return value.astype(dtype)
    single = _round_to_odd(value) if value.dtype == FLOAT64 else value.astype(FLOAT32)
    return from_storage(to_storage(single, dtype, target), dtype, target)


def converted(raw: Value, stored: DType, dtype: DType, target: Processor) -> Value:
    """Cast an element that was loaded as `stored` to the register form of `dtype`."""
    value = from_storage(raw, stored, target)
    return value if stored == dtype else rounded(value, dtype, target)


def _round_to_odd(x: Value) -> Value:
    """Narrow a float64 to a float32 whose last bit is set if the result is inexact. Rounding that
    to a half then gives the same as rounding the float64 directly."""
    nearest = x.astype(FLOAT32)
    back = nearest.astype(FLOAT64)
    truncated = nearest.bitcast(_UINT32) - (abs(back) > abs(x)).astype(_UINT32)
    return (truncated | back.ne(x).astype(_UINT32)).bitcast(FLOAT32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.bitcast(_UINT32)
    nearest = bits + 0x7FFF + ((bits >> 16) & 1)
    return b.select(b.isnan(x), bits | 0x40_0000, nearest) >> 16


def _from_float16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    # Multiplying corrects the exponent's bias and normalises subnormals.
    finite = ((magnitude << 13).bitcast(FLOAT32) * 2.0**112).bitcast(_UINT32)
    wide = b.select(magnitude >= 0x7C00, finite | _EXPONENT, finite)
    return (wide | ((bits ^ magnitude) << 16)).bitcast(FLOAT32)


def _to_float16(x: Value) -> Value:
    bits, magnitude = x.bitcast(_UINT32), b.smaller(abs(x), 2.0**16)
    binade = b.larger(magnitude, 2.0**-14).bitcast(_UINT32) & _EXPONENT
    # The last place of `magic` is that of the result, so the addition does the rounding.
    magic = binade + (13 << 23)
    significand = (magic.bitcast(FLOAT32) + magnitude).bitcast(_UINT32) - magic
    number = (binade >> 13) - ((127 - 14) << 10) + significand
    return b.select(b.isnan(x), ((bits >> 13) & 0x3FF) | 0x7E00, number) | ((bits >> 16) & 0x8000)
