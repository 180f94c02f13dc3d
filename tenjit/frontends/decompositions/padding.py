"""Padding and cropping. Every mode but "constant" is a view."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from tenjit.dialect import Tensor, dims, indexing, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.tensor import Operand

#: NumPy's names. "symmetric" repeats the element at the border, and "reflect" does not.
Mode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def remap(x: Tensor, axis: int, length: Dim, source: Callable[[Dim], Dim]) -> Tensor:
    """The view whose position `i` along `axis` shows position `source(i)` of `x`."""
    message = f"cannot fill an axis from the empty axis {axis} of {x.type}"
    x.graph.require_at_most(dims.minimum(length, 1), x.shape[axis], message)
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    index = list(indexing.identity(shape))
    index[axis] = source(index[axis])
    return x.view(shape, index)


def clamp(position: Dim, size: Dim) -> Dim:
    return dims.minimum(dims.maximum(position, 0), size - 1)


def _mirror(position: Dim, size: Dim, repeated: int) -> Dim:
    """`repeated` is 1 if the mirror shows the element at the border again, and otherwise 0."""
    if dims.is_nonnegative(position + size - 1) and dims.is_nonnegative(2 * size - 2 - position):
        inside = dims.maximum(position, -repeated - position)
        return dims.minimum(inside, 2 * size - 2 + repeated - position)
    period = dims.maximum(2 * (size - 1 + repeated), 1)
    return dims.minimum(dims.mod(position, period), dims.mod(-repeated - position, period))


#: For each mode, the position that one outside an axis of some size reads from.
_BORDERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "edge": clamp,
    "reflect": partial(_mirror, repeated=0),
    "symmetric": partial(_mirror, repeated=1),
    "wrap": dims.mod,
}


def _pad_axis(x: Tensor, axis: int, before: Dim, after: Dim, mode: Mode, fill: Tensor) -> Tensor:
    def crop(x: Tensor, length: Dim) -> Tensor:
        message = f"cannot pad axis {axis} of {x.type} by {before} and {after}"
        x.graph.require_at_most(0, length, message)
        return x.narrow(axis, dims.maximum(-before, 0), length)

    length = before + x.shape[axis] + after
    first, last = dims.maximum(before, 0), dims.maximum(after, 0)
    if mode == "constant":
        ahead, behind = ([n if a == axis else 0 for a in range(x.rank)] for n in (first, last))
        return crop(fn.pad(x, ahead, behind, fill), length)
    if first == last == 0:  # A formula that only amounts to the identity would hide the layout.
        return crop(x, length)
    kept = length - first - last
    return remap(crop(x, kept), axis, length, lambda i: _BORDERS[mode](i - first, kept))


def pad(
    x: Tensor,
    axes: Iterable[int],
    before: Sequence[Dim],
    after: Sequence[Dim],
    mode: Mode = "constant",
    value: Operand = 0,
) -> Tensor:
    """Pad each of `axes` in turn. A negative amount crops."""
    fill = x.like(value).reshape(())
    for axis, first, last in zip(axes, before, after, strict=True):
        x = _pad_axis(x, shapes.axis(axis, x.rank), first, last, mode, fill)
    return x
