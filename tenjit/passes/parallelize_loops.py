"""Marks the loops whose iterations may run in any order, with the attribute `tj.parallel`.

Each carry must be an array in which no iteration writes what another reads or writes. A CPU's host
program deals the iterations of such a loop to its threads, if they are worth it.
"""

from mlir import ir

from tenjit.dialect import Graph
from tenjit.dialect.slots import SMALL
from tenjit.passes import Pass
from tenjit.passes.dependences import Loop, loops

#: Pairs of accesses are compared, which for more than so many would take too long.
MAX_ACCESSES = 64


class ParallelizeLoops(Pass):
    def run(self, graph: Graph) -> None:
        for loop in loops(graph):
            carries = range(len(loop.arguments))
            if loop.count is not None and all(_is_independent(loop, carry) for carry in carries):
                loop.operation.attributes["tj.parallel"] = ir.UnitAttr.get(graph.context)


def _is_independent(loop: Loop, carry: int) -> bool:
    if not loop.is_in_place(carry):
        return loop.is_dead(carry)
    accesses = {(each.position, each.writes): each for each in loop.accesses(carry)}.values()
    writes = [access for access in accesses if access.writes]
    if writes and (loop.arguments[carry].size in range(SMALL + 1) or len(accesses) > MAX_ACCESSES):
        return False  # A small array is in one thread's registers.
    pairs = ((write, other) for write in writes for other in accesses)
    return not any(loop.may_follow(a, b) or loop.may_follow(b, a) for a, b in pairs)
