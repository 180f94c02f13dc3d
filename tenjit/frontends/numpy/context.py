"""The trace in progress: its graph, what it assumes of sizes, and where the user's code stands."""

import os
import sys
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tenjit.dialect import Graph, Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Variable
from tenjit.errors import ModelError, UnsupportedError, input_error

#: What an operation may raise, subclasses first.
_ERRORS: tuple[type[Exception], ...] = (
    *(np.linalg.LinAlgError, np.exceptions.AxisError, FloatingPointError, ZeroDivisionError),
    *(OverflowError, IndexError, TypeError, ValueError, ModelError),
)
_OURS = ("tenjit", "numpy", "contextlib")

#: Ends the message of a check that fails where Python may have an answer.
NEEDS_PYTHON = "is one that only Python can compute"

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Abort(BaseException):
    """Ends a trace, past the user's `except Exception`. The trace notes why before it is raised,
    so a bare `except` gains nothing either."""


class StandIn:
    """What traced code holds in place of an object, a class or a function of the real program."""

    __slots__ = ()

    def _for_numpy(self) -> Any:
        """What a traced NumPy function takes in its place, or `NotImplemented`."""
        raise NotImplementedError


def is_traced_code(frame: FrameType) -> bool:
    """Whether it runs the copy of a function, which has builtins of its own."""
    return hasattr(frame.f_builtins, "is_users")


def is_tenjit_code(frame: FrameType) -> bool:
    return not is_traced_code(frame) and str(frame.f_globals.get("__name__")).startswith("tenjit.")


def user_frame() -> FrameType:
    """The innermost frame of the user's traced code, or else the innermost that is not ours."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if getattr(frame.f_builtins, "is_users", False):
            return frame
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _OURS:
            found.append(frame)
    return found[0] if found else frame


def user_line() -> str:
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def name_of(function: object) -> str:
    """Such as "sort", or "add.at"."""
    name, owner = getattr(function, "__name__", "call"), getattr(function, "__self__", None)
    return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name


def unsupported(message: str) -> BaseException:
    """A refusal at the user's line, to be raised."""
    if (trace := ACTIVE.get()) is None:
        return UnsupportedError(f"{user_line()}: {message}")
    trace.refusals.append(f"{trace.current_op or user_line()}: {message}")
    return Abort()


def current() -> "Trace":
    if (trace := ACTIVE.get()) is None:
        raise unsupported("a traced value outlived the call that made it: return it instead")
    return trace


def traps_float_errors() -> bool:
    """Whether `np.errstate` or `np.seterr` ask for more than a warning, which no kernel gives."""
    return not {*np.geterr().values()} <= {"ignore", "warn"}


class Trace:
    """Questions about symbolic sizes get the example's answer, which each call must then share."""

    #: Whether it is the call itself, and can run what it has traced at any time.
    is_live = False

    def __init__(self) -> None:
        #: The value of each symbol in the call that is being traced.
        self.hints: dict[Variable, int] = {}
        #: The symbols that the user asked for, which must stay symbolic.
        self.declared: set[Variable] = set()
        #: The symbols whose values the function needed. If there are any, the graph is of no use.
        self.specialized: set[Variable] = set()
        #: The line and the name of the operation in progress.
        self.current_op = ""
        #: The calls that cannot be traced. If there are any, the graph is of no use either.
        self.refusals: list[str] = []
        #: The traced values and sizes that the function still holds.
        self.alive: WeakValueDictionary[int, Any] = WeakValueDictionary()
        #: Whether an input is in the other byte order, and was traced in ours.
        self.has_swapped_bytes = False
        self.has_python_bools = False
        self.start_graph()

    @cached_property
    def graph(self) -> Graph:
        return Graph()

    def start_graph(self) -> None:
        vars(self).pop("graph", None)
        self.operations = 0
        #: By the message to fail with: bools that must be true. They are checked last, since a
        #: check separates the kernels before it from those after it.
        self.checks: dict[str, list[Tensor]] = {}
        #: The positions of the true elements of each mask that needed them.
        self.positions: dict[Tensor, Tensor] = {}
        #: The size that each computed integer was made into.
        self.sizes: dict[Tensor, Dim] = {}
        self._canonical: dict[Tensor, Tensor] = {}
        self._first: dict[Hashable, Tensor] = {}

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace a call of a NumPy function."""
        raise NotImplementedError

    def graph_break(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call `function` on real values, and not as a part of the graph."""
        raise NotImplementedError

    def call_with_float_errors(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Have NumPy make a call, since only it knows when to raise a floating-point error."""
        try:
            return self.graph_break(function, args, kwargs)
        except FloatingPointError as error:
            raise input_error(FloatingPointError, f"{user_line()}: {error}") from None

    def as_number(self, dim: Dim) -> Tensor:
        return fn.sizes(self.graph, [dim]).squeeze(0)

    def offset(self, start: int) -> Dim:
        """Where a slice starts, or a symbol for that if it is known to vary."""
        return start

    def concretize(self, value: Any) -> Any:
        """The real value of a traced one, or None if that cannot be had."""
        return None

    def check(self, holds: Tensor, message: str) -> None:
        self.checks.setdefault(f"{os.path.basename(user_line())}: {message}", []).append(holds)

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Attribute ops and errors to the user's line. The outermost operation names them."""
        if self.current_op:
            yield
            return
        line = user_line()
        self.current_op = f"{line}: {name}"
        try:
            with self.graph.source(f"{name} ({os.path.basename(line)})"):
                yield
        except UnsupportedError as error:
            raise unsupported(str(error)) from None
        except _ERRORS as error:
            kind = next(kind for kind in _ERRORS if isinstance(error, kind))
            message = f"{self.current_op}: {error}"
            raise input_error(ValueError if kind is ModelError else kind, message) from None
        finally:
            self.current_op = ""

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
        return not dims.variables(*sizes) <= self.hints.keys()

    def hint(self, dim: Dim) -> int:
        """The value of `dim` in the call that is being traced."""
        if self.depends_on_data(dim):
            raise unsupported(
                "this size depends on the data, so Python cannot count with it or branch on it: "
                "write whole-array operations, and np.where(condition, a, b)"
            )
        return value_of(dim, self.hints)

    def specialize(self, dim: Dim) -> int:
        """The value of `dim`, at the price of its symbols."""
        value = self.hint(dim)
        if declared := dims.variables(dim) & self.declared:
            name = min(symbol.name for symbol in declared)
            raise unsupported(f"this needs the value of {name!r}, which `dynamic` made symbolic")
        self.specialized |= dims.variables(dim)
        return value

    def at_most(self, small: Dim, large: Dim) -> bool:
        if dims.is_nonnegative(large - small):
            return True
        holds = not dims.is_nonnegative(small - large - 1) and self.hint(large - small) >= 0
        if not holds:
            small, large = large + 1, small
        self._assume(dims.maximum(small - large, 0), f"{small} <= {large}")
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        if holds := self.hint(a - b) == 0:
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
