"""Ranges of an axis, and the loops over them.

Chooses the loops over a domain from the way that they would walk through memory.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tenjit.codegen import builder as b
from tenjit.codegen.elements import Point
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index, Variable
from tenjit.dialect.groups import Group
from tenjit.dialect.types import FLOATS
from tenjit.target import Processor


@dataclass(frozen=True)
class Span:
    """The part `start:stop` of `range(extent)`."""

    start: Dim
    stop: Dim
    extent: Dim

    @staticmethod
    def whole(extent: Dim) -> "Span":
        return Span(0, extent, extent)

    @staticmethod
    def block(number: Dim, size: Dim, extent: Dim) -> "Span":
        """One of the blocks of `size`, of which the last may be short."""
        if dims.is_nonnegative(size - extent):
            return Span.whole(extent)
        stop = number * size + size
        return Span(
            number * size, stop if extent % size == 0 else dims.minimum(stop, extent), extent
        )

    @staticmethod
    def share(number: Dim, parts: Dim, extent: Dim) -> "Span":
        """One of `parts` spans whose lengths differ by at most one."""
        each, extra = extent // parts, extent % parts
        start, stop = (n * each + dims.minimum(n, extra) for n in (number, number + 1))
        return Span(start, stop, extent)

    def named(self) -> "Span":
        """With variables for its bounds, which keeps the expressions built on them small."""
        start, stop = b.named(self.start, self.extent), b.named(self.stop, self.extent + 1)
        return Span(start, stop, self.extent)

    @property
    def length(self) -> Dim:
        return self.stop - self.start

    def each(self) -> Iterator[Dim]:
        """A loop over the span. Like every loop here, the `for` runs once for each copy of the
        body that is emitted, and not once for each turn."""
        if self.length != 0:
            with b.loop(self.start, self.stop, extent=self.extent) as step:
                yield step.index

    def vectors(self, *widths: int) -> Iterator[Dim]:
        """Loops over the span: in vectors of each width in turn, then one by one for the rest.

        Each width divides the one before it, and the first divides where the span starts and,
        unless that is the end, where it stops.
        """
        done = self.start
        for width in widths_used(self.extent, widths):
            first, last = done // width, self.stop // width
            for vector in Span(first, last, self.extent // width).each():
                yield vector * width + b.lanes(width)
            done = last * width


class UnrolledSpan(Span):
    """A span of a known length, with a copy of the body for each turn."""

    def vectors(self, *widths: int) -> Iterator[Dim]:
        return (self.start + turn for turn in range(dims.estimate(self.length)))


def widths_used(extent: Dim, widths: Sequence[int]) -> list[int]:
    """The widths that `Span.vectors` emits loops for."""
    used, rest = [], extent
    # A known remainder of several elements is worth a shorter vector.
    left = extent % widths[-1] if widths else 0
    shorter = 1 << left.bit_length() - 1 if isinstance(left, int) and left >= 4 else 1
    for width in dict.fromkeys([*widths, shorter, 1]):
        if not dims.is_nonnegative(width - 1 - rest):
            used.append(width)
            rest = extent % width
    return used or [1]


def sweep(spans: dict[Index, Span], *widths: int) -> Iterator[dict[Variable, Dim]]:
    """Nested loops, of which the last is vectorised with `widths`."""
    if not spans:
        yield {}
        return
    (loop, span), *inner = spans.items()
    for turn in span.each() if inner else span.vectors(*widths):
        for turns in sweep(dict(inner), *widths):
            yield {loop: turn, **turns}


def nested(spans: Iterable[Span]) -> Iterator[tuple[Dim, ...]]:
    """Nested loops, outermost first."""
    match list(spans):
        case [outer, *inner]:
            yield from ((turn, *turns) for turn in outer.each() for turns in nested(inner))
        case _:
            yield ()


def vector_lanes(group: Group, target: Processor) -> int:
    """As many lanes as fill a register with the group's widest type of number."""
    floats = [m.dtype for m in group.members if m.dtype in FLOATS]
    return min(map(target.lanes, floats or [tensor.dtype for tensor in group.yields]))


@dataclass(frozen=True)
class LoopNest:
    #: Outermost first. The last is the one to vectorise.
    loops: list[Index]
    #: The loops that run over reduced axes.
    reduced: set[Index]
    #: Each axis of the domain, in terms of the loops.
    axes: Point
    #: Whether some tensor is contiguous along the last loop but one, and not along the last.
    transposes: bool

    @staticmethod
    def plan(
        domain: dims.Shape, offsets: Sequence[Dim], reduced: Collection[Dim] = ()
    ) -> "LoopNest":
        """Loops in the order of the first offset's memory, split and merged to suit them all."""
        axes, loops = indexing.split_axes(indexing.axes_of(indexing.identity(domain)), offsets)
        offsets = [dims.substitute(offset, axes) for offset in offsets]
        inner = dims.variables(*(axes[axis] for axis in reduced if isinstance(axis, Index)))
        strides = {loop: [indexing.stride(offset, loop) for offset in offsets] for loop in loops}
        loops.sort(key=lambda loop: _distance(strides[loop]), reverse=True)

        runs: list[list[Index]] = []
        for loop in loops:
            last = runs[-1][-1] if runs else None
            if last and (last in inner) == (loop in inner) and _continues(last, loop, strides):
                runs[-1].append(loop)
            else:
                runs.append([loop])
        across = next((run for run in runs[:-1] if 1 in strides[run[-1]]), None)
        transposes = across is not None and any(
            along == 1 and last not in (0, 1)
            for along, last in zip(strides[across[-1]], strides[loops[-1]])
        )
        if across and transposes:
            runs.remove(across)
            runs.insert(-1, across)

        merged, values = [], dict[Variable, Dim]()
        for number, run in enumerate(runs):
            extents = tuple(loop.extent for loop in run)
            merged.append(Index(f"loop{number}", dims.product(extents)))
            values.update(zip(run, indexing.unravel(merged[-1], extents)))
        return LoopNest(
            merged,
            {loop for loop, run in zip(merged, runs) if run[0] in inner},
            {axis: dims.substitute(value, values) for axis, value in axes.items()},
            transposes,
        )

    def point(self, turns: Point) -> Point:
        """The point of the domain that the loops are at."""
        return {**self.axes, **turns}


def _distance(strides: Sequence[Dim | None]) -> float:
    """The step in memory of the first tensor that moves with a loop."""
    moving = next((stride for stride in strides if stride != 0), 0)
    return 1.5 if moving is None else abs(dims.estimate(moving))


def _continues(outer: Index, inner: Index, strides: dict[Index, list[Dim | None]]) -> bool:
    extents = outer.extent, inner.extent
    return all(
        near is not None and indexing.is_contiguous(extents, (far, near), unit=near)
        for far, near in zip(strides[outer], strides[inner])
    )
