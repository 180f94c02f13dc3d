"""The end of a traced graph: its checks, its outputs, and the conditions on its sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import and_
from typing import TYPE_CHECKING, Any

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape, Variable
from tenjit.dialect.module import sources_of, used_symbols
from tenjit.dialect.types import BOOL, Array
from tenjit.errors import ModelError
from tenjit.frontends.decompositions import ensure
from tenjit.jit.numpy.program import as_in_numpy
from tenjit.jit.numpy.script import Script
from tenjit.jit.specialization import int_as_shape
from tenjit.passes.dce import dce

if TYPE_CHECKING:
    from tenjit.jit.numpy.results import Results
    from tenjit.jit.numpy.tracing import Tracing

#: An expression in the symbols that must be 0, and what to say otherwise.
Condition = tuple[Dim, str]


def add_checks(tracing: Tracing, results: Results) -> None:
    for message, conditions in tracing.checks.items():
        try:
            ensure(reduce(and_, conditions), message)
        except ModelError as error:  # It fails whatever the inputs.
            raise as_in_numpy(error) from None
    if not tracing.is_flat:
        for check in _skippable_checks(tracing.graph, [*results.outputs.values()]):
            results.output("checked", fn.reduce(check, "sum", range(check.rank)), False)


def _skippable_checks(graph: Graph, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The index checks of which the outputs need not every element. NumPy makes them all."""
    tensors = graph.tensors(op.operation for op in graph.body.operations)
    if not any(isinstance(tensor.op, ops.CheckIndex) for tensor in tensors):
        return []
    needed, found = set(outputs), []
    for tensor in reversed(tensors):
        if isinstance(tensor.op, ops.CheckIndex) and tensor not in needed:
            found.append(tensor)
        elif tensor not in needed:
            continue
        operands = tensor.operands[isinstance(tensor.op, ops.Gather) :]
        if not isinstance(tensor.op, ops.View) or dims.is_nonnegative(
            tensor.size - operands[0].size
        ):
            needed.update(operands)
    return found[::-1]


def _carry_axis(axis: int, array: Array) -> Array:
    return int_as_shape(array.shape[axis])


def set_outputs(tracing: Tracing, outputs: Mapping[str, Tensor]) -> list[Condition]:
    """Also gives the graph an input for each captured symbol that it computes with. One that
    only Python branches on, such as a counter, is left to the guards."""
    graph = tracing.graph
    graph.set_outputs(outputs)
    required = [
        (operation, op)
        for operation in (x.operation for x in graph.body.operations)
        if operation.name == "tj.require"
        and isinstance(op := graph.codec.decode_op(operation), ops.Require)
        and not tracing.depends_on_data(op.zero)
    ]
    conditions = [(op.zero, ": ".join([*sources_of(x.location), op.message])) for x, op in required]
    if not (unbound := {symbol for symbol, *_ in tracing.bindings} - set(graph.symbols)):
        return conditions
    if not tracing.is_flat:
        dce(graph)
    conditional = set() if tracing.is_flat else {operation for operation, _ in required}
    computing = (operation for operation in graph.operations() if operation not in conditional)
    used = unbound & {symbol for op in computing for symbol in used_symbols(graph, op)}
    for operation, op in required:
        if op.variables & (unbound - used):
            operation.erase()
    for symbol, source, axis in tracing.bindings:
        if symbol in used:
            used.remove(symbol)
            convert = int_as_shape if axis is None else partial(_carry_axis, axis)
            tracing.input(source, (symbol, 0), BOOL, convert)
    return conditions


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def size_guard(
    tracing: Tracing, shapes: Sequence[Shape], conditions: Sequence[Condition]
) -> Callable[..., Any]:
    """`Program.fits`, for arguments that were traced with `shapes`."""
    script, names = Script(), dict[Variable, Dim]()
    given: list[tuple[Dim, str]] = [
        (size, f"sizes[{leaf}][{axis}]")
        for leaf, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
    ]
    for symbol, source, axis in [] if tracing.is_live else tracing.bindings:
        given.append(
            (symbol, f"v[{tracing.place(source)}]" + ("" if axis is None else f".shape[{axis}]"))
        )
    tests = []
    for size, code in given:
        if isinstance(size, Variable) and size not in names:
            names[size] = dims.Symbol(script.let(code))
        else:
            tests.append(f"{code} == {dims.substitute(size, names)}")
    tests += (f"{dims.substitute(zero, names)} == 0" for zero, _ in conditions)
    script.lines.append(f"broadcast = {script.constant(_broadcast)}")
    return script.function("sizes, v", " and ".join(tests) or "True", guarded=True)
