"""Keeps the tensors between convolutions channels-last.

Convolution and pooling are channels-last, so a front end wraps each in two transposes. This pass
sinks the second one through element-wise ops, concatenations and reductions, until it meets the
first one of the next convolution and the two cancel. A model's own transposes to channels-first
sink in the same way.
"""

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.passes import Pass, rewrite


class ChooseLayouts(Pass):
    def run(self, graph: Graph) -> None:
        if not any(isinstance(x.op, ops.Sliding) or _is_given_image(x) for x in graph.tensors()):
            return
        # These are never rewritten again, so they are never erased, and no transpose moves back up.
        moved: set[Tensor] = set()

        def sink_transpose(tensor: Tensor) -> Tensor | None:
            op, operands = tensor.op, tensor.operands
            if op is None or tensor in moved or not any(map(_is_transposed, operands)):
                return None
            rank = max(operand.rank for operand in operands)
            new_axis = (0, rank - 1, *range(1, rank - 1))
            operands = [x.move_axis(1, -1) if x.rank else x for x in operands]
            if isinstance(op, ops.Reduce):
                axes = [new_axis[axis] for axis in op.axes]
                kept = fn.reduce(operands[0], op.kind, axes, keepdims=True)
                moved.add(kept.base)
                return kept.move_axis(-1, 1).squeeze(*op.axes)
            if isinstance(op, ops.Concat):
                op = ops.Concat(new_axis[op.axis])
            result = graph.emit(op, *operands)
            moved.add(result)
            return result.move_axis(-1, 1)

        rewrite(graph, sink_transpose, on=ops.Elementwise | ops.Concat | ops.Reduce)


def _is_given_image(x: Tensor) -> bool:
    """Whether `x` is a channels-first view of a channels-last input, such as a saved activation."""
    if x.rank < 4 or x.base.op is not None or x.base.operation is not None:
        return False
    batch, channel, *space = indexing.identity(x.shape)
    return x.unview()[1] == (batch, *space, channel) != indexing.identity(x.shape)


def _is_transposed(operand: Tensor) -> bool:
    """Whether `operand` is a channels-first view of a channels-last tensor that is no constant.

    The view may also slice, upsample or interleave. A mere broadcast does not count, since it says
    nothing about the layout.
    """
    base, index = operand.unview()
    if base == operand or (base.op and not base.operands) or operand.rank < 3:
        return False
    batch, channel, *space = indexing.identity(operand.shape)
    sizes = (operand.shape[0], *operand.shape[2:], operand.shape[1])
    if index == (batch, *space, channel) and base.shape == sizes:
        return True
    offset, moving = indexing.ravel(index, base.shape), dims.variables(*space)
    return indexing.stride(offset, channel) == 1 and set() < moving <= dims.variables(offset)
