"""Has PyTorch rewrite a program into ops that have a definition here.

That traces the whole program again, which takes longer than all else in importing it, so a program
that needs no rewriting is left alone.
"""

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.registry import DEFINITIONS, OF_COMPLEX, OVERRIDES

aten, higher_order = torch.ops.aten, torch.ops.higher_order

#: Composite ops may hand back an argument without their schema saying so. These never do.
_ALLOCATING = {aten.linear, aten.matmul, aten.conv1d, aten.conv2d, aten.conv3d}
_ALLOCATING |= {aten.batch_norm, aten.layer_norm, aten.group_norm}
#: These do not look at the elements.
_PASSING_ON = {operator.getitem, higher_order.wrap_with_set_grad_enabled, aten.sym_size.int}
_PASSING_ON |= {aten._assert_tensor_metadata.default}


def has_complex(node: fx.Node) -> bool:
    examples = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return any(isinstance(example, torch.Tensor) and example.is_complex() for example in examples)


def definition_of(node: fx.Node) -> Callable[..., Any] | None:
    """An op in place counts as its pure twin where nothing else can see the tensor change."""
    op: Any = node.target
    if has_complex(node) and op not in _PASSING_ON:
        return OF_COMPLEX.get(op)
    if isinstance(op, OpOverload) and op._schema.is_mutable and _is_private(node.args[0]):
        twin = getattr(aten, op._opname.removesuffix("_"), None) if op.namespace == "aten" else None
        op = getattr(twin, op._overloadname, None)
        return DEFINITIONS.get(op) if op and torch.Tag.pointwise in op.tags else None
    return DEFINITIONS.get(op) or DEFINITIONS.get(str(op))


def _is_private(node: Any) -> bool:
    """Whether a tensor has one user, and memory of its own."""
    if not isinstance(node, fx.Node) or len(node.users) > 1:
        return False
    if not isinstance(op := node.target, OpOverload):
        return False
    if op._schema.is_mutable:
        return _is_private(node.args[0])
    composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return op.overloadpacket in _ALLOCATING or (torch.Tag.pointwise in op.tags and not composite)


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
