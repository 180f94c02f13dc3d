"""`attention` kernels: FlashAttention's online softmax, on the GEMM's microkernel.

    parallel for head, block of NR queries:
        q_t = pack(q[queries].T * scale)                   # a panel, with a query in each lane
        for keys in blocks:
            scores = k[keys] @ q_t                         # microkernel; in L1
            weights, correction = online_softmax(scores)   # a running maximum and total
            out_t = out_t * correction + v[keys].T @ weights
        result[queries] = epilogue((out_t / total).T)

Everything is computed transposed. The scores then come out as a panel, ready to be the B of the
second product; k and v are read in place as A; and the softmax needs no horizontal reduction.
With few queries the kernel takes the schedule in `decoding.py` instead.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.attention import (
    has_no_weights,
    headroom,
    rescale,
    scale_query,
    split_scale,
    visible_keys,
)
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.decoding import FlashDecoding
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.microkernel import Microkernel, TileOperands, new_table, tiles_of
from tenjit.codegen.cpu.packing import Panel
from tenjit.codegen.elements import point_at
from tenjit.codegen.elementwise import storage_dtype, to_flushed_bfloat16
from tenjit.codegen.loops import Span
from tenjit.codegen.math import lifted_exp
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.composites import Attending
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import MR, panel_width
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BFLOAT16, DType
from tenjit.target import Target

#: How many keys make a block: whole tiles and whole vectors, whose scores stay in L1.
KEYS = 16 * MR

#: The address of a row, from its number.
RowAddress = Callable[[Dim], Pointer]
#: A value for each query, from the number of a key.
PerScore = Callable[[Dim], Value]


def attention(kernel: CpuKernel, anchor: Tensor) -> None:
    count = anchor.shape[-2]
    wide, narrow = _panel_widths(kernel.target, anchor.dtype, count)
    block = RoundedQueryBlock if anchor.op.rounds else QueryBlock

    def body(task: Task, *task_id: Dim) -> None:
        queries = Span.block(task_id[-1], wide, count)
        fits = 0 if narrow == wide else dims.is_negative(queries.length - narrow - 1)
        for short in b.specialize(fits):
            block(task, anchor, task_id[:-1], queries, narrow if short else wide).run()

    (decoding := FlashDecoding(kernel, anchor)).schedule()
    kernel.phase((*anchor.shape[:-2], dims.ceildiv(count, wide)), body, 1 - decoding.chosen)


def _panel_widths(target: Target, dtype: DType, queries: Dim) -> tuple[int, int]:
    """NR for the blocks of queries, and for a last block that would leave many lanes empty."""
    width = partial(panel_width, target.vector_bytes, target.registers, dtype)
    widest = width(Index("queries", queries))
    if not isinstance(queries, int):
        return widest, min(widest, 2 * target.lanes(dtype))
    if queries <= widest or queries % width(queries) == 0:
        return width(queries), width(queries)
    return widest, width(queries % widest or widest)


class QueryBlock:
    """One task: up to `nr` queries of one head."""

    #: The type that the microkernel's operands are rounded to, if any.
    rounded: DType | None = None

    def __init__(self, task: Task, anchor: Tensor, batch: Position, queries: Span, nr: int) -> None:
        assert isinstance(anchor.op, Attending)
        self.task, self.anchor, self.op, self.dtype = task, anchor, anchor.op, anchor.dtype
        self.batch, self.queries, self.nr = batch, queries, nr
        self.q, self.k, self.v, self.keep, self.bias = anchor.operands[:5]
        stored = self.dtype if self.rounded is None else self.rounded
        self.microkernel = Microkernel(task.kernel, self.dtype, nr, (stored, stored))
        self.scores = self._panel(self._keys_in_block())
        self.result = self._panel(self.v.shape[-1])
        self.highest, self.total = self._per_query(-np.inf), self._per_query(0)

    def run(self) -> None:
        count = visible_keys(self.task, self.anchor, self.batch, self.queries)
        q, features = self._pack_queries(), Span.whole(self.v.shape[-1])
        # Subnormal weights would slow Intel's FMAs a hundredfold, so they stay lifted at first.
        # Only if a sum is then not finite does a second attempt scale them down.
        with b.loop_while(lambda scale: scale > 0, [b.constant(1, self.dtype)]) as attempt:
            (scale,) = attempt.carry
            self.highest.value, self.total.value = (b.constant(x, self.dtype) for x in (-np.inf, 0))
            for number in Span.whole(dims.ceildiv(count, KEYS)).each():
                keys = replace(Span.block(number, KEYS, count), extent=self.k.shape[-2])
                before = self.highest.value
                self._score(q, keys, count)
                self._softmax(before, keys, features, scale)
                self._add_values(keys, features, add=number)
            again = self._normalize(features) & scale.eq(1)
            attempt.carry = [b.select(again, headroom(self.k.shape[-2], self.dtype), 0)]
        self._store_result(features)

    def _keys_in_block(self) -> Dim:
        return dims.minimum(KEYS, self.k.shape[-2])

    def _pack_queries(self) -> Panel:
        depth = self.k.shape[-1]
        return self._by_query(self.q, Span.whole(depth), depth, split_scale(self.op)[0])

    def _add_values(self, keys: Span, features: Span, add: Dim) -> None:
        by_key, stride = self._block_of(self.v, keys)
        assert stride is not None
        by_feature, m = by_key(0).__add__, features.length
        self._matmul(by_feature, stride, m, keys.length, self.scores, self.result, add)

    def _panel(self, rows: Dim) -> Panel:
        return Panel(self.task, self.dtype, rows, self.nr)

    def _per_query(self, value: float) -> b.Alloca:
        """A variable with a lane for each query."""
        return b.Alloca(b.constant(value, self.dtype, self.nr))

    def _by_query(self, tensor: Tensor, columns: Span, capacity: Dim, scale: float = 1) -> Panel:
        """Pack `tensor[queries, columns].T * scale` as a panel."""
        panel = self._panel(capacity)

        def read(column: Dim, query: Dim) -> Value:
            x = self.task.value(tensor, (*self.batch, query, column)).astype(self.dtype)
            return scale_query(x, scale, self.dtype)

        panel.pack(columns, self.queries, read, column_major=True)
        return panel

    def _prefetch(self, key: Dim, count: Dim) -> None:
        """Prefetch this block's results, the next block's queries, and a share of the next head.

        All at once they would stall the core, so the tile that starts at `key` takes a part.
        """
        task, queries = self.task, self.queries
        rate = b.named(dims.ceildiv(self.nr, tiles_of(count)), self.nr + 1)
        first = queries.start + dims.ceildiv(key, MR) * rate
        following = (*self.batch[:-1], *(head + 1 for head in self.batch[-1:]))
        for row in Span(first, dims.minimum(first + rate, queries.stop), queries.extent).each():
            point = point_at(self.anchor.shape, (*self.batch, row, 0))
            task.prefetch_epilogue(point, dims.estimate(self.v.shape[-1]))
            task.prefetch(self.q, (*self.batch, row + self.nr, 0), dims.estimate(self.q.shape[-1]))
            for tensor in self.k, self.v:
                task.prefetch(tensor, (*following, row, 0), dims.estimate(tensor.shape[-1]))

    def _block_of(self, tensor: Tensor, keys: Span) -> tuple[RowAddress, Dim | None]:
        """The address of each key's row of k or v, and their stride. Halves are widened first."""
        task, length = self.task, tensor.shape[-1]
        if tensor.dtype == self.microkernel.a_dtype:
            key = Index("key", keys.extent)
            stride = indexing.stride(tensor.locate((*self.batch, key, 0))[1], key)
            return lambda n: task.address(tensor, (*self.batch, keys.start + n, 0)), stride
        wide = task.scratch(self.dtype, KEYS * length)
        for row in keys.each():
            for offset in Span.whole(length).vectors(self.result.lanes):
                value = task.value(tensor, (*self.batch, row, offset))
                wide[(row - keys.start) * length + offset] = value
        return lambda n: wide + n * length, length

    def _matmul(
        self,
        a: RowAddress,
        stride: Dim,
        m: Dim,
        k: Dim,
        panel: Panel,
        c: Panel,
        add: Dim,
        after_tile: Callable[[Span], None] = lambda rows: None,
    ) -> None:
        """`c = A @ panel`, or `+=` unless `add` is 0. Row `i` of A is at `a(i)`, with `stride`
        along K."""
        table, tiles = new_table(), tiles_of(m)
        for ir in Span.whole(tiles).each():
            rows = Span.share(ir, tiles, m).named()
            for i in rows.each():
                table[i - rows.start] = a(i).address
            data, c_tile = panel.data.to(storage_dtype(self.microkernel.b_dtype)), c.row(rows.start)
            tile = TileOperands(table, k, data, c_tile, self.nr, add, a_stride=stride)
            self.microkernel.call(rows.length, m, tile)
            after_tile(rows)

    def _per_score(self, tensor: Tensor, keys: Span) -> PerScore:
        """A function from a key to a mask's or a bias's elements for it, as floats."""
        query, key = Index("query", self.queries.extent), Index("key", keys.extent)
        position = (*self.batch, query, key) if tensor.rank else ()
        if query in dims.variables(tensor.locate(position)[1]):
            panel = self._by_query(tensor, keys, self.scores.capacity)
            return lambda at: panel.row(at - keys.start).load(self.nr)
        return lambda at: self.task.value(tensor, position, {query: 0, key: at}).astype(self.dtype)

    def _score(self, q: Panel, keys: Span, count: Dim) -> PerScore | None:
        """Compute the scores of a block, out of `count` keys, and raise the running maximum.
        Returns the mask, if there is one."""
        keep = None if self.keep.scalar else self._per_score(self.keep, keys)
        bias = None if self.bias.scalar == 0 else self._per_score(self.bias, keys)
        scale = split_scale(self.op)[1]

        # Tile by tile, so that the latencies overlap with the next tile's FMAs.
        def mask(rows: Span) -> None:
            self._prefetch(keys.start + rows.start, count)
            for row in rows.each():
                key = b.named(keys.start + row, keys.extent)
                score = self.scores.row(row).load(self.nr) * scale
                if keep:
                    score = b.select(keep(key).ne(0), score, self.op.fill)
                if bias:
                    score += bias(key)
                if keep or bias or scale != 1:
                    self.scores.row(row).store(score)
                self.highest.value = b.larger(score, self.highest.value)

        by_key, _ = self._block_of(self.k, keys)
        self._matmul(by_key, 1, keys.length, self.k.shape[-1], q, self.scores, 0, mask)
        return keep

    def _softmax(self, before: Value, keys: Span, features: Span, scale: Value) -> None:
        """Turn scores into weights relative to the running maximum, which was `before` at the last
        block, and rescale the sums so far."""
        nr = self.nr
        highest, correction = rescale(before, self.highest.value)
        total = self._per_query(0)
        for key in keys.each():
            row = self.scores.row(key - keys.start)
            row.store(weights := lifted_exp(row.load(nr) - highest))
            total.value += weights
        self.total.value = b.fma(self.total.value, correction, total.value * scale)
        with b.when(scale.ne(1)):
            self.scores.scale(keys.length, scale)
        with b.when(b.number(keys.start).ne(0)):
            self.result.scale(features.length, correction)

    def _normalize(self, features: Span) -> Value:
        """Divide by the total weight. Returns whether any sum was infinite or NaN."""
        total, zeros = self.total.value, self._per_query(0)
        nothing, factor = has_no_weights(self.op, total, self.k.shape[-2]), 1 / total
        for feature in features.each():
            sums = (row := self.result.row(feature)).load(self.nr)
            row.store(b.select(nothing, 0, sums * factor))
            zeros.value = b.fma(sums, 0, zeros.value)
        return b.any_lane(b.isnan(zeros.value))

    def _store_result(self, features: Span) -> None:
        """Transpose back, and run the epilogue."""
        by_query = self.result.transposed(features.length)
        for query in self.queries.each():
            for feature in features.vectors(self.result.lanes):
                offset = (query - self.queries.start) * self.result.capacity + feature
                self.task.epilogue(self.anchor, (*self.batch, query, feature), by_query[offset])


class RoundedQueryBlock(QueryBlock):
    """A task that multiplies in bfloat16, for which two values of K share each lane."""

    rounded = BFLOAT16

    def _pack_queries(self) -> Panel:
        panel = super()._pack_queries()
        self._pair_rows(panel, self.k.shape[-1] // 2)
        return panel

    def _add_values(self, keys: Span, features: Span, add: Dim) -> None:
        task, count, width = self.task, dims.ceildiv(keys.length, 2), features.length
        with b.when(b.number(keys.length % 2).ne(0)):
            self.scores.row(keys.length).store(b.constant(0, self.dtype, self.nr))
        self._pair_rows(self.scores, count)
        pairs = task.scratch(self.dtype, KEYS // 2 * width)
        for pair in Span.whole(count).each():
            first = b.named(keys.start + 2 * pair, keys.extent)
            second = b.named(dims.minimum(first + 1, keys.stop - 1), keys.extent)
            for feature in features.vectors(self.result.lanes):
                even, odd = (task.value(self.v, (*self.batch, n, feature)) for n in (first, second))
                odd = b.select(b.number(second - first).ne(0), odd, 0)
                pairs[pair * width + feature] = simd.bfloat16_pairs(even, odd)
        self._matmul(pairs.__add__, width, width, 2 * count, self.scores, self.result, add)

    def _pair_rows(self, panel: Panel, count: Dim) -> None:
        """Round the first `2 * count` rows, and join each two into one."""
        lanes = panel.lanes
        order = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
        for pair in Span.whole(count).each():
            for j in range(0, self.nr, lanes):
                even, odd = ((panel.row(2 * pair + n) + j).load(lanes) for n in (0, 1))
                both = to_flushed_bfloat16(b.shuffle(even, odd, range(2 * lanes)), self.task.target)
                words = simd.reinterpret(b.shuffle(both, both, order), self.dtype)
                (panel.row(pair) + j).store(words)
