"""Moves integer arithmetic on sizes and positions out of the kernels and into index maps."""

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.interpreter import Memo, static_value
from tenjit.dialect.types import FLOATS, INT32, INT64, Array
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import MAX_DEPTH, Read

#: A kernel picks an element of `tj.sizes` by trying each, so a longer table is computed instead.
MAX_SIZES = 64


class FoldShapes(Pass):
    def run(self, graph: Graph) -> None:
        _fold_sizes(graph)
        rewrite(graph, _check_at_entry, _gather_to_view, on=ops.CheckIndex | ops.Gather)


def _fold_sizes(graph: Graph) -> None:
    # Find every value before replacing the first, since erasing an op invalidates the memo.
    memo: Memo = dict.fromkeys(filter(_may_wrap, graph.tensors()))
    candidates = (t for t in graph.tensors() if t.dtype not in FLOATS and _computes(t))
    static = [(t, value) for t in candidates if (value := static_value(t, memo)) is not None]
    for tensor, value in static:
        if value.dtype == object and value.size > MAX_SIZES:
            continue
        with graph.before(tensor.operation):
            if value.dtype == object:
                new = fn.sizes(graph, list(value.flat)).reshape(tensor.shape).astype(tensor.dtype)
            else:
                new = graph.constant(value)
        graph.replace(tensor, new)


def _may_wrap(tensor: Tensor) -> bool:
    """Whether it is a constant so large that arithmetic on it could wrap. Symbolic sizes don't."""
    if not isinstance(tensor.op, ops.Constant | ops.Weight) or tensor.dtype not in (INT32, INT64):
        return False
    array = tensor.constant
    return array is not None and bool(((array >= 1 << 30) | (array <= -1 << 30)).any())


def _computes(tensor: Tensor) -> bool:
    return bool(tensor.operands) and not isinstance(tensor.op, ops.View)


def _check_at_entry(check: Tensor) -> Tensor | None:
    """Drop a bounds check whose indices have a formula: prove it, or check it once a call."""
    if not isinstance(check.op, ops.CheckIndex):
        return None
    (indices,), extent = check.operands, check.op.extent
    index = _formula(Read.of(indices))
    if index is None or not dims.is_nonnegative(index):
        return None
    if dims.is_nonnegative(extent - 1 - index):
        return indices
    axes = indexing.axes_of(indexing.identity(check.shape))
    strides = [indexing.stride(index, axis) for axis in axes]
    if not all(stride is not None and dims.is_nonnegative(stride) for stride in strides):
        return None
    last = dims.substitute(index, {axis: axis.extent - 1 for axis in axes})
    excess = dims.maximum(last + 1 - extent, 0) * dims.minimum(check.size, 1)
    if dims.is_nonnegative(excess - 1):
        return None
    check.graph.require(excess, f"index {last} is out of range for an axis of size {extent}")
    return indices


def _gather_to_view(gather: Tensor) -> Tensor | None:
    """A gather whose indices have a formula, as a view."""
    if not isinstance(gather.op, ops.Gather):
        return None
    (x, indices), start = gather.operands, gather.op.axis
    position, stop = indexing.identity(gather.shape), start + indices.rank
    index = _formula(Read.of(indices, position[start:stop]))
    if index is None or not dims.is_nonnegative(index):
        return None
    return x.view(gather.shape, (*position[:start], index, *position[stop:]))


def _formula(read: Read, depth: int = MAX_DEPTH) -> Dim | None:
    """An int64 element as a symbolic expression in its position, if it has one."""
    if read.tensor.dtype != INT64:
        return None
    match read.op, read.position:
        case ops.Iota(), [entry]:
            return entry
        case ops.Sizes(values=values), [int(entry)]:
            return values[entry]
        case ops.Constant() | ops.Weight(), _ if (array := read.tensor.constant) is not None:
            return _progression(array, read.position)
        case ops.Add() | ops.Sub() | ops.Mul() as op, _ if depth:
            x, y = (_formula(operand, depth - 1) for operand in read.operands)
            if x is not None and y is not None:
                return x + y if op == ops.Add() else x - y if op == ops.Sub() else x * y
    return None


def _progression(array: Array, position: Position) -> Dim | None:
    """A formula for the element at `position`, if `array` is an arithmetic progression."""
    if array.size == 0 or max(-int(array.min()), int(array.max())) >= 1 << 62:
        return None
    element: Dim = int(array.flat[0])
    for axis, entry in enumerate(position):
        if (steps := np.diff(array, axis=axis)).size:
            if (steps != steps.flat[0]).any():
                return None
            element = element + entry * int(steps.flat[0])
    return element
