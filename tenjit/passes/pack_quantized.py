"""Gives products and gathers the planes of a block-quantized matrix, and dequantizes the rest.

The planes are laid out in panels of a few rows, which a kernel then holds in the lanes of a vector.
"""

from collections.abc import Callable

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.quantized import BLOCK, INT8, Dequantize, QuantizedMatmul, run_length
from tenjit.dialect.types import FLOAT32, INT32
from tenjit.passes.rewriting import rewrite


def pack_quantized(graph: Graph, panel_width: Callable[[int], int]) -> None:
    """`panel_width` takes the bits of a code."""
    packed: dict[Tensor, list[Tensor]] = {}
    matrices = [tensor for tensor in graph.tensors() if isinstance(tensor.op, Dequantize)]
    for matrix in matrices:
        assert isinstance(matrix.op, Dequantize)
        if matrix.rank == 2:
            with graph.before(matrix.operation):
                packed[matrix] = [
                    _in_panels(x, panel_width(matrix.op.bits)) for x in matrix.operands
                ]

    def read_planes(user: Tensor) -> Tensor | None:
        a, b = user.operands
        if isinstance(user.op, ops.Gather):
            if a in packed and user.op.axis == 0:
                rows = (
                    graph.emit(user.op, plane, b) if plane.rank else plane for plane in packed[a]
                )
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
    """`plane`, with rows of zeros to fill the last panel, over `[panels, entries, width]`."""
    if not plane.rank or (array := plane.constant) is None:
        return plane
    if missing := -len(array) % width:
        array = np.pad(array, [(0, missing), (0, 0)])
    panels = array.reshape(-1, width, array.shape[1]).swapaxes(1, 2)
    row, entry = indexing.identity(array.shape)
    return plane.graph.constant(panels).view(array.shape, [row // width, entry, row % width])


def _product(x: Tensor, matrix: Tensor, planes: list[Tensor]) -> Tensor:
    assert isinstance(matrix.op, Dequantize)
    *rows, depth = x.shape
    run = run_length(depth, *(plane.type for plane in planes[1:]))
    blocks = x.reshape((*rows, depth // BLOCK, BLOCK))
    # A NaN or an infinity makes its block's step one too, and so reaches the result.
    steps = fn.reduce(abs(blocks), "max", [-1]) * (1 / 127)
    inverse = 1 / fn.maximum(steps, np.finfo(FLOAT32).smallest_normal)
    levels = x.graph.emit(ops.Round(), blocks * inverse.unsqueeze(-1))
    counts = fn.reduce(levels.reshape((*rows, depth // run, run)), "sum", [-1])
    sums = counts.reshape((*steps.shape, BLOCK // run)) * steps.unsqueeze(-1)
    op = QuantizedMatmul(matrix.op.bits, matrix.op.zero, dims.estimate(matrix.shape[0]))
    codes = levels.astype(INT32).astype(INT8).reshape(x.shape)
    return x.graph.emit(op, codes, steps, sums.reshape(counts.shape), *planes)
