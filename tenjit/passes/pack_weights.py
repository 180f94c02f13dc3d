"""Lays constant matrices out as the register tile reads them: in panels of a few columns.

The op keeps its meaning, as its operand becomes a view that unpacks the panels again. The
schedule finds that the view's index map is the one that it wants, and reads the weight in place.
"""

from collections.abc import Callable

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.types import Array, DType
from tenjit.passes.dce import dce
from tenjit.passes.materialize import is_depthwise

#: How wide the panels of a matrix with so many columns are.
PanelWidth = Callable[[DType, int], int]


def pack_weights(graph: Graph, panel_width: PanelWidth) -> None:
    packed: dict[tuple[Tensor, int], Tensor] = {}
    for tensor in graph.tensors():
        if not isinstance(op := tensor.op, ops.Matmul | ops.Conv):
            continue
        w = tensor.operands[1]
        base = w.unview()[0]
        # A broadcast is left to be packed at run time, so that it does not grow.
        batched = isinstance(op, ops.Matmul) and w.rank > 2
        if batched or dims.estimate(w.size) > dims.estimate(base.size) or w.size == 0:
            continue
        groups = op.groups if isinstance(op, ops.Conv) else 1
        if (w, groups) not in packed and (array := w.constant) is not None:
            with graph.before(tensor.operation):
                dense = graph.constant(array) if is_depthwise(tensor) else None
                packed[w, groups] = dense or _pack(graph, array, groups, panel_width)
        if (w, groups) in packed:
            tensor.operation.operands[1] = packed[w, groups].value
    dce(graph)


def _pack(graph: Graph, array: Array, groups: int, panel_width: PanelWidth) -> Tensor:
    """`array`, which is `[*depth, groups * columns]`, over `[groups, panels, *depth, width]`."""
    *depth, columns = array.shape
    columns //= groups
    width = panel_width(array.dtype, columns)
    grouped = array.reshape(*depth, groups, columns)
    if missing := -columns % width:
        grouped = np.pad(grouped, [(0, 0)] * array.ndim + [(0, missing)])
    # Still a strided view of the source: the one copy is made when the artifact is written.
    panels = np.moveaxis(grouped.reshape(*depth, groups, -1, width), (-3, -2), (0, 1))
    *row, filter = indexing.identity(array.shape)
    group, column = indexing.unravel(filter, (groups, columns))
    return graph.constant(panels).view(array.shape, [group, column // width, *row, column % width])
