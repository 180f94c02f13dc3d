"""Expands softmax and the norms into primitives, in the form that fuses into the fastest kernel.

For a GPU it also expands the routines, such as `sort`, for which only a CPU has a schedule.
"""

from typing import Literal

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.composites import Composite, Routine, Rowwise
from tenjit.passes import Pass, rewrite


class ExpandComposites(Pass):
    device: Literal["cpu", "cuda"] = "cpu"

    def run(self, graph: Graph) -> None:
        rewrite(graph, _expand, on=Rowwise if self.device == "cpu" else Rowwise | Routine)


def _expand(tensor: Tensor) -> Tensor:
    assert isinstance(tensor.op, Composite)
    return tensor.op.expand(*tensor.operands)
