"""A vectorised quicksort and quickselect, in place, of 32- or 64-bit numbers that are not NaN.

    def sort(start, stop):
        if no wanted rank lies in start:stop: return
        if it fits LEAF vectors: sort them in registers       # sorting_network.py
        elif the recursion is too deep: heapsort              # so the worst case is n log n
        else:
            middle = partition(start, stop, a median of medians)
            sort(start, middle), sort(middle, stop)

A network sorts whole vectors, and so also some neighbours of its range. That does no harm: they
are partitioned from the range already, so each stays on its side. These are functions of their
own, which all of a model's sorts of one type share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.kernel import CpuKernel
from tenjit.codegen.cpu.sorting_network import sort_vectors
from tenjit.codegen.loops import Span
from tenjit.dialect import dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INT32, INT64, DType
from tenjit.target import CACHE_LINE

#: The sizes of the networks, in vectors.
NETWORKS = (2, 4, 8, 16)
LEAF = NETWORKS[-1]
#: The recursion may be so many times as deep as that of perfect pivots.
DEPTH_FACTOR = 2
#: If the pivot leaves less than this share on its left, it may be a value that is often repeated.
LOPSIDED = 8
#: How many blocks ahead a partition prefetches, at each end.
BLOCKS_AHEAD = 4
#: A table holds the permutation for each mask of up to so many lanes.
_TABLE_LANES = 8


@dataclass(frozen=True)
class Ranks:
    """The places that must get their sorted elements: `width` from each of `count` ranks on."""

    first: Pointer
    count: Dim | Value
    width: Dim | Value

    @staticmethod
    def below(stop: Dim | Value) -> "Ranks":
        zero = b.stack_array(INT64, 1)
        zero[0] = 0
        return Ranks(zero, 1, stop)


class Quicksort:
    def __init__(self, kernel: CpuKernel, dtype: DType) -> None:
        self.program, self.target, self.dtype = kernel.program, kernel.target, dtype
        self.lanes = self.target.lanes(dtype)
        #: The most elements that a network sorts.
        self.leaf = LEAF * self.lanes
        #: How many vectors a partition reads at once from one end.
        self.unroll = self.target.registers // 4
        self.largest = ops.Reduce("min", ()).neutral(dtype)

    def sort(self, data: Pointer, count: Dim, wanted: Ranks, most: Dim) -> None:
        """Sort `count` elements, which are no more than `most`, as far as `wanted` needs. If they
        fit a leaf, up to half a leaf after them is overwritten."""
        for vectors in self._networks(count, most):
            padding = b.constant(self.largest, self.dtype, self.lanes)
            for vector in range(max(vectors // 2, NETWORKS[0])):
                (data + count + vector * self.lanes).store(padding)
            self._network(vectors, data)
        if not any(dims.is_nonnegative(self.leaf - limit) for limit in (count, most)):
            with b.when(b.number(count) > self.leaf):
                self.sort_long(data, count, wanted)

    def sort_long(self, data: Pointer, count: Dim, wanted: Ranks) -> None:
        """As `sort`, for no elements or more than a leaf. It touches no others."""
        depth = bit_length(b.number(count)) * DEPTH_FACTOR
        ranks = wanted.first, wanted.count, wanted.width
        self._call("quicksort", self._sort, data, count, 0, count, depth, *ranks)

    def pivot(self, data: Pointer, count: Dim) -> Value:
        """A median of medians of three, from nine vectors that are spread over the elements."""
        lanes, step = self.lanes, b.named((count - self.lanes) // 8, count)
        samples = [(data + step * n).load(lanes) for n in range(9)]
        median = _median(*(_median(*samples[n::3]) for n in range(3)))
        for stride in (n for n in (1, 3) if 2 * n < lanes):
            turns = ([(n + k * stride) % lanes for n in range(lanes)] for k in range(3))
            median = _median(*(b.shuffle(median, median, turn) for turn in turns))
        return median.lane(0)

    def partition(
        self, data: Pointer, count: Dim | Value, pivot: Value, ties: bool = False
    ) -> Value:
        """Move to the front, and count, what is less than `pivot` or with `ties` no greater. There
        must be at least `leaf` elements."""
        name = "partition_with_ties" if ties else "partition"
        bits = pivot.bitcast(self._bits).astype(INT64)
        return self._call(name, partial(self._partition, ties), data, count, bits)

    @property
    def _bits(self) -> DType:
        return np.dtype(f"i{self.dtype.itemsize}")

    def _call(self, name: str, body: Callable[..., Value | None], *arguments: b.Argument) -> Value:
        return self.program.call(f"{name}_{self.dtype}", body, *arguments)

    def _sort(
        self,
        data: Pointer,
        total: Value,
        start: Value,
        stop: Value,
        depth: Value,
        ranks: Pointer,
        rank_count: Value,
        width: Value,
    ) -> None:
        def recurse(start: Value, stop: Value) -> None:
            function = b.Function(f"quicksort_{self.dtype}")
            function(data, total, start, stop, depth - 1, ranks, rank_count, width)

        first, count, wanted = data + start, stop - start, b.Alloca(b.constant(False, BOOL))
        for number in Span.whole(b.variable(rank_count)).each():
            wanted.value |= (ranks[number] < stop) & (ranks[number] + width > start)
        with b.when(wanted.value & (count > 1)):
            for vectors in self._networks(b.variable(count), self.leaf):
                self._network(vectors, data + b.smaller(start, total - vectors * self.lanes))
            with b.when((count > self.leaf) & (depth <= 0)):
                self._call("heapsort", _heapsort, first, count)
            with b.when((count > self.leaf) & (depth > 0)):
                pivot = self.pivot(first, b.variable(count))
                with b.when(self._any_differs(first, count, pivot)):
                    less = self.partition(first, count, pivot)
                    recurse(start, start + less)
                    done = b.Alloca(less)
                    with b.when((less < count / LOPSIDED) & (count - less >= self.leaf)):
                        done.value += self.partition(first + less, count - less, pivot, ties=True)
                    recurse(start + done.value, stop)

    def _any_differs(self, data: Pointer, count: Value, pivot: Value) -> Value:
        def differs(at: Value) -> Value:
            return b.any_lane((data + b.smaller(at, count - self.lanes)).load(self.lanes).ne(pivot))

        with b.loop_while(lambda at: (at < count) & ~differs(at), [b.number(0)]) as scan:
            scan.carry = [scan.carry[0] + self.lanes]
        differing: Value = scan.carry[0] < count
        return differing

    def _networks(self, count: Dim, most: Dim) -> Iterator[int]:
        """Open a branch for each network, which is taken if it is the smallest that fits."""
        for smaller, vectors in zip((0, *NETWORKS), NETWORKS):
            low, high = smaller * self.lanes, vectors * self.lanes
            if not dims.is_nonnegative(low - most) and not dims.is_nonnegative(count - high - 1):
                with b.when((b.number(count) > low) & (b.number(count) <= high)):
                    yield vectors

    def _network(self, vectors: int, data: Pointer) -> None:
        def body(data: Pointer) -> None:
            places = [data + vector * self.lanes for vector in range(vectors)]
            for place, vector in zip(places, sort_vectors([x.load(self.lanes) for x in places])):
                place.store(vector)

        self._call(f"sorting_network_{vectors}", body, data)

    def _partition(self, ties: bool, data: Pointer, count: Value, bits: Value) -> Value:
        """Each vector is permuted so that its lesser elements come first, and is stored at both
        ends. Two blocks are held back to make room for that, and the next block is always
        read from the end that has less room."""
        lanes, block = self.lanes, self.unroll * self.lanes
        pivot = bits.astype(self._bits).bitcast(self.dtype).splat(lanes)
        # All before `left` and from `right` on is written, and `low:high` is still to be read.
        left, right = b.Alloca(b.number(0)), b.Alloca(count)
        low, high = b.Alloca(b.number(block)), b.Alloca(count - block)

        # The second is for inverting a mask, which LLVM would do by a slower second comparison.
        every_lane, opaque = b.constant(True, BOOL, lanes), (count > 0).splat(lanes)

        def distribute(vector: Value, valid: Value = every_lane, count: Dim = lanes) -> None:
            is_less = vector <= pivot if ties else vector < pivot
            less = b.apply("math.ctpop", b.lane_bits(is_less & valid))
            more = b.number(count) - less
            (data + left.value).store(self._chosen_first(vector, is_less & valid))
            if lanes > _TABLE_LANES:
                others = self._chosen_first(vector, (is_less ^ opaque) & valid)
                self._store_first(data + (right.value - more), others, more)
            else:
                (data + right.value + -lanes).store(self._chosen_first(vector, is_less | ~valid))
            left.value, right.value = left.value + less, right.value - more

        def read(source: Pointer) -> list[Value]:
            return [(source + offset).load(lanes) for offset in range(0, block, lanes)]

        def hold(vectors: list[Value], start: int) -> None:
            for number, vector in enumerate(vectors):
                (held + (start + number * lanes)).store(vector)

        held = b.stack_array(self.dtype, 3 * self.unroll, lanes)
        hold(read(data), 0)
        last = read(data + high.value)
        with b.loop_while(lambda *_: high.value - low.value >= block, last) as blocks:
            from_left = low.value - left.value <= right.value - high.value
            source = data + b.select(from_left, low.value, high.value - block)
            taken = b.select(from_left, block, 0)
            low.value, high.value = low.value + taken, high.value + taken - block
            ahead = source + (taken * 2 - block) * BLOCKS_AHEAD
            for offset in range(0, block * self.dtype.itemsize, CACHE_LINE):
                (ahead.to(b.BYTE) + offset).prefetch(1)
            current, blocks.carry = blocks.carry, read(source)
            for vector in current:
                distribute(vector)
        hold(blocks.carry, block)
        hold(read(data + low.value), 2 * block)

        # The odd elements go first, so that the last two stores coincide and spoil nothing.
        remaining = b.variable(right.value - left.value)
        odd, vector = remaining % lanes, (held + remaining // lanes * lanes).load(lanes)
        valid = b.constant(range(lanes), self._bits, lanes) < b.number(odd).astype(self._bits)
        distribute(vector, valid, odd)
        for number in Span.whole(remaining // lanes).each():
            distribute((held + number * lanes).load(lanes))
        return left.value

    def _store_first(self, place: Pointer, vector: Value, count: Value) -> None:
        """Store `count` lanes of 16. Loading their mask spares the port that shuffles."""
        masks = np.array([(1 << n) - 1 for n in range(17)], np.uint16)
        bits = self.program.data(masks.tobytes()).to(masks.dtype)[count]
        mask = b.emit("llvm.bitcast", [bits.ssa], BOOL, vector.lanes)
        operands = [vector.ssa, place.ssa, mask.ssa]
        b.create("llvm.intr.masked.store", [], operands, alignment=b.attribute("4 : i32"))

    def _chosen_first(self, vector: Value, chosen: Value) -> Value:
        """The `chosen` lanes of `vector`, followed by the others if it has few enough lanes."""
        lanes = self.lanes
        if lanes > _TABLE_LANES:
            operands = [vector.ssa, chosen.ssa, vector.ssa]
            call = b.call_intrinsic("llvm.experimental.vector.compress", [vector.type], operands)
            return replace(vector, ssa=call.result)
        # The table has a word for each mask, with four bits for each of up to 8 parts of a vector.
        dtype = INT64 if self.target.vector_bytes == 64 else INT32
        parts = simd.reinterpret(vector, dtype)
        each = parts.lanes // lanes
        orders = (
            sorted(range(parts.lanes), key=lambda part: not bits >> part // each & 1)
            for bits in range(1 << lanes)
        )
        words = [sum(part << 4 * n for n, part in enumerate(order)) for order in orders]
        table = self.program.data(np.array(words, f"u{dtype.itemsize}").tobytes()).to(dtype)
        order = table[b.lane_bits(chosen)] >> b.constant(
            range(0, 4 * parts.lanes, 4), dtype, parts.lanes
        )
        return simd.reinterpret(self._permute(parts, order), self.dtype)

    def _permute(self, vector: Value, order: Value) -> Value:
        """The lanes of `vector` that the low bits of `order` name."""
        feature, name = _PERMUTES.get(self.target.vector_bytes, ("", ""))
        if feature in self.target.features:
            call = b.call_intrinsic(name, [vector.type], [vector.ssa, order.ssa])
            return replace(vector, ssa=call.result)
        spilled = b.stack_array(vector.dtype, 1, vector.lanes)
        spilled.store(vector)
        return spilled[(order & vector.lanes - 1).astype(INT64)]


_PERMUTES = {
    32: ("avx2", "llvm.x86.avx2.permd"),
    64: ("avx512f", "llvm.x86.avx512.permvar.di.512"),
}


def bit_length(x: Value) -> Value:
    """As Python's, of the 64 bits of `x`."""
    return 64 - b.apply("math.ctlz", x).astype(INT64)


def _median(x: Value, y: Value, z: Value) -> Value:
    return b.larger(b.smaller(x, y), b.smaller(b.larger(x, y), z))


def _heapsort(data: Pointer, count: Value) -> None:
    """The first `count // 2` steps build the heap, and each later one takes off its largest."""
    for step in Span.whole(b.variable(count / 2 + count - 1)).each():
        root = b.larger(count / 2 - 1 - step, 0)
        size = b.smaller(count / 2 + count - 1 - step, count)
        with b.when(size < count):
            data[0], data[size] = data[size], data[0]
        with b.loop_while(lambda at, size: at * 2 + 1 < size, [root, size]) as sift:
            parent, size = sift.carry
            first, second = parent * 2 + 1, b.smaller(parent * 2 + 2, size - 1)
            child = b.select(data[first] < data[second], second, first)
            above, below = data[parent], data[child]
            data[parent], data[child] = b.larger(below, above), b.smaller(above, below)
            sift.carry = [b.select(above < below, child, size), size]
