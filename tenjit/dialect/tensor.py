"""The tracer that every front end and pass builds with: an MLIR value that acts like an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from mlir import ir

from tenjit.dialect import dims, indexing, ops, shapes
from tenjit.dialect.dims import Dim, Expr, Shape
from tenjit.dialect.indexing import Position
from tenjit.dialect.lazy import lazy
from tenjit.dialect.types import BOOL, Array, DType, TensorType
from tenjit.errors import ModelError

if TYPE_CHECKING:
    from tenjit.dialect.graph import Graph

#: A number or a symbolic size takes the element type of the tensor that it meets.
Operand: TypeAlias = "Tensor | float | Expr"

_PASSING_ON = ("func.return", "scf.yield", "scf.while", "scf.condition", "tj.bind", "tj.rebind")


def sources_of(location: ir.Location) -> tuple[str, ...]:
    if location.is_a_fused():
        return tuple(source for part in location.locations for source in sources_of(part))
    return (location.name_str,) if location.is_a_name() else ()


class Tensor:
    """A handle to a value in a graph. `==` compares handles; `equal` compares elements.

    Operators broadcast as NumPy does and never promote: both sides have one element type.
    """

    __array_ufunc__ = None

    def __init__(self, graph: Graph, value: ir.Value) -> None:
        self.graph, self.value = graph, value
        self._hash = hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.value == other.value

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'tensor'} {self.type}>"

    # Its type

    @lazy
    def type(self) -> TensorType:
        return self.graph.codec.decode_type(self.value.type)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> Dim:
        return self.type.size

    # Its place in the graph

    @lazy
    def operation(self) -> Any:
        """The MLIR operation that defines it; None for an input."""
        return self.value.owner.operation if isinstance(self.value, ir.OpResult) else None

    @lazy
    def op(self) -> ops.Op | None:
        """The `tj` op that defines it; None for an input or the result of a fused group."""
        if self.operation is None or self.operation.name not in ops.OPS:
            return None
        return self.graph.codec.decode_op(self.operation)

    @property
    def operands(self) -> list[Tensor]:
        return [Tensor(self.graph, value) for value in self.operation.operands] if self.op else []

    @property
    def users(self) -> list[Tensor]:
        """The distinct results that are computed from it directly."""
        results = (result for use in self.value.uses for result in use.owner.results)
        return list(dict.fromkeys(Tensor(self.graph, result) for result in results))

    @property
    def is_used(self) -> bool:
        return next(iter(self.value.uses), None) is not None

    @property
    def is_output(self) -> bool:
        """Whether it leaves the function, or goes to a branch's end, a loop or a binding."""
        return any(use.owner.operation.name in _PASSING_ON for use in self.value.uses)

    @property
    def has_one_user(self) -> bool:
        """Whether it dies with its one user."""
        owners = (use.owner.operation for use in self.value.uses)
        first = next(owners, None)
        return first is not None and all(owner == first for owner in owners)

    @property
    def sources(self) -> tuple[str, ...]:
        return sources_of(self.operation.location) if self.operation is not None else ()

    def unview(self, at: Position | None = None) -> tuple[Tensor, Position]:
        """The tensor behind any views, and where in it `at` lies: by default, the index map."""
        base, position = self, indexing.identity(self.shape) if at is None else at
        while isinstance(base.op, ops.View):
            base, position = base.operands[0], base.op.at(position)
        return base, position

    def locate(self, position: Position) -> tuple[Tensor, Dim]:
        """The tensor behind any views, and the offset of `position` in it."""
        base, index = self.unview()
        return base, indexing.ravel(indexing.apply(index, self.shape, position), base.shape)

    @property
    def is_reshape(self) -> bool:
        """Whether it is all of the tensor behind any views, in the same order."""
        base, offset = self.locate(position := indexing.identity(self.shape))
        return base.size == self.size and offset == indexing.ravel(position, self.shape)

    @property
    def constant(self) -> Array | None:
        """Its value, if it is a constant or a view of one with a fixed shape."""
        match self.op:
            case ops.Constant(value=value):
                return value
            case ops.Weight(key=key):
                return self.graph.weights.get(key)
            case ops.View(shape=shape, index=index) as view:
                fixed = all(isinstance(v, dims.Index) for v in dims.variables(*shape, *index))
                if fixed and (base := self.operands[0].constant) is not None:
                    return view.evaluate(base)
        return None

    @property
    def scalar(self) -> Any:
        """The Python number in every element, if it is a broadcast of one constant; else None."""
        base = self
        while isinstance(base.op, ops.View):
            base = base.operands[0]
        op = base.op
        return op.value.item() if isinstance(op, ops.Constant) and op.value.size == 1 else None

    # Views

    def view(self, shape: Sequence[Dim], index: Sequence[Dim]) -> Tensor:
        """`result[i] = self[index]`, with `index` written in `indexing.identity(shape)`."""
        shape = tuple(shape)
        base, position = self, tuple(0 if n == 1 else i for i, n in zip(index, self.shape))
        if isinstance(self.op, ops.View):
            composed = self.op.at(position)
            if indexing.is_tangled(composed):
                base = self.graph.emit(ops.Copy(), self)
            else:
                base, position = self.operands[0], composed
        if shape == base.shape and position == indexing.identity(shape):
            return base
        return self.graph.emit(ops.View(shape, position), base)

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """One size may be -1."""
        return self.view(*shapes.reshape(self.graph, self.shape, tuple(shape)))

    def transpose(self, order: Sequence[int]) -> Tensor:
        order = [shapes.axis(axis, self.rank) for axis in order]
        if sorted(order) != list(range(self.rank)):
            raise ModelError(f"{order} is not an order of the axes of {self.type}")
        shape = tuple(self.shape[axis] for axis in order)
        position = indexing.identity(shape)
        return self.view(shape, [position[order.index(axis)] for axis in range(self.rank)])

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        moved = order.pop(shapes.axis(source, self.rank))
        order.insert(shapes.axis(destination, self.rank), moved)
        return self.transpose(order)

    def unsqueeze(self, *axes: int) -> Tensor:
        """Insert axes of size 1; `axes` count in the result."""
        rank = self.rank + len(axes)
        new, sizes = shapes.axes(axes, rank), iter(self.shape)
        shape = tuple(1 if axis in new else next(sizes) for axis in range(rank))
        return self.view(shape, [i for a, i in enumerate(indexing.identity(shape)) if a not in new])

    def squeeze(self, *axes: int) -> Tensor:
        gone = shapes.axes(axes, self.rank)
        for axis in gone:
            self.graph.require(self.shape[axis] - 1, f"cannot squeeze axis {axis} of {self.type}")
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in gone)
        kept = iter(indexing.identity(shape))
        return self.view(shape, [0 if axis in gone else next(kept) for axis in range(self.rank)])

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        return self.view(shape, shapes.broadcast_index(self.graph, self.shape, tuple(shape)))

    def with_shape(self, shape: Sequence[Dim], message: str) -> Tensor:
        """The same tensor with its sizes spelt as `shape`, which they must equal at each call."""
        if len(shape) != self.rank:
            raise ModelError(message)
        for actual, expected in zip(self.shape, shape):
            self.graph.require(actual - expected, message)
        return self.view(shape, indexing.identity(tuple(shape)))

    def narrow(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """`length` elements from `start` on, which the caller knows to exist."""
        axis = shapes.axis(axis, self.rank)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        index = list(indexing.identity(shape))
        index[axis] = start + index[axis] * step
        return self.view(shape, index)

    def slice(self, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Tensor:
        """`start:stop:step` along one axis, clamped as Python does."""
        size = self.shape[shapes.axis(axis, self.rank)]
        return self.narrow(axis, *shapes.slice_range(size, start, stop, step), step)

    # Arithmetic

    def astype(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else self.graph.emit(ops.Cast(dtype), self)

    def like(self, value: Operand) -> Tensor:
        """`value` as a tensor; a number or a size becomes a scalar of this element type."""
        if isinstance(value, Expr):
            return self.graph.emit(ops.Sizes((value,))).reshape(()).astype(self.dtype)
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def equal(self, other: Operand) -> Tensor:
        return elementwise(ops.Equal(), self, other)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise(ops.Add(), self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise(ops.Add(), other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise(ops.Sub(), self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise(ops.Sub(), other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise(ops.Mul(), self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise(ops.Mul(), other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise(ops.Div(), self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise(ops.Div(), other, self)

    def __neg__(self) -> Tensor:
        return elementwise(ops.Neg(), self)

    def __abs__(self) -> Tensor:
        return elementwise(ops.Abs(), self)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise(ops.And(), self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise(ops.Or(), self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise(ops.Xor(), self, other)

    def __invert__(self) -> Tensor:
        return self ^ self.graph.constant(True if self.dtype == BOOL else ~self.dtype.type(0))

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise(ops.Less(), self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise(ops.LessEqual(), self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise(ops.Less(), other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise(ops.LessEqual(), other, self)


def elementwise(op: ops.Elementwise, *operands: Operand) -> Tensor:
    """Apply `op` with broadcasting. Numbers take the type of the last tensor among `operands`."""
    model = [operand for operand in operands if isinstance(operand, Tensor)][-1]
    tensors = [model.like(operand) for operand in operands]
    shape = shapes.broadcast(model.graph, *(tensor.shape for tensor in tensors))
    return model.graph.emit(op, *(t.broadcast_to(shape) if t.rank else t for t in tensors))
