"""Imports a program of `torch.export` as a `tj` graph. Its parameters become constants.

PyTorch first decomposes the ops that have no definition here, and removes mutation. To do so it
traces the whole program again, which takes longer than the rest of the import, so a program that
does not need it is left alone.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tenjit.dialect import Graph, Tensor, TensorType
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Expr
from tenjit.dialect.types import BOOL, INT64
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.registry import DEFINITIONS, OVERRIDES, PYTHON_TYPES
from tenjit.frontends.torch.tracer import FxTracer, definition_of
from tenjit.frontends.torch.values import AxisLabels, SymbolicSizes, constant, element_type

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


@dataclass(frozen=True)
class OutputLeaf:
    """One leaf of the pytree that the program returns."""

    #: The index of the graph output that holds it, or None if it is `constant`.
    number: int | None
    constant: Any = None
    #: `int`, `bool` or `float`, if the output has rank 0 and stands for a Python number.
    python_type: type | None = None


@dataclass(frozen=True)
class ImportedProgram:
    """A `tj` graph, and how its inputs and outputs correspond to those of the program."""

    graph: Graph
    #: For each graph input, the number of a leaf of the arguments, or the name of a buffer or
    #: parameter that the program changes. A symbolic int is passed as an int64 of rank 0.
    inputs: tuple[int | str, ...]
    outputs: tuple[OutputLeaf, ...]
    #: The graph inputs that the program changes, each with the output that holds its new value.
    updates: tuple[tuple[int, int], ...]
    #: The buffers and parameters among `inputs`, in order, by name.
    buffers: dict[str, torch.Tensor]


def import_program(
    program: ExportedProgram, labels: AxisLabels = _NOTHING, pinned: Mapping[str, int] = _NOTHING
) -> ImportedProgram:
    importer = _ExportImporter(decompose(program))
    arguments = importer.arguments(labels, pinned)
    importer.sizes.require_ranges()
    return importer.finish(FxTracer(importer.sizes).run(importer.program.graph_module, *arguments))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """The placeholders for the leaves of the arguments, as opposed to those for the state."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


class _ExportImporter:
    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.graph = program, Graph()
        self.sizes = SymbolicSizes(self.graph, program.range_constraints)
        #: The source of each graph input, by the name that the signature has for it.
        self.inputs: dict[str, int | str] = {}
        self.buffers: dict[str, torch.Tensor] = {}

    def arguments(self, labels: AxisLabels, pinned: Mapping[str, int]) -> list[Any]:
        """A value for each placeholder. The user's inputs come first in the graph."""
        signature, state = self.program.graph_signature, self.program.state_dict
        nodes = self.program.graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, signature.input_specs))
        values = self.declare(user_inputs(self.program), labels, pinned)
        changed = {spec.target for spec in signature.output_specs}
        for node, spec in specs.items():
            if node in values or not (node.users or spec.target in changed):
                continue
            tensor = state.get(spec.target, self.program.constants.get(spec.target))
            if not isinstance(tensor, torch.Tensor):
                values[node] = None  # A token or an object. The op that uses it is refused.
            elif spec.target in changed:
                self.inputs[spec.target], self.buffers[spec.target] = spec.target, tensor
                type = TensorType(tuple(tensor.shape), element_type(tensor.dtype))
                values[node] = self.graph.add_input(spec.target, type)
            else:
                values[node] = constant(self.graph, tensor)
        return [values.get(node) for node in nodes]

    def declare(
        self, leaves: list[fx.Node], labels: AxisLabels, pinned: Mapping[str, int]
    ) -> dict[fx.Node, Any]:
        """Add a graph input for each of the user's inputs that is a tensor or a symbolic int."""
        values: dict[fx.Node, Any] = {node: node.meta.get("val") for node in leaves}
        tensors = {node: v for node, v in values.items() if isinstance(v, torch.Tensor)}
        shapes = self.sizes.input_shapes(tensors, labels, pinned)
        for number, node in enumerate(leaves):
            if node in tensors:
                type = TensorType(tuple(shapes[node]), element_type(tensors[node].dtype))
            elif isinstance(values[node], torch.SymInt):
                type = TensorType((), INT64)
            elif isinstance(values[node], torch.SymFloat | torch.SymBool):
                raise UnsupportedError(f"the input {node.name!r} is a symbolic float or bool")
            else:
                continue
            self.inputs[node.name] = number
            example, values[node] = values[node], self.graph.add_input(node.name, type)
            if node not in tensors:
                values[node] = self.sizes.integer(values[node], example, node.name)
        for node, example in tensors.items():
            shape = [self.sizes.dim(size) for size in example.shape]
            message = f"the input {node.name!r} must have the shape {shape}"
            values[node] = values[node].with_shape(shape, message)
        return values

    def finish(self, results: list[Any]) -> ImportedProgram:
        """Set the graph's outputs: the results, then the new value of each updated input."""
        tensors: list[Tensor] = []
        outputs, changes = [], {}
        nodes: Any = self.program.graph.output_node().args[0]
        for spec, node, value in zip(self.program.graph_signature.output_specs, nodes, results):
            example = node.meta.get("val") if isinstance(node, fx.Node) else None
            python_type = PYTHON_TYPES.get(type(example))
            if spec.kind != OutputKind.USER_OUTPUT:
                if spec.target in self.inputs:
                    changes[spec.target] = value
            elif isinstance(value, Tensor | Expr):
                if isinstance(value, Expr):
                    value = fn.sizes(self.graph, [value]).reshape(())
                outputs.append(OutputLeaf(len(tensors), python_type=python_type))
                tensors.append(value.astype(BOOL) if python_type is bool else value)
            else:
                outputs.append(OutputLeaf(None, python_type(value) if python_type else value))
        named = {f"output{n}" if len(tensors) > 1 else "output": t for n, t in enumerate(tensors)}
        updates = []
        for name, value in changes.items():
            number = list(self.inputs).index(name)
            old = self.graph.inputs[number]
            updates.append((number, len(named)))
            message = f"the program changes the shape of {name!r}"
            named[f"{name}.new"] = value.astype(old.dtype).with_shape(old.shape, message)
        self.graph.set_outputs(named)
        inputs = tuple(self.inputs.values())
        return ImportedProgram(self.graph, inputs, tuple(outputs), tuple(updates), self.buffers)


# Decomposition


def decompose(program: ExportedProgram) -> ExportedProgram:
    """`program` without mutation, and with as few undefined ops as PyTorch can leave."""
    if not _ops_to_decompose(program):
        return program
    table = torch.export.default_decompositions().materialize()
    table = {op: rule for op, rule in table.items() if op not in DEFINITIONS}
    table |= {op: rule for op, rule in OVERRIDES.items() if rule and op in table}
    with _idle_dropouts_as_aliases(program):
        program = _run_decompositions(program, table)
    # Beyond Core ATen, PyTorch has reference implementations of many more ops.
    while further := (_ops_to_decompose(program) & decomposition_table.keys()) - table.keys():
        table |= {op: decomposition_table[op] for op in further}
        with contextlib.suppress(UnsupportedError):  # The tracer then reports the ops.
            program = _run_decompositions(program, table)
    return program


def _ops_to_decompose(program: ExportedProgram) -> set[Any]:
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return {node.target for node in calls if not _is_ready(node)}


def _is_ready(node: fx.Node) -> bool:
    """Whether `node` can be traced without decomposing the program."""
    if node.target is aten.batch_norm.default and node.args[5]:
        return False  # In training it updates its statistics, which its schema does not say.
    if node.target is higher_order.wrap_with_autocast and node.args[2]:
        return False  # The casts are not in the graph yet.
    # An op that is defined only for real numbers stays whole too, so that the error can name it.
    return node.target in DEFINITIONS or definition_of(node) is not None


@contextlib.contextmanager
def _idle_dropouts_as_aliases(program: ExportedProgram) -> Iterator[None]:
    """Replace each dropout that does nothing by an alias, while the program is decomposed.

    PyTorch's rule for it copies `x`, whereas eager mode returns `x` itself. With the copy, a later
    write to the result would not reach `x`.
    """
    dropouts = program.graph.find_nodes(op="call_function", target=aten.dropout.default)
    idle = {node: node.args for node in dropouts if not all(node.args[1:])}
    for node in idle:
        node.target, node.args = aten.alias.default, node.args[:1]
    try:
        yield
    finally:
        for node, args in idle.items():
            node.target, node.args = aten.dropout.default, args


def _run_decompositions(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern PyTorch's own code.
            return program.run_decompositions(dict(table))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UnsupportedError(f"PyTorch cannot decompose the program: {reason}") from error
