"""Boolean masks: `x[mask]`, without a data-dependent size where that can be avoided.

At first a *selection* only remembers its array and its mask. Arithmetic on it works on the whole
array, a sum leaves the other elements out, and assigning it back is a `where`. So `x[mask] =
f(x[mask])` fuses like any element-wise code. Any other use gathers the elements.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, ops, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import has_variables
from tenjit.dialect.dims import Shape
from tenjit.frontends.numpy.context import current
from tenjit.frontends.numpy.conversion import as_axes, as_tensor, store, symbolic_parts
from tenjit.frontends.numpy.memory import Storage
from tenjit.frontends.numpy.tracers import FUNCTIONS, Tracer

#: What acts on each element alone, besides ufuncs.
_ELEMENTWISE = {
    *(np.where, np.clip, np.round, np.around, np.isclose),
    *(np.astype, np.ndarray.astype, np.copy, np.ndarray.copy),
}
#: The reductions that take `where=`, and have a value for no elements.
_REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, np.nansum, np.nanmean}


def true_positions(mask: Tensor) -> Tensor:
    """The flat positions where `mask` is true. Equal masks share them, and so share a size."""
    trace = current()
    if (mask := trace.canonical(mask)) not in trace.region.positions:
        trace.region.positions[mask] = sorting.flat_nonzero(mask.reshape((mask.size,)))
    return trace.region.positions[mask]


def _rows(x: Tensor, mask: Tensor) -> Tensor:
    return x.reshape((mask.size, *x.shape[mask.rank :]))


def _expanded(mask: Tensor, rank: int) -> Tensor:
    return mask.unsqueeze(*range(mask.rank, rank))


def _fenced(whole: Tensor, mask: Tensor) -> Tensor:
    """Under `grad`, a `where` keeps the slopes of what is left out, perhaps NaN, from the rest."""
    return fn.where(_expanded(mask, whole.rank), whole, 0) if has_variables(whole.graph) else whole


class _Selection(Storage):
    """The lazy storage of `whole[mask]`, where the mask has the shape of the leading axes."""

    def __init__(self, whole: Tensor, mask: Tensor) -> None:
        self.whole, self.mask = _fenced(whole, mask), current().canonical(mask)
        #: Whether the content still is `whole[mask]`.
        self.is_intact = True
        super().__init__((), whole.dtype, self._gather, self.rank == 1)
        self.load = None

    def _gather(self) -> Tensor:
        return fn.take(_rows(self.whole, self.mask), true_positions(self.mask), 0)

    @property
    def shape(self) -> Shape:
        if self.source:
            return self._shape
        if isinstance(self._content, Tensor):
            return self._content.shape
        return (true_positions(self.mask).size, *self.whole.shape[self.mask.rank :])

    @property
    def rank(self) -> int:
        return self.whole.rank - self.mask.rank + 1

    def replace(self, value: Tensor) -> None:
        super().replace(value)
        self.is_intact = False

    def restart(self) -> None:
        super().restart()
        self.is_intact = False

    def replace_whole(self, whole: Tensor) -> None:
        self.write(whole)
        self.whole, self._content, self.is_intact = _fenced(whole, self.mask), self._gather, True


def select(whole: Tensor, mask: Tensor) -> Tracer:
    return Tracer(_Selection(whole, mask))


def _selection(value: Any, mask: Tensor | None = None, rank: int = 0) -> _Selection | None:
    """The selection behind `value`, if it has one, with this mask and rank if they are given."""
    memory = value.memory if isinstance(value, Tracer) else None
    if not (isinstance(memory, _Selection) and memory.is_intact):
        return None
    memory.check_fresh()
    return memory if mask is None or (memory.mask, memory.rank) == (mask, rank) else None


def call_on_selections(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tracer | None:
    """The result of a call on selections, or None if it needs their elements gathered."""
    first = next(filter(None, map(_selection, args)), None)
    if first is None or "copy" in kwargs or list(symbolic_parts([*kwargs.values()])):
        return None
    if function in _REDUCTIONS and _selection(args[0]) and len(args) < 3 and "where" not in kwargs:
        return _reduce(function, first, *args[1:], **kwargs)
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    if not (is_ufunc or (function in _ELEMENTWISE and (function is not np.where or args[1:]))):
        return None
    if function is np.power and _selection(args[1]) and args[1].dtype.kind == "i":
        return None  # A negative power that is not selected must not fail the call.
    operands = []
    for arg in args:
        if same := _selection(arg, first.mask, first.rank):
            arg = Tracer.owning(same.whole)
        elif isinstance(arg, Tracer | np.ndarray | list | tuple) and np.ndim(arg) >= first.rank:
            return None
        operands.append(arg)
    return select(FUNCTIONS[function](*operands, **kwargs).tensor, first.mask)


def _reduce(function: Any, x: _Selection, axis: Any = None, **options: Any) -> Tracer:
    axes, extra = as_axes(axis, x.rank), x.mask.rank - 1
    inner = [n + extra for n in axes if n]
    if 0 not in axes:
        return select(FUNCTIONS[function](Tracer.owning(x.whole), inner, **options).tensor, x.mask)
    rows, mask = _rows(x.whole, x.mask), x.mask.reshape((x.mask.size,))
    if not options.get("keepdims"):  # Axes that stay apart spare the kernel a division.
        rows, mask, axes = x.whole, x.mask, (*range(x.mask.rank), *inner)
    where = Tracer.owning(_expanded(mask, rows.rank))
    return FUNCTIONS[function](Tracer.owning(rows), axes, where=where, **options)


def update(target: Any, value: Any) -> bool:
    """Do `target[...] = value` if both are selections by one mask, and tell whether they are."""
    old = _selection(target)
    if old is None or (new := _selection(value, old.mask, old.rank)) is None:
        return False
    old.replace_whole(new.whole.astype(old.dtype).broadcast_to(old.whole.shape))
    return True


def assign(x: Tracer, mask: Tensor, value: Any, axis: int = 0) -> None:
    """`x[mask] = value`, where `axis` of the value runs over what is selected."""
    whole, rank = x.tensor, x.ndim - mask.rank + 1
    if not axis and (same := _selection(value, current().canonical(mask), rank)):
        new = same.whole.astype(x.dtype)
    else:
        new = as_tensor(value, x.dtype)
        new = new.squeeze(*range(new.rank - rank)).unsqueeze(*range(rank - new.rank))
        new = new.move_axis(axis, 0)
        if new.shape[0] != 1:
            store(x, Tracer.owning(_scattered(whole, mask, new)))
            return
        new = new.squeeze(0)
    chosen = fn.where(_expanded(mask, whole.rank), new.broadcast_to(whole.shape), whole)
    store(x, Tracer.owning(chosen))


def _scattered(whole: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    constant = mask.constant
    positions = true_positions(mask) if constant is None else as_tensor(np.flatnonzero(constant))
    rows = _rows(whole, mask)
    values = values.broadcast_to((positions.size, *rows.shape[1:]))
    return fn.put_nd(rows, [positions], values, ops.Scatter("set")).reshape(whole.shape)
