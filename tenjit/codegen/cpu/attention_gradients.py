"""`attention_gradients` kernels: attention's backward pass, without the matrix of scores.

    parallel for head:
        for block of NR queries:
            weights = softmax(k @ q[queries].T)            # panels, with a query in each lane
            of_weights = v @ g[queries].T
            of_scores = weights * (of_weights - sum(weights * of_weights))
            dq[queries] = (k.T @ of_scores).T
            dk += of_scores @ q[queries]                   # in scratch
            dv += weights @ g[queries]

As in `attention.py`, everything is transposed. A task holds the scores of NR queries for all keys,
so it needs neither the result nor any statistics from the forward pass.
"""

from tenjit.codegen import builder as b
from tenjit.codegen.attention import rescale, visible_keys
from tenjit.codegen.cpu.attention import PerScore, QueryBlock
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.microkernel import Microkernel, TileOperands, new_table, tiles_of
from tenjit.codegen.cpu.packing import Panel
from tenjit.codegen.loops import Span
from tenjit.codegen.math import exp_nonpositive
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import panel_width
from tenjit.dialect.indexing import Position


def attention_gradients(kernel: CpuKernel, anchor: Tensor) -> None:
    q, k, *_, g = anchor.operands
    count, target = q.shape[-2], kernel.target
    nr = panel_width(target.vector_bytes, target.registers, anchor.dtype, count)

    def body(task: Task, *batch: Dim) -> None:
        of_keys, of_values = (KeySums(task, anchor, batch, factor) for factor in (q, g))
        for number in Span.whole(dims.ceildiv(count, nr)).each():
            block = GradientBlock(task, anchor, batch, Span.block(number, nr, count), nr)
            block.backward(of_keys, of_values)
        of_keys.store(count)
        of_values.store(count + k.shape[-2])

    kernel.phase(anchor.shape[:-2], body)


class KeySums:
    """A row for each key of one head, to which each block of queries adds its rows of `factor`."""

    def __init__(self, task: Task, anchor: Tensor, batch: Position, factor: Tensor) -> None:
        self.task, self.anchor, self.batch, self.factor = task, anchor, batch, factor
        target, dtype = task.kernel.target, anchor.dtype
        self.keys, self.width = anchor.operands[1].shape[-2:]
        self.nr = panel_width(target.vector_bytes, target.registers, dtype, self.width)
        self.lanes, self.panels = target.lanes(dtype), dims.ceildiv(self.width, self.nr)
        self.stride = self.panels * self.nr
        self.sums = task.scratch(dtype, self.keys * self.stride)
        for offset in Span.whole(self.keys * self.stride).vectors(self.lanes):
            self.sums[offset] = 0

    def add(self, weights: Panel, count: Dim, queries: Span) -> None:
        """`sums[:count] += weights[:count] @ factor[queries]`."""
        task, nr, table = self.task, self.nr, new_table()
        microkernel = Microkernel(task.kernel, self.anchor.dtype, nr)
        panel = Panel(task, self.anchor.dtype, weights.nr, nr)

        def read(query: Dim, feature: Dim) -> b.Value:
            return task.value(self.factor, (*self.batch, query, feature))

        for jr in Span.whole(self.panels).each():
            panel.pack(queries, Span.block(jr, nr, self.width), read, column_major=False)
            for ir in Span.whole(tiles_of(count)).each():
                rows = Span.share(ir, tiles_of(count), count).named()
                for i in rows.each():
                    table[i - rows.start] = weights.row(i).address
                c = self.sums + (rows.start * self.stride + jr * nr)
                tile = TileOperands(table, queries.length, panel.data, c, self.stride, 1)
                microkernel.call(rows.length, count, tile)

    def store(self, first_row: Dim) -> None:
        for key in Span.whole(self.keys).each():
            for feature in Span.whole(self.width).vectors(self.lanes):
                position = *self.batch, first_row + key, feature
                self.task.epilogue(self.anchor, position, self.sums[key * self.stride + feature])


class GradientBlock(QueryBlock):
    """Up to `nr` queries of one head, with all their keys as one block."""

    def _keys_in_block(self) -> Dim:
        return self.k.shape[-2]

    def backward(self, of_keys: KeySums, of_values: KeySums) -> None:
        count = visible_keys(self.task, self.anchor, self.batch, self.queries)
        keys, features = Span(0, count, self.k.shape[-2]), Span.whole(self.k.shape[-1])
        slopes = self._slopes(keys, features, self._score(self._pack_queries(), keys, count))
        by_key, stride = self._block_of(self.k, keys)
        assert stride is not None
        self._matmul(by_key(0).__add__, stride, features.length, count, slopes, self.result, 0)
        self._store_result(features)
        of_keys.add(slopes, count, self.queries)
        of_values.add(self.scores, count, self.queries)

    def _slopes(self, keys: Span, features: Span, keep: PerScore | None) -> Panel:
        """Turn the scores into the weights that dropout leaves, and return the cotangents of the
        dot products."""
        nr, weights, slopes = self.nr, self.scores, self._panel(keys.extent)
        *_, mask, g = self.anchor.operands
        kept = None if mask.scalar else self._per_score(mask, keys)
        shift, weighted = rescale(self.highest.value, self.highest.value)[0], self._per_query(0)

        def where(mask: PerScore | None, key: Dim, value: b.Value) -> b.Value:
            return b.select(mask(key).ne(0), value, 0) if mask else value

        def weigh(rows: Span) -> None:
            for row in rows.each():
                key = b.named(row, keys.extent)
                weights.row(key).store(weight := exp_nonpositive(weights.row(key).load(nr) - shift))
                self.total.value += weight
                slope = where(kept, key, slopes.row(key).load(nr))
                weighted.value = b.fma(weight, slope, weighted.value)

        g_panel, (by_key, _) = (
            self._by_query(g, features, features.length),
            self._block_of(self.v, keys),
        )
        self._matmul(by_key, 1, keys.length, features.length, g_panel, slopes, 0, weigh)
        total = self.total.value
        nothing, factor = ~(total > 0) if self.op.zero_nans else total.eq(0), 1 / total
        mean = b.select(nothing, 0, weighted.value * factor)
        for key in keys.each():
            weight = b.select(nothing, 0, weights.row(key).load(nr) * factor)
            of_score = weight * (where(kept, key, slopes.row(key).load(nr)) - mean)
            slopes.row(key).store(where(keep, key, of_score) * self.op.scale)
            weights.row(key).store(where(kept, key, weight))
        return slopes
