"""Rows of float32 that are rounded to bytes at run time, for `precision="int8"`.

A *scaled row* is K codes of one byte, and then one float32 scale. Element k stands for
`(code[k] - 128) * scale`. The codes are unsigned because that is what a CPU multiplies by int8.

A few large elements would leave the others few levels. So runs of the row are first multiplied by a
Hadamard matrix H, which spreads each element over its run. As `H @ H` is a multiple of the
identity, a product is unchanged if its weights are rotated too.
"""

import numpy as np

from tenjit.dialect import ops
from tenjit.dialect.types import FLOAT32, UINT8, Array, TensorType

ZERO_POINT, LEVELS = 128, 127
#: The least magnitude that takes the code `LEVELS`. The scale of a smaller one would be subnormal.
LEAST_PEAK = 2.0**-119


class QuantizeRows(ops.Op):
    """The scaled rows of `hadamard(x * factors, rotation)`, each padded with zeros to `width`.

    The scale of a row that is not finite is NaN, and its codes are 0.
    """

    rotation: int
    width: int
    operands = ("x", "factors")
    derivatives = ()

    def infer(self, x: TensorType, factors: TensorType) -> TensorType:
        fits = x.dtype == FLOAT32 and x.rank and factors == TensorType(x.shape[-1:], FLOAT32)
        self.check(fits, "rows of float32, and a factor for each column", x, factors)
        depth, rotation = x.shape[-1], self.rotation
        self.check(rotation in (16, 32, 64), "a rotation of 16, 32 or 64")
        self.check(isinstance(depth, int) and depth % rotation == 0, "whole runs", x)
        self.check(self.width - depth in range(4, 65, 4), "1 to 16 words after the codes", x)
        return TensorType((*x.shape[:-1], self.width), UINT8)

    def evaluate(self, x: Array, factors: Array) -> Array:
        rotated, depth = hadamard(x * factors, self.rotation), x.shape[-1]
        peak = np.maximum(abs(rotated).max(-1, keepdims=True), np.float32(LEAST_PEAK))
        finite = np.isfinite(peak)
        rows = np.zeros((*x.shape[:-1], self.width), UINT8)
        rows[..., :depth] = np.where(finite, np.rint(rotated * (LEVELS / peak)) + ZERO_POINT, 0)
        scales = np.where(finite, peak * np.float32(1 / LEVELS), np.float32(np.nan))
        rows[..., depth : depth + 4] = np.ascontiguousarray(scales).view(UINT8)
        return rows


def hadamard(x: Array, size: int) -> Array:
    """The Walsh-Hadamard transform of each run of `size` elements, without normalisation."""
    shape = x.shape
    for stage in range(size.bit_length() - 1):
        low, high = np.moveaxis(x.reshape(-1, 2, 1 << stage), 1, 0)
        x = np.stack([low + high, low - high], 1)
    return x.reshape(shape)
