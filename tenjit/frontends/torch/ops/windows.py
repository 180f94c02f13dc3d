"""Convolution, pooling and resampling, and their gradients."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from torch import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size

from tenjit.dialect import Tensor, dims, ops, sliding
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import pull_back, vjp
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import nn, resampling, windows
from tenjit.frontends.torch.ops.views import flatten
from tenjit.frontends.torch.registry import (
    KINKS,
    OVERRIDES,
    Dims,
    Ints,
    Node,
    aten,
    fixed,
    overloads,
)


def _per_axis(values: Dims | int, count: int) -> list[int]:
    """`count` fixed numbers, one for each spatial axis. A single number stands for all axes."""
    listed = fixed([values] if isinstance(values, int) else values, "the window")
    return list(listed * count if len(listed) == 1 else listed)


def _axes(
    shape: Dims, window: Dims, strides: Dims, padding: Dims, dilations: Dims = (1,)
) -> list[sliding.WindowAxis]:
    count = len(shape) - 2
    given = window, strides or window, dilations, padding
    window, strides, dilations, pads = (_per_axis(values, count) for values in given)
    return windows.spatial_axes(tuple(shape), window, strides, dilations, pads * 2)


def _batched(x: Tensor, rank: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to `x`, which has `rank` spatial axes and may lack a batch axis."""
    return function(x) if x.rank == rank + 2 else function(x.unsqueeze(0)).squeeze(0)


@aten("convolution _convolution")
def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    strides: Dims,
    padding: Any,
    dilations: Dims,
    transposed: bool,
    extra: Dims,
    groups: int,
) -> Tensor:
    def apply(x: Tensor) -> Tensor:
        window = windows.filter_window(x, w, groups)
        pads = [0] if isinstance(padding, str) else padding
        axes = _axes(x.shape, window, strides, pads, dilations)
        if transposed:
            y = sliding.conv_transpose(x, w, axes, groups, _per_axis(extra, len(axes)))
        else:
            axes = [axis.padded("SAME_UPPER") for axis in axes] if padding == "same" else axes
            y = sliding.conv(x, w, axes, groups)
        return y if bias is None else y + nn.per_channel(bias.astype(y.dtype), y)

    return _batched(x, w.rank - 2, apply)


@aten("convolution_backward")
def convolve_backward(g: Tensor, x: Tensor, w: Tensor, _: Any, *settings: Any) -> list[Any]:
    """The gradients of the input, the filters and the bias, as far as they are wanted."""
    strides, padding, dilations, transposed, _, groups, wanted = settings
    # A transposed convolution is the adjoint of one from `g` to `x`.
    image, result = (g, x) if transposed else (x, g)
    axes = _axes(image.shape, w.shape[2:], strides, padding, dilations)
    dx = dw = None
    if wanted[0] and transposed:
        dx = _cropped(sliding.conv(g, w, axes, groups), x.shape[2:])
    elif wanted[0]:
        dx = sliding.input_gradient(g, w, axes, groups)
    if wanted[1]:
        dw = sliding.filter_gradient(result, image, axes, groups)
    return [dx, dw, fn.reduce(g, "sum", [0, *range(2, g.rank)]) if wanted[2] else None]


def _cropped(x: Tensor, space: Dims) -> Tensor:
    """`x` cut to the spatial sizes `space`. Output padding of a stride or more adds windows."""
    for axis, size in enumerate(space, 2):
        x = x.narrow(axis, 0, size)
    return x


@aten("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    x: Tensor, w: Tensor, bias: Any, strides: Dims, padding: Any, dilations: Dims, groups: int
) -> Tensor:
    return convolve(x, w, bias, strides, padding, dilations, False, [0], groups)


@aten("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    x: Tensor, w: Tensor, bias: Any, strides: Dims, pads: Dims, extra: Dims, groups: int, gaps: Dims
) -> Tensor:
    return convolve(x, w, bias, strides, pads, gaps, True, extra, groups)


def _define_pools(rank: int) -> None:
    def slide(function: Callable[..., Tensor], x: Tensor, *layout: Any) -> Tensor:
        *sizes, ceil_mode = layout

        def apply(x: Tensor) -> Tensor:
            axes = _axes(x.shape, *sizes)
            return function(x, [axis.padded(ceil_mode=ceil_mode) for axis in axes])

        return _batched(x, rank, apply)

    @aten(f"max_pool{rank}d")
    def max_pool(x: Tensor, *layout: Any) -> Tensor:
        return slide(lambda x, axes: windows.pool(x, "max", axes), x, *layout)

    @aten(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(x: Tensor, *layout: Any, node: Node) -> list[Tensor]:
        indices = [slide(windows.max_pool_indices, x, *layout)] if node.uses(1) else []
        return [max_pool(x, *layout), *indices]

    @aten(f"avg_pool{rank}d", promotes=1)
    def average_pool(
        x: Tensor,
        window: Dims,
        strides: Dims,
        pads: Dims,
        ceil_mode: bool,
        count_pads: bool,
        divisor: int | None = None,
    ) -> Tensor:
        def average(x: Tensor) -> Tensor:
            axes = _axes(x.shape, window, strides, pads)
            return windows.average_pool(x, axes, ceil_mode, count_pads)

        if divisor is None:
            return _batched(x, rank, average)
        layout = window, strides, pads, ceil_mode
        return slide(lambda x, axes: windows.pool(x, "sum", axes), x, *layout) / divisor

    aten(f"adaptive_avg_pool{rank}d")(windows.adaptive_average_pool)
    aten(f"adaptive_max_pool{rank}d")(windows.adaptive_max_pool)
    if rank == 1:  # Autograd sees these as pools of two axes.
        return

    @aten(f"avg_pool{rank}d_backward")
    def average_pool_backward(g: Tensor, x: Tensor, *layout: Any) -> Tensor:
        return pull_back(lambda x: average_pool(x, *layout), x, g)

    @aten(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_pool_backward(g: Tensor, x: Tensor) -> Tensor:
        return pull_back(lambda x: windows.adaptive_average_pool(x, g.shape[-rank:]), x, g)

    @aten(f"max_pool{rank}d_with_indices_backward", promotes=1)
    def max_pool_backward(g: Tensor, x: Tensor, *rest: Any) -> Tensor:
        *layout, ceil_mode, maxima = rest
        plane = x.shape[-rank:]
        axes = [axis.padded(ceil_mode=ceil_mode) for axis in _axes((1, 1, *plane), *layout)]
        offsets = fn.iota(x.graph, dims.product(plane)).reshape((*plane, *[1] * rank))
        is_maximum = sliding.covering(maxima, axes).equal(offsets)
        return sliding.sum_covers(fn.where(is_maximum, sliding.covering(g, axes), 0), axes)

    @aten(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(g: Tensor, x: Tensor, maxima: Tensor, *, node: Node) -> Tensor:
        zeros = node.wide(0).broadcast_to(x.shape)
        zeros, g, maxima = (flatten(each, -rank, -1) for each in (zeros, g, maxima))
        indices = fn.indices_along_axis(zeros, maxima, -1)
        return fn.put_nd(zeros, indices, node.wide(g), ops.Scatter("sum")).reshape(x.shape)


for _rank in (1, 2, 3):
    _define_pools(_rank)
aten("_adaptive_avg_pool2d _adaptive_avg_pool3d")(windows.adaptive_average_pool)


@aten("im2col")
def im2col(x: Tensor, window: Ints, dilations: Ints, padding: Ints, strides: Ints) -> Tensor:
    axes = _axes((1, *x.shape[-3:]), window, strides, padding, dilations)
    patches = sliding.unfold(x, axes).move_axis(-4, -1).move_axis(-4, -1)
    depth, count = dims.product(patches.shape[-5:-2]), dims.product(patches.shape[-2:])
    return patches.reshape([*x.shape[:-3], depth, count])


@aten("col2im")
def col2im(
    x: Tensor, plane: Dims, window: Ints, dilations: Ints, padding: Ints, strides: Ints
) -> Tensor:
    axes = _axes((1, 1, *plane), window, strides, padding, dilations)
    return _batched(x, 1, lambda columns: windows.fold(columns, axes))


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes: list[resampling.SampleMode] = ["linear", "nearest", "cubic"]
    paddings: list[resampling.SamplePadding] = ["zeros", "border", "reflection"]
    return resampling.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@aten("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sampler_backward(g: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> list[Tensor]:
    return vjp(lambda x, grid: [grid_sampler(x, grid, *settings[:3])], [x, grid], [g], KINKS)


def _scales(x: Tensor, lengths: Dims | None, factors: Sequence[Any]) -> Iterator[resampling.Scale]:
    """The scale of each spatial axis. `vec` overloads pass a list of factors, others each one."""
    factors = factors[0] if isinstance(factors[0], Sequence) else factors
    for size, length, factor in zip_longest(x.shape[2:], lengths or (), factors):
        if isinstance(factor, Tensor):
            raise UnsupportedError("the scale factor must be fixed")
        if length is None:
            length = resampling.scaled_length(x.graph, size, factor, FLOAT64)
        yield resampling.by_factor(length, factor) if factor else resampling.to_length(size, length)


def _snapped(scale: resampling.Scale, size: Dim, whole: int, applies: Dim = 1) -> resampling.Scale:
    """`scale`, with the factor `whole` where that gives its length too, and the rule `applies`."""
    up, down, length = scale.up, scale.down, scale.length
    if not (isinstance(up, int) and isinstance(down, int) and 0 < up - whole * down < down):
        return scale
    gap = length - whole * size
    snaps = applies * (dims.is_negative(gap - 1) - dims.is_negative(gap))
    return resampling.Scale(length, up + snaps * (whole - up), down + snaps * (1 - down))


def _nearest(centred: bool) -> Callable[..., Tensor]:
    """Define nearest-neighbour upsampling. With `centred`, it is the "exact" variant."""

    def along(x: Tensor, axis: int, scale: resampling.Scale) -> Tensor:
        factor = dims.exact_quotient(scale.up, scale.down)
        if isinstance(factor, int) and factor.bit_count() == 1:
            grid = resampling.grid(x.shape[axis], scale, "asymmetric")
            return resampling.nearest(x, axis, grid, "floor")
        # PyTorch finds the element in float32, and its rounding decides points on a border.
        indices = fn.iota(x.graph, scale.length).astype(FLOAT32) + centred / 2
        return resampling.take_clamped(x, axis, indices * (indices.like(scale.down) / scale.up))

    def definition(x: Tensor, lengths: Dims | None, *factors: Any) -> Tensor:
        scales = list(_scales(x, lengths, factors))
        # PyTorch's kernel for small images ignores the factor where an axis stays or doubles.
        small = dims.is_negative(dims.total(scale.length for scale in scales) - 129)
        for axis, scale in enumerate(scales, 2):
            for whole in (1, 2) if x.rank == 4 and not centred else ():
                scale = _snapped(scale, x.shape[axis], whole, small)
            x = along(x, axis, scale)
        return x

    return definition


def _smooth(filter: resampling.Filter, antialias: bool = False) -> Callable[..., Tensor]:
    """Define upsampling by an interpolation filter."""

    def definition(x: Tensor, lengths: Dims | None, align_corners: bool, *factors: Any) -> Tensor:
        if x.dtype not in FLOATS:
            raise UnsupportedError("it interpolates only floats")
        if antialias and align_corners:
            raise UnsupportedError("it takes either antialias or align_corners")
        x = x.astype(widened(x.dtype))
        coordinates: resampling.Transformation = "align_corners" if align_corners else "half_pixel"
        for axis, scale in enumerate(_scales(x, lengths, factors), 2):
            if antialias or len(filter) == 1:  # These kernels copy an axis that keeps its length.
                scale = _snapped(scale, x.shape[axis], 1)
            grid = resampling.grid(x.shape[axis], scale, coordinates)
            if antialias:
                x = resampling.interpolate_at(x, axis, grid.points(x.graph), filter, True, scale)
            elif scale.length != x.shape[axis] or scale.up != scale.down:
                x = resampling.interpolate(x, axis, grid, filter)
        return x

    return definition


_RESAMPLINGS = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": _nearest(False),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _nearest(True),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _smooth(resampling.LINEAR),
    "upsample_bicubic2d": _smooth(resampling.cubic()),
    "_upsample_bilinear2d_aa": _smooth(resampling.LINEAR, antialias=True),
    "_upsample_bicubic2d_aa": _smooth(resampling.cubic(-0.5), antialias=True),
}


def _with_lengths(op: Any, x: Any, lengths: Any, *rest: Any) -> Any:
    """Override a `vec` overload by the plain one, which is the one that has a derivative."""
    *settings, factors = rest
    if factors and all(isinstance(f, float) and (f * 64).is_integer() for f in factors):
        lengths = [n * int(f * 64) // 64 for n, f in zip(x.shape[2:], factors)]  # Without floats.
    else:
        lengths = upsample_compute_output_size(x.shape, lengths, factors)
    return op(x, lengths, *settings, *(factors or ()))


def _resampling_backward(
    forward: Callable[..., Tensor], g: Tensor, lengths: Dims, shape: Dims, *rest: Any
) -> Tensor:
    return pull_back(lambda x: forward(x, lengths, *rest), fn.full(g.graph, shape, 0, g.dtype), g)


for _names, _definition in _RESAMPLINGS.items():
    for _op in overloads(_names):
        aten(f"{_op._opname} {_op._opname}.vec")(_definition)
        aten(f"{_op._opname}_backward")(partial(_resampling_backward, _definition))
        (_adjoint,) = overloads(f"{_op._opname}_backward")
        if DispatchKey.Meta not in _adjoint.py_kernels:  # Torch's own takes no symbolic sizes.
            _adjoint.py_impl(DispatchKey.Meta)(lambda g, _, shape, *rest: g.new_empty(shape))
        OVERRIDES.update({_op: None, _op.overloadpacket.vec: partial(_with_lengths, _op)})
