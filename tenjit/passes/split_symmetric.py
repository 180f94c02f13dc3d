"""Computes only the upper triangle of `x.T @ x`, as BLAS's `syrk` does, and mirrors the rest."""

from dataclasses import replace

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT32, FLOAT64
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read

#: In a narrower product, most tiles touch the diagonal.
MIN_SIDE = 64
#: With a shorter K, the triangle saves less than it costs to mirror it.
MIN_K = 256


class SplitSymmetric(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _by_triangle, on=ops.Matmul)


def _by_triangle(product: Tensor) -> Tensor | None:
    left, right = product.operands
    if product.op.upper or not _is_worth_it(product):
        return None
    mirrored = left.move_axis(-1, -2)
    if mirrored.shape != right.shape or Read.of(mirrored) != Read.of(right):
        return None
    upper = product.graph.emit(replace(product.op, upper=True), left, right)
    is_upper = fn.positions(upper, -2) <= fn.positions(upper, -1)
    return fn.where(is_upper, upper, upper.move_axis(-1, -2))


def _is_worth_it(product: Tensor) -> bool:
    right = product.operands[1]
    k, side = right.shape[-2:]
    if product.dtype not in (FLOAT32, FLOAT64):
        return False
    if isinstance(side, int):
        return side >= MIN_SIDE and dims.estimate(k, size=MIN_K) >= max(MIN_K, side // 2)
    if isinstance(k, int):
        return k >= MIN_K
    # Data has more rows than columns, so `x.T @ x` is likely to be deep, and `x @ x.T` is not.
    position = indexing.identity(right.shape)
    return indexing.stride(right.locate(position)[1], position[-1]) == 1
