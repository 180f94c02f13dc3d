"""A block of the graph that a body is traced into. Leaving it undoes what the body did to the
trace's storages and to Python's state, so that the caller can merge that, or try again."""

import operator
import os
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from tenjit import limits
from tenjit.dialect import Tensor, control, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64
from tenjit.errors import Error, InputError
from tenjit.frontends.numpy.context import RAISES, Abort, Region, current, unsupported, user_line
from tenjit.frontends.numpy.memory import Storage
from tenjit.jit.numpy.flow.heap import Heap, are_identical

#: How many NumPy calls a loop or a branch in the graph counts for, as it takes as long to compile.
CONTROL_FLOW_COST = 100


class Flow:
    """What one trace knows of its control flow."""

    def __init__(self, rolls_static_loops: bool) -> None:
        self.rolls_static_loops = rolls_static_loops
        #: Whether it has rolled a loop that Python could have run, and such loops' bounds.
        self.could_unroll = False
        self.bounds: set[int] = set()
        self.rolled = self.depth = 0
        self.warnings: list[str] = []
        #: The number of each kind of value, for the tags of unions.
        self.tags: dict[Hashable, int] = {}
        #: By its site, what each loop carried last time, as an outer loop may trace it again.
        self.plans: dict[Hashable, Any] = {}
        #: The sites of the loops that are left to Python, each with its count.
        self.unrolled: set[Hashable] = set()
        #: The sites where peeling did not help, and whether each `while` has proved to be long.
        self.unrollable: set[Hashable] = set()
        self.long: dict[Hashable, bool] = {}
        #: The containers that a merge has copied, and the copies: a reader, and what it read.
        self.copies: list[tuple[Callable[[], Sequence[Any]], Sequence[Any], str]] = []

    def tag(self, kind: Hashable) -> int:
        return self.tags.setdefault(kind, len(self.tags))

    def check_copies(self) -> None:
        for read, items, line in self.copies:
            if not are_identical(read(), items):
                current().refusals.append(
                    f"{line}: cannot tell which container is changed after this: make a new one"
                )
                raise Abort


def active() -> Any:
    """The current trace, which is a `FunctionTrace`."""
    return current()


def snapshot(roots: Iterable[Any]) -> Heap:
    return Heap(active().watcher, roots)


class Raises(BaseException):
    """A `raise` in a region whose exception cannot be made until the run has the values."""


def failure_of(error: BaseException) -> str | None:
    """The message for a path on which `error` is raised, or None if that is no such error."""
    if isinstance(error, Raises):
        kind, text = error.args
    elif isinstance(error, InputError) or not isinstance(
        error, Error | RecursionError | MemoryError
    ):
        kind, text = type(error), str(error)
    else:
        return None
    if not issubclass(kind, Exception):
        return None
    known = (x for x in kind.__mro__ if x.__module__ == "builtins" or x is np.linalg.LinAlgError)
    frames = traceback.walk_tb(error.__traceback__)
    lines = [f"{x.f_code.co_filename}:{n}" for x, n in frames if hasattr(x.f_builtins, "table")]
    line = os.path.basename(lines[-1] if lines else user_line())
    return f"{line}: {RAISES} {next(known).__name__}: {text}".removesuffix(": ")


def conjunction(conditions: Iterable[Tensor]) -> Tensor:
    holds = reduce(operator.and_, conditions)
    return fn.reduce((~holds).astype(INT64), "max", range(holds.rank)) < 1 if holds.rank else holds


def make_checks() -> None:
    """Make the checks that the current region has put off."""
    checks, current().region.checks = current().region.checks, {}
    for message, conditions in checks.items():
        control.check(conjunction(conditions), message)


class Effects(NamedTuple):
    """What a region did to older storages."""

    written: list[Storage]
    #: Those that follow storages of the region's own, with these.
    followers: dict[Storage, list[Storage]]
    stale: dict[Storage, str]


class Block:
    """A region, with its block of the graph and the state that its code starts from."""

    def __init__(self, heap: Heap, block: ir.Block, *iteration: Dim) -> None:
        self.trace, self.heap, self.block, self._iteration = active(), heap, block, iteration
        self.region, self.holder = Region(self.trace.region), block.owner.operation
        self._older_symbols = len(self.trace.graph.data_dependent_symbols) - len(iteration)
        self._copies, self.is_consumed = len(self.trace.flow.copies), False

    @contextmanager
    def entered(self) -> Iterator[None]:
        trace, region, flow = self.trace, self.region, self.trace.flow
        outer, refusals = trace.region, len(trace.refusals)
        if flow.depth >= limits.REGIONS:
            raise unsupported(f"loops and branches on data nest more than {limits.REGIONS} deep")
        trace.region, region.is_open = region, True
        flow.depth += 1
        try:
            with trace.graph.inside(self.block, *self._iteration):
                yield
            if len(trace.refusals) > refusals or trace.has_stopped:
                raise Abort
        finally:
            flow.depth -= 1
            trace.region, region.is_open = outer, False
            outer.reads_data |= region.reads_data
            while region.saved:
                Storage.restore(*region.saved.popitem())
            self.heap.restore()

    def effects(self) -> Effects:
        saved, followers = self.region.saved.items(), dict[Storage, list[Storage]]()
        for leader in self.region.chosen:
            for twin in leader.twins if leader.is_leading else ():
                if twin.region is not self.region:
                    followers.setdefault(twin, []).append(leader)
        stale = {
            storage: storage.stale_since
            for storage, first in saved
            if storage.stale_since != first.attributes["stale_since"]
        }
        return Effects([x for x, first in saved if x.has_changed(first)], followers, stale)

    def defines(self, value: Tensor | Dim) -> bool:
        """Whether a tensor or a size has a value only in here."""
        if isinstance(value, Tensor):
            if value.operation is None:
                return value.value.owner == self.block
            return value.operation.parent == self.holder
        own = self.trace.graph.data_dependent_symbols[self._older_symbols :]
        return not dims.variables(value).isdisjoint(own)

    def discard(self) -> None:
        if not self.is_consumed:
            self.is_consumed = True
            self.trace.graph.erase_operation(self.holder)
            del self.trace.flow.copies[self._copies :]
