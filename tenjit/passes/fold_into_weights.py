"""Folds constant scales before and after a matmul or a convolution into its constant weights.

After the op, scales and biases may vary by output channel, as BatchNorm's do. What remains is the
op on scaled weights, and one addition. A scale above 1 stays in the epilogue.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.composites import ScaleBias
from tenjit.dialect.groups import FIXED_POINT
from tenjit.dialect.types import FLOATS, Array, DType, widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read, affine_step, is_self_contained

_Anchor = ops.Matmul | ops.Conv
_Arithmetic = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Neg | ScaleBias


@dataclass(frozen=True)
class _ChannelAffine:
    """`x * scale + bias` in float64, with an entry for each channel or one for all."""

    x: Read
    scale: Array
    bias: Array


class FoldIntoWeights(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _fold_input_scale, _fold_output_step, on=_Anchor | _Arithmetic)


def _fold_input_scale(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor.op, _Anchor):
        return None
    x, w = tensor.operands
    step = affine_step(Read.of(x))
    if step is None or step.has_bias or not is_self_contained(tensor, step.x.tensor, w.base):
        return None
    scaled = _scaled_weights(w, np.array(step.scale))
    return scaled and tensor.graph.emit(tensor.op, step.x.over(x.shape), scaled)


def _fold_output_step(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor.op, _Arithmetic) or tensor.dtype not in FLOATS:
        return None
    root = Read.of(tensor)
    if (found := _anchor_behind(root)) is None:
        return None
    anchor = found.tensor
    assert anchor.op is not None
    back = indexing.invert(found.position, tensor.shape, anchor.shape)
    if back is None or (last := _channel_affine(Read(tensor, back), anchor)) is None:
        return None
    first = _channel_affine(last.x, anchor) if last.x.tensor != anchor else None
    scale, bias = last.scale, last.bias
    with np.errstate(all="ignore"):
        if first is not None:
            if not _can_move_bias(first.bias, scale, tensor.dtype):
                return None
            scale, bias = first.scale * scale, first.bias * scale + bias
        if (first or last).x.tensor != anchor or (first is None and (scale == 1).all()):
            return None
        stored_bias = bias.astype(tensor.dtype)
    x, w = anchor.operands
    is_private = is_self_contained(tensor, x.base, w.base)
    if not is_private or w.constant is None or not _is_in_range(bias, stored_bias):
        return None
    if (scale != 1).any():
        # A scale that magnifies could overflow terms that would have cancelled.
        if (abs(scale) > 1).any() or not (scaled := _scaled_weights(w, scale)):
            return None
        anchor = tensor.graph.emit(anchor.op, x, scaled)
    if first is not None or not (np.signbit(bias) & (bias == 0)).all():
        anchor = anchor + tensor.graph.constant(stored_bias)
    return anchor.view(tensor.shape, found.position)


def _anchor_behind(read: Read) -> Read | None:
    """The matmul or convolution that is one or two arithmetic ops before `read`."""
    for _ in range(2):
        computed = [x for x in read.operands if not isinstance(x.op, ops.Constant | ops.Weight)]
        if len(computed) != 1 or not isinstance(read.op, _Arithmetic):
            return None
        (read,) = computed
        if isinstance(read.op, _Anchor):
            return read
    return None


def _channel_affine(read: Read, anchor: Tensor) -> _ChannelAffine | None:
    """`read` as one op with a constant operand. It is written in the indices of `anchor`."""
    one, none = np.array(1.0), np.array(-0.0)
    if step := affine_step(read):
        return _ChannelAffine(step.x, np.array(step.scale), np.array(step.bias))
    for (x, other), is_first in zip([read.operands, read.operands[::-1]], [True, False]):
        if (c := _per_channel(other, anchor)) is None:
            continue
        match read.op:
            case ops.Add():
                return _ChannelAffine(x, one, c)
            case ops.Sub():
                return _ChannelAffine(x, one, -c) if is_first else _ChannelAffine(x, -one, c)
            case ops.Mul():
                return _ChannelAffine(x, c, none)
            case ops.Div() if is_first:
                with np.errstate(all="ignore"):
                    return _ChannelAffine(x, 1 / c, none)
    return None


def _per_channel(read: Read, anchor: Tensor) -> Array | None:
    """The values of a constant that varies only along the last axis of `anchor`."""
    array, shape = read.tensor.constant, anchor.shape
    other_axes = dims.variables(*read.position) - {indexing.identity(shape)[-1]}
    if array is None or other_axes or not isinstance(shape[-1], int):
        return None
    row = (*(1,) * (len(shape) - 1), shape[-1])
    return ops.View(row, read.position).evaluate(array).reshape(-1).astype(np.float64)


def _scaled_weights(w: Tensor, scale: Array) -> Tensor | None:
    """`w * scale` as a constant, or None if folding would cost memory or accuracy.

    Shared weights are not scaled, since each use would then store its own copy.
    """
    base = w.base
    if not (w.has_one_user and base.has_one_user) or dims.estimate(w.size - base.size) > 0:
        return None
    if (weights := w.constant) is None:
        return None
    with np.errstate(all="ignore"):
        factor = scale.astype(widened(w.dtype))
        scaled = (weights.astype(factor.dtype, copy=False) * factor).astype(w.dtype, copy=False)
        if not _is_in_range(scale, factor) or not np.isfinite(scaled).all():
            return None
        tiny = np.abs(scaled) < _smallest(w.dtype)
        if tiny.any() and (tiny & (np.abs(scaled) < np.abs(weights)) & (scale != 0)).any():
            return None
        if (_fixed_point_columns(weights) & ~_fixed_point_columns(scaled)).any():
            return None
    return w.graph.constant(scaled)


def _fixed_point_columns(weights: Array) -> Array:
    """Which columns hold only multiples of `FIXED_POINT`, and so can give exact sums."""

    def on_grid(part: Array) -> Array:
        multiples = part.astype(np.float64) % FIXED_POINT == 0
        return np.asarray(multiples.all(tuple(range(part.ndim - 1))))

    found = on_grid(weights[..., :2, :])  # Two rows rule out nearly every trained filter.
    found[found] = on_grid(weights[..., found])
    return found


def _can_move_bias(bias: Array, scale: Array, dtype: DType) -> bool:
    """Whether `(x + bias) * scale` may become `x * scale + bias * scale`.

    A large bias may be there to round `x`, or to keep the scaled sum from overflowing.
    """
    info = ml_dtypes.finfo(dtype)
    eps, most = float(info.eps), float(info.max)
    return bool(((abs(bias) * eps < 0.5) & (abs(bias * scale) < most * eps / 4)).all())


def _is_in_range(exact: Array, stored: Array) -> bool:
    """Whether rounding `exact` to `stored` neither overflowed nor underflowed."""
    underflowed = (np.abs(exact) < _smallest(stored.dtype)) & (stored != exact)
    return bool(np.isfinite(stored).all() and not underflowed.any())


def _smallest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)
