"""The `Signature` of a `Model` that was made from a Python function."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.errors import InputError, UnsupportedError
from tenjit.jit.arguments import Parameters, tree_flatten
from tenjit.jit.specialization import TraceRequest
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.executable import Executable
from tenjit.runtime.model import Signature


class FunctionSignature(Signature):
    """Maps the function's arguments to the graph's inputs, and checks those compiled in. NumPy and
    torch each have a subclass."""

    def __init__(
        self,
        inputs: Sequence[TensorInfo],
        parameters: Parameters,
        request: TraceRequest,
        program: Any,
        captured: Callable[[Any], Any],
    ) -> None:
        """`captured` returns the hidden inputs, such as captured arrays, for a call."""
        super().__init__(inputs)
        self._inputs = inputs
        self._parameters, self._request = parameters, request
        self._program, self._captured = program, captured
        arguments = request.arguments
        avals = list(enumerate(arguments.avals))
        self._compiled_in = [(n, aval) for n, aval in avals if aval.role in ("int", "static")]
        #: The element type of each array. For torch, an aval pairs that with a device.
        self._dtypes = {
            n: aval.type[0] if type(aval.type) is tuple else aval.type
            for n, aval in avals
            if aval.role == "array"
        }
        self._objects = [n for n, aval in avals if aval.role == "object"]
        self._names = parameters.argument_names(arguments)
        self._is_flat = not any(arguments.structures)
        #: How many of the arguments were given by position, and so may be again.
        self._positional = len(arguments.structures) - len(arguments.keywords)

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return self._program.arrays(self._values(args, kwargs))

    def call(self, executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.apply(executable, self._values(args, kwargs))

    def run(self, executable: Executable, feeds: Mapping[str, Any]) -> list[Any]:
        return executable.execute(self._checked_feeds(feeds))

    def _checked_feeds(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        given = self._bind((), feeds)
        for info, value in zip(self._inputs, given):
            _check_conversion(info.name, value, info.dtype, is_updated=False)
        return given

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the function, but with the present values of its hidden inputs."""
        import cloudpickle  # The steps that build a result are closures.

        program = self._program
        if self._objects:
            raise UnsupportedError(
                f"cannot pickle a model that knows its argument {program.names[self._objects[0]]!r}"
                " by identity: bind that argument with functools.partial before compiling"
            )
        parts = self._parameters, self._request, program
        try:
            interface = cloudpickle.dumps(parts)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnsupportedError(
                f"cannot pickle the function's default arguments or its results' types: {error}"
            ) from None
        return _unpickle, (type(self), self._inputs, interface, self._hidden())

    def apply(self, executable: Executable, values: Sequence[Any]) -> Any:
        """Run `executable` on values that have been checked, and return the function's result."""
        raise NotImplementedError

    def _with_hidden(self, leaves: list[Any]) -> list[Any]:
        return leaves + self._captured([leaves[index] for index in self._objects])

    def _hidden(self) -> list[Any]:
        """The hidden inputs for a pickle."""
        return self._captured(())

    @staticmethod
    def _holding(hidden: list[Any]) -> Callable[[Any], list[Any]]:
        """The `captured` of an unpickled signature, whose hidden inputs no longer change."""
        return lambda _: hidden

    def _values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The leaves of a call, checked, followed by the hidden inputs."""
        program = self._program
        if not kwargs and self._is_flat and len(args) == self._positional == len(self._names):
            leaves = [*args]
        else:
            leaves = self._leaves(args, kwargs)
        for index, aval in self._compiled_in:
            given = self._parameters.abstractify(leaves[index], static=aval.role == "static")
            symbolic = aval.role == "int" and isinstance(self._request.sizes[index][0], str)
            if given != aval and not (symbolic and given.role == "int"):
                value = aval.sizes[0] if aval.role == "int" else aval.type.value
                raise InputError(
                    f"the model was compiled for {program.names[index]} = {value!r}, "
                    f"got {leaves[index]!r}"
                )
        for index, dtype in self._dtypes.items():
            _check_conversion(program.names[index], leaves[index], dtype, index in program.updates)
        values = self._with_hidden(leaves)
        self._check_layout(values)
        return values

    def _check_layout(self, values: Sequence[Any]) -> None:
        program = self._program
        if program.updates and program.layout_of(values) != program.layout:
            updated = ", ".join(repr(program.names[index]) for index in program.updates)
            raise InputError(
                f"the function updates {updated}, so the arguments must be contiguous or "
                "strided, and share memory, just as the examples did"
            )

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        arguments, rest = self._request.arguments, self._names[len(args) :]
        complete = len(kwargs) == len(rest) and all(map(kwargs.__contains__, rest))
        if complete and len(args) <= self._positional:
            leaves: list[Any] = []
            given = (*args, *map(kwargs.__getitem__, rest))
            if tuple([tree_flatten(value, leaves) for value in given]) == arguments.structures:
                return leaves
        return self._parameters.match(arguments, args, kwargs)


def _check_conversion(name: str, given: Any, dtype: Any, is_updated: bool) -> None:
    """Refuse a conversion to `dtype` that would keep the values, but not what a function does."""
    if isinstance(given, np.matrix):
        raise InputError(f"{name!r} is a matrix, whose operators are not an array's")
    try:
        found = given.dtype if hasattr(given, "dtype") else np.asarray(given).dtype
    except (ValueError, TypeError):
        return  # The executable reports it.
    if found is dtype:  # The usual case, for which naming the types would be slow.
        return
    wanted, got = (getattr(x, "name", str(x).removeprefix("torch.")) for x in (dtype, found))
    if wanted != got and (is_updated or "bool" in (wanted, got)):
        reason = "it is updated" if is_updated else "a mask does not mean what numbers do"
        raise InputError(f"{name!r} must be {wanted}, got {got}: {reason}")


def _unpickle(
    kind: type[FunctionSignature], inputs: Sequence[TensorInfo], interface: bytes, hidden: list[Any]
) -> FunctionSignature:
    parameters, request, program = pickle.loads(interface)
    return kind(inputs, parameters, request, program, kind._holding(hidden))
