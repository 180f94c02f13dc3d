"""The verifier, for what IRDL cannot check: shape rules, attribute names and undefined symbols."""

from mlir import ir

from tenjit.dialect import dims, ops
from tenjit.dialect.graph import Graph
from tenjit.dialect.module import CONTROL_FLOW, defined_symbols, terminator_of, used_symbols
from tenjit.errors import ModelError

#: The ops of other dialects that a `tj` function may have.
_STRUCTURE = (*CONTROL_FLOW, "scf.condition", "scf.execute_region", "scf.yield", "func.return")


def verify(graph: Graph) -> None:
    try:
        graph.module.operation.verify()
    except ir.MLIRError as error:
        raise ModelError(str(error)) from None
    sizes = [size for tensor in graph.inputs for size in tensor.shape]
    if compound := [size for size in sizes if not isinstance(size, int | dims.Symbol)]:
        raise ModelError(f"an input's size must be an integer or a symbol, got {compound[0]}")
    _verify_block(graph, graph.body, dims.variables(*sizes))


def _verify_block(graph: Graph, block: ir.Block, bound: frozenset[dims.Variable]) -> None:
    """`bound` holds the symbols that are defined on entry to `block`."""
    for operation in (op.operation for op in block.operations):
        if operation.name == "scf.while":
            _verify_loop(graph, operation)
            _verify_symbols(graph, operation, bound)
        bound |= frozenset(defined_symbols(graph, operation))
        if operation.name in ops.OPS:
            _verify_op(graph, operation, bound)
        elif operation.name not in _STRUCTURE:
            raise ModelError(f"{operation.name} has no place in a tj function")
        for region in operation.regions:
            for inner in region.blocks:
                _verify_block(graph, inner, bound)
        if operation.name == "scf.if":
            bound |= dims.variables(*(size for t in graph.tensors([operation]) for size in t.shape))


def _verify_loop(graph: Graph, loop: ir.Operation) -> None:
    attributes = loop.attributes
    named = "tj.iteration" in attributes
    symbols = graph.codec.decode_declarations(attributes["tj.iteration"]) if named else ()
    if len(symbols) != 1 or not isinstance(symbols[0], dims.Symbol):
        raise ModelError("scf.while needs a tj.iteration that names one symbol")
    test = loop.regions[0].blocks[0]
    if list(terminator_of(test).operands)[1:] != list(test.arguments):
        raise ModelError("scf.condition must pass on the loop's arguments as they are")


def _verify_op(graph: Graph, operation: ir.Operation, bound: frozenset[dims.Variable]) -> None:
    codec, name = graph.codec, operation.name
    if unknown := sorted(set(operation.attributes) - set(ops.OPS[name].attribute_types)):
        raise ModelError(f"{name} has no attribute {unknown[0]!r}")
    op = codec.decode_op(operation)
    inferred = op.infer(*(codec.decode_type(operand.type) for operand in operation.operands))
    if inferred is not None and inferred != (actual := codec.decode_type(operation.result.type)):
        raise ModelError(f"{name} gives {inferred}, not {actual}")
    _verify_symbols(graph, operation, bound)


def _verify_symbols(graph: Graph, operation: ir.Operation, bound: frozenset[dims.Variable]) -> None:
    if free := sorted(symbol.name for symbol in used_symbols(graph, operation) - bound):
        raise ModelError(f"{operation.name} uses the symbol {free[0]!r}, which nothing defines")
