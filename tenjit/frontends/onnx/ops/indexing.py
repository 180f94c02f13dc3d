"""Ops that select or place elements by position: Gather, Scatter, Slice, Split, Concat, Pad."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tenjit.dialect import Tensor, dims, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT64, FLOATS, INT64, UNSIGNED
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.movement import pieces, triangle
from tenjit.frontends.onnx.registry import DimOrTensor, Ints, OnnxNode, Sizes, expect, onnx_op

#: The `end` with which an exporter that uses int32 means "to the end of the axis".
_INT32_END = np.iinfo(np.int32).max
#: No axis is this long. A larger step would overflow in an index map.
_LONGEST_STEP = 1 << 48


def listed_axes(x: Tensor, axes: Ints | None) -> list[int]:
    """Check `axes` and make them non-negative, keeping their order. None means all axes."""
    if axes is None:
        return list(range(x.rank))
    shapes.axes(axes, x.rank)
    return [axis % x.rank for axis in axes]


@onnx_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return fn.take(x, indices, axis)


@onnx_op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return fn.take_along_axis(x, indices, axis)


def _columns(indices: Tensor, x: Tensor, most: int) -> list[Tensor]:
    """Split the last axis of `indices` into index tensors for at most `most` axes of `x`."""
    depth = indices.shape[-1] if indices.rank else 0
    if not isinstance(depth, int):
        raise UnsupportedError(f"the last size of the indices must be fixed, got {indices.type}")
    expect(0 < depth <= most, f"indices that fit {x.type}, got {indices.type}")
    return [indices.narrow(-1, column, 1).squeeze(-1) for column in range(depth)]


@onnx_op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    expect(0 <= batch_dims < indices.rank, f"batch_dims below the rank of {indices.type}")
    message = f"{x.type} and its indices {indices.type} differ in their batch axes"
    indices = indices.with_shape((*x.shape[:batch_dims], *indices.shape[batch_dims:]), message)
    columns = _columns(indices, x, x.rank - batch_dims)
    batch = [fn.positions(columns[0], axis) for axis in range(batch_dims)]
    return fn.take_nd(x, [*batch, *columns])


def _scatter(x: Tensor, positions: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    kinds: dict[str, Any] = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}
    if reduction in kinds:
        return fn.put_nd(x, positions, updates, ops.Scatter(kinds[reduction]))
    if reduction != "mean":
        raise UnsupportedError(f"the reduction {reduction!r} is not among {', '.join(kinds)}, mean")
    wide = FLOAT64 if x.dtype in FLOATS else np.dtype(np.uint64) if x.dtype in UNSIGNED else INT64
    old, new = x.astype(wide), updates.astype(wide)
    ones = fn.full(x.graph, x.shape, 1, wide)
    counts = _scatter(ones, positions, new.like(1).broadcast_to(new.shape), "add")
    shares = fn.take_nd(counts, positions)
    # Dividing first keeps the sum from overflowing. Integer remainders are summed separately.
    mean = _scatter(old / counts, positions, new / shares, "add")
    if wide != FLOAT64:
        remainders = _scatter(fn.rem(old, counts), positions, fn.rem(new, shares), "add")
        mean += (remainders - fn.modulo(remainders, counts)) / counts
    return mean.astype(x.dtype)


@onnx_op("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter(x, fn.indices_along_axis(x, indices, axis), updates, reduction)


@onnx_op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if indices.shape[-1:] == (0,):  # Each update is for all of `x`.
        only = fn.full(x.graph, indices.shape[:-1], 0, INT64)
        return _scatter(x.unsqueeze(0), [only], updates, reduction).squeeze(0)
    return _scatter(x, _columns(indices, x, x.rank), updates, reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = shapes.axis(axis, cache.rank)
    expect(axis > 0 and update.rank == cache.rank, "a batch axis, and an update of the same rank")
    positions = [
        fn.positions(update, a).squeeze(*range(axis + 1, cache.rank)) for a in range(axis + 1)
    ]
    if starts is not None:
        starts = starts.with_shape(cache.shape[:1], "expected a write index for each of the batch")
        positions[axis] += starts.unsqueeze(*range(1, axis + 1))
    if mode == "circular":
        positions[axis] = fn.modulo(positions[axis], positions[axis].like(cache.shape[axis]))
    return _scatter(cache, positions, update, "none")


@onnx_op("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    expect(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "the batch and time on axes 0 and 1")
    message = f"expected a length for each of {x.shape[batch_axis]} sequences, got {lengths.type}"
    lengths = lengths.with_shape([x.shape[batch_axis]], message).unsqueeze(time_axis)
    positions = [fn.iota(x.graph, x.shape[axis]).unsqueeze(1 - axis) for axis in range(2)]
    time = positions[time_axis]
    positions[time_axis] = fn.where(time < lengths, lengths - 1 - time, time)
    return fn.take_nd(x, positions)


@onnx_op("Slice")
def slice_(
    x: Tensor,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
    *,
    node: OnnxNode,
) -> Tensor:
    firsts, lasts = _integers(starts, "'starts'", node), _integers(ends, "'ends'", node)
    axes = listed_axes(x, range(len(firsts)) if axes is None else axes)
    steps = [1] * len(firsts) if steps is None else steps
    expect(len(firsts) == len(lasts) == len(axes) == len(steps), "a start, end and step an axis")
    for axis, start, end, step in zip(axes, firsts, lasts, steps):
        expect(step != 0, "steps other than 0")
        step = max(min(step, _LONGEST_STEP), -_LONGEST_STEP)
        if isinstance(start, Tensor) or isinstance(end, Tensor):
            x = _data_dependent_slice(x, axis, start, end, step, node)
            continue
        if step < 0 and not dims.is_nonnegative(start):
            # Unlike Python's, a backward slice that starts before the axis keeps element 0.
            start = dims.maximum(shapes.wrap(dims.maximum(start, -_LONGEST_STEP), x.shape[axis]), 0)
        x = x.slice(axis, start, None if end == _INT32_END and step > 0 else end, step)
    return x


def _integers(given: Tensor | Ints, role: str, node: OnnxNode) -> Sequence[DimOrTensor]:
    return node.integers(given, role) if isinstance(given, Tensor) else given


def _data_dependent_slice(
    x: Tensor, axis: int, start: DimOrTensor, end: DimOrTensor, step: int, node: OnnxNode
) -> Tensor:
    size = x.shape[axis]

    def clamp(bound: DimOrTensor, least: int) -> Tensor:
        given = node.as_tensor(bound)
        wrapped = fn.where(given < 0, given + size, given)
        return fn.minimum(fn.maximum(wrapped, least), size if step > 0 else size - 1)

    first, last = clamp(start, 0), clamp(end, 0 if step > 0 else -1)
    span = fn.maximum(last - first if step > 0 else first - last, 0)
    origin = 0 if start == 0 else fn.maximum(first, 0)
    offset, length = node.bind([origin, (span + (abs(step) - 1)) / abs(step)], "too long a slice")
    return x.narrow(axis, offset, length, step)


@onnx_op("Split")
def split_(
    x: Tensor,
    split: Sizes | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: OnnxNode,
) -> list[Tensor]:
    size = x.shape[shapes.axis(axis, x.rank)]
    if num_outputs is not None:
        expect(not split, "either 'split' or 'num_outputs', not both")
        expect(num_outputs == node.outputs, f"{num_outputs} outputs, got {node.outputs}")
        chunk = dims.ceildiv(size, num_outputs)
        split = [*[chunk] * (num_outputs - 1), size - chunk * (num_outputs - 1)]
    split = split or [size // node.outputs] * node.outputs
    expect(len(split) == node.outputs, f"a length for each of {node.outputs} outputs, got {split}")
    return pieces(x, axis, split)


@onnx_op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return fn.concat(parts, axis)


@onnx_op("Pad")
def pad(
    x: Tensor,
    pads: Tensor | Ints,
    value: Tensor | float = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    node: OnnxNode,
) -> Tensor:
    """A negative amount crops."""
    axes = listed_axes(x, axes)
    amounts = node.bind(_integers(pads, "'pads'", node), None)
    count = len(axes)
    expect(len(amounts) == 2 * count, f"two amounts for each of {count} axes, got {amounts}")
    return movement.pad(x, axes, amounts[:count], amounts[count:], mode, value)


@onnx_op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    expect(x.rank >= 2, f"matrices, got {x.type}")
    return triangle(x, 0 if k is None else k.reshape(()), upper)
