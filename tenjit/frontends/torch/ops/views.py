"""Ops that rearrange elements: views, joins, padding and `as_strided`.

A `tj` tensor is a value, so a copy and a view are the same thing here.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tenjit.dialect import Tensor, dims, indexing, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import pull_back
from tenjit.dialect.dims import Dim
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.arithmetic import bitcast, cast_dropping_imag
from tenjit.frontends.torch.registry import Dims, Ints, Node, Scalar, aten, fixed


def with_an_axis(x: Tensor) -> Tensor:
    """`x`, as a vector if it is a scalar: PyTorch lets an op name axis 0 of a scalar. The tracer
    reshapes the result back to rank 0."""
    return x if x.rank else x.unsqueeze(0)


@aten("alias clone contiguous detach detach_ lift_fresh_copy lift_fresh resolve_conj resolve_neg")
def same(x: Tensor) -> Tensor:
    return x


@aten("_to_copy to.dtype to.dtype_layout to.device to.other type_as prims::convert_element_type")
def converted(x: Tensor, *, node: Node) -> Tensor:
    return cast_dropping_imag(x, node.dtype)


@aten("copy")
def copy(x: Tensor, source: Scalar, *, node: Node) -> Tensor:
    source = converted(source, node=node) if isinstance(source, Tensor) else source
    return movement.broadcast_for_assignment(node.tensor(source), x.shape)


aten("view reshape _unsafe_view view_copy _reshape_alias")(Tensor.reshape)
aten("_neg_view")(operator.neg)
aten("view_as reshape_as")(lambda x, other: x.reshape(other.shape))
aten("expand_as")(lambda x, other: x.broadcast_to(other.shape))
aten("permute permute_copy")(Tensor.transpose)
aten("t numpy_T")(lambda x: x.transpose(range(x.rank)[::-1]))
aten("mT")(lambda x: x.move_axis(-1, -2) if x.rank else x)
aten("movedim.int")(lambda x, source, target: with_an_axis(x).move_axis(source, target))
aten("repeat tile")(movement.tile)
aten("diagonal diagonal_copy")(movement.diagonal)
aten("unsqueeze")(lambda x, dim: x.unsqueeze(dim))


@aten("view.dtype")
def reinterpret(x: Tensor, *, node: Node) -> Tensor:
    if x.dtype.itemsize != node.dtype.itemsize:
        raise UnsupportedError(f"{x.dtype} and {node.dtype} differ in width")
    return bitcast(x, node.dtype)


@aten("flatten.using_ints")
def flatten(x: Tensor, first: int, last: int) -> Tensor:
    x = with_an_axis(x)
    first, end = shapes.axis(first, x.rank), shapes.axis(last, x.rank) + 1
    return x.reshape([*x.shape[:first], dims.product(x.shape[first:end]), *x.shape[end:]])


@aten("unflatten.int")
def unflatten(x: Tensor, dim: int, sizes: Dims) -> Tensor:
    dim, others = shapes.axis(dim, x.rank), dims.product(size for size in sizes if size != -1)
    sizes = [x.shape[dim] // others if size == -1 else size for size in sizes]
    return x.reshape([*x.shape[:dim], *sizes, *x.shape[dim + 1 :]])


@aten("transpose.int swapaxes swapdims")
def transpose(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(max(x.rank, 1)))
    order[a], order[b] = order[b], order[a]
    return with_an_axis(x).transpose(order)


@aten("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Tensor, axes: int | Ints | None = None) -> Tensor:
    """A symbolic axis stays, as it did when PyTorch traced the program."""
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return x.squeeze(*(axis for axis in listed if x.rank and x.shape[axis] == 1))


@aten("expand broadcast_to")
def expand(x: Tensor, shape: Dims) -> Tensor:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return x.broadcast_to([kept if size == -1 else size for kept, size in zip(own, shape)])


@aten("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Dims, axes: Ints) -> Tensor:
    return x.unsqueeze(*set(range(len(shape))).difference(axes)).broadcast_to(shape)


@aten("repeat_interleave.self_int")
def repeat_each(x: Tensor, count: Dim, dim: int | None, *, output_size: Dim | None) -> Tensor:
    x = x.reshape([x.size]) if dim is None else with_an_axis(x)
    return movement.repeat_each(x, dim or 0, count)


@aten("slice.Tensor slice_copy.Tensor")
def slice_(x: Tensor, dim: int, start: Dim | None, stop: Dim | None, step: Dim) -> Tensor:
    return x.slice(dim, start, stop, *fixed([step], "the step"))


@aten("narrow")
def narrow(x: Tensor, dim: int, start: Dim, length: Dim) -> Tensor:
    message = f"{length} element(s) from {start} on are not within axis {dim} of {x.type}"
    start = shapes.wrap(start, x.shape[dim])
    for small, large in (0, start), (0, length), (start + length, x.shape[dim]):
        x.graph.require_at_most(small, large, message)
    return x.narrow(dim, start, length)


@aten("select.int select_copy.int")
def select(x: Tensor, dim: int, index: Dim) -> Tensor:
    return narrow(x, dim, index, 1).squeeze(dim)


@aten("unbind.int")
def unbind(x: Tensor, dim: int, *, node: Node) -> list[Tensor]:
    count = len(node.source.meta["val"])
    x.graph.require(x.shape[dim] - count, f"axis {dim} of {x.type} must have {count} elements")
    return [select(x, dim, index) for index in range(count)]


@aten("split_with_sizes split_with_sizes_copy split.sizes")
def split_with_sizes(x: Tensor, sizes: Dims, dim: int) -> list[Tensor]:
    return movement.pieces(x, dim, sizes)


@aten("split.Tensor")
def split(x: Tensor, size: Dim, dim: int, *, node: Node) -> list[Tensor]:
    whole = len(node.source.meta["val"]) - 1
    rest = x.shape[dim] - whole * size
    message = f"the program was exported for {whole + 1} parts of axis {dim} of {x.type}"
    x.graph.require_at_most(rest, size, message)
    return split_with_sizes(x, [size] * whole + [rest], dim)


@aten("chunk")
def chunk(x: Tensor, count: int, dim: int, *, node: Node) -> list[Tensor]:
    return split(x, dims.ceildiv(x.shape[dim], count), dim, node=node)


@aten("cat concat concatenate")
def cat(parts: Sequence[Tensor], dim: int, *, node: Node) -> Tensor:
    """An empty vector fits in with any shape."""
    kept = [node.tensor(part) for part in parts if part.shape != (0,)]
    return fn.concat(kept, dim) if kept else parts[0]


@aten("stack")
def stack(parts: Sequence[Tensor], dim: int, *, node: Node) -> Tensor:
    return fn.concat([node.tensor(part).unsqueeze(dim) for part in parts], dim)


@aten("flip")
def flip(x: Tensor, axes: Ints) -> Tensor:
    for axis in axes if x.rank else ():
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@aten("roll")
def roll(x: Tensor, shifts: Dims, axes: Ints) -> Tensor:
    if not axes:
        return roll(x.reshape([x.size]), shifts, [0]).reshape(x.shape)
    index = list(indexing.identity(x.shape))
    for shift, axis in zip(shifts, axes):
        index[axis] = dims.mod(index[axis] - shift, x.shape[axis])
    return x.view(x.shape, index)


@aten("unfold unfold_copy")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return movement.sliding_windows(x, dim, size, step) if x.rank else x.broadcast_to([size])


# Padding


#: PyTorch's modes of padding, where NumPy has another name for them.
_PADDINGS: dict[str, Any] = {"replicate": "edge", "circular": "wrap"}


@aten("pad")
def pad(x: Tensor, amounts: Dims, mode: str, value: Scalar | None, *, node: Node) -> Tensor:
    """`amounts` holds a pair for each axis, starting with the last. A negative amount crops."""
    axes, before, after = range(-1, -1 - len(amounts) // 2, -1), amounts[::2], amounts[1::2]
    if mode in ("reflect", "replicate"):  # These crop after they have padded.
        grown = [[dims.maximum(amount, 0) for amount in side] for side in (before, after)]
        x = movement.pad(x, axes, grown[0], grown[1], _PADDINGS.get(mode, mode))
        cut = [[dims.minimum(amount, 0) for amount in side] for side in (before, after)]
        return movement.pad(x, axes, cut[0], cut[1])
    return movement.pad(x, axes, before, after, _PADDINGS.get(mode, mode), node.tensor(value or 0))


@aten("constant_pad_nd")
def constant_pad(x: Tensor, amounts: Dims, value: Scalar, *, node: Node) -> Tensor:
    return pad(x, amounts, "constant", value, node=node)


def _pad_backward(mode: str, g: Tensor, x: Tensor, amounts: Dims, *, node: Node) -> Tensor:
    return pull_back(lambda x: pad(x, amounts, mode, 0, node=node), x, g)


for _name, _mode in ("reflection_pad", "reflect"), ("replication_pad", "replicate"):
    for _rank in (1, 2, 3):
        aten(f"{_name}{_rank}d")(partial(pad, mode=_mode, value=0))
        aten(f"{_name}{_rank}d_backward")(partial(_pad_backward, _mode))


# Ops that address a tensor's storage


_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def _dense_order(example: torch.Tensor, node: Node) -> list[int]:
    """The axes of a dense tensor, from the outermost in memory to the innermost."""
    shape, strides = ([*map(node.sizes.dim, sizes)] for sizes in (example.shape, example.stride()))
    order = sorted(range(example.ndim), key=lambda axis: -dims.estimate(strides[axis]))
    if not indexing.is_contiguous([shape[a] for a in order], [strides[a] for a in order]):
        raise UnsupportedError("its tensor has gaps or overlaps in memory")
    return order


def strided(memory: Tensor, shape: Dims, strides: Dims, start: Dim) -> Tensor:
    """The view of the vector `memory` that has these sizes, strides and storage offset."""
    last = start + dims.total((size - 1) * stride for size, stride in zip(shape, strides))
    filled = dims.minimum(dims.product(shape), 1)
    outside = dims.maximum((last + 1) * filled - memory.size, -start * filled, 0)
    if isinstance(outside, int) and outside:
        raise UnsupportedError("it reads memory outside of its tensor")
    memory.graph.require(outside, "a view is out of bounds")
    position = indexing.identity(tuple(shape))
    return memory.view(shape, [start + dims.total(i * n for i, n in zip(position, strides))])


def viewed(node: fx.Node) -> fx.Node | None:
    """The tensor that `node` is a view of, if it is one."""
    view: Any = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(view.target, "is_view", False) or view.target is _UNSAFE_VIEW
    return view.args[0] if is_view else None


def base_of(node: fx.Node) -> fx.Node:
    """The tensor at the root of a chain of views."""
    while source := viewed(node):
        node = source
    return node


def addressed(graph: fx.Graph) -> set[fx.Node]:
    """The tensors of `graph` whose storage an op of the `as_strided` family may read."""
    readers = (node for node in graph.nodes if "as_strided" in getattr(node.target, "_opname", ""))
    return {base_of(node.all_input_nodes[0]) for node in readers}


def _storage(node: Node, start: Dim | None) -> tuple[Tensor, Dim, Dim]:
    """The storage of the node's first argument, as a vector, and two offsets into that vector.

    The first is where the argument starts. The second is where the storage offset `start` falls,
    which by default is the same.
    """
    x: Any = node.source.args[0]
    base = base_of(x)
    if base.meta["val"].dtype != x.meta["val"].dtype:
        raise UnsupportedError("its tensor is a view of another type")
    own, bases = (node.sizes.dim(each.meta["val"].storage_offset()) for each in (x, base))
    if base in node.storages:
        memory, first = node.storages[base]
        return memory, first + own - bases, first + own - bases if start is None else start
    memory = node.values[base].transpose(_dense_order(base.meta["val"], node))
    return memory.reshape([memory.size]), own - bases, (own if start is None else start) - bases


@aten("as_strided as_strided_copy")
def as_strided(x: Tensor, shape: Dims, strides: Dims, start: Dim | None, *, node: Node) -> Tensor:
    """The strides count in the storage of `x`'s base, in the layout that PyTorch traced it with."""
    memory, _, start = _storage(node, start)
    return strided(memory, shape, strides, start)


@aten("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Dims, strides: Dims, start: Dim | None, *, node: Node
) -> Tensor:
    memory, first, start = _storage(node, start)
    indices = strided(fn.iota(x.graph, memory.size), shape, strides, start)
    memory = fn.put_nd(memory, [indices], node.tensor(source), ops.Scatter("set"))
    node.storages[node.source] = memory, first
    return strided(memory, x.shape, [*map(node.sizes.dim, node.example.stride())], first)
