"""`onnx_op`, which makes a Python function the definition of an ONNX op, and the types it uses.

A node's inputs are passed by position and its attributes by name. So an attribute that became an
input in a later opset is a single parameter. A parameter's annotation says what it receives:

- `Tensor`: the input as it is.
- `int`, `bool`, `Ints` or `Floats`: the input's elements, which must be compile-time constants.
- `Sizes`: the input's elements as `Dim`s, which may be data-dependent.
- `Literal[...]`: an attribute, which is refused if it has any other value.
- A `ParameterGroup`: the inputs and attributes that its fields stand for.

A parameter called `node` receives an `OnnxNode`.
"""

import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

from onnx import GraphProto

from tenjit import limits
from tenjit.dialect import Graph, Tensor, control, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Variable
from tenjit.dialect.interpreter import Memo, static_value
from tenjit.dialect.types import INT64, DType
from tenjit.errors import ModelError, UnsupportedError, ValuesNeeded
from tenjit.frontends.decompositions import expect as expect

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Sizes: TypeAlias = Sequence[Dim]
#: An integer: a `Dim` if it follows from constants and sizes, and otherwise an int64 scalar.
DimOrTensor: TypeAlias = Dim | Tensor

_Traced = TypeVar("_Traced", bound=Callable[..., Any])

OLDEST_OPSET = 7
#: The most elements that an input may have for a model to be compiled for each of its values.
LARGEST_PARAMETER = 64
#: The definitions of each op, newest first. A non-standard op's name starts with its domain.
DEFINITIONS: dict[str, list["OnnxDefinition"]] = {}


def onnx_op(*op_types: str, since: int = 1, domain: str = "") -> Callable[[_Traced], _Traced]:
    """Register a function as the definition of `op_types`, from opset `since` of `domain` on.

    Another definition of the same op with a later `since` takes over from that opset.
    """

    def register(function: _Traced) -> _Traced:
        for op_type in op_types:
            versions = DEFINITIONS.setdefault(full_name(domain, op_type), [])
            versions.append(OnnxDefinition(function, since))
            versions.sort(key=lambda definition: -definition.since)
        return function

    return register


def find_definition(op_type: str, opset: int, domain: str = "") -> "OnnxDefinition | None":
    versions = DEFINITIONS.get(full_name(domain, op_type), ())
    return next((definition for definition in versions if definition.since <= opset), None)


def full_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


class ParameterGroup:
    """The base of dataclasses whose fields are parameters that several definitions share."""


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence. Its length is a compile-time constant."""

    items: tuple[Tensor, ...]
    dtype: DType

    @property
    def type(self) -> str:
        return f"a sequence of {self.dtype}"


@dataclass(frozen=True)
class EmptyOptional:
    """An ONNX optional without an element. One with an element is represented by the element."""

    type = "an empty optional"


#: What a name in an ONNX graph can stand for. Only tensors reach the compiled program.
OnnxValue: TypeAlias = Tensor | TensorList | EmptyOptional


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, such as a loop's body. Each call traces it at the insertion point."""

    proto: GraphProto
    trace: Callable[[Sequence[OnnxValue]], list[OnnxValue]]

    def __call__(self, *inputs: OnnxValue) -> list[OnnxValue]:
        return self.trace(inputs)


def tensors_only(values: Sequence[OnnxValue | None], role: str) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise ModelError(f"expected {role} to be tensors")
    return tensors


@dataclass(frozen=True)
class OnnxNode:
    """The context in which a node is traced, and ways to get numbers out of its inputs.

    Each method's `role` names the input in error messages.
    """

    graph: Graph
    opset: int
    #: How many outputs the node has, not counting omitted ones at the end.
    outputs: int
    memo: Memo
    #: For each data-dependent symbol in the whole model, the tensor that it was read from.
    bound_symbols: dict[Variable, Tensor] = field(default_factory=dict)

    def constants(self, tensor: Tensor, role: str) -> list[Any]:
        """The elements of `tensor` as Python numbers. They must be compile-time constants."""
        _check_length(tensor, role)
        value = static_value(tensor, self.memo)
        if value is None:
            self.request_values([tensor], f"{role} must be known to compile")
            raise UnsupportedError(
                f"{role} depends on run-time data; it must follow from constants, the sizes of"
                f" inputs, or inputs of at most {LARGEST_PARAMETER} elements"
            )
        found = value.ravel().tolist()
        if not all(isinstance(entry, int | float) for entry in found):
            self.request_values([tensor], f"{role} must be a constant")
            raise UnsupportedError(f"{role} must be a constant, got {found}")
        return found

    def integers(self, tensor: Tensor, role: str) -> list[DimOrTensor]:
        """The elements of an integer tensor, each as a `Dim` unless it is data-dependent."""
        _check_length(tensor, role)
        if (value := static_value(tensor, self.memo)) is not None:
            return value.ravel().tolist()
        if not isinstance(count := tensor.size, int):
            self.request_values([tensor], f"the length of {role} must be known to compile")
            raise UnsupportedError(f"the length of {role} must be fixed, got {count}; pin it")
        vector = tensor.reshape([count])
        return [_element(vector, number, self.memo) for number in range(count)]

    def integer(self, tensor: Tensor, role: str) -> DimOrTensor:
        """Like `integers`, for a tensor with one element."""
        return self.integers(tensor.reshape(()), role)[0]

    def bind(self, entries: Sequence[DimOrTensor], message: str | None) -> list[Dim]:
        """Turn `entries` into `Dim`s, by binding a new symbol to each that is a tensor.

        With a `message`, a negative value fails the call with it. Without one, any sign will do.
        """
        tensors = [entry for entry in entries if isinstance(entry, Tensor)]
        found: Sequence[Dim] = ()
        if tensors:
            joined = fn.concat([entry.reshape([1]) for entry in tensors], 0)
            found = (
                control.bind_sizes(joined, message) if message else control.bind_integers(joined)
            )
            for tensor, size in zip(tensors, found):
                self.bound_symbols.update(dict.fromkeys(dims.variables(size), tensor))
        remaining = iter(found)
        return [next(remaining) if isinstance(entry, Tensor) else entry for entry in entries]

    def sizes(self, tensor: Tensor, role: str) -> list[Dim]:
        """The elements of `tensor` as non-negative `Dim`s, which may be data-dependent."""
        return self.bind(self.integers(tensor, role), f"{role} cannot be negative")

    def as_tensor(self, entry: DimOrTensor) -> Tensor:
        return entry if isinstance(entry, Tensor) else fn.sizes(self.graph, [entry]).reshape(())

    def request_values(self, tensors: Iterable[Tensor], why: str) -> None:
        """Raise `ValuesNeeded` if `tensors` depend only on constants and on small graph inputs.

        The caller of the importer can then import again, with those inputs as constants.
        """
        reached, pending, bound = set(), list(tensors), self.bound_symbols
        while pending:
            if (current := pending.pop()) not in reached:
                reached.add(current)
                symbols = current.op.variables if current.op else ()
                pending += [*current.operands, *(bound[s] for s in symbols if s in bound)]
        origins = [origin for origin in reached if origin.op is None]
        names = dict(zip(self.graph.inputs, self.graph.input_names))
        if origins and all(origin in names and _is_small(origin) for origin in origins):
            needed = [name for origin, name in names.items() if origin in reached]
            listed = ", ".join(map(repr, needed))
            raise ValuesNeeded(f"{why}, which needs the value of {listed}", needed)


def _check_length(tensor: Tensor, role: str) -> None:
    if isinstance(tensor.size, int) and tensor.size > limits.LIST_LENGTH:
        limit = f"the limit is {limits.LIST_LENGTH:,}"
        raise UnsupportedError(f"{role} has {tensor.size:,} elements, and {limit}")


def _element(vector: Tensor, number: int, memo: Memo) -> DimOrTensor:
    """`vector[number]`, as a `Dim` if possible, even if other elements are data-dependent."""
    static = _static_element(vector, (number,), memo)
    return vector.narrow(0, number, 1).reshape(()).astype(INT64) if static is None else static


def _static_element(tensor: Tensor, at: indexing.Position, memo: Memo) -> DimOrTensor | None:
    """The element at `at`, found by looking through views and concats. None if it is data."""
    base, position = tensor.unview(at)
    if dims.variables(*position):
        return None
    if (value := static_value(base, memo)) is not None:
        return value.item(position)  # type: ignore[arg-type]
    if not isinstance(base.op, ops.Concat):
        return None
    (first, second), axis = base.operands, base.op.axis
    beyond = position[axis] - first.shape[axis]
    if not isinstance(beyond, int):
        return None
    if beyond < 0:
        return _static_element(first, position, memo)
    return _static_element(second, (*position[:axis], beyond, *position[axis + 1 :]), memo)


def _is_small(tensor: Tensor) -> bool:
    if isinstance(tensor.size, int):
        return tensor.size <= LARGEST_PARAMETER
    return tensor.rank == 1  # Its length is checked at the call.


@dataclass(frozen=True)
class OnnxDefinition:
    """A function that traces an op, from opset `since` on."""

    function: Callable[..., Any]
    since: int

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The function's parameters, with each `ParameterGroup` replaced by its fields."""
        flat: dict[str, inspect.Parameter] = {}
        for name, parameter in inspect.signature(self.function).parameters.items():
            flat |= self._groups[name].parameters if name in self._groups else {name: parameter}
        return flat

    @cached_property
    def _groups(self) -> Mapping[str, inspect.Signature]:
        """The signature of the constructor of each parameter that is a `ParameterGroup`."""
        return {
            name: inspect.signature(wanted)
            for name, wanted in inspect.get_annotations(self.function).items()
            if isinstance(wanted, type) and issubclass(wanted, ParameterGroup)
        }

    @cached_property
    def _types(self) -> Mapping[str, Any]:
        """Each parameter's annotation, or the first member of a union such as `Ints | None`."""
        unions = typing.Union, types.UnionType
        given = {name: parameter.annotation for name, parameter in self.parameters.items()}
        return {
            n: typing.get_args(x)[0] if typing.get_origin(x) in unions else x
            for n, x in given.items()
        }

    @cached_property
    def choices(self) -> Mapping[str, tuple[Any, ...]]:
        """The values of each parameter that has a `Literal` annotation."""
        wanted = self._types.items()
        return {name: typing.get_args(x) for name, x in wanted if typing.get_origin(x) is Literal}

    def __call__(
        self, node: OnnxNode, inputs: Sequence[OnnxValue | None], attributes: Mapping[str, Any]
    ) -> Sequence[OnnxValue]:
        """Match a node's inputs and attributes to the function's parameters, and call it."""
        slots = [p for p in self.parameters.values() if p.kind != p.KEYWORD_ONLY]
        variadic = bool(slots) and slots[0].kind == inspect.Parameter.VAR_POSITIONAL
        arguments = dict(attributes)
        for position, tensor in enumerate(() if variadic else inputs):
            if tensor is not None:
                if position >= len(slots):
                    raise UnsupportedError(f"input {position} is not supported")
                arguments[slots[position].name] = tensor
        for name, value in arguments.items():
            if name not in self.parameters:
                raise UnsupportedError(f"the attribute {name!r} is not supported")
            if (choices := self.choices.get(name)) and value not in choices:
                raise UnsupportedError(f"{name} must be one of {list(choices)}, got {value!r}")
            arguments[name] = _convert(node, name, value, self._types[name])
        if "node" in self.parameters:
            arguments["node"] = node
        # Ops outside the standard have no schema, so nothing has checked this yet.
        for name, parameter in self.parameters.items():
            needed = parameter.default is parameter.empty and not (variadic and parameter in slots)
            if needed and name not in arguments:
                raise ModelError(f"{name!r} is required")
        for name, group in self._groups.items():
            given = {key: arguments.pop(key) for key in group.parameters if key in arguments}
            arguments[name] = self.function.__annotations__[name](**given)
        result = self.function(*(inputs if variadic else ()), **arguments)
        return [result] if isinstance(result, OnnxValue) else result


def _convert(node: OnnxNode, name: str, value: Any, wanted: Any) -> Any:
    """Convert an input or attribute to the type that its parameter is annotated with."""
    if not isinstance(value, Tensor) or wanted not in (Ints, Floats, Sizes, int, bool):
        return bool(value) if wanted is bool else value
    if wanted == Sizes:
        return node.sizes(value, repr(name))
    numbers = node.constants(value, repr(name))
    if wanted not in (int, bool):
        return numbers
    if len(numbers) != 1:
        raise ModelError(f"{name!r} must be one number, got {value.type}")
    return wanted(numbers[0])
