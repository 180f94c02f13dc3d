"""The primitives that compute nothing: constants, views, data movement, and ops on sizes."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Call, Dim, Shape, Symbol, Variable
from tenjit.dialect.indexing import Position
from tenjit.dialect.tj import Declarations, Flag, Op
from tenjit.dialect.types import INT64, Array, DType, TensorType, bits_of
from tenjit.errors import InputError


class Constant(Op):
    """A small array, held in the IR."""

    value: Array
    dtype: DType
    operands = ()
    derivatives = ()

    def infer(self) -> TensorType:
        return TensorType(self.value.shape, self.dtype)

    def evaluate(self) -> Array:
        return self.value


class Weight(Op):
    """A large array, held under `key` in the graph's side table."""

    key: str
    shape: Shape
    dtype: DType
    operands = ()
    derivatives = ()

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


class Iota(Op):
    """The int64 vector `0, 1, 2, ...`."""

    shape: Shape
    operands = ()
    derivatives = ()

    def infer(self) -> TensorType:
        self.check(len(self.shape) == 1, "one axis")
        return TensorType(self.shape, INT64)

    def evaluate(self) -> Array:
        return np.arange(dims.estimate(self.shape[0]), dtype=INT64)


class Sizes(Op):
    """An int64 vector of symbolic sizes."""

    values: tuple[Dim, ...]
    operands = ()
    derivatives = ()

    def infer(self) -> TensorType:
        return TensorType((len(self.values),), INT64)

    def evaluate(self) -> Array:
        return np.array(self.values, INT64)


class Require(Op):
    """A condition on sizes, checked as soon as they are known: `zero` must be 0."""

    zero: Dim
    message: str
    #: Whether the program itself asks for it, so that it counts though no result needs its block.
    asserted: Flag = False
    operands = ()
    result = None
    derivatives = ()

    def infer(self) -> None:
        return None

    def evaluate(self) -> None:
        if self.zero != 0:
            raise InputError(self.message)


class View(Op):
    """`result[i0, i1, ...] = x[index]`: any reshape, transpose, slice or broadcast."""

    shape: Shape
    index: Position

    def infer(self, x: TensorType) -> TensorType:
        self.check(len(self.index) == x.rank, "one index for each axis", x)
        self.check(all(size >= 0 for size in self.shape if isinstance(size, int)), "sizes >= 0")
        return TensorType(self.shape, x.dtype)

    def at(self, position: Position) -> Position:
        """The position in the operand that `position` in the result reads."""
        return indexing.apply(self.index, self.shape, position)

    def evaluate(self, x: Array) -> Array:
        shape = tuple(map(dims.estimate, self.shape))
        if 0 in shape:
            return np.empty(shape, x.dtype)
        if x.dtype != object and (strided := self._strided(x, shape)) is not None:
            return strided
        return np.broadcast_to(x[_positions(self.index, shape)], shape)

    def _strided(self, x: Array, shape: tuple[int, ...]) -> Array | None:
        """The result without a copy, if strides can express it. Weights stay mapped that way."""
        offset = dims.join_digits(dims.total(i * s for i, s in zip(self.index, x.strides)))
        strides = [indexing.stride(offset, axis) for axis in indexing.identity(shape)]
        if None in strides:
            return None
        corner: Any = (*(slice(start, None) for start in self.at((0,) * len(shape))), ...)
        raw = bits_of(x[corner])  # as_strided knows only NumPy's own types.
        return as_strided(raw, shape, strides, writeable=False).view(x.dtype)  # type: ignore[arg-type]


class Update(Op):
    """`x`, with `result[index] = values[i0, i1, ...]`: the mirror of a view.

    `extents` is the shape of `values`. The index map must send no two positions to the same place.
    """

    extents: Shape
    index: Position
    operands = ("x", "values")

    def infer(self, x: TensorType, values: TensorType) -> TensorType:
        self.check(len(self.index) == x.rank, "one index for each axis", x)
        part = TensorType(self.extents, x.dtype)
        self.check(values == part, f"values of {part}", values)
        return x

    def evaluate(self, x: Array, values: Array) -> Array:
        result = np.array(x)
        if values.size:
            *positions, _ = _positions(self.index, values.shape)
            result[tuple(np.broadcast_to(each, values.shape) for each in positions)] = values
        return result


def _positions(index: Position, shape: tuple[int, ...]) -> Any:
    """The NumPy key that an index map over `shape` stands for."""
    grid = dict(zip(indexing.identity(shape), np.indices(shape, sparse=True)))
    return (*(_on_grid(entry, grid) for entry in index), ...)


def _on_grid(dim: Dim, grid: Mapping[Dim, Array]) -> Array:
    """The value of an index expression at every position, given that of each index."""
    if isinstance(dim, Variable):
        return grid[dim]
    if isinstance(dim, Call):
        functions = {"floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum}
        args = [_on_grid(arg, grid) for arg in dim.args]
        return reduce(functions.get(dim.function, np.maximum), args)
    parts = (
        reduce(np.multiply, [_on_grid(atom, grid) for atom in monomial], np.array(scale))
        for monomial, scale in dims.terms(dim).items()
    )
    return sum(parts, np.array(0))


class Concat(Op):
    """`x`, then `y`, along `axis`. Longer lists are trees of these."""

    axis: int
    operands = ("x", "y")

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        axis = self.axis
        self.check(0 <= axis < x.rank == y.rank and x.dtype == y.dtype, "one type and rank", x, y)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        self.check((y.shape[:axis], y.shape[axis + 1 :]) == (before, after), "equal sizes", x, y)
        return TensorType((*before, x.shape[axis] + y.shape[axis], *after), x.dtype)

    def evaluate(self, x: Array, y: Array) -> Array:
        return np.concatenate([x, y], self.axis)


class Gather(Op):
    """`np.take(x, indices, axis)`. The indices must be in range, which `check_index` ensures."""

    axis: int
    operands = ("x", "indices")

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        self.check(0 <= self.axis < x.rank, f"an axis {self.axis}", x)
        self.check(indices.dtype == INT64, "int64 indices", indices)
        shape = (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :])
        return TensorType(shape, x.dtype)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.take(x, indices, self.axis)


# Data-dependent sizes and control flow. The host program runs these ops, and no kernel does.


class Bind(Op):
    """Sets `symbols` to the elements of `x`. A negative one fails the call with `message`.

    A bounded symbol is a promise that its element is in range, which is not checked.
    """

    symbols: Declarations
    message: str
    result = None
    derivatives = ()

    def infer(self, x: TensorType) -> None:
        self.check(x == TensorType((len(self.symbols),), INT64), "an int64 for each symbol", x)
        self.check(all(isinstance(symbol, Symbol) for symbol in self.symbols), "symbols")


class Holds(Op):
    """Whether the size `nonzero` is not 0, as the `i1` that `scf.if` and `scf.condition` take."""

    nonzero: Dim
    operands = ()
    result = "flag"
    derivatives = ()

    def infer(self) -> None:
        return None


class Rebind(Op):
    """`x` with new symbols for some sizes. They get their values when `scf` forwards the result."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        fits = (new == old or isinstance(new, Symbol) for new, old in zip(self.shape, x.shape))
        self.check(len(self.shape) == x.rank and all(fits), "a symbol for each new size", x)
        return TensorType(self.shape, x.dtype)


class Seed(Op):
    """The int64 seed of a call's random numbers, which the host program draws into `symbol`.

    If `counted`, it is the number of the call instead, from 1.
    """

    symbol: Dim
    counted: bool = False
    operands = ()
    derivatives = ()

    def infer(self) -> TensorType:
        self.check(isinstance(self.symbol, Symbol), "a symbol")
        return TensorType((), INT64)
