"""The loops and passes of a group with reductions.

A *row* is the elements that differ only along the reduced axes. The kernel passes over a row once
for each reduction, and once more if it has results of the row's size.
"""

from tenjit.codegen.elements import Elements, Point
from tenjit.codegen.nest import Nest
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.groups import Group
from tenjit.dialect.indexing import Position


class Rows:
    def __init__(self, group: Group, anchor: Tensor) -> None:
        assert isinstance(anchor.op, ops.Reduce)
        self.everywhere = indexing.identity(group.domain)
        self.reduced = {self.everywhere[axis] for axis in anchor.op.axes}
        self.reductions = [m for m in group.members if isinstance(m.op, ops.Reduce)]
        self.wide_results = [n for n, (_, at) in enumerate(group.stores) if self.varies(at)]
        #: The elements that each pass asks for.
        self.passes = [[(r.operands[0], self.everywhere)] for r in self.reductions]
        self.passes += [[group.stores[n] for n in self.wide_results]] if self.wide_results else []

        loads = group.load_offsets([root for roots in self.passes for root in roots] + group.stores)
        loads.sort(key=lambda load: len(dims.variables(load[1])), reverse=True)
        offsets = [offset for _, offset in loads] + group.store_offsets()
        self.nest = nest = Nest.plan(group.domain, offsets, self.reduced)
        #: Those of all loads and stores, in terms of the loops.
        self.offsets = [dims.substitute(offset, nest.axes) for offset in offsets]
        self.outer = [loop for loop in nest.loops if loop not in nest.reduced]
        self.inner = [loop for loop in nest.loops if loop in nest.reduced]
        self.length = dims.product(loop.extent for loop in self.inner)

    def varies(self, position: Position) -> bool:
        return not dims.variables(*position).isdisjoint(self.reduced)

    def store_row_results(self, elements: Elements, row: Point) -> None:
        for result in range(len(elements.group.results)):
            if result not in self.wide_results:
                elements.store(result, self.nest.point(row))
