"""Recognises `exp(x - max(x)) / sum(exp(x - max(x)))`, and its logarithm.

Without the maximum, the spelt-out form overflows where `tj.softmax` would not, so it stays.
"""

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.composites import LogSoftmax, Rowwise, Softmax
from tenjit.dialect.dims import Shape
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read, ReducedRow, is_self_contained, quotients, reduced_row


class RaiseSoftmax(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _softmax, on=ops.Div | ops.Mul)
        rewrite(graph, _log_softmax, on=ops.Sub)


def _softmax(tensor: Tensor) -> Tensor | None:
    for weight, total in quotients(Read.of(tensor)):
        if raised := _raised(Softmax, tensor, _shifted_exp(weight, tensor.shape), total):
            return raised
    return None


def _log_softmax(tensor: Tensor) -> Tensor | None:
    shifted, logarithm = Read.of(tensor).operands
    if not isinstance(logarithm.op, ops.Log):
        return None
    return _raised(LogSoftmax, tensor, _shifted(shifted, tensor.shape), logarithm.operands[0])


def _raised(op: type[Rowwise], root: Tensor, row: ReducedRow | None, total: Read) -> Tensor | None:
    """`op` on `row`, if `total` is `sum(exp(x - max(x)))` over that row."""
    summed = reduced_row(total, "sum", root.shape)
    if row is None or summed is None or summed.axes != row.axes:
        return None
    if _shifted_exp(summed.x, root.shape) != row or not is_self_contained(root, row.x.tensor):
        return None
    return root.graph.emit(op(row.axes), row.x.over(root.shape))


def _shifted_exp(read: Read, shape: Shape) -> ReducedRow | None:
    return _shifted(read.operands[0], shape) if isinstance(read.op, ops.Exp) else None


def _shifted(read: Read, shape: Shape) -> ReducedRow | None:
    """The row of `x`, if `read` is `x - max(x)`."""
    match read:
        case Read(op=ops.Sub(), operands=[x, peak]):
            row = reduced_row(peak, "max", shape)
            return row if row and row.x == x else None
    return None
