"""Counts of integers. Each adds its own term, or all add one scalar."""

from tenjit.dialect import Tensor, control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim


def tally(places: Tensor, terms: Tensor, length: Dim) -> Tensor:
    terms = terms if terms.rank else terms.broadcast_to(places.shape)
    terms = terms.with_shape(places.shape, "the weights must have the shape of the values")
    zeros = fn.full(places.graph, (length,), 0, terms.dtype)
    return fn.put_nd(zeros, [places], terms, ops.Scatter("sum"))


def bincount(places: Tensor, terms: Tensor, least: Dim) -> Tensor:
    """A tally of int64s that is as long as they need, and at least `least`."""
    places.graph.require_at_most(0, least, "minlength must not be negative")
    needed = fn.maximum(fn.reduce(places, "max", [0], True), least - 1) + 1
    bounds = fn.concat([needed, fn.minimum(fn.reduce(places, "min", [0], True), 0)], 0)
    return tally(places, terms, control.bind_sizes(bounds, "bincount takes no negative values")[0])
