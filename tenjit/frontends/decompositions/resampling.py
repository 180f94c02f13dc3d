"""Resampling: resizing along one axis, and sampling images at points that are data.

For a resize, a `Grid` holds the coordinates as exact fractions, so each tap of the filter is a view
of the input. Interpolation needs floats, and computes in the type that it is given.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from tenjit.dialect import Graph, Tensor, control, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.interpreter import static_value
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, INT64, DType, widened
from tenjit.frontends.decompositions import expect
from tenjit.frontends.decompositions.movement import clamp, remap

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
#: An interpolation filter: weight as a function of distance, in pieces for 0 to 1, 1 to 2, ...
Filter: TypeAlias = tuple[Callable[[Tensor], Tensor], ...]

LINEAR: Filter = (lambda d: 1 - d,)
#: The largest denominator of a scale. A position times that has to fit in 64 bits.
_FINEST = 1 << 30


def cubic(a: float = -0.75) -> Filter:
    """Keys's cubic convolution filter."""
    return (
        lambda d: (d * (a + 2) - (a + 3)) * d * d + 1,
        lambda d: (d - 1) * (d - 2) * (d - 2) * a,
    )


def neighbours(filter: Filter, past: Tensor) -> dict[int, Tensor]:
    """The weights of the elements around a point that lies `past` beyond an element, by offset."""
    behind = {-n: piece(past + n if n else past) for n, piece in enumerate(filter)}
    ahead = {n: piece(n - past) for n, piece in enumerate(filter, 1)}
    return dict(sorted((behind | ahead).items()))


@dataclass(frozen=True)
class Scale:
    """How an axis is resized: to `length` elements, by the exact factor `up / down`. The length is
    rounded, so the factor cannot be recovered from it."""

    length: Dim
    up: Dim
    down: Dim


@dataclass(frozen=True)
class Grid:
    """Where a resize samples: element `i` of `length` comes from `(i * step + offset) / unit`."""

    length: Dim
    step: Dim
    offset: Dim
    unit: Dim

    def points(self, graph: Graph) -> Tensor:
        """The positions in the input, in float64."""
        return (fn.iota(graph, self.length) * self.step + self.offset).astype(FLOAT64) / self.unit

    def is_identity(self, graph: Graph, size: Dim) -> Tensor | None:
        """Whether it samples each of `size` elements where that lies. None if it never does."""
        gaps = [self.length - size, self.offset, (self.step - self.unit) * (size - 1)]
        is_rescaled = dims.exact_quotient(self.length, size) not in (1, None)
        if is_rescaled or any(isinstance(gap, int) and gap for gap in gaps):
            return None
        return fn.reduce(fn.sizes(graph, gaps).equal(0), "min", [0])


def scaled_length(graph: Graph, size: Dim, factor: float, dtype: DType) -> Dim:
    """`int(size * factor)`, multiplied in `dtype`. Where that may round, no formula gives the same
    for all sizes, and the length is data-dependent."""
    length = (fn.sizes(graph, [size]).astype(dtype) * factor).astype(INT64)
    if (known := static_value(length)) is not None:
        return known.item()
    return control.bind_sizes(length, "a resized length cannot be negative")[0]


def by_factor(length: Dim, factor: float) -> Scale:
    expect(_FINEST**-1 < factor < math.inf, f"positive scales, got {factor}")
    # The float32 nearest to 0.7 is a little less, yet it stands for seven tenths.
    simple, fine = (Fraction(factor).limit_denominator(most) for most in (1000, _FINEST))
    return Scale(length, *(simple if np.float32(simple) == factor else fine).as_integer_ratio())


def to_length(size: Dim, length: Dim) -> Scale:
    return Scale(length, length, size)


def grid(size: Dim, scale: Scale, transformation: Transformation) -> Grid:
    """The grid that resizes an axis of `size` elements by ONNX's coordinate `transformation`."""
    length, up, down = scale.length, scale.up, scale.down
    if isinstance(factor := dims.exact_quotient(up, down), int):
        up, down = factor, 1
    match transformation:
        case "asymmetric":
            return Grid(length, down, 0, up)
        case "align_corners":
            return Grid(length, size - 1, 0, dims.maximum(length - 1, 1))
        case "half_pixel":
            return Grid(length, 2 * down, down - up, 2 * up)
        case "pytorch_half_pixel":
            return Grid(length, 2 * down, (down - up) * dims.is_negative(1 - length), 2 * up)
        case "half_pixel_symmetric":
            return Grid(length, 2 * down, down - up + size * up - length * down, 2 * up)
        case "tf_half_pixel_for_nn":
            return Grid(length, 2 * down, down, 2 * up)


def _tap(x: Tensor, axis: int, grid: Grid, shift: Dim) -> Tensor:
    """A view of the element at or before each point of `grid`, moved by `shift / grid.unit`."""

    def source(i: Dim) -> Dim:
        return clamp(dims.floordiv(i * grid.step + grid.offset + shift, grid.unit), x.shape[axis])

    return remap(x, axis, grid.length, source)


def nearest(x: Tensor, axis: int, grid: Grid, rounding: Rounding) -> Tensor:
    shifts = {
        "floor": 0,
        "ceil": grid.unit - 1,
        "round_prefer_ceil": grid.unit // 2,
        "round_prefer_floor": (grid.unit - 1) // 2,
    }
    return _tap(x, axis, grid, shifts[rounding])


def interpolate(
    x: Tensor, axis: int, grid: Grid, filter: Filter, inside_only: bool = False
) -> Tensor:
    """Filter `x` at the points of `grid`. Taps outside the axis read its edge. With `inside_only`
    they are dropped instead, and the other weights are normalised."""
    points = fn.iota(x.graph, grid.length) * grid.step + grid.offset
    past = fn.modulo(points, points.like(grid.unit))
    weights = neighbours(filter, past.astype(x.dtype) / grid.unit)
    if inside_only:
        cell = (points - past) / grid.unit
        inside = {n: (cell + n >= 0) & (cell + n < x.shape[axis]) for n in weights}
        weights = {n: fn.where(inside[n], weight, 0) for n, weight in weights.items()}
        total = reduce(operator.add, weights.values())
        weights = {n: weight / total for n, weight in weights.items()}
    terms = (
        _tap(x, axis, grid, n * grid.unit) * weight.unsqueeze(*range(1, x.rank - axis))
        for n, weight in weights.items()
    )
    filtered, is_same = reduce(operator.add, terms), grid.is_identity(x.graph, x.shape[axis])
    # The axis may be the batch, where a weight of 0 would bring in the next image's NaN.
    return filtered if is_same is None else fn.where(is_same, _tap(x, axis, grid, 0), filtered)


def take_clamped(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The elements at `indices`, whole numbers of any type that are first clamped to the axis."""
    inside = fn.minimum(fn.maximum(indices.astype(INT64), 0), x.shape[axis] - 1)
    return fn.take(x, inside, axis)


def interpolate_at(
    x: Tensor,
    axis: int,
    points: Tensor,
    filter: Filter,
    inside_only: bool = False,
    antialias: Scale | None = None,
) -> Tensor:
    """`interpolate` at an arbitrary vector of points, by gathers instead of views. If `antialias`
    shrinks the axis, the filter is widened by the same factor."""
    up, down = (antialias.up, antialias.down) if antialias else (1, 1)
    down = dims.maximum(up, down)
    radius = dims.ceildiv(len(filter) * down, dims.maximum(up, 1))
    points = points.unsqueeze(1)
    indices = fn.floor(points) + (fn.iota(x.graph, 2 * radius) + (1 - radius)).astype(points.dtype)
    distance = abs(indices - points) * up / down
    weights = distance.like(0)
    for n, piece in reversed(list(enumerate(filter, 1))):
        weights = fn.where(distance < n, piece(distance), weights)
    if inside_only:
        weights = fn.where((indices >= 0) & (indices < x.shape[axis]), weights, 0)
    weights = (weights / fn.reduce(weights, "sum", [1], keepdims=True)).astype(x.dtype)
    weights = weights.unsqueeze(*range(2, x.rank + 1 - axis))
    # The taps reach past the filter, and a NaN out there must not count.
    terms = fn.where(weights.equal(0), 0, take_clamped(x, axis, indices)) * weights
    return fn.reduce(terms, "sum", [axis + 1])


# Sampling at points that are data


SampleMode: TypeAlias = Literal["nearest", "linear", "cubic"]
SamplePadding: TypeAlias = Literal["zeros", "border", "reflection"]


def grid_sample(
    x: Tensor, grid: Tensor, mode: SampleMode, padding: SamplePadding, align_corners: bool
) -> Tensor:
    """Sample the channels-first `x` at `grid`, whose last axis holds x, y, ... from -1 to 1."""
    expect(x.rank == grid.rank > 2, f"images and a grid of one rank, got {x.type} and {grid.type}")
    message = f"the grid {grid.type} does not fit {x.type}"
    grid = grid.with_shape([x.shape[0], *grid.shape[1:-1], x.rank - 2], message)
    grid = grid.astype(FLOAT64 if FLOAT64 in (x.dtype, grid.dtype) else FLOAT32)
    points = []
    for n, size in enumerate(x.shape[2:], 1):
        shifted = grid.narrow(-1, x.rank - 2 - n, 1).squeeze(-1) + 1
        points.append(shifted / 2 * (size - 1) if align_corners else shifted / 2 * size - 0.5)
    pixels = x.move_axis(1, -1)
    if mode != "nearest":
        pixels = pixels.astype(widened(x.dtype) if x.dtype in FLOATS else FLOAT64)
    terms = corners(pixels, [fn.positions(points[0], 0)], points, mode, padding, align_corners)
    return reduce(operator.add, terms).move_axis(-1, 1).astype(x.dtype)


def corners(
    x: Tensor,
    leading: Sequence[Tensor],
    points: Sequence[Tensor],
    mode: SampleMode = "linear",
    padding: SamplePadding = "zeros",
    align_corners: bool = False,
) -> list[Tensor]:
    """The weighted neighbours whose sum interpolates `x[*leading, *points, :]`.

    `points` are floats that count in pixels. They broadcast with the integer indices `leading`.
    With `align_corners`, "reflection" mirrors at the centres of the outer pixels.
    """
    space = x.shape[len(leading) : -1]
    taps = [_taps(point, n, mode, padding, align_corners) for point, n in zip(points, space)]
    terms = []
    for corner in itertools.product(*taps):
        cells, weights = zip(*corner)
        inside = [(cell >= 0) & (cell < size) for cell, size in zip(cells, space)]
        indices = [fn.where(ok, cell, 0).astype(INT64) for ok, cell in zip(inside, cells)]
        pixel = fn.take_nd(x, [*leading, *indices])
        pixel = fn.where(reduce(operator.and_, inside).unsqueeze(-1), pixel, 0)
        weight = reduce(operator.mul, weights).astype(x.dtype).unsqueeze(-1)
        terms.append(pixel if mode == "nearest" else pixel * weight)
    return terms


def _taps(
    point: Tensor, size: Dim, mode: SampleMode, padding: SamplePadding, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The whole positions that a point reads along one axis, each with its weight."""
    if mode != "cubic":
        point = _bounded(point, size, padding, align_corners)
    if mode == "nearest":
        return [(elementwise(ops.Round(), point), point.like(1))]
    cell = fn.floor(point)
    if mode == "linear":
        return [(cell + n, weight) for n, weight in neighbours(LINEAR, point - cell).items()]
    weights = neighbours(cubic(), point - cell).items()
    return [(_bounded(cell + n, size, padding, align_corners), weight) for n, weight in weights]


def _bounded(point: Tensor, size: Dim, padding: SamplePadding, align_corners: bool) -> Tensor:
    """Bring a point that is outside an axis back into it, unless the padding is "zeros"."""
    if padding == "reflection":
        low, span = (0.0, dims.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        along = fn.rem(abs(point - low), 2 * span)
        point = fn.minimum(along, 2 * span - along) + low
    # As PyTorch documents, a NaN stands for the start of the axis.
    return point if padding == "zeros" else fn.minimum(fn.where(point > 0, point, 0), size - 1)
