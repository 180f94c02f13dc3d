"""Ranges of an axis, and the loops over them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tenjit.codegen import builder as b
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim, Index, Variable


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


class Unrolled(Span):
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
