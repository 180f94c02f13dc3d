"""Ops that resample an image: Resize and Upsample, one axis at a time, and sampling grids."""

from fractions import Fraction
from typing import Literal, TypeAlias

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, widened
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.decompositions import resampling
from tenjit.frontends.decompositions.resampling import Rounding, Scale, Transformation
from tenjit.frontends.onnx.ops.indexing import listed_axes
from tenjit.frontends.onnx.registry import Floats, Ints, Sizes, expect, onnx_op

Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]


def _to_sizes(old: Sizes, new: Sizes, policy: Policy) -> list[Scale]:
    """The scale of each axis, for a Resize that is given `sizes`."""
    if policy == "stretch":
        return [resampling.to_length(size, length) for size, length in zip(old, new)]
    if dims.variables(*old, *new) or 0 in old:
        raise UnsupportedError(f"keep_aspect_ratio_policy needs fixed sizes, got {old} and {new}")
    ratios = (Fraction(dims.estimate(b), dims.estimate(a)) for a, b in zip(old, new))
    up, down = (min(ratios) if policy == "not_larger" else max(ratios)).as_integer_ratio()
    return [Scale((2 * size * up + down) // (2 * down), up, down) for size in old]


def _region(size: Dim, length: Dim, roi: Tensor) -> Tensor:
    """`length` evenly spaced coordinates between the two fractions in `roi`, or their midpoint."""
    start, end = (roi.narrow(0, n, 1).astype(FLOAT64) for n in range(2))
    lone = dims.is_negative(length - 2)
    steps = (fn.iota(roi.graph, length) + lone).astype(FLOAT64)
    return steps * (end - start) * (size - 1) / (length - 1 + 2 * lone) + start * (size - 1)


def _rounded(points: Tensor, rounding: Rounding) -> Tensor:
    shift = 0.5 if rounding.startswith("round") else 0.0
    upward = rounding in ("ceil", "round_prefer_floor")
    return fn.ceil(points - shift) if upward else fn.floor(points + shift)


@onnx_op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Floats = (),
    sizes: Sizes = (),
    *,
    antialias: bool = False,
    axes: Ints | None = None,
    coordinate_transformation_mode: Literal[Transformation, "tf_crop_and_resize"] = "half_pixel",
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
    # ONNX Runtime multiplies in float32, where 1023 * (512 / 1023) is still 512.
    lengths = (resampling.scaled_length(x.graph, *pair, FLOAT32) for pair in zip(old, scales))
    changes = [*map(resampling.by_factor, lengths, scales)]
    changes = changes or _to_sizes(old, sizes, keep_aspect_ratio_policy)
    kernel = resampling.LINEAR if mode == "linear" else resampling.cubic(cubic_coeff_a)
    x = x if mode == "nearest" else x.astype(widened(dtype))

    def at(x: Tensor, axis: int, points: Tensor, scale: Scale) -> Tensor:
        if mode == "nearest":
            return resampling.take_clamped(x, axis, _rounded(points, nearest_mode))
        shrink = scale if antialias else None
        return resampling.interpolate_at(x, axis, points, kernel, exclude_outside, shrink)

    inside = x.graph.constant(True)
    for n, (axis, size, scale) in enumerate(zip(axes, old, changes)):
        if coordinate_transformation_mode == "tf_crop_and_resize":
            if roi is None or roi.shape != (2 * len(axes),):
                raise ModelError(f"expected {2 * len(axes)} numbers in 'roi'")
            points = _region(size, scale.length, roi.narrow(0, n, 2, len(axes)))
            x = at(x, axis, points, scale)
            inside &= ((points >= 0) & (points <= size - 1)).unsqueeze(*range(1, x.rank - axis))
        elif scale.up != scale.down:
            grid = resampling.grid(size, scale, coordinate_transformation_mode)
            if mode == "nearest":
                x = resampling.nearest(x, axis, grid, nearest_mode)
            elif antialias:
                x = at(x, axis, grid.points(x.graph), scale)
            else:
                x = resampling.interpolate(x, axis, grid, kernel, exclude_outside)
    if inside.rank:
        x = fn.where(inside, x, x.graph.constant(extrapolation_value).astype(x.dtype))
    return x.astype(dtype)


@onnx_op("Resize", "Upsample")
def upsample(
    x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    """Upsample, and Resize in opset 10. They do not define rounding, so follow ONNX Runtime."""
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


@onnx_op("GridSample")
def grid_sample_(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: Literal[resampling.SampleMode, "bilinear", "bicubic"] = "linear",
    padding_mode: resampling.SamplePadding = "zeros",
) -> Tensor:
    mode = "linear" if mode == "bilinear" else "cubic" if mode == "bicubic" else mode
    return resampling.grid_sample(x, grid, mode, padding_mode, align_corners)


@onnx_op("AffineGrid")
def affine_grid(theta: Tensor, size: Sizes, *, align_corners: bool = False) -> Tensor:
    """ONNX's function body fails on sizes of 1. A lone element lies at 0, as in PyTorch."""
    expect(len(size) in (4, 5), f"4 or 5 sizes, got {list(size)}")
    rank, message = len(size) - 2, f"{theta.type} does not fit {list(size)}"
    wide = theta.with_shape([size[0], rank, rank + 1], message).astype(widened(theta.dtype))
    wide = wide.unsqueeze(*range(1, rank + 1))
    grid = wide.narrow(-1, rank, 1).squeeze(-1)
    for column, length in enumerate(reversed(size[2:])):
        span = dims.maximum(length - int(align_corners), 1)
        points = (fn.iota(theta.graph, length) * 2 - (length - 1)).astype(wide.dtype) / span
        slopes = wide.narrow(-1, column, 1).squeeze(-1)
        grid = grid + slopes * points.unsqueeze(*range(1, column + 2))
    return grid.astype(theta.dtype)
