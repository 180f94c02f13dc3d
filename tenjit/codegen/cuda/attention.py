"""The `attention` schedule: FlashAttention. `decoding.py` has the form for few queries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.attention import has_no_weights, headroom, scale_query, visible_keys
from tenjit.codegen.builder import Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.decoding import Decoding
from tenjit.codegen.cuda.mma import MMA_K, Accumulators, BlockMma, FmaMma
from tenjit.codegen.cuda.tensor_cores import TensorCoreMma
from tenjit.codegen.cuda.tiles import GlobalMatrix, SharedTile
from tenjit.codegen.loops import Span
from tenjit.codegen.math import lifted_exp
from tenjit.codegen.math.floats import FORMATS
from tenjit.dialect import Tensor, dims
from tenjit.dialect.composites import Attention
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, FLOAT16, HALVES, INT64, widened
from tenjit.target import Gpu

WARPS = 4

_UINT32 = np.dtype(np.uint32)


def attention(kernel: CudaKernel, anchor: Tensor) -> None:
    tiling, (*batch, queries, width) = AttentionTiling.of(anchor, kernel.target), anchor.shape
    grid = *batch, dims.ceildiv(queries, tiling.queries), dims.ceildiv(width, tiling.width)

    def body(block: Block, _: Dim, *cell: Dim) -> None:
        FlashAttention(anchor, tiling, block, *cell).run()

    decoding = Decoding(anchor)
    decoding.schedule(kernel)
    kernel.launch((1 - decoding.chosen, *grid), WARPS * nvvm.WARP, body, all_registers=True)


@dataclass(frozen=True)
class AttentionTiling:
    """The sizes of the tiles that a block of `FlashAttention` works on."""

    queries: int
    keys: int
    #: The head size of Q and K. A larger one is fetched in slices, anew for each tile of keys.
    depth: int
    #: The head size of V. A larger one is split among blocks, which each compute the scores.
    width: int
    mma: type[BlockMma]

    @staticmethod
    def of(anchor: Tensor, gpu: Gpu) -> "AttentionTiling":
        """Choose tiles that fit the 99 KB of shared memory that every GPU since sm_80 has."""
        size, (q, *_, bias) = anchor.dtype.itemsize, anchor.operands[:5]

        def fit(extent: Dim) -> int:
            rounded = dims.ceildiv(extent, MMA_K) * MMA_K if isinstance(extent, int) else 64
            return dims.estimate(dims.minimum(dims.maximum(rounded, MMA_K), 128, 512 // size))

        depth, width = fit(q.shape[-1]), fit(anchor.shape[-1])
        blocks = dims.product(anchor.shape[:-2]) * dims.ceildiv(anchor.shape[-2], 64)
        is_small = size == 8 or (size == 4 and dims.estimate(blocks) < gpu.multiprocessors)
        # With wide heads, whatever else must be fetched leaves registers for fewer scores.
        needs_registers = dims.ceildiv(q.shape[-1], depth) != 1 or (width > 64 and bias.scalar != 0)
        keys = 32 if needs_registers or size == 8 or max(depth, width) * size > 256 else 64
        if anchor.dtype not in HALVES:
            return AttentionTiling(32 if is_small else 64, keys, depth, width, FmaMma)
        return AttentionTiling(64, keys, depth, width, TensorCoreMma)


class FlashAttention:
    """The body of a block that takes a tile of queries, and loops over tiles of keys.

    Each warp has its own queries, so the online softmax needs only shuffles. The values are copied
    in while `qk` computes the scores, and the next keys while `pv` multiplies the weights by the
    values.
    """

    def __init__(self, anchor: Tensor, tiling: AttentionTiling, block: Block, *cell: Dim) -> None:
        assert isinstance(anchor.op, Attention)
        self.anchor, self.op, self.tiling, self.block = anchor, anchor.op, tiling, block
        self.batch, self.dtype = cell[:-2], widened(anchor.dtype)
        self.first_query, self.first_feature = cell[-2] * tiling.queries, cell[-1] * tiling.width
        q, k, v, self.keep, self.bias = anchor.operands[:5]
        (self.queries, depth), (self.keys, self.width) = q.shape[-2:], v.shape[-2:]
        self.slices = dims.ceildiv(depth, tiling.depth)

        self.q = GlobalMatrix(q, (self.queries, depth), lambda *at: (*self.batch, *at))
        self.k = GlobalMatrix(k, (self.keys, depth), lambda *at: (*self.batch, *at))
        self.v = GlobalMatrix(v, (self.width, self.keys), lambda *at: (*self.batch, *at[::-1]))
        new, warps = partial(SharedTile.new, block), (WARPS, 1, 1)
        self.q_tile = new(q.dtype, tiling.queries, tiling.depth)
        self.k_tile = new(k.dtype, tiling.keys, tiling.depth)
        self.v_tile = new(v.dtype, tiling.width, tiling.keys, k_major=False)
        self.qk = tiling.mma(block, self.q_tile, self.k_tile, warps)
        self.pv = tiling.mma(block, self.q_tile, self.v_tile, warps)

        #: The part of the scale that goes to the queries, so that no dot product overflows whose
        #: score is finite. A power of two rounds nothing. float16 is far from overflow.
        self.early_scale = 1.0
        if q.dtype != FLOAT16 and 0 < abs(self.op.scale) < 1:
            self.early_scale = 2.0 ** (math.frexp(self.op.scale)[1] - 1)

        # The running maximum and sum of each query. Until the end, a sum has only our own keys.
        rows = self.qk.rows.indices
        self.highest = [b.Alloca(b.constant(-np.inf, self.dtype)) for _ in rows]
        self.totals = [b.Alloca(b.constant(0, self.dtype)) for _ in rows]

    def run(self) -> None:
        if self.slices == 1:
            self._fetch_slice(0, 0)
            self._scale_queries()
        stop = dims.minimum(self.first_query + self.tiling.queries, self.queries)
        queries = Span(self.first_query, stop, self.queries)
        count = visible_keys(self.block, self.anchor, self.batch, queries)
        tiles = dims.ceildiv(count, self.tiling.keys)
        with b.loop(0, tiles, self.pv.zeros()) as iteration:
            first_key = iteration.index * self.tiling.keys
            _await_tiles()
            self.v.fetch(self.block, self.v_tile, self.first_feature, first_key)
            weights, corrections = zip(*self._softmax(self._scores(first_key), first_key))
            sums = [row * factor for row, factor in zip(iteration.carry, corrections)]
            iteration.carry = self._times_values(list(weights), sums, iteration.index + 1, tiles)
        nvvm.commit_group()
        nvvm.wait_group(0)  # Without keys, the queries would still be on their way.
        self._finish(iteration.carry)

    def _fetch_slice(self, first_key: Dim, number: Dim) -> None:
        self.q.fetch(self.block, self.q_tile, self.first_query, number * self.tiling.depth)
        self.k.fetch(self.block, self.k_tile, first_key, number * self.tiling.depth)

    def _scale_queries(self) -> None:
        if self.early_scale != 1:
            _await_tiles()
            stored = self.q_tile.dtype
            self.q_tile.apply(self.block, lambda q: scale_query(q, self.early_scale, stored))

    def _scores(self, first_key: Dim) -> Accumulators:
        with b.loop(0, self.slices, self.qk.zeros()) as iteration:
            if self.slices != 1:
                nvvm.barrier()
                self._fetch_slice(first_key, iteration.index)
                self._scale_queries()
                _await_tiles()
            iteration.carry = self.qk.multiply(self.q_tile, self.k_tile, iteration.carry)
        return iteration.carry

    def _softmax(self, scores: Accumulators, first_key: Dim) -> Iterator[tuple[Value, Value]]:
        """For each query, yield its weights relative to the maximum score so far, and the factor
        that rescales its earlier sums."""
        keys, exists = self._keys(first_key)
        rows = zip(self.qk.rows.indices, scores, self.highest, self.totals)
        for query, score, highest, total in rows:
            score *= self.op.scale / self.early_scale
            score = self._masked(score, self.first_query + query, keys)
            score = b.select(exists, score, -np.inf)
            before = highest.value
            own = reduce(_maximum, score.unpack(), before)
            highest.value = now = self.qk.across_row(own, _maximum)
            # While every score is -inf, the weights are 0: a later tile may hold a key that counts.
            now = b.select(now.eq(-np.inf), 0, now)
            weights = self._exp(score - now, headroom(self.keys, self.dtype))
            correction = self._exp(before - now, 2.0 ** -FORMATS[self.dtype].lift)
            total.value = b.fma(total.value, correction, reduce(Value.__add__, weights.unpack()))
            yield weights, correction

    def _keys(self, first: Dim) -> tuple[list[Dim], Value]:
        """This thread's keys, and which of them exist. The last key stands in for the others."""
        own, count = self.qk.columns.indices, self.tiling.keys
        if self.keys % count == 0:
            return [first + key for key in own], b.constant(True, BOOL)
        # Within the tile, where 32 bits are enough.
        last = b.number(dims.minimum(self.keys - first, count) - 1).astype(_UINT32)
        distances = [dims.estimate(key - own[0]) for key in own]
        indices = b.number(own[0]).astype(_UINT32) + b.constant(distances, _UINT32, len(own))
        clamped = b.smaller(indices, last).astype(INT64).unpack()
        return [first + b.variable(key, count) for key in clamped], indices <= last

    def _masked(self, score: Value, query: Dim, keys: list[Dim]) -> Value:
        def read(tensor: Tensor) -> Value:
            positions = ((*self.batch, dims.minimum(query, self.queries - 1), key) for key in keys)
            return b.from_lanes([self.block.value(tensor, at[: tensor.rank]) for at in positions])

        if not self.keep.scalar:
            score = b.select(read(self.keep), score, self.op.fill)
        return score if self.bias.scalar == 0 else score + read(self.bias)

    def _exp(self, x: Value, scale: Value | float) -> Value:
        """`lifted_exp(x) * scale`. float16 needs neither factor, as its range is far narrower."""
        if self.anchor.dtype == FLOAT16:
            return nvvm.ex2(x * math.log2(math.e))
        if self.anchor.dtype in HALVES:
            return nvvm.ex2(b.fma(x, math.log2(math.e), FORMATS[self.dtype].lift)) * scale
        return lifted_exp(x) * scale

    def _times_values(
        self, weights: Accumulators, sums: Accumulators, next_tile: Dim, tiles: Dim
    ) -> Accumulators:
        """Add `weights @ v` to `sums`, and meanwhile fetch the next tile of keys."""
        mma, tiling = self.pv, self.tiling
        if isinstance(mma, TensorCoreMma):
            multiply = partial(mma.multiply_from_registers, weights)
        else:
            tile = SharedTile.new(self.block, self.dtype, tiling.queries, tiling.keys)
            self.qk.store(weights, tile)
            multiply = partial(mma.multiply, tile)
        _await_tiles()
        if self.slices == 1 and tiles != 1:
            with nvvm.below(next_tile, tiles) as number:
                self.k.fetch(self.block, self.k_tile, number * tiling.keys, 0)
        return multiply(self.v_tile, sums)

    def _finish(self, sums: Accumulators) -> None:
        rows = []
        for row, own in zip(sums, self.totals):
            total = self.qk.across_row(own.value, Value.__add__)
            nothing = has_no_weights(self.op, total, self.keys)
            rows.append(b.select(nothing, 0, row * (1 / total)))
        corner, shape = (self.first_query, self.first_feature), (self.queries, self.width)
        tile = self.pv.spill(rows, self.anchor.dtype)
        for query, feature, value in self.pv.sweep(tile, corner, shape):
            self.block.epilogue(self.anchor, (*self.batch, query, feature), value)


def _maximum(x: Value, y: Value) -> Value:
    """A maximum that ignores NaN, which shows in the weights anyway."""
    return b.apply("arith.maxnumf", x, y)


def _await_tiles() -> None:
    nvvm.commit_group()
    nvvm.wait_group(0)
    nvvm.barrier()
