"""Tiles of matrices in shared memory, and the copies that fill them.

Both operands of a product are taken as `[lines, steps]`: the sum runs over the steps, and a line
is a row of the left operand or a column of the right.

The product of two tiles, whose sums are spread over the registers of a block's threads.

Each warp takes a rectangle of the result, and each thread some of its rows and columns. A
thread's sums are a list with a vector for each of its rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import Block, nvvm
from tenjit.codegen.elementwise import from_storage, storage_dtype
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim, Index, Variable
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, HALVES, DType, widened

#: Each unrolled copy keeps its address in registers, so beyond this many they run in a loop.
MOST_UNROLLED = 8


def padded_columns(dtype: DType, columns: int) -> int:
    """How wide a constant matrix is stored: as one panel, whose rows all start aligned."""
    return columns + -columns % (nvvm.ALIGNMENT // dtype.itemsize)


@dataclass(frozen=True)
class SharedTile:
    data: Pointer
    dtype: DType
    lines: int
    steps: int
    #: Whether the steps of a line are adjacent, or else the lines of a step.
    by_step: bool
    #: From one run of adjacent elements to the next.
    pitch: int

    @staticmethod
    def new(
        block: Block, dtype: DType, lines: int, steps: int, by_step: bool = True, stages: int = 1
    ) -> "SharedTile":
        runs, length = (lines, steps) if by_step else (steps, lines)
        # An odd number of 16-byte words, so that eight runs in a row start in different banks.
        pitch = length + nvvm.ALIGNMENT // dtype.itemsize
        data = block.shared(storage_dtype(dtype), stages * runs * pitch)
        return SharedTile(data, dtype, lines, steps, by_step, pitch)

    def stage(self, number: Dim) -> "SharedTile":
        runs = self.lines if self.by_step else self.steps
        return replace(self, data=self.data + number * runs * self.pitch)

    def at(self, line: Dim, step: Dim) -> Pointer:
        offset = line * self.pitch + step if self.by_step else step * self.pitch + line
        # The constant comes last, where it is part of the instruction.
        constant = dims.terms(offset).get((), 0)
        return self.data + (offset - constant) + constant


class Matrix:
    """The elements of `tensor` at `position(line, step)`, with zeros all around.

    Along the `padded` axes, a position may fall outside the tensor.
    """

    def __init__(
        self,
        tensor: Tensor,
        shape: tuple[Dim, Dim],
        position: Callable[[Dim, Dim], Position],
        padded: Sequence[int] = (),
    ) -> None:
        self.dtype = tensor.dtype
        self.line, self.step = Index("line", shape[0]), Index("step", shape[1])
        place = position(self.line, self.step)
        self.base, self.offset = tensor.locate(place)
        self.padding = [(place[axis], tensor.shape[axis]) for axis in padded]

    @property
    def by_step(self) -> bool:
        """The way round in which a tile is best copied."""
        return self._run(self.step) > 1 or indexing.stride(self.offset, self.line) != 1

    @property
    def has_vectors(self) -> bool:
        return max(self._run(self.step), self._run(self.line)) > 1

    def _run(self, axis: Index) -> int:
        """How many elements along `axis` one access can take."""
        lengths = (size // self.dtype.itemsize for size in nvvm.COPY_SIZES)
        return next((n for n in lengths if n > 1 and self._has_runs(axis, n)), 1)

    def _has_runs(self, axis: Index, length: int) -> bool:
        # What lies past the last line reaches no result, so it only has to be readable.
        if axis.extent % length != 0 and (axis is self.step or self.base.size % length != 0):
            return False
        within = Index("within", length)
        split: dict[Variable, Dim] = {
            axis: Index("run", dims.ceildiv(axis.extent, length)) * length + within
        }
        start = dims.substitute(self.offset, split) - within
        edges = (dims.substitute(at, split) for at, _ in self.padding)
        return start % length == 0 and within not in dims.variables(start, *edges)

    def fetch(self, block: Block, tile: SharedTile, first_line: Dim, first_step: Dim) -> None:
        """Start to fill `tile`. It is whole after `wait_group` and a barrier."""
        run = self._run(self.step if tile.by_step else self.line)
        count = tile.lines * tile.steps // run
        turns = -(-count // block.threads)
        unrolled = turns if turns <= MOST_UNROLLED else MOST_UNROLLED // 2
        with b.loop(0, -(-turns // unrolled)) as batch:
            for turn in range(unrolled):
                ours = (batch.index * unrolled + turn) * block.threads + block.thread
                with nvvm.below(ours, count) as number:
                    if tile.by_step:
                        line, step = indexing.unravel(number * run, (tile.lines, tile.steps))
                    else:
                        step, line = indexing.unravel(number * run, (tile.steps, tile.lines))
                    target = tile.at(line, step)
                    self._copy(block, target, first_line + line, first_step + step, run)

    def _copy(self, block: Block, target: Pointer, line: Dim, step: Dim, run: int) -> None:
        here: dict[Variable, Dim] = {self.line: line, self.step: step}
        source = block.buffers[self.base] + dims.substitute(self.offset, here)
        bounds = [(axis, axis.extent) for axis in (self.line, self.step)] + self.padding
        tests = (_is_within(dims.substitute(at, here), extent) for at, extent in bounds)
        valid = reduce(Value.__and__, tests)
        if (size := run * self.dtype.itemsize) in nvvm.COPY_SIZES:
            nvvm.cp_async(target, source, size, valid)
        else:
            zero = partial(b.constant, 0, source.dtype)
            target.store(b.if_else(valid, source.load, zero, like=zero()))


def _is_within(index: Dim, extent: Dim) -> Value:
    if _lies_in(index, 0, extent):
        return b.constant(True, BOOL)
    # Without a sign, one comparison tests both ends.
    is_narrow = all(_lies_in(number, -(1 << 31), 1 << 31) for number in (index, extent))
    unsigned = np.dtype(np.uint32 if is_narrow else np.uint64)
    with b.hoisted(b.depth_of(index)):
        return b.number(index).astype(unsigned) < b.number(extent).astype(unsigned)


def _lies_in(number: Dim, start: Dim, stop: Dim) -> bool:
    return dims.is_nonnegative(number - start) and dims.is_nonnegative(stop - 1 - number)


Sums: TypeAlias = list[Value]

#: The steps of a tile are a multiple of this, and so many are unrolled.
STEPS = 16


def vector_lanes(dtype: DType) -> int:
    return min(nvvm.ALIGNMENT // dtype.itemsize, 4)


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
        self,
        block: Block,
        dtype: DType,
        left: SharedTile,
        right: SharedTile,
        warps: tuple[int, int],
    ) -> None:
        self.block, self.dtype, self.lane = block, dtype, block.thread % nvvm.WARP
        warp = indexing.unravel(block.thread // nvvm.WARP, warps)
        lane = indexing.unravel(self.lane, self.lanes)

        def share(axis: int, tile: SharedTile) -> Share:
            count, lanes = tile.lines // warps[axis], self.lanes[axis]
            run = math.gcd(self._longest_run(axis, tile), count // lanes)
            return Share(warp[axis] * count, count, lane[axis], lanes, run)

        self.shape = left.lines, right.lines
        self.rows, self.columns = share(0, left), share(1, right)

    @staticmethod
    def of(
        block: Block, dtype: DType, left: SharedTile, right: SharedTile, warps: tuple[int, int]
    ) -> "Cores":
        return (TensorCores if dtype in HALVES else FmaCores)(block, dtype, left, right, warps)

    @abstractmethod
    def _longest_run(self, axis: int, tile: SharedTile) -> int: ...

    @abstractmethod
    def multiply(self, left: SharedTile, right: SharedTile, sums: Sums) -> Sums:
        """`sums` plus the product."""

    def zeros(self) -> Sums:
        return [b.constant(0, widened(self.dtype), len(self.columns.lines))] * len(self.rows.lines)

    def store(self, sums: Sums, tile: SharedTile) -> None:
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
        tile = SharedTile.new(block, widened(self.dtype), *self.shape)
        self.store(sums, tile)
        nvvm.barrier()
        with b.loop(0, math.prod(self.shape) // lanes // block.threads) as turn:
            number = turn.index * block.threads + block.thread
            down, across = indexing.unravel(number * lanes, self.shape)
            with (
                nvvm.below(corner[0] + down, shape[0]) as row,
                nvvm.below((corner[1] + across) // lanes, shape[1] // lanes) as vector,
            ):
                yield row, vector * lanes + b.lanes(lanes), tile.at(down, across).load(lanes)

    def across_columns(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine a scalar among the threads of a warp that have the same rows."""
        for bit in range(self.columns.lanes.bit_length() - 1):
            value = combine(value, nvvm.shuffle_xor(value, 1 << bit))
        return value


class FmaCores(Cores):
    """Outer products. Shared memory is read in vectors, whichever way round a tile lies."""

    lanes = 4, 8

    def _longest_run(self, axis: int, tile: SharedTile) -> int:
        return 1 if tile.by_step else vector_lanes(self.dtype)

    def multiply(self, left: SharedTile, right: SharedTile, sums: Sums) -> Sums:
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

    def _read(self, tile: SharedTile, share: Share, first: Dim) -> list[list[Value]]:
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

    def _longest_run(self, axis: int, tile: SharedTile) -> int:
        return (1, 2)[axis]

    def multiply(self, left: SharedTile, right: SharedTile, sums: Sums) -> Sums:
        quarter = self.lane // 8

        def fragment(row: int, step: int) -> list[Value]:
            return self._load(left, self.rows.start + row, step, quarter % 2, quarter // 2)

        return self._multiply(fragment, right, sums)

    def multiply_held(self, left: Sums, right: SharedTile, sums: Sums) -> Sums:
        """Like `multiply`, where the left operand is an earlier product's sums, as halves."""

        def fragment(row: int, step: int) -> list[Value]:
            rows, first = left[row // 8 : row // 8 + 2], step // 4
            pairs = (b.shuffle(x, x, (n, n + 1)) for n in (first, first + 2) for x in rows)
            return [nvvm.pack_halves(pair, self.dtype) for pair in pairs]

        return self._multiply(fragment, right, sums)

    def _multiply(
        self, fragment: Callable[[int, int], list[Value]], right: SharedTile, sums: Sums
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
        new = nvvm.mma(self.dtype, left, right, upper[pair] + lower[pair])
        upper[pair], lower[pair] = new[:2], new[2:]

    def _load(self, tile: SharedTile, line: Dim, step: int, down: Dim, across: Dim) -> list[Value]:
        """A square of 16. This lane points into the quarter that is `down` and `across` in it."""
        line, first, within = line + down * 8, step + across * 8, self.lane % 8
        row = tile.at(line + within, first) if tile.by_step else tile.at(line, first + within)
        return nvvm.ldmatrix(row, transposed=not tile.by_step)
