"""Rounds the constant operands of matmuls to a block format, if the user has asked for one."""

from typing import Literal

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.quantized import BLOCK, Planes
from tenjit.dialect.types import FLOAT32, widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import gathered_matrices

BlockFormat = Literal["q8_0", "q4_0"]


class QuantizeWeights(Pass):
    #: With None, the pass does nothing.
    format: BlockFormat | None = None

    def run(self, graph: Graph) -> None:
        if self.format is not None:
            rewrite(graph, self._quantize, on=ops.Matmul)

    def _quantize(self, product: Tensor) -> Tensor | None:
        (a, w), graph = product.operands, product.graph
        stack, picks = gathered_matrices(w) or (None, None)
        if widened(w.dtype) != FLOAT32 or w.shape[-2] % BLOCK or not w.size:
            return None
        stored = stack or w
        is_broadcast = dims.estimate(stored.size) > dims.estimate(stored.base.size)
        if (w.rank != 2 and not stack) or is_broadcast or (array := stored.constant) is None:
            return None
        assert self.format is not None
        rows = Planes.rounded(array if stack else array.T, self.format).trace(graph)
        rows = graph.emit(ops.Gather(0), rows, picks) if picks else rows
        result = graph.emit(ops.Matmul(), a.astype(FLOAT32), rows.move_axis(-1, -2))
        return result.astype(product.dtype)
