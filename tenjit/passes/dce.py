"""Dead code elimination: erases the ops that no output needs. Conditions on sizes stay."""

from mlir import ir

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.dims import Variable
from tenjit.dialect.module import (
    CONTROL_FLOW,
    blocks_of,
    condition_of,
    defined_symbols,
    used_symbols,
)
from tenjit.passes import Pass


class Dce(Pass):
    def run(self, graph: Graph) -> None:
        binds = not graph.op_names.isdisjoint(["tj.bind", *CONTROL_FLOW])
        _sweep(graph, graph.body, set() if binds else None)


def _sweep(graph: Graph, block: ir.Block, live_symbols: set[Variable] | None) -> None:
    """Erase the dead ops of `block`, last first.

    An op that defines a symbol is live if a later op uses the symbol, so `live_symbols` collects
    the used ones. It is None if the graph has no `tj.bind` and no control flow.
    """
    for operation in reversed([op.operation for op in block.operations][:-1]):
        if _is_needed(graph, operation, live_symbols or set()):
            if live_symbols is not None:
                live_symbols |= used_symbols(graph, operation)
                for inner in reversed(blocks_of(operation)):
                    _sweep(graph, inner, live_symbols)
        elif operation.name in ops.OPS and ops.OPS[operation.name].result == "tensor":
            graph.erase(Tensor(graph, operation.result))
        else:
            graph.erase_operation(operation)


def _asserts(graph: Graph, operation: ir.Operation) -> bool:
    """Whether `operation` is, or may run, a check that the program itself has asked for."""
    if operation.name == "tj.require":
        return "asserted" in operation.attributes
    if operation.name == "scf.while" and condition_of(graph, operation) == 0:
        return False
    inside = (op.operation for block in blocks_of(operation) for op in block.operations)
    return any(_asserts(graph, op) for op in inside)


def _is_needed(graph: Graph, operation: ir.Operation, live_symbols: set[Variable]) -> bool:
    if operation.name == "tj.require" or any(Tensor(graph, r).is_used for r in operation.results):
        return True
    sizes = set(defined_symbols(graph, operation))
    if operation.name in CONTROL_FLOW:
        if _asserts(graph, operation):
            return True
        results = graph.tensors([operation])
        inside = (op for block in blocks_of(operation) for op in graph.operations(block))
        rebound = {symbol for op in inside for symbol in defined_symbols(graph, op)}
        sizes |= rebound.intersection(size for result in results for size in result.shape)
    return operation.name not in ("tj.seed", "tj.rebind") and not live_symbols.isdisjoint(sizes)
