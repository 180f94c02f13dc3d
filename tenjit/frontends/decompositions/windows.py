"""Windows that slide over the spatial axes of a channels-first tensor."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.tensor import Operand
from tenjit.frontends.decompositions.checks import expect

Ints: TypeAlias = Sequence[int]
AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


@dataclass(frozen=True)
class Axis:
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

    @property
    def count(self) -> Dim:
        """How many places the window has."""
        return (self.before + self.size + self.after - self.reach - 1) // self.stride + 1

    def padded(self, auto_pad: AutoPad = "NOTSET", ceil_mode: bool = False) -> "Axis":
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


def spatial_axes(
    shape: Shape, window: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = ()
) -> list[Axis]:
    """For channels-first `shape`. `pads` lists the amounts before, then those after."""
    count = len(shape) - 2
    expect(count > 0, f"batch, channel and spatial axes, got {list(shape)}")
    lists = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    for name, entries in lists.items():
        fits = len(entries) == count and min(entries) > 0
        optional = not entries and name != "kernel_shape"
        expect(fits or optional, f"{count} positive {name} for {list(shape)}, got {list(entries)}")
    expect(len(pads) in (0, 2 * count), f"{2 * count} pads for {list(shape)}, got {list(pads)}")
    expect(min(pads, default=0) >= 0, f"no negative pads, got {list(pads)}")
    ones, pads = [1] * count, pads or [0] * 2 * count
    fields = zip(shape[2:], window, strides or ones, dilations or ones, pads, pads[count:])
    return [Axis(*entry) for entry in fields]


def sliding(axes: Sequence[Axis]) -> dict[str, Any]:
    """The attributes of `ops.Sliding`."""
    return {
        "strides": tuple(axis.stride for axis in axes),
        "dilations": tuple(axis.dilation for axis in axes),
        "pad_before": tuple(axis.before for axis in axes),
        "pad_after": tuple(axis.after for axis in axes),
    }


def unfold(x: Tensor, axes: Sequence[Axis], fill: Operand = 0) -> Tensor:
    """What lies under each window over the last axes of `x`: `[..., *places, *window]`."""
    lead = x.rank - len(axes)
    for axis in axes:
        x.graph.require_at_most(1, axis.count, f"a window does not fit in {x.type}")
    x = fn.pad(x, [0] * lead + [a.before for a in axes], [0] * lead + [a.after for a in axes], fill)
    shape = (*x.shape[:lead], *(axis.count for axis in axes), *(axis.window for axis in axes))
    at = indexing.identity(shape)
    under = (i * a.stride + k * a.dilation for a, i, k in zip(axes, at[lead:], at[x.rank :]))
    return x.view(shape, [*at[:lead], *under])


def offsets(graph: Graph, axes: Sequence[Axis]) -> Tensor:
    """Where each element of `unfold` lies in its flattened plane. Padding lies just past it."""
    plane = [axis.size for axis in axes]
    return unfold(fn.iota(graph, dims.product(plane)).reshape(plane), axes, dims.product(plane))


def fold(columns: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Sums `[batch, channels * window, places]` back into the images that it was unfolded from."""
    plane, taps = [axis.size for axis in axes], dims.product(axis.window for axis in axes)
    expect(columns.rank == 3, f"batch, channel and block axes, got {columns.type}")
    batch, channels = columns.shape[0], columns.shape[1] // taps
    count, size = dims.product(axis.count for axis in axes), dims.product(plane)
    message = f"expected {count} blocks of {taps} elements a channel, got {columns.type}"
    columns = columns.with_shape([batch, channels * taps, count], message)
    updates = columns.reshape([batch, channels, taps, count]).transpose([3, 2, 0, 1])
    places = offsets(columns.graph, axes).reshape([count, taps])
    zeros = fn.full(columns.graph, [size + 1, batch, channels], 0, columns.dtype)
    total = fn.put_nd(zeros, [places], updates, ops.Scatter("sum"))
    return total.narrow(0, 0, size).move_axis(0, 2).reshape([batch, channels, *plane])
