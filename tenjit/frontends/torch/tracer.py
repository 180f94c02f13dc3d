"""Walks an FX graph and traces each node into a `tj` graph."""

import operator
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tenjit import errors
from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr
from tenjit.errors import Error, ModelError, UnsupportedError
from tenjit.frontends.torch import ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.torch.decompose import definition_of, has_complex
from tenjit.frontends.torch.elements import Complex, constant, element_type
from tenjit.frontends.torch.registry import DEFINITIONS, Node
from tenjit.frontends.torch.sizes import Sizes, expression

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
