"""The notation in which the factorisations are written.

They work on tensors `[rows, columns, lanes]`, with a matrix in each *lane*, and all lanes take the
same steps. So vectors run across a batch of small matrices, and along the rows of a single large
one. Rows, columns and scalars keep all three axes, and broadcast as they should.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tenjit.dialect import control, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.graph import Tensor
from tenjit.dialect.types import COMPLEXES

#: Rows and columns. The bounds of a slice are symbolic integers, and are not checked.
Key: TypeAlias = tuple[Dim | slice, Dim | slice]


class Matrix:
    """A variable that holds a tensor. Assigning to a part of it traces an update in place."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, key: Key) -> Tensor:
        return self.tensor.view(*self._window(key))

    def __setitem__(self, key: Key, values: Tensor) -> None:
        shape, index = self._window(key)
        self.tensor = fn.update_at(self.tensor, index, values.broadcast_to(shape))

    def _window(self, key: Key) -> tuple[Shape, indexing.Position]:
        starts, shape = [], []
        for entry, size in zip((*key, slice(None)), self.tensor.shape):
            span = entry if isinstance(entry, slice) else slice(entry, entry + 1)
            starts.append(0 if span.start is None else span.start)
            shape.append((size if span.stop is None else span.stop) - starts[-1])
        return tuple(shape), tuple(a + i for a, i in zip(starts, indexing.identity(tuple(shape))))


def assign(variables: Sequence[Matrix], tensors: Sequence[Tensor]) -> None:
    for variable, tensor in zip(variables, tensors, strict=True):
        variable.tensor = tensor


def repeat(start: Dim, stop: Dim, *changed: Matrix) -> Callable[[Callable[[Dim], None]], None]:
    """A decorator that traces its function as the body of `for i in range(start, stop)`."""

    def trace(body: Callable[[Dim], None]) -> None:
        def iteration(i: Dim, carries: list[Tensor]) -> list[Tensor]:
            assign(changed, carries)
            body(i)
            return [variable.tensor for variable in changed]

        if stop - start == 1:
            body(start)
        elif not dims.is_nonnegative(start - stop):
            first = [variable.tensor for variable in changed]
            assign(changed, control.for_range(first[0].graph, (start, stop, 1), iteration, first))

    return trace


def transposed(x: Tensor) -> Tensor:
    return x.move_axis(0, 1)


def hermitian(x: Tensor, axis: int) -> Tensor:
    """The Hermitian matrices that have the lower triangles of `x`, whose rows are along `axis`."""
    i, j, mirrored = fn.positions(x, axis), fn.positions(x, axis + 1), x.move_axis(axis, axis + 1)
    return fn.where(i > j, x, fn.where(i < j, fn.conj(mirrored), fn.real(x).astype(x.dtype)))


def total(x: Tensor, axis: int) -> Tensor:
    return fn.reduce(x, "sum", [axis], keepdims=True)


def largest(x: Tensor, *axes: int) -> Tensor:
    return fn.reduce(x, "max", axes, keepdims=True)


def stored(x: Tensor) -> Tensor:
    """`x` in a buffer, for a vector that each row of a matrix would otherwise compute again."""
    return x.graph.emit(ops.Copy(), x)


def product(a: Tensor, b: Tensor) -> Tensor:
    return fn.matmul(a.move_axis(2, 0), b.move_axis(2, 0)).move_axis(0, 2)


def filled(like: Tensor, rows: Dim, columns: Dim, value: float = 0) -> Tensor:
    return like.like(value).broadcast_to((rows, columns, like.shape[2]))


def identity(like: Tensor, rows: Dim, columns: Dim) -> Tensor:
    ones = filled(like, rows, columns, 1)
    return fn.where(fn.positions(ones, 0).equal(fn.positions(ones, 1)), ones, 0)


def magnitude(x: Tensor) -> Tensor:
    """`abs(x)`, or for a complex number something near it that needs no square root."""
    return fn.maximum(abs(fn.real(x)), abs(fn.imag(x))) if x.dtype in COMPLEXES else abs(x)


def times(x: Tensor, real: Tensor) -> Tensor:
    return fn.each_part(lambda part: part * real, x)


def divided(x: Tensor, real: Tensor) -> Tensor:
    return fn.each_part(lambda part: part / real, x)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Each lane's own `rows` of `x`. They are a column of integers, and are not checked."""
    _, width, lanes = x.shape
    if lanes == 1:
        return x.graph.emit(ops.Gather(0), x, rows.reshape(rows.shape[:1]))
    offsets = (rows * width + fn.positions(x, 1)) * lanes + fn.positions(x, 2)
    return x.graph.emit(ops.Gather(0), x.reshape((x.size,)), offsets)
