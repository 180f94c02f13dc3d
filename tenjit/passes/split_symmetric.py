"""Computes only the upper blocks of `x.T @ x`, as BLAS's `syrk` does, and mirrors the rest."""

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT32, FLOAT64
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read

#: A narrower product is not halved, as each block packs its operands again.
MIN_SIDE = 128
#: With a shorter K, splitting saves less than it costs to join the blocks.
MIN_K = 256
#: Each halving doubles the kernels, and saves half as much as the one before.
HALVINGS = 3
#: Cuts fall on whole vectors.
UNIT = 16


class SplitSymmetric(Pass):
    def run(self, graph: Graph) -> None:
        diagonal: set[Tensor] = set()

        def blocks(right: Tensor, halvings: int) -> Tensor:
            side = dims.estimate(right.shape[-1])
            if not halvings or side < MIN_SIDE:
                diagonal.add(whole := fn.matmul(_transposed(right), right))
                return whole
            cut = side // (2 * UNIT) * UNIT
            first, second = right.narrow(-1, 0, cut), right.narrow(-1, cut, side - cut)
            corner = fn.matmul(_transposed(first), second)
            upper = fn.concat([blocks(first, halvings - 1), corner], -1)
            lower = fn.concat([_transposed(corner), blocks(second, halvings - 1)], -1)
            return fn.concat([upper, lower], -2)

        def split(product: Tensor) -> Tensor | None:
            if product in diagonal or not _is_worth_it(product):
                return None
            left, right = product.operands
            mirrored = _transposed(left)
            symmetric = mirrored.shape == right.shape and Read.of(mirrored) == Read.of(right)
            return blocks(right, HALVINGS) if symmetric else None

        rewrite(graph, split, on=ops.Matmul)


def _is_worth_it(product: Tensor) -> bool:
    k, side = product.operands[1].shape[-2:]
    if product.dtype not in (FLOAT32, FLOAT64) or not isinstance(side, int):
        return False
    deep = dims.estimate(k, size=MIN_K) >= max(MIN_K, side // 2)
    return deep and side >= MIN_SIDE


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.move_axis(-1, -2)
