"""Primitives that combine many elements into one. Halves accumulate in float32."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, Literal

import numpy as np

from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.ops.elementwise import Add, Binary, Max, Min, Mul
from tenjit.dialect.tj import Flag, Op
from tenjit.dialect.types import (
    BFLOAT16,
    BOOL,
    COMPLEXES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT8,
    INT16,
    INT32,
    INT64,
    NUMBERS,
    UINT8,
    UNSIGNED,
    Array,
    DType,
    TensorType,
    widen,
    widened,
)

Kind = Literal["sum", "prod", "max", "min"]
_COMBINERS: dict[str, Binary] = {"sum": Add(), "prod": Mul(), "max": Max(), "min": Min()}


def _product_type(op: "Matmul | Conv", x: TensorType, w: TensorType) -> DType:
    """The element type of a product's result."""
    if op.scaled:
        words = isinstance(depth := w.shape[-2], int) and depth > 4 and depth % 4 == 0
        fits = op.narrow and (x.dtype, w.dtype) == (UINT8, INT8) and x.shape[-1] == depth
        op.check(fits and words, "scaled rows of whole words, by int8", x, w)
        return FLOAT32
    if op.narrow and x.dtype in (UINT8, INT16) and w.dtype == INT8:
        return INT32
    if op.narrow and x.dtype == w.dtype == BFLOAT16:
        return FLOAT32
    if op.narrow and {x.dtype, w.dtype} in ({FLOAT32, half} for half in HALVES):
        return FLOAT32
    is_number = x.dtype in NUMBERS or x.dtype in COMPLEXES
    op.check(x.dtype == w.dtype and is_number, "one type of number", x, w)
    return x.dtype


def _factors(op: "Matmul | Conv", x: Array, w: Array) -> list[Array]:
    if op.scaled:
        scales = np.ascontiguousarray(x[..., -4:]).view(FLOAT32).astype(FLOAT64)
        offsets = np.ascontiguousarray(w[..., -4:, :].swapaxes(-1, -2)).view(INT32).swapaxes(-1, -2)
        rows = np.concatenate([x[..., :-4] * scales, scales], -1)
        return [rows, np.concatenate([w[..., :-4, :], offsets], -2, dtype=FLOAT64)]
    dtype = _product_type(op, TensorType(x.shape, x.dtype), TensorType(w.shape, w.dtype))
    return [factor.astype(widened(dtype), copy=False) for factor in (x, w)]


class Combining(Op, abstract=True):
    """An op that combines elements by a sum, a product, a maximum or a minimum."""

    kind: Kind

    @property
    def combiner(self) -> Binary:
        return _COMBINERS[self.kind]

    def neutral(self, dtype: DType) -> float:
        """The identity element, which is the result for no elements."""
        if self.kind in ("sum", "prod"):
            return int(self.kind == "prod")
        if dtype in FLOATS or dtype in COMPLEXES:
            return -np.inf if self.kind == "max" else np.inf
        low, high = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low if self.kind == "max" else high


class Reduce(Combining):
    """Combine the elements along `axes`, which the result lacks."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        ordered = tuple(axis for axis in range(x.rank) if axis in self.axes)
        self.check(self.axes and self.axes == ordered, "distinct, ascending axes", x)
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)
        return TensorType(shape, self.combiner.infer(x, x).dtype)

    def result_position(self, shape: Shape) -> indexing.Position:
        """The index map from an operand of `shape` to the result."""
        return tuple(i for axis, i in enumerate(indexing.identity(shape)) if axis not in self.axes)

    def evaluate(self, x: Array) -> Array:
        initial = self.neutral(x.dtype)
        return self.combiner.function.reduce(widen(x), self.axes, widened(x.dtype), initial=initial)


class Scan(Combining):
    """Combine each element with those before it along `axis`."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        self.check(0 <= self.axis < x.rank, f"an axis {self.axis}", x)
        return self.combiner.infer(x, x)

    def evaluate(self, x: Array) -> Array:
        return self.combiner.function.accumulate(widen(x), self.axis, widened(x.dtype))


class Scatter(Op):
    """The matrix `x`, with each row of `updates` stored at, or combined into, the row at its index.

    Updates of the same row are applied in order.
    """

    kind: Literal["set", Kind]
    #: A promise that no index is repeated, so that the updates need no order.
    distinct: bool = False
    operands = ("x", "indices", "updates")

    @property
    def combiner(self) -> Binary | None:
        return _COMBINERS.get(self.kind)

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        self.check(indices.rank == 1 and indices.dtype == INT64, "a vector of int64", indices)
        fits = x.rank == 2 and updates == TensorType((*indices.shape, x.shape[1]), x.dtype)
        self.check(fits, "a row of the matrix for each index", x, indices, updates)
        if self.kind == "prod":
            self.check_real(x)
        return self.combiner.infer(x, x) if self.combiner else x

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result, combiner = np.array(x), self.combiner
        # NumPy promises no order for repeated indices, so those go one at a time.
        for index, row in [(indices, updates)] if self.distinct else zip(indices, updates):
            result[index] = combiner.evaluate(result[index], row) if combiner else row
        return result


class Argsort(Op):
    """The indices of the `count` least keys of each row, least first. The sort is stable."""

    count: Dim
    operands = ("keys",)
    derivatives = ()

    def infer(self, keys: TensorType) -> TensorType:
        self.check(keys.rank == 2 and keys.dtype in UNSIGNED, "a matrix of unsigned integers", keys)
        too_many = dims.is_nonnegative(self.count - keys.shape[1] - 1)
        self.check(not too_many, f"rows of at least {self.count} keys", keys)
        return TensorType((keys.shape[0], self.count), INT64)

    def evaluate(self, keys: Array) -> Array:
        return np.argsort(keys, kind="stable")[:, : dims.estimate(self.count)]


class Matmul(Op):
    """`a @ b`. Either the leading axes of the two are equal, or `b` is one matrix.

    The operands have one type, unless a pass has set `narrow`. Then they may be narrower than the
    accumulator: a half with a float32, two of bfloat16, or uint8 or int16 by int8 for an int32
    result.

    With `scaled` too, the last four bytes of a row of `a` are a float32 scale, and those of a
    column of `b` an int32 offset. The result is `(sum + offset) * scale`, in float32.

    With `upper`, which only a pass sets too, the elements below the diagonal are 0.
    """

    narrow: Flag = False
    scaled: Flag = False
    upper: Flag = False
    operands = ("a", "b")

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        dtype = _product_type(self, a, b)
        self.check(min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2], "matrices", a, b)
        self.check(b.shape[:-2] in ((), a.shape[:-2]), "equal leading axes", a, b)
        self.check(not self.upper or a.rank == b.rank, "equal ranks for a triangle", a, b)
        return TensorType((*a.shape[:-1], b.shape[-1]), dtype)

    def evaluate(self, a: Array, b: Array) -> Array:
        product = np.matmul(*_factors(self, a, b))
        return np.triu(product) if self.upper else product


class Sliding(Op, abstract=True):
    """Slides a window over the middle axes of `x`, which is `[batch, *space, channels]`."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pad_before: tuple[Dim, ...]
    pad_after: tuple[Dim, ...]

    def slack(self, space: Shape, window: Shape) -> Shape:
        """How far the window can move along each axis; negative where it does not fit."""
        return tuple(
            size + before + after - (extent - 1) * dilation - 1
            for size, extent, dilation, before, after in zip(
                space, window, self.dilations, self.pad_before, self.pad_after
            )
        )

    def result_space(self, x: TensorType, window: Shape) -> Shape:
        """The spatial sizes of the result."""
        lists = (window, self.strides, self.dilations, self.pad_before, self.pad_after)
        self.check(set(map(len, lists)) == {x.rank - 2}, "an entry for each spatial axis", x)
        self.check(min(self.strides + self.dilations, default=0) > 0, "positive steps")
        slack = self.slack(x.shape[1:-1], window)
        return tuple(dims.maximum(n // stride + 1, 0) for n, stride in zip(slack, self.strides))

    def taps(self, x: Array, window: Any, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each position in the window, that position and the elements that pass under it."""
        padding: Any = [(0, 0), *zip(self.pad_before, self.pad_after), (0, 0)]
        padded = np.pad(widen(x), padding, constant_values=np.array(fill, widened(x.dtype)))
        space = self.result_space(TensorType(x.shape, x.dtype), window)
        for tap in np.ndindex(window):
            cuts = (
                slice(offset * dilation, offset * dilation + count * step, step)
                for offset, dilation, count, step in zip(tap, self.dilations, space, self.strides)
            )
            yield tap, padded[:, *cuts]


class Conv(Sliding):
    """Correlate zero-padded `x` with `w`, which is `[*window, channels / groups, filters]`.

    `narrow` and `scaled` are as for `matmul`. Each pixel has a scale, and each tap its offsets.
    """

    groups: int
    narrow: Flag = False
    scaled: Flag = False
    operands = ("x", "w")

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        dtype = _product_type(self, x, w)
        self.check_real(x)
        self.check(x.rank == w.rank > 2 and self.groups > 0, "one rank and some groups", x, w)
        self.check(all(isinstance(size, int) and size for size in w.shape), "a fixed filter", w)
        fits = x.shape[-1] == w.shape[-2] * self.groups and w.shape[-1] % self.groups == 0
        self.check(fits, f"channels that fit {self.groups} group(s)", x, w)
        return TensorType((x.shape[0], *self.result_space(x, w.shape[:-2]), w.shape[-1]), dtype)

    def evaluate(self, x: Array, w: Array) -> Array:
        x, w = _factors(self, x, w)
        filters = w.reshape(*w.shape[:-1], self.groups, -1)
        grouped = (
            (under.reshape(*under.shape[:-1], self.groups, w.shape[-2]), filters[tap])
            for tap, under in self.taps(x, w.shape[:-2], 0)
        )
        products = (np.einsum("...gc,cgf->...gf", *pair, optimize=True) for pair in grouped)
        result = reduce(np.add, products)
        return result.reshape(*result.shape[:-2], w.shape[-1])


class Pool(Sliding, Combining):
    """Combine the elements under a window. Padding is ignored."""

    window: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        self.check_real(x)
        self.check(min(self.window, default=0) > 0, "a window that is not empty")
        shape = (x.shape[0], *self.result_space(x, self.window), x.shape[-1])
        return TensorType(shape, self.combiner.infer(x, x).dtype)

    def evaluate(self, x: Array) -> Array:
        taps = self.taps(x, self.window, self.neutral(x.dtype))
        return reduce(self.combiner.function, (under for _, under in taps))
