"""Pattern matching that the passes share: through views, on scalar arithmetic, and on rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes

from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.composites import ScaleBias
from tenjit.dialect.dims import Shape
from tenjit.dialect.indexing import Position
from tenjit.dialect.polynomials import lazy
from tenjit.dialect.types import FLOATS, DType, widened

#: How many ops deep a pattern looks into a chain of one kind. It keeps every pass linear.
MAX_DEPTH = 6


@dataclass(frozen=True)
class Read:
    """One element of a tensor, with any views resolved: what patterns are matched against.

    `position` is written in the indices of the op being matched. So a pattern never meets a view,
    and two reads are equal when they name the same element, however it was reached.
    """

    tensor: Tensor
    position: Position

    @staticmethod
    def of(tensor: Tensor, position: Position | None = None) -> Read:
        position = indexing.identity(tensor.shape) if position is None else position
        while isinstance(view := tensor.op, ops.View):
            is_direct = position == indexing.identity(view.shape)
            tensor, position = tensor.first_operand, view.index if is_direct else view.at(position)
        return Read(tensor, position)

    @property
    def op(self) -> ops.Op | None:
        return self.tensor.op

    @lazy
    def operands(self) -> list[Read]:
        """The elements that an element-wise op reads to compute this one. Empty for other ops."""
        if not isinstance(self.op, ops.Elementwise):
            return []
        return [Read.of(x, self.position if x.rank else ()) for x in self.tensor.operands]

    @property
    def scalar(self) -> Any:
        return self.tensor.scalar

    def over(self, shape: Shape) -> Tensor:
        """The elements read, as a view. `shape` is that of the op being matched."""
        return self.tensor.view(shape, self.position)

    def orders(self, op: type[ops.Binary]) -> Iterator[tuple[Read, Read]]:
        """The two operands in both orders if the op is the commutative `op`, and else nothing."""
        if isinstance(self.op, op):
            x, y = self.operands
            yield from ((x, y), (y, x))


def is_self_contained(root: Tensor, *inputs: Tensor) -> bool:
    """Whether only `root` uses the values between `inputs` and it, so a rewrite removes them."""
    inside, pending = {root}, [root]
    while pending:
        for operand in pending.pop().operands:
            base = operand.base
            if operand not in inside and base not in inputs and not _is_leaf(base):
                inside.add(operand)
                pending.append(operand)
    return all(not t.is_output and inside.issuperset(t.users) for t in inside - {root})


def _is_leaf(tensor: Tensor) -> bool:
    """Whether `tensor` is an input, a constant or a size, or a cast of one."""
    if isinstance(tensor.op, ops.Cast):
        tensor = tensor.operands[0].base
    return not tensor.operands


# Broadcasts


def unbroadcast(tensors: Sequence[Tensor], shape: Shape) -> tuple[Shape, list[Read]]:
    """`shape` with 1 for each axis along which all `tensors` are broadcast, and their reads."""
    reads = [Read.of(tensor) for tensor in tensors]
    used = dims.variables(*(entry for read in reads for entry in read.position))
    axes = zip(indexing.identity(shape), shape)
    return tuple(size if axis in used or size == 0 else 1 for axis, size in axes), reads


def emit_unbroadcast(op: ops.Op, *operands: Tensor) -> Tensor:
    """Build an element-wise op before its operands' common broadcast, not after it."""
    shape = max((operand.shape for operand in operands), key=len)
    small, reads = unbroadcast(operands, shape)
    narrowed = (read.over(small) if read.tensor.rank else read.tensor for read in reads)
    return operands[0].graph.emit(op, *narrowed).broadcast_to(shape)


# Arithmetic with scalars


@dataclass(frozen=True)
class Affine:
    """`x * scale + bias`. An absent bias is -0.0."""

    x: Read
    scale: float = 1.0
    bias: float = -0.0

    @property
    def has_bias(self) -> bool:
        return not is_negative_zero(self.bias)


def affine_step(read: Read) -> Affine | None:
    """`read` as one float op that multiplies by a scalar or adds one, if it is such an op.

    A division counts as a multiplication by the reciprocal, which rounds differently.
    """
    if read.tensor.dtype not in FLOATS:
        return None
    match read.op, read.operands:
        case ScaleBias(scale=scale, bias=bias), [x]:
            return Affine(x, scale, bias)
        case ops.Neg(), [x]:
            return Affine(x, -1.0)
        case ops.Sub(), [c, x] if c.scalar is not None:
            return Affine(x, -1.0, c.scalar)
        case ops.Sub(), [x, c] if c.scalar is not None:
            return Affine(x, 1.0, -c.scalar)
        case ops.Div(), [x, c] if c.scalar and is_normal(1 / c.scalar, widened(x.tensor.dtype)):
            return Affine(x, 1 / c.scalar)
    for x, c in read.orders(ops.Mul):
        if c.scalar is not None:
            return Affine(x, c.scalar)
    for x, c in read.orders(ops.Add):
        if c.scalar is not None:
            return Affine(x, 1.0, c.scalar)
    return None


def affine(read: Read) -> Affine:
    """A chain of `affine_step`s as the one step that it is in exact arithmetic."""
    whole = Affine(read)
    for _ in range(MAX_DEPTH):
        if (step := affine_step(whole.x)) is None:
            break
        whole = Affine(step.x, step.scale * whole.scale, step.bias * whole.scale + whole.bias)
    return whole


def selection(read: Read) -> tuple[Read, Read, Read] | None:
    """The operands of a select. If the condition is negated, the other two swap instead."""
    if not isinstance(read.op, ops.Select):
        return None
    condition, x, y = read.operands
    for negated, c in condition.orders(ops.Xor):
        if c.scalar is True:
            return negated, y, x
    return condition, x, y


def is_negative_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def is_normal(value: float, dtype: DType) -> bool:
    """Whether `value` neither overflows nor underflows in `dtype`."""
    limits = ml_dtypes.finfo(dtype)
    return float(limits.smallest_normal) <= abs(value) <= float(limits.max)


def is_close(value: float, exact: float, dtype: DType) -> bool:
    """Whether `value` is `exact` but for a few roundings in `dtype`."""
    return math.isclose(value, exact, rel_tol=2 * float(ml_dtypes.finfo(dtype).eps))


# Reductions over rows, which softmax and the norms share


@dataclass(frozen=True)
class ReducedRow:
    """The elements `x` that differ from the one being matched only along `axes`."""

    x: Read
    axes: tuple[int, ...]


def reduced_row(read: Read, kind: ops.Kind, shape: Shape) -> ReducedRow | None:
    """The row that `read` is the `kind` reduction of, if the element being matched is in it."""
    if not isinstance(read.op, ops.Reduce) or read.op.kind != kind:
        return None
    (x,), axes = read.tensor.operands, read.op.axes
    is_own_row = x.shape == shape and read.position == read.op.result_position(shape)
    return ReducedRow(Read.of(x), axes) if is_own_row else None


def quotients(read: Read) -> Iterator[tuple[Read, Read]]:
    """The ways to see `read` as `x / y`, which may be spelt `x * (1 / y)`."""
    if isinstance(read.op, ops.Div):
        yield read.operands[0], read.operands[1]
    for x, factor in read.orders(ops.Mul):
        if isinstance(factor.op, ops.Div) and factor.operands[0].scalar == 1:
            yield x, factor.operands[1]


def gathered_matrices(operand: Tensor) -> tuple[Tensor, Tensor] | None:
    """`(stack, picks)` if a product's `operand` is `stack[picks].mT`, perhaps widened."""
    rows = operand.move_axis(-1, -2)
    if isinstance(rows.op, ops.Cast) and rows.dtype == widened(rows.operands[0].dtype):
        rows = rows.operands[0]
    if rows.op != ops.Gather(0) or rows.operands[0].rank != 3:
        return None
    stack, picks = rows.operands
    return stack, picks
