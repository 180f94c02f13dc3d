"""Lets float32 attention read keys and values that are stored as halves, as in a KV cache."""

from dataclasses import replace

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.composites import Attention
from tenjit.dialect.types import FLOAT32, HALVES
from tenjit.passes import Pass, rewrite


class NarrowKeys(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _narrow, on=Attention)


def _narrow(tensor: Tensor) -> Tensor | None:
    q, k, v, *masks = tensor.operands
    keys, values = _stored_halves(k), _stored_halves(v)
    assert isinstance(tensor.op, Attention)
    if keys is None or values is None or keys.dtype != values.dtype:
        return None
    return tensor.graph.emit(replace(tensor.op, narrow=True), q, keys, values, *masks)


def _stored_halves(operand: Tensor) -> Tensor | None:
    """The halves that `operand` is a cast of, if they are an input or an updated cache.

    Any other cast costs nothing, since it fuses with the op that computes its operand.
    """
    cast, index = operand.unview()
    if not isinstance(cast.op, ops.Cast) or cast.dtype != FLOAT32:
        return None
    (halves,) = cast.operands
    is_stored = isinstance(halves.base.op, ops.Scatter | None)
    return halves.view(operand.shape, index) if is_stored and halves.dtype in HALVES else None
