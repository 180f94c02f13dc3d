"""The trace for `tenjit.compile`, in which all that the function captures is a constant."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tenjit.errors import UnsupportedError
from tenjit.frontends.numpy.context import traps_float_errors, unsupported, user_line
from tenjit.frontends.numpy.values import Traced
from tenjit.jit.numpy.inputs import frozen
from tenjit.jit.numpy.library import original
from tenjit.jit.numpy.results import Results
from tenjit.jit.numpy.script import Source
from tenjit.jit.numpy.state import state_of
from tenjit.jit.numpy.tracing import Tracing


class Snapshot(Tracing):
    tries_libraries = False

    def run(self) -> Any:
        with np.errstate(all="warn" if traps_float_errors() else None):
            return super().run()

    def number(self, source: Source, fixed: bool) -> Any:
        return source.value

    def array(self, source: Source) -> Traced:
        traced = frozen(source.value)
        traced.origin = source
        return traced

    def place(self, source: Source) -> int | None:
        return self.places.get(source)

    def outside(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Library code runs now, once, and is left to cope with the tracers that it is given."""
        busy, self.busy = self.busy, self.busy or user_line()
        try:
            options = {name: _real(value) for name, value in kwargs.items()}
            return _real(function)(*map(_real, args), **options)
        finally:
            self.busy = busy

    def trap(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise unsupported("a Model cannot raise floating-point errors, as np.errstate asks here")

    def cannot_rebuild(self, value: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self.origin} returns or keeps a {type(value).__name__}: return arrays and plain "
            "values, in tuples, lists, dicts or dataclasses"
        )

    def _replay_writes(self, _: Results) -> None:
        """They are made once, by `self.write`."""
        writes = Results(self)
        writes.replay_writes()
        self.write = writes.finish("None", [])
        if writes.outputs or writes.uses_values:
            raise UnsupportedError(
                f"{self.origin} keeps a traced value in a variable or an attribute, which a Model "
                "cannot: return it, or use tenjit.jit"
            )


def _real(value: Any) -> Any:
    if (state := state_of(value)) and not state.is_fresh:
        return state.source.value
    if isinstance(value, Traced) and value.memory.known is not None:
        return value.memory.known
    return type(value)(map(_real, value)) if type(value) in (list, tuple) else original(value)
