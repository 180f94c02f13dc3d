"""Cuts loops into the blocks that the pool's tasks take."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenjit.codegen.span import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim, Index

#: About how many elements make a task: a few microseconds of work.
GRAIN = 8192
#: How many rows of a matrix the hardware's prefetcher can follow at once.
STRIP = 8


def typical(size: Dim) -> int:
    """What to choose a schedule for. Where a symbol is small, the choice matters little."""
    return dims.estimate(size, 1024)


@dataclass(frozen=True)
class Blocks:
    """A split of some loops into the blocks that tasks take."""

    loops: Sequence[Index]
    sizes: Sequence[Dim]

    @staticmethod
    def of(loops: Sequence[Index], work: Dim = 1, unit: int = 1, most: int = GRAIN) -> "Blocks":
        """Blocks of about `GRAIN` elements, when a turn of the innermost loop takes `work`.

        The innermost block is a multiple of `unit`, and at most `most`.
        """
        sizes: list[Dim] = []
        for loop in reversed(loops):
            size = (
                dims.maximum(dims.minimum(GRAIN // dims.maximum(work, 1), most) // unit, 1) * unit
            )
            sizes.insert(0, size)
            # Not from `size`, whose formula would then double with each loop.
            work, unit, most = work * dims.minimum(most, loop.extent), 1, GRAIN
        return Blocks(loops, sizes)

    @property
    def grid(self) -> dims.Shape:
        return tuple(dims.ceildiv(loop.extent, size) for loop, size in zip(self.loops, self.sizes))

    def spans(self, cell: Sequence[Dim]) -> dict[Index, Span]:
        blocks = zip(self.loops, cell, self.sizes)
        return {loop: Span.block(number, size, loop.extent) for loop, number, size in blocks}
