"""Attention with few queries, as in decoding: a block for each query and part of the keys.

Such a call waits for memory and not for arithmetic. So a block loads all of a part's keys and
values at once, where it can, and a second launch joins the parts in one round of loads too.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.attention import (
    HIGHEST,
    TOTAL,
    VALUES,
    SplitKeys,
    has_no_weights,
    headroom,
    rescale,
    visible_keys,
)
from tenjit.codegen.builder import Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.loop import THREADS
from tenjit.codegen.cuda.reduce import Team
from tenjit.codegen.loops import Span
from tenjit.codegen.math import lifted_exp
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position

#: So many neighbouring threads share the features of a key. The block has `KEYS` such groups.
GROUP = 8
KEYS = THREADS // GROUP
#: The bytes of keys and values that a thread has in flight, and the most that one key may take.
BYTES_IN_FLIGHT, MOST_BYTES = 128, 256
#: The most parts of the keys, over all the heads.
WANTED_BLOCKS = 256
#: The threads that have the same features, of different keys.
_SAME_FEATURES = Team(KEYS, GROUP)


@dataclass
class _Softmax:
    """The online softmax over some keys: their maximum score, and their sums relative to that."""

    highest: Value
    total: Value
    values: list[Value]

    @staticmethod
    def of(carry: list[Value]) -> "_Softmax":
        return _Softmax(carry[0], carry[1], carry[2:])

    def as_list(self) -> list[Value]:
        return [self.highest, self.total, *self.values]

    def raised_to(self, highest: Value) -> tuple[Value, "_Softmax"]:
        """What to subtract from further scores, and the sums for the new maximum."""
        shift, factor = rescale(self.highest, highest)
        return shift, _Softmax(highest, self.total * factor, [x * factor for x in self.values])

    def add(self, weight: Value, total: Value | int, values: list[Value]) -> None:
        self.total = b.fma(weight, total, self.total)
        self.values = [b.fma(weight, new, old) for new, old in zip(values, self.values)]

    def over_block(self, block: Block) -> "_Softmax":
        """The softmax over the keys of all groups."""
        _, own = self.raised_to(_SAME_FEATURES.fold(block, self.highest, b.larger))
        lanes, sums = own.values[0].lanes, [own.total, *(x for v in own.values for x in v.unpack())]
        sums += sums[:1] * (-len(sums) % 4)  # For aligned vectors.
        total, *rest = _SAME_FEATURES.fold(block, b.from_lanes(sums), Value.__add__).unpack()
        values = [b.from_lanes(rest[n * lanes : (n + 1) * lanes]) for n in range(len(own.values))]
        return _Softmax(own.highest, total, values)


class Decoding(SplitKeys):
    def __init__(self, anchor: Tensor) -> None:
        _, k, v, *_ = anchor.operands
        key_bytes = sum(dims.estimate(x.shape[-1]) * x.base.dtype.itemsize for x in (k, v)) // GROUP
        #: How many keys a group takes at a time.
        self.unrolled = min(max(BYTES_IN_FLIGHT // max(key_bytes, 1), 1), 4)
        super().__init__(anchor, 2 * GROUP, KEYS * self.unrolled, WANTED_BLOCKS)
        if key_bytes > MOST_BYTES:
            self.chosen = 0

    def schedule(self, kernel: CudaKernel) -> None:
        rows = (self.chosen, *self.batch, self.queries)
        kernel.launch((*rows, self.parts), THREADS, self._part, all_registers=True)
        kernel.launch(rows, THREADS, self._join)

    def _features(self, block: Block, tensor: Tensor) -> list[Dim]:
        """This thread's vectors of a row of `tensor`."""
        size = dims.estimate(tensor.shape[-1])
        lanes = math.gcd(size // GROUP, nvvm.ALIGNMENT // tensor.base.dtype.itemsize)
        own = block.thread % GROUP * lanes + b.lanes(lanes)
        return [first + own for first in range(0, size, GROUP * lanes)]

    def _empty(self, features: list[Dim]) -> list[Value]:
        values = [b.constant(0, self.dtype, b.lane_count(each)) for each in features]
        return [b.constant(-np.inf, self.dtype), b.constant(0, self.dtype), *values]

    def _part(self, block: Block, _: Dim, *cell: Dim) -> None:
        batch, (query, part) = cell[:-2], cell[-2:]
        count = visible_keys(block, self.anchor, batch, Span(query, query + 1, self.queries))
        keys, features = self.span(count, part), self._features(block, self.v)
        q = {at: self.query(block, (*batch, query, at)) for at in self._features(block, self.k)}
        with b.when(b.number(keys.length) > 0):
            with b.loop(0, dims.ceildiv(keys.length, self.chunk), self._empty(features)) as step:
                first = keys.start + step.index * self.chunk + block.thread // GROUP
                before = _Softmax.of(step.carry)
                step.carry = self._add_keys(block, before, q, (*batch, query), first, keys)
            whole = _Softmax.of(step.carry).over_block(block)
            record = self.record(block.scratch(self.dtype, self.scratch_size), batch, query, part)
            with b.when(b.number(block.thread) < GROUP):
                record[HIGHEST], record[TOTAL] = whole.highest, whole.total
                for at, values in zip(features, whole.values):
                    record[VALUES + at] = values

    def _add_keys(
        self,
        block: Block,
        before: _Softmax,
        q: dict[Dim, Value],
        at: Position,
        first: Dim,
        keys: Span,
    ) -> list[Value]:
        """One step of a group's online softmax, for the query `at`."""
        own = [first + n * KEYS for n in range(self.unrolled)]
        exist, features = [b.number(key) < keys.stop for key in own], self._features(block, self.v)
        # Past the end, the last key stands in, with a weight of 0.
        loaded = [b.named(dims.minimum(key, keys.stop - 1), self.keys) for key in own]
        rows = [[block.value(self.v, (*at[:-1], key, x)) for x in features] for key in loaded]
        scores = [self._score(block, q, (*at, key)) for key in loaded]
        scores = [b.select(exists, score, -np.inf) for exists, score in zip(exist, scores)]
        shift, softmax = before.raised_to(reduce(b.larger, scores, before.highest))
        for exists, score, row in zip(exist, scores, rows):
            weight = lifted_exp(score - shift) * headroom(self.keys, self.dtype)
            softmax.add(weight, 1, [b.select(exists, values, 0) for values in row])
        return softmax.as_list()

    def _score(self, block: Block, q: dict[Dim, Value], at: Position) -> Value:
        terms = (x * block.value(self.k, (*at[:-2], at[-1], feature)) for feature, x in q.items())
        own = reduce(Value.__add__, reduce(Value.__add__, terms).unpack())
        return self.masked(block, nvvm.all_reduce(own, Value.__add__, GROUP), at)

    def _join(self, block: Block, _: Dim, *cell: Dim) -> None:
        batch, query, features = cell[:-1], cell[-1], self._features(block, self.v)
        count = visible_keys(block, self.anchor, batch, Span(query, query + 1, self.queries))
        scratch = block.scratch(self.dtype, self.scratch_size)
        running = [b.Alloca(each) for each in self._empty(features)]
        for part in _SAME_FEATURES.share(block, self.used_parts(count)):
            record = self.record(scratch, batch, query, part)
            before = _Softmax.of([each.value for each in running])
            softmax = before.raised_to(b.larger(record[HIGHEST], before.highest))[1]
            factor = rescale(record[HIGHEST], softmax.highest)[1]
            softmax.add(factor, record[TOTAL], [record[VALUES + at] for at in features])
            for variable, value in zip(running, softmax.as_list()):
                variable.value = value
        whole = _Softmax.of([each.value for each in running]).over_block(block)
        nothing = has_no_weights(self.op, whole.total, self.keys)
        with b.when(b.number(block.thread) < GROUP):
            for at, values in zip(features, whole.values):
                result = b.select(nothing, 0, values * (1 / whole.total))
                block.epilogue(self.anchor, (*batch, query, at), result)
