"""Runs a copy of a function on tracers, and collects its graph and its `Program`."""

import hashlib
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, TensorType
from tenjit.dialect.dims import Dim, Expr, Shape
from tenjit.dialect.types import BOOL, FLOAT64, Array, DType
from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.numpy import operators  # noqa: F401  Tracers need their operators.
from tenjit.frontends.numpy.context import ACTIVE, ShapeError, Trace
from tenjit.frontends.numpy.conversion import as_tensor
from tenjit.frontends.numpy.memory import Buffer
from tenjit.frontends.numpy.values import Kind, Size, Traced
from tenjit.jit import trees
from tenjit.jit.arguments import Arguments, Fixed, Spec, spec_of
from tenjit.jit.numpy.captures import Captures, Copies
from tenjit.jit.numpy.program import Layout, Program, Result, carrier
from tenjit.jit.numpy.stand_ins import original

_FROM_OUTPUT: dict[Kind, Callable[[Array], Any]] = {
    Kind.SCALAR: operator.itemgetter(()),
    Kind.PYTHON: np.ndarray.item,
}


def is_tracing() -> bool:
    return ACTIVE.get() is not None


@dataclass(frozen=True)
class Request:
    """What to trace a function for."""

    arguments: Arguments
    #: The name of each leaf of the arguments.
    names: Sequence[str]
    #: The sizes of each leaf, with a label for each that is symbolic.
    sizes: Sequence[tuple[int | str, ...]]
    #: The labels that the user chose.
    declared: frozenset[str] = frozenset()
    layout: Layout = field(default_factory=Layout)
    #: Whether captured arrays become constants rather than inputs.
    snapshot: bool = False


class Tracing:
    """One trace of a function. It changes nothing outside; `effects` do that, when called."""

    def __init__(self, request: Request, captures: Captures) -> None:
        self._request, self._trace = request, Trace()
        self.graph = self._trace.graph
        self._names = [*request.names, *captures.names]
        self._inputs: list[tuple[int, Any]] = []
        self._outputs: dict[str, Tensor] = {}
        self._consumed: list[int] = []
        self._constants: list[Hashable] = []
        #: The tracer of each value that is an array.
        self._arrays: dict[int, Traced] = {}
        self.origin = _origin(captures.roots[0])
        token = ACTIVE.set(self._trace)
        try:
            self._run(captures)
        except Exception as error:
            if not self._trace.refusals:
                raise
            if isinstance(error, UnsupportedError):  # Any other may come of a made-up value.
                self._trace.refusals.append(str(error))
        finally:
            ACTIVE.reset(token)
        if self._trace.refusals:
            raise UnsupportedError("\n".join(dict.fromkeys(self._trace.refusals)))
        #: The labels whose values the function needed. Unless there are none, trace again.
        self.pinned = {self.graph.labels[symbol] for symbol in self._trace.pinned}  # type: ignore[index]
        if complaint := self.program.complaint(self._trace.examples):
            raise ShapeError(complaint)

    def fingerprint(self) -> Hashable:
        """Equal for traces that compute the same. Passes change the graph, so ask before them."""
        digest = hashlib.sha256(str(self.graph).encode())
        for weight in self.graph.weights.values():
            digest.update(weight.tobytes())
        program = self.program
        return digest.digest(), program.structure, *program.inputs, *self._constants

    def _run(self, captures: Captures) -> None:
        arguments = self._request.arguments
        sizes = [self._sizes(*leaf) for leaf in zip(arguments.specs, self._request.sizes)]
        leaves = [self._argument(n, *leaf) for n, leaf in enumerate(zip(arguments.specs, sizes))]
        hidden = [self._captured(n, array) for n, array in enumerate(captures.arrays, len(leaves))]
        copies = Copies(captures, hidden)
        function, *objects = copies.roots
        leaves = [
            objects.pop(0) if s.role == "object" else x for s, x in zip(arguments.specs, leaves)
        ]
        given = trees.unflatten((tuple, None, arguments.structures), iter(leaves))
        positional = len(given) - len(arguments.keywords)

        returned = function(
            *given[:positional], **dict(zip(arguments.keywords, given[positional:]))
        )

        after: list[Any] = []
        unchanged = trees.flatten(given, after) == (tuple, None, arguments.structures)
        if not (unchanged and all(map(operator.is_, after, leaves))):
            raise UnsupportedError(
                f"{self.origin} changes a list or dict among its arguments: return the new "
                "values, or update arrays in place with `a[...] = value`"
            )
        self.effects = copies.changes(self.origin)
        self.program = self._finish(returned, sizes)

    # Inputs

    def _sizes(self, spec: Spec, sizes: Sequence[int | str]) -> Shape:
        return tuple(
            self._symbol(size, example) if isinstance(size, str) else size
            for size, example in zip(sizes, spec.sizes)
        )

    def _symbol(self, label: str, example: int) -> Dim:
        symbol = self.graph.symbol(label)
        if (earlier := self._trace.examples.setdefault(symbol, example)) != example:
            raise InputError(f"the axes called {label!r} have the sizes {earlier} and {example}")
        if label in self._request.declared:
            self._trace.declared.add(symbol)
        return symbol

    def _input(self, place: int, shape: Shape, dtype: DType, convert: Any = None) -> Tensor:
        name = _unused(self._names[place], self.graph.input_names)
        try:
            type = TensorType(shape, dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name!r}: {error}") from None
        self._inputs.append((place, convert))
        return self.graph.add_input(name, type)

    def _array(self, place: int, shape: Shape, dtype: DType, content: Any) -> Traced:
        layout = self._request.layout
        first = next((group[0] for group in layout.aliases if place in group), place)
        if first == place:
            self._arrays[place] = Traced(Buffer(shape, dtype, content, place not in layout.strided))
        return self._arrays[first]

    def _argument(self, place: int, spec: Spec, sizes: Shape) -> Any:
        match spec.role:
            case "array":
                return self._array(place, sizes, spec.type, self._input(place, sizes, spec.type))
            case "scalar":
                return Traced.owning(self._input(place, (), spec.type, np.asarray), Kind.SCALAR)
            case "float":
                return Traced.owning(self._input(place, (), FLOAT64, np.asarray), Kind.PYTHON)
            case "int":
                if isinstance(sizes[0], Expr):
                    self._input(place, (sizes[0], 0), BOOL, carrier)
                return Size.of(sizes[0])
            case "fixed":
                value = spec.type.value
                return _frozen(value) if isinstance(value, np.ndarray) else value

    def _captured(self, place: int, array: Array) -> Traced:
        if self._request.snapshot:
            return _frozen(array)
        shape, dtype = array.shape, array.dtype
        return self._array(place, shape, dtype, lambda: self._input(place, shape, dtype))

    # Outputs

    def _finish(self, returned: Any, sizes: Sequence[Shape]) -> Program:
        for array in self._arrays.values():
            array.memory.buffer.check_fresh()
        updated = {n: array for n, array in self._arrays.items() if array.memory.buffer.writes}
        leaves: list[Any] = []
        structure = trees.flatten(returned, leaves, records=True)
        results: dict[int, Result] = {id(x): _value(n) for n, x in updated.items()}
        for leaf, name in zip(leaves, trees.paths(structure, "output")):
            if id(leaf) not in results:
                results[id(leaf)] = self._result(leaf, name)
        for place, array in updated.items():
            self._consumed.append(self._output(f"{self._names[place]}.updated", array.tensor))
        self.graph.set_outputs(self._outputs)
        return Program(
            names=self._names,
            sizes=sizes,
            conditions=[
                (required.zero, ": ".join([*sources, required.message]))
                for required, sources in self.graph.requirements()
                if not self._trace.depends_on_data(required.zero)
            ],
            inputs=self._inputs,
            updates=list(updated),
            reshaped=[
                n for n, x in updated.items() if x.memory.buffer.reshaped or not x.memory.contiguous
            ],
            layout=self._request.layout,
            structure=structure,
            results=[results[id(leaf)] for leaf in leaves],
            consumed=self._consumed,
        )

    def _output(self, name: str, tensor: Tensor) -> int:
        self._outputs[_unused(name, list(self._outputs))] = tensor
        return len(self._outputs) - 1

    def _result(self, leaf: Any, name: str) -> Result:
        if isinstance(leaf, Traced | Size | np.ndarray):
            place = self._output(name, as_tensor(leaf))
            kind = (
                leaf.kind
                if isinstance(leaf, Traced)
                else Kind.PYTHON
                if isinstance(leaf, Size)
                else Kind.ARRAY
            )
            if convert := _FROM_OUTPUT.get(kind):
                self._consumed.append(place)
                return lambda outputs, _: convert(outputs[place])
            return lambda outputs, _: outputs[place]
        leaf = original(leaf)
        if spec_of(leaf).role == "object" and not isinstance(leaf, type):
            raise UnsupportedError(
                f"{self.origin} returns a {type(leaf).__name__}: return arrays and plain values, "
                "in tuples, lists, dicts or dataclasses"
            )
        self._constants.append(Fixed(leaf))
        return lambda *_: leaf


def _origin(function: Any) -> str:
    """How errors that belong to no one line name the function."""
    if code := getattr(inspect.unwrap(function), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
    return repr(function)


def _value(place: int) -> Result:
    return lambda _, values: values[place]


def _frozen(array: Array) -> Traced:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return Traced.wrapping(view)


def _unused(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name
