"""Ops that address a tensor's memory, which is laid out as it was when PyTorch traced it."""

from typing import Any

import torch
from torch import fx

from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.registry import Dims, Node, aten


def _storage_order(example: torch.Tensor, node: Node) -> list[int]:
    """The axes of a tensor that fills its memory, from the outermost in."""
    shape, strides = ([*map(node.sizes.dim, sizes)] for sizes in (example.shape, example.stride()))
    order = sorted(range(example.ndim), key=lambda axis: -dims.estimate(strides[axis]))
    if not indexing.is_contiguous([shape[a] for a in order], [strides[a] for a in order]):
        raise UnsupportedError("its tensor has gaps or overlaps in memory")
    return order


def _offsets(memory: Tensor, shape: Dims, strides: Dims, start: Dim) -> Dim:
    """Where in the vector `memory` each position of a strided view lies."""
    last = start + dims.total((size - 1) * stride for size, stride in zip(shape, strides))
    known = isinstance(start, int) and isinstance(last, int) and 0 not in shape
    if known and not 0 <= dims.estimate(start) <= dims.estimate(last) < dims.estimate(memory.size):
        raise UnsupportedError("it reads memory outside of its tensor")
    filled = dims.minimum(dims.product(shape), 1)
    memory.graph.require_at_most((last + 1) * filled, memory.size, "a view is out of bounds")
    return start + dims.total(i * n for i, n in zip(indexing.identity(tuple(shape)), strides))


@aten("as_strided as_strided_copy")
def as_strided(x: Tensor, shape: Dims, strides: Dims, start: Dim | None, *, node: Node) -> Tensor:
    """The strides count in the memory of whichever tensor `x` is a view of."""
    base: Any = node.source.args[0]
    start = node.sizes.dim(base.meta["val"].storage_offset()) if start is None else start
    while isinstance(source := _viewed(base), fx.Node):
        base = source
    if node.values[base].dtype != x.dtype:
        raise UnsupportedError("its tensor is a view of another type")
    memory = node.values[base].transpose(_storage_order(base.meta["val"], node))
    memory = memory.reshape([memory.size])
    start -= node.sizes.dim(base.meta["val"].storage_offset())
    return memory.view(shape, [_offsets(memory, shape, strides, start)])


def _viewed(node: Any) -> Any:
    is_part = node.op == "call_function" and node.target.__name__ == "getitem"
    view = node.args[0] if is_part else node
    return view.args[0] if getattr(view.target, "is_view", False) else None


@aten("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Dims, strides: Dims, start: Dim | None, *, node: Node
) -> Tensor:
    base: Any = node.source.args[0]
    order = _storage_order(base.meta["val"], node)
    if node.sizes.dim(base.meta["val"].storage_offset()) != 0:
        raise UnsupportedError("its tensor starts in the middle of its memory")
    stored = x.transpose(order)
    memory = stored.reshape([x.size])
    offsets = _offsets(memory, shape, strides, start or 0)
    places = fn.iota(x.graph, x.size).view(shape, [offsets])
    memory = fn.put_nd(memory, [places], node.tensor(source), ops.Scatter("set"))
    return memory.reshape(stored.shape).transpose([order.index(axis) for axis in range(x.rank)])
