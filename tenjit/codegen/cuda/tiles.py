"""The parts of the matrix kernels: tiles in shared memory, and their product in registers.

A `GlobalMatrix` is copied, a slice at a time, to a `SharedTile`. A `BlockMma` multiplies two such
tiles, with FMAs or on tensor cores. As in CUTLASS, both operands are indexed `[mn, k]`: the sum
runs over k, and mn is a row of the left operand or a column of the right.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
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
from tenjit.dialect.types import BOOL, HALVES, INT8, INT32, UINT8, DType, widened

#: Each unrolled copy keeps its address in registers, so beyond this many they run in a loop.
MOST_UNROLLED = 8


@dataclass(frozen=True)
class SharedTile:
    """A `[size_mn, size_k]` tile in shared memory, which may be the first of a ring of stages."""

    data: Pointer
    dtype: DType
    size_mn: int
    size_k: int
    #: Whether elements are adjacent along k, or else along mn.
    k_major: bool
    #: The leading dimension, in elements.
    pitch: int

    @staticmethod
    def new(
        block: Block, dtype: DType, size_mn: int, size_k: int, k_major: bool = True, stages: int = 1
    ) -> "SharedTile":
        runs, length = (size_mn, size_k) if k_major else (size_k, size_mn)
        # An odd number of 16-byte words, so that eight runs in a row start in different banks.
        pitch = length + nvvm.ALIGNMENT // dtype.itemsize
        data = block.shared(storage_dtype(dtype), stages * runs * pitch)
        return SharedTile(data, dtype, size_mn, size_k, k_major, pitch)

    def stage(self, number: Dim) -> "SharedTile":
        runs = self.size_mn if self.k_major else self.size_k
        return replace(self, data=self.data + number * runs * self.pitch)

    def at(self, mn: Dim, k: Dim) -> Pointer:
        offset = mn * self.pitch + k if self.k_major else k * self.pitch + mn
        # The constant comes last, where it is part of the instruction.
        constant = dims.terms(offset).get((), 0)
        return self.data + (offset - constant) + constant


class GlobalMatrix:
    """An operand in global memory: the elements of `tensor` at `position(mn, k)`.

    It reads as zero outside its shape, and where a position falls outside one of the `padded` axes.
    If it is `aligned`, its code may only run where `misalignment` is 0.
    """

    def __init__(
        self,
        tensor: Tensor,
        shape: tuple[Dim, Dim],
        position: Callable[[Dim, Dim], Position],
        padded: Sequence[int] = (),
        aligned: bool = False,
    ) -> None:
        self.dtype, self.aligned = tensor.dtype, aligned
        self.mn, self.k = Index("mn", shape[0]), Index("k", shape[1])
        at = position(self.mn, self.k)
        self.base, self.offset = tensor.locate(at)
        self.padding = [(at[axis], tensor.shape[axis]) for axis in padded]

    @property
    def k_major(self) -> bool:
        """Whether its tiles are best stored K-major, given how it lies in memory."""
        return self._run(self.k) > 1 or indexing.stride(self.offset, self.mn) != 1

    @property
    def has_vectors(self) -> bool:
        return max(self._run(self.k), self._run(self.mn)) > 1

    @property
    def misalignment(self) -> Dim:
        """A formula of the symbols that is 0 for the sizes that allow 16-byte copies. It is the
        constant 0 if the sizes make no difference."""
        remainders = (self._remainder(axis, self._longest_run) for axis in (self.k, self.mn))
        return dims.total(each for each in remainders if not isinstance(each, int))

    @property
    def _longest_run(self) -> int:
        return nvvm.COPY_SIZES[0] // self.dtype.itemsize

    def _run(self, axis: Index) -> int:
        """How many elements along `axis` one access can take."""
        if self.aligned and not isinstance(self._remainder(axis, self._longest_run), int):
            return self._longest_run
        lengths = (size // self.dtype.itemsize for size in nvvm.COPY_SIZES)
        return next((n for n in lengths if n > 1 and self._remainder(axis, n) == 0), 1)

    def _remainder(self, axis: Index, length: int) -> Dim:
        """0 where `axis` splits into aligned, contiguous runs of `length` that no padding cuts."""
        within = Index("within", length)
        split: dict[Variable, Dim] = {
            axis: Index("run", dims.ceildiv(axis.extent, length)) * length + within
        }
        start = dims.substitute(self.offset, split) - within
        if within in dims.variables(start, *(dims.substitute(at, split) for at, _ in self.padding)):
            return 1
        multiples = [] if start % length == 0 else _coefficients(start)
        # What lies past the last row or column reaches no result, so it need only be readable.
        if axis is self.k or self.base.size % length != 0:
            multiples.append(axis.extent)
        remainders = {each % length for each in multiples} - {0}
        return 1 if any(isinstance(each, int) for each in remainders) else dims.total(remainders)

    def fetch(self, block: Block, tile: SharedTile, first_mn: Dim, first_k: Dim) -> None:
        """Start the copies that fill `tile`. They are complete after `wait_group` and a barrier."""
        run = self._run(self.k if tile.k_major else self.mn)
        count = tile.size_mn * tile.size_k // run
        copies = -(-count // block.threads)
        unrolled = copies if copies <= MOST_UNROLLED else MOST_UNROLLED // 2
        with b.loop(0, -(-copies // unrolled)) as batch:
            for copy in range(unrolled):
                own = (batch.index * unrolled + copy) * block.threads + block.thread
                with nvvm.below(own, count) as number:
                    if tile.k_major:
                        mn, k = indexing.unravel(number * run, (tile.size_mn, tile.size_k))
                    else:
                        k, mn = indexing.unravel(number * run, (tile.size_k, tile.size_mn))
                    self._copy(block, tile.at(mn, k), first_mn + mn, first_k + k, run)

    def _copy(self, block: Block, target: Pointer, mn: Dim, k: Dim, run: int) -> None:
        here: dict[Variable, Dim] = {self.mn: mn, self.k: k}
        source = block.buffers[self.base] + dims.substitute(self.offset, here)
        bounds = [(axis, axis.extent) for axis in (self.mn, self.k)] + self.padding
        tests = (_is_within(dims.substitute(at, here), extent) for at, extent in bounds)
        valid = reduce(Value.__and__, tests)
        if (size := run * self.dtype.itemsize) in nvvm.COPY_SIZES:
            nvvm.cp_async(target, source, size, valid)
        else:
            zero = partial(b.constant, 0, source.dtype)
            target.store(b.if_else(valid, source.load, zero, like=zero()))


def _coefficients(offset: Dim) -> list[Dim]:
    """The strides and the start of `offset`, seen as a polynomial in its indices."""
    found: dict[Dim, Dim] = defaultdict(int)
    for monomial, scale in dims.terms(offset).items():
        moving = [x for x in monomial if any(isinstance(v, Index) for v in x.variables)]
        found[dims.product(moving)] += dims.product(x for x in monomial if x not in moving) * scale
    return list(found.values())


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


#: A thread's accumulators: a vector of its columns for each of its rows.
Accumulators: TypeAlias = list[Value]
#: Threads or warps, as so many rows of so many columns.
Grid: TypeAlias = tuple[int, int]

#: The K of a tile is a multiple of this, and the loop over it is unrolled by as much.
MMA_K = 16


def on_tensor_cores(left: DType, right: DType) -> bool:
    return left in HALVES or (left, right) == (UINT8, INT8)


def _tile_lanes(dtype: DType) -> int:
    """How many elements of a shared tile a thread reads at once."""
    return min(nvvm.ALIGNMENT // dtype.itemsize, 4)


def epilogue_lanes(dtype: DType, columns: Dim) -> int:
    return next(lanes for lanes in (_tile_lanes(dtype), 2, 1) if columns % lanes == 0)


@dataclass(frozen=True)
class ThreadSlice:
    """The rows or the columns that a thread computes, of the `count` that its warp has. The `lanes`
    threads along that axis take runs round-robin."""

    #: The warp's first row or column.
    start: Dim
    count: int
    lane: Dim
    lanes: int
    #: How many adjacent rows or columns make a run.
    run: int

    @property
    def runs(self) -> list[Dim]:
        offsets = range(0, self.count, self.lanes * self.run)
        return [self.start + self.lane * self.run + offset for offset in offsets]

    @property
    def indices(self) -> list[Dim]:
        return [first + n for first in self.runs for n in range(self.run)]


class BlockMma(ABC):
    """The product of two shared tiles, accumulated in the registers of a block's threads.

    The warps form a grid of `warps`, and each takes a rectangle of the result. Each thread has some
    rows and columns of that rectangle.
    """

    #: How the lanes of a warp divide into rows and columns.
    lanes: Grid

    def __init__(self, block: Block, left: SharedTile, right: SharedTile, warps: Grid) -> None:
        self.block, self.dtype, self.lane = block, left.dtype, block.thread % nvvm.WARP
        self.sum_dtype = INT32 if right.dtype != left.dtype == UINT8 else widened(left.dtype)
        warp = indexing.unravel(block.thread // nvvm.WARP, warps)
        lane = indexing.unravel(self.lane, self.lanes)

        def share(axis: int, tile: SharedTile) -> ThreadSlice:
            count, lanes = tile.size_mn // warps[axis], self.lanes[axis]
            run = math.gcd(self._longest_run(axis, tile), count // lanes)
            return ThreadSlice(warp[axis] * count, count, lane[axis], lanes, run)

        self.shape = left.size_mn, right.size_mn
        self.rows, self.columns = share(0, left), share(1, right)

    @staticmethod
    def of(block: Block, left: SharedTile, right: SharedTile, warps: Grid) -> "BlockMma":
        kind = TensorCoreMma if on_tensor_cores(left.dtype, right.dtype) else FmaMma
        return kind(block, left, right, warps)

    @abstractmethod
    def _longest_run(self, axis: int, tile: SharedTile) -> int: ...

    @abstractmethod
    def multiply(self, left: SharedTile, right: SharedTile, sums: Accumulators) -> Accumulators:
        """`sums` plus the product."""

    def zeros(self) -> Accumulators:
        row = b.constant(0, self.sum_dtype, len(self.columns.indices))
        return [row] * len(self.rows.indices)

    def store(self, sums: Accumulators, tile: SharedTile) -> None:
        """Write the thread's accumulators to their places in `tile`."""
        run = self.columns.run
        for row, vector in zip(self.rows.indices, sums):
            for n, column in enumerate(self.columns.runs):
                tile.at(row, column).store(b.shuffle(vector, vector, range(n * run, n * run + run)))

    def sweep(
        self, sums: Accumulators, corner: tuple[Dim, Dim], shape: tuple[Dim, Dim]
    ) -> Iterator[tuple[Dim, Dim, Value]]:
        """Emit the epilogue's loop for the tile at `corner`; yield a row, columns and sums.

        The sums pass through shared memory, where they replace everything else. So the epilogue is
        emitted only once, and adjacent threads have adjacent columns.
        """
        block, lanes = self.block, epilogue_lanes(self.dtype, shape[1])
        block.release_shared()
        tile = SharedTile.new(block, self.sum_dtype, *self.shape)
        self.store(sums, tile)
        nvvm.barrier()
        with b.loop(0, math.prod(self.shape) // lanes // block.threads) as iteration:
            number = iteration.index * block.threads + block.thread
            down, across = indexing.unravel(number * lanes, self.shape)
            with (
                nvvm.below(corner[0] + down, shape[0]) as row,
                nvvm.below((corner[1] + across) // lanes, shape[1] // lanes) as vector,
            ):
                yield row, vector * lanes + b.lanes(lanes), tile.at(down, across).load(lanes)


class FmaMma(BlockMma):
    """The product as outer products of FMAs. Tiles of either layout are read in vectors."""

    lanes = 4, 8

    def _longest_run(self, axis: int, tile: SharedTile) -> int:
        return 1 if tile.k_major else _tile_lanes(self.dtype)

    def multiply(self, left: SharedTile, right: SharedTile, sums: Accumulators) -> Accumulators:
        with b.loop(0, left.size_k // MMA_K, sums) as iteration:
            for k in range(0, MMA_K, _tile_lanes(self.dtype)):
                first = iteration.index * MMA_K + k
                columns = self._read(left, self.rows, first)
                for column, row in zip(columns, self._read(right, self.columns, first)):
                    across, sums = b.from_lanes(row), iteration.carry
                    iteration.carry = [b.fma(x, across, sum) for x, sum in zip(column, sums)]
        return iteration.carry

    def _read(self, tile: SharedTile, share: ThreadSlice, first: Dim) -> list[list[Value]]:
        """For each k in a vector of them from `first` on, the thread's elements of `tile`."""
        ks = range(_tile_lanes(self.dtype))

        def load(mn: Dim, k: Dim, lanes: int) -> Value:
            return from_storage(tile.at(mn, k).load(lanes), tile.dtype, self.block.target)

        if tile.k_major:
            vectors = [load(mn, first, len(ks)) for mn in share.indices]
            return [[vector.lane(k) for vector in vectors] for k in ks]
        runs = ([load(at, first + k, share.run) for at in share.runs] for k in ks)
        return [[element for run in at_k for element in run.unpack()] for at_k in runs]


class TensorCoreMma(BlockMma):
    """The product by `mma.sync`. A thread has every eighth row, and 2 of every 8 columns.

    An instruction takes 32 bytes of K, whether those are halves or int8. `ldmatrix` transposes only
    halves, so tiles of bytes must be K-major.
    """

    lanes = 8, 4

    def _longest_run(self, axis: int, tile: SharedTile) -> int:
        return (1, 2)[axis]

    def multiply(self, left: SharedTile, right: SharedTile, sums: Accumulators) -> Accumulators:
        quarter = self.lane // 8

        def fragment(row: int, k: int) -> list[Value]:
            return self._load(left, self.rows.start + row, k, quarter % 2, quarter // 2)

        return self._multiply(fragment, right, sums)

    def multiply_from_registers(
        self, left: Accumulators, right: SharedTile, sums: Accumulators
    ) -> Accumulators:
        """Like `multiply`, with an earlier product's sums, rounded to halves, on the left."""

        def fragment(row: int, k: int) -> list[Value]:
            rows, first = left[row // 8 : row // 8 + 2], k // 4
            pairs = (b.shuffle(x, x, (n, n + 1)) for n in (first, first + 2) for x in rows)
            return [nvvm.pack_halves(pair, self.dtype) for pair in pairs]

        return self._multiply(fragment, right, sums)

    def _multiply(
        self, fragment: Callable[[int, int], list[Value]], right: SharedTile, sums: Accumulators
    ) -> Accumulators:
        quarter, held = self.lane // 8, [vector.unpack() for vector in sums]
        for k in range(0, right.size_k, 32 // self.dtype.itemsize):
            lefts = [fragment(row, k) for row in range(0, self.rows.count, 16)]
            for column in range(0, self.columns.count, 16):
                first = self.columns.start + column
                words = self._load(right, first, k, quarter // 2, quarter % 2)
                for left, upper, lower in zip(lefts, held[::2], held[1::2]):
                    for n in 0, 2:  # Each instruction takes 8 columns, of which we hold a pair.
                        pair = slice(column // 4 + n, column // 4 + n + 2)
                        old = upper[pair] + lower[pair]
                        new = nvvm.mma(self.dtype, left, words[n : n + 2], old)
                        upper[pair], lower[pair] = new[:2], new[2:]
        return [b.from_lanes(row) for row in held]

    def _load(self, tile: SharedTile, mn: Dim, k: int, down: Dim, across: Dim) -> list[Value]:
        """Load 16 rows of 32 bytes. This lane addresses its quarter at (`down`, `across`)."""
        mn, first, within = mn + down * 8, k + across * (16 // self.dtype.itemsize), self.lane % 8
        row = tile.at(mn + within, first) if tile.k_major else tile.at(mn, first + within)
        return nvvm.ldmatrix(row, transposed=not tile.k_major)
