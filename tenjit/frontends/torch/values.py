"""Converts PyTorch's element types, constant tensors and symbolic sizes to the dialect's.

A symbolic size is a SymPy expression in PyTorch, and a `Dim` here.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from torch import fx

from tenjit.dialect import Graph, Tensor, control, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BFLOAT16, ELEMENT_TYPES, INT64, Array, DType
from tenjit.errors import Error, UnsupportedError

#: The names of symbolic axes, by placeholder and axis.
AxisLabels: TypeAlias = Mapping[str, Mapping[int, str]]

TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.name) for dtype in ELEMENT_TYPES
}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return _DTYPES[dtype]


def to_array(tensor: torch.Tensor) -> Array:
    """The elements of a constant as a NumPy array. They are copied only from a GPU."""
    if tensor.layout != torch.strided or tensor.is_meta:
        raise UnsupportedError("only dense tensors that hold data are supported")
    dtype, tensor = element_type(tensor.dtype), tensor.detach().cpu().resolve_conj().resolve_neg()
    return np.asarray(tensor.view(torch.int16) if dtype == BFLOAT16 else tensor).view(dtype)


def constant(graph: Graph, tensor: torch.Tensor) -> Tensor:
    return graph.constant(to_array(tensor))


#: A bound that no size reaches. Data-dependent integers are clamped to it.
_LIMIT = 1 << 48


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b` for a `b` that may be provably negative. `dims.floordiv` needs a positive one."""
    return dims.floordiv(-a, -b) if dims.is_nonnegative(-b) else dims.floordiv(a, b)


def modulo(a: Dim, b: Dim) -> Dim:
    return -dims.mod(-a, -b) if dims.is_nonnegative(-b) else dims.mod(a, b)


#: SymPy's and PyTorch's functions of sizes, by the names of their classes.
_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Add": lambda *terms: dims.total(terms),
    "Mul": lambda *factors: dims.product(factors),
    "FloorDiv": floor_divide,
    "CleanDiv": floor_divide,
    "Mod": modulo,
    "PythonMod": modulo,
    "Min": dims.minimum,
    "Max": dims.maximum,
}


class SymbolicSizes:
    """The `Dim` that each of PyTorch's size symbols stands for in `graph`."""

    def __init__(self, graph: Graph, ranges: Mapping[sympy.Expr, Any]) -> None:
        self.graph, self.ranges = graph, ranges
        self.symbols: dict[sympy.Expr, Dim] = {}

    def find(self, size: sympy.Expr) -> Dim | None:
        """`size` as a `Dim`, or None if a `Dim` cannot express it or a symbol in it is unbound."""
        if size.is_Integer:
            return int(size)
        if size.is_Symbol or size in self.symbols:
            return self.symbols.get(size)
        arguments: list[Any] = [self.find(argument) for argument in size.args]
        if any(argument is None for argument in arguments):
            return None
        if size.is_Pow and isinstance(arguments[1], int) and arguments[1] >= 0:
            return dims.product([arguments[0]] * arguments[1])
        function = _FUNCTIONS.get(type(size).__name__)
        return function(*arguments) if function else None

    def dim(self, size: int | torch.SymInt) -> Dim:
        if (found := self.find(expression(size))) is None:
            raise UnsupportedError(f"the size {size} is not supported")
        return found

    def solve(self, size: sympy.Expr, value: Dim) -> Dim:
        """Record that `size == value`, and return `size` as a `Dim`.

        If `size` is linear in its one unbound symbol, this binds that symbol. A formula that a
        `Dim` cannot express, such as `int(1.7 * n)`, is remembered as a whole.
        """
        unknown = [symbol for symbol in size.free_symbols if symbol not in self.symbols]
        if len(unknown) == 1:
            rest, term = size.as_independent(*unknown, as_Add=True)
            factor, offset = term / unknown[0], self.find(rest)
            if factor.is_Integer and offset is not None:
                self.symbols[unknown[0]] = floor_divide(value - offset, int(factor))
        if (found := self.find(size)) is None:
            found = self.symbols[size] = value
        return found

    def bind(self, scalar: Tensor, size: sympy.Expr, role: str) -> Dim:
        """Read an integer tensor of one element as a data-dependent `Dim`. `size` is PyTorch's
        symbol for the value, and `role` describes it in error messages."""
        scalar = scalar.astype(INT64).reshape((1,))
        if size in self.ranges and self.ranges[size].lower >= 0:
            return control.bind_sizes(scalar, f"{role} must not be negative")[0]
        (value,) = control.bind_integers(scalar)
        for signed in (value, -value):  # Fail the call if the value was clamped.
            self.graph.require_at_most(signed, _LIMIT - 1, f"{role} must be within 2**48 of 0")
        return value

    def input_shapes(
        self, tensors: Mapping[fx.Node, torch.Tensor], labels: AxisLabels, pinned: Mapping[str, int]
    ) -> dict[fx.Node, list[Dim]]:
        """The shape to declare for each input tensor. `pinned` gives some labels a fixed size. A
        graph's inputs have only plain symbols, so a size such as `2*n` gets one of its own."""
        axes = [
            (expression(size), labels.get(node.name, {}).get(axis), f"{node.name}_{axis}")
            for node, example in tensors.items()
            for axis, size in enumerate(example.shape)
        ]
        found: dict[Any, Dim] = {}
        seen: dict[str, None] = {}
        for size, label, default in sorted(axes, key=lambda a: (not a[0].is_Symbol, not a[1])):
            if size.is_Integer:
                found[size] = int(size)
            elif size not in found:
                label = label or default
                found[size] = pinned[label] if label in pinned else self.graph.symbol(label)
                self.solve(size, found[size])
            if label:
                seen[label] = None
            if label and label in pinned:
                message = f"the dimension {label!r} cannot be {pinned[label]}"
                self.graph.require(found[size] - pinned[label], message)
        if unknown := [label for label in pinned if label not in seen]:
            listed = ", ".join(map(repr, seen)) or "none"
            raise Error(f"there is no dimension {unknown[0]!r} to pin; the inputs have {listed}")
        return {node: [found[expression(n)] for n in t.shape] for node, t in tensors.items()}

    def integer(self, scalar: Tensor, example: torch.SymInt, name: str) -> Dim:
        """The value of an input that is a symbolic int, and is passed in `scalar`."""
        size = expression(example)
        if (bound := self.find(size)) is not None:
            return bound
        value = self.bind(scalar, size, f"the input {name!r}")
        self.solve(size, value)
        return value

    def require_ranges(self) -> None:
        """Make each call check that the symbols lie in the ranges that they were exported for.

        PyTorch traces as if sizes were at least 2, yet its programs also take 0 and 1. So only a
        lower bound above 2 is checked.
        """
        for size, bounds in self.ranges.items():
            if not size.is_Symbol or (value := self.find(size)) is None:
                continue
            message = f"the program was exported for {value} at"
            least, most = bounds.lower, bounds.upper
            if least > 2:
                self.graph.require_at_most(int(least), value, f"{message} least {least}")
            if most < _LIMIT:
                self.graph.require_at_most(value, int(most), f"{message} most {most}")
