"""Turns `x * s + b` with scalar `s` and `b`, in any spelling, into one `tj.scale_bias`."""

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.composites import ScaleBias
from tenjit.dialect.types import DType, widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Affine, Read, affine_step, is_normal, is_self_contained


class FormScaleBias(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _form, on=ops.Add | ops.Sub | ops.Mul | ops.Neg | ScaleBias)


def _form(tensor: Tensor) -> Tensor | None:
    step = affine_step(Read.of(tensor))
    if step is None:
        return None
    merged = _after_scale(tensor, step)
    step = merged or step
    if step.scale == 1 and not step.has_bias:
        return step.x.over(tensor.shape)
    if merged is None and isinstance(tensor.op, ScaleBias):
        return None
    return tensor.graph.emit(ScaleBias(step.scale, step.bias), step.x.over(tensor.shape))


def _after_scale(tensor: Tensor, step: Affine) -> Affine | None:
    """`step` merged with a scale just before it. A bias is not merged, since it could cancel."""
    first = affine_step(step.x) if isinstance(step.x.op, ScaleBias) else None
    if first is None or first.has_bias or not is_self_contained(tensor, first.x.tensor):
        return None
    scale = _product(first.scale, step.scale, tensor.dtype)
    return None if scale is None else Affine(first.x, scale, step.bias)


def _product(a: float, b: float, dtype: DType) -> float | None:
    """`a * b`, or None if that overflows or underflows in `dtype`."""
    if 1 in (abs(a), abs(b)) or 0 in (a, b):
        return a * b
    return float(widened(dtype).type(a * b)) if is_normal(a * b, dtype) else None
