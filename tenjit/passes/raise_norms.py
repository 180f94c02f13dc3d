"""Recognises RMSNorm and LayerNorm. Their weights and biases stay element-wise ops."""

from collections.abc import Iterator

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.composites import LayerNorm, RmsNorm
from tenjit.dialect.dims import Shape
from tenjit.dialect.types import FLOATS
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import (
    Read,
    ReducedRow,
    affine,
    is_close,
    is_self_contained,
    quotients,
    reduced_row,
)


class RaiseNorms(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _norm, on=ops.Div | ops.Mul)


def _norm(tensor: Tensor) -> Tensor | None:
    graph, shape = tensor.graph, tensor.shape
    if tensor.dtype not in FLOATS:
        return None
    for x, variance in _divisions_by_root(Read.of(tensor)):
        squares, epsilon = _mean(variance, shape)
        if squares is None or not isinstance(squares.x.op, ops.Mul):
            continue
        row, factors = _centred(x, shape), squares.x.operands
        centred = all(_centred(factor, shape) == row for factor in factors)
        if row and centred and row.axes == squares.axes and is_self_contained(tensor, row.x.tensor):
            return graph.emit(LayerNorm(row.axes, epsilon), row.x.over(shape))
        if set(factors) == {x} and is_self_contained(tensor, x.tensor):
            return graph.emit(RmsNorm(squares.axes, epsilon), x.over(shape))
    return None


def _divisions_by_root(read: Read) -> Iterator[tuple[Read, Read]]:
    """The ways to see `read` as `x / sqrt(y)`."""
    for x, root in quotients(read):
        if isinstance(root.op, ops.Sqrt):
            yield x, root.operands[0]
    for x, factor in read.orders(ops.Mul):
        match factor.op, factor.operands:
            case ops.Pow(), [y, Read(scalar=-0.5)]:
                yield x, y
            case ops.Sqrt(), [Read(op=ops.Div(), operands=[Read(scalar=1), y])]:
                yield x, y


def _mean(read: Read, shape: Shape) -> tuple[ReducedRow | None, float]:
    """The row that `read` is the mean of, and the scalar that is added to it."""
    step = affine(read)
    total, count = step.x, None
    match total.op, total.operands:
        case ops.Div(), [x, Read(op=ops.Cast(), operands=[size])]:
            if isinstance(size.op, ops.Sizes) and isinstance(entry := size.position[0], int):
                total, count = x, size.op.values[entry]
    if (row := reduced_row(total, "sum", shape)) is None:
        return None, 0.0
    length = dims.product(shape[axis] for axis in row.axes)
    if count is not None:
        is_mean = count == length and step.scale == 1
    else:
        is_mean = isinstance(length, int) and is_close(step.scale * length, 1, read.tensor.dtype)
    return row if is_mean else None, step.bias + 0.0


def _centred(read: Read, shape: Shape) -> ReducedRow | None:
    """The row of `x`, if `read` is `x - mean(x)`."""
    if not isinstance(read.op, ops.Sub):
        return None
    x, mean = read.operands
    row, offset = _mean(mean, shape)
    return row if row and row.x == x and offset == 0 else None
