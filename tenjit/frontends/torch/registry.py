"""The tables of ATen ops, and the decorators that fill them.

A *definition* is a function over `Tensor` that computes an op, and is registered with `@aten`. It
receives the op's positional arguments in order, with defaults filled in, and may leave out trailing
ones that it does not need. It receives the keyword-only arguments that it names, and a `Node` if it
has a parameter `node`. Its results are cast to the element types that PyTorch has inferred.

`@decomposition`, `@override` and `@derivative` register functions over torch's own tensors instead,
which PyTorch traces before tenjit sees the graph.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tenjit.dialect import Graph, Tensor, autodiff, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr, Shape
from tenjit.dialect.types import COMPLEXES, DType, complex_dtype, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.values import SymbolicSizes, element_type

#: A symbolic int or bool is a `Dim`, and a symbolic float is a float64 tensor of rank 0.
Scalar: TypeAlias = Tensor | complex | Expr
PYTHON_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}
Ints: TypeAlias = Sequence[int]
Dims: TypeAlias = Sequence[Dim]

Function = TypeVar("Function", bound=Callable[..., Any])

#: Arguments that a definition may ignore: they say where a result is stored, or repeat its type.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_IMPLIED |= {"requires_grad", "out_int32"}

#: For `autodiff.vjp`, PyTorch's derivatives where they are not JAX's. A tie of a maximum or a
#: minimum goes to the second operand, which is the bound of a clamp.
KINKS: autodiff.Rules = {
    ops.Abs: [lambda g, y, x: g * fn.sign(x)],
    ops.Max: [lambda g, y, a, b: fn.where(a <= b, 0, g), lambda g, y, a, b: fn.where(a <= b, g, 0)],
    ops.Min: [lambda g, y, a, b: fn.where(a >= b, 0, g), lambda g, y, a, b: fn.where(a >= b, g, 0)],
}


@dataclass(frozen=True)
class Node:
    """The FX node that a definition is translating, and what PyTorch has inferred about it."""

    source: fx.Node
    sizes: SymbolicSizes
    #: The translation of each earlier node of the same graph.
    values: Mapping[fx.Node, Any]
    #: For each tensor that need not fill its storage: the storage as a vector, and the offset.
    storages: dict[fx.Node, tuple[Tensor, Dim]]

    @property
    def graph(self) -> Graph:
        return self.sizes.graph

    @property
    def example(self) -> Any:
        """PyTorch's fake tensor or symbolic number for the result, or for the first of several."""
        value = self.source.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def dtype(self) -> DType:
        """The element type of the result."""
        return element_type(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes.dim, self.example.shape))

    def uses(self, result: int) -> bool:
        """Whether anything reads the result of that number, for an op that has several."""
        return any(user.args[1:] == (result,) and user.users for user in self.source.users)

    def promoted(self) -> DType:
        """The type to which PyTorch promotes the first two arguments, as for a comparison."""
        return element_type(torch.result_type(*map(_promotion_example, self.source.args[:2])))

    def tensor(self, value: Scalar, dtype: DType | None = None) -> Tensor:
        """`value` as a tensor of `dtype`, by default the result's. Integers wrap, as in PyTorch."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(value, Expr):
            value = fn.sizes(self.graph, [value]).reshape(())
        if isinstance(value, Tensor):
            return value.astype(dtype)
        if isinstance(value, complex) and dtype.kind != "c":
            return self.graph.constant(value).astype(dtype)
        with np.errstate(all="ignore"):
            return self.graph.constant(np.asarray(value).astype(dtype))

    def wide(self, value: Scalar) -> Tensor:
        """`value` in the type that the result is computed in, which is float32 for halves."""
        dtype = widened(self.dtype)
        is_complex = isinstance(value, Tensor) and value.dtype in COMPLEXES  # As for `abs`.
        return self.tensor(value, complex_dtype(dtype) if is_complex else dtype)


def _promotion_example(argument: Any) -> Any:
    """A value that `torch.result_type` treats as it would `argument`."""
    value = argument.meta["val"] if isinstance(argument, fx.Node) else argument
    if isinstance(value, torch.Tensor):
        return torch.empty((1,) * value.ndim, dtype=value.dtype, device="meta")
    return PYTHON_TYPES[type(value)](0) if type(value) in PYTHON_TYPES else value


@dataclass(frozen=True)
class Definition:
    """A function that defines an op. Calling this adapts a node's arguments to its parameters."""

    function: Callable[..., Any]
    #: How many of the first arguments are cast to the type that the result is computed in.
    promotes: int = 0

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def arity(self) -> int | None:
        kinds = [parameter.kind for parameter in self.parameters.values()]
        variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        return None if variadic else len(kinds) - kinds.count(inspect.Parameter.KEYWORD_ONLY)

    def __call__(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        positional, named = list(args), {}
        if isinstance(op := node.source.target, OpOverload):
            for slot in op._schema.arguments[len(args) :]:
                value = kwargs.get(slot.name, slot.default_value)
                if not slot.kwarg_only:
                    positional.append(value)
                elif slot.name in self.parameters:
                    named[slot.name] = value
                elif slot.name not in _IMPLIED and value != slot.default_value:
                    raise UnsupportedError(f"the argument {slot.name!r} is not supported")
        positional[: self.promotes] = [
            None if value is None else node.wide(value) for value in positional[: self.promotes]
        ]
        if "node" in self.parameters:
            named["node"] = node
        return self.function(*positional[: self.arity], **named)


Table: TypeAlias = dict[Any, Callable[[Node, Sequence[Any], Mapping[str, Any]], Any]]

#: The definitions. A key is an op, a Python function that graphs apply to symbolic numbers, or the
#: name of an op that another library may register.
DEFINITIONS: Table = {}
#: Functions that AOTAutograd traces in place of an op, after autograd has seen the op.
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
#: Functions that replace torch's own decomposition of an op, before autograd. None keeps the op.
OVERRIDES: dict[OpOverload, Callable[..., Any] | None] = {}


def overloads(names: str) -> Iterator[OpOverload]:
    """The op overloads in a list of names, such as "add.Tensor relu prims::neg"."""
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        library = getattr(torch.ops, namespace or "aten")
        yield getattr(getattr(library, packet), overload or "default")


def _register(
    table: dict[Any, Any], keys: Iterable[Any], wrap: Any = None
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(keys, wrap(function) if wrap else function))
        return function

    return register


def aten(names: str, promotes: int = 0) -> Callable[[Function], Function]:
    """Register a definition of the ops `names`. See `Definition` for `promotes`."""
    return _register(DEFINITIONS, overloads(names), partial(Definition, promotes=promotes))


def python(*targets: Any) -> Callable[[Function], Function]:
    """Register a definition of targets that are not ATen ops, such as `operator.add`."""
    return _register(DEFINITIONS, targets, Definition)


def decomposition(names: str) -> Callable[[Function], Function]:
    return _register(DECOMPOSITIONS, overloads(names))


def override(names: str) -> Callable[[Function], Function]:
    return _register(OVERRIDES, overloads(names))


def derivative(name: str) -> Callable[[Function], Function]:
    """Register a rule that replaces autograd's formula for an op.

    The rule receives the gradients of the results, the results, and the op's arguments, among which
    the tensors must come first. It returns the gradients of those tensors.
    """
    (op,) = overloads(name)
    return _register(OVERRIDES, [op], partial(_differentiable, op))


def _differentiable(op: OpOverload, rule: Callable[..., Any]) -> Callable[..., Any]:
    class Differentiable(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, kwargs: Any, *args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                results = op(*args, **kwargs)
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            ctx.count, ctx.rest, ctx.kwargs = len(tensors), args[len(tensors) :], kwargs
            ctx.save_for_backward(*tensors, *pytree.tree_leaves(results))
            return results

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            tensors, results = ctx.saved_tensors[: ctx.count], ctx.saved_tensors[ctx.count :]
            with torch._C._DisableAutocast():
                found = rule(gradients, results, *tensors, *ctx.rest, **ctx.kwargs)
            return None, *found, *(None for _ in ctx.rest)

    return lambda *args, **kwargs: Differentiable.apply(kwargs, *args)


def _specialize(positions: Ints, *args: Any, **_: Any) -> Any:
    """Make Dynamo guard on the arguments at `positions`, or on their shapes, and keep the op."""
    for value in pytree.tree_leaves([args[n] for n in positions if n < len(args)]):
        for size in getattr(value, "shape", [value]):
            if isinstance(size, torch.SymInt) and size.node.has_hint():
                int(size)
    return NotImplemented


# The arguments that these ops' definitions take only with fixed sizes.
decomposition("convolution")(partial(_specialize, [1, 3, 4, 5, 7, 8]))
decomposition("slice.Tensor")(partial(_specialize, [4]))
decomposition("slice_scatter")(partial(_specialize, [5]))


def fixed(values: Dims, role: str) -> tuple[int, ...]:
    """`values` as ints. A symbolic one is refused, in a message that calls them `role`."""
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError(f"{role} must be fixed, got {list(values)}")
    return tuple(values)  # type: ignore[arg-type]
