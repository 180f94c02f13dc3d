"""Ops that pick, cut, join or pad."""

from typing import Any, Literal

import numpy as np

from tenjit.dialect import Tensor, dims, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.errors import UnsupportedError
from tenjit.frontends.onnx.registry import Ints, Node, Sizes, expect, onnx_op
from tenjit.frontends.shared import padding

#: How an exporter that counts in int32 says "to the end".
_INT32_END = np.iinfo(np.int32).max
#: No axis is this long. A larger step would overflow in an index map.
_LONGEST_STEP = 1 << 48


def listed_axes(x: Tensor, axes: Ints | None) -> list[int]:
    """`axes` in the order given, distinct and not negative. None stands for all."""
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
    """The last axis of `indices` holds positions along at most so many axes of `x`."""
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


def _scatter(reduction: str) -> ops.Scatter:
    kinds: dict[str, Any] = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}
    if reduction not in kinds:
        raise UnsupportedError(f"the reduction {reduction!r} is not among {', '.join(kinds)}")
    return ops.Scatter(kinds[reduction])


@onnx_op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return fn.put_nd(x, fn.indices_along_axis(x, indices, axis), updates, _scatter(reduction))


@onnx_op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return fn.put_nd(x, _columns(indices, x, x.rank), updates, _scatter(reduction))


@onnx_op("Slice")
def slice_(
    x: Tensor, starts: Sizes, ends: Sizes, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes = listed_axes(x, range(len(starts)) if axes is None else axes)
    steps = [1] * len(starts) if steps is None else steps
    expect(len(starts) == len(ends) == len(axes) == len(steps), "a start, end and step an axis")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if step < 0 and not dims.is_nonnegative(start):
            # Unlike Python's, a backward slice that starts before the axis keeps element 0.
            start = dims.maximum(shapes.wrap(dims.maximum(start, -_LONGEST_STEP), x.shape[axis]), 0)
        stop = None if end == _INT32_END and step > 0 else end
        x = x.slice(axis, start, stop, max(min(step, _LONGEST_STEP), -_LONGEST_STEP))
    return x


@onnx_op("Split")
def split_(
    x: Tensor,
    split: Sizes | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    size = x.shape[shapes.axis(axis, x.rank)]
    if num_outputs is not None:
        expect(not split, "either 'split' or 'num_outputs', not both")
        expect(num_outputs == node.outputs, f"{num_outputs} outputs, got {node.outputs}")
        chunk = dims.ceildiv(size, num_outputs)
        split = [*[chunk] * (num_outputs - 1), size - chunk * (num_outputs - 1)]
    split = split or [size // node.outputs] * node.outputs
    expect(len(split) == node.outputs, f"a length for each of {node.outputs} outputs, got {split}")
    message = f"cannot split axis {axis} of {x.type} into {split}"
    x.graph.require(size - dims.total(split), message)
    for length in split:
        x.graph.require_at_most(0, length, message)
    return [x.narrow(axis, dims.total(split[:n]), length) for n, length in enumerate(split)]


@onnx_op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return fn.concat(parts, axis)


@onnx_op("Pad")
def pad(
    x: Tensor,
    pads: Sizes,
    value: Tensor | float = 0,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    """A negative amount crops."""
    axes = listed_axes(x, axes)
    expect(len(pads) == 2 * len(axes), f"two amounts for each of {len(axes)} axes, got {pads}")
    return padding.pad(x, axes, pads[: len(axes)], pads[len(axes) :], mode, value)


@onnx_op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    expect(x.rank >= 2, f"matrices, got {x.type}")
    diagonal = fn.positions(x, -1) - fn.positions(x, -2)
    edge = 0 if k is None else k.reshape(())
    return fn.where(diagonal >= edge if upper else diagonal <= edge, x, 0)
