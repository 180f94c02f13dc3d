"""Keeps the tensors between convolutions channels-last.

Convolution and pooling are channels-last, so a front end wraps each in two transposes. This moves
the one after it down, through element-wise ops and concatenation, until it meets the one before
the next and the two cancel.
"""

from tenjit.dialect import Graph, Tensor, indexing, ops
from tenjit.passes.rewriting import rewrite


def choose_layouts(graph: Graph) -> None:
    # These are never rewritten again, so they are never erased, and no transpose moves back up.
    moved: set[Tensor] = set()

    def is_transposed(operand: Tensor) -> bool:
        """Whether it is the channels-first view of a channels-last tensor."""
        base, index = operand.unview()
        if not (isinstance(base.op, ops.Sliding) or base in moved) or operand.rank != base.rank:
            return False
        batch, channel, *space = indexing.identity(operand.shape)
        sizes = (operand.shape[0], *operand.shape[2:], operand.shape[1])
        return index == (batch, *space, channel) and base.shape == sizes

    def sink_transpose(tensor: Tensor) -> Tensor | None:
        op, operands = tensor.op, tensor.operands
        if op is None or tensor in moved or not any(map(is_transposed, operands)):
            return None
        if isinstance(op, ops.Concat):
            op = ops.Concat((0, tensor.rank - 1, *range(1, tensor.rank - 1))[op.axis])
        result = graph.emit(op, *(t.move_axis(1, -1) if t.rank else t for t in operands))
        moved.add(result)
        return result.move_axis(-1, 1)

    rewrite(graph, sink_transpose, on=ops.Elementwise | ops.Concat)
