"""Linear quantization: a real number is `(integer - zero) * scale`."""

from collections.abc import Sequence

import numpy as np

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import INT32, INTEGERS, DType, widened
from tenjit.frontends.decompositions import convolution
from tenjit.frontends.decompositions.checks import expect
from tenjit.frontends.decompositions.windows import Axis

UINT8: DType = np.dtype(np.uint8)


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """`x - zero` in int32. `zero` broadcasts to `x`."""
    wide = x.astype(INT32)
    return wide if zero is None else wide - zero.astype(INT32).broadcast_to(x.shape)


def saturate(steps: Tensor, zero: Tensor) -> Tensor:
    """Floats rounded to even and moved by `zero`, within its type. NaN gives the least value."""
    expect(zero.dtype in INTEGERS, f"an integer zero point, got {zero.type}")
    limits = np.iinfo(zero.dtype)
    moved = elementwise(ops.Round(), steps.astype(widened(steps.dtype)))
    moved = moved + zero.astype(moved.dtype)
    inside = fn.where(moved > limits.min, fn.minimum(moved, limits.max), limits.min)
    return inside.astype(zero.dtype)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in uint8, with the scale and the zero that just span its values and 0."""
    low = fn.minimum(fn.reduce(x, "min", range(x.rank)), 0)
    span = fn.maximum(fn.reduce(x, "max", range(x.rank)), 0) - low
    scale = fn.where(span.equal(0), 1, span / 255)
    zero = saturate(-low / scale, x.graph.constant(0, UINT8))
    return saturate(x / scale, zero), scale, zero


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` of 8-bit operands, exact in int32."""
    return fn.matmul(centred(a, a_zero), centred(b, b_zero))


def integer_conv(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    axes: Sequence[Axis],
    groups: int,
) -> Tensor:
    """Likewise a convolution. Its padding stands for `x_zero`."""
    return convolution.conv(centred(x, x_zero), centred(w, w_zero), axes, groups)


def bit_fields(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """The fields of `bits` bits in the bytes along the last axis.

    Each `run` of bytes gives the lowest field of each, then the next field of each, and so on.
    """
    *lead, count = packed.shape
    shifts = packed.graph.constant(np.arange(0, 8, bits).reshape(-1, 1), UINT8)
    fields = elementwise(ops.ShiftRight(), packed.reshape([*lead, count // run, 1, run]), shifts)
    return (fields & (1 << bits) - 1).reshape([*lead, count * (8 // bits)])
