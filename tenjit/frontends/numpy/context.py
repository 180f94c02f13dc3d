"""The active trace: its graph, what it assumes of symbolic sizes, and the user's current line."""

import itertools
import os
import sys
import traceback
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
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

#: Ends the message of a failed check where plain Python might still have an answer.
NEEDS_PYTHON = "is one that only Python can compute"
#: Precedes the exception's class in the message of a path on which the function raises.
RAISES = "the function raises"

ACTIVE: ContextVar["Trace | None"] = ContextVar("trace", default=None)


class Abort(BaseException):
    """Ends a trace, past the user's `except Exception`. The trace records the reason first, so even
    a bare `except` cannot hide it."""


class StandIn:
    """What traced code holds in place of an object, a class or a function of the real program."""

    __slots__ = ()

    def _for_numpy(self) -> Any:
        """What to pass to a traced NumPy function in its place, or `NotImplemented`."""
        raise NotImplementedError


def is_traced_code(frame: FrameType) -> bool:
    """Whether the frame runs the copy of a function, which has builtins of its own."""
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
    """A function's name in messages, such as `sort` or `add.at`."""
    name, owner = getattr(function, "__name__", "call"), getattr(function, "__self__", None)
    return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name


def unsupported(message: str) -> BaseException:
    """Record a refusal at the user's line, and return the exception to raise for it."""
    if (trace := ACTIVE.get()) is None:
        return UnsupportedError(f"{user_line()}: {message}")
    trace.refusals.append(f"{trace.current_op or user_line()}: {message}")
    return Abort()


def expect(name: str, value: Any, *allowed: Any) -> None:
    """Refuse the call unless the option `name` has one of the `allowed` values."""
    if value not in allowed:
        raise unsupported(f"{name}={value!r} cannot be traced")


def current() -> "Trace":
    if (trace := ACTIVE.get()) is None:
        raise unsupported("a traced value outlived the call that made it: return it instead")
    return trace


def traps_float_errors() -> bool:
    """Whether `np.errstate` or `np.seterr` asks for more than a warning, which no kernel can do."""
    return not {*np.geterr().values()} <= {"ignore", "warn"}


class Region:
    """What a trace keeps for one block of its graph: the function's, a loop's or a branch's.

    A tensor that is made in a region has no value outside it, and nor have the storages and views.
    """

    def __init__(self, parent: "Region | None" = None) -> None:
        self.parent = parent
        #: Whether code is being traced in it, or in a region inside it.
        self.is_open = parent is None
        #: The bools that must be true, by the message to fail with. They are checked last, as a
        #: check separates the kernels before it from those after it.
        self.checks: dict[str, list[Tensor]] = {}
        #: The positions of the true elements of each mask that needed them.
        self.positions: MutableMapping[Tensor, Tensor] = self._cache("positions")
        #: The symbol that each computed integer was bound to, as a size or as an index.
        self.sizes: MutableMapping[Hashable, Dim] = self._cache("sizes")
        #: The int64 scalars that a range has bound, and that are checked to equal their formulas.
        self.formulas: MutableMapping[Tensor, Dim] = self._cache("formulas")
        self.canonical: MutableMapping[Tensor, Tensor] = self._cache("canonical")
        self.first: MutableMapping[Hashable, Tensor] = self._cache("first")
        #: The first state of each older storage that the region may have changed.
        self.saved: dict[Any, Any] = {}
        #: Its storages that a branch or a loop has chosen, and that so may be older ones too.
        self.chosen: list[Any] = []
        #: Whether it has read an older storage that is not constant.
        self.reads_data = False

    def _cache(self, name: str) -> MutableMapping[Any, Any]:
        if self.parent is None:
            return {}
        outer = getattr(self.parent, name)
        return outer.new_child() if isinstance(outer, ChainMap) else ChainMap({}, outer)


class Trace:
    """The state of one trace, which tracers reach through `current()`.

    A question about symbolic sizes is answered from their *hints*, the values that they have in the
    traced call. The answer then becomes a condition that later calls must meet.
    """

    #: Whether the trace is the call itself, and can run its graph so far at any time.
    is_live = False

    def __init__(self) -> None:
        #: The value of each symbol in the call that is being traced.
        self.hints: dict[Variable, int] = {}
        #: The symbols that the user asked for, which must stay symbolic.
        self.declared: set[Variable] = set()
        #: The symbols whose values the function needed. Any of them means a retrace.
        self.specialized: set[Variable] = set()
        #: The line and the name of the operation in progress.
        self.current_op = ""
        #: The calls that cannot be traced. Any of them makes the trace fail.
        self.refusals: list[str] = []
        #: The traced values and sizes that the function still holds.
        self.alive: WeakValueDictionary[int, Any] = WeakValueDictionary()
        #: Whether an input is in the other byte order, and was traced in ours.
        self.has_swapped_bytes = False
        #: How many functions that are being differentiated have been entered.
        self.gradient_depth, self.primal_numbers = 0, itertools.count()
        self.has_python_bools = self.has_unions = False
        #: The symbols of the int arguments that count a loop's iterations.
        self.trip_counts: set[Variable] = set()
        #: How many Python ints that the graph computes have been used as sizes.
        self.computed_sizes = 0
        self.serials = itertools.count(1)
        self.start_graph()

    @cached_property
    def graph(self) -> Graph:
        return Graph()

    def start_graph(self) -> None:
        vars(self).pop("graph", None)
        self.operations = 0
        self.region = self._outermost = Region()

    @property
    def is_in_region(self) -> bool:
        """Whether the code is in a rolled loop, or in a side of a branch on data."""
        return self.region.parent is not None

    @property
    def knows_values(self) -> bool:
        """Whether `concretize` works here."""
        return self.is_live and not (self.is_in_region or self.gradient_depth)

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Trace outside all regions, so that what is made has a value everywhere."""
        if not self.is_in_region:
            yield
            return
        region, self.region = self.region, self._outermost
        try:
            with self.graph.inside(self.graph.body):
                yield
        finally:
            self.region = region

    def resolve(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace a call that has a `Union` among its arguments."""
        raise NotImplementedError

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Trace a call of a NumPy function."""
        raise NotImplementedError

    def graph_break(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call `function` on real values, outside the graph."""
        raise NotImplementedError

    def defers_to_numpy(self) -> bool:
        """Whether the function could tell a kernel's work from NumPy's, so NumPy must compute."""
        return traps_float_errors()

    def call_numpy(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Have NumPy itself make a call."""
        try:
            return self.graph_break(function, args, kwargs)
        except FloatingPointError as error:
            raise input_error(FloatingPointError, f"{user_line()}: {error}") from None

    def as_number(self, dim: Dim) -> Tensor:
        """A size as a scalar tensor."""
        return fn.sizes(self.graph, [dim]).squeeze(0)

    def offset(self, start: int) -> Dim:
        """The start of a slice: `start` itself, or a symbol if it is known to vary."""
        return start

    def concretize(self, value: Any) -> Any:
        """The real value of a tracer, or None if this trace cannot compute it."""
        return None

    def check(self, holds: Tensor, message: str) -> None:
        """Have the run fail with `message` unless `holds` is true."""
        message = f"{os.path.basename(user_line())}: {message}"
        self.region.checks.setdefault(message, []).append(holds)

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
        """The first tensor that was computed in the same way as `tensor`: common subexpressions,
        for the two masks of `x[x > 0] = y[x > 0]`."""
        pending, found = [tensor], self.region.canonical
        while pending:
            top = pending[-1]
            if missing := [operand for operand in top.operands if operand not in found]:
                pending += missing
                continue
            recipe = top.key if top.op else top
            key = recipe, *map(found.get, top.operands)
            found[pending.pop()] = self.region.first.setdefault(key, top)
        return found[tensor]

    def depends_on_data(self, *sizes: Dim) -> bool:
        return not dims.variables(*sizes) <= self.hints.keys()

    def hint(self, dim: Dim) -> int:
        """The value of `dim` in the call that is being traced."""
        if self.depends_on_data(dim):
            raise unsupported(
                "this integer depends on the data or on a loop's counter, so it cannot be an axis, "
                "a key or a list's index, and only a `for` statement can count with it"
            )
        return value_of(dim, self.hints)

    def specialize(self, dim: Dim) -> int:
        """The value of `dim`. The function will be traced again with its symbols as constants."""
        value = self.hint(dim)
        if declared := dims.variables(dim) & self.declared:
            name = min(symbol.name for symbol in declared)
            raise unsupported(f"this needs the value of {name!r}, which `dynamic` made symbolic")
        self.specialized |= dims.variables(dim)
        return value

    def at_most(self, small: Dim, large: Dim) -> bool:
        """Whether `small <= large` in this call, and so in every call that reuses the trace."""
        if dims.is_nonnegative(large - small):
            return True
        holds = not dims.is_nonnegative(small - large - 1) and self.hint(large - small) >= 0
        if not holds:
            small, large = large + 1, small
        self._assume(dims.maximum(small - large, 0), f"{small} <= {large}")
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        """Whether `a == b` in this call, and so in every call that reuses the trace."""
        if holds := self.hint(a - b) == 0:
            self._assume(a - b, f"{a} == {b}")
        else:
            self._assume(dims.maximum(1 - dims.maximum(a - b, b - a), 0), f"{a} != {b}")
        return holds

    def _assume(self, zero: Dim, condition: str) -> None:
        if zero != 0:
            with self.outermost(), self.operation("comparison"):
                self.graph.require(zero, f"the function was traced for {condition}")


def value_of(dim: Dim, sizes: Mapping[Variable, int]) -> int:
    value = dims.substitute(dim, sizes)
    assert isinstance(value, int)
    return value
