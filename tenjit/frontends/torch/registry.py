"""How a Python function becomes the definition of an ATen op.

It gets the op's positional arguments in order, with defaults filled in, and may leave out those at
the end that make no difference to it. It gets the keyword-only arguments that it names. Its results
are cast to the element types that PyTorch has worked out for them.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import fx
from torch._ops import OpOverload

from tenjit.dialect import Graph, Tensor
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr, Shape
from tenjit.dialect.types import DType, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.values import Sizes, element_type

#: A symbolic int or bool is a `Dim`, and a symbolic float is a float64 tensor of rank 0.
Scalar: TypeAlias = Tensor | float | Expr
Ints: TypeAlias = Sequence[int]
Dims: TypeAlias = Sequence[Dim]

Function = TypeVar("Function", bound=Callable[..., Any])

#: Arguments that say where a result lies, or what `Node.dtype` says too.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_IMPLIED |= {"requires_grad"}


@dataclass(frozen=True)
class Node:
    """What a definition with a parameter called `node` learns about the node."""

    source: fx.Node
    sizes: Sizes
    #: What each earlier node of its graph has become.
    values: Mapping[fx.Node, Any]
    #: For a tensor that need not fill its storage: that, as a vector, and where in it it starts.
    storages: dict[fx.Node, tuple[Tensor, Dim]]

    @property
    def graph(self) -> Graph:
        return self.sizes.graph

    @property
    def example(self) -> Any:
        """PyTorch's stand-in for the result, or for the first of several."""
        value = self.source.meta["val"]
        return value[0] if isinstance(value, tuple | list) else value

    @property
    def dtype(self) -> DType:
        """That of the result, or of its real part."""
        return element_type(self.example.dtype.to_real())

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes.dim, self.example.shape))

    def uses(self, result: int) -> bool:
        """Whether anything reads that one of several results."""
        return any(user.args[1:] == (result,) and user.users for user in self.source.users)

    def promoted(self) -> DType:
        """The type that the first two arguments are compared in."""
        return element_type(torch.result_type(*map(_stand_in, self.source.args[:2])))

    def tensor(self, value: Scalar, dtype: DType | None = None) -> Tensor:
        """`value` in `dtype`, or else in the result's type. Integers wrap, as PyTorch's do."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(value, Expr):
            value = fn.sizes(self.graph, [value]).reshape(())
        if isinstance(value, Tensor):
            return value.astype(dtype)
        if isinstance(value, complex):
            raise UnsupportedError("complex numbers are not supported")
        with np.errstate(all="ignore"):
            return self.graph.constant(np.asarray(value).astype(dtype))

    def wide(self, value: Scalar) -> Tensor:
        """`value` in the type that the result is computed in: float32, for halves."""
        return self.tensor(value, widened(self.dtype))


def _stand_in(argument: Any) -> Any:
    value = argument.meta["val"] if isinstance(argument, fx.Node) else argument
    if isinstance(value, torch.Tensor):
        return torch.empty((1,) * value.ndim, dtype=value.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    #: How many of the first arguments are brought to the type that the result is computed in.
    promotes: int = 0

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def arity(self) -> int | None:
        kinds = [parameter.kind for parameter in self.parameters.values()]
        variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        return None if variadic else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)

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

#: By op, by the Python function that a graph applies to symbolic numbers, or by the name of an op
#: that another library may register.
DEFINITIONS: Table = {}
#: For the nodes that take or give complex tensors.
OF_COMPLEX: Table = {}
#: Functions of torch's tensors that AOTAutograd traces in place of an op, below autograd.
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
#: The same above autograd, where torch would take an op apart itself. With None it stays whole.
OVERRIDES: dict[OpOverload, Callable[..., Any] | None] = {}


def overloads(names: str) -> Iterator[OpOverload]:
    """Those that `names` lists, such as "add.Tensor relu prims::neg"."""
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        yield getattr(
            getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default"
        )


def aten(
    names: str, promotes: int = 0, table: Table = DEFINITIONS
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(overloads(names), Definition(function, promotes)))
        return function

    return register


def _entering(table: dict[OpOverload, Any], names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(overloads(names), function))
        return function

    return register


decomposition, override = partial(_entering, DECOMPOSITIONS), partial(_entering, OVERRIDES)


def derivative(name: str) -> Callable[[Function], Function]:
    """Replace autograd's formula. The rule gets the results' gradients, the results, and the op's
    arguments, of which the tensors come first. It gives the gradients of those tensors."""
    (op,) = overloads(name)

    def register(rule: Function) -> Function:
        class Differentiable(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, kwargs: Any, *args: Any) -> Any:
                with torch._C._AutoDispatchBelowAutograd():
                    results = op(*args, **kwargs)
                tensors = [x for x in args if isinstance(x, torch.Tensor)]
                ctx.count, ctx.rest, ctx.kwargs = len(tensors), args[len(tensors) :], kwargs
                ctx.save_for_backward(*tensors, *torch.utils._pytree.tree_leaves(results))
                return results

            @staticmethod
            def backward(ctx: Any, *gradients: Any) -> Any:
                tensors, results = ctx.saved_tensors[: ctx.count], ctx.saved_tensors[ctx.count :]
                with torch._C._DisableAutocast():
                    found = rule(gradients, results, *tensors, *ctx.rest, **ctx.kwargs)
                return None, *found, *(None for _ in ctx.rest)

        OVERRIDES[op] = lambda *args, **kwargs: Differentiable.apply(kwargs, *args)
        return rule

    return register


def python(*targets: Any) -> Callable[[Function], Function]:
    """Define functions that are not ATen's, such as `operator.add`."""

    def register(function: Function) -> Function:
        DEFINITIONS.update(dict.fromkeys(targets, Definition(function)))
        return function

    return register


def fixed(values: Dims, role: str) -> tuple[int, ...]:
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError(f"{role} must be fixed, got {list(values)}")
    return tuple(values)  # type: ignore[arg-type]
