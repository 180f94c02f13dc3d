"""Tiles of matrices in shared memory, and the copies that fill them.

Both operands of a product are taken as `[lines, steps]`: the sum runs over the steps, and a line
is a row of the left operand or a column of the right.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import device, instructions
from tenjit.codegen.cuda.kernel import Block
from tenjit.codegen.storage import storage_dtype
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim, Index, Variable
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, DType

#: Each unrolled copy keeps its address in registers, so beyond this many they run in a loop.
MOST_UNROLLED = 8


def padded_columns(dtype: DType, columns: int) -> int:
    """How wide a constant matrix is stored: as one panel, whose rows all start aligned."""
    return columns + -columns % (device.ALIGNMENT // dtype.itemsize)


@dataclass(frozen=True)
class Tile:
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
    ) -> "Tile":
        runs, length = (lines, steps) if by_step else (steps, lines)
        # An odd number of 16-byte words, so that eight runs in a row start in different banks.
        pitch = length + device.ALIGNMENT // dtype.itemsize
        data = block.shared(storage_dtype(dtype), stages * runs * pitch)
        return Tile(data, dtype, lines, steps, by_step, pitch)

    def stage(self, number: Dim) -> "Tile":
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
        lengths = (size // self.dtype.itemsize for size in instructions.COPY_SIZES)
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

    def fetch(self, block: Block, tile: Tile, first_line: Dim, first_step: Dim) -> None:
        """Start to fill `tile`. It is whole after `wait_group` and a barrier."""
        run = self._run(self.step if tile.by_step else self.line)
        count = tile.lines * tile.steps // run
        turns = -(-count // block.threads)
        unrolled = turns if turns <= MOST_UNROLLED else MOST_UNROLLED // 2
        with b.loop(0, -(-turns // unrolled)) as batch:
            for turn in range(unrolled):
                ours = (batch.index * unrolled + turn) * block.threads + block.thread
                with device.below(ours, count) as number:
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
        if (size := run * self.dtype.itemsize) in instructions.COPY_SIZES:
            instructions.cp_async(target, source, size, valid)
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
