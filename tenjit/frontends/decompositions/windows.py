"""Sliding windows over channels-first tensors: unfold and fold, convolution, and pooling."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import FLOATS, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import expect
from tenjit.frontends.decompositions.movement import pad

Ints: TypeAlias = Sequence[int]
AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]


@dataclass(frozen=True)
class WindowAxis:
    """How a window slides along one axis of `size` elements, padded by `before` and `after`."""

    size: Dim
    window: int
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def reach(self) -> int:
        """The distance from the window's first element to its last."""
        return (self.window - 1) * self.dilation

    @property
    def count(self) -> Dim:
        """The number of positions of the window, which is the size of the result."""
        return (self.before + self.size + self.after - self.reach - 1) // self.stride + 1

    def padded(self, auto_pad: AutoPad = "NOTSET", ceil_mode: bool = False) -> "WindowAxis":
        """This axis with the padding that `auto_pad` or `ceil_mode` implies."""
        if auto_pad.startswith("SAME"):
            total = dims.maximum(self.reach - (self.size - 1) % self.stride, 0)
            before = (total + int(auto_pad == "SAME_LOWER")) // 2
            # A symbolic size gets surplus padding that no window reaches: `count` is then simpler.
            after = total - before if isinstance(total, int) else self.reach - before
            return replace(self, before=before, after=after)
        if not ceil_mode or auto_pad == "VALID":
            return self
        # The last window may overhang the padding, but must not start in it.
        short = (self.reach + 1 - self.size - self.before - self.after) % self.stride
        after = self.after + (short if isinstance(short, int) else self.stride - 1)
        after = dims.maximum(dims.minimum(after, self.reach), self.after)
        return replace(self, after=after)


def spatial_axes(
    shape: Shape, window: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = ()
) -> list[WindowAxis]:
    """The window's axes over a channels-first `shape`. `pads` has all befores, then all afters."""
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
    return [WindowAxis(*entry) for entry in fields]


def sliding(axes: Sequence[WindowAxis]) -> dict[str, Any]:
    """The attributes of `ops.Sliding`."""
    return {
        "strides": tuple(axis.stride for axis in axes),
        "dilations": tuple(axis.dilation for axis in axes),
        "pad_before": tuple(axis.before for axis in axes),
        "pad_after": tuple(axis.after for axis in axes),
    }


def unfold(x: Tensor, axes: Sequence[WindowAxis], fill: Operand = 0) -> Tensor:
    """The elements under each window over the last axes of `x`, as `[..., *positions, *window]`."""
    lead = x.rank - len(axes)
    for axis in axes:
        x.graph.require_at_most(1, axis.count, f"a window does not fit in {x.type}")
    x = fn.pad(x, [0] * lead + [a.before for a in axes], [0] * lead + [a.after for a in axes], fill)
    shape = (*x.shape[:lead], *(axis.count for axis in axes), *(axis.window for axis in axes))
    at = indexing.identity(shape)
    reads = (i * a.stride + k * a.dilation for a, i, k in zip(axes, at[lead:], at[x.rank :]))
    return x.view(shape, [*at[:lead], *reads])


def offsets(graph: Graph, axes: Sequence[WindowAxis]) -> Tensor:
    """The offset of each element of `unfold` in the flattened plane. Padding lies just past it."""
    plane = [axis.size for axis in axes]
    return unfold(fn.iota(graph, dims.product(plane)).reshape(plane), axes, dims.product(plane))


def fold(columns: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """col2im: sum `[batch, channels * window, positions]` back into the unfolded images."""
    plane, taps = [axis.size for axis in axes], dims.product(axis.window for axis in axes)
    expect(columns.rank == 3, f"batch, channel and block axes, got {columns.type}")
    batch, channels = columns.shape[0], columns.shape[1] // taps
    count, size = dims.product(axis.count for axis in axes), dims.product(plane)
    message = f"expected {count} blocks of {taps} elements a channel, got {columns.type}"
    columns = columns.with_shape([batch, channels * taps, count], message)
    updates = columns.reshape([batch, channels, taps, count]).transpose([3, 2, 0, 1])
    indices = offsets(columns.graph, axes).reshape([count, taps])
    zeros = fn.full(columns.graph, [size + 1, batch, channels], 0, columns.dtype)
    total = fn.put_nd(zeros, [indices], updates, ops.Scatter("sum"))
    return total.narrow(0, 0, size).move_axis(0, 2).reshape([batch, channels, *plane])


# Convolution


def filter_window(x: Tensor, w: Tensor, groups: int) -> list[int]:
    """The spatial sizes of the filters `w`, after checking that they suit `x`."""
    expect(x.rank == w.rank, f"filters of the rank of {x.type}, got {w.type}")
    expect(groups > 0, f"a positive group, got {groups}")
    if dims.variables(*w.shape):
        raise UnsupportedError(f"the shape of the filters must be fixed, got {w.type}")
    return [dims.estimate(size) for size in w.shape[2:]]


def conv(x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1) -> Tensor:
    """Convolve `x` by `w`, which is `[filters, channels / groups, *window]`."""
    return fn.conv(x, w, ops.Conv(groups=groups, **sliding(axes)))


def conv_transpose(
    x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1, extra: Sequence[Dim] = ()
) -> Tensor:
    """The transposed convolution of `x` by `w`, which is `[channels, filters / groups, *window]`.

    The padding of `axes` is cut off the result, and `extra` elements are added at each axis's end.

    It uses the polyphase decomposition. Along an axis, the outputs at one position modulo the
    stride are a *phase*, and each phase is an ordinary convolution by every `stride`-th tap,
    reversed. Only along a dilated axis are zeros put between the input's elements instead.
    """
    axes, extra = list(axes), extra or [0] * len(axes)
    lengths = [(a.size - 1) * a.stride + a.reach + 1 + more for a, more in zip(axes, extra)]
    for n, axis in enumerate(axes):
        if axis.dilation > 1:
            x = _with_gaps(x, 2 + n, axis.stride)
            axes[n] = replace(axis, size=x.shape[2 + n], stride=1)
    y = _join_phases(x, w, axes, groups, [])
    space = [size * axis.stride for size, axis in zip(y.shape[1:-1:2], axes)]
    y = y.reshape([y.shape[0], *space, y.shape[-1]]).move_axis(-1, 1)
    after = [length - axis.after - size for length, axis, size in zip(lengths, axes, space)]
    return pad(y, range(2, x.rank), [-axis.before for axis in axes], after)


def _join_phases(
    x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int, chosen: list[range]
) -> Tensor:
    """Compute the `chosen` phases of the first axes, and every phase of the other axes.

    Where the stride does not divide the window, an axis's first phases have one tap more than the
    rest, so the two kinds are computed apart and concatenated.
    """
    if len(chosen) == len(axes):
        return _phases(x, w, axes, groups, chosen)
    axis = axes[len(chosen)]
    longer = axis.window % axis.stride
    kinds = filter(None, [range(longer), range(longer, axis.stride)])
    parts = [_join_phases(x, w, axes, groups, [*chosen, phases]) for phases in kinds]
    return fn.concat(parts, 2 + 2 * len(chosen))


def _phases(
    x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int, phases: list[range]
) -> Tensor:
    """Compute phases that have equally many taps, by one convolution. The result is `[batch,
    pixels, phases, pixels, phases, ..., filters]`."""
    rank, counts, depth = len(axes), list(map(len, phases)), w.shape[0] // groups
    window = [len(range(some[0], a.window, a.stride)) for a, some in zip(axes, phases)]
    reaches = [(a.window - 1) // a.stride * a.dilation for a in axes]
    space = [axis.size + reach for axis, reach in zip(axes, reaches)]
    shape = [x.shape[0], *_interleave(space, counts), groups * w.shape[1]]
    if 0 in window:
        return x.like(0).broadcast_to(shape)
    # With the filters innermost, the result's channels lie side by side.
    grid = (groups, *counts, w.shape[1], depth, *window)
    group, *middle = indexing.identity(grid)
    (filter, channel), within = middle[rank : rank + 2], middle[rank + 2 :]
    moves = zip(axes, phases, middle, window, within)
    taps = [(n - 1 - tap) * a.stride + some[0] + phase for a, some, phase, n, tap in moves]
    w = w.view(grid, [group * depth + channel, filter, *taps])
    full = [
        WindowAxis(a.size, n, 1, a.dilation, (n - 1) * a.dilation, reach)
        for a, n, reach in zip(axes, window, reaches)
    ]
    y = conv(x, w.reshape([dims.product(grid[: rank + 2]), depth, *window]), full, groups)
    y = y.reshape([x.shape[0], *grid[: rank + 2], *space])
    order = _interleave(range(3 + rank, y.rank), range(2, 2 + rank))
    return y.transpose([0, *order, 1, 2 + rank]).reshape(shape)


def _interleave(first: Iterable[Any], second: Iterable[Any]) -> list[Any]:
    return [entry for pair in zip(first, second) for entry in pair]


def _with_gaps(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with its elements `step` apart along `axis`, and zeros between them."""
    if step == 1:
        return x
    size = x.shape[axis]
    spaced = pad(x.unsqueeze(axis + 1), [axis + 1], [0], [step - 1])
    shape = (*x.shape[:axis], size * step, *x.shape[axis + 1 :])
    return pad(spaced.reshape(shape), [axis], [0], [1 - step])


# Pooling


def pool(x: Tensor, kind: ops.Kind, axes: Sequence[WindowAxis]) -> Tensor:
    """Reduce each window. The padding takes no part in the reduction."""
    window = tuple(axis.window for axis in axes)
    return fn.pool(x, ops.Pool(kind=kind, window=window, **sliding(axes)))


def average_pool(
    x: Tensor,
    given: Sequence[WindowAxis],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    auto_pad: AutoPad = "NOTSET",
) -> Tensor:
    counted = axes = [axis.padded(auto_pad, ceil_mode) for axis in given]
    total = pool(x.astype(widened(x.dtype)), "sum", axes)
    if count_include_pad:  # The padding counts, but what `ceil_mode` adds beyond it does not.
        counted = [
            replace(a, size=a.before + a.size + a.after, before=0, after=b.after - a.after)
            for a, b in zip((axis.padded(auto_pad) for axis in given), axes)
        ]
    if all(axis.before == axis.after == 0 for axis in counted):
        return (total / dims.product(axis.window for axis in axes)).astype(x.dtype)
    ones = fn.full(x.graph, [1, 1, *(axis.size for axis in counted)], 1, total.dtype)
    return (total / pool(ones, "sum", counted)).astype(x.dtype)


def max_pool_indices(x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """The row-major offset of each window's first maximum, within its channel."""
    patches = unfold(x, axes, ops.Reduce("max", ()).neutral(x.dtype))
    window = range(x.rank, patches.rank)
    return _argmax(patches, offsets(x.graph, axes), dims.product(x.shape[2:]), window)


def adaptive_average_pool(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """The means of `counts` bins along the last axes. Neighbouring bins may overlap."""
    y, first = x.astype(widened(x.dtype)), x.rank - len(counts)
    whole = [axis for axis, count in enumerate(counts, first) if count == 1]
    y = fn.mean(y, whole, keepdims=True) if whole else y
    for axis, count in enumerate(counts, first):
        if count != y.shape[axis]:
            indices, is_valid = _bins(y, axis, count)
            is_valid = is_valid.unsqueeze(*range(2, y.rank + 1 - axis))
            total = fn.reduce(fn.where(is_valid, fn.take(y, indices, axis), 0), "sum", [axis + 1])
            y = total / fn.reduce(is_valid.astype(y.dtype), "sum", [1])
    return y.astype(x.dtype)


def adaptive_max_pool(x: Tensor, counts: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    """The maxima of `counts` bins along the last axes, and their row-major offsets in them."""
    first = x.rank - len(counts)
    plane = x.shape[first:]
    patches, indices = x, fn.iota(x.graph, dims.product(plane)).reshape(plane)
    for n, count in reversed(list(enumerate(counts))):
        bins, _ = _bins(x, first + n, count)
        patches, indices = fn.take(patches, bins, first + n), fn.take(indices, bins, n)
    window = range(first + 1, patches.rank, 2)
    return fn.reduce(patches, "max", window), _argmax(patches, indices, dims.product(plane), window)


def _bins(x: Tensor, axis: int, count: Dim) -> tuple[Tensor, Tensor]:
    """Cover an axis with `count` bins. Returns each bin's positions, and a mask of the valid ones.
    Bins differ in length, so a short one is filled up by repeating its last position."""
    size, number = x.shape[axis], fn.iota(x.graph, count).unsqueeze(1)
    start, last = number * size / count, ((number + 1) * size - 1) / count
    indices = start + fn.iota(x.graph, dims.ceildiv(size - 1, dims.maximum(count, 1)) + 1)
    return fn.minimum(indices, last), indices <= last


def _argmax(patches: Tensor, indices: Tensor, outside: Dim, window: Sequence[int]) -> Tensor:
    """The least of `indices` at which `patches` has its maximum over `window`. NaN is a maximum."""
    hit = patches.equal(fn.reduce(patches, "max", window, keepdims=True))
    hit = hit | fn.isnan(patches) if patches.dtype in FLOATS else hit
    return fn.reduce(fn.where(hit, indices, outside), "min", window)
