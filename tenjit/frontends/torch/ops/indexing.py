"""Reading and writing at positions that are data."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from tenjit.dialect import Tensor, control, dims, ops, selection, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, FLOATS, INT64, UNSIGNED
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.ops.elementwise import floor_divide
from tenjit.frontends.torch.ops.views import select, with_an_axis
from tenjit.frontends.torch.registry import Node, Scalar, aten, fixed

Indices = Sequence[Tensor | None]

_REDUCTIONS: dict[str | None, Literal["set", ops.Kind]] = {
    None: "set",
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


def _unwrapped(indices: Tensor, extent: Dim) -> Tensor:
    """Most ops take no negative index, so one is moved to where the check refuses it."""
    indices = indices.astype(INT64)
    return fn.where(indices < 0, indices - extent, indices)


@aten("embedding")
def embedding(table: Tensor, indices: Tensor) -> Tensor:
    return fn.take(table, _unwrapped(indices, table.shape[0]), 0)


@aten("index_select")
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x = with_an_axis(x)
    return fn.take(x, _unwrapped(with_an_axis(indices), x.shape[dim]), dim)


@aten("gather")
def gather(x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if 0 in indices.shape:
        return fn.full(x.graph, indices.shape, 0, x.dtype)
    x = with_an_axis(x)
    return fn.take_along_axis(x, _unwrapped(with_an_axis(indices), x.shape[dim]), dim)


def _is_mask(indices: Tensor | None) -> bool:
    return indices is not None and indices.dtype in (BOOL, UNSIGNED[0])


def _addressed(x: Tensor, indices: Indices) -> tuple[list[int], list[Tensor], int]:
    """The axes that `indices` address, the positions along each, and where the result has them."""
    found: list[Tensor | None] = []
    for entry in indices:
        if entry is not None and _is_mask(entry):
            covered = x.shape[len(found) : len(found) + entry.rank]
            places = selection.nonzero(entry.with_shape(covered, f"a mask does not fit {x.type}"))
            found += [select(places, 0, axis) for axis in range(entry.rank)]
        else:
            found.append(entry)
    axes = [axis for axis, entry in enumerate(found) if entry is not None]
    adjacent = axes[-1] - axes[0] < len(axes)
    return axes, [entry for entry in found if entry is not None], axes[0] if adjacent else 0


def _to_front(x: Tensor, axes: list[int]) -> list[int]:
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)]


@aten("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    axes, places, at = _addressed(x, indices)
    if len(axes) == 1:
        return fn.take(x, places[0], axes[0])
    y = fn.take_nd(x.transpose(_to_front(x, axes)), places)
    count = y.rank - x.rank + len(axes)
    return y.transpose([*range(count, count + at), *range(count), *range(count + at, y.rank)])


def _put(x: Tensor, places: Sequence[Tensor], values: Tensor, reduce: str | None) -> Tensor:
    kind = _REDUCTIONS[reduce]
    if x.dtype == BOOL:
        kind = "max" if kind == "sum" else "min" if kind == "prod" else kind
    return fn.put_nd(x, places, values, ops.Scatter(kind))


@aten("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    values, mask = values.astype(x.dtype), indices[-1]
    if mask and _is_mask(mask) and not any(indices[:-1]) and values.size == 1 and not accumulate:
        mask = mask.unsqueeze(*range(mask.rank, x.rank - len(indices) + 1)).astype(BOOL)
        return fn.where(mask.broadcast_to(x.shape), values.reshape(()), x)
    axes, places, at = _addressed(x, indices)
    order, picked = _to_front(x, axes), shapes.broadcast(x.graph, *(p.shape for p in places))
    rest = [x.shape[axis] for axis in order[len(axes) :]]
    shape, end = [*rest[:at], *picked, *rest[at:]], at + len(picked)
    values = values.squeeze(*range(values.rank - len(shape))).broadcast_to(shape)
    values = values.transpose([*range(at, end), *range(at), *range(end, len(shape))])
    y = _put(x.transpose(order), places, values, "sum" if accumulate else None)
    return y.transpose([order.index(axis) for axis in range(x.rank)])


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    x: Tensor, dim: int, indices: Tensor, source: Scalar, *, reduce: str | None = None, node: Node
) -> Tensor:
    if 0 in indices.shape:
        return x
    x, indices, values = with_an_axis(x), with_an_axis(indices), node.tensor(source, x.dtype)
    for axis, size in enumerate(values.shape):
        x.graph.require_at_most(indices.shape[axis], size, f"{values.type} has too few values")
        values = values.narrow(axis, 0, indices.shape[axis])
    places = fn.indices_along_axis(x, _unwrapped(indices, x.shape[dim]), dim)
    return _put(x, places, values.broadcast_to(indices.shape), reduce)


@aten("scatter_add")
def scatter_add(x: Tensor, dim: int, indices: Tensor, source: Tensor, *, node: Node) -> Tensor:
    return scatter(x, dim, indices, source, reduce="sum", node=node)


@aten("scatter_reduce.two")
def scatter_reduce(
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool,
    node: Node,
) -> Tensor:
    if not include_self:
        kind: Any = _REDUCTIONS[reduce]
        x = scatter(x, dim, indices, ops.Reduce(kind, ()).neutral(x.dtype), node=node)
    total = scatter(x, dim, indices, source, reduce=reduce, node=node)
    if reduce != "mean":
        return total
    counts = fn.full(x.graph, x.shape, include_self, INT64)
    counts = fn.maximum(scatter(counts, dim, indices, 1, reduce="sum", node=node), 1)
    counts = counts.astype(x.dtype)
    return total / counts if x.dtype in FLOATS else floor_divide(total, counts)


@aten("index_reduce")
def index_reduce(
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool,
    node: Node,
) -> Tensor:
    source = with_an_axis(source)
    others = set(range(source.rank)) - {shapes.axis(dim, source.rank)}
    indices = with_an_axis(indices).unsqueeze(*others).broadcast_to(source.shape)
    return scatter_reduce(x, dim, indices, source, reduce, include_self=include_self, node=node)


@aten("slice_scatter")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: Dim | None, stop: Dim | None, step: int
) -> Tensor:
    dim, (step,) = shapes.axis(dim, x.rank), fixed([step], "the step")
    size = x.shape[dim]
    first, length = shapes.slice_range(size, start, stop, step)
    if length == 0:
        return x
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    source = source.astype(x.dtype).broadcast_to(shape)
    if step == 1:
        first = dims.minimum(first, size)
        parts = [
            x.narrow(dim, 0, first),
            source,
            x.narrow(dim, first + length, size - first - length),
        ]
        return fn.concat(parts, dim).with_shape(x.shape, "a slice is not within its tensor")
    places = fn.iota(x.graph, length) * step + first
    return _put(x.move_axis(dim, 0), [places], source.move_axis(dim, 0), None).move_axis(0, dim)


@aten("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    source = source.astype(x.dtype).broadcast_to(select(x, dim, index).shape).unsqueeze(dim)
    return fn.where(fn.positions(x, dim).equal(shapes.wrap(index, x.shape[dim])), source, x)


@aten("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Each chosen element takes the next of `source`. The others take a spare one before those."""
    shape = shapes.broadcast(x.graph, x.shape, mask.shape)
    chosen = mask.broadcast_to(shape).reshape([dims.product(shape)])
    places = fn.where(chosen, fn.scan(chosen.astype(INT64), "sum", 0), 0)
    values = fn.take(fn.pad(source.reshape([source.size]), [1], [0]), places, 0)
    return fn.where(mask, values.reshape(shape), x)


aten("nonzero")(lambda x: selection.nonzero(x).transpose([1, 0]))


@aten("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = shapes.broadcast(x.graph, x.shape, mask.shape)
    x, mask = (t.broadcast_to(shape).reshape([dims.product(shape)]) for t in (x, mask))
    return selection.compress(x, mask, 0)


@aten("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, *, output_size: Dim | None, node: Node) -> Tensor:
    counts = counts.astype(INT64)
    # A negative count makes the total negative too, and so fails the call.
    total = fn.where(fn.reduce(counts, "min", [0]) < 0, -1, fn.reduce(counts, "sum", [0]))
    if output_size is None:
        (output_size,) = control.bind_sizes(total.reshape([1]), "cannot repeat less than 0 times")
    return sorting.searchsorted(fn.scan(counts, "sum", 0), fn.iota(node.graph, output_size), True)


@aten("_unique2")
def unique(x: Tensor, ordered: bool, inverse: bool, counts: bool) -> list[Tensor]:
    values, _, places, sizes = selection.unique(x, None)
    nothing = fn.full(x.graph, [0], 0, INT64)
    return [values, places.reshape(x.shape) if inverse else nothing, sizes if counts else nothing]


@aten("_embedding_bag _embedding_bag_forward_only embedding_bag embedding_bag.padding_idx")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_index: int | None = None,
    *,
    node: Node,
) -> list[Tensor]:
    """The sum, mean or maximum of each bag. What is in no bag goes to a spare one at the end."""
    if any(map(node.uses, (1, 2, 3))):
        raise UnsupportedError("only its first result is supported")
    count, rows = offsets.shape[0] - include_last_offset, node.wide(embedding(table, indices))
    rows = rows if weights is None else rows * node.wide(weights).unsqueeze(1)
    bags = sorting.searchsorted(offsets.astype(INT64), fn.positions(indices, 0), right=True) - 1
    if padding_index is not None and padding_index >= 0:
        bags = fn.where(indices.equal(padding_index), count, bags)
    start = fn.full(
        table.graph, [count + 1, rows.shape[1]], -math.inf if mode == 2 else 0, rows.dtype
    )
    y = _put(start, [bags], rows, "amax" if mode == 2 else "sum")
    if mode:
        ones = rows.like(1).broadcast_to([*indices.shape, 1])
        sizes = _put(rows.like(0).broadcast_to([count + 1, 1]), [bags], ones, "sum")
        y = fn.where(sizes.equal(0), 0, y if mode == 2 else y / sizes)
    return [y.narrow(0, 0, count)]
