"""The trace in progress: its graph, what it assumes of sizes, and where the user's code stands."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from tenjit.dialect import Graph, dims
from tenjit.dialect.dims import Dim, Variable
from tenjit.errors import Error, InputError, ModelError, UnsupportedError


class ShapeError(InputError, ValueError):
    """What NumPy reports as a `ValueError`."""


class IndexingError(InputError, IndexError):
    """What NumPy reports as an `IndexError`."""


class DTypeError(InputError, TypeError):
    """What NumPy reports as a `TypeError`."""


class RangeError(InputError, OverflowError):
    """What NumPy reports as an `OverflowError`."""


_TRANSLATIONS: dict[type[Exception], type[Error]] = {
    UnsupportedError: UnsupportedError,
    ModelError: ShapeError,
    ValueError: ShapeError,
    IndexError: IndexingError,
    TypeError: DTypeError,
    OverflowError: RangeError,
}

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def _user_frame() -> FrameType:
    frame = sys._getframe()
    ours = ("tenjit", "numpy", "contextlib")
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ours:
        frame = frame.f_back
    return frame


def user_line() -> str:
    frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def unsupported(message: str) -> UnsupportedError:
    """An error at the user's line. An enclosing `operation` adds the line itself."""
    trace = ACTIVE.get()
    return UnsupportedError(message if trace and trace.busy else f"{user_line()}: {message}")


def current() -> "Trace":
    if (trace := ACTIVE.get()) is None:
        raise unsupported("a traced value outlived the call that made it: return it instead")
    return trace


class Trace:
    """Questions about symbolic sizes get the example's answer, which each call must then share."""

    def __init__(self) -> None:
        self.graph = Graph()
        #: The value of each symbol in the call that is being traced.
        self.examples: dict[Variable, int] = {}
        #: The symbols that the user asked for, which must stay symbolic.
        self.declared: set[Variable] = set()
        #: The symbols whose values the function needed. If there are any, the graph is of no use.
        self.pinned: set[Variable] = set()
        self.busy = False

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Attribute ops and errors to the user's line. The outermost operation names them."""
        if self.busy:
            yield
            return
        self.busy, line = True, user_line()
        try:
            with self.graph.source(f"{name} ({os.path.basename(line)})"):
                yield
        except tuple(_TRANSLATIONS) as error:
            kind = next(ours for theirs, ours in _TRANSLATIONS.items() if isinstance(error, theirs))
            raise kind(f"{line}: {name}: {error}") from None
        finally:
            self.busy = False

    def pin(self, dim: Dim) -> int:
        """The value of `dim`, at the price of its symbols."""
        if declared := dims.variables(dim) & self.declared:
            name = min(symbol.name for symbol in declared)
            raise unsupported(f"this needs the value of {name!r}, which `dynamic` made symbolic")
        self.pinned |= dims.variables(dim)
        return value_of(dim, self.examples)

    def at_most(self, small: Dim, large: Dim) -> bool:
        holds = value_of(large - small, self.examples) >= 0
        if not holds:
            small, large = large + 1, small
        self._assume(dims.maximum(small - large, 0), f"{small} <= {large}")
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        if holds := value_of(a - b, self.examples) == 0:
            self._assume(a - b, f"{a} == {b}")
        else:
            self._assume(dims.maximum(1 - dims.maximum(a - b, b - a), 0), f"{a} != {b}")
        return holds

    def _assume(self, zero: Dim, condition: str) -> None:
        if zero != 0:
            with self.operation("comparison"):
                self.graph.require(zero, f"the function was traced for {condition}")


def value_of(dim: Dim, sizes: Mapping[Variable, int]) -> int:
    value = dims.substitute(dim, sizes)
    assert isinstance(value, int)
    return value
