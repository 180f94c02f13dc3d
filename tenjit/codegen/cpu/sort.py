"""`sort` kernels: sorts, partitions, stable argsorts and top k of rows, by `quicksort.py`.

    parallel for block of rows:
        for row in block:
            items = load(row)                # numbers, or keys with their indices
            quicksort(items, wanted ranks)
            result[row] = epilogue(items)

Where rows are few and long, a first phase loads each and partitions it into `PARTS`, which the
tasks of a second phase sort and store.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import GRAIN, CpuKernel, Task
from tenjit.codegen.cpu.packing import round_up
from tenjit.codegen.cpu.quicksort import Quicksort, Ranks, bit_length
from tenjit.codegen.loops import Span, widths_used
from tenjit.codegen.reductions import Accumulator
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.sorting import Partition
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, INT32, INT64, DType, widened

#: From this length on, a row is split among tasks, unless there are `PARTS` rows.
LONG_ROW = 32768
PARTS = 8
#: A partition at more ranks than this sorts fully.
MOST_RANKS = 64
#: A top k scans its keys in vectors of so many.
LANES = 16
#: The prefetch distance, in elements.
AHEAD = 512

_UINT64 = np.dtype(np.uint64)
#: An entry of an argsort has so many bits. Above `_LEAST_NORMAL`, they compare as float64 do, whose
#: minimum and maximum are faster than those of int64.
_ENTRY_BITS, _LEAST_NORMAL = 62, 1 << 52


def sort(kernel: CpuKernel, anchor: Tensor) -> None:
    (rows, length), is_argsort = anchor.operands[0].shape, isinstance(anchor.op, ops.Argsort)
    kind = _Entries if is_argsort else _Numbers
    quicksort = Quicksort(kernel, kind.item_type(anchor.dtype))
    dtype = quicksort.dtype
    #: 1 where a row is sorted in the result's buffer: it needs no epilogue, conversion or padding.
    in_place = dims.is_negative(quicksort.leaf - length)
    in_place *= kernel.group.stores_only_anchor and anchor.dtype == dtype
    capacity = round_up(length * (1 - in_place), quicksort.lanes) + quicksort.leaf  # With padding.
    blocks = dims.minimum(dims.ceildiv(rows * length, GRAIN), rows)
    splits = dims.is_negative(dims.maximum(rows - PARTS, LONG_ROW - 1 - length))
    splits *= anchor.shape[1] == length and not isinstance(anchor.op, Partition)

    def whole_rows(task: Task, block: Dim) -> None:
        items = task.scratch(dtype, capacity * (1 - splits))
        for number in Span.share(block, blocks, rows).named().each():
            row = kind(task, anchor, number, quicksort, items, in_place)
            count, note = row.load()
            quicksort.sort(row.items, count, row.wanted(note), length)
            row.store(Span(0, count, length), note)

    def shared(task: Task, number: Dim) -> tuple[_Row, Pointer]:
        """The row, and its header: where each part starts and the last ends, then the note."""
        header = 2 * PARTS * INT64.itemsize
        size = header + capacity * dtype.itemsize
        start = (
            task.shared_scratch(b.BYTE, size * dims.minimum(rows, PARTS) * splits) + number * size
        )
        row = kind(task, anchor, number, quicksort, (start + header).to(dtype), in_place)
        return row, start.to(INT64)

    def split(task: Task, number: Dim) -> None:
        row, bounds = shared(task, number)
        bounds[0], bounds[PARTS], bounds[PARTS + 1] = 0, b.number(length), row.load()[1]
        for node in Span(1, PARTS, PARTS).each():  # Of a binary tree, level by level.
            half = b.number(PARTS) >> bit_length(b.number(node))
            first = bounds + (b.number(node) * half * 2 - PARTS)
            items, count = row.items + first[0], b.variable(first[half * 2] - first[0])
            first[half] = first[0]
            with b.when(b.number(count) >= LONG_ROW // PARTS):
                less = quicksort.partition(items, count, row.cut(quicksort.pivot(items, count)))
                # A part that is shorter than a leaf would be padded, over its neighbour.
                fits = b.smaller(less, b.number(count) - less) > quicksort.leaf
                first[half] += b.select(fits, less, 0)

    def finish(task: Task, number: Dim, part: Dim) -> None:
        row, bounds = shared(task, number)
        start, stop = (b.variable(bounds[part + n], length + 1) for n in (0, 1))
        quicksort.sort_long(row.items + start, stop - start, Ranks.below(length))
        row.store(Span(start, stop, length), bounds[PARTS + 1])

    kernel.phase((blocks,), whole_rows, enabled=1 - splits)
    kernel.phase((rows,), split, enabled=splits)
    kernel.phase((rows, PARTS), finish, enabled=splits)


class _Row(ABC):
    """One row of the operand, and the scratch for the items that are sorted in its place."""

    def __init__(
        self,
        task: Task,
        anchor: Tensor,
        number: Dim,
        quicksort: Quicksort,
        items: Pointer,
        in_place: Dim,
    ) -> None:
        self.task, self.anchor, self.number = task, anchor, number
        self.quicksort, self.items, self.source = quicksort, items, anchor.operands[0]
        self.length, self.lanes = self.source.shape[1], quicksort.lanes
        self.in_place = in_place
        if in_place != 0:
            result = task.buffers[task.group.results[0]] + number * self.length
            address = b.select(b.number(in_place).eq(1), result.address, items.address)
            self.items = Pointer.at(address, items.dtype)

    def __getitem__(self, position: Dim) -> Value:
        return self.task.value(self.source, (self.number, position)).splat(b.lane_count(position))

    @abstractmethod
    def load(self) -> tuple[Dim, Value]:
        """Fill `items`. Returns how many there are, and a note for `wanted` and `store`."""

    @abstractmethod
    def wanted(self, note: Value) -> Ranks: ...

    @abstractmethod
    def store(self, span: Span, note: Value) -> None: ...

    def cut(self, pivot: Value) -> Value:
        """A value near `pivot` at which two tasks can divide the items."""
        return pivot

    def places(self, span: Span) -> Iterator[Dim]:
        """Emit loops over a span that may start anywhere, in vectors and then in scalars."""
        count = b.named(span.length, self.length + 1) if span.length != self.length else self.length
        for offset in Span.whole(count).vectors(self.lanes):
            yield span.start + offset


class _Numbers(_Row):
    """The items are the elements. NaNs become infinities, and the note is how many they were."""

    @staticmethod
    def item_type(dtype: DType) -> DType:
        return widened(dtype) if dtype in FLOATS else INT64 if dtype.itemsize == 8 else INT32

    def _flipped(self, x: Value) -> Value:
        """Between unsigned integers and the signed ones of the same order."""
        dtype = self.items.dtype
        as_wide = self.source.dtype.kind == "u" and self.source.dtype.itemsize == dtype.itemsize
        return x ^ int(np.iinfo(dtype).min) if as_wide else x

    def load(self) -> tuple[Dim, Value]:
        nans = b.Alloca(b.number(0))
        for position in Span.whole(self.length).vectors(self.lanes):
            x = self._flipped(self[position].astype(self.items.dtype))
            if x.dtype in FLOATS:
                is_nan = b.isnan(x)
                nans.value += (
                    b.apply("math.ctpop", b.lane_bits(is_nan))
                    if x.lanes > 1
                    else is_nan.astype(INT64)
                )
                x = b.smaller(x, np.inf)
            self.items[position] = x
            if x.lanes > 1:
                ahead = b.first_lane(position) + AHEAD
                self.task.prefetch(self.source, (self.number, ahead), self.lanes)
                (self.items + ahead).prefetch(1)
        return self.length, nans.value

    def wanted(self, note: Value) -> Ranks:
        if not isinstance(self.anchor.op, Partition):
            return Ranks.below(self.length)
        ranks, chosen = self.anchor.operands[1], b.stack_array(INT64, MOST_RANKS + 1)
        count, few = (
            dims.minimum(ranks.shape[1], MOST_RANKS),
            b.number(ranks.shape[1]) <= MOST_RANKS,
        )
        for column in Span(0, count, ranks.shape[1]).each():
            chosen[column] = self.task.value(ranks, (self.number, column))
        chosen[count] = b.select(few, b.number(self.length) - note, 0)  # The first NaN.
        return Ranks(chosen, count + 1, b.select(few, 1, self.length))

    def store(self, span: Span, note: Value) -> None:
        first_nan = b.variable(b.number(self.length) - note, self.length + 1)
        if self.items.dtype in FLOATS:
            for position in Span(
                dims.maximum(span.start, first_nan), span.stop, self.length
            ).each():
                self.items[position] = np.nan
        if self.in_place != 1:
            with b.when(b.number(self.in_place).eq(0)):
                for position in self.places(span):
                    x = self._flipped(self.items[position]).astype(widened(self.anchor.dtype))
                    self.task.epilogue(self.anchor, (self.number, position), x)


class _Entries(_Row):
    """An item is a key with its index in the low bits, so no two are equal and the sort is stable.

    Where the two do not fit, an entry has only the high bits of the key, less the least key. The
    note is how many bits are left out. Entries that tie are then sorted again by those.
    """

    @staticmethod
    def item_type(dtype: DType) -> DType:
        return FLOAT64

    @property
    def index_bits(self) -> Value:
        return bit_length(b.number(dims.maximum(self.length - 1, 0)))

    def _entry(self, key: Value, index: Dim | Value) -> Value:
        return ((key.astype(INT64) << self.index_bits | index) + _LEAST_NORMAL).bitcast(FLOAT64)

    def _index(self, entry: Value) -> Value:
        return entry.bitcast(INT64) & (b.number(1) << self.index_bits) - 1

    def _key_of(self, entry: Value) -> Value:
        return self[b.variable(self._index(entry), self.length)].astype(_UINT64)

    def cut(self, pivot: Value) -> Value:
        return (pivot.bitcast(INT64) - self._index(pivot)).bitcast(FLOAT64)

    @property
    def _may_drop_bits(self) -> bool:
        room = _ENTRY_BITS - 8 * self.source.dtype.itemsize
        return room < 0 or not dims.is_nonnegative(
            2**room - dims.minimum(self.length, dims.MAX_SIZE)
        )

    def _leading_bits(self) -> tuple[Callable[[Value], Value], Value]:
        """A function from a key to the bits that fit an entry, and how many bits that drops."""
        if not self._may_drop_bits:
            return lambda key: key, b.number(0)
        dtype, room = self.source.dtype, _ENTRY_BITS - self.index_bits
        base, dropped = b.Alloca(b.constant(0, dtype)), b.Alloca(b.number(0))
        with b.when(room < 8 * dtype.itemsize):
            target, widths = self.task.target, widths_used(self.length, [self.lanes])
            scans = ops.Scan("min", 0), ops.Scan("max", 0)
            ends = [Accumulator(scan, dtype, target, *widths) for scan in scans]
            for position in Span.whole(self.length).vectors(self.lanes):
                for end in ends:
                    end.add(self[position])
            base.value, most = (end.result(1) for end in ends)
            # Subtracting after the shift leaves the dropped bits as they are, and costs one more.
            dropped.value = b.larger(bit_length((most - base.value).astype(INT64)) + 1 - room, 0)
        shift = dropped.value.astype(dtype)
        least = base.value >> shift
        return lambda key: (key >> shift) - least, dropped.value

    def load(self) -> tuple[Dim, Value]:
        leading, dropped = self._leading_bits()
        if self.anchor.shape[1] == self.length:
            for position in Span.whole(self.length).vectors(self.lanes):
                self.items[position] = self._entry(leading(self[position]), position)
            return self.length, dropped
        bound, count, whole = (
            self._bound(leading),
            b.Alloca(b.number(0)),
            self.length // LANES * LANES,
        )

        def select_from(span: Span) -> None:
            for position in span.each():
                self.items[count.value] = self._entry(leading(self[position]), position)
                count.value += (self[position] <= bound).astype(INT64)

        for block in Span.whole(self.length // LANES).each():
            with b.when(b.any_lane(self[block * LANES + b.lanes(LANES)] <= bound)):
                select_from(Span.block(block, LANES, whole))
        select_from(Span(whole, self.length, self.length))
        return b.variable(count.value, self.length + 1), dropped

    def _bound(self, leading: Callable[[Value], Value]) -> Value:
        """For a top k: a key that is no less than the k least, and than not many more.

        The row is dealt into about `2 * k` groups. The bound is the `k`th least of their minima.
        """
        k, dtype = self.anchor.shape[1], self.source.dtype
        vectors, largest = dims.ceildiv(2 * k, LANES), b.constant(np.iinfo(dtype).max, dtype)
        groups, bound = vectors * LANES, b.Alloca(largest)
        with b.when(b.number(4 * groups) <= self.length):
            minima = self.task.scratch(dtype, dims.minimum(groups, self.length // 4))
            for vector in Span.whole(vectors).each():
                group, least = vector * LANES + b.lanes(LANES), b.Alloca(largest.splat(LANES))
                for step in Span.whole(self.length // dims.maximum(groups, 1)).each():
                    least.value = b.smaller(least.value, self[step * groups + group])
                minima[group] = least.value
                self.items[group] = self._entry(leading(least.value), group)
            self.quicksort.sort(self.items, groups, Ranks.below(k), self.length)
            bound.value = b.constant(0, dtype)
            for rank in Span.whole(k).each():
                bound.value = b.larger(bound.value, minima[self._index(self.items[rank])])
        return bound.value

    def wanted(self, note: Value) -> Ranks:
        return Ranks.below(b.select(note.eq(0), self.anchor.shape[1], self.length))

    def store(self, span: Span, note: Value) -> None:
        if self._may_drop_bits:
            with b.loop_while(lambda dropped: dropped > 0, [note]) as rounds:
                rounds.carry = [self._break_ties(span, *rounds.carry)]
        count = self.anchor.shape[1]
        for rank in self.places(span if count == self.length else Span.whole(count)):
            self.task.epilogue(self.anchor, (self.number, rank), self._index(self.items[rank]))

    def _break_ties(self, span: Span, dropped: Value) -> Value:
        """Sort each run of entries whose keys differ only in their `dropped` bits, by as many of
        those as fit. Returns how many are still left out."""
        items, stop = self.items, b.number(span.stop)
        rest = b.larger(dropped + self.index_bits - _ENTRY_BITS, 0)
        low_bits = ((b.number(1) << dropped) - 1).astype(_UINT64)

        def ties_with(first: Value, other: Value) -> Value:
            x, y = items[first], items[b.smaller(other, stop - 1)]
            alike = (other < stop) & ((x.bitcast(INT64) ^ y.bitcast(INT64)) >> self.index_bits).eq(
                0
            )
            return b.if_else(
                alike, lambda: (self._key_of(x) ^ self._key_of(y)) <= low_bits, lambda: alike, alike
            )

        with b.loop_while(lambda first: first < stop, [b.number(span.start)]) as runs:
            (first,), unsorted = runs.carry, b.Alloca(b.constant(False, BOOL))
            with b.loop_while(partial(ties_with, first), [first + 1]) as run:
                (end,) = run.carry
                unsorted.value |= self._key_of(items[end]) < self._key_of(items[end - 1])
                run.carry = [end + 1]
            with b.when(unsorted.value):
                count = b.variable(run.carry[0] - first, self.length + 1)
                # A short run is sorted in a copy, which has room for the padding.
                spare = b.stack_array(FLOAT64, 2 * self.quicksort.leaf)
                is_short = b.number(count) <= self.quicksort.leaf
                copy = Pointer.at(
                    b.select(is_short, spare.address, (items + first).address), FLOAT64
                )
                for n in Span.whole(count).each():
                    entry = (items + first)[n]
                    digit = (self._key_of(entry) & low_bits).astype(INT64) >> rest
                    copy[n] = self._entry(digit, self._index(entry))
                self.quicksort.sort(copy, count, Ranks.below(count), self.length)
                for n in Span.whole(count).each():
                    (items + first)[n] = copy[n]
            runs.carry = run.carry
        return rest
