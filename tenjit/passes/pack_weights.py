"""Packs constant matrices at compile time into the panels that the microkernel reads.

The op keeps its meaning, because its operand becomes a view that unpacks the panels again. The
schedule sees that this view has the index map that it wants, and reads the weight in place.
"""

from collections.abc import Hashable
from typing import Literal

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.groups import (
    TILE_PANEL,
    has_narrow_groups,
    k_per_lane,
    panel_width,
    suits_tiles,
    tile_depth,
)
from tenjit.dialect.types import Array, DType
from tenjit.passes import Pass
from tenjit.passes.dce import Dce
from tenjit.passes.narrow_weights import memory_key

#: An embedding table that is tied to a product shares its panels from this size on. A smaller
#: one keeps its own copy, since a row is slower to gather from panels.
MIN_SHARED = 1 << 20


class PackWeights(Pass):
    #: "panels" are NR columns wide, for a CPU's microkernel. "padded" is for a GPU: one panel,
    #: whose rows are padded to whole vectors so that each starts aligned. Bytes for tensor
    #: cores lie column by column instead.
    layout: Literal["panels", "padded"] = "panels"
    vector_bytes: int = 16
    #: How many vector registers there are. Only "panels" depends on it.
    registers: int = 16
    #: Whether the CPU has a matrix unit, which takes panels of its own shape.
    tiles: bool = False

    def __post_init__(self) -> None:
        self.check("vector-bytes", self.vector_bytes in (16, 32, 64), "16, 32 or 64")
        self.check("registers", 16 <= self.registers <= 64, "from 16 to 64")

    def run(self, graph: Graph) -> None:
        # Each entry keeps its source array alive, so that no other array gets the same key.
        packed: dict[Hashable, tuple[Tensor, Array]] = {}
        tensors = graph.tensors()
        readers = _gathers_by_table(tensors)
        for tensor in tensors:
            if not isinstance(op := tensor.op, ops.Matmul | ops.Conv):
                continue
            w = tensor.operands[1]
            # A broadcast is left to be packed at run time, so that it does not grow.
            if dims.estimate(w.size) > dims.estimate(w.base.size) or w.size == 0:
                continue
            if (array := w.constant) is None:
                continue
            groups = op.groups if isinstance(op, ops.Conv) else 1
            key: Hashable = memory_key(array), op.name, groups, tensor.operands[0].dtype
            if key not in packed:
                tied = readers.pop(memory_key(array.T), []) if array.ndim == 2 else []
                with graph.before(graph.operations()[0] if tied else tensor.operation):
                    dense = graph.constant(array) if has_narrow_groups(tensor) else None
                    view = dense or self._pack(tensor, array, groups)
                    for gather in tied:
                        gather.operation.operands[0] = view.transpose([1, 0]).value
                packed[key] = view, array
            tensor.operation.operands[1] = packed[key][0].value
        Dce().run(graph)

    def _pack(self, product: Tensor, array: Array, groups: int) -> Tensor:
        """`array`, of `[*batch, *K, groups * N]`, as a view of `[*batch, groups, panels, *K, NR]`.

        Where one lane multiplies several values of k at once, those form a last axis.
        """
        *lead, columns = array.shape
        columns //= groups
        batch = array.ndim - 2 if isinstance(product.op, ops.Matmul) else 0
        is_narrow = isinstance(product.op, ops.Matmul | ops.Conv) and product.op.narrow
        k_group = k_per_lane(product.operands[0].dtype, array.dtype) if is_narrow else 1
        if k_group > 1 and self.layout == "padded":
            return product.graph.constant(np.moveaxis(array, -1, 0)).move_axis(0, -1)
        width, depth = self._width(product.dtype if k_group > 1 else array.dtype, columns), lead[-1]
        if self.tiles and suits_tiles(product):
            width, depth = TILE_PANEL, tile_depth(product)
        grouped = array.reshape(*lead, groups, columns)
        if any(missing := [*[0] * (array.ndim - 2), depth - lead[-1], 0, -columns % width]):
            grouped = np.pad(grouped, [(0, count) for count in missing])
        # Still a strided view of the source: the one copy is made when the artifact is written.
        split = grouped.reshape(*lead[:-1], depth // k_group, k_group, groups, -1, width)
        panels = np.moveaxis(split, (-3, -2, -4), (batch, batch + 1, -1))
        *outer, k, filter = indexing.identity(array.shape)
        group, column = indexing.unravel(filter, (groups, columns))
        panel, lane = column // width, column % width
        index = [*outer[:batch], group, panel, *outer[batch:], k // k_group, lane]
        if k_group == 1:
            return product.graph.constant(panels[..., 0]).view(array.shape, index)
        return product.graph.constant(panels).view(array.shape, [*index, k % k_group])

    def _width(self, dtype: DType, columns: int) -> int:
        """How many columns each panel of a matrix has."""
        if self.layout == "padded":
            return columns + -columns % (self.vector_bytes // dtype.itemsize)
        return panel_width(self.vector_bytes, self.registers, dtype, columns)


def _gathers_by_table(tensors: list[Tensor]) -> dict[Hashable, list[Tensor]]:
    found: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        if isinstance(tensor.op, ops.Gather) and isinstance(tensor.operands[0].op, ops.Weight):
            table = tensor.operands[0].constant
            if table is not None and table.size >= MIN_SHARED:
                found.setdefault(memory_key(table), []).append(tensor)
    return found
