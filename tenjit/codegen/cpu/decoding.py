"""Attention with few queries, as in Flash-Decoding. Its kernels are named `attention`.

    parallel for head, part of the keys:
        for chunk in part:
            for query in queries:
                weights, correction = online_softmax(q[query] @ k[chunk].T)
                record[query, part] = record[query, part] * correction + weights @ v[chunk]
    parallel for head:
        result[head] = epilogue(join(record[:, :]))

There are too few queries to fill the lanes, so vectors run along a head's features.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.attention import (
    FEW_QUERIES,
    HIGHEST,
    TOTAL,
    VALUES,
    SplitKeys,
    headroom,
    rescale,
    visible_keys,
)
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.loops import Span
from tenjit.codegen.math import lifted_exp
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position

#: How many keys come from memory at once, to serve every query from the cache.
CHUNK = 32
WANTED_TASKS = 16
#: How many vectors of a head's values are summed at once.
ACCUMULATORS = 8


class FlashDecoding(SplitKeys):
    def __init__(self, kernel: CpuKernel, anchor: Tensor) -> None:
        self.kernel, self.lanes = kernel, kernel.target.lanes(anchor.dtype)
        super().__init__(anchor, self.lanes, CHUNK, WANTED_TASKS)

    def schedule(self) -> None:
        self.kernel.phase((*self.batch, self.parts), self._part, self.chosen)
        self.kernel.phase(self.batch, self._join, self.chosen)

    def _part(self, task: Task, *task_id: Dim) -> None:
        batch, part, queries = task_id[:-1], task_id[-1], Span.whole(self.queries)
        scratch = task.shared_scratch(self.dtype, self.scratch_size)
        keys = self.span(visible_keys(task, self.anchor, batch, queries), part)
        weights = task.scratch(self.dtype, CHUNK)
        scaled = task.scratch(self.dtype, FEW_QUERIES * self.depth)
        for query in queries.each():
            for feature in Span.whole(self.depth).vectors(self.lanes):
                scaled[query * self.depth + feature] = self.query(task, (*batch, query, feature))
            record = self.record(scratch, batch, query, part)
            record[HIGHEST], record[TOTAL] = -np.inf, 0
            for feature in Span.whole(self.width).vectors(self.lanes):
                record[VALUES + feature] = 0
        for number in Span.whole(dims.ceildiv(keys.length, CHUNK)).each():
            start = keys.start + number * CHUNK
            chunk = Span(start, dims.minimum(start + CHUNK, keys.stop), self.keys).named()
            for query in queries.each():
                for key in Span.share(query, self.queries, CHUNK).each():
                    for tensor in self.k, self.v:
                        ahead = (*batch, start + CHUNK + key, 0)
                        task.prefetch(tensor, ahead, dims.estimate(tensor.shape[-1]))
                record = self.record(scratch, batch, query, part)
                scores = partial(self._scores, task, batch, query, scaled + query * self.depth)
                correction = self._softmax(scores, chunk, record, weights)
                self._add_values(task, batch, chunk, record + VALUES, weights, correction)

    def _scores(
        self, task: Task, batch: Position, query: Dim, scaled: Pointer, first: Dim, stop: Dim
    ) -> Value:
        """The scores of a `scaled` query for a vector of keys from `first` on. Those from `stop` on
        are -inf."""
        lanes, zero = self.lanes, b.constant(0, self.dtype, self.lanes)
        keys = [b.named(dims.minimum(first + n, stop - 1), self.keys) for n in range(lanes)]
        sums = [b.Alloca(zero) for _ in keys]
        for feature in Span.whole(self.depth).vectors(lanes):
            q = scaled[feature]
            for key, total in zip(keys, sums):
                total.value = b.fma(q, task.value(self.k, (*batch, key, feature)), total.value)
        dots, every = _sum_each([total.value for total in sums]), first + b.lanes(lanes)

        def whole() -> Value:
            key = b.named(first, self.keys) + b.lanes(lanes)
            return self.masked(task, dots, (*batch, query, key))

        def last() -> Value:
            clamped = b.variable(b.smaller(b.number(every), b.number(stop - 1)), self.keys)
            scores = self.masked(task, dots, (*batch, query, clamped))
            return b.select(b.number(every) < stop, scores, -np.inf)

        return b.if_else(b.number(first + lanes) <= stop, whole, last, like=zero)

    def _softmax(
        self, scores_of: Callable[[Dim, Dim], Value], keys: Span, record: Pointer, weights: Pointer
    ) -> Value:
        """Fill `weights`, and return the factor that rescales what the record has summed so far."""
        lanes, before = self.lanes, record[HIGHEST]
        vectors = Span.whole(dims.ceildiv(keys.length, lanes))
        highest, total = b.Alloca(before.splat(lanes)), b.Alloca(b.constant(0, self.dtype, lanes))
        for number in vectors.each():
            scores = scores_of(keys.start + number * lanes, keys.stop)
            (weights + number * lanes).store(scores)
            highest.value = b.larger(scores, highest.value)
        record[HIGHEST] = now = reduce(b.larger, highest.value.unpack())
        level, correction = rescale(before, now)
        scale = headroom(self.keys, self.dtype)
        for number in vectors.each():
            address = weights + number * lanes
            address.store(exponentials := lifted_exp(address.load(lanes) - level) * scale)
            total.value += exponentials
        record[TOTAL] = b.fma(record[TOTAL], correction, reduce(add, total.value.unpack()))
        return correction

    def _add_values(
        self,
        task: Task,
        batch: Position,
        keys: Span,
        values: Pointer,
        weights: Pointer,
        correction: Value,
    ) -> None:
        """`values = values * correction + weights @ v[keys]`."""
        lanes, vectors = self.lanes, dims.estimate(self.width) // self.lanes
        count = max(n for n in range(1, ACCUMULATORS + 1) if vectors % n == 0)
        for group in Span.whole(vectors // count).each():
            features = [(group * count + n) * lanes + b.lanes(lanes) for n in range(count)]
            sums = [b.Alloca(values[feature] * correction) for feature in features]
            for key in keys.each():
                weight = weights[key - keys.start]
                for feature, total in zip(features, sums):
                    value = task.value(self.v, (*batch, key, feature))
                    total.value = b.fma(weight, value, total.value)
            for feature, total in zip(features, sums):
                values[feature] = total.value

    def _join(self, task: Task, *batch: Dim) -> None:
        scratch = task.shared_scratch(self.dtype, self.scratch_size)
        queries = Span.whole(self.queries)
        count = visible_keys(task, self.anchor, batch, queries)
        for query in queries.each():
            for feature in Span.whole(self.width).vectors(self.lanes):
                self.join(task, scratch, count, batch, query, feature)


def _sum_each(vectors: list[Value]) -> Value:
    """A vector whose lane `n` is the sum of `vectors[n]`. Each round halves their number."""
    size, bit = len(vectors), 1
    while len(vectors) > 1:
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [lane + bit for lane in low]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors, bit = [b.shuffle(x, y, low) + b.shuffle(x, y, high) for x, y in pairs], bit * 2
    return vectors[0]
