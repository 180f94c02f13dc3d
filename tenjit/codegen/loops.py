"""Loops for schedules: `Span` emits a loop over a range, and `LoopNest` chooses a loop order.

A loop here is a Python generator. The body of `for i in span.each():` runs at compile time, once
for each copy of the body that is emitted, with `i` standing for the induction variable.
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
    """The range `start:stop` of an axis whose size is `extent`. All three may be symbolic."""

    start: Dim
    stop: Dim
    extent: Dim

    @staticmethod
    def whole(extent: Dim) -> "Span":
        return Span(0, extent, extent)

    @staticmethod
    def block(number: Dim, size: Dim, extent: Dim) -> "Span":
        """Block `number` of an axis cut into blocks of `size`. The last block may be short."""
        if dims.is_nonnegative(size - extent):
            return Span.whole(extent)
        stop = number * size + size
        return Span(
            number * size, stop if extent % size == 0 else dims.minimum(stop, extent), extent
        )

    @staticmethod
    def share(number: Dim, parts: Dim, extent: Dim) -> "Span":
        """Part `number` of an axis cut into `parts` whose lengths differ by at most one."""
        each, extra = extent // parts, extent % parts
        start, stop = (n * each + dims.minimum(n, extra) for n in (number, number + 1))
        return Span(start, stop, extent)

    def named(self) -> "Span":
        """The span with variables for its bounds, which keeps expressions built on them small."""
        start, stop = b.named(self.start, self.extent), b.named(self.stop, self.extent + 1)
        return Span(start, stop, self.extent)

    @property
    def length(self) -> Dim:
        return self.stop - self.start

    def each(self) -> Iterator[Dim]:
        """Emit a scalar loop over the span, and yield its index."""
        if self.length != 0:
            with b.loop(self.start, self.stop, extent=self.extent) as iteration:
                yield iteration.index

    def vectors(self, *widths: int) -> Iterator[Dim]:
        """Emit a vector loop for each of `widths`, then a scalar remainder loop; yield each index.

        Each width must divide the one before it. The first must divide `start`, and also `stop`
        unless that is the end of the axis.
        """
        done = self.start
        for width in widths_used(self.extent, widths):
            first, last = done // width, self.stop // width
            for vector in Span(first, last, self.extent // width).each():
                yield vector * width + b.lanes(width)
            done = last * width


class UnrolledSpan(Span):
    """A span of constant length that emits a copy of the body for each iteration."""

    def vectors(self, *widths: int) -> Iterator[Dim]:
        return (self.start + index for index in range(dims.estimate(self.length)))


def widths_used(extent: Dim, widths: Sequence[int]) -> list[int]:
    """The widths that `Span.vectors` emits loops for."""
    used, rest = [], extent
    # A constant remainder of several elements is worth a shorter vector.
    left = extent % widths[-1] if widths else 0
    shorter = 1 << left.bit_length() - 1 if isinstance(left, int) and left >= 4 else 1
    for width in dict.fromkeys([*widths, shorter, 1]):
        if not dims.is_nonnegative(width - 1 - rest):
            used.append(width)
            rest = extent % width
    return used or [1]


def sweep(spans: dict[Index, Span], *widths: int) -> Iterator[dict[Variable, Dim]]:
    """Emit nested loops and yield their indices. The innermost is vectorised with `widths`."""
    if not spans:
        yield {}
        return
    (loop, span), *inner = spans.items()
    for index in span.each() if inner else span.vectors(*widths):
        for indices in sweep(dict(inner), *widths):
            yield {loop: index, **indices}


def nested(spans: Iterable[Span]) -> Iterator[tuple[Dim, ...]]:
    """Emit nested scalar loops, outermost first, and yield their indices."""
    match list(spans):
        case [outer, *inner]:
            yield from ((index, *indices) for index in outer.each() for indices in nested(inner))
        case _:
            yield ()


def vector_lanes(group: Group, target: Processor) -> int:
    """The lanes that fill a register with the group's widest float, or else its widest result."""
    floats = [m.dtype for m in group.members if m.dtype in FLOATS]
    return min(map(target.lanes, floats or [tensor.dtype for tensor in group.yields]))


@dataclass(frozen=True)
class LoopNest:
    """The loops over a domain, ordered so that the innermost walks memory contiguously."""

    #: Outermost first. The last is the one to vectorise.
    loops: list[Index]
    #: The loops that run over reduced axes.
    reduced: set[Index]
    #: Each axis of the domain, in terms of the loops.
    axes: Point
    #: Whether some tensor is contiguous along the second innermost loop, and not the innermost.
    transposes: bool

    @staticmethod
    def plan(
        domain: dims.Shape, offsets: Sequence[Dim], reduced: Collection[Dim] = ()
    ) -> "LoopNest":
        """Plan the loops from the memory offsets that the kernel reads and writes.

        Axes are split until the offsets are linear in them, and sorted by stride, the first offset
        having priority. Neighbours that are contiguous in every offset are then merged into one
        loop.
        """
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

    def point(self, indices: Point) -> Point:
        """The point of the domain at the given loop indices."""
        return {**self.axes, **indices}


def _distance(strides: Sequence[Dim | None]) -> float:
    """The key that orders loops: the stride of the first tensor that moves with the loop."""
    moving = next((stride for stride in strides if stride != 0), 0)
    return 1.5 if moving is None else abs(dims.estimate(moving))


def _continues(outer: Index, inner: Index, strides: dict[Index, list[Dim | None]]) -> bool:
    """Whether `outer` continues where `inner` ends in every tensor, so that the two can merge."""
    extents = outer.extent, inner.extent
    return all(
        near is not None and indexing.is_contiguous(extents, (far, near), unit=near)
        for far, near in zip(strides[outer], strides[inner])
    )
