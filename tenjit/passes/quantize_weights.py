"""Rounds the constant operands of matmuls to a block format, if the user has asked for one."""

from typing import Literal

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.quantized import BLOCK, Planes
from tenjit.dialect.types import FLOAT32, widened
from tenjit.passes import Pass, rewrite

BlockFormat = Literal["q8_0", "q4_0"]


class QuantizeWeights(Pass):
    #: With None, the pass does nothing.
    format: BlockFormat | None = None

    def run(self, graph: Graph) -> None:
        if self.format is not None:
            rewrite(graph, self._quantize, on=ops.Matmul)

    def _quantize(self, product: Tensor) -> Tensor | None:
        (a, w), graph = product.operands, product.graph
        if widened(w.dtype) != FLOAT32 or w.rank != 2 or w.shape[0] % BLOCK or not w.size:
            return None
        is_broadcast = dims.estimate(w.size) > dims.estimate(w.base.size)
        if is_broadcast or (array := w.constant) is None:
            return None
        assert self.format is not None
        rows = Planes.rounded(array.T, self.format).trace(graph)
        result = graph.emit(ops.Matmul(), a.astype(FLOAT32), rows.move_axis(0, 1))
        return result.astype(product.dtype)
