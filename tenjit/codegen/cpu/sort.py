"""`sort` kernels: a stable argsort, or top k, of rows of integer keys.

    parallel for block of rows, part:
        for row in block:
            entries = select(row, keys in this part's range)
            sort(entries)                    # a radix sort, or for few keys a rank sort
            result[row, start + rank] = epilogue(entries[rank].index)

A long row is split among tasks at the quantiles of a sample, as in a sample sort. For a top k, the
range ends at a bound that leaves few other keys. Any choice of ranges gives the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import GRAIN, CpuKernel, Task
from tenjit.codegen.loops import Span
from tenjit.codegen.reductions import Accumulator
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT32, INT64, DType

#: A row is split into parts of at least this length. Each part's task reads the whole row.
PART = 16384
MOST_PARTS = 8
#: How many keys are sampled to choose the parts.
SAMPLES = 512
#: A limit on the blocks of rows, since each needs scratch for one row.
MOST_BLOCKS = 64
#: Up to so many keys, comparing every pair in vectors beats a radix sort.
FEW_KEYS = 96
LANES = 16
RADIX = 256

_Predicate: TypeAlias = Callable[[Value], Value]


def sort(kernel: CpuKernel, anchor: Tensor) -> None:
    (keys,), (rows, count) = anchor.operands, anchor.shape
    length, dtype = keys.shape[1], keys.dtype
    blocks = dims.minimum(dims.ceildiv(keys.size, GRAIN), rows, MOST_BLOCKS)
    parts = dims.minimum(length // PART, dims.ceildiv(MOST_PARTS, dims.maximum(rows, 1)))
    parts = dims.maximum(parts, 1) if count == length else 1
    capacity = length + MOST_PARTS + LANES

    def body(task: Task, block: Dim, part: Dim) -> None:
        shared = _Entries.within(task.shared_scratch, dtype, blocks * capacity)
        for number in Span.share(block, blocks, rows).named().each():
            row = _KeyRow(task, keys, number)
            start, wanted = row.part(part, parts) if count == length else row.least(count)
            # `select` writes one entry too many, so there is a gap after each part.
            entries = shared + (block * capacity + start + part)
            selected = row.select(wanted, entries)
            indices = entries.sorted(task, selected).indices
            for rank in Span.whole(selected if count == length else count).each():
                index = indices[rank]
                task.epilogue(anchor, (number, b.named(start + rank, count)), index)

    kernel.phase((blocks, parts), body)


@dataclass(frozen=True)
class _Entries:
    """Keys with their indices in the row. A second buffer for both lies `spare` further on."""

    keys: Pointer
    indices: Pointer
    spare: Dim

    @staticmethod
    def within(scratch: Callable[[DType, Dim], Pointer], dtype: DType, capacity: Dim) -> "_Entries":
        indices = scratch(b.BYTE, 2 * capacity * (INT64.itemsize + dtype.itemsize)).to(INT64)
        return _Entries((indices + 2 * capacity).to(dtype), indices, capacity)

    def __add__(self, offset: Dim | Value) -> "_Entries":
        return replace(self, keys=self.keys + offset, indices=self.indices + offset)

    def put(self, index: Dim | Value, key: Value, position: Dim | Value) -> None:
        self.keys[index], self.indices[index] = key, b.number(position)

    def sorted(self, task: Task, count: Dim) -> "_Entries":
        """The first `count` entries in order, in whichever of the two buffers they end up."""
        offset = b.Alloca(b.number(self.spare))
        for many in b.specialize(dims.is_negative(FEW_KEYS - count)):
            if many:
                offset.value = self._radix_sort(task, count)
            else:
                self._rank_sort(task, count)
        return self + offset.value

    def _rank_sort(self, task: Task, count: Dim) -> None:
        """Sort into the second buffer, by counting the entries that precede each.

        It reads up to a vector past the last key.
        """
        lanes = min(task.target.vector_bytes // INT32.itemsize, LANES)
        ranks = task.scratch(INT32, FEW_KEYS + lanes)
        for vector in Span.whole(dims.ceildiv(count, lanes)).each():
            mine = vector * lanes + b.lanes(lanes)
            keys, indices = self.keys[mine], b.number(mine).astype(INT32)
            rank = b.Alloca(b.constant(0, INT32, lanes))
            for other in Span.whole(count).each():
                key, earlier = self.keys[other], b.number(other).astype(INT32) < indices
                rank.value += ((key < keys) | (key.eq(keys) & earlier)).astype(INT32)
            ranks[mine] = rank.value
        for index in Span.whole(count).each():
            second = self + self.spare
            second.put(ranks[index].astype(INT64), self.keys[index], self.indices[index])

    def _radix_sort(self, task: Task, count: Dim) -> Value:
        """Sort by each byte, lowest first. Returns the offset of the result: 0 or `spare`."""
        width = self.keys.dtype.itemsize
        histograms = task.scratch(INT64, width * RADIX)

        def digit(key: Value, byte: Dim) -> Value:
            return (key >> b.number(byte * 8).astype(key.dtype)).astype(b.BYTE).astype(INT64)

        for bucket in Span.whole(width * RADIX).vectors(4):
            histograms[bucket] = 0
        for index in Span.whole(count).each():
            key = self.keys[index]
            for byte in range(width):
                (histograms + byte * RADIX)[digit(key, byte)] += 1
        offset = b.Alloca(b.number(0))
        for nth in Span.whole(width).each():
            next_free, elsewhere = histograms + nth * RADIX, b.number(self.spare) - offset.value
            source, target = self + offset.value, self + elsewhere
            # A byte that all keys share orders nothing.
            with b.when(next_free[digit(source.keys[0], nth)] < count):
                total = b.Alloca(b.number(0))
                for bucket in Span.whole(RADIX).each():
                    next_free[bucket], total.value = total.value, total.value + next_free[bucket]
                for index in Span.whole(count).each():
                    key, position = source.keys[index], source.indices[index]
                    free = next_free + digit(key, nth)
                    slot = free[0]
                    free[0] = slot + 1
                    target.put(slot, key, position)
                offset.value = elsewhere
        return offset.value


class _KeyRow:
    """One row of the operand, from which a task selects the keys that it sorts."""

    def __init__(self, task: Task, keys: Tensor, number: Dim) -> None:
        self.task, self.keys, self.number = task, keys, number
        self.length, self.dtype = keys.shape[1], keys.dtype
        self.largest = b.constant(np.iinfo(keys.dtype).max, keys.dtype)

    def __getitem__(self, position: Dim) -> Value:
        return self.task.value(self.keys, (self.number, position)).splat(b.lane_count(position))

    def part(self, part: Dim, parts: Dim) -> tuple[Dim, _Predicate]:
        """How many keys the parts before this one hold, and a test for its own keys."""
        if parts == 1:
            return 0, lambda key: key <= self.largest
        low, high = b.Alloca(self.largest), b.Alloca(self.largest)
        is_first, earlier = b.number(part).eq(0), b.Alloca(b.number(0))
        with b.when(b.number(parts) > 1):
            sample = _Entries.within(self.task.scratch, self.dtype, SAMPLES)
            for index in Span.whole(SAMPLES).each():
                sample.put(index, self[index * (self.length // SAMPLES)], index)
            ordered = sample.sorted(self.task, SAMPLES).keys
            ordered[SAMPLES - 1] = self.largest
            low.value, high.value = (ordered[n * (SAMPLES - 1) // parts] for n in (part, part + 1))
        above, most = low.value, high.value
        with b.when(~is_first):
            earlier.value = self.count(lambda key: key <= above)
        start = b.variable(earlier.value, self.length + 1)
        return start, lambda key: ((key > above) | is_first) & (key <= most)

    def least(self, count: Dim) -> tuple[Dim, _Predicate]:
        """As `part`, for the `count` least keys and not many more.

        It deals the row into `2 * count` groups or so, and takes the least key of each. The
        `count`th least of those is an upper bound on all the wanted keys.
        """
        vectors, bound = dims.ceildiv(2 * count, LANES), b.Alloca(self.largest)
        groups = vectors * LANES
        with b.when(b.number(4 * groups) <= self.length):
            capacity = dims.minimum(groups, self.length // 4)
            minima = _Entries.within(self.task.scratch, self.dtype, capacity)
            for vector in Span.whole(vectors).each():
                group, least = vector * LANES + b.lanes(LANES), b.Alloca(self.largest.splat(LANES))
                for step in Span.whole(self.length // dims.maximum(groups, 1)).each():
                    least.value = b.smaller(least.value, self[step * groups + group])
                minima.keys[group] = least.value
            bound.value = minima.sorted(self.task, groups).keys[count - 1]
        most = bound.value
        return 0, lambda key: key <= most

    def count(self, wanted: _Predicate) -> Value:
        total = Accumulator(ops.Scan("sum", 0), INT64, self.task.target, LANES, 1)
        for position in Span.whole(self.length).vectors(LANES):
            total.add(wanted(self[position]).astype(INT64))
        return total.result(1)

    def select(self, wanted: _Predicate, entries: _Entries) -> Dim:
        """Copy the wanted keys and count them. To save a branch, it clobbers one more entry."""
        selected, whole = b.Alloca(b.number(0)), self.length // LANES * LANES

        def select_from(span: Span) -> None:
            for position in span.each():
                entries.put(selected.value, self[position], position)
                selected.value += wanted(self[position]).astype(INT64)

        for block in Span.whole(self.length // LANES).each():
            with b.when(b.any_lane(wanted(self[block * LANES + b.lanes(LANES)]))):
                select_from(Span.block(block, LANES, whole))
        select_from(Span(whole, self.length, self.length))
        return b.variable(selected.value, self.length + 1)
