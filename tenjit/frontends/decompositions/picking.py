"""Reading and writing through arrays of indices, by the rules that NumPy and PyTorch share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tenjit.dialect import Tensor, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, INT64, DType
from tenjit.frontends.decompositions.rearranging import fitted


def refusing_negatives(indices: Tensor) -> Tensor:
    """As int64, in which a negative index fails the call and does not count from the end."""
    indices = indices.astype(INT64)
    return fn.where(indices < 0, np.iinfo(INT64).min, indices)


def kind_for(dtype: DType, kind: ops.Kind) -> ops.Kind:
    """The sum of bools is whether any is true, and their product whether all are."""
    on_bools: dict[ops.Kind, ops.Kind] = {"sum": "max", "prod": "min"}
    return on_bools.get(kind, kind) if dtype == BOOL else kind


@dataclass(frozen=True)
class Picks:
    """Indices for each of `axes`. They broadcast, and a result has their axes from `place` on."""

    axes: Sequence[int]
    indices: Sequence[Tensor]
    place: int

    def take(self, x: Tensor) -> Tensor:
        if list(self.axes) == [self.place]:
            return fn.take(x, self.indices[0], self.place)
        picked = fn.take_nd(x.transpose(leading(self.axes, x.rank)), self.indices)
        count = picked.rank - x.rank + len(self.axes)
        return picked.transpose(_swapped(count, self.place, picked.rank))

    def put(self, x: Tensor, values: Tensor, op: ops.Scatter) -> Tensor:
        """`values` broadcast to what `take` gives."""
        order = leading(self.axes, x.rank)
        picked = shapes.broadcast(x.graph, *(index.shape for index in self.indices))
        rest = [x.shape[axis] for axis in order[len(self.axes) :]]
        values = fitted(values, (*rest[: self.place], *picked, *rest[self.place :]))
        values = values.transpose(_swapped(self.place, len(picked), values.rank))
        updated = fn.put_nd(x.transpose(order), self.indices, values, op)
        return updated.transpose([order.index(axis) for axis in range(x.rank)])


def leading(axes: Sequence[int], rank: int) -> list[int]:
    """The order that puts `axes` first."""
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _swapped(first: int, second: int, rank: int) -> list[int]:
    """The order in which the `first` leading axes trade places with the `second` after them."""
    return [*range(first, first + second), *range(first), *range(first + second, rank)]
