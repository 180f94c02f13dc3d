"""Recognises GELU by erf and by tanh, however its products are grouped."""

import math
from itertools import zip_longest

import numpy as np

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.composites import Gelu, ScaleBias
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import MAX_DEPTH, Read, affine, affine_step, is_close, is_self_contained

_ROOT = math.sqrt(2 / math.pi)
#: The coefficients of the polynomial in `x` that each function is applied to, lowest first.
_ARGUMENTS: dict[type, list[float]] = {
    ops.Erf: [0, math.sqrt(0.5)],
    ops.Tanh: [0, _ROOT, 0, _ROOT * 0.044715],
}


class RaiseGelu(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _gelu, on=ops.Mul | ops.Div | ScaleBias)


def _gelu(tensor: Tensor) -> Tensor | None:
    """Match `0.5 * x * (1 + f(p(x)))`, with the 0.5 spread over the factors in any way."""
    product = affine(Read.of(tensor))
    for first, second in product.x.orders(ops.Mul) if product.bias == 0 else ():
        gate = affine(second)
        wanted = _ARGUMENTS.get(type(gate.x.op))
        if wanted is None or gate.scale != gate.bias:
            continue
        # `x` may itself be a scaled value, so each step of the other factor is a candidate.
        x, scale = first, product.scale * gate.scale
        for _ in range(MAX_DEPTH):
            if scale == 0.5 and _is_polynomial(gate.x.operands[0], x, wanted):
                op = Gelu(approximate=isinstance(gate.x.op, ops.Tanh))
                is_private = is_self_contained(tensor, x.tensor)
                return tensor.graph.emit(op, x.over(tensor.shape)) if is_private else None
            if (step := affine_step(x)) is None or step.bias != 0:
                break
            x, scale = step.x, scale * step.scale
    return None


def _is_polynomial(read: Read, x: Read, wanted: list[float]) -> bool:
    found = _polynomial(read, x)
    if found is None or len(found) != len(wanted):
        return False
    return all(is_close(a, b, x.tensor.dtype) for a, b in zip(found, wanted))


def _polynomial(read: Read, x: Read, depth: int = MAX_DEPTH) -> list[float] | None:
    """The coefficients of `read` as a polynomial in `x`."""
    if read == x:
        return [0.0, 1.0]
    if not depth:
        return None
    if step := affine_step(read):
        inner = _polynomial(step.x, x, depth - 1)
        return inner and [inner[0] * step.scale + step.bias, *(c * step.scale for c in inner[1:])]
    if isinstance(read.op, ops.Add | ops.Mul):
        a, b = (_polynomial(operand, x, depth - 1) for operand in read.operands)
        if a and b and isinstance(read.op, ops.Add):
            return [p + q for p, q in zip_longest(a, b, fillvalue=0.0)]
        return a and b and np.convolve(a, b).tolist()
    return None
