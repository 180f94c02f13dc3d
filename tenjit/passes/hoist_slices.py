"""Moves slices up through the ops that treat rows alike, so that only the used rows are computed.

    f(x @ w)[:, 0]  ->  f(x[:, 0] @ w)

A classifier reads one token of its last layer, and a language model often the last token's logits.
"""

from dataclasses import dataclass

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.composites import Attention, Rowwise
from tenjit.dialect.dims import Dim
from tenjit.dialect.module import all_segments
from tenjit.dialect.types import FLOATS
from tenjit.passes import Pass

_Hoistable = ops.Elementwise | ops.Matmul | ops.Reduce | Rowwise | Attention


class HoistSlices(Pass):
    def run(self, graph: Graph) -> None:
        for segment in list(all_segments(graph.body)):
            tensors = graph.tensors(segment.operations)
            # A slice in a later segment may be in bounds only because of a check that is there.
            inside = set(tensors)
            candidates = [t for t in tensors if isinstance(t.op, _Hoistable) and t.dtype in FLOATS]
            for tensor in [t for t in reversed(candidates) if inside.issuperset(t.users)]:
                for axis in range(tensor.rank):
                    tensor = _hoist(tensor, axis) or tensor


@dataclass(frozen=True)
class _Slice:
    """`count` places along one axis. The nth is `place`, in which the index `row` stands for n."""

    count: Dim
    place: Dim

    def of(self, x: Tensor, axis: int) -> Tensor:
        shape = (*x.shape[:axis], self.count, *x.shape[axis + 1 :])
        index = list(indexing.identity(shape))
        index[axis] = dims.substitute(self.place, {dims.Index("row", self.count): index[axis]})
        return x.view(shape, index)


def _hoist(tensor: Tensor, axis: int) -> Tensor | None:
    """If all users take the same slice along `axis`, compute only that, and return it."""
    if tensor.shape[axis] == 1 or tensor.is_output:
        return None
    users, graph = tensor.users, tensor.graph
    if not users or not all(isinstance(user.op, ops.View) for user in users):
        return None
    wanted, *others = {_slice_taken(user, tensor.shape[axis], axis) for user in users}
    if others or wanted is None or not (axes := _operand_axes(tensor, axis)):
        return None
    if not all(
        _is_in_bounds(user, axis, tensor.operands[n], axes[n]) for user in users for n in axes
    ):
        return None
    with graph.before(tensor.operation):
        operands = enumerate(tensor.operands)
        part = graph.emit(
            tensor.op, *(wanted.of(x, axes[n]) if n in axes else x for n, x in operands)
        )
    for user in users:
        index, rows = list(user.op.index), _indices_along(user, axis)
        index[axis] = indexing.ravel(rows, tuple(row.extent for row in rows))
        with graph.before(user.operation):
            graph.replace(user, part.view(user.shape, index))
    return part


def _indices_along(view: Tensor, axis: int) -> tuple[dims.Index, ...]:
    """The indices of `view` that move along `axis` of its operand."""
    used = dims.variables(view.op.index[axis])
    return tuple(i for i in indexing.axes_of(indexing.identity(view.shape)) if i in used)


def _slice_taken(view: Tensor, size: Dim, axis: int) -> _Slice | None:
    """What `view` reads along `axis` of its operand, if that is at most half of its `size`."""
    rows = _indices_along(view, axis)
    count = dims.product(extents := tuple(row.extent for row in rows))
    comparable = dims.variables(count) <= dims.variables(size)
    if not comparable or 2 * dims.estimate(count) > dims.estimate(size):
        return None
    numbered = zip(rows, indexing.unravel(indexing.index("row", count), extents))
    return _Slice(count, dims.substitute(view.op.index[axis], dict(numbered)))


def _is_in_bounds(view: Tensor, axis: int, x: Tensor, x_axis: int) -> bool:
    """Whether `x` can be sliced along `x_axis` as `view` slices along `axis`.

    An empty view may name places that do not exist. Then the slice of `x` has to be empty too.
    """
    extents = (row.extent for row in _indices_along(view, axis))
    emptying = {*extents, *x.shape[:x_axis], *x.shape[x_axis + 1 :]}
    return all(size in emptying or dims.is_nonnegative(size - 1) for size in view.shape)


def _operand_axes(tensor: Tensor, axis: int) -> dict[int, int]:
    """By the number of each operand that has it, the axis that becomes `axis` of `tensor`.

    It is empty if the op mixes the elements along that axis.
    """
    operands, from_end = tensor.operands, tensor.rank - axis
    everywhere = {n: axis for n, x in enumerate(operands) if x.rank}
    match tensor.op:
        case ops.Elementwise():
            return everywhere
        case Rowwise(axes=axes) if axis not in axes:
            return everywhere
        case ops.Reduce(axes=axes):
            return {0: [n for n in range(operands[0].rank) if n not in axes][axis]}
        case ops.Matmul() if from_end > 1:
            return everywhere if from_end > 2 and operands[1].rank > 2 else {0: axis}
        case Attention() if from_end > 1:
            return {n: axis for n in everywhere if from_end > 2 or n not in (1, 2)}
    return {}
