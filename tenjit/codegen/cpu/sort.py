"""Sorting. A task picks the keys of a row that lie in some range, and sorts those by their bytes.

A long row is split among tasks at the quantiles of a sample. Where only the least keys are wanted,
the range ends at a bound that leaves few others. Any choice of ranges gives the same result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import GRAIN, CpuKernel, Task
from tenjit.codegen.elements import point_at
from tenjit.codegen.loops import Span
from tenjit.codegen.reductions import Accumulator
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT32, INT64, DType

#: A row is split into parts of at least this length. Each part's task reads the whole row.
PART = 16384
MOST_PARTS = 8
SAMPLES = 512
#: Each block of rows needs room for one of its rows.
MOST_BLOCKS = 64
#: Up to here, comparing every pair of keys in vectors beats a pass for each byte.
FEW = 96
LANES = 16
RADIX = 256

_Filter: TypeAlias = Callable[[Value], Value]


def sort(kernel: CpuKernel, anchor: Tensor) -> None:
    (keys,), (rows, count) = anchor.operands, anchor.shape
    length, dtype = keys.shape[1], keys.dtype
    blocks = dims.minimum(dims.ceildiv(keys.size, GRAIN), rows, MOST_BLOCKS)
    parts = dims.minimum(length // PART, dims.ceildiv(MOST_PARTS, dims.maximum(rows, 1)))
    parts = dims.maximum(parts, 1) if count == length else 1
    room = length + MOST_PARTS + LANES

    def body(task: Task, block: Dim, part: Dim) -> None:
        shared = _Entries.within(task.shared_scratch, dtype, blocks * room)
        for number in Span.share(block, blocks, rows).named().each():
            row = _Row(task, keys, number)
            start, wanted = row.part(part, parts) if count == length else row.least(count)
            # Picking writes one entry too many, so the parts lie one apart.
            entries = shared + (block * room + start + part)
            picked = row.pick(wanted, entries)
            places = entries.sorted(task, picked).places
            for rank in Span.whole(picked if count == length else count).each():
                task.bind(anchor, places[rank])
                task.store_all(point_at(anchor.shape, (number, b.named(start + rank, count))))

    kernel.phase((blocks, parts), body)


@dataclass(frozen=True)
class _Entries:
    """Keys with their places in the row. There is room for as many again, `spare` further on."""

    keys: Pointer
    places: Pointer
    spare: Dim

    @staticmethod
    def within(scratch: Callable[[DType, Dim], Pointer], dtype: DType, room: Dim) -> "_Entries":
        places = scratch(b.BYTE, 2 * room * (INT64.itemsize + dtype.itemsize)).to(INT64)
        return _Entries((places + 2 * room).to(dtype), places, room)

    def __add__(self, offset: Dim | Value) -> "_Entries":
        return replace(self, keys=self.keys + offset, places=self.places + offset)

    def put(self, index: Dim | Value, key: Value, place: Dim | Value) -> None:
        self.keys[index], self.places[index] = key, b.number(place)

    def sorted(self, task: Task, count: Dim) -> "_Entries":
        """The first `count` entries in order, here or in the spare room."""
        where = b.Alloca(b.number(self.spare))
        for many in b.specialize(dims.is_negative(FEW - count)):
            if many:
                where.value = self._sort_by_bytes(task, count)
            else:
                self._sort_by_counting(task, count)
        return self + where.value

    def _sort_by_counting(self, task: Task, count: Dim) -> None:
        """An entry's rank is the number of those that precede it. Reads past the last key."""
        lanes = min(task.target.vector_bytes // INT32.itemsize, LANES)
        ranks = task.scratch(INT32, FEW + lanes)
        for vector in Span.whole(dims.ceildiv(count, lanes)).each():
            mine = vector * lanes + b.lanes(lanes)
            keys, places = self.keys[mine], b.number(mine).astype(INT32)
            rank = b.Alloca(b.constant(0, INT32, lanes))
            for other in Span.whole(count).each():
                key, earlier = self.keys[other], b.number(other).astype(INT32) < places
                rank.value += ((key < keys) | (key.eq(keys) & earlier)).astype(INT32)
            ranks[mine] = rank.value
        for index in Span.whole(count).each():
            (self + self.spare).put(
                ranks[index].astype(INT64), self.keys[index], self.places[index]
            )

    def _sort_by_bytes(self, task: Task, count: Dim) -> Value:
        """A radix sort, lowest byte first. Returns where the result is: at 0 or at `spare`."""
        width = self.keys.dtype.itemsize
        tallies = task.scratch(INT64, width * RADIX)

        def digit(key: Value, byte: Dim) -> Value:
            return (key >> b.number(byte * 8).astype(key.dtype)).astype(b.BYTE).astype(INT64)

        for bucket in Span.whole(width * RADIX).vectors(4):
            tallies[bucket] = 0
        for index in Span.whole(count).each():
            key = self.keys[index]
            for byte in range(width):
                (tallies + byte * RADIX)[digit(key, byte)] += 1
        where = b.Alloca(b.number(0))
        for turn in Span.whole(width).each():
            next_free, elsewhere = tallies + turn * RADIX, b.number(self.spare) - where.value
            source, target = self + where.value, self + elsewhere
            # A byte that all keys share orders nothing.
            with b.when(next_free[digit(source.keys[0], turn)] < count):
                total = b.Alloca(b.number(0))
                for bucket in Span.whole(RADIX).each():
                    next_free[bucket], total.value = total.value, total.value + next_free[bucket]
                for index in Span.whole(count).each():
                    key, place = source.keys[index], source.places[index]
                    free = next_free + digit(key, turn)
                    slot = free[0]
                    free[0] = slot + 1
                    target.put(slot, key, place)
                where.value = elsewhere
        return where.value


class _Row:
    def __init__(self, task: Task, keys: Tensor, number: Dim) -> None:
        self.task, self.keys, self.number = task, keys, number
        self.length, self.dtype = keys.shape[1], keys.dtype
        self.largest = b.constant(np.iinfo(keys.dtype).max, keys.dtype)

    def __getitem__(self, place: Dim) -> Value:
        return self.task.value(self.keys, (self.number, place)).splat(b.lane_count(place))

    def part(self, part: Dim, parts: Dim) -> tuple[Dim, _Filter]:
        """How many keys the parts before this one hold, and which keys are its own."""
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

    def least(self, count: Dim) -> tuple[Dim, _Filter]:
        """Likewise for the `count` least keys, and not many more.

        Of the least keys of twice as many groups, the one in place `count` bounds them all.
        """
        vectors, bound = dims.ceildiv(2 * count, LANES), b.Alloca(self.largest)
        groups = vectors * LANES
        with b.when(b.number(4 * groups) <= self.length):
            room = dims.minimum(groups, self.length // 4)
            minima = _Entries.within(self.task.scratch, self.dtype, room)
            for vector in Span.whole(vectors).each():
                group, least = vector * LANES + b.lanes(LANES), b.Alloca(self.largest.splat(LANES))
                for turn in Span.whole(self.length // dims.maximum(groups, 1)).each():
                    least.value = b.smaller(least.value, self[turn * groups + group])
                minima.keys[group] = least.value
            bound.value = minima.sorted(self.task, groups).keys[count - 1]
        most = bound.value
        return 0, lambda key: key <= most

    def count(self, wanted: _Filter) -> Value:
        total = Accumulator(ops.Scan("sum", 0), INT64, self.task.target, LANES, 1)
        for place in Span.whole(self.length).vectors(LANES):
            total.add(wanted(self[place]).astype(INT64))
        return total.result(1)

    def pick(self, wanted: _Filter, entries: _Entries) -> Dim:
        """Copy the wanted keys, and say how many. To save a branch, the entry after is spoilt."""
        picked = b.Alloca(b.number(0))
        for block in Span.whole(self.length // LANES).each():
            with b.when(b.any_lane(wanted(self[block * LANES + b.lanes(LANES)]))):
                for place in Span.block(block, LANES, self.length // LANES * LANES).each():
                    self._pick_one(place, wanted, entries, picked)
        for place in Span(self.length // LANES * LANES, self.length, self.length).each():
            self._pick_one(place, wanted, entries, picked)
        return b.variable(picked.value, self.length + 1)

    def _pick_one(self, place: Dim, wanted: _Filter, entries: _Entries, picked: b.Alloca) -> None:
        entries.put(picked.value, self[place], place)
        picked.value += wanted(self[place]).astype(INT64)
