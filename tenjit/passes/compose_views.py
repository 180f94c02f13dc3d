"""Turns a view of a view into one view, and drops views that change nothing."""

from tenjit.dialect import Graph, Tensor, indexing, ops
from tenjit.passes import Pass, rewrite


class ComposeViews(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _compose, on=ops.View)


def _compose(view: Tensor) -> Tensor | None:
    assert isinstance(view.op, ops.View)
    (x,), shape, index = view.operands, view.op.shape, view.op.index
    is_identity = x.shape == shape and index == indexing.identity(shape)
    return x.view(shape, index) if is_identity or isinstance(x.op, ops.View) else None
