"""Turns a float product of dequantized operands into an integer product, scaled afterward.

It runs before constants are folded, which would leave the weights as floats.
"""

from dataclasses import dataclass

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.interpreter import static_value
from tenjit.dialect.types import BYTES, FLOAT32, INT32
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read, emit_unbroadcast, is_normal
from tenjit.passes.narrow_integers import has_integer_kernel

#: A sum of more products of bytes could overflow an int32.
MAX_K = 2**31 // 255**2
#: Weights may be this many ops from constants, as when they are quantized in the graph.
_MAX_FOLD_DEPTH = 16


class RaiseQuantized(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _in_integers, on=ops.Matmul | ops.Conv)


@dataclass(frozen=True)
class _Dequantized:
    """`(integers - zero) * scale`"""

    integers: Read
    zero: Read | None
    scale: Read

    @staticmethod
    def match(tensor: Tensor) -> "_Dequantized | None":
        for levels, scale in Read.of(tensor).orders(ops.Mul):
            parts = levels.operands if isinstance(levels.op, ops.Sub) else [levels]
            if all(isinstance(part.op, ops.Cast) for part in parts):
                integers, *zero = (part.operands[0] for part in parts)
                if all(x.tensor.dtype == integers.tensor.dtype in BYTES for x in [integers, *zero]):
                    return _Dequantized(integers, next(iter(zero), None), scale)
        return None

    @property
    def axes(self) -> frozenset[dims.Variable]:
        """The indices along which the zero point or the scale varies."""
        return dims.variables(*self.scale.position, *(self.zero.position if self.zero else ()))

    def centred(self, shape: dims.Shape) -> Tensor:
        wide = emit_unbroadcast(ops.Cast(INT32), self.integers.over(shape))
        return (
            wide - emit_unbroadcast(ops.Cast(INT32), self.zero.over(shape)) if self.zero else wide
        )


def _in_integers(product: Tensor) -> Tensor | None:
    x, w = product.operands
    if product.dtype != FLOAT32 or not has_integer_kernel(product) or not _is_constant(w):
        return None
    left, right = _Dequantized.match(x), _Dequantized.match(w)
    if left is None or right is None or dims.estimate(dims.product(w.shape[:-1])) > MAX_K:
        return None
    if left.axes or right.axes - {indexing.identity(w.shape)[-1]}:
        return None
    if not _can_multiply(left.scale.tensor, right.scale.tensor):
        return None
    assert product.op is not None
    sums = product.graph.emit(product.op, left.centred(x.shape), right.centred(w.shape))
    first_row = [*[0] * (w.rank - 1), *indexing.identity(w.shape[-1:])]
    columns = right.scale.over(w.shape).view(w.shape[-1:], first_row)
    if left.scale.tensor.constant is None:
        return sums.astype(FLOAT32) * columns * left.scale.over(())
    return sums.astype(FLOAT32) * (left.scale.over(()) * columns)


def _can_multiply(left: Tensor, right: Tensor) -> bool:
    """Whether the first product that is formed with the scale `right` stays in range.

    That is its product with `left`, if that is a constant, and otherwise with the sums.
    """
    if (scales := static_value(right)) is None:
        return False
    factors = [1, 2**31] if left.constant is None else left.constant
    products = np.multiply.outer(factors, scales, dtype=np.float64)
    return all(not each or is_normal(each, FLOAT32) for each in products.flat)


def _is_constant(tensor: Tensor) -> bool:
    """Whether `tensor` is a constant, or `fold-constants` will make it one."""
    front = {tensor}
    for _ in range(_MAX_FOLD_DEPTH):
        bases = {each.base for each in front}
        bases = {base for base in bases if not isinstance(base.op, ops.Constant | ops.Weight)}
        if not all(isinstance(base.op, ops.Elementwise) for base in bases):
            return False
        front = {operand for base in bases for operand in base.operands}
    return not front
