"""Ops that address a tensor's memory, which is laid out as it was when PyTorch traced it."""

import operator
from typing import Any

import torch
from torch import fx

from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.registry import Dims, Node, aten

_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def _storage_order(example: torch.Tensor, node: Node) -> list[int]:
    """The axes of a tensor that fills its memory, from the outermost in."""
    shape, strides = ([*map(node.sizes.dim, sizes)] for sizes in (example.shape, example.stride()))
    order = sorted(range(example.ndim), key=lambda axis: -dims.estimate(strides[axis]))
    if not indexing.is_contiguous([shape[a] for a in order], [strides[a] for a in order]):
        raise UnsupportedError("its tensor has gaps or overlaps in memory")
    return order


def strided(memory: Tensor, shape: Dims, strides: Dims, start: Dim) -> Tensor:
    """The view of the vector `memory` that PyTorch describes so."""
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
    while source := viewed(node):
        node = source
    return node


def addressed(graph: fx.Graph) -> set[fx.Node]:
    """The tensors whose whole storage an op may read."""
    readers = (node for node in graph.nodes if "as_strided" in getattr(node.target, "_opname", ""))
    return {base_of(node.all_input_nodes[0]) for node in readers}


def _storage(node: Node, start: Dim | None) -> tuple[Tensor, Dim, Dim]:
    """The memory behind the first argument, where that starts in it, and where `start` is."""
    x: Any = node.source.args[0]
    base = base_of(x)
    if base.meta["val"].dtype != x.meta["val"].dtype:
        raise UnsupportedError("its tensor is a view of another type")
    own, bases = (node.sizes.dim(each.meta["val"].storage_offset()) for each in (x, base))
    if base in node.storages:
        memory, first = node.storages[base]
        return memory, first + own - bases, first + own - bases if start is None else start
    memory = node.values[base].transpose(_storage_order(base.meta["val"], node))
    return memory.reshape([memory.size]), own - bases, (own if start is None else start) - bases


@aten("as_strided as_strided_copy")
def as_strided(x: Tensor, shape: Dims, strides: Dims, start: Dim | None, *, node: Node) -> Tensor:
    """The strides count in the memory of whichever tensor `x` is a view of."""
    memory, _, start = _storage(node, start)
    return strided(memory, shape, strides, start)


@aten("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Dims, strides: Dims, start: Dim | None, *, node: Node
) -> Tensor:
    memory, first, start = _storage(node, start)
    places = strided(fn.iota(x.graph, memory.size), shape, strides, start)
    memory = fn.put_nd(memory, [places], node.tensor(source), ops.Scatter("set"))
    node.storages[node.source] = memory, first
    return strided(memory, x.shape, [*map(node.sizes.dim, node.example.stride())], first)
