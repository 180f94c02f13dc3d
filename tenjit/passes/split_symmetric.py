"""Computes little more than half of a matrix times its own transpose, and mirrors the rest."""

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT32, FLOAT64
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read

#: A narrower product is not halved, as each block packs its operands again.
LEAST_SIDE = 128
#: A shallower one saves less than it costs to join the blocks.
LEAST_DEPTH = 256
#: Each halving doubles the kernels, and saves half as much as the one before.
HALVINGS = 3
#: Cuts fall on whole vectors.
UNIT = 16


class SplitSymmetric(Pass):
    def run(self, graph: Graph) -> None:
        diagonal: set[Tensor] = set()

        def blocks(right: Tensor, halvings: int) -> Tensor:
            side = dims.estimate(right.shape[-1])
            if not halvings or side < LEAST_SIDE:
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
    depth, side = product.operands[1].shape[-2:]
    if product.dtype not in (FLOAT32, FLOAT64) or not isinstance(side, int):
        return False
    deep = dims.estimate(depth, size=LEAST_DEPTH) >= max(LEAST_DEPTH, side // 2)
    return deep and side >= LEAST_SIDE


def _transposed(matrices: Tensor) -> Tensor:
    return matrices.move_axis(-1, -2)
