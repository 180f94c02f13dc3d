"""GGUF's block-quantized formats, decoded to float32 from rows of bytes that hold a block each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT16, FLOAT32, INT32, DType
from tenjit.frontends.shared.quantization import bit_fields

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: Twice the values of a 4-bit float.
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Blocks:
    """Reads the same bytes of every block. Positions and counts are in bytes."""

    rows: Tensor

    def number(self, start: int, dtype: DType = FLOAT16) -> Tensor:
        raw = self.rows.narrow(1, start, dtype.itemsize).astype(np.dtype(f"u{dtype.itemsize}"))
        places = raw.graph.constant(256 ** np.arange(dtype.itemsize), raw.dtype)
        word = fn.reduce(raw * places, "sum", [1], keepdims=True)
        return elementwise(ops.Bitcast(dtype), word).astype(FLOAT32)

    def signed(self, start: int, count: int) -> Tensor:
        return self.rows.narrow(1, start, count).astype(np.dtype(np.int8)).astype(INT32)

    def fields(self, start: int, count: int, bits: int = 8, run: int = 1) -> Tensor:
        return bit_fields(self.rows.narrow(1, start, count), bits, run).astype(INT32)


def _scaled(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    """Each of a block's scales and minima serves an equal share of its codes."""
    (blocks, length), shares = codes.shape, scales.shape[1]
    y = codes.astype(FLOAT32).reshape([blocks, shares, length // shares]) * scales.unsqueeze(2)
    return (y if minima is None else y + minima.unsqueeze(2)).reshape(codes.shape)


def _looked_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return fn.take(codes.graph.constant(table, FLOAT32), codes, 0)


def _five_bits(b: _Blocks, start: int) -> Tensor:
    return b.fields(start, 4, 1) * 16 + b.fields(start + 4, 16, 4, 16)


def _q2_k(b: _Blocks) -> Tensor:
    both = b.fields(0, 16, 4, 16)
    scales, minima = (_scaled(both.narrow(1, 16 * n, 16), b.number(80 + 2 * n)) for n in (0, 1))
    return _scaled(b.fields(16, 64, 2, 32), scales, -minima)


def _q3_k(b: _Blocks) -> Tensor:
    scales = _scaled(b.fields(96, 8, 4, 8) + b.fields(104, 4, 2, 4) * 16 - 32, b.number(108))
    return _scaled(b.fields(32, 64, 2, 32) + b.fields(0, 32, 1, 32) * 4 - 4, scales)


def _with_six_bit_scales(b: _Blocks, codes: Tensor) -> Tensor:
    def eight(n: int) -> Tensor:
        first, last = b.fields(4 + 4 * n, 4), b.fields(12, 4, 4, 4).narrow(1, 4 * n, 4)
        return _scaled(fn.concat([first & 63, first / 64 * 16 + last], 1), b.number(2 * n))

    return _scaled(codes, eight(0), -eight(1))


def _q6_k(b: _Blocks) -> Tensor:
    codes = b.fields(0, 128, 4, 64) + b.fields(128, 64, 2, 32) * 16 - 32
    return _scaled(codes, _scaled(b.signed(192, 16), b.number(208)))


def _iq4_xs(b: _Blocks) -> Tensor:
    scales = _scaled(b.fields(4, 4, 4) + b.fields(2, 2, 2) * 16 - 32, b.number(0))
    return _scaled(_looked_up(_NONLINEAR, b.fields(8, 128, 4, 16)), scales)


def _mxfp4(b: _Blocks) -> Tensor:
    scales = _looked_up([2.0 ** (exponent - 128) for exponent in range(256)], b.fields(0, 1))
    return _scaled(_looked_up(_FLOAT4, b.fields(1, 16, 4, 16)), scales)


@dataclass(frozen=True)
class Format:
    elements: int
    nbytes: int
    _decode: Callable[[_Blocks], Tensor]

    def decode(self, rows: Tensor) -> Tensor:
        """`uint8[blocks, nbytes]` to `float32[blocks, elements]`."""
        return self._decode(_Blocks(rows))


FORMATS = {
    "q4_0": Format(32, 18, lambda b: _scaled(b.fields(2, 16, 4, 16) - 8, b.number(0))),
    "q4_1": Format(32, 20, lambda b: _scaled(b.fields(4, 16, 4, 16), b.number(0), b.number(2))),
    "q5_0": Format(32, 22, lambda b: _scaled(_five_bits(b, 2) - 16, b.number(0))),
    "q5_1": Format(32, 24, lambda b: _scaled(_five_bits(b, 4), b.number(0), b.number(2))),
    "q8_0": Format(32, 34, lambda b: _scaled(b.signed(2, 32), b.number(0))),
    "q8_1": Format(32, 36, lambda b: _scaled(b.signed(4, 32), b.number(0))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda b: _with_six_bit_scales(b, b.fields(16, 128, 4, 32))),
    "q5_k": Format(
        256,
        176,
        lambda b: _with_six_bit_scales(b, b.fields(48, 128, 4, 32) + b.fields(16, 32, 1, 32) * 16),
    ),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda b: _scaled(b.signed(4, 256), b.number(0, FLOAT32))),
    "iq4_nl": Format(
        32, 18, lambda b: _scaled(_looked_up(_NONLINEAR, b.fields(2, 16, 4, 16)), b.number(0))
    ),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq2_0": Format(256, 66, lambda b: _scaled(b.fields(0, 64, 2, 32) - 1, b.number(64))),
    "mxfp4": Format(32, 17, _mxfp4),
    "q1_0": Format(128, 18, lambda b: _scaled(b.fields(2, 16, 1) * 2 - 1, b.number(0))),
    "q2_0": Format(64, 18, lambda b: _scaled(b.fields(2, 16, 2) - 1, b.number(0))),
}
