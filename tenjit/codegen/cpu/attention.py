"""Attention, a block of keys at a time with an online softmax.

Everything is computed transposed, with one query in each lane. The scores `k @ q.T` then come out
as a panel, ready to be the right-hand side of `v.T @ weights`; keys and values are read in place,
and the softmax needs no reduction across lanes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.attention import has_no_weights, rescale, visible_keys
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.decoding import Decoding
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.microkernel import Operands, Rows, Tile, panel_width
from tenjit.codegen.cpu.packing import Panel
from tenjit.codegen.elements import point_at
from tenjit.codegen.loops import Span
from tenjit.codegen.math import exp_nonpositive
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.composites import Attention
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position

#: A block of scores stays in the first-level cache.
SCORE_BYTES = 16 << 10


def attention(kernel: CpuKernel, anchor: Tensor) -> None:
    count = anchor.shape[-2]
    wide = panel_width(kernel.target, anchor.dtype, count)
    narrow = min(wide, 2 * kernel.target.lanes(anchor.dtype))

    def body(width: int, task: Task, _: Dim, *cell: Dim) -> None:
        QueryBlock(task, anchor, cell[:-1], Span.block(cell[-1], width, count), width).run()

    (decoding := Decoding(kernel, anchor)).schedule()
    # 0 or 1. A count that shows only at the call may leave most lanes of a wide block empty.
    short = 0 if isinstance(count, int) or narrow == wide else dims.is_negative(count - narrow - 1)
    for width, suits in (wide, 1 - short), (narrow, short):
        if (chosen := (1 - decoding.chosen) * suits) != 0:
            grid = chosen, *anchor.shape[:-2], dims.ceildiv(count, width)
            kernel.phase(grid, partial(body, width))


class QueryBlock:
    def __init__(
        self, task: Task, anchor: Tensor, batch: Position, queries: Span, width: int
    ) -> None:
        assert isinstance(anchor.op, Attention)
        self.task, self.anchor, self.op, self.dtype = task, anchor, anchor.op, anchor.dtype
        self.batch, self.queries, self.width = batch, queries, width
        self.q, self.k, self.v, self.keep, self.bias = anchor.operands[:5]
        self.tile = Tile(task.kernel.program, task.kernel.target, self.dtype, width)
        self.block = SCORE_BYTES // self.dtype.itemsize // width // 16 * 16
        self.scores = self._panel(dims.minimum(self.block, self.k.shape[-2]))
        self.result = self._panel(self.v.shape[-1])
        self.highest, self.total = self._cell(-np.inf), self._cell(0)

    def _panel(self, rows: Dim) -> Panel:
        return Panel(self.task, self.dtype, rows, self.width)

    def _cell(self, value: float) -> b.Alloca:
        return b.Alloca(b.constant(value, self.dtype, self.width))

    def _by_query(self, tensor: Tensor, columns: Span, capacity: Dim) -> Panel:
        """`tensor[query, column]` as a panel with a row for each column."""
        panel = self._panel(capacity)

        def read(column: Dim, query: Dim) -> Value:
            return self.task.value(tensor, (*self.batch, query, column)).astype(self.dtype)

        panel.fill(columns, self.queries, read, by_column=True)
        return panel

    def run(self) -> None:
        count, depth = (
            visible_keys(self.task, self.anchor, self.batch, self.queries),
            self.k.shape[-1],
        )
        features = Span.whole(self.v.shape[-1])
        q = self._by_query(self.q, Span.whole(depth), depth)
        self._prefetch()
        for feature in features.each():
            self.result.row(feature).store(b.constant(0, self.dtype, self.width))
        for number in Span.whole(dims.ceildiv(count, self.block)).each():
            keys = replace(Span.block(number, self.block, count), extent=self.k.shape[-2])
            by_key, _ = self._block_of(self.k, keys)
            self._multiply(by_key, keys.length, 1, depth, q, self.scores, accumulate=0)
            self._softmax(keys, features)
            by_key, stride = self._block_of(self.v, keys)
            assert stride is not None
            by_feature = by_key(0).__add__
            self._multiply(
                by_feature, features.length, stride, keys.length, self.scores, self.result, 1
            )
        self._finish(features)

    def _prefetch(self) -> None:
        """Ask for this block's results, the next block's queries, and a share of the next head."""
        task = self.task
        following = (*self.batch[:-1], *(head + 1 for head in self.batch[-1:]))
        for row in self.queries.each():
            first = point_at(self.anchor.shape, (*self.batch, row, 0))
            task.prefetch_results(first, dims.estimate(self.v.shape[-1]))
            task.prefetch(
                self.q, (*self.batch, row + self.width, 0), dims.estimate(self.q.shape[-1])
            )
            for tensor in self.k, self.v:
                task.prefetch(tensor, (*following, row, 0), dims.estimate(tensor.shape[-1]))

    def _block_of(self, tensor: Tensor, keys: Span) -> tuple[Callable[[Dim], Pointer], Dim | None]:
        """Where each key's row starts, and how far apart those are. Halves are widened first."""
        task, length = self.task, tensor.shape[-1]
        if tensor.dtype == self.dtype:
            key = Index("key", keys.extent)
            stride = indexing.stride(tensor.locate((*self.batch, key, 0))[1], key)
            return lambda n: task.address(tensor, (*self.batch, keys.start + n, 0)), stride
        wide = task.scratch(self.dtype, self.block * length)
        for row in keys.each():
            for place in Span.whole(length).vectors(self.result.lanes):
                value = task.value(tensor, (*self.batch, row, place))
                wide[(row - keys.start) * length + place] = value
        return lambda n: wide + n * length, length

    def _multiply(
        self,
        row: Callable[[Dim], Pointer],
        rows: Dim,
        step: Dim,
        depth: Dim,
        right: Panel,
        out: Panel,
        accumulate: int,
    ) -> None:
        table, tiles = self.tile.new_table(), Tile.count(rows)
        for tile in Span.whole(tiles).each():
            span = Span.share(tile, tiles, rows)
            for each in span.each():
                table[each - span.start] = row(each).address
            left = Rows(table, 1, depth, step)
            operands = Operands(left, right.data, out.row(span.start), self.width, accumulate)
            self.tile.multiply(span.length, rows, operands)

    def _per_score(self, tensor: Tensor, keys: Span) -> Callable[[Dim], Value]:
        """For a key, the elements of a mask or bias, as numbers."""
        query, key = Index("query", self.queries.extent), Index("key", keys.extent)
        position = (*self.batch, query, key) if tensor.rank else ()
        if query in dims.variables(tensor.locate(position)[1]):
            panel = self._by_query(tensor, keys, self.scores.capacity)
            return lambda at: panel.row(at - keys.start).load(self.width)
        return lambda at: self.task.value(tensor, position, {query: 0, key: at}).astype(self.dtype)

    def _softmax(self, keys: Span, features: Span) -> None:
        """Turn scores into weights, relative to the highest score so far."""
        width, op = self.width, self.op
        keep = None if self.keep.scalar else self._per_score(self.keep, keys)
        bias = None if self.bias.scalar == 0 else self._per_score(self.bias, keys)
        before = self.highest.value
        for key in keys.each():
            row = self.scores.row(key - keys.start)
            score = row.load(width) * op.scale
            if keep:
                score = b.select(keep(key).ne(0), score, op.fill)
            if bias:
                score += bias(key)
            row.store(score)
            self.highest.value = b.larger(score, self.highest.value)
        highest, shrink = rescale(before, self.highest.value)
        total = self._cell(0)
        for key in keys.each():
            row = self.scores.row(key - keys.start)
            row.store(weights := exp_nonpositive(row.load(width) - highest))
            total.value += weights
        self.total.value = b.fma(self.total.value, shrink, total.value)
        with b.when(b.number(keys.start).ne(0)):
            for feature in features.each():
                self.result.row(feature).store(self.result.row(feature).load(width) * shrink)

    def _finish(self, features: Span) -> None:
        total, task = self.total.value, self.task
        nothing, factor = has_no_weights(self.op, total, self.k.shape[-2]), 1 / total
        for feature in features.each():
            row = self.result.row(feature)
            row.store(b.select(nothing, 0, row.load(self.width) * factor))
        by_query = self.result.transposed(features.length)
        for query in self.queries.each():
            for feature in features.vectors(self.result.lanes):
                place = (query - self.queries.start) * self.result.capacity + feature
                task.bind(self.anchor, by_query[place])
                task.store_all(point_at(self.anchor.shape, (*self.batch, query, feature)))
