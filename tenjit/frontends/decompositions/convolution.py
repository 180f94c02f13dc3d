"""Convolution of channels-first tensors, and its transpose."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions.checks import expect
from tenjit.frontends.decompositions.padding import pad
from tenjit.frontends.decompositions.windows import Axis, sliding

_Item = TypeVar("_Item")


def filter_window(x: Tensor, w: Tensor, groups: int) -> list[int]:
    """The spatial sizes of the filters `w`, once they are seen to suit `x`."""
    expect(x.rank == w.rank, f"filters of the rank of {x.type}, got {w.type}")
    expect(groups > 0, f"a positive group, got {groups}")
    if dims.variables(*w.shape):
        raise UnsupportedError(f"the shape of the filters must be fixed, got {w.type}")
    return [dims.estimate(size) for size in w.shape[2:]]


def conv(x: Tensor, w: Tensor, axes: Sequence[Axis], groups: int = 1) -> Tensor:
    """`w` is `[filters, channels / groups, *window]`."""
    return fn.conv(x, w, ops.Conv(groups=groups, **sliding(axes)))


def conv_transpose(
    x: Tensor, w: Tensor, axes: Sequence[Axis], groups: int = 1, extra: Sequence[Dim] = ()
) -> Tensor:
    """`w` is `[channels, filters / groups, *window]`. The padding of `axes` is cut off the result,
    and `extra` elements are added at each axis's end.

    Each of the `stride` *phases* of an axis is an ordinary convolution, by every `stride`-th tap in
    reverse. Only along a dilated axis do zeros go between the input's elements instead.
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
    x: Tensor, w: Tensor, axes: Sequence[Axis], groups: int, chosen: list[range]
) -> Tensor:
    """The `chosen` phases of the first axes, and all of the others. Where the stride does not
    divide the window, an axis's first phases have one tap more than the rest."""
    if len(chosen) == len(axes):
        return _phases(x, w, axes, groups, chosen)
    axis = axes[len(chosen)]
    longer = axis.window % axis.stride
    kinds = filter(None, [range(longer), range(longer, axis.stride)])
    parts = [_join_phases(x, w, axes, groups, [*chosen, phases]) for phases in kinds]
    return fn.concat(parts, 2 + 2 * len(chosen))


def _phases(x: Tensor, w: Tensor, axes: Sequence[Axis], groups: int, phases: list[range]) -> Tensor:
    """Phases with equally many taps, as `[batch, pixels, phases, pixels, phases, ..., filters]`."""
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
    (filter, channel), places = middle[rank : rank + 2], middle[rank + 2 :]
    moves = zip(axes, phases, middle, window, places)
    taps = [(n - 1 - place) * a.stride + some[0] + phase for a, some, phase, n, place in moves]
    w = w.view(grid, [group * depth + channel, filter, *taps])
    full = [
        Axis(a.size, n, 1, a.dilation, (n - 1) * a.dilation, reach)
        for a, n, reach in zip(axes, window, reaches)
    ]
    y = conv(x, w.reshape([dims.product(grid[: rank + 2]), depth, *window]), full, groups)
    y = y.reshape([x.shape[0], *grid[: rank + 2], *space])
    order = _interleave(range(3 + rank, y.rank), range(2, 2 + rank))
    return y.transpose([0, *order, 1, 2 + rank]).reshape(shape)


def _interleave(first: Iterable[_Item], second: Iterable[_Item]) -> list[_Item]:
    return [entry for pair in zip(first, second) for entry in pair]


def _with_gaps(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with its elements `step` apart along `axis`, and zeros between them."""
    if step == 1:
        return x
    size = x.shape[axis]
    spaced = pad(x.unsqueeze(axis + 1), [axis + 1], [0], [step - 1])
    shape: Shape = (*x.shape[:axis], size * step, *x.shape[axis + 1 :])
    return pad(spaced.reshape(shape), [axis], [0], [1 - step])
