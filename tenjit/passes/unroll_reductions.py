"""Unrolls a reduction of a few elements, such as a point's x, y and z, into element-wise ops.

It does the same to a product by a tiny matrix, and to a concatenation of a few elements along the
last axis. Element-wise ops fuse with whatever is around them, and vectorize along the long axes.
"""

from functools import partial, reduce

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, elementwise, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.passes import Pass, rewrite

MAX_TERMS = 4
#: With fewer results unrolling gains nothing, and a reduction compiles faster.
MIN_RESULTS = 256


class UnrollReductions(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _tiny_product, on=ops.Matmul)
        rewrite(graph, _unroll, on=ops.Reduce)
        rewrite(graph, _stack, on=ops.Concat)


def _is_few(count: Dim) -> bool:
    return count in range(1, MAX_TERMS + 1)


def _is_large(tensor: Tensor) -> bool:
    return dims.estimate(tensor.size, MIN_RESULTS) >= MIN_RESULTS


def _tiny_product(tensor: Tensor) -> Tensor | None:
    a, b = tensor.operands
    is_plain = a.dtype == b.dtype == tensor.dtype == widened(a.dtype)
    if not is_plain or not all(map(_is_few, b.shape[-2:])) or not _is_large(tensor):
        return None
    return fn.reduce(a.unsqueeze(-1) * b.unsqueeze(-3), "sum", [-2])


def _stack(tensor: Tensor) -> Tensor | None:
    assert isinstance(tensor.op, ops.Concat)
    first, second = tensor.operands
    if tensor.op.axis != tensor.rank - 1 or not _is_few(tensor.shape[-1]) or not _is_large(tensor):
        return None
    if not _is_few(border := first.shape[-1]) or not _is_few(second.shape[-1]):
        return None
    *outer, last = indexing.identity(tensor.shape)
    return fn.where(
        fn.iota(tensor.graph, tensor.shape[-1]) < border,
        first.view(tensor.shape, [*outer, dims.minimum(last, border - 1)]),
        second.view(tensor.shape, [*outer, dims.maximum(last - border, 0)]),
    )


def _unroll(tensor: Tensor) -> Tensor | None:
    op, (x,) = tensor.op, tensor.operands
    assert isinstance(op, ops.Reduce)
    lengths = [x.shape[axis] for axis in op.axes]
    if not _is_few(dims.product(lengths)) or not _is_large(tensor):
        return None

    def term(indices: tuple[int, ...]) -> Tensor:
        fixed, kept = dict(zip(op.axes, indices)), iter(indexing.identity(tensor.shape))
        index = [fixed[axis] if axis in fixed else next(kept) for axis in range(x.rank)]
        base, position = x.unview(tuple(index))
        return base.view(tensor.shape, position).astype(widened(x.dtype))

    terms = [term(indices) for indices in np.ndindex(*map(dims.estimate, lengths))]
    if op.kind == "sum":  # It starts from 0, and so is never -0.
        terms[0] += 0
    return reduce(partial(elementwise, op.combiner), terms).astype(tensor.dtype)
