"""Recognises `exp(x - max(x)) / sum(exp(x - max(x)))`, and its logarithm.

Without the maximum, the spelt-out form overflows where `tj.softmax` would not, so it stays.
"""

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.composites import LogSoftmax, Softmax
from tenjit.dialect.dims import Shape
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read, ReducedRow, is_self_contained, quotients, reduced_row


class RaiseSoftmax(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _softmax, on=ops.Div | ops.Mul)
        rewrite(graph, _log_softmax, on=ops.Sub)


def _softmax(tensor: Tensor) -> Tensor | None:
    shape = tensor.shape
    for weight, total in quotients(Read.of(tensor)):
        row, summed = _shifted_exp(weight, shape), reduced_row(total, "sum", shape)
        if row is None or summed is None or summed.axes != row.axes:
            continue
        if _shifted_exp(summed.x, shape) == row and is_self_contained(tensor, row.x.tensor):
            return tensor.graph.emit(Softmax(row.axes), row.x.over(shape))
    return None


def _log_softmax(tensor: Tensor) -> Tensor | None:
    shape, (shifted, logarithm) = tensor.shape, Read.of(tensor).operands
    if not isinstance(logarithm.op, ops.Log):
        return None
    row, summed = _shifted(shifted, shape), reduced_row(logarithm.operands[0], "sum", shape)
    if row is None or summed is None or summed.axes != row.axes:
        return None
    if _shifted_exp(summed.x, shape) != row or not is_self_contained(tensor, row.x.tensor):
        return None
    return tensor.graph.emit(LogSoftmax(row.axes), row.x.over(shape))


def _shifted_exp(read: Read, shape: Shape) -> ReducedRow | None:
    return _shifted(read.operands[0], shape) if isinstance(read.op, ops.Exp) else None


def _shifted(read: Read, shape: Shape) -> ReducedRow | None:
    """The row of `x`, if `read` is `x - max(x)`."""
    match read:
        case Read(op=ops.Sub(), operands=[x, peak]):
            row = reduced_row(peak, "max", shape)
            return row if row and row.x == x else None
    return None
