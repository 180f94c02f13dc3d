"""Turns an exported program into a `tj` graph, and says how their signatures correspond.

Has PyTorch rewrite a program into ops that have a definition here.

That traces the whole program again, which takes longer than all else in importing it, so a program
that needs no rewriting is left alone.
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
from tenjit.frontends.torch.registry import DEFINITIONS, OVERRIDES
from tenjit.frontends.torch.tracer import Tracer, definition_of
from tenjit.frontends.torch.values import Sizes, constant, element_type

_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_PYTHON_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}


@dataclass(frozen=True)
class Output:
    """One leaf of what the program returns."""

    #: Which of the graph's outputs it is; None for a constant.
    number: int | None
    constant: Any = None
    #: `int`, `bool` or `float`, if the output has rank 0 and stands for a Python number.
    python_type: type | None = None


@dataclass(frozen=True)
class Imported:
    graph: Graph
    #: For each graph input, the number of a leaf of the arguments, or the name of a buffer or
    #: parameter that the program changes. A symbolic int is passed as an int64 of rank 0.
    inputs: tuple[int | str, ...]
    outputs: tuple[Output, ...]
    #: The graph inputs that the program changes, each with the output that holds its new value.
    updates: tuple[tuple[int, int], ...]


def import_program(
    program: ExportedProgram,
    labels: Mapping[str, Mapping[int, str]] = _NOTHING,
    pinned: Mapping[str, int] = _NOTHING,
) -> Imported:
    """`labels` names symbolic axes by placeholder and axis, and `pinned` fixes some labels."""
    return _Importer(decompose(program), labels, pinned).run()


class _Importer:
    def __init__(
        self,
        program: ExportedProgram,
        labels: Mapping[str, Mapping[int, str]],
        pinned: Mapping[str, int],
    ) -> None:
        self.program, self.labels, self.pinned = program, labels, pinned
        self.graph = Graph()
        self.sizes = Sizes(self.graph, program.range_constraints)
        #: The source of each graph input, by the name that the signature has for it.
        self.inputs: dict[str, int | str] = {}

    def run(self) -> Imported:
        tracer = Tracer(self.sizes)
        arguments = self.arguments()
        self.sizes.require_ranges()
        results = tracer.run(self.program.graph_module, *arguments)
        tracer.check_support()
        return self.finish(results)

    def arguments(self) -> list[Any]:
        """A value for each placeholder. The user's inputs come first in the graph."""
        signature, state = self.program.graph_signature, self.program.state_dict
        nodes = self.program.graph.find_nodes(op="placeholder")
        specs = dict(zip(nodes, signature.input_specs))
        leaves = [node for node in nodes if specs[node].kind == InputKind.USER_INPUT]
        values = self.declare(leaves)
        changed = {spec.target for spec in signature.output_specs}
        for node, spec in specs.items():
            if node in values or not (node.users or spec.target in changed):
                continue
            tensor = state.get(spec.target, self.program.constants.get(spec.target))
            if not isinstance(tensor, torch.Tensor):
                values[node] = None  # Whatever takes a token or an object has no definition.
            elif spec.target in changed:
                self.inputs[spec.target] = spec.target
                type = TensorType(tuple(tensor.shape), element_type(tensor.dtype))
                values[node] = self.graph.add_input(spec.target, type)
            else:
                values[node] = constant(self.graph, tensor)
        return [values.get(node) for node in nodes]

    def declare(self, leaves: list[fx.Node]) -> dict[fx.Node, Any]:
        values: dict[fx.Node, Any] = {node: node.meta.get("val") for node in leaves}
        tensors = {node: v for node, v in values.items() if isinstance(v, torch.Tensor)}
        shapes = self.sizes.input_shapes(tensors, self.labels, self.pinned)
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

    def finish(self, results: list[Any]) -> Imported:
        tensors: list[Tensor] = []
        outputs, changes = [], {}
        nodes: Any = self.program.graph.output_node().args[0]
        for spec, node, value in zip(self.program.graph_signature.output_specs, nodes, results):
            example = node.meta.get("val") if isinstance(node, fx.Node) else None
            python_type = _PYTHON_TYPES.get(type(example))
            if isinstance(example, torch.Tensor):
                element_type(example.dtype)  # It refuses a complex one.
            if spec.kind != OutputKind.USER_OUTPUT:
                if spec.target in self.inputs:
                    changes[spec.target] = value
            elif isinstance(value, Tensor | Expr):
                if isinstance(value, Expr):
                    value = fn.sizes(self.graph, [value]).reshape(())
                outputs.append(Output(len(tensors), python_type=python_type))
                tensors.append(value.astype(BOOL) if python_type is bool else value)
            else:
                outputs.append(Output(None, python_type(value) if python_type else value))
        named = {f"output{n}" if len(tensors) > 1 else "output": t for n, t in enumerate(tensors)}
        updates = []
        for name, value in changes.items():
            number = list(self.inputs).index(name)
            old = self.graph.inputs[number]
            updates.append((number, len(named)))
            message = f"the program changes the shape of {name!r}"
            named[f"{name}.new"] = value.astype(old.dtype).with_shape(old.shape, message)
        self.graph.set_outputs(named)
        return Imported(self.graph, tuple(self.inputs.values()), tuple(outputs), tuple(updates))


aten, higher_order = torch.ops.aten, torch.ops.higher_order


def _is_ready(node: fx.Node) -> bool:
    if node.target is aten.batch_norm.default and node.args[5]:
        return False  # In training it changes its statistics, though its schema does not tell.
    if node.target is higher_order.wrap_with_autocast and node.args[2]:
        return False  # The casts are not in the graph yet.
    # An op that takes only real numbers stays whole too, for the error to name it.
    return node.target in DEFINITIONS or definition_of(node) is not None


def _lacking(program: ExportedProgram) -> Iterator[Any]:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.op == "call_function" and not _is_ready(node):
                yield node.target


def decompose(program: ExportedProgram) -> ExportedProgram:
    """`program` without mutation, and with as few ops that lack a definition as can be."""
    if not list(_lacking(program)):
        return program
    table = torch.export.default_decompositions().materialize()
    table = {op: rule for op, rule in table.items() if op not in DEFINITIONS}
    table |= {op: rule for op, rule in OVERRIDES.items() if rule and op in table}
    with _idle_dropouts_as_aliases(program):
        program = _rewrite(program, table)
    # Beyond Core ATen, PyTorch has reference implementations of many more ops.
    while further := {op for op in _lacking(program) if op in decomposition_table} - set(table):
        table |= {op: decomposition_table[op] for op in further}
        with contextlib.suppress(UnsupportedError):  # Then the tracer names the ops.
            program = _rewrite(program, table)
    return program


@contextlib.contextmanager
def _idle_dropouts_as_aliases(program: ExportedProgram) -> Iterator[None]:
    """PyTorch's rule copies `x` where eager hands it back, which hides later changes in place."""
    dropouts = program.graph.find_nodes(op="call_function", target=aten.dropout.default)
    idle = {node: node.args for node in dropouts if not all(node.args[1:])}
    for node in idle:
        node.target, node.args = aten.alias.default, node.args[:1]
    try:
        yield
    finally:
        for node, args in idle.items():
            node.target, node.args = aten.dropout.default, args


def _rewrite(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern PyTorch's own code.
            return program.run_decompositions(dict(table))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UnsupportedError(f"PyTorch cannot decompose the program: {reason}") from error
