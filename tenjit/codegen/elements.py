"""Emits any element of any tensor in a group, from the loads up. Schedules choose the loops."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import reduce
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

#: Where the loops are: the value of each axis that positions are written in. A value may be a
#: formula of other axes, which the point then gives too.
Point: TypeAlias = Mapping[Variable, Dim]
#: Given the number of an index check, the bad index and the axis's size, records the fault.
FaultReport: TypeAlias = Callable[[int, Value, Dim], None]


def point_at(shape: dims.Shape, position: Position) -> dict[Variable, Dim]:
    """The point at which the identity of `shape` is `position`."""
    axes = indexing.identity(shape)
    return {axis: entry for axis, entry in zip(axes, position) if isinstance(axis, Variable)}


def resolve(dim: Dim, point: Point) -> Dim:
    # In two steps, so that axes that were merged add up again before any lane is involved.
    return dims.substitute(dims.substitute(dim, point), point)


def _may_be_absent(tensor: Tensor, position: Position, point: Point) -> bool:
    """Whether it has a fixed place on an axis that may be empty, so that only the loops around
    its reader, by not running, keep it from being read."""
    symbolic = (at for at, size in zip(position, tensor.shape) if not isinstance(size, int))
    used = (dims.variables(resolve(at, point)) for at in symbolic)
    return any(not any(isinstance(each, Index) for each in variables) for variables in used)


def index_checks(group: Group) -> list[Tensor]:
    return [member for member in group.members if isinstance(member.op, ops.CheckIndex)]


@dataclass(frozen=True)
class _Emitted:
    value: Value
    #: The depth of the loop that it stands in: the outermost in which all that it needs is known.
    depth: int


class Elements:
    """A value has one lane unless it differs along a vectorised axis."""

    def __init__(
        self,
        group: Group,
        buffers: Mapping[Tensor, Pointer],
        target: Processor,
        report: FaultReport,
    ) -> None:
        self.group, self.buffers, self.target, self.report = group, buffers, target, report
        self._given: dict[Tensor, _Emitted] = {}

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Supply the element of `tensor` that belongs to the current point, as an anchor does."""
        if widened(tensor.dtype) != tensor.dtype:
            value = self._from_storage(
                elementwise.to_storage(value, tensor.dtype, self.target), tensor
            )
        self._given[tensor] = _Emitted(value, b.depth())

    def unbind(self, tensor: Tensor) -> None:
        self._given.pop(tensor, None)

    def value(self, tensor: Tensor, position: Position, point: Point | None = None) -> Value:
        return self._element(tensor, position, point or {}).value

    def store(self, result: int, point: Point) -> None:
        """Write the element of the group's result that belongs to `point`."""
        tensor, position = self.group.stores[result]
        raw = elementwise.to_storage(self.value(tensor, position, point), tensor.dtype, self.target)
        offset = resolve(indexing.ravel(position, tensor.shape), point)
        self._write(self.buffers[self.group.results[result]], offset, raw)

    def store_all(self, point: Point) -> None:
        for result in range(len(self.group.results)):
            self.store(result, point)

    def address(self, tensor: Tensor, position: Position) -> Pointer:
        base, offset = tensor.locate(position)
        return self.buffers[base] + offset

    def _read(self, buffer: Pointer, offset: Dim) -> Value:
        return buffer[offset]

    def _write(self, buffer: Pointer, offset: Dim, raw: Value) -> None:
        buffer[offset] = raw

    def _element(self, tensor: Tensor, position: Position, point: Point) -> _Emitted:
        if tensor in self._given:
            return self._given[tensor]
        axes = dims.variables(*position)
        axes |= dims.variables(*(point[axis] for axis in axes if axis in point))
        where = frozenset((axis, point[axis]) for axis in axes if axis in point)
        key: Hashable = (tensor, position, where)
        if (known := b.recall(key)) is None:
            known = self._emit(tensor, position, point)
            b.remember(key, known, known.depth)
        return known

    def _emit(self, tensor: Tensor, position: Position, point: Point) -> _Emitted:
        op = tensor.op
        if tensor in self.buffers or isinstance(op, ops.Iota | ops.Sizes | ops.Constant | ops.Seed):
            offset = resolve(indexing.ravel(position, tensor.shape), point)
            stays = tensor in self.buffers and _may_be_absent(tensor, position, point)
            with b.hoisted(depth := b.depth() if stays else b.depth_of(offset)):
                return _Emitted(self._leaf(tensor, offset), depth)
        needs = reads(tensor, position)
        if isinstance(op, ops.View):
            return self._element(*needs[0], point)
        if isinstance(op, ops.Gather):
            (table, place), indices = needs
            index = self._element(*indices, point)
            with b.hoisted(index.depth):
                row = b.variable(index.value, table.shape[op.axis])
            return self._element(table, (*place[: op.axis], row, *place[op.axis + 1 :]), point)
        assert isinstance(op, ops.Elementwise), f"no schedule has given {tensor}"
        operands = [self._element(*need, point) for need in needs]
        values, dtypes = [operand.value for operand in operands], [t.dtype for t, _ in needs]
        depth = max(operand.depth for operand in operands)
        if isinstance(op, ops.CheckIndex):  # A bad index is no error if it is broadcast to nothing.
            depth = max(depth, b.depth_of(resolve(indexing.ravel(position, tensor.shape), point)))
        with b.hoisted(depth):
            if isinstance(op, ops.CheckIndex):
                return _Emitted(self._check_index(tensor, values[0], op.extent), depth)
            return _Emitted(elementwise.lower(op, values, dtypes, tensor.dtype, self.target), depth)

    def _leaf(self, tensor: Tensor, offset: Dim) -> Value:
        if tensor.size == 0:  # In a loop that never runs, but which this may be hoisted out of.
            return b.constant(0, widened(tensor.dtype))
        if tensor in self.buffers:
            return self._from_storage(self._read(self.buffers[tensor], offset), tensor)
        match tensor.op:
            case ops.Constant(value=array):
                return b.constant(array.astype(widened(tensor.dtype)).item(), widened(tensor.dtype))
            case ops.Seed(symbol=symbol):
                return b.number(symbol)
            case ops.Sizes(values=(first, *others)):
                value = b.number(first)
                for number, size in enumerate(others, 1):
                    value = b.select(b.number(offset).eq(number), size, value)
                return value
        return b.number(offset)

    def _from_storage(self, raw: Value, tensor: Tensor) -> Value:
        return elementwise.from_storage(raw, tensor.dtype, self.target)

    def _check_index(self, tensor: Tensor, index: Value, extent: Dim) -> Value:
        wrapped = b.select(index < 0, index + extent, index)
        bad = (wrapped < 0) | (wrapped >= extent)
        with b.when(b.any_lane(bad)):
            culprits = b.select(bad, index, np.iinfo(INT64).min)
            culprit = reduce(b.larger, map(culprits.lane, range(culprits.lanes)))
            self.report(index_checks(self.group).index(tensor), culprit, extent)
        return b.select(bad, 0, wrapped)
