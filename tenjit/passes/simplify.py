"""Algebraic simplification. No rule changes a NaN, an infinity or an integer result."""

import math

import ml_dtypes
import numpy as np

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOATS, DType
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import (
    MAX_DEPTH,
    Read,
    emit_unbroadcast,
    is_negative_zero,
    is_normal,
    unbroadcast,
)


class Simplify(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _simplify, on=ops.Elementwise | ops.Reduce | ops.Scan | ops.View)


def _simplify(tensor: Tensor) -> Tensor | None:
    match tensor.op:
        case ops.View():
            return _part_of_concat(tensor)
        case ops.Reduce(axes=axes):
            (x,) = tensor.operands
            return x.squeeze(*axes) if all(x.shape[axis] == 1 for axis in axes) else None
        case ops.Scan(axis=axis):
            return tensor.operands[0] if tensor.shape[axis] == 1 else None
        case ops.Copy():
            return None
    read = Read.of(tensor)
    shortcut = _shortcut(read)
    if shortcut is not None:
        return shortcut.over(tensor.shape)
    return _cheaper_op(tensor, read) or _at_small_shape(tensor)


def _shortcut(read: Read) -> Read | None:
    """An earlier value that this element-wise op returns unchanged, as in `x * 1`."""
    dtype = read.tensor.dtype
    match read.op, read.operands:
        case ops.Neg(), [x] if isinstance(x.op, ops.Neg):
            return x.operands[0]
        case ops.Select(), [condition, x, y] if condition.scalar is not None or x == y:
            return x if condition.scalar else y
        case ops.And() | ops.Or() | ops.Max() | ops.Min(), [x, y] if x == y:
            return x
        case ops.Div() | ops.Pow(), [x, y] if y.scalar == 1:
            return x
        case ops.Sub(), [x, y] if y.scalar == 0 and not is_negative_zero(y.scalar):
            return x
        case ops.ShiftLeft() | ops.ShiftRight(), [x, y] if y.scalar == 0:
            return x
        case ops.Add() | ops.Mul() | ops.Max() | ops.Min() | ops.And() | ops.Or() | ops.Xor(), _:
            for x, c in read.orders(ops.Binary):
                if c.scalar is not None and (found := _with_scalar(read.op, x, c, dtype)):
                    return found
    return None


def _with_scalar(op: ops.Op | None, x: Read, c: Read, dtype: DType) -> Read | None:
    """What a commutative op gives when `c` is neutral, absorbing, or undoes the op before."""
    value, is_float = c.scalar, dtype in FLOATS
    match op:
        case ops.Add() if value == 0:
            return x if not is_float or is_negative_zero(value) else None
        case ops.Mul():
            return x if value == 1 else c if value == 0 and not is_float else None
        case ops.Max() | ops.Min():
            reduction = ops.Reduce("max" if isinstance(op, ops.Max) else "min", ())
            return x if value == reduction.neutral(dtype) else None
        case ops.And():
            return x if value == ~dtype.type(0) else c if value == 0 else None
        case ops.Or():
            return x if value == 0 else c if value == ~dtype.type(0) else None
        case ops.Xor():
            undone = (y for y, d in x.orders(ops.Xor) if d.scalar == value)
            return x if value == 0 else next(undone, None)
    return None


def _cheaper_op(tensor: Tensor, read: Read) -> Tensor | None:
    """Strength reduction: fewer casts, and products in place of quotients and powers."""
    shape, dtype = tensor.shape, tensor.dtype
    match read.op, read.operands:
        case ops.Cast(), [x] if x.tensor.dtype == dtype:
            return x.over(shape)
        case ops.Cast(), [x] if isinstance(x.op, ops.Cast):
            (first,) = x.operands
            if _is_lossless(first.tensor.dtype, x.tensor.dtype):
                return first.over(shape).astype(dtype)
        case ops.Div(), [x, y] if dtype in FLOATS and y.scalar:
            if abs(math.frexp(y.scalar)[0]) == 0.5 and is_normal(1 / y.scalar, dtype):
                return x.over(shape) * (1 / y.scalar)
        case ops.Pow(), [x, y] if y.scalar in (-1, 0, 0.5, 2, 3):
            return _power(x.over(shape), y.scalar)
    return None


def _is_lossless(source: DType, target: DType) -> bool:
    if source == BOOL or target == BOOL:
        return source == BOOL
    if target not in FLOATS:
        return source not in FLOATS and np.can_cast(source, target)
    if source not in FLOATS:
        return source.itemsize * 8 <= ml_dtypes.finfo(target).nmant + 1
    return source.itemsize < target.itemsize


def _power(x: Tensor, exponent: float) -> Tensor:
    match exponent:
        case -1:
            return 1 / x
        case 0:
            return x.like(1)
        case 2:
            return x * x
        case 3:
            return x * x * x
    if _is_unsigned(x):
        return fn.sqrt(x)
    return fn.where(x.equal(-math.inf), math.inf, abs(fn.sqrt(x)))  # pow gives 0.0 for -0.0.


def _is_unsigned(tensor: Tensor, depth: int = MAX_DEPTH) -> bool:
    """Whether every element is provably NaN or has a clear sign bit, as a variance does."""
    read = Read.of(tensor)
    if read.scalar is not None:
        return math.copysign(1, read.scalar) > 0
    match read.op, read.operands:
        case ops.Abs() | ops.Exp(), _:
            return True
        case ops.Mul(), [x, y] if x == y:
            return True
        case ops.Cast(), [Read(op=ops.Sizes(values=values))]:
            return all(map(dims.is_nonnegative, values))
        case ops.Add() | ops.Mul() | ops.Div() | ops.Reduce(kind="sum"), _ if depth:
            return all(_is_unsigned(x, depth - 1) for x in read.tensor.operands)
    return False


def _at_small_shape(tensor: Tensor) -> Tensor | None:
    """Move an op in front of a broadcast that all its operands share."""
    op, operands = tensor.op, tensor.operands
    assert op is not None
    if not all(isinstance(x.op, ops.View) or not x.rank for x in operands):
        return None
    small, _ = unbroadcast(operands, tensor.shape)
    # An empty broadcast of bad indices is no error.
    may_vanish = dims.variables(*(n for n, kept in zip(tensor.shape, small) if n != kept))
    if small == tensor.shape or (isinstance(op, ops.CheckIndex) and may_vanish):
        return None
    return emit_unbroadcast(op, *operands)


def _part_of_concat(view: Tensor) -> Tensor | None:
    """A view that reads only one part of a concatenation, as a view of that part."""
    part = concat = view.base
    if not isinstance(concat.op, ops.Concat):
        return None
    position = Read.of(view).position
    while isinstance(part.op, ops.Concat):
        (first, second), axis = part.operands, part.op.axis
        beyond = position[axis] - first.shape[axis]
        if dims.is_nonnegative(beyond):
            part, position = second, (*position[:axis], beyond, *position[axis + 1 :])
        elif dims.is_nonnegative(-1 - beyond):
            part = first
        elif part == concat or not concat.has_one_user:
            return None  # An inner concatenation would be stored, and the whole as well.
        else:
            break
    return part.view(view.shape, position)
