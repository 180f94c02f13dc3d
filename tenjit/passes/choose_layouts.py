"""Keeps the tensors between convolutions channels-last.

Convolution and pooling are channels-last, so a front end wraps each in two transposes. This moves
the one after it down, through element-wise ops and concatenation, until it meets the one before
the next and the two cancel.
"""

from tenjit.dialect import Graph, Tensor, indexing, ops
from tenjit.passes.rewriting import rewrite


def choose_layouts(graph: Graph) -> None:
    # By MLIR's number for a value, as a handle must not outlive its op.
    moved: set[int] = set()

    def channels_last_order(operand: Tensor) -> tuple[int, ...] | None:
        base, index = operand.unview()
        if base == operand or not (isinstance(base.op, ops.Sliding) or hash(base) in moved):
            return None
        order = (0, base.rank - 1, *range(1, base.rank - 1))
        channels_first = base.rank > 2 and operand.shape == tuple(base.shape[a] for a in order)
        position = indexing.identity(operand.shape)
        return (
            order if channels_first and index == (position[0], *position[2:], position[1]) else None
        )

    def sink_transpose(tensor: Tensor) -> Tensor | None:
        op, operands = tensor.op, tensor.operands
        if isinstance(op, ops.View) and isinstance(operands[0].op, ops.View):
            return operands[0].view(op.shape, op.index)
        if not isinstance(op, ops.Elementwise | ops.Concat) or isinstance(op, ops.Copy):
            return None
        order = next(filter(None, map(channels_last_order, operands)), None)
        if order is None:
            return None
        if isinstance(op, ops.Concat):
            op = ops.Concat(order[op.axis])
        result = graph.emit(op, *(t.move_axis(1, -1) if t.rank else t for t in operands))
        moved.add(hash(result))
        return result.move_axis(-1, 1)

    rewrite(graph, sink_transpose)
