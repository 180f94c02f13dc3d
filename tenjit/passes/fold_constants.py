"""Computes at compile time what depends only on constants, without making the model larger."""

import math

import numpy as np

from tenjit import limits
from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.composites import Iterative
from tenjit.dialect.dims import Shape
from tenjit.dialect.interpreter import evaluate
from tenjit.dialect.quantized import Dequantize
from tenjit.dialect.types import Array
from tenjit.errors import InputError
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read, unbroadcast
from tenjit.passes.narrow_weights import stays_narrow

#: A fold may handle this many elements, or twice as many as its operands store.
_SMALL_FOLD = 4096


class FoldConstants(Pass):
    def run(self, graph: Graph) -> None:
        added = 0

        def fold(tensor: Tensor) -> Tensor | None:
            nonlocal added
            if isinstance(tensor.op, ops.Constant | ops.Weight):
                return _as_scalar(tensor)
            if any(operand.base.constant is None for operand in tensor.operands):
                return None
            # Each fold is modest, but a chain of them can double a constant again and again.
            if added + (growth := _growth(tensor)) > limits.FOLDED_ELEMENTS:
                return None
            if (folded := _fold(tensor)) is not None:
                added += growth
            return folded

        rewrite(graph, fold)


def _growth(tensor: Tensor) -> int:
    """How many elements folding it would add, less those of the constants that it leaves dead."""
    if isinstance(tensor.op, ops.View):  # A folded view usually shares its base's memory.
        return 0
    operands, shape = tensor.operands, tensor.shape
    if isinstance(tensor.op, ops.Elementwise):
        shape = unbroadcast(operands, shape)[0]
    dying = {x.base for x in operands if x.base.has_one_user}
    return dims.estimate(dims.product(shape) - dims.total(base.size for base in dying))


def _fold(tensor: Tensor) -> Tensor | None:
    op, operands = tensor.op, tensor.operands
    assert op is not None
    is_kept = isinstance(op, Dequantize | Iterative | ops.Primal)
    if is_kept or (isinstance(op, ops.Iota) and _feeds_only_searches(tensor)):
        return None
    if isinstance(op, ops.View):
        return _fold_view(tensor)
    if op.variables or stays_narrow(tensor) or _has_large_window(op):
        return None
    if isinstance(op, ops.Elementwise):
        shape, reads = unbroadcast(operands, tensor.shape)
        folded = _compute(tensor.graph, op, shape, [(read, shape) for read in reads])
        return folded and folded.broadcast_to(tensor.shape)
    return _compute(tensor.graph, op, tensor.shape, [(Read.of(x), x.shape) for x in operands])


def _feeds_only_searches(iota: Tensor) -> bool:
    """Whether `iota` serves only searches such as argmax.

    Their kernel stops at the first hit only if it sees an iota, whose values are sure to ascend.
    """

    def searches(user: Tensor) -> bool:
        if isinstance(user.op, ops.View):
            return _feeds_only_searches(user)
        readers = {type(reader.op) for reader in user.users}
        return isinstance(user.op, ops.Select) and readers == {ops.Reduce}

    return bool(iota.users) and all(map(searches, iota.users))


def _has_large_window(op: ops.Op) -> bool:
    """Whether its padding and window would cost NumPy far more than the shapes suggest."""
    if not isinstance(op, ops.Conv | ops.Pool):
        return False
    padding = [1 + before + after for before, after in zip(op.pad_before, op.pad_after)]
    return not _fits((*padding, *getattr(op, "window", ())), _SMALL_FOLD)


def _as_scalar(tensor: Tensor) -> Tensor | None:
    """A constant whose elements are all the same, as a scalar."""
    array = tensor.constant
    if array is None or array.size < 2:
        return None
    bits = array.view(f"u{array.itemsize}")
    first = bits.flat[0]
    uniform = (bits.flat[:16] == first).all() and (bits == first).all()
    return tensor.graph.constant(array.flat[0], array.dtype) if uniform else None


def _fold_view(view: Tensor) -> Tensor | None:
    """A view that repeats no element, as a constant. It shares memory where strides allow."""
    shape, (read,) = unbroadcast([view], view.shape)
    if shape != view.shape or not _fits(shape, dims.estimate(read.tensor.size)):
        return None
    array = _values(read, shape)
    return None if array is None else view.graph.constant(array)


def _compute(
    graph: Graph, op: ops.Op, shape: Shape, operands: list[tuple[Read, Shape]]
) -> Tensor | None:
    limit = max(_SMALL_FOLD, 2 * sum(dims.estimate(read.tensor.size) for read, _ in operands))
    if not _fits(shape, limit) or not all(_fits(over, limit) for _, over in operands):
        return None
    arrays = [array for operand in operands if (array := _values(*operand)) is not None]
    try:
        return graph.constant(evaluate(op, *arrays)) if len(arrays) == len(operands) else None
    except InputError:
        return None  # An index is out of range. The call reports it, and names the source op.


def _values(read: Read, shape: Shape) -> Array | None:
    array = read.tensor.constant
    if array is None or any(isinstance(v, dims.Symbol) for v in dims.variables(*read.position)):
        return None
    return ops.View(shape, read.position).evaluate(np.asarray(array))


def _fits(shape: Shape, limit: int) -> bool:
    return not dims.variables(*shape) and math.prod(map(dims.estimate, shape)) <= limit
