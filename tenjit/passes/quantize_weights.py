"""Rounds the constant operands of matmuls to a block format, if the user has asked for one."""

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.quantized import BLOCK, Planes
from tenjit.dialect.types import FLOAT32, widened
from tenjit.passes import rewrite


def quantize_weights(graph: Graph, format: str | None = None) -> None:
    def quantize(product: Tensor) -> Tensor | None:
        a, w = product.operands
        if widened(w.dtype) != FLOAT32 or w.rank != 2 or w.shape[0] % BLOCK or not w.size:
            return None
        is_broadcast = dims.estimate(w.size) > dims.estimate(w.unview()[0].size)
        if is_broadcast or (array := w.constant) is None:
            return None
        assert format is not None
        rows = Planes.rounded(array.T, format).trace(graph)
        result = graph.emit(ops.Matmul(), a.astype(FLOAT32), rows.move_axis(0, 1))
        return result.astype(product.dtype)

    if format in ("q8_0", "q4_0"):
        rewrite(graph, quantize, on=ops.Matmul)
