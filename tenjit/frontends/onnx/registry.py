"""What a name in a graph can stand for. Only tensors reach the compiled program.

Sizes that a model holds in tensors. Each is known while importing, or is bound in mid-run.

Values that the compiler must know, such as axes, in a model that takes them as inputs.

How a Python function becomes the definition of an ONNX op.

Inputs are passed in order and attributes by name, so an attribute that later became an input is
one parameter. A parameter's annotation says what it needs: a `Tensor`, or numbers, which are then
worked out from the input. `Sizes` may come from data; the other numbers must be known to compile.
A `Literal` lists the supported values of an attribute.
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


@dataclass(frozen=True)
class TensorList:
    """A sequence. Its length is known while importing."""

    items: tuple[Tensor, ...]
    dtype: DType

    @property
    def type(self) -> str:
        return f"a sequence of {self.dtype}"


@dataclass(frozen=True)
class EmptyOptional:
    """An empty optional. One that has an element is just that element."""

    type = "an empty optional"


OnnxValue: TypeAlias = Tensor | TensorList | EmptyOptional


@dataclass(frozen=True)
class Subgraph:
    """A graph in an attribute. Each call traces it again, at the place where the tracer stands."""

    proto: GraphProto
    trace: Callable[[Sequence[OnnxValue]], list[OnnxValue]]

    def __call__(self, *inputs: OnnxValue) -> list[OnnxValue]:
        return self.trace(inputs)


def tensors_only(values: Sequence[OnnxValue | None], role: str) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise ModelError(f"expected {role} to be tensors")
    return tensors


#: A size, or else the int64 scalar that will hold it.
DimOrTensor: TypeAlias = Dim | Tensor


def element(vector: Tensor, number: int, memo: Memo) -> DimOrTensor:
    """An element that comes from data leaves the others of its vector known."""
    known = _known_element(vector, (number,), memo)
    return vector.narrow(0, number, 1).reshape(()).astype(INT64) if known is None else known


def _known_element(tensor: Tensor, at: indexing.Position, memo: Memo) -> DimOrTensor | None:
    base, position = tensor.unview(at)
    if dims.variables(*position):
        return None
    if (known := static_value(base, memo)) is not None:
        return known.item(position)  # type: ignore[arg-type]
    if not isinstance(base.op, ops.Concat):
        return None
    (first, second), axis = base.operands, base.op.axis
    beyond = position[axis] - first.shape[axis]
    if not isinstance(beyond, int):
        return None
    if beyond < 0:
        return _known_element(first, position, memo)
    return _known_element(second, (*position[:axis], beyond, *position[axis + 1 :]), memo)


def as_tensor(graph: Graph, entry: DimOrTensor) -> Tensor:
    return entry if isinstance(entry, Tensor) else fn.sizes(graph, [entry]).reshape(())


#: An input with more elements is data: nobody wants a compilation for each of its values.
LARGEST_PARAMETER = 64


def request_input_values(
    tensors: Iterable[Tensor], bound: Mapping[Variable, Tensor], why: str
) -> None:
    """Raise `ValuesNeeded` if small inputs decide `tensors`. `bound` has the tensor behind each of
    the sizes that the importer bound in mid-run."""
    reached, pending = set(), list(tensors)
    while pending:
        if (current := pending.pop()) not in reached:
            reached.add(current)
            symbols = current.op.variables if current.op else ()
            pending += [*current.operands, *(bound[s] for s in symbols if s in bound)]
    origins = [origin for origin in reached if origin.op is None]
    names = dict(zip(origins[0].graph.inputs, origins[0].graph.input_names)) if origins else {}
    if origins and all(origin in names and _is_small(origin) for origin in origins):
        needed = [name for origin, name in names.items() if origin in reached]
        raise ValuesNeeded(
            f"{why}, which needs the value of {', '.join(map(repr, needed))}", needed
        )


def _is_small(tensor: Tensor) -> bool:
    if isinstance(tensor.size, int):
        return tensor.size <= LARGEST_PARAMETER
    return tensor.rank == 1  # Its length is checked at the call.


Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Sizes: TypeAlias = Sequence[Dim]

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_OPSET = 7


@dataclass(frozen=True)
class OnnxNode:
    """What a definition with a parameter called `node` learns about the node."""

    graph: Graph
    opset: int
    #: How many outputs it has, not counting omitted ones at the end.
    outputs: int
    memo: Memo
    #: The tensor behind each size that was bound in mid-run, in all of the model.
    bound_symbols: dict[Variable, Tensor] = field(default_factory=dict)

    def _formulas(self, tensor: Tensor, role: str) -> list[Any]:
        """The elements of `tensor`, which may depend on the inputs' sizes but not on their data."""
        _check_length(tensor, role)
        value = static_value(tensor, self.memo)
        if value is None:
            request_input_values([tensor], self.bound_symbols, f"{role} must be known to compile")
            raise UnsupportedError(
                f"{role} depends on run-time data; it must follow from constants, the sizes of"
                f" inputs, or inputs of at most {LARGEST_PARAMETER} elements"
            )
        return value.ravel().tolist()

    def constants(self, tensor: Tensor, role: str) -> list[Any]:
        """The elements of `tensor`, which must be plain numbers."""
        found = self._formulas(tensor, role)
        if not all(isinstance(entry, int | float) for entry in found):
            request_input_values([tensor], self.bound_symbols, f"{role} must be a constant")
            raise UnsupportedError(f"{role} must be a constant, got {found}")
        return found

    def integers(self, tensor: Tensor, role: str) -> list[DimOrTensor]:
        """The elements of an integer tensor, each as a size if it is known."""
        _check_length(tensor, role)
        if (known := static_value(tensor, self.memo)) is not None:
            return known.ravel().tolist()
        if not isinstance(count := tensor.size, int):
            request_input_values(
                [tensor], self.bound_symbols, f"the length of {role} must be known to compile"
            )
            raise UnsupportedError(f"the length of {role} must be fixed, got {count}; pin it")
        vector = tensor.reshape([count])
        return [element(vector, number, self.memo) for number in range(count)]

    def integer(self, tensor: Tensor, role: str) -> DimOrTensor:
        return self.integers(tensor.reshape(()), role)[0]

    def bind(self, entries: Sequence[DimOrTensor], message: str | None) -> list[Dim]:
        """Bind those that are tensors. If there is a `message`, a negative one fails the call."""
        late = [entry for entry in entries if isinstance(entry, Tensor)]
        found: Sequence[Dim] = ()
        if late:
            joined = fn.concat([entry.reshape([1]) for entry in late], 0)
            found = (
                control.bind_sizes(joined, message) if message else control.bind_integers(joined)
            )
            self.bound_symbols.update(
                (v, x) for x, size in zip(late, found) for v in dims.variables(size)
            )
        supply = iter(found)
        return [next(supply) if isinstance(entry, Tensor) else entry for entry in entries]

    def sizes(self, tensor: Tensor, role: str) -> list[Dim]:
        """The elements of `tensor` as sizes, wherever they come from."""
        return self.bind(self.integers(tensor, role), f"{role} cannot be negative")


def _check_length(tensor: Tensor, role: str) -> None:
    if isinstance(tensor.size, int) and tensor.size > limits.LIST_LENGTH:
        limit = f"the limit is {limits.LIST_LENGTH:,}"
        raise UnsupportedError(f"{role} has {tensor.size:,} elements, and {limit}")


@dataclass(frozen=True)
class OnnxDefinition:
    function: Callable[..., Any]
    since: int

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def choices(self, name: str) -> tuple[Any, ...]:
        """The values that an attribute may have, if they are listed."""
        wanted = _wanted(self.parameters[name].annotation)
        return typing.get_args(wanted) if typing.get_origin(wanted) is Literal else ()

    def __call__(
        self, node: OnnxNode, inputs: Sequence[OnnxValue | None], attributes: Mapping[str, Any]
    ) -> Sequence[OnnxValue]:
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
            if (choices := self.choices(name)) and value not in choices:
                raise UnsupportedError(f"{name} must be one of {list(choices)}, got {value!r}")
            arguments[name] = _convert(node, name, value, _wanted(self.parameters[name].annotation))
        if "node" in self.parameters:
            arguments["node"] = node
        # An op outside the standard has no schema to say this.
        for name, parameter in self.parameters.items():
            needed = parameter.default is parameter.empty and not (variadic and parameter in slots)
            if needed and name not in arguments:
                raise ModelError(f"{name!r} is required")
        result = self.function(*(inputs if variadic else ()), **arguments)
        return [result] if isinstance(result, OnnxValue) else result


def _wanted(annotation: Any) -> Any:
    union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if union else annotation


def _convert(node: OnnxNode, name: str, value: Any, wanted: Any) -> Any:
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


#: The definitions of each op, newest first. Outside the standard, a name starts with its domain.
DEFINITIONS: dict[str, list[OnnxDefinition]] = {}


def full_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def onnx_op(*op_types: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Define ops from opset `since` of `domain` on, until a later definition takes over."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            versions = DEFINITIONS.setdefault(full_name(domain, op_type), [])
            versions.append(OnnxDefinition(function, since))
            versions.sort(key=lambda definition: -definition.since)
        return function

    return register


def find_definition(op_type: str, opset: int, domain: str = "") -> OnnxDefinition | None:
    versions = DEFINITIONS.get(full_name(domain, op_type), ())
    return next((definition for definition in versions if definition.since <= opset), None)
