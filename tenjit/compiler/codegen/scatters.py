"""The two steps of a scatter: copy the operand, then apply the updates in their order.

Each element has one owner, which alone updates it. So nothing races, and repeated indices give the
same bits on every run.
"""

from tenjit.compiler.codegen import elementwise, storage
from tenjit.compiler.codegen.elements import Elements, Point, point_at
from tenjit.dialect import Tensor, indexing, ops
from tenjit.dialect.dims import Dim


def copy_operand(elements: Elements, anchor: Tensor, point: Point) -> None:
    everywhere = indexing.identity(anchor.shape)
    elements.give(anchor, elements.value(anchor.operands[0], everywhere, point))
    elements.store_all(point)


def apply_update(elements: Elements, anchor: Tensor, number: Dim, row: Dim, column: Dim) -> None:
    """Apply `column` of the update `number`, whose index is `row`."""
    op, dtype, target = anchor.op, anchor.dtype, elements.target
    assert isinstance(op, ops.Scatter)
    value = elements.value(anchor.operands[2], (number, column))
    if op.combiner:
        result = elements.buffers[elements.group.results[0]]
        raw = result[indexing.ravel((row, column), anchor.shape)]
        pair = storage.from_storage(raw, dtype, target), value
        value = elementwise.lower(op.combiner, pair, (dtype, dtype), dtype, target)
    elements.give(anchor, value)
    elements.store_all(point_at(anchor.shape, (row, column)))
