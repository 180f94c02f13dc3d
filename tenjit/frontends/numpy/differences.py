"""Finite differences, and their inverse."""

import operator
from typing import Any

import numpy as np

from tenjit.dialect.types import FLOAT64, FLOATS
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    along,
    as_array,
    as_axis,
    as_sequence,
    as_tensor,
    example,
    expect,
    implements,
)
from tenjit.frontends.numpy.shaping import moveaxis
from tenjit.frontends.numpy.values import Traced, call


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, order = as_array(a), operator.index(n)
    if order < 0:
        raise ValueError("the order cannot be negative")
    if not order:
        return x
    axis = as_axis(axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [as_array(part) for part in (prepend, x, append) if part is not None]
    x = call(np.concatenate, [p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(order):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(None, -1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


FUNCTIONS[np.ediff1d] = lambda ary: diff(as_array(ary).ravel())


def _derivative(f: Any, spacing: Any, edge_order: int) -> Any:
    """Along the last axis: the slopes of the parabolas through each three neighbours."""
    size, message = f.memory.shape[-1], f"a gradient needs more than {edge_order} element(s)"
    f.tensor.graph.require_at_most(edge_order + 1, size, message)
    if np.ndim(spacing):
        message = "a spacing is a scalar, or one coordinate for each element"
        steps = diff(Traced.owning(as_tensor(spacing, FLOAT64).with_shape([size], message)))
        slopes, share = diff(f) / steps, steps[:-1] / (steps[:-1] + steps[1:])
        inner = slopes[..., :-1] * (1 - share) + slopes[..., 1:] * share
    else:
        slopes, inner = diff(f) / spacing, (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:  # A chord's slope is the mean of the parabola's at its ends.
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return np.concatenate([first, inner, last], -1).astype(f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = x if (x := as_array(f)).dtype in FLOATS else x.astype(FLOAT64)
    axes = range(x.ndim) if axis is None else as_sequence(axis)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("give one spacing, or one for each axis")
    if edge_order not in (1, 2):
        raise ValueError("edge_order must be 1 or 2")
    results = tuple(
        moveaxis(_derivative(moveaxis(x, n, -1), spacing, edge_order), -1, n)
        for n, spacing in zip(axes, spacings)
    )
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = moveaxis(y, axis, -1)
    if x is not None:
        dx = diff(x if np.ndim(x) == 1 else moveaxis(x, axis, -1))
    return (dx * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    x, half = moveaxis(p, axis, -1), period / 2
    steps = diff(x)
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    expect("dtype", np.result_type(x.dtype, example(period)), *FLOATS)
    return moveaxis(np.concatenate([x[..., :1], x[..., 1:] + jumps.cumsum(-1)], -1), -1, axis)
