"""Emits the code for one element of any tensor in a fusion group.

A schedule builds the loops, and asks for the element of a tensor at a position. `Elements` follows
the ops and index maps from there back to loads. It emits each value once, in the outermost loop
that can hold it. If the position contains `b.lanes(n)`, the same code comes out as vectors.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen import elementwise
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Index, Variable
from tenjit.dialect.groups import Group, reads
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import INT64, widened
from tenjit.target import Processor

#: A point of the iteration space: the value of each axis that positions are written in. A value
#: may be a formula of loop variables, whose values the point then holds too.
Point: TypeAlias = Mapping[Variable, Dim]


def point_at(shape: dims.Shape, position: Position) -> dict[Variable, Dim]:
    """The point of a domain of `shape` whose coordinates are `position`."""
    axes = indexing.identity(shape)
    return {axis: entry for axis, entry in zip(axes, position) if isinstance(axis, Variable)}


def resolve(dim: Dim, point: Point) -> Dim:
    """Substitute the values of `point` for the axes in `dim`."""
    # In two steps, so that axes that were merged add up again before any lane is involved.
    return dims.substitute(dims.substitute(dim, point), point)


@dataclass(frozen=True)
class Offset:
    """Where an element lies in its buffer: a formula of axes, and the point that it is taken at."""

    formula: Dim
    point: Point

    @cached_property
    def value(self) -> Dim:
        return resolve(self.formula, self.point)


def _needs_loop_guard(tensor: Tensor, position: Position, point: Point) -> bool:
    """Whether a load reads a fixed index on an axis that may be empty.

    Such a load must not be hoisted: only the loops around it, by not running, keep it in bounds.
    """
    symbolic = (
        (resolve(at, point), n) for at, n in zip(position, tensor.shape) if dims.variables(n)
    )
    fixed = (
        (at, n) for at, n in symbolic if not any(isinstance(v, Index) for v in dims.variables(at))
    )
    return not all(dims.is_nonnegative(at) and dims.is_nonnegative(n - 1 - at) for at, n in fixed)


def index_checks(group: Group) -> list[Tensor]:
    return [member for member in group.members if isinstance(member.op, ops.CheckIndex)]


@dataclass(frozen=True)
class _Emitted:
    value: Value
    #: The loop depth at which it was emitted: the outermost where all its operands are available.
    depth: int


class Elements(ABC):
    """The emitter for one group. A value is a scalar unless it varies along a vectorised axis."""

    #: The depth of the outermost region that a load may be hoisted to.
    outermost = 0

    def __init__(self, group: Group, buffers: Mapping[Tensor, Pointer], target: Processor) -> None:
        self.group, self.buffers, self.target = group, buffers, target
        self._bound: dict[Tensor, _Emitted] = {}
        for prefix, tensors in ("in", group.inputs), ("out", group.results):
            for number, tensor in enumerate(tensors):
                b.label(buffers[tensor].ssa, f"{prefix}{number}")

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Supply the current element of `tensor`. A schedule binds its anchor (a matmul's sum,
        say), and the epilogue is then computed from that value."""
        if widened(tensor.dtype) != tensor.dtype:
            raw = elementwise.to_storage(value, tensor.dtype, self.target)
            value = elementwise.from_storage(raw, tensor.dtype, self.target)
        self._bound[tensor] = _Emitted(value, b.depth())

    def unbind(self, tensor: Tensor) -> None:
        self._bound.pop(tensor, None)

    def value(self, tensor: Tensor, position: Position, point: Point | None = None) -> Value:
        """The element of `tensor` at `position`, whose axes take their values from `point`."""
        return self._element(tensor, position, point or {}).value

    def store(self, result: int, point: Point) -> None:
        """Compute and write the element at `point` of the group's result number `result`."""
        tensor, position = self.group.stores[result]
        raw = elementwise.stored(self.value(tensor, position, point), tensor.dtype, self.target)
        offset = resolve(indexing.ravel(position, tensor.shape), point)
        self._write(self.buffers[self.group.results[result]], offset, raw)

    def store_all(self, point: Point) -> None:
        for result in range(len(self.group.results)):
            self.store(result, point)

    def epilogue(self, anchor: Tensor, position: Position, value: Value) -> None:
        """Given the anchor's element at `position`, compute and store the group's results."""
        if isinstance(anchor.op, ops.Matmul) and anchor.op.upper:  # The rest may not be computed.
            value = b.select(b.number(position[-2]) <= position[-1], value, 0)
        self.bind(anchor, value)
        self.store_all(point_at(anchor.shape, position))

    def address(self, tensor: Tensor, position: Position) -> Pointer:
        base, offset = tensor.locate(position)
        return self.buffers[base] + offset

    @abstractmethod
    def _report(self, check: int, index: Value, extent: Dim) -> None:
        """Record a failed index check, given its number, the bad index and the size of the axis."""

    def _read(self, buffer: Pointer, offset: Offset) -> Value:
        return buffer[offset.value]

    def _write(self, buffer: Pointer, offset: Dim, raw: Value) -> None:
        buffer[offset] = raw

    def _element(self, tensor: Tensor, position: Position, point: Point) -> _Emitted:
        if tensor in self._bound:
            return self._bound[tensor]
        axes = dims.variables(*position)
        axes |= dims.variables(*(point[axis] for axis in axes if axis in point))
        where = frozenset((axis, point[axis]) for axis in axes if axis in point)
        key: Hashable = (tensor, position, where)
        if (emitted := b.recall(key)) is None:
            emitted = self._emit(tensor, position, point)
            b.remember(key, emitted, emitted.depth)
        return emitted

    def _emit(self, tensor: Tensor, position: Position, point: Point) -> _Emitted:
        op = tensor.op
        is_computed = isinstance(op, ops.Iota | ops.Sizes | ops.Constant | ops.Seed)
        if tensor in self.buffers or is_computed or tensor.size == 0:
            offset = Offset(indexing.ravel(position, tensor.shape), point)
            pinned = tensor in self.buffers and _needs_loop_guard(tensor, position, point)
            depth = b.depth() if pinned else max(b.depth_of(offset.value), self.outermost)
            with b.hoisted(depth):
                return _Emitted(self._leaf(tensor, offset), depth)
        needs = reads(tensor, position)
        if isinstance(op, ops.View | ops.Update):
            return self._element(*needs[0], point)
        if isinstance(op, ops.Gather):
            (table, at), indices = needs
            index = self._element(*indices, point)
            with b.hoisted(index.depth):
                row = b.variable(index.value, table.shape[op.axis])
            return self._element(table, (*at[: op.axis], row, *at[op.axis + 1 :]), point)
        assert isinstance(op, ops.Elementwise), f"no schedule has bound {tensor}"
        operands = [self._element(*need, point) for need in needs]
        values, dtypes = [operand.value for operand in operands], [t.dtype for t, _ in needs]
        depth = max(operand.depth for operand in operands)
        if isinstance(op, ops.CheckIndex):  # A bad index is no error if it is broadcast to nothing.
            depth = max(depth, b.depth_of(resolve(indexing.ravel(position, tensor.shape), point)))
        with b.hoisted(depth):
            if isinstance(op, ops.CheckIndex):
                return _Emitted(self._check_index(tensor, values[0], op.extent), depth)
            return _Emitted(elementwise.lower(op, values, dtypes, tensor.dtype, self.target), depth)

    def _leaf(self, tensor: Tensor, offset: Offset) -> Value:
        """The element of a tensor without operands in the group: a load or a computed value."""
        if tensor.size == 0:  # In a loop that never runs, but which this may be hoisted out of.
            return b.constant(0, widened(tensor.dtype))
        if tensor in self.buffers:
            raw = self._read(self.buffers[tensor], offset)
            return elementwise.from_storage(raw, tensor.dtype, self.target)
        match tensor.op:
            case ops.Constant(value=array):
                return b.constant(array.astype(widened(tensor.dtype)).item(), widened(tensor.dtype))
            case ops.Seed(symbol=symbol):
                return b.number(symbol)
            case ops.Sizes(values=(first, *others)):
                value = b.number(first)
                for number, size in enumerate(others, 1):
                    value = b.select(b.number(offset.value).eq(number), size, value)
                return value
        return b.number(offset.value)

    def _check_index(self, tensor: Tensor, index: Value, extent: Dim) -> Value:
        """Wrap a negative index around. One that is out of range is reported and replaced by 0."""
        wrapped = b.select(index < 0, index + extent, index)
        bad = (wrapped < 0) | (wrapped >= extent)
        with b.when(b.any_lane(bad)):
            culprits = b.select(bad, index, np.iinfo(INT64).min)
            culprit = reduce(b.larger, map(culprits.lane, range(culprits.lanes)))
            self._report(index_checks(self.group).index(tensor), culprit, extent)
        return b.select(bad, 0, wrapped)
