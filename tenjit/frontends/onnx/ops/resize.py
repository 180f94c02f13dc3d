"""Resize, one axis at a time. Coordinates are exact fractions, so each tap is a view."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOATS, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.onnx.ops.indexing import clamp, listed_axes, remap
from tenjit.frontends.onnx.registry import Floats, Ints, Sizes, expect, onnx_op

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]


@dataclass(frozen=True)
class _Scale:
    """An axis gets `length` elements. It grows by `up / down`, which rounding may have lost."""

    length: Dim
    up: Dim
    down: Dim


@dataclass(frozen=True)
class _Grid:
    """Position `i` of `length` lies at `(i * step + offset) / unit` in the input."""

    length: Dim
    step: Dim
    offset: Dim
    unit: Dim


def _by_factor(size: Dim, factor: float) -> _Scale:
    expect(0 < factor < math.inf, f"positive scales, got {factor}")
    # The float32 nearest to 0.7 is a little less, yet ten elements are meant to become seven.
    simple = Fraction(factor).limit_denominator(1000)
    up, down = (simple if np.float32(simple) == factor else Fraction(factor)).as_integer_ratio()
    return _Scale(size * up // down, up, down)


def _to_sizes(old: Sizes, new: Sizes, policy: Policy) -> list[_Scale]:
    if policy == "stretch":
        return [_Scale(length, length, size) for size, length in zip(old, new)]
    if dims.variables(*old, *new) or 0 in old:
        raise UnsupportedError(f"keep_aspect_ratio_policy needs fixed sizes, got {old} and {new}")
    ratios = (Fraction(dims.estimate(b), dims.estimate(a)) for a, b in zip(old, new))
    up, down = (min(ratios) if policy == "not_larger" else max(ratios)).as_integer_ratio()
    return [_Scale((2 * size * up + down) // (2 * down), up, down) for size in old]


def _grid(size: Dim, scale: _Scale, transformation: Transformation) -> _Grid:
    length, up, down = scale.length, scale.up, scale.down
    if isinstance(factor := dims.exact_quotient(up, down), int):
        up, down = factor, 1
    match transformation:
        case "asymmetric":
            return _Grid(length, down, 0, up)
        case "align_corners":
            return _Grid(length, size - 1, 0, dims.maximum(length - 1, 1))
        case "half_pixel":
            return _Grid(length, 2 * down, down - up, 2 * up)
        case "pytorch_half_pixel":
            return _Grid(length, 2 * down, (down - up) * dims.is_negative(1 - length), 2 * up)
        case "half_pixel_symmetric":
            return _Grid(length, 2 * down, down - up + size * up - length * down, 2 * up)
        case "tf_half_pixel_for_nn":
            return _Grid(length, 2 * down, down, 2 * up)


def _tap(x: Tensor, axis: int, grid: _Grid, shift: Dim) -> Tensor:
    """The element at or before each of the grid's points, once moved by `shift / unit`."""

    def source(i: Dim) -> Dim:
        return clamp(dims.floordiv(i * grid.step + grid.offset + shift, grid.unit), x.shape[axis])

    return remap(x, axis, grid.length, source)


def _nearest(x: Tensor, axis: int, grid: _Grid, rounding: Rounding) -> Tensor:
    shifts = {
        "floor": 0,
        "ceil": grid.unit - 1,
        "round_prefer_ceil": grid.unit // 2,
        "round_prefer_floor": (grid.unit - 1) // 2,
    }
    return _tap(x, axis, grid, shifts[rounding])


#: From how far a point lies past an element, the weight of each neighbour of that element.
Kernel: TypeAlias = Callable[[Tensor], dict[int, Tensor]]


def _linear(t: Tensor) -> dict[int, Tensor]:
    return {0: 1 - t, 1: t}


def _cubic(a: float) -> Kernel:
    def near(d: Tensor) -> Tensor:
        return (d * (a + 2) - (a + 3)) * d * d + 1

    def far(d: Tensor) -> Tensor:
        return (d - 1) * (d - 2) * (d - 2) * a

    return lambda t: {-1: far(1 + t), 0: near(t), 1: near(1 - t), 2: far(2 - t)}


def _interpolate(x: Tensor, axis: int, grid: _Grid, kernel: Kernel, inside_only: bool) -> Tensor:
    points = fn.iota(x.graph, grid.length) * grid.step + grid.offset
    past = fn.modulo(points, points.like(grid.unit))
    weights = kernel(past.astype(x.dtype) / grid.unit)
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
    return reduce(operator.add, terms)


@onnx_op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,  # This and `extrapolation_value` serve only tf_crop_and_resize.
    scales: Floats = (),
    sizes: Sizes = (),
    *,
    antialias: Literal[0] = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    axes, dtype = listed_axes(x, axes), x.dtype
    expect(not (scales and sizes), "either 'scales' or 'sizes', not both")
    expect(len(scales or sizes) == len(axes), f"{len(axes)} scales or sizes: {scales or sizes}")
    if mode != "nearest" and dtype not in FLOATS:
        raise UnsupportedError(f"{mode} interpolation needs floats, got {x.type}")
    for size in sizes:
        x.graph.require_at_most(0, size, f"cannot resize to {sizes}")
    old = [x.shape[axis] for axis in axes]
    changes = [*map(_by_factor, old, scales)] or _to_sizes(old, sizes, keep_aspect_ratio_policy)
    for axis, size, scale in zip(axes, old, changes):
        if scale.up == scale.down:
            continue
        grid = _grid(size, scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = _nearest(x, axis, grid, nearest_mode)
        else:
            kernel = _linear if mode == "linear" else _cubic(cubic_coeff_a)
            x = _interpolate(x.astype(widened(dtype)), axis, grid, kernel, exclude_outside)
    return x.astype(dtype)


@onnx_op("Resize", "Upsample")
def upsample(
    x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    """Opset 10 does not say how to round. This is what ONNX Runtime does."""
    expect(len(scales) == x.rank, f"a scale for each axis of {x.type}, got {scales}")
    for axis, scale in enumerate(scales):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x
