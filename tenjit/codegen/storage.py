"""How elements lie in memory. In registers a bool is one bit, and a half is a float32."""

import numpy as np

from tenjit.codegen.builder import Value, isnan, larger, select, smaller
from tenjit.dialect.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, DType
from tenjit.target import Processor

_UINT8, _UINT16, _UINT32 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32))
_EXPONENT = 0x7F80_0000  # Of a float32.


def storage_dtype(dtype: DType) -> DType:
    return _UINT8 if dtype == BOOL else _UINT16 if dtype in HALVES else dtype


def from_storage(raw: Value, dtype: DType, target: Processor) -> Value:
    if dtype == BFLOAT16:
        return (raw.astype(_UINT32) << 16).bitcast(FLOAT32)
    if dtype == FLOAT16:
        if target.converts_float16:
            return raw.bitcast(FLOAT16).astype(FLOAT32)
        return _from_float16(raw.astype(_UINT32))
    return raw.astype(dtype)


def to_storage(value: Value, dtype: DType, target: Processor) -> Value:
    """Halves round to nearest, ties to even."""
    if dtype == BFLOAT16:
        return _to_bfloat16(value).astype(_UINT16)
    if dtype == FLOAT16:
        if target.converts_float16:
            return value.astype(FLOAT16).bitcast(_UINT16)
        return _to_float16(value).astype(_UINT16)
    return value.astype(storage_dtype(dtype))


def rounded(value: Value, dtype: DType, target: Processor) -> Value:
    """The `dtype` nearest to `value`, as registers hold it."""
    if dtype not in HALVES:
        return value.astype(dtype)
    single = _round_to_odd(value) if value.dtype == FLOAT64 else value.astype(FLOAT32)
    return from_storage(to_storage(single, dtype, target), dtype, target)


def converted(raw: Value, stored: DType, dtype: DType, target: Processor) -> Value:
    """An element that lies in memory as `stored`, cast to `dtype`."""
    value = from_storage(raw, stored, target)
    return value if stored == dtype else rounded(value, dtype, target)


def _round_to_odd(x: Value) -> Value:
    """A float32 whose last bit records an inexact result, so that it can be rounded again."""
    nearest = x.astype(FLOAT32)
    back = nearest.astype(FLOAT64)
    truncated = nearest.bitcast(_UINT32) - (abs(back) > abs(x)).astype(_UINT32)
    return (truncated | back.ne(x).astype(_UINT32)).bitcast(FLOAT32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.bitcast(_UINT32)
    nearest = bits + 0x7FFF + ((bits >> 16) & 1)
    return select(isnan(x), bits | 0x40_0000, nearest) >> 16


def _from_float16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    # Multiplying corrects the exponent's bias and normalises subnormals.
    finite = ((magnitude << 13).bitcast(FLOAT32) * 2.0**112).bitcast(_UINT32)
    wide = select(magnitude >= 0x7C00, finite | _EXPONENT, finite)
    return (wide | ((bits ^ magnitude) << 16)).bitcast(FLOAT32)


def _to_float16(x: Value) -> Value:
    bits, magnitude = x.bitcast(_UINT32), smaller(abs(x), 2.0**16)
    binade = larger(magnitude, 2.0**-14).bitcast(_UINT32) & _EXPONENT
    # The last place of `anchor` is that of the result, so the addition does the rounding.
    anchor = binade + (13 << 23)
    significand = (anchor.bitcast(FLOAT32) + magnitude).bitcast(_UINT32) - anchor
    number = (binade >> 13) - ((127 - 14) << 10) + significand
    return select(isnan(x), ((bits >> 13) & 0x3FF) | 0x7E00, number) | ((bits >> 16) & 0x8000)
