"""The trace in progress: its graph, what it assumes of sizes, and where the user's code stands."""

import builtins
import os
import sys
import traceback
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

import numpy as np

from tenjit.dialect import Graph, Tensor, dims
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

_OURS = ("tenjit", "numpy", "contextlib")

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def _user_frame() -> FrameType:
    """The innermost frame of the traced copy, which has builtins of its own, and not one of a
    library that it calls. Failing that, the innermost that is not ours."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _OURS:
            if frame.f_builtins is not vars(builtins):
                return frame
            found.append(frame)
    return found[0] if found else frame


def user_line() -> str:
    frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def name_of(function: object) -> str:
    """Such as "sort", or "add.at"."""
    name, owner = getattr(function, "__name__", "call"), getattr(function, "__self__", None)
    return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name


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
        #: The calls that cannot be traced. If there are any, the graph is of no use either.
        self.refusals: list[str] = []
        #: The positions of the true elements of each mask that needed them.
        self.positions: dict[Tensor, Tensor] = {}
        #: The size that each computed integer was made into.
        self.sizes: dict[Tensor, Dim] = {}
        self._canonical: dict[Tensor, Tensor] = {}
        self._first: dict[Hashable, Tensor] = {}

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

    def canonical(self, tensor: Tensor) -> Tensor:
        """One tensor for all that are computed alike, like the masks in `x[x > 0] = y[x > 0]`."""
        pending, found = [tensor], self._canonical
        while pending:
            top = pending[-1]
            if missing := [operand for operand in top.operands if operand not in found]:
                pending += missing
                continue
            recipe = self.graph.codec.key(top.operation) if top.op else top
            found[pending.pop()] = self._first.setdefault(
                (recipe, *map(found.get, top.operands)), top
            )
        return found[tensor]

    def depends_on_data(self, *sizes: Dim) -> bool:
        return not dims.variables(*sizes) <= self.examples.keys()

    def example(self, dim: Dim) -> int:
        """The value of `dim` in the call that is being traced."""
        if self.depends_on_data(dim):
            raise unsupported(
                "this size depends on the data, so Python cannot count with it or branch on it: "
                "write whole-array operations, and np.where(condition, a, b)"
            )
        return value_of(dim, self.examples)

    def pin(self, dim: Dim) -> int:
        """The value of `dim`, at the price of its symbols."""
        value = self.example(dim)
        if declared := dims.variables(dim) & self.declared:
            name = min(symbol.name for symbol in declared)
            raise unsupported(f"this needs the value of {name!r}, which `dynamic` made symbolic")
        self.pinned |= dims.variables(dim)
        return value

    def at_most(self, small: Dim, large: Dim) -> bool:
        if dims.is_nonnegative(large - small):
            return True
        holds = not dims.is_nonnegative(small - large - 1) and self.example(large - small) >= 0
        if not holds:
            small, large = large + 1, small
        self._assume(dims.maximum(small - large, 0), f"{small} <= {large}")
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        if holds := self.example(a - b) == 0:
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
