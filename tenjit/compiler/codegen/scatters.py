"""The two steps of a scatter: copy the operand, then apply the updates in their order.

Each element has one owner, which alone updates it. So nothing races, and repeated indices give the
same bits on every run.
"""

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen import elementwise, storage
from tenjit.compiler.codegen.elements import Elements, Point, point_at
from tenjit.compiler.codegen.span import Span
from tenjit.dialect import Tensor, indexing, ops
from tenjit.dialect.dims import Dim


def copy_operand(elements: Elements, anchor: Tensor, point: Point) -> None:
    everywhere = indexing.identity(anchor.shape)
    elements.give(anchor, elements.value(anchor.operands[0], everywhere, point))
    elements.store_all(point)


def apply_updates(
    elements: Elements, anchor: Tensor, columns: Span, lanes: int, owner: Dim = 0, owners: Dim = 1
) -> None:
    """Update `columns` of the rows whose number is `owner`, modulo `owners`."""
    op, (_, indices, updates) = anchor.op, anchor.operands
    assert isinstance(op, ops.Scatter)
    dtype, target = anchor.dtype, elements.target
    result = elements.buffers[elements.group.results[0]]
    for number in Span.whole(indices.size).each():
        row = b.variable(elements.value(indices, (number,)), anchor.shape[0])
        with b.when(b.number(row % owners).eq(b.number(owner))):
            for column in columns.vectors(lanes):
                value = elements.value(updates, (number, column))
                if op.combiner:
                    raw = result[indexing.ravel((row, column), anchor.shape)]
                    pair = storage.from_storage(raw, dtype, target), value
                    value = elementwise.lower(op.combiner, pair, (dtype, dtype), dtype, target)
                elements.give(anchor, value)
                elements.store_all(point_at(anchor.shape, (row, column)))
