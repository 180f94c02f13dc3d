"""Sampling images at points that are data."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypeAlias

from tenjit.dialect import Tensor, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, INT64, widened
from tenjit.frontends.decompositions.checks import expect
from tenjit.frontends.decompositions.resize import LINEAR, cubic, neighbours

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]


def _bounded(point: Tensor, size: Dim, padding: Padding, align_corners: bool) -> Tensor:
    if padding == "reflection":
        low, span = (0.0, dims.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        along = fn.rem(abs(point - low), 2 * span)
        point = fn.minimum(along, 2 * span - along) + low
    return point if padding == "zeros" else fn.minimum(fn.maximum(point, 0), size - 1)


def _taps(
    point: Tensor, size: Dim, mode: Mode, padding: Padding, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The whole positions that a point draws on along one axis, each with its weight."""
    if mode != "cubic":
        point = _bounded(point, size, padding, align_corners)
    if mode == "nearest":
        return [(elementwise(ops.Round(), point), point.like(1))]
    cell = fn.floor(point)
    if mode == "linear":
        return [(cell + n, weight) for n, weight in neighbours(LINEAR, point - cell).items()]
    weights = neighbours(cubic(), point - cell).items()
    return [(_bounded(cell + n, size, padding, align_corners), weight) for n, weight in weights]


def corners(
    x: Tensor,
    leading: Sequence[Tensor],
    points: Sequence[Tensor],
    mode: Mode = "linear",
    padding: Padding = "zeros",
    align_corners: bool = False,
) -> list[Tensor]:
    """The terms of `x[*leading, *points, :]`, where `points` are floats that count in pixels.

    All of them broadcast. With `align_corners`, "reflection" mirrors in the outer pixels.
    """
    space = x.shape[len(leading) : -1]
    taps = [_taps(point, n, mode, padding, align_corners) for point, n in zip(points, space)]
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        inside = [(place >= 0) & (place < size) for place, size in zip(places, space)]
        indices = [fn.where(ok, place, 0).astype(INT64) for ok, place in zip(inside, places)]
        pixel = fn.take_nd(x, [*leading, *indices])
        pixel = fn.where(reduce(operator.and_, inside).unsqueeze(-1), pixel, 0)
        weight = reduce(operator.mul, weights).astype(x.dtype).unsqueeze(-1)
        terms.append(pixel if mode == "nearest" else pixel * weight)
    return terms


def grid_sample(
    x: Tensor, grid: Tensor, mode: Mode, padding: Padding, align_corners: bool
) -> Tensor:
    """Channels-first `x` at `grid`, whose last axis holds x, y, ... from -1 to 1."""
    expect(x.rank == grid.rank > 2, f"images and a grid of one rank, got {x.type} and {grid.type}")
    message = f"the grid {grid.type} does not fit {x.type}"
    grid = grid.with_shape([x.shape[0], *grid.shape[1:-1], x.rank - 2], message)
    grid = grid.astype(FLOAT64 if FLOAT64 in (x.dtype, grid.dtype) else FLOAT32)
    points = []
    for n, size in enumerate(x.shape[2:], 1):
        shifted = grid.narrow(-1, x.rank - 2 - n, 1).squeeze(-1) + 1
        points.append(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    pixels = x.move_axis(1, -1)
    if mode != "nearest":
        pixels = pixels.astype(widened(x.dtype) if x.dtype in FLOATS else FLOAT64)
    terms = corners(pixels, [fn.positions(points[0], 0)], points, mode, padding, align_corners)
    return reduce(operator.add, terms).move_axis(-1, 1).astype(x.dtype)
