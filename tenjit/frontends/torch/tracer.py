"""Walks an FX graph and traces each node into a `tj` graph."""

import operator
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from tenjit import errors
from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr
from tenjit.errors import Error, ModelError, UnsupportedError
from tenjit.frontends.torch import ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.torch.registry import DEFINITIONS, OF_COMPLEX, Node
from tenjit.frontends.torch.values import Complex, Sizes, constant, element_type, expression

#: A line in torch or in tenjit is not the user's.
LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors))


def _op_name(node: fx.Node) -> str:
    name = str(node.target) if hasattr(node.target, "_schema") else None
    return (name or getattr(node.target, "__name__", str(node.target))).removesuffix(".default")


def _place(node: fx.Node) -> str:
    """The node, and the innermost line that made it and is not PyTorch's own."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(LIBRARIES)] or frames[1:]
    return f"node {node.name!r}" + (" at {}:{}".format(*frames[-1]) if frames else "")


class _Unknown:
    """What follows from an op that is not supported."""


class Tracer:
    """It goes on past an op that it lacks, so that nobody has to find them one by one."""

    def __init__(self, sizes: Sizes) -> None:
        self.graph, self.sizes = sizes.graph, sizes
        self.storages: dict[fx.Node, tuple[Tensor, Dim]] = {}
        #: The nodes that each complaint applies to.
        self.refusals: dict[str, dict[str, None]] = {}

    def run(self, module: fx.GraphModule, *arguments: Any) -> Any:
        """The results of `module`, which must not be used unless `check_support` passes."""
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self.attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                values[node] = self.trace(node, values)
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def attribute(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            return partial(self.body, value)
        return constant(self.graph, value) if isinstance(value, torch.Tensor) else value

    def body(self, module: fx.GraphModule, *arguments: Any) -> Any:
        """Trace a part of a higher-order op, whose symbols mean nothing outside of it."""
        outer = dict(self.sizes.symbols)
        results = self.run(module, *arguments)
        self.sizes.symbols = outer
        if any(value is _Unknown for value in torch.utils._pytree.tree_leaves(results)):
            raise _Incomplete
        return results

    def check_support(self) -> None:
        lines = [
            f"\n  {complaint} in {first}" + (f" and {len(rest)} more" if rest else "")
            for complaint, (first, *rest) in self.refusals.items()
        ]
        if lines:
            raise UnsupportedError("these ops are not supported:" + "".join(lines))

    def trace(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        example, complaint = node.meta.get("val"), _op_name(node)
        if definition := definition_of(node):
            if any(values[argument] is _Unknown for argument in node.all_input_nodes):
                return self.stand_in(example)
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                with self.graph.source(f"{complaint} {node.name!r}"):
                    result = definition(Node(node, self.sizes, values, self.storages), args, kwargs)
                    return self.conform(result, example)
            except _Incomplete:
                return self.stand_in(example)
            except UnsupportedError as error:
                complaint += f" ({error})"
            except Error as error:
                if self.refusals:  # A stand-in may be to blame.
                    return _Unknown
                error.args = (f"{complaint} in {_place(node)}: {error}",)
                raise
        elif node.target in DEFINITIONS and has_complex(node):
            complaint += " of complex numbers"
        self.refusals.setdefault(complaint, {})[_place(node)] = None
        return self.stand_in(example)

    def stand_in(self, example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return _Unknown
        try:
            shape = [self.sizes.dim(size) for size in example.shape]
            return fn.full(self.graph, shape, 1, element_type(example.dtype))
        except Error:
            return _Unknown

    def conform(self, result: Any, example: Any) -> Any:
        """`result` with the element type and the sizes that PyTorch expects of it."""
        if isinstance(example, tuple | list) and isinstance(result, Sequence):
            return [self.conform(*pair) for pair in zip(result, example)]
        if isinstance(example, torch.SymInt) and isinstance(result, int | Expr):
            self.sizes.solve(expression(example), result)
        if isinstance(result, Complex):
            return Complex(self.conform(result.real, example), self.conform(result.imag, example))
        if not (isinstance(example, torch.Tensor) and isinstance(result, Tensor)):
            return result
        message = f"PyTorch expects the shape {list(example.shape)}, got {list(result.shape)}"
        if example.ndim == 0 and result.size == 1:
            result = result.reshape(())
        if result.rank != example.ndim:
            raise ModelError(message)
        shape = tuple(map(self.spelling, result.shape, example.shape))
        result = result if shape == result.shape else result.with_shape(shape, message)
        return result.astype(element_type(example.dtype.to_real()))

    def spelling(self, ours: Dim, size: int | torch.SymInt) -> Dim:
        """PyTorch's formula for a size is the simpler, since it knows the symbols' ranges. But it
        takes them to be at least 2, so ours stays where the two differ at 1."""
        if isinstance(size, int):
            theirs: Dim | None = size
        else:
            self.sizes.solve(expression(size), ours)
            theirs = self.sizes.find(expression(size))
        if theirs is None or (isinstance(ours, Expr) and dims.estimate(ours - theirs, 1)):
            return ours
        return theirs


class _Incomplete(Exception):
    """A subgraph has results that follow from an op that is not supported."""


aten, higher_order = torch.ops.aten, torch.ops.higher_order

#: Composite ops may return an argument without their schema saying so. These never do.
_ALLOCATING = {aten.linear, aten.matmul, aten.conv1d, aten.conv2d, aten.conv3d}
_ALLOCATING |= {aten.batch_norm, aten.layer_norm, aten.group_norm}
#: These do not look at the elements, so their usual definitions serve complex tensors too.
_PASSING_ON = {operator.getitem, higher_order.wrap_with_set_grad_enabled, aten.sym_size.int}
_PASSING_ON |= {aten._assert_tensor_metadata.default}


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


def has_complex(node: fx.Node) -> bool:
    examples = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return any(isinstance(example, torch.Tensor) and example.is_complex() for example in examples)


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
