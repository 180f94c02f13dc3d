"""Removes the carries of loops and the results of branches that nothing needs.

`dce` cannot: a carry that only its own next value reads still has a use. So this pass marks what
the outputs and the host program need, as in aggressive dead code elimination, and sweeps the rest.
"""

from mlir import ir

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.groups import forwarded_operands
from tenjit.dialect.module import CONTROL_FLOW, blocks_of, terminator_of
from tenjit.passes import Pass
from tenjit.passes.dce import Dce


class PruneCarries(Pass):
    def run(self, graph: Graph) -> None:
        while not graph.op_names.isdisjoint(CONTROL_FLOW):
            if not _sweep(graph, graph.body, _mark(graph)):
                return
            Dce().run(graph)  # A branch that is gone may have been all that read a carry.


def _columns(graph: Graph, operation: ir.Operation) -> list[tuple[Tensor, ...]]:
    """For each result, all the values that it is forwarded from or through. The result is first."""
    blocks = blocks_of(operation)
    rows = [
        graph.tensors([operation]),
        *(forwarded_operands(graph, terminator_of(x)) for x in blocks),
    ]
    if operation.name == "scf.while":
        rows += [forwarded_operands(graph, operation)]
        rows += [[Tensor(graph, argument) for argument in block.arguments] for block in blocks]
    return list(zip(*rows))


def _mark(graph: Graph) -> set[Tensor]:
    pending, sources = [*graph.outputs], dict[Tensor, tuple[Tensor, ...]]()
    for operation in graph.operations():
        if operation.name == "tj.bind":
            pending.append(Tensor(graph, operation.operands[0]))
        for column in _columns(graph, operation) if operation.name in CONTROL_FLOW else ():
            own = (column[0], *column[4:]) if operation.name == "scf.while" else column[:1]
            sources.update(dict.fromkeys(own, column))
            if any(isinstance(tensor.op, ops.Rebind) for tensor in column):  # It defines a size.
                pending.append(column[0])
    live: set[Tensor] = set()
    while pending:
        if (tensor := pending.pop()) not in live:
            live.add(tensor)
            pending += sources.get(tensor) or tensor.operands
    return live


def _sweep(graph: Graph, block: ir.Block, live: set[Tensor]) -> bool:
    """Erase what is not `live`, last first, and tell whether a carry or a result was among it."""
    has_pruned = False
    for operation in reversed([op.operation for op in block.operations][:-1]):
        if operation.name in CONTROL_FLOW:
            has_pruned |= _prune(graph, operation, live)
            continue
        for tensor in graph.tensors([operation]):
            if tensor not in live:
                graph.erase(tensor)
    return has_pruned


def _prune(graph: Graph, operation: ir.Operation, live: set[Tensor]) -> bool:
    results, blocks = graph.tensors([operation]), blocks_of(operation)
    kept = [number for number, result in enumerate(results) if result in live]
    if len(kept) == len(results):
        return any([_sweep(graph, block, live) for block in blocks])  # noqa: C419

    def narrowed(user: ir.Operation) -> list[ir.Value]:
        values, forwarded = list(user.operands), forwarded_operands(graph, user)
        return [*values[: len(values) - len(forwarded)], *(forwarded[n].value for n in kept)]

    for block in blocks:
        with graph.inside(block):
            graph.end_block((end := terminator_of(block)).name, narrowed(end))
        _sweep(graph, block, live)
        for number in reversed(range(len(block.arguments))):
            if number not in kept:
                graph.known.pop(block.arguments[number], None)
                block.erase_argument(number)
    operands = narrowed(operation) if operation.name == "scf.while" else list(operation.operands)
    graph.rebuild_control_flow(operation, operands, kept)
    return True
