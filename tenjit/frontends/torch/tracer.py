"""Walks an FX graph, and traces the definition of each node into a `tj` graph."""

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
from tenjit.frontends.torch.registry import DEFINITIONS, Node
from tenjit.frontends.torch.values import SymbolicSizes, constant, element_type, expression

#: The folders of torch and tenjit. A stack frame in them is not the user's code.
LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors))


class _Unknown:
    """The value of a node that depends on an unsupported op, when no dummy can be made."""


class _Incomplete(Exception):
    """Raised when a result of a subgraph depends on an unsupported op."""


class FxTracer:
    """Translates FX graphs into `sizes.graph`. It continues past an unsupported op with a dummy
    result, so that one error can list them all."""

    def __init__(self, sizes: SymbolicSizes) -> None:
        self.graph, self.sizes = sizes.graph, sizes
        self.storages: dict[fx.Node, tuple[Tensor, Dim]] = {}
        #: The locations of the nodes of each unsupported op, as an ordered set.
        self.refusals: dict[str, dict[str, None]] = {}

    def run(self, module: fx.GraphModule, *arguments: Any) -> Any:
        """Trace `module`, and return its results."""
        results = self.walk(module, *arguments)
        lines = [
            f"\n  {description} in {first}" + (f" and {len(rest)} more" if rest else "")
            for description, (first, *rest) in self.refusals.items()
        ]
        if lines:
            raise UnsupportedError("these ops are not supported:" + "".join(lines))
        return results

    def walk(self, module: fx.GraphModule, *arguments: Any) -> Any:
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
        """Trace a subgraph of a higher-order op. The symbols that it binds are local to it."""
        outer = dict(self.sizes.symbols)
        results = self.walk(module, *arguments)
        self.sizes.symbols = outer
        if any(value is _Unknown for value in torch.utils._pytree.tree_leaves(results)):
            raise _Incomplete
        return results

    def trace(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        """The value of one `call_function` node, given the `values` of the nodes before it."""
        example, description = node.meta.get("val"), _op_name(node)
        if definition := definition_of(node):
            if any(values[argument] is _Unknown for argument in node.all_input_nodes):
                return self.dummy(example)
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                with self.graph.source(f"{description} {node.name!r}"):
                    result = definition(Node(node, self.sizes, values, self.storages), args, kwargs)
                    return self.conform(result, example)
            except _Incomplete:
                return self.dummy(example)
            except UnsupportedError as error:
                description += f" ({error})"
            except Error as error:
                if self.refusals:  # A dummy may have caused the error.
                    return _Unknown
                error.args = (f"{description} in {_location(node)}: {error}",)
                raise
        self.refusals.setdefault(description, {})[_location(node)] = None
        return self.dummy(example)

    def dummy(self, example: Any) -> Any:
        """A tensor with the type of `example`, to stand for the result of an unsupported op."""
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
        if not (isinstance(example, torch.Tensor) and isinstance(result, Tensor)):
            return result
        message = f"PyTorch expects the shape {list(example.shape)}, got {list(result.shape)}"
        if example.ndim == 0 and result.size == 1:
            result = result.reshape(())
        if result.rank != example.ndim:
            raise ModelError(message)
        shape = tuple(map(self.simplest_size, result.shape, example.shape))
        result = result if shape == result.shape else result.with_shape(shape, message)
        return result.astype(element_type(example.dtype))

    def simplest_size(self, ours: Dim, size: int | torch.SymInt) -> Dim:
        """Choose between our formula for a size and PyTorch's.

        PyTorch's is simpler, because it knows the ranges of the symbols. But it takes each symbol
        to be at least 2, so ours is kept if the two differ at 1.
        """
        theirs = size if isinstance(size, int) else self.sizes.solve(expression(size), ours)
        return ours if isinstance(ours, Expr) and dims.estimate(ours - theirs, 1) else theirs


aten = torch.ops.aten

#: Composite ops may return an argument without their schema saying so. These never do.
_ALLOCATING = {aten.linear, aten.matmul, aten.conv1d, aten.conv2d, aten.conv3d}
_ALLOCATING |= {aten.batch_norm, aten.layer_norm, aten.group_norm}


def definition_of(node: fx.Node) -> Callable[..., Any] | None:
    """The definition that translates `node`, if there is one. An element-wise op in place gets the
    definition of its functional variant, provided that nothing else can see the tensor change."""
    op: Any = node.target
    if isinstance(op, OpOverload) and op._schema.is_mutable and _is_private(node.args[0]):
        twin = getattr(aten, op._opname.removesuffix("_"), None) if op.namespace == "aten" else None
        op = getattr(twin, op._overloadname, None)
        return DEFINITIONS.get(op) if op and torch.Tag.pointwise in op.tags else None
    return DEFINITIONS.get(op) or DEFINITIONS.get(str(op))


def _is_private(node: Any) -> bool:
    """Whether `node` is a tensor that has one user and shares its memory with no other."""
    if not isinstance(node, fx.Node) or len(node.users) > 1:
        return False
    if not isinstance(op := node.target, OpOverload):
        return False
    if op._schema.is_mutable:
        return _is_private(node.args[0])
    composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return op.overloadpacket in _ALLOCATING or (torch.Tag.pointwise in op.tags and not composite)


def _op_name(node: fx.Node) -> str:
    name = str(node.target) if hasattr(node.target, "_schema") else None
    return (name or getattr(node.target, "__name__", str(node.target))).removesuffix(".default")


def _location(node: fx.Node) -> str:
    """Name `node` and the innermost line of the user's code that made it."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(LIBRARIES)] or frames[1:]
    return f"node {node.name!r}" + (" at {}:{}".format(*frames[-1]) if frames else "")
