"""`np.pad`."""

from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.frontends.decompositions import movement
from tenjit.frontends.numpy.conversion import as_sequence, as_tensor, expect, implements
from tenjit.frontends.numpy.values import Size, Traced, as_dim, call

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
_BORDERS = ("edge", "reflect", "symmetric", "wrap")


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """For each axis, what goes before and what goes after."""
    rows = as_sequence(given)
    if not all(isinstance(row, list | tuple) or np.ndim(row) for row in rows):
        rows = [rows]
    rows = [list(row) * (2 if len(row) == 1 else 1) for row in rows]
    if len(rows) not in (1, rank) or any(len(row) != 2 for row in rows):
        raise ValueError(f"expected one value, one pair, or a pair for each of {rank} axes")
    return rows * rank if len(rows) == 1 else rows


def _filling(x: Tensor, axis: int, side: int, width: Dim, mode: str, option: Any) -> Tensor:
    """What to put before (side 0) or after (side 1) an axis. It broadcasts."""
    if mode in ("constant", "empty"):
        return as_tensor(call(np.asarray, option), x.dtype)
    size = x.shape[axis]
    x.graph.require_at_most(dims.minimum(width, 1), size, f"cannot extend the empty axis {axis}")
    length = 1 if mode == "linear_ramp" else size if option is None else as_dim(option)
    length = dims.minimum(length, size)
    border = Traced.owning(x.narrow(axis, side * (size - length), length))
    if mode == "linear_ramp":
        edge = border.squeeze(axis)
        ramp = call(np.linspace, option, edge, Size.of(width), False, dtype=x.dtype, axis=axis)
        return as_tensor(np.flip(ramp, axis) if side else ramp)
    value = _STATISTICS[mode](border, axis, keepdims=True)
    rounds = value.dtype != x.dtype and x.dtype.kind in "iu"
    return as_tensor(np.rint(value) if rounds else value, x.dtype)


@implements(np.pad)
def pad(
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = 0,
    stat_length: Any = None,
    reflect_type: str = "even",
) -> Traced:
    expect("mode", mode, "constant", "empty", "linear_ramp", *_BORDERS, *_STATISTICS)
    expect("reflect_type", reflect_type, "even")
    x = as_tensor(array)
    if isinstance(pad_width, dict):
        pad_width = [
            as_sequence(pad_width.get(n, pad_width.get(n - x.rank, 0))) for n in range(x.rank)
        ]
    given = {"constant": constant_values, "empty": 0, "linear_ramp": end_values}
    options = _pairs(given.get(mode, stat_length), x.rank)
    for axis, pair in enumerate(_pairs(pad_width, x.rank)):
        widths = before, after = [as_dim(width) for width in pair]
        x.graph.require_at_most(0, dims.minimum(before, after), "a width cannot be negative")
        if widths == [0, 0]:
            continue
        if mode in _BORDERS:
            x = movement.pad(x, [axis], [before], [after], mode)
            continue
        first, last = (
            _filling(x, axis, side, width, mode, option).broadcast_to(
                (*x.shape[:axis], width, *x.shape[axis + 1 :])
            )
            for side, (width, option) in enumerate(zip(widths, options[axis]))
        )
        x = fn.concat([first, x, last], axis)
    return Traced.owning(x)
