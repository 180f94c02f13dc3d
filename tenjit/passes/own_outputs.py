"""Gives each output a buffer of its own, by inserting copies.

The caller may write to a result, so it must not alias an input, a constant or another result. The
same holds for a branch's results and a loop's carries, which are passed by address.
"""

from mlir import ir

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.groups import forwarded_operands, is_free
from tenjit.dialect.module import blocks_of, segments
from tenjit.passes import Pass, rewrite


class OwnOutputs(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _as_scatter, on=ops.Update)
        _own(graph, graph.body, set())


def _as_scatter(update: Tensor) -> Tensor:
    (x, values), op = update.operands, update.op
    assert isinstance(op, ops.Update)
    positions = fn.iota(x.graph, x.size).reshape(x.shape).view(op.extents, op.index)
    indices, rows = positions.reshape((values.size,)), values.reshape((values.size, 1))
    scatter = x.graph.emit(ops.Scatter("set", True), x.reshape((x.size, 1)), indices, rows)
    return scatter.reshape(x.shape)


def _own(graph: Graph, block: ir.Block, owned: set[Tensor]) -> None:
    # A copy goes in front of the rebinds that precede a loop or a terminator, where it can fuse.
    # That insertion point is kept for each rebind, as a loop's constants may follow the rebinds.
    insert_at, ahead_of = None, {}
    for segment in segments(block):
        end = segment.end
        insert_at = end if insert_at is None or segment.operations else insert_at
        if end.name == "tj.rebind":
            ahead_of[Tensor(graph, end.result)] = insert_at
            continue
        for inner in blocks_of(end):
            _own(graph, inner, owned)
        forwarded = [] if end.name == "scf.condition" else forwarded_operands(graph, end)
        for number, given in enumerate(forwarded):
            is_rebound = isinstance(given.op, ops.Rebind)
            tensor = given.operands[0] if is_rebound else given
            base = tensor.base if _is_reshaped_update(tensor) else tensor
            if end.name == "tj.bind" and not is_free(base):
                continue
            if _is_borrowed(base, block) or base in owned:
                sources = tensor.sources
                if not sources and end == graph.terminator:
                    sources = (f"output {graph.output_names[number]!r}",)
                with graph.before(ahead_of.get(given, insert_at)):
                    base = graph.emit(ops.Copy(), tensor)
                base.operation.location = graph.location(sources[:1])
                user, slot = (given.operation, 0) if is_rebound else (end, number)
                user.operands[slot] = base.value
            owned.add(base)
        insert_at = None


def _is_borrowed(tensor: Tensor, block: ir.Block) -> bool:
    """Whether no kernel in `block` writes a buffer for `tensor`."""
    if is_free(tensor) or isinstance(tensor.op, ops.Constant | ops.Weight | None):
        return True
    return tensor.operation.block != block


def _is_reshaped_update(tensor: Tensor) -> bool:
    """Whether `tensor` is a reshape of a scatter's result, which needs no copy.

    A copy could not fuse with the scatter, and would defeat an update in place.
    """
    return isinstance(tensor.base.op, ops.Scatter) and tensor.is_reshape
