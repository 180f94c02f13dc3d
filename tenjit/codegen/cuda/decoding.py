"""Attention with few queries: a warp for each query and part of the keys.

Each thread scores one key of a chunk, and then sums its own features over all of them.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.cuda import device
from tenjit.codegen.cuda.device import WARP
from tenjit.codegen.cuda.kernel import Block, Kernel
from tenjit.codegen.cuda.reduce import Team
from tenjit.codegen.keys import HIGHEST, TOTAL, VALUES, SplitKeys, reach, rescale
from tenjit.codegen.math import exp_nonpositive
from tenjit.codegen.span import Span
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim

#: For each query. Several warps fit on a multiprocessor, and hide one another's waits.
WANTED_BLOCKS = 256


class Decoding(SplitKeys):
    def __init__(self, kernel: Kernel, anchor: Tensor) -> None:
        self.kernel = kernel
        super().__init__(anchor, WARP, WARP, WANTED_BLOCKS)

    def schedule(self) -> None:
        if self.chosen != 0:
            rows = (self.chosen, *self.batch, self.queries)
            self.kernel.launch((*rows, self.parts), WARP, self._part)
            self.kernel.launch((*rows, self.width // WARP), WARP, self._join)

    def _part(self, block: Block, _: Dim, *cell: Dim) -> None:
        batch, (query, part) = cell[:-2], cell[-2:]
        keys = self.span(
            reach(block, self.anchor, batch, Span(query, query + 1, self.queries)), part
        )
        features = [first + block.thread for first in range(0, dims.estimate(self.width), WARP)]
        highest = b.Alloca(b.constant(-np.inf, self.dtype))
        total, *sums = (b.Alloca(b.constant(0, self.dtype)) for _ in range(len(features) + 1))

        def across(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
            return Team(WARP, 1).fold(block, value, combine)

        for number in Span.whole(dims.ceildiv(keys.length, WARP)).each():
            first = keys.start + number * WARP
            key = b.named(dims.minimum(first + block.thread, keys.stop - 1), self.keys)
            score = self.masked(block, self._dot(block, batch, query, key), (*batch, query, key))
            score = b.select(b.number(first + block.thread) < keys.stop, score, -np.inf)
            before = highest.value
            highest.value = across(b.larger(score, before), b.larger)
            level, shrink = rescale(before, highest.value)
            ours = exp_nonpositive(score - level)
            total.value = b.fma(total.value, shrink, ours)
            for running in sums:
                running.value *= shrink
            for key in Span(first, dims.minimum(first + WARP, keys.stop), self.keys).named().each():
                weight = device.shuffle_from(ours, key - first)
                for feature, running in zip(features, sums):
                    running.value = b.fma(
                        weight, block.value(self.v, (*batch, key, feature)), running.value
                    )
        record = self.record(block.scratch(self.dtype, self.scratch_size), batch, query, part)
        whole = across(total.value, Value.__add__)
        with b.when(b.number(block.thread).eq(0)):
            record[HIGHEST], record[TOTAL] = highest.value, whole
        for feature, running in zip(features, sums):
            record[VALUES + feature] = running.value

    def _dot(self, block: Block, batch: tuple[Dim, ...], query: Dim, key: Dim) -> Value:
        lanes = block.target.lanes(self.dtype)
        total = b.Alloca(b.constant(0, self.dtype, lanes))
        for step in Span.whole(self.depth).vectors(lanes):
            q, k = (
                block.value(self.q, (*batch, query, step)),
                block.value(self.k, (*batch, key, step)),
            )
            total.value = b.fma(q, k, total.value)
        return reduce(Value.__add__, total.value.unpack())

    def _join(self, block: Block, _: Dim, *cell: Dim) -> None:
        batch, (query, group) = cell[:-2], cell[-2:]
        count = reach(block, self.anchor, batch, Span(query, query + 1, self.queries))
        scratch = block.scratch(self.dtype, self.scratch_size)
        self.join(block, scratch, count, batch, query, group * WARP + block.thread)
