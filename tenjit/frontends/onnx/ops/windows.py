"""Convolution and pooling."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.types import widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.onnx.ops.indexing import pad
from tenjit.frontends.onnx.ops.normalization import per_channel
from tenjit.frontends.onnx.registry import Ints, expect, onnx_op

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


@dataclass(frozen=True)
class _Axis:
    """How a window slides along one axis of `size` elements."""

    size: Dim
    window: int
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def reach(self) -> int:
        """From the window's first element to its last."""
        return (self.window - 1) * self.dilation

    def padded(self, auto_pad: AutoPad, ceil_mode: bool = False) -> "_Axis":
        """With the padding that `auto_pad` or `ceil_mode` implies."""
        if auto_pad.startswith("SAME"):
            total = dims.maximum(self.reach - (self.size - 1) % self.stride, 0)
            before = (total + int(auto_pad == "SAME_LOWER")) // 2
            # No window gets to the surplus at the end, which keeps the result's size simple.
            after = total - before if isinstance(total, int) else self.reach - before
            return dataclasses.replace(self, before=before, after=after)
        if not ceil_mode or auto_pad == "VALID":
            return self
        # The last window may overhang the padding, but must not start in it.
        short = (self.reach + 1 - self.size - self.before - self.after) % self.stride
        after = self.after + (short if isinstance(short, int) else self.stride - 1)
        after = dims.maximum(dims.minimum(after, self.reach), self.after)
        return dataclasses.replace(self, after=after)


def _axes(
    x: Tensor, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> list[_Axis]:
    count = x.rank - 2
    expect(count > 0, f"batch, channel and spatial axes, got {x.type}")
    lists = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    for name, entries in lists.items():
        fits = len(entries) == count and min(entries) > 0
        optional = not entries and name != "kernel_shape"
        expect(fits or optional, f"{count} positive {name} for {x.type}, got {list(entries)}")
    expect(len(pads) in (0, 2 * count), f"{2 * count} pads for {x.type}, got {list(pads)}")
    expect(min(pads, default=0) >= 0, f"no negative pads, got {list(pads)}")
    expect(auto_pad in ("NOTSET", "") or not any(pads), "either 'pads' or 'auto_pad', not both")
    ones, pads = [1] * count, pads or [0] * 2 * count
    fields = zip(x.shape[2:], window, strides or ones, dilations or ones, pads, pads[count:])
    return [_Axis(*entry) for entry in fields]


def _sliding(axes: list[_Axis]) -> dict[str, Any]:
    """The attributes of `ops.Sliding`."""
    return {
        "strides": tuple(axis.stride for axis in axes),
        "dilations": tuple(axis.dilation for axis in axes),
        "pad_before": tuple(axis.before for axis in axes),
        "pad_after": tuple(axis.after for axis in axes),
    }


def _pool(x: Tensor, kind: ops.Kind, axes: list[_Axis]) -> Tensor:
    window = tuple(axis.window for axis in axes)
    return fn.pool(x, ops.Pool(kind=kind, window=window, **_sliding(axes)))


def _filter_window(x: Tensor, w: Tensor, kernel_shape: Ints, group: int) -> list[int]:
    expect(x.rank == w.rank, f"filters of the rank of {x.type}, got {w.type}")
    expect(group > 0, f"a positive group, got {group}")
    if dims.variables(*w.shape):
        raise UnsupportedError(f"the shape of the filters must be fixed, got {w.type}")
    window = [dims.estimate(size) for size in w.shape[2:]]
    expect(not kernel_shape or kernel_shape == window, f"{window} as kernel_shape: {kernel_shape}")
    return window


@onnx_op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = _axes(x, _filter_window(x, w, kernel_shape, group), strides, dilations, pads, auto_pad)
    y = fn.conv(x, w, ops.Conv(groups=group, **_sliding([a.padded(auto_pad) for a in axes])))
    return y if bias is None else y + per_channel(bias, y)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = _axes(x, _filter_window(x, w, kernel_shape, group), strides, dilations, pads, auto_pad)
    expect(len(output_padding) in (0, len(axes)), f"{len(axes)} entries in output_padding")
    expect(len(output_shape) in (0, len(axes), x.rank), f"{len(axes)} entries in output_shape")
    y = _spread(x, w, axes, group)
    before, after = [], []
    for n, axis in enumerate(axes):
        extra = output_padding[n] if output_padding else 0
        first, last = axis.before, axis.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - len(axes)] if output_shape else axis.size * axis.stride
            total = y.shape[2 + n] + extra - wanted
            first = dims.maximum((total + int(auto_pad != "SAME_UPPER")) // 2, 0)
            last = total - first
        before.append(-first)
        after.append(extra - last)
    y = pad(y, [*before, *after], axes=range(2, y.rank))
    return y if bias is None else y + per_channel(bias, y)


def _spread(x: Tensor, w: Tensor, axes: list[_Axis], groups: int) -> Tensor:
    """The whole transposed convolution, as an ordinary one with the filters reversed.

    Where the stride divides the window, each of the `stride` phases of the result gets filters of
    its own. Along any other axis, zeros go between the input's elements.
    """
    phases = [a.stride if a.window % a.stride == 0 and a.dilation == 1 else 1 for a in axes]
    full = []
    for n, (axis, count) in enumerate(zip(axes, phases)):
        x = _with_gaps(x, 2 + n, axis.stride // count)
        reach = (axis.window // count - 1) * axis.dilation
        full.append(_Axis(x.shape[2 + n], axis.window // count, 1, axis.dilation, reach, reach))
    rank, depth, filters = len(axes), w.shape[0] // groups, w.shape[1] * groups
    window = [axis.window for axis in full]
    w = w.reshape([groups, depth, w.shape[1], *_interleave(window, phases)])
    w = w.transpose([0, 2, *range(4, w.rank, 2), 1, *range(3, w.rank, 2)])
    w = w.reshape([filters * dims.product(phases), depth, *window])
    for n in range(2, w.rank):
        w = w.slice(n, None, None, -1)
    y = fn.conv(x, w, ops.Conv(groups=groups, **_sliding(full)))
    batch, _, *space = y.shape
    y = y.reshape([batch, filters, *phases, *space])
    y = y.transpose([0, 1, *_interleave(range(2 + rank, y.rank), range(2, 2 + rank))])
    return y.reshape([batch, filters, *(size * count for size, count in zip(space, phases))])


def _interleave(first: Ints, second: Ints) -> list[int]:
    return [entry for pair in zip(first, second) for entry in pair]


def _with_gaps(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with its elements `step` apart along `axis`, and zeros between them."""
    if step == 1:
        return x
    size = x.shape[axis]
    spaced = pad(x.unsqueeze(axis + 1), [0, step - 1], axes=[axis + 1])
    shape: Shape = (*x.shape[:axis], size * step, *x.shape[axis + 1 :])
    return pad(spaced.reshape(shape), [0, 1 - step], axes=[axis])


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,  # It concerns only the second output, which is refused.
    strides: Ints = (),
) -> Tensor:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    return _pool(x, "max", [axis.padded(auto_pad, ceil_mode) for axis in axes])


@onnx_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    given = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    counted = axes = [axis.padded(auto_pad, ceil_mode) for axis in given]
    total = _pool(x.astype(widened(x.dtype)), "sum", axes)
    if count_include_pad:  # The padding counts, but what `ceil_mode` adds beyond it does not.
        counted = [
            dataclasses.replace(
                a, size=a.before + a.size + a.after, before=0, after=b.after - a.after
            )
            for a, b in zip((axis.padded(auto_pad) for axis in given), axes)
        ]
    if all(axis.before == axis.after == 0 for axis in counted):
        return (total / dims.product(kernel_shape)).astype(x.dtype)
    ones = fn.full(x.graph, [1, 1, *(axis.size for axis in counted)], 1, total.dtype)
    return (total / _pool(ones, "sum", counted)).astype(x.dtype)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return fn.mean(x, range(2, x.rank), keepdims=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return fn.reduce(x, "max", range(2, x.rank), keepdims=True)
