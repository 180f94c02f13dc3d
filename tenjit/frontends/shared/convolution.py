"""Convolution of channels-first tensors, and its transpose."""

from collections.abc import Sequence

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.errors import UnsupportedError
from tenjit.frontends.shared.checks import expect
from tenjit.frontends.shared.padding import pad
from tenjit.frontends.shared.windows import Axis, Ints, sliding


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
    and `extra` elements are added at each axis's end."""
    after = [more - axis.after for axis, more in zip(axes, extra or [0] * len(axes))]
    return pad(_spread(x, w, axes, groups), range(2, x.rank), [-a.before for a in axes], after)


def _spread(x: Tensor, w: Tensor, axes: Sequence[Axis], groups: int) -> Tensor:
    """The whole transposed convolution, as an ordinary one with the filters reversed.

    Where the stride divides the window, each of the `stride` phases of the result gets filters of
    its own. Along any other axis, zeros go between the input's elements.
    """
    phases = [a.stride if a.window % a.stride == 0 and a.dilation == 1 else 1 for a in axes]
    full = []
    for n, (axis, count) in enumerate(zip(axes, phases)):
        x = _with_gaps(x, 2 + n, axis.stride // count)
        reach = (axis.window // count - 1) * axis.dilation
        full.append(Axis(x.shape[2 + n], axis.window // count, 1, axis.dilation, reach, reach))
    rank, depth, filters = len(axes), w.shape[0] // groups, w.shape[1] * groups
    window = [axis.window for axis in full]
    w = w.reshape([groups, depth, w.shape[1], *_interleave(window, phases)])
    w = w.transpose([0, 2, *range(4, w.rank, 2), 1, *range(3, w.rank, 2)])
    w = w.reshape([filters * dims.product(phases), depth, *window])
    for n in range(2, w.rank):
        w = w.slice(n, None, None, -1)
    y = conv(x, w, full, groups)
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
    spaced = pad(x.unsqueeze(axis + 1), [axis + 1], [0], [step - 1])
    shape: Shape = (*x.shape[:axis], size * step, *x.shape[axis + 1 :])
    return pad(spaced.reshape(shape), [axis], [0], [1 - step])
