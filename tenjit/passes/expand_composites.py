"""Expands softmax and the norms into primitives, in the form that fuses into the fastest kernel."""

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.composites import Rowwise
from tenjit.passes import Pass, rewrite


class ExpandComposites(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _expand)


def _expand(tensor: Tensor) -> Tensor | None:
    return tensor.op.expand(*tensor.operands) if isinstance(tensor.op, Rowwise) else None
