"""Sizes that a model holds in tensors. Each is known while importing, or is bound in mid-run."""

from typing import TypeAlias

from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Graph
from tenjit.dialect.known import Memo, known_value
from tenjit.dialect.types import INT64

#: A size, or else the int64 scalar that will hold it.
Entry: TypeAlias = Dim | Tensor


def element(vector: Tensor, number: int, memo: Memo) -> Entry:
    """An element that comes from data leaves the others of its vector known."""
    known = _known_element(vector, (number,), memo)
    return vector.narrow(0, number, 1).reshape(()).astype(INT64) if known is None else known


def _known_element(tensor: Tensor, at: indexing.Position, memo: Memo) -> Entry | None:
    base, position = tensor.unview(at)
    if dims.variables(*position):
        return None
    if (known := known_value(base, memo)) is not None:
        return known.item(position)  # type: ignore[arg-type]
    if not isinstance(base.op, ops.Concat):
        return None
    (first, second), axis = base.operands, base.op.axis
    beyond = position[axis] - first.shape[axis]
    if not isinstance(beyond, int):
        return None
    if beyond < 0:
        return _known_element(first, position, memo)
    return _known_element(second, (*position[:axis], beyond, *position[axis + 1 :]), memo)


def as_tensor(graph: Graph, entry: Entry) -> Tensor:
    return entry if isinstance(entry, Tensor) else fn.sizes(graph, [entry]).reshape(())
