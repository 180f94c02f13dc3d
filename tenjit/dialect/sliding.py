"""Sliding windows over channels-first tensors: convolution, its transpose, and their gradients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from tenjit.dialect import control, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Operand, Tensor
from tenjit.dialect.interpreter import static_value
from tenjit.dialect.types import FLOATS, INT32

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


def attributes(axes: Sequence[WindowAxis]) -> dict[str, Any]:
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


def covering(y: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """The opposite of `unfold`. `y` has a value for each window, and the result those of the
    windows that may cover each element, as `[..., *elements, *covers]`."""
    lead = y.rank - len(axes)
    shape = (*y.shape[:lead], *(a.size for a in axes), *(a.reach // a.stride + 1 for a in axes))
    at = indexing.identity(shape)
    near = ((i + a.before) // a.stride - back for a, i, back in zip(axes, at[lead:], at[y.rank :]))
    reads = (dims.minimum(dims.maximum(i, 0), n - 1) for i, n in zip(near, y.shape[lead:]))
    return y.view(shape, [*at[:lead], *reads])


def sum_covers(terms: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """For `terms` that are laid out as by `covering`, each element's sum over the windows that do
    cover it. A pool's gradient thus gathers, and needs no scatter."""
    first = terms.rank - len(axes)
    for n, axis in enumerate(axes, first):
        place = fn.positions(terms, n - len(axes)) + axis.before
        window = place / axis.stride - fn.positions(terms, n)
        tap = place - window * axis.stride
        is_tap = (tap <= axis.reach) & fn.rem(tap, axis.dilation).equal(0)
        terms = fn.where(is_tap & (window >= 0) & (window < axis.count), terms, 0)
    # Stored, or a reduction that follows would gather it again in each of its passes.
    return terms.graph.emit(ops.Copy(), fn.reduce(terms, "sum", range(first, terms.rank)))


# Convolution


def conv(x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1) -> Tensor:
    """Convolve `x` by `w`, which is `[filters, channels / groups, *window]`."""
    return fn.conv(x, w, ops.Conv(groups=groups, **attributes(axes)))


def conv_transpose(
    x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int = 1, extra: Sequence[Dim] = ()
) -> Tensor:
    """The transposed convolution of `x` by `w`, which is `[channels, filters / groups, *window]`.

    The padding of `axes` is cut off the result, and `extra` elements are added at each axis's end.
    """
    apply = partial(_polyphase, axes=axes, groups=groups, extra=extra)

    def with_any_weights() -> list[Tensor]:
        # The zeros that pad `x` would make NaN of results that use only the finite weights.
        finite = abs(w) < np.inf
        uses_others = apply(x.like(1).broadcast_to(x.shape), (~finite).astype(w.dtype)) > 0
        return [fn.where(uses_others, apply(x, w), apply(x, fn.where(finite, w, 0)))]

    is_padded = any(axis.window > axis.stride or axis.dilation > 1 for axis in axes)
    if w.dtype not in FLOATS or not is_padded:
        return apply(x, w)
    if (weights := static_value(w, large=True)) is not None:
        return apply(x, w) if np.isfinite(weights).all() else with_any_weights()[0]
    all_finite = fn.reduce((abs(w) < np.inf).astype(INT32), "min", range(w.rank)) > 0
    return control.branch(all_finite, lambda: [apply(x, w)], with_any_weights)[0]


def _polyphase(
    x: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int, extra: Sequence[Dim]
) -> Tensor:
    """A transposed convolution by the polyphase decomposition.

    Along an axis, the outputs at one position modulo the stride are a *phase*, and each phase is an
    ordinary convolution by every `stride`-th tap, reversed. Only along a dilated axis are zeros put
    between the input's elements instead.
    """
    axes, extra = list(axes), extra or [0] * len(axes)
    lengths = [(a.size - 1) * a.stride + a.reach + 1 + more for a, more in zip(axes, extra)]
    for n, axis in enumerate(axes):
        if axis.dilation > 1:
            x = _with_gaps(x, 2 + n, axis.stride)
            axes[n] = replace(axis, size=x.shape[2 + n], stride=1)
    cuts = list(map(_needless_steps, axes, lengths))
    y = _join_phases(x, w, cuts, groups, [])
    space = [size * axis.stride for size, axis in zip(y.shape[1:-1:2], axes)]
    y = y.reshape([y.shape[0], *space, y.shape[-1]]).move_axis(-1, 1)
    for n, (axis, cut, length) in enumerate(zip(axes, cuts, lengths), 2):
        start = cut.before * axis.stride
        y = _pad_or_crop(y, n, start - axis.before, length - axis.after - start - y.shape[n])
    return y


def _needless_steps(axis: WindowAxis, length: Dim) -> WindowAxis:
    """`axis`, with `before` and `after` as the number of outputs that each phase can leave out by
    padding less, since they would be cut off the result of this `length`."""
    shortest, longest = ((axis.window - n) // axis.stride * axis.dilation for n in (axis.stride, 1))
    surplus = (axis.size + longest) * axis.stride - length + axis.after
    before, after = (
        max(min(cut // axis.stride, most), 0) if isinstance(cut, int) else 0
        for cut, most in ((axis.before, shortest), (surplus, longest))
    )
    return replace(axis, before=before, after=after)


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
    space = [a.size + reach - a.before - a.after for a, reach in zip(axes, reaches)]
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
        WindowAxis(a.size, n, 1, a.dilation, (n - 1) * a.dilation - a.before, reach - a.after)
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
    spaced = _pad_or_crop(x.unsqueeze(axis + 1), axis + 1, 0, step - 1)
    shape = (*x.shape[:axis], size * step, *x.shape[axis + 1 :])
    return _pad_or_crop(spaced.reshape(shape), axis, 0, 1 - step)


def _pad_or_crop(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    """Add zeros at the ends of an axis. A negative amount crops."""
    length = before + x.shape[axis] + after
    x.graph.require_at_most(
        0, length, f"cannot pad axis {axis} of {x.type} by {before} and {after}"
    )
    ends = ([dims.maximum(n, 0) * (a == axis) for a in range(x.rank)] for n in (before, after))
    return fn.pad(x, next(ends), next(ends)).narrow(axis, dims.maximum(-before, 0), length)


def input_gradient(g: Tensor, w: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    """The cotangent of `x` in `conv(x, w, axes, groups)`, given `g`, that of the result.

    It does not check weights that are inputs. That would put a branch in each layer of a backward
    pass, for the sake of a result that is not finite and so has no derivative.
    """
    ends = list(zip(axes, g.shape[2:]))
    unread = [a.before + a.size + a.after - (n - 1) * a.stride - a.reach - 1 for a, n in ends]
    transposed = _polyphase if w.base.constant is None else conv_transpose
    y = transposed(g, w, [replace(axis, size=n) for axis, n in ends], groups, unread)
    shape = (*y.shape[:2], *(axis.size for axis in axes))
    return y.view(shape, indexing.identity(shape))


def filter_gradient(g: Tensor, x: Tensor, axes: Sequence[WindowAxis], groups: int) -> Tensor:
    """The cotangent of `w` in `conv(x, w, axes, groups)`, as a product whose K is the pixels.

    Its A is only a view of the padded image, so there is no im2col copy.
    """
    window, pixels = tuple(axis.window for axis in axes), (g.shape[0], *g.shape[2:])
    depth, filters, count = x.shape[1] // groups, g.shape[1] // groups, dims.product(pixels)
    before, after = [0, *(a.before for a in axes), 0], [0, *(a.after for a in axes), 0]
    padded = fn.pad(x.move_axis(1, -1), before, after)
    padded = padded if padded.is_reshape else x.graph.emit(ops.Copy(), padded)
    group, row, k = indexing.identity(shape := (groups, dims.product(window) * depth, count))
    image, *pixel = indexing.unravel(k, pixels)
    *tap, channel = indexing.unravel(row, (*window, depth))
    under = (i * a.stride + t * a.dilation for a, i, t in zip(axes, pixel, tap))
    patches = padded.view(shape, [image, *under, group * depth + channel])
    columns = g.move_axis(1, -1).reshape((count, groups, filters)).move_axis(1, 0)
    product = fn.matmul(patches, columns).reshape((groups, *window, depth, filters))
    product = product.transpose([0, -1, -2, *range(1, len(axes) + 1)])
    return product.reshape((groups * filters, depth, *window))
