"""Keeps in a register the element that one iteration stores and the next one loads.

    for i in range(1, n):                  last = x[0]
        x[i] += x[i - 1]           ->      for i in range(1, n):
                                               x[i] = last = x[i] + last

A recurrence then waits for its arithmetic alone, and not for the store and the load as well.
"""

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.groups import forwarded_operands
from tenjit.dialect.module import CONTROL_FLOW, blocks_of, terminator_of
from tenjit.passes import Pass
from tenjit.passes.dependences import Loop, loops


class ForwardStores(Pass):
    def run(self, graph: Graph) -> None:
        for loop in loops(graph):
            is_plain = all(op.name not in ("tj.bind", *CONTROL_FLOW) for op in loop.operations)
            carries = range(len(loop.arguments)) if is_plain and loop.count is not None else ()
            if found := {carry: loads for carry in carries if (loads := _loads(loop, carry))}:
                _forward(loop, found)


def _loads(loop: Loop, carry: int) -> list[Tensor]:
    """The loads from a carry of the element that the iteration before has stored last."""
    array, store = loop.arguments[carry], loop.yields[carry].op
    if not isinstance(store, ops.Update) or store.extents or loop.counter not in store.variables:
        return []
    is_checked = loop.always_runs and all(op.name != "tj.require" for op in loop.operations)
    if not (is_checked or all(dims.is_nonnegative(size - 1) for size in array.shape)):
        return []  # There may be no element to load before the loop.
    before = tuple(dims.substitute(at, {loop.counter: loop.counter - 1}) for at in store.index)
    return [user for user in array.users if user.op == ops.View((), before)]


def _forward(loop: Loop, loads: dict[int, list[Tensor]]) -> None:
    graph, (test, body) = loop.graph, blocks_of(loop.operation)
    with graph.before(loop.operation):
        firsts = [_first_load(loop, loop.firsts[carry], loads[carry][0]) for carry in loads]
    for first, views in zip(firsts, loads.values()):
        last = graph.add_argument(body, first.type)
        for view in views:
            graph.replace(view, last)
    passed = [graph.add_argument(test, first.type) for first in firsts]
    stored = [forwarded_operands(graph, terminator_of(body))[carry].operands[1] for carry in loads]
    for block, added in (test, passed), (body, stored):
        with graph.inside(block):
            end = terminator_of(block)
            graph.end_block(end.name, [*end.operands, *(tensor.value for tensor in added)])
    operands = [tensor.value for tensor in (*loop.firsts, *firsts)]
    graph.rebuild_control_flow(loop.operation, operands, range(len(loop.results)), firsts)


def _first_load(loop: Loop, array: Tensor, load: Tensor) -> Tensor:
    """What the first iteration loads. If it fails or never runs, that may be any element."""
    position = (dims.substitute(at, {loop.counter: 0}) for at in load.op.index)
    pairs = zip(position, array.shape)
    return array.view((), [dims.maximum(dims.minimum(at, size - 1), 0) for at, size in pairs])
