"""The product of two tiles, whose sums are spread over the registers of a block's threads.

Each warp takes a rectangle of the result, and each thread some of its rows and columns. A
thread's sums are a list with a vector for each of its rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.cuda import device, instructions
from tenjit.codegen.cuda.kernel import Block
from tenjit.codegen.cuda.tile import Tile
from tenjit.codegen.storage import from_storage
from tenjit.dialect import indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import HALVES, DType, widened

Sums: TypeAlias = list[Value]

#: The steps of a tile are a multiple of this, and so many are unrolled.
STEPS = 16


def vector_lanes(dtype: DType) -> int:
    return min(device.ALIGNMENT // dtype.itemsize, 4)


def epilogue_lanes(dtype: DType, columns: Dim) -> int:
    return next(lanes for lanes in (vector_lanes(dtype), 2, 1) if columns % lanes == 0)


@dataclass(frozen=True)
class Share:
    """The lines that a thread takes of its warp's `count`, in turns with the other `lanes`."""

    #: The warp's first.
    start: Dim
    count: int
    lane: Dim
    lanes: int
    #: How many adjacent lines it takes in a turn.
    run: int

    @property
    def runs(self) -> list[Dim]:
        turns = range(0, self.count, self.lanes * self.run)
        return [self.start + self.lane * self.run + turn for turn in turns]

    @property
    def lines(self) -> list[Dim]:
        return [first + n for first in self.runs for n in range(self.run)]


class Cores(ABC):
    """For tiles laid out as `left` and `right`, and a grid of `warps`."""

    #: How the lanes of a warp divide into rows and columns.
    lanes: tuple[int, int]

    def __init__(
        self, block: Block, dtype: DType, left: Tile, right: Tile, warps: tuple[int, int]
    ) -> None:
        self.block, self.dtype, self.lane = block, dtype, block.thread % device.WARP
        warp = indexing.unravel(block.thread // device.WARP, warps)
        lane = indexing.unravel(self.lane, self.lanes)

        def share(axis: int, tile: Tile) -> Share:
            count, lanes = tile.lines // warps[axis], self.lanes[axis]
            run = math.gcd(self._longest_run(axis, tile), count // lanes)
            return Share(warp[axis] * count, count, lane[axis], lanes, run)

        self.shape = left.lines, right.lines
        self.rows, self.columns = share(0, left), share(1, right)

    @staticmethod
    def of(block: Block, dtype: DType, left: Tile, right: Tile, warps: tuple[int, int]) -> "Cores":
        return (TensorCores if dtype in HALVES else FmaCores)(block, dtype, left, right, warps)

    @abstractmethod
    def _longest_run(self, axis: int, tile: Tile) -> int: ...

    @abstractmethod
    def multiply(self, left: Tile, right: Tile, sums: Sums) -> Sums:
        """`sums` plus the product."""

    def zeros(self) -> Sums:
        return [b.constant(0, widened(self.dtype), len(self.columns.lines))] * len(self.rows.lines)

    def store(self, sums: Sums, tile: Tile) -> None:
        """Write a line of `tile` for each row."""
        run = self.columns.run
        for row, vector in zip(self.rows.lines, sums):
            for n, column in enumerate(self.columns.runs):
                tile.at(row, column).store(b.shuffle(vector, vector, range(n * run, n * run + run)))

    def sweep(
        self, sums: Sums, corner: tuple[Dim, Dim], shape: tuple[Dim, Dim]
    ) -> Iterator[tuple[Dim, Dim, Value]]:
        """A loop over the row, the columns and the sums of a tile at `corner` in a result.

        The sums pass through shared memory, in place of all else that was there. So what is done
        with them is emitted only once, and adjacent threads have adjacent columns.
        """
        block, lanes = self.block, epilogue_lanes(self.dtype, shape[1])
        block.release_shared()
        tile = Tile.new(block, widened(self.dtype), *self.shape)
        self.store(sums, tile)
        device.barrier()
        with b.loop(0, math.prod(self.shape) // lanes // block.threads) as turn:
            number = turn.index * block.threads + block.thread
            down, across = indexing.unravel(number * lanes, self.shape)
            with (
                device.below(corner[0] + down, shape[0]) as row,
                device.below((corner[1] + across) // lanes, shape[1] // lanes) as vector,
            ):
                yield row, vector * lanes + b.lanes(lanes), tile.at(down, across).load(lanes)

    def across_columns(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine a scalar among the threads of a warp that have the same rows."""
        for bit in range(self.columns.lanes.bit_length() - 1):
            value = combine(value, device.shuffle_xor(value, 1 << bit))
        return value


class FmaCores(Cores):
    """Outer products. Shared memory is read in vectors, whichever way round a tile lies."""

    lanes = 4, 8

    def _longest_run(self, axis: int, tile: Tile) -> int:
        return 1 if tile.by_step else vector_lanes(self.dtype)

    def multiply(self, left: Tile, right: Tile, sums: Sums) -> Sums:
        with b.loop(0, left.steps // STEPS, sums) as turn:
            for step in range(0, STEPS, vector_lanes(self.dtype)):
                first = turn.index * STEPS + step
                pairs = zip(
                    self._read(left, self.rows, first), self._read(right, self.columns, first)
                )
                for column, row in pairs:
                    across = b.from_lanes(row)
                    turn.carry = [b.fma(x, across, sum) for x, sum in zip(column, turn.carry)]
        return turn.carry

    def _read(self, tile: Tile, share: Share, first: Dim) -> list[list[Value]]:
        """For a vector of steps from `first`, the element of each of the thread's lines."""
        steps = range(vector_lanes(self.dtype))

        def load(line: Dim, step: Dim, lanes: int) -> Value:
            return from_storage(tile.at(line, step).load(lanes), tile.dtype, self.block.target)

        if tile.by_step:
            lines = [load(line, first, len(steps)) for line in share.lines]
            return [[line.lane(step) for line in lines] for step in steps]
        runs = ([load(at, first + step, share.run) for at in share.runs] for step in steps)
        return [[element for run in step for element in run.unpack()] for step in runs]


class TensorCores(Cores):
    """`mma.m16n8k16`: a thread has every eighth row, and two adjacent columns of every eight."""

    lanes = 8, 4

    def _longest_run(self, axis: int, tile: Tile) -> int:
        return (1, 2)[axis]

    def multiply(self, left: Tile, right: Tile, sums: Sums) -> Sums:
        quarter = self.lane // 8

        def fragment(row: int, step: int) -> list[Value]:
            return self._load(left, self.rows.start + row, step, quarter % 2, quarter // 2)

        return self._multiply(fragment, right, sums)

    def multiply_held(self, left: Sums, right: Tile, sums: Sums) -> Sums:
        """Like `multiply`, where the left operand is an earlier product's sums, as halves."""

        def fragment(row: int, step: int) -> list[Value]:
            rows, first = left[row // 8 : row // 8 + 2], step // 4
            pairs = (b.shuffle(x, x, (n, n + 1)) for n in (first, first + 2) for x in rows)
            return [instructions.pack_halves(pair, self.dtype) for pair in pairs]

        return self._multiply(fragment, right, sums)

    def _multiply(
        self, fragment: Callable[[int, int], list[Value]], right: Tile, sums: Sums
    ) -> Sums:
        quarter, held = self.lane // 8, [vector.unpack() for vector in sums]
        for step in range(0, right.steps, STEPS):
            lefts = [fragment(row, step) for row in range(0, self.rows.count, 16)]
            for column in range(0, self.columns.count, 16):
                first = self.columns.start + column
                words = self._load(right, first, step, quarter // 2, quarter % 2)
                for left, upper, lower in zip(lefts, held[::2], held[1::2]):
                    self._mma(left, words[:2], upper, lower, column // 4)
                    self._mma(left, words[2:], upper, lower, column // 4 + 2)
        return [b.from_lanes(row) for row in held]

    def _mma(
        self, left: Sequence[Value], right: Sequence[Value], upper: Sums, lower: Sums, first: int
    ) -> None:
        pair = slice(first, first + 2)
        new = instructions.mma(self.dtype, left, right, upper[pair] + lower[pair])
        upper[pair], lower[pair] = new[:2], new[2:]

    def _load(self, tile: Tile, line: Dim, step: int, down: Dim, across: Dim) -> list[Value]:
        """A square of 16. This lane points into the quarter that is `down` and `across` in it."""
        line, first, within = line + down * 8, step + across * 8, self.lane % 8
        row = tile.at(line + within, first) if tile.by_step else tile.at(line, first + within)
        return instructions.ldmatrix(row, transposed=not tile.by_step)
