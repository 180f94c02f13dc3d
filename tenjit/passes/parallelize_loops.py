"""Marks the loops whose iterations may run in any order, with the attribute `tj.parallel`.

Each carry must be an array in which no iteration writes what another reads or writes. A CPU's host
program deals the iterations of such a loop to its threads, if they are worth it.
"""

from mlir import ir

from tenjit.dialect import Graph
from tenjit.dialect.slots import SMALL
from tenjit.passes import Pass
from tenjit.passes.dependences import Loop, loops


class ParallelizeLoops(Pass):
    def run(self, graph: Graph) -> None:
        for loop in loops(graph):
            carries = range(len(loop.arguments))
            if loop.count is not None and all(_is_independent(loop, carry) for carry in carries):
                loop.operation.attributes["tj.parallel"] = ir.UnitAttr.get(graph.context)


def _is_independent(loop: Loop, carry: int) -> bool:
    if not loop.is_in_place(carry):
        return loop.is_dead(carry)
    writes = [access for access in loop.accesses(carry) if access.writes]
    is_in_registers = loop.arguments[carry].size in range(SMALL + 1)
    return not (writes and is_in_registers) and loop.are_independent(writes)
