"""Lets products and gathers read a block-quantized matrix as it is stored.

Its planes are packed in panels of a few rows, which a kernel holds in the lanes of a vector. Any
other op reads the matrix dequantized.
"""

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.quantized import BLOCK, INT8, Dequantize, QuantizedMatmul, run_length
from tenjit.dialect.types import FLOAT32, INT32
from tenjit.passes import Pass, rewrite


class PackQuantized(Pass):
    #: How many rows of the matrix lie side by side in a panel.
    panel_width: int = 8

    def __post_init__(self) -> None:
        self.check("panel-width", 1 <= self.panel_width <= 1024, "from 1 to 1024")

    def run(self, graph: Graph) -> None:
        packed: dict[Tensor, list[Tensor]] = {}
        matrices = [tensor for tensor in graph.tensors() if isinstance(tensor.op, Dequantize)]
        for matrix in matrices:
            if matrix.rank == 2:
                with graph.before(matrix.operation):
                    packed[matrix] = [_in_panels(x, self.panel_width) for x in matrix.operands]

        def read_planes(user: Tensor) -> Tensor | None:
            a, b = user.operands
            if isinstance(user.op, ops.Gather):
                if a in packed and user.op.axis == 0:
                    rows = (graph.emit(user.op, x, b) if x.rank else x for x in packed[a])
                    return a.op.expand(*rows)
            elif b.rank == 2 and (matrix := b.move_axis(0, 1)) in packed:
                return _product(a, matrix, packed[matrix])
            elif b.rank == 2 and a in packed:
                return _product(b.move_axis(0, 1), a, packed[a]).move_axis(0, 1)
            return None

        if matrices:
            rewrite(graph, read_planes, on=ops.Matmul | ops.Gather)
            rewrite(graph, _expand, on=Dequantize | ops.View)


def _expand(tensor: Tensor) -> Tensor | None:
    return tensor.op.expand(*tensor.operands) if isinstance(tensor.op, Dequantize) else None


def _in_panels(plane: Tensor, width: int) -> Tensor:
    """`plane` as a view of `[panels, entries, width]`. Rows of zeros fill the last panel."""
    if not plane.rank or (array := plane.constant) is None:
        return plane
    if missing := -len(array) % width:
        array = np.pad(array, [(0, missing), (0, 0)])
    panels = array.reshape(-1, width, array.shape[1]).swapaxes(1, 2)
    row, entry = indexing.identity(array.shape)
    return plane.graph.constant(panels).view(array.shape, [row // width, entry, row % width])


def _product(x: Tensor, matrix: Tensor, planes: list[Tensor]) -> Tensor:
    """`x @ matrix.T` as a `tj.quantized_matmul`, with `x` quantized to int8 block by block."""
    assert isinstance(matrix.op, Dequantize)
    rows, depth = dims.product(x.shape[:-1]), x.shape[-1]
    count, parts = depth // BLOCK, BLOCK // run_length(depth, *(plane.type for plane in planes[1:]))
    # Block-major, so that all the activations that meet one block of the matrix are adjacent.
    blocks = x.reshape((rows, count, BLOCK)).move_axis(0, 1)
    # A NaN or an infinity makes its block's step one too, and so reaches the result.
    steps = fn.reduce(abs(blocks), "max", [-1]) * (1 / 127)
    inverse = 1 / fn.maximum(steps, np.finfo(FLOAT32).smallest_normal)
    levels = x.graph.emit(ops.Round(), blocks * inverse.unsqueeze(-1))
    runs = levels.reshape((count, rows, parts, BLOCK // parts)) if parts > 1 else levels
    totals = fn.reduce(runs, "sum", [-1])
    sums = totals * (steps.unsqueeze(-1) if parts > 1 else steps) * (-matrix.op.zero or 1)

    def by_row(blockwise: Tensor) -> Tensor:
        length = count * dims.product(blockwise.shape[2:])
        return blockwise.move_axis(0, 1).reshape((*x.shape[:-1], length))

    op = QuantizedMatmul(matrix.op.bits, matrix.op.zero, dims.estimate(matrix.shape[0]))
    return x.graph.emit(op, *map(by_row, (levels.astype(INT32).astype(INT8), steps, sums)), *planes)
