"""Indexing by tensors: gathers, scatters, masks, `unique` and embedding bags."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tenjit.dialect import Tensor, dims, ops, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import pull_back
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INEXACT, INT64, UNSIGNED, widened
from tenjit.frontends.decompositions import ensure, movement
from tenjit.frontends.decompositions.arithmetic import floor_divide, multiply
from tenjit.frontends.decompositions.movement import AdvancedIndex, forbid_negative
from tenjit.frontends.torch.ops.reductions import vector_norm
from tenjit.frontends.torch.ops.views import select, with_an_axis
from tenjit.frontends.torch.registry import Dims, Node, Scalar, aten, decomposition, fixed

Indices = Sequence[Tensor | None]

#: PyTorch's names for the reductions of a scatter, where they differ from the dialect's.
_KINDS: Any = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


@aten("embedding")
def embedding(table: Tensor, indices: Tensor) -> Tensor:
    return fn.take(table, forbid_negative(indices), 0)


@aten("embedding_renorm")
def embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, order: float) -> Tensor:
    """The table, with the rows at `indices` scaled down to `max_norm`."""
    rows = fn.take(table, indices, 0)
    norm = vector_norm(rows.astype(widened(rows.dtype)), order, -1, keepdim=True)
    scale = fn.where(norm > max_norm, max_norm / (norm + 1e-7), 1)
    scaled = (rows.astype(norm.dtype) * scale).astype(rows.dtype)
    return fn.put_nd(table, [indices], scaled, ops.Scatter("set"))


@aten("index_select")
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return fn.take(with_an_axis(x), forbid_negative(with_an_axis(indices)), dim)


@aten("gather")
def gather(x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    if 0 in indices.shape:
        return fn.full(x.graph, indices.shape, 0, x.dtype)
    return fn.take_along_axis(with_an_axis(x), forbid_negative(with_an_axis(indices)), dim)


def _is_mask(indices: Tensor | None) -> bool:
    return indices is not None and indices.dtype in (BOOL, UNSIGNED[0])


def _advanced_index(x: Tensor, indices: Indices) -> AdvancedIndex:
    """PyTorch's list of optional indices as an `AdvancedIndex`. Masks become integer indices."""
    found: list[Tensor | None] = []
    for entry in indices:
        if entry is not None and _is_mask(entry):
            covered = x.shape[len(found) : len(found) + entry.rank]
            positions = sorting.nonzero(entry.with_shape(covered, f"a mask does not fit {x.type}"))
            found += [select(positions, 0, axis) for axis in range(entry.rank)]
        else:
            found.append(entry)
    axes = [axis for axis, entry in enumerate(found) if entry is not None]
    adjacent = axes[-1] - axes[0] < len(axes)
    arrays = [entry for entry in found if entry is not None]
    return AdvancedIndex(axes, arrays, axes[0] if adjacent else 0)


@aten("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return _advanced_index(x, indices).take(x)


def _scatter(x: Tensor, reduce: str | None) -> ops.Scatter:
    kind = _KINDS.get(reduce, reduce)
    return ops.Scatter(movement.reduction_kind(x.dtype, kind) if kind else "set")


def _accumulated(x: Tensor, reduce: str | None) -> Tensor:
    """`x` in the type that `reduce` gathers its terms in. A sum of bfloat16 would stall at 256."""
    return x.astype(widened(x.dtype)) if _KINDS.get(reduce, reduce) in ("sum", "prod") else x


def _put(x: Tensor, indices: Sequence[Tensor], values: Tensor, reduce: str | None) -> Tensor:
    return fn.put_nd(x, indices, values, _scatter(x, reduce))


@aten("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    values, mask = values.astype(x.dtype), indices[-1]
    if mask and _is_mask(mask) and not any(indices[:-1]) and values.size == 1 and not accumulate:
        mask = mask.unsqueeze(*range(mask.rank, x.rank - len(indices) + 1)).astype(BOOL)
        return fn.where(mask.broadcast_to(x.shape), values.reshape(()), x)
    return _advanced_index(x, indices).put(x, values, _scatter(x, "sum" if accumulate else None))


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    x: Tensor, dim: int, indices: Tensor, source: Scalar, *, reduce: str | None = None, node: Node
) -> Tensor:
    if 0 in indices.shape:
        return x
    x, indices = with_an_axis(x), with_an_axis(indices)
    x, values = (_accumulated(each, reduce) for each in (x, node.tensor(source, x.dtype)))
    for axis, size in enumerate(values.shape):
        x.graph.require_at_most(indices.shape[axis], size, f"{values.type} has too few values")
        values = values.narrow(axis, 0, indices.shape[axis])
    positions = fn.indices_along_axis(x, forbid_negative(indices), dim)
    one_in_each_row = tuple(1 if a == dim % x.rank else size for a, size in enumerate(x.shape))
    if x.scalar is not None and reduce is None and indices.shape == one_in_each_row:
        # A one-hot, as in the gradient of a cross-entropy. Unlike a scatter, this fuses.
        is_hot = fn.positions(x, dim).equal(fn.check_index(positions[dim], x.shape[dim]))
        return fn.where(is_hot, values, x)
    return _put(x, positions, values.broadcast_to(indices.shape), reduce)


aten("scatter_add")(partial(scatter, reduce="sum"))


@aten("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool, node: Node
) -> Tensor:
    if not include_self:
        neutral = ops.Reduce(_KINDS.get(reduce, reduce), ()).neutral(x.dtype)
        x = scatter(x, dim, index, neutral, node=node)
    total = scatter(x, dim, index, src, reduce=reduce, node=node)
    if reduce != "mean":
        return total
    counts = fn.full(x.graph, x.shape, include_self, INT64)
    counts = fn.maximum(scatter(counts, dim, index, 1, reduce="sum", node=node), 1)
    counts = counts.astype(total.dtype)
    return total / counts if x.dtype in INEXACT else floor_divide(total, counts)


@aten("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool, node: Node
) -> Tensor:
    src = with_an_axis(src)
    others = set(range(src.rank)) - {shapes.axis(dim, src.rank)}
    index = with_an_axis(index).unsqueeze(*others).broadcast_to(src.shape)
    return scatter_reduce(x, dim, index, src, reduce, include_self=include_self, node=node)


def _put_slices(x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str | None) -> Tensor:
    """Scatter slices along `dim`. Torch's decompositions would let a negative index wrap."""
    x, indices = with_an_axis(x), forbid_negative(with_an_axis(indices))
    dim, values = shapes.axis(dim, x.rank), source.astype(x.dtype)
    if reduce is None and 0 < dim < x.rank - 1 and values.rank == x.rank:
        # With an index for each axis before it too, `x` need not be transposed, so a cache of keys
        # is updated where it lies.
        grid = x.like(0).broadcast_to((*x.shape[:dim], indices.size))
        every = [*(fn.positions(grid, axis) for axis in range(dim)), indices]
        return AdvancedIndex([*range(dim + 1)], every, 0).put(x, values, _scatter(x, None))
    return AdvancedIndex([dim], [indices], dim).put(x, values, _scatter(x, reduce))


aten("index_copy")(lambda x, dim, indices, source: _put_slices(x, dim, indices, source, None))


@aten("index_add")
def index_add(
    x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Scalar, node: Node
) -> Tensor:
    terms = multiply(node.wide(source), node.wide(alpha))
    return _put_slices(node.wide(x), dim, indices, terms, "sum")


aten("take")(lambda x, indices: fn.take(x.reshape([x.size]), indices, 0))


@aten("put")
def put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, positions, values = (each.reshape([each.size]) for each in (x, indices, source))
    return _put(flat, [positions], values, "sum" if accumulate else None).reshape(x.shape)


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
        end = first + length
        parts = [x.narrow(dim, 0, first), source, x.narrow(dim, end, size - end)]
        return fn.concat(parts, dim).with_shape(x.shape, "a slice is not within its tensor")
    indices = fn.iota(x.graph, length) * step + first
    return AdvancedIndex([dim], [indices], dim).put(x, source, ops.Scatter("set"))


@aten("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    source = source.astype(x.dtype).broadcast_to(select(x, dim, index).shape).unsqueeze(dim)
    return fn.where(fn.positions(x, dim).equal(shapes.wrap(index, x.shape[dim])), source, x)


@aten("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    along = fn.positions(source, -1).reshape(source.shape[-1:])
    axes = [shapes.axis(axis, x.rank) for axis in (first, second)]
    picks = AdvancedIndex(axes, [along + max(-offset, 0), along + max(offset, 0)], x.rank - 2)
    return picks.put(x, source.astype(x.dtype), ops.Scatter("set"))


@aten("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Each selected element takes the next element of `source`. A running count of the mask indexes
    `source`. The other elements read a padding element in front."""
    shape = shapes.broadcast(x.graph, x.shape, mask.shape)
    chosen = mask.broadcast_to(shape).reshape([dims.product(shape)])
    indices = fn.where(chosen, fn.scan(chosen.astype(INT64), "sum", 0), 0)
    values = fn.take(fn.pad(source.reshape([source.size]), [1], [0]), indices, 0)
    return fn.where(mask, values.reshape(shape), x)


@aten("masked_scatter_backward")
def masked_scatter_backward(g: Tensor, mask: Tensor, shape: Dims) -> Tensor:
    zeros = fn.full(g.graph, g.shape, 0, widened(g.dtype))
    return pull_back(partial(masked_scatter, zeros, mask), fn.full(g.graph, shape, 0, g.dtype), g)


aten("nonzero")(lambda x: sorting.nonzero(x).transpose([1, 0]))


@aten("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = shapes.broadcast(x.graph, x.shape, mask.shape)
    x, mask = (t.broadcast_to(shape).reshape([dims.product(shape)]) for t in (x, mask))
    return sorting.compress(x, mask, 0)


@aten("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, *, output_size: Dim | None) -> Tensor:
    counts = counts.astype(INT64)
    if output_size is not None:
        fits = fn.reduce(counts, "sum", [0]).equal(output_size) & fn.reduce(counts >= 0, "min", [0])
        ensure(fits, "the repeats must not be negative, and must add up to output_size")
    return movement.repeated_positions(counts, output_size)


@aten("_unique _unique2")
def unique(x: Tensor, ordered: bool, inverse: bool, counts: bool = False) -> list[Tensor]:
    values, _, indices, sizes = sorting.unique(x, None, equal_nan=False)
    nothing = fn.full(x.graph, [0], 0, INT64)
    return [values, indices.reshape(x.shape) if inverse else nothing, sizes if counts else nothing]


@aten("unique_dim")
def unique_slices(x: Tensor, dim: int) -> list[Tensor]:
    """PyTorch returns all three results, whichever of them are asked for."""
    values, _, indices, sizes = sorting.unique(x, dim, equal_nan=False)
    return [values, indices, sizes]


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
) -> list[Any]:
    """The sum, mean or maximum (`mode` 0, 1 or 2) of the rows in each bag. Rows that belong to no
    bag go to an extra one at the end, which is dropped."""
    bounds = fn.pad(offsets.astype(INT64), [0], [1], indices.shape[0])
    ascends = bounds.slice(0, 1, None) >= bounds.slice(0, None, -1)
    is_valid = ascends & bounds.narrow(0, 0, 1).equal(0)
    ensure(is_valid, "the offsets must start at 0, ascend, and lie within the indices")
    count, rows = offsets.shape[0] - include_last_offset, node.wide(embedding(table, indices))
    rows = rows if weights is None else rows * node.wide(weights).unsqueeze(1)
    bags = sorting.searchsorted(offsets.astype(INT64), fn.positions(indices, 0), right=True) - 1
    if padding_index is not None and padding_index >= 0:
        bags = fn.where(indices.equal(padding_index), count, bags)
    neutral = -math.inf if mode == 2 else 0
    start = fn.full(table.graph, [count + 1, rows.shape[1]], neutral, rows.dtype)
    y = _put(start, [bags], rows, "amax" if mode == 2 else "sum")
    max_indices = None
    if mode == 2 and node.uses(3):  # The index that each maximum comes from; -1 in an empty bag.
        end, positions = indices.shape[0], fn.positions(rows, 0)
        positions = fn.where(rows.equal(fn.take(y, bags, 0)) | fn.isnan(rows), positions, end)
        first = _put(positions.like(end).broadcast_to(y.shape), [bags], positions, "amin")
        max_indices = fn.take(fn.pad(indices, [0], [1], -1), first, 0).narrow(0, 0, count)
    if mode:
        ones = rows.like(1).broadcast_to([*indices.shape, 1])
        sizes = _put(rows.like(0).broadcast_to([count + 1, 1]), [bags], ones, "sum")
        y = fn.where(sizes.equal(0), 0, y if mode == 2 else y / sizes)
    return [y.narrow(0, 0, count), None, None, max_indices]


def _row_gradients(g: Any, indices: Any, offsets: Any, padding_index: int, is_mean: bool) -> Any:
    """The gradient of each row that went into a bag."""
    positions = torch.arange(indices.shape[0], device=g.device)
    bags = torch.searchsorted(offsets.long(), positions, right=True) - 1
    bags = bags.masked_fill(indices == padding_index, g.shape[0])
    g = torch.nn.functional.pad(g, (0, 0, 0, 1))
    if is_mean:
        g = g / bags.new_zeros(g.shape[0]).index_add(0, bags, torch.ones_like(bags))[:, None]
    return g[bags]


@decomposition("_embedding_bag_backward")
def embedding_bag_backward(g: Any, indices: Any, offsets: Any, *rest: Any) -> Any:
    _, _, max_indices, count, by_frequency, mode, sparse, weights, padding_index, *_ = *rest, -1
    if sparse or by_frequency:
        return NotImplemented
    zeros = g.new_zeros((count, g.shape[1]))
    if mode == 2:
        return zeros.scatter_add(0, max_indices.clamp(0).long(), g.where(max_indices >= 0, 0))
    rows = _row_gradients(g, indices, offsets, padding_index, mode == 1)
    return zeros.index_add(0, indices, rows if weights is None else rows * weights[:, None])


@decomposition("_embedding_bag_per_sample_weights_backward")
def _(g: Any, table: Any, indices: Any, offsets: Any, _: Any, mode: int, padding: int = -1) -> Any:
    return (_row_gradients(g, indices, offsets, padding, False) * table[indices]).sum(1)
