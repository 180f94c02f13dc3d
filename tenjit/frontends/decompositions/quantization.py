"""Linear quantization, and the block-quantized formats of GGUF.

In linear quantization a real number is `(integer - zero) * scale`. For each GGUF format, this file
says where in the bytes of a block the codes and scales of `tenjit.dialect`'s planes lie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tenjit.dialect import Tensor, elementwise, ops, sliding
from tenjit.dialect import functions as fn
from tenjit.dialect.quantized import scaled
from tenjit.dialect.sliding import WindowAxis
from tenjit.dialect.types import FLOAT16, FLOAT32, INT8, INT32, INTEGERS, DType, widened
from tenjit.frontends.decompositions import expect

UINT8: DType = np.dtype(np.uint8)
#: A zero point. None means 0.
Zero: TypeAlias = Tensor | None


def centred(x: Tensor, zero: Zero) -> Tensor:
    """`x - zero` in int32. `zero` broadcasts to `x`."""
    wide = x.astype(INT32)
    return wide if zero is None else wide - zero.astype(INT32).broadcast_to(x.shape)


def saturate(x: Tensor, zero: Tensor) -> Tensor:
    """Quantize: round `x` to even, add `zero`, and clamp to its type. NaN gives the minimum."""
    expect(zero.dtype in INTEGERS, f"an integer zero point, got {zero.type}")
    limits = np.iinfo(zero.dtype)
    moved = elementwise(ops.Round(), x.astype(widened(x.dtype)))
    moved = moved + zero.astype(moved.dtype)
    inside = fn.where(moved > limits.min, fn.minimum(moved, limits.max), limits.min)
    return inside.astype(zero.dtype)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in uint8, with the scale and the zero point that just span its values and 0."""
    low = fn.minimum(fn.reduce(x, "min", range(x.rank)), 0)
    span = fn.maximum(fn.reduce(x, "max", range(x.rank)), 0) - low
    scale = fn.where(span.equal(0), 1, span / 255)
    zero = saturate(-low / scale, x.graph.constant(0, UINT8))
    return saturate(x / scale, zero), scale, zero


def integer_matmul(a: Tensor, b: Tensor, a_zero: Zero, b_zero: Zero) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` of 8-bit operands, exact in int32."""
    return fn.matmul(centred(a, a_zero), centred(b, b_zero))


def integer_conv(
    x: Tensor, w: Tensor, x_zero: Zero, w_zero: Zero, axes: Sequence[WindowAxis], groups: int
) -> Tensor:
    """Convolve `x - x_zero` by `w - w_zero`, in int32. The padding stands for `x_zero`."""
    return sliding.conv(centred(x, x_zero), centred(w, w_zero), axes, groups)


def bit_fields(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """Unpack the bytes along the last axis into fields of `bits` bits, one in each byte.

    The bytes are taken in groups of `run`. A group gives the lowest field of each of its bytes,
    then the next field of each, and so on.
    """
    *lead, count = packed.shape
    shifts = packed.graph.constant(np.arange(0, 8, bits).reshape(-1, 1), UINT8)
    fields = elementwise(ops.ShiftRight(), packed.reshape([*lead, count // run, 1, run]), shifts)
    return (fields & (1 << bits) - 1).reshape([*lead, count * (8 // bits)])


# GGUF's block formats


#: The codes, a byte each, and the other planes, by name.
Parts: TypeAlias = dict[str, Tensor]

#: The values of the 4-bit codes of IQ4_NL and IQ4_XS.
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: Twice the values of a 4-bit float.
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Blocks:
    """A `uint8[blocks, nbytes]` tensor, whose methods read the same bytes of every block."""

    rows: Tensor

    def number(self, start: int, dtype: DType = FLOAT16) -> Tensor:
        """The little-endian scalar at the byte `start`."""
        unsigned = np.dtype(f"u{dtype.itemsize}")
        raw = self.bytes(start, 1).astype(unsigned)
        for place in range(1, dtype.itemsize):
            raw |= self.bytes(start + place, 1).astype(unsigned) * 256**place
        return elementwise(ops.Bitcast(dtype), raw)

    def bytes(self, start: int, count: int) -> Tensor:
        return self.rows.narrow(1, start, count)

    def fields(self, start: int, count: int, bits: int, run: int = 1) -> Tensor:
        return bit_fields(self.bytes(start, count), bits, run)

    def nibbles(self, start: int, count: int = 16) -> Tensor:
        return self.fields(start, count, 4, 16)

    def five_bits(self, start: int) -> Tensor:
        """32 codes of 5 bits: four bytes of top bits, followed by 16 bytes of nibbles."""
        return self.fields(start, 4, 1) * 16 + self.nibbles(start + 4)


@dataclass(frozen=True)
class BlockFormat:
    """A GGUF type, which stores blocks of `elements` numbers in `nbytes` bytes each."""

    elements: int
    nbytes: int
    #: The width of a code, and the code that stands for 0.
    bits: int
    zero: int
    _parts: Callable[[_Blocks], Parts]

    def parts(self, rows: Tensor) -> Parts:
        """Unpack `uint8[blocks, nbytes]` into codes and scales, each with a row for each block."""
        return self._parts(_Blocks(rows))

    def decode(self, rows: Tensor) -> Tensor:
        """`uint8[blocks, nbytes]` to `float32[blocks, elements]`."""
        return scaled(zero=self.zero, **self.parts(rows))


def _lookup(table: Sequence[int], zero: int, indices: Tensor) -> Tensor:
    """The codes of a non-linear format: each entry of `table`, plus `zero` to make it unsigned."""
    return fn.take(indices.graph.constant(np.add(table, zero), indices.dtype), indices, 0)


def _parts(codes: Tensor, scales: Tensor, **finer: Tensor) -> Parts:
    return {"codes": codes, "scales": scales, **finer}


def _two_levels(b: _Blocks, codes: Tensor, start: int, scales: Tensor, minima: Tensor) -> Parts:
    """The parts of a K-quant, whose sub-blocks have integer scales and minima of their own."""
    finer = {"subscales": scales, "offsets": -b.number(start + 2), "suboffsets": minima}
    return _parts(codes, b.number(start), **finer)


def _q2_k(b: _Blocks) -> Parts:
    both = b.nibbles(0)
    scales, minima = both.narrow(1, 0, 16), both.narrow(1, 16, 16)
    return _two_levels(b, b.fields(16, 64, 2, 32), 80, scales, minima)


def _q3_k(b: _Blocks) -> Parts:
    subscales = (b.fields(96, 8, 4, 8) + b.fields(104, 4, 2, 4) * 16).astype(INT8) - 32
    codes = b.fields(32, 64, 2, 32) + b.fields(0, 32, 1, 32) * 4
    return _parts(codes, b.number(108), subscales=subscales)


def _six_bit_scales(b: _Blocks, codes: Tensor) -> Parts:
    def eight(n: int) -> Tensor:
        first, last = b.bytes(4 + 4 * n, 4), b.fields(12, 4, 4, 4).narrow(1, 4 * n, 4)
        return fn.concat([first & 63, first / 64 * 16 + last], 1)

    return _two_levels(b, codes, 0, eight(0), eight(1))


def _q5_k(b: _Blocks) -> Parts:
    return _six_bit_scales(b, b.fields(48, 128, 4, 32) + b.fields(16, 32, 1, 32) * 16)


def _q6_k(b: _Blocks) -> Parts:
    codes = b.fields(0, 128, 4, 64) + b.fields(128, 64, 2, 32) * 16
    return _parts(codes, b.number(208), subscales=b.bytes(192, 16).astype(INT8))


def _iq4_xs(b: _Blocks) -> Parts:
    subscales = (b.fields(4, 4, 4) + b.fields(2, 2, 2) * 16).astype(INT8) - 32
    return _parts(_lookup(_NONLINEAR, 128, b.nibbles(8, 128)), b.number(0), subscales=subscales)


def _mxfp4(b: _Blocks) -> Parts:
    powers = b.rows.graph.constant([2.0 ** (exponent - 128) for exponent in range(256)], FLOAT32)
    return _parts(_lookup(_FLOAT4, 12, b.nibbles(1)), fn.take(powers, b.bytes(0, 1), 0))


FORMATS = {
    "q4_0": BlockFormat(32, 18, 4, 8, lambda b: _parts(b.nibbles(2), b.number(0))),
    "q4_1": BlockFormat(
        32, 20, 4, 0, lambda b: _parts(b.nibbles(4), b.number(0), offsets=b.number(2))
    ),
    "q5_0": BlockFormat(32, 22, 5, 16, lambda b: _parts(b.five_bits(2), b.number(0))),
    "q5_1": BlockFormat(
        32, 24, 5, 0, lambda b: _parts(b.five_bits(4), b.number(0), offsets=b.number(2))
    ),
    "q8_0": BlockFormat(32, 34, 8, 128, lambda b: _parts(b.bytes(2, 32) ^ 128, b.number(0))),
    "q8_1": BlockFormat(32, 36, 8, 128, lambda b: _parts(b.bytes(4, 32) ^ 128, b.number(0))),
    "q2_k": BlockFormat(256, 84, 2, 0, _q2_k),
    "q3_k": BlockFormat(256, 110, 3, 4, _q3_k),
    "q4_k": BlockFormat(256, 144, 4, 0, lambda b: _six_bit_scales(b, b.fields(16, 128, 4, 32))),
    "q5_k": BlockFormat(256, 176, 5, 0, _q5_k),
    "q6_k": BlockFormat(256, 210, 6, 32, _q6_k),
    "q8_k": BlockFormat(
        256, 292, 8, 128, lambda b: _parts(b.bytes(4, 256) ^ 128, b.number(0, FLOAT32))
    ),
    "iq4_nl": BlockFormat(
        32, 18, 8, 128, lambda b: _parts(_lookup(_NONLINEAR, 128, b.nibbles(2)), b.number(0))
    ),
    "iq4_xs": BlockFormat(256, 136, 8, 128, _iq4_xs),
    "tq2_0": BlockFormat(256, 66, 2, 1, lambda b: _parts(b.fields(0, 64, 2, 32), b.number(64))),
    "mxfp4": BlockFormat(32, 17, 5, 12, _mxfp4),
    "q1_0": BlockFormat(128, 18, 2, 1, lambda b: _parts(b.fields(2, 16, 1) * 2, b.number(0))),
    "q2_0": BlockFormat(64, 18, 2, 1, lambda b: _parts(b.fields(2, 16, 2), b.number(0))),
}
