"""Runs a compiled graph for a call of a NumPy function.

A call's *values* are the leaves of its arguments, followed by the captured values that it needs.
The program turns them into the graph's inputs, and the outputs into the function's effects.
"""

import builtins
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tenjit.dialect.types import Array
from tenjit.errors import Error, InputError, UnsupportedError, input_error
from tenjit.frontends.numpy.context import NEEDS_PYTHON, RAISES
from tenjit.jit.numpy.guards import Script
from tenjit.jit.signature import FunctionSignature
from tenjit.jit.specialization import MemoryLayout
from tenjit.runtime.executable import Executable

#: The exception that NumPy or Python would raise, by the run's message. Any other is `ValueError`.
_CLASSES: dict[str, type[Exception]] = {
    r": a matrix is (singular|not positive definite)|did not converge": np.linalg.LinAlgError,
    r": division by zero": ZeroDivisionError,
    r": the power is too large|: math range error|Python integer out of bounds": OverflowError,
    r"^(\w*item|take\w*|put\w*|\w+\.at|delete|insert|compress) .*(index|mask|position)": IndexError,
}


class NeedsPython(UnsupportedError):
    """A run has met a number that only Python can represent, such as an int beyond 64 bits."""


_DISJOINT = MemoryLayout()


def memory_of(array: Array) -> tuple[Any, ...]:
    """A key that is equal for arrays that view the same elements in the same way."""
    return array.ctypes.data, array.dtype, array.shape, array.strides


@dataclass
class NumpyProgram:
    """All that a call does around the run of its graph. Integers are positions of values."""

    names: Sequence[str]
    #: For each input of the graph: which value it is, and what converts that to an array.
    inputs: Sequence[tuple[int, Callable[[Any], Array] | None]]
    #: Takes the outputs, the values and the inputs. Makes the writes, and returns the result.
    finish: Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Any]
    #: The outputs that `finish` reads.
    consumed: Sequence[int]
    #: Whether the graph's conditions hold for the arguments' sizes and the call's values.
    size_guard: Callable[[Sequence[tuple[int, ...]], Sequence[Any]], bool]
    #: The values that the function writes to.
    updates: Sequence[int] = ()
    #: The updated values that it writes to through a reshape.
    reshaped: Sequence[int] = ()
    #: The values that share their memory with another, and were traced so.
    merged: Sequence[int] = ()
    #: The values that the function may tell apart with `is`.
    compared: Sequence[int] = ()
    layout: MemoryLayout = _DISJOINT
    #: The last inputs of the graph: constants of the trace that vary between traces.
    constants: Sequence[Array] = ()

    def layout_of(self, values: Sequence[Any]) -> MemoryLayout:
        """How `values` lie in memory. Raises if writing to them could not have NumPy's meaning."""
        for target in self.updates:
            if not isinstance(array := values[target], np.ndarray) or not array.flags.writeable:
                message = f"{self.names[target]!r} must be a writable array: it is updated"
                raise input_error(ValueError, message)
        strided = [index for index in self.reshaped if not values[index].flags.c_contiguous]
        used = [values[index] for index in self._used]
        owners = {id(x if (base := getattr(x, "base", None)) is None else base) for x in used}
        if not strided and len(owners) == len(used) and all(map(_is_plainly_owned, used)):
            return _DISJOINT
        aliases = set()
        for target in (*self.updates, *self.merged):
            same = [index for index in self._used if self._is_alias(values, target, index)]
            if same[1:]:
                aliases.add(tuple(same))
        pairs = ((a, b) for a in self.compared for b in self.compared if a < b)
        identical = (pair for pair in pairs if values[pair[0]] is values[pair[1]])
        return MemoryLayout(frozenset(aliases), frozenset(strided), frozenset(identical))

    def _is_alias(self, values: Sequence[Any], target: int, index: int) -> bool:
        array, other = values[target], values[index]
        if array is other or not isinstance(other, np.ndarray) or not isinstance(array, np.ndarray):
            return array is other
        if not np.may_share_memory(array, other):
            return False
        if memory_of(array) == memory_of(other):
            return True
        if target in self.updates and np.shares_memory(array, other):
            raise UnsupportedError(
                f"{self.names[target]!r} is updated and partly overlaps "
                f"{self.names[index]!r}: pass a copy of one"
            )
        return False

    @cached_property
    def _used(self) -> list[int]:
        arrays = (index for index, convert in self.inputs if convert in (None, private_copy))
        return sorted({*self.updates, *self.merged, *self.compared, *arrays})

    @cached_property
    def arrays(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """The function from a call's values to the graph's inputs."""
        script = Script()
        given = (script.call(make, f"v[{n}]") if make else f"v[{n}]" for n, make in self.inputs)
        inputs = ", ".join([*given, *map(script.constant, self.constants)])
        return script.function("v", f"[{inputs}]")

    def run(self, executable: Executable, values: Sequence[Any]) -> Any:
        inputs = self.arrays(values)
        try:
            outputs = executable.execute(inputs)
        except InputError as error:
            raise as_numpy_error(error) from None
        for index in self.consumed:
            if type(outputs[index]) is not np.ndarray:
                from tenjit.runtime.cuda_tensors import to_host

                outputs[index] = to_host(outputs[index], executable.outputs[index].dtype)
        return self.finish(outputs, values, inputs)


def private_copy(array: Array) -> Array:
    """Copy an input that is compared with an output afterwards, out of other threads' reach."""
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _is_plainly_owned(array: Any) -> bool:
    """Whether an ndarray owns the memory, so that arrays with another base cannot overlap it."""
    if type(array) is not np.ndarray:
        return False
    owner = array if array.base is None else array.base
    return type(owner) is np.ndarray and owner.flags.owndata


def as_numpy_error(error: Error) -> Error:
    """A failed run's error, as an instance of the class that NumPy would raise."""
    text = str(error)
    if NEEDS_PYTHON in text:
        return NeedsPython(text)
    if raised := re.search(rf": {RAISES} (\w+)", text):
        return input_error(getattr(builtins, raised[1], np.linalg.LinAlgError), text)
    kinds = (kind for pattern, kind in _CLASSES.items() if re.search(pattern, text))
    return input_error(next(kinds, ValueError), text)


class NumpySignature(FunctionSignature):
    """The `Signature` of a NumPy function. Its `captured` is the trace's guard function."""

    _captured: Callable[[Any], Any]

    def apply(self, executable: Executable, values: Sequence[Any]) -> Any:
        return self._program.run(executable, values)

    def _with_hidden(self, leaves: list[Any]) -> list[Any]:
        if (values := self._captured(leaves)) is None:
            raise InputError("what the function captures has changed: compile it again")
        return values

    def _hidden(self) -> list[Any]:
        avals = self._request.arguments.avals
        leaves = [aval.type.value if aval.role == "static" else np.empty(0) for aval in avals]
        hidden = self._with_hidden(leaves)[len(leaves) :]
        for name, value in zip(self._program.names[len(leaves) :], hidden):
            if not isinstance(value, np.ndarray | np.generic | int | float | complex):
                state = name or "global variables"
                raise UnsupportedError(f"cannot pickle a model that changes or returns {state}")
        return hidden

    @staticmethod
    def _holding(hidden: list[Any]) -> Callable[[Any], list[Any]]:
        return lambda leaves: leaves + hidden
