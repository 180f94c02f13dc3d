"""The `Signature` of a NumPy function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenjit.errors import InputError, UnsupportedError
from tenjit.jit.signature import FunctionSignature
from tenjit.runtime.executable import Executable


class NumpySignature(FunctionSignature):
    """Its `captured` takes a call's leaves, and gives its values, or None if a guard fails."""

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
            if not isinstance(value, np.ndarray | np.generic | int | float):
                state = name or "global variables"
                raise UnsupportedError(f"cannot pickle a model that changes or returns {state}")
        return hidden

    @staticmethod
    def _holding(hidden: list[Any]) -> Callable[[Any], list[Any]]:
        return lambda leaves: leaves + hidden
