"""Replaces each `tj.gradient` by the ops that compute it, with `dialect/autodiff.py`.

It first recognises the composites, such as softmax and attention, whose own derivatives are cheaper
than those of their parts.
"""

import itertools

from mlir import ir

from tenjit.dialect import Graph, Tensor, autodiff, ops
from tenjit.dialect.module import blocks_of
from tenjit.errors import ModelError
from tenjit.passes import Pass
from tenjit.passes.compose_views import ComposeViews
from tenjit.passes.cse import Cse
from tenjit.passes.dce import Dce
from tenjit.passes.fold_constants import FoldConstants
from tenjit.passes.raise_attention import RaiseAttention
from tenjit.passes.raise_gelu import RaiseGelu
from tenjit.passes.raise_norms import RaiseNorms
from tenjit.passes.raise_softmax import RaiseSoftmax
from tenjit.passes.simplify import Simplify

_RAISE = (
    *(FoldConstants(), Simplify(), ComposeViews(), Cse()),
    *(RaiseSoftmax(), RaiseNorms(), RaiseGelu(), RaiseAttention()),
)


class Differentiate(Pass):
    def run(self, graph: Graph) -> None:
        if "tj.primal" not in graph.op_names:
            return
        for step in () if graph.codec.has_complex else _RAISE:  # Those know only real numbers.
            step.run(graph)
        _differentiate(graph, graph.body)
        for primal in graph.results_of({"tj.primal"}):
            primal.value.replace_all_uses_with(primal.first_operand.value)
        Dce().run(graph)


def _differentiate(graph: Graph, block: ir.Block) -> None:
    """In the order of the text, so that an inner gradient is replaced before an outer one."""

    def differentiated(operation: ir.Operation) -> ir.Value | None:
        return operation.operands[0] if operation.name == "tj.gradient" else None

    operations = [op.operation for op in block.operations]
    for is_gradient, group in itertools.groupby(operations, lambda op: op.name == "tj.gradient"):
        if is_gradient:
            for same in [list(same) for _, same in itertools.groupby(group, differentiated)]:
                _replace(block, graph.tensors(same))
        else:
            for inner in (inner for operation in group for inner in blocks_of(operation)):
                _differentiate(graph, inner)


def _replace(block: ir.Block, gradients: list[Tensor]) -> None:
    """Replace gradients of one scalar, which share their backward pass."""
    graph, start, y = gradients[0].graph, gradients[0].operation, gradients[0].first_operand
    variables = [gradient.operands[1] for gradient in gradients]
    if not all(isinstance(x.op, ops.Primal) and x.operation.block == block for x in variables):
        raise ModelError("a gradient is taken by a primal of its own block")
    earlier = list(itertools.takewhile(start.__ne__, (op.operation for op in block.operations)))
    with graph.before(start):
        totals = autodiff.backward(earlier, [(y, y.like(1))], variables)
    for gradient, total in zip(gradients, totals):
        gradient.value.replace_all_uses_with(total.value)
        graph.erase(gradient)
