"""What both devices' attention kernels share: the online softmax, and split-key decoding."""

import ml_dtypes
import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.elements import Elements
from tenjit.codegen.loops import Span
from tenjit.codegen.math import exp_nonpositive
from tenjit.codegen.math.floats import FORMATS, from_exponent
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.composites import Attending, Attention
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import DType, widened

FEW_QUERIES = 8
#: Offsets in a record of `SplitKeys`. The values start where vectors are aligned.
HIGHEST, TOTAL, VALUES = 0, 1, 16


def visible_keys(elements: Elements, anchor: Tensor, batch: Position, queries: Span) -> Dim:
    """How many keys, from the first, these queries must visit. The mask hides the rest."""
    _, k, _, _, _, *limits = anchor.operands
    if not limits or not limits[0].rank:
        return k.shape[-2]
    most = b.Alloca(b.number(0))
    for query in queries.each():
        most.value = b.larger(elements.value(limits[0], (*batch, query)), most.value)
    return b.variable(most.value, k.shape[-2] + 1)


def split_scale(op: Attending) -> tuple[float, float]:
    """The scale as a factor of the queries and one of their dot products with the keys.

    It goes where it cannot make a value overflow whose score is finite.
    """
    return (op.scale, 1) if abs(op.scale) <= 1 else (1, op.scale)


def scale_query(x: Value, scale: float, stored: DType) -> Value:
    """`x * scale`, kept from underflowing to a 0 of type `stored`: an infinite key would make NaN
    of that, where the source's score is infinite."""
    if abs(scale) in (0, 1):
        return x * scale
    least = b.constant(float(ml_dtypes.finfo(stored).smallest_subnormal), x.dtype).splat(x.lanes)
    vanishes = (abs(x * scale) < least) & x.ne(0)
    return b.select(vanishes, b.select(x > 0 if scale > 0 else x < 0, least, -least), x * scale)


def rescale(before: Value, highest: Value) -> tuple[Value, Value]:
    """One step of the online softmax, where the maximum score grows from `before` to `highest`.
    Returns what to subtract from the new scores, and the factor that rescales the earlier sums."""
    # While every score is -inf, the weights are 0: a later key may count.
    shift = b.select(highest.eq(-np.inf), 0, highest)
    return shift, exp_nonpositive(before - shift)


def headroom(keys: Dim, dtype: DType) -> Value:
    """A power of two that brings the sum of so many weights from `lifted_exp` below 1. The weighted
    sum of values then cannot overflow before it is divided by the total weight."""
    form = FORMATS[dtype]
    if isinstance(keys, int):
        return b.constant(2.0 ** -(form.lift + keys.bit_length()), dtype)
    exponent = b.larger(b.number(keys), 1).astype(dtype).bitcast(form.integer) >> form.fraction_bits
    return from_exponent(2 * form.bias - 1 - form.lift - exponent, dtype)


def has_no_weights(op: Attending, total: Value, keys: Dim) -> Value:
    """Whether a query's result is 0. A sum of 0 or NaN means that any weights it has are NaN."""
    return ~(total > 0) if op.zero_nans else b.number(keys).eq(0).splat(total.lanes)


class SplitKeys:
    """Attention with few queries, split along the keys (flash-decoding).

    A step of decoding has too few queries to fill lanes or cores. So the keys are cut into *parts*.
    Each part writes a *record* of its maximum score, its sum of weights and its weighted values to
    scratch memory, and a second launch joins the records.
    """

    def __init__(self, anchor: Tensor, lanes: int, chunk: int, wanted_tasks: int) -> None:
        """It suits heads that are a multiple of `lanes`. A part is a multiple of `chunk` keys."""
        assert isinstance(anchor.op, Attention)
        self.anchor, self.op, self.dtype = anchor, anchor.op, widened(anchor.dtype)
        self.q, self.k, self.v, self.keep, self.bias = anchor.operands[:5]
        self.batch, (self.queries, self.width) = anchor.shape[:-2], anchor.shape[-2:]
        self.keys, self.depth, self.chunk = *self.k.shape[-2:], chunk
        fits = all(isinstance(n, int) and n and n % lanes == 0 for n in (self.depth, self.width))
        #: 1 where the call uses this schedule, else 0. With as many keys as queries, both are few,
        #: and splitting gains little.
        self.chosen: Dim = 0
        if fits and self.keys != self.queries:
            self.chosen = dims.is_negative(self.queries - FEW_QUERIES - 1)
        wanted = -(-wanted_tasks // max(dims.estimate(dims.product(self.batch), size=1), 1))
        self.parts = dims.maximum(dims.minimum(wanted, dims.ceildiv(self.keys, chunk)), 1)
        self.record_shape = (*self.batch, dims.minimum(self.queries, FEW_QUERIES), self.parts)
        self.scratch_size = dims.product(self.record_shape) * (VALUES + self.width)

    def record(self, scratch: Pointer, batch: Position, query: Dim, part: Dim) -> Pointer:
        number = indexing.ravel((*batch, query, part), self.record_shape)
        return scratch + number * (VALUES + self.width)

    def _length(self, count: Dim) -> Dim:
        chunks = dims.maximum(dims.ceildiv(count, self.parts * self.chunk), 1)
        return b.named(chunks * self.chunk, self.keys + self.chunk + 1)

    def span(self, count: Dim, part: Dim) -> Span:
        """The keys of one part, out of the first `count`. The last few parts may be empty."""
        start, stop = (dims.minimum(n * self._length(count), count) for n in (part, part + 1))
        return Span(b.named(start, self.keys + 1), b.named(stop, self.keys + 1), self.keys)

    def used_parts(self, count: Dim) -> Span:
        """The parts that have any of the first `count` keys."""
        return Span(0, dims.ceildiv(count, self._length(count)), self.parts)

    def query(self, elements: Elements, at: Position) -> Value:
        """An element of `q`, with its part of the scale."""
        return scale_query(elements.value(self.q, at), split_scale(self.op)[0], self.dtype)

    def masked(self, elements: Elements, dot: Value, at: Position) -> Value:
        """The score for a dot product of a `query` and a key: scaled, masked and biased."""
        score = dot * split_scale(self.op)[1]
        if not self.keep.scalar:
            keep = elements.value(self.keep, at[: self.keep.rank])
            score = b.select(keep.splat(score.lanes), score, self.op.fill)
        if self.bias.scalar != 0:
            score += elements.value(self.bias, at[: self.bias.rank])
        return score

    def join(
        self,
        elements: Elements,
        scratch: Pointer,
        count: Dim,
        batch: Position,
        query: Dim,
        feature: Dim,
    ) -> None:
        """Combine the records of the non-empty parts into one result, and store it."""
        used = self.used_parts(count)
        highest = b.Alloca(b.constant(-np.inf, self.dtype))
        for part in used.each():
            record = self.record(scratch, batch, query, part)
            highest.value = b.larger(record[HIGHEST], highest.value)
        total = b.Alloca(b.constant(0, self.dtype))
        value = b.Alloca(b.constant(0, self.dtype, b.lane_count(feature)))
        for part in used.each():
            record = self.record(scratch, batch, query, part)
            factor = rescale(record[HIGHEST], highest.value)[1]
            total.value = b.fma(record[TOTAL], factor, total.value)
            value.value = b.fma(record[VALUES + feature], factor, value.value)
        nothing = has_no_weights(self.op, total.value, self.keys)
        result = b.select(nothing, 0, value.value * (1 / total.value))
        elements.epilogue(self.anchor, (*batch, query, feature), result)
