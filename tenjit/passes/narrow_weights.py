"""Lets float32 products read their constant weights as halves.

Weights that the model stores as halves and casts to float32 stay halves. Others are rounded if the
option `storage` is set.
"""

from collections.abc import Callable, Hashable
from typing import Literal

import numpy as np

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.types import BFLOAT16, FLOAT16, FLOAT32, HALVES, Array, DType
from tenjit.errors import Error
from tenjit.passes import Pass, rewrite

HalfFormat = Literal["f16", "bf16"]


class NarrowWeights(Pass):
    #: The type that float32 weights are rounded to. With None, nothing is rounded.
    storage: HalfFormat | None = None

    def run(self, graph: Graph) -> None:
        rounded = ConstantCache(lambda x: _round(x, FLOAT16 if self.storage == "f16" else BFLOAT16))

        def halves(operand: Tensor, may_round: bool) -> Tensor | None:
            base, index = operand.unview()
            if _widens_weights(base):
                return base.operands[0].view(operand.shape, index)
            if self.storage is None or base.dtype != FLOAT32 or (array := base.constant) is None:
                return None
            if not may_round and array not in rounded:
                return None
            return graph.constant(rounded(array)).view(operand.shape, index)

        def multiply(product: Tensor) -> Tensor | None:
            (x, w), op = product.operands, ops.Matmul(narrow=True)
            if w.shape[-1] == 1 and (matrix := halves(x, may_round=x.shape[-2] != 1)):
                return graph.emit(op, matrix, w)
            return (weights := halves(w, may_round=True)) and graph.emit(op, x, weights)

        def gather(rows: Tensor) -> Tensor | None:
            """A table is rounded only if it is also a product's weights."""
            table, indices = rows.operands
            narrow = halves(table, may_round=False)
            return narrow and rows.op and graph.emit(rows.op, narrow, indices).astype(FLOAT32)

        rewrite(graph, multiply, on=ops.Matmul)
        rewrite(graph, gather, on=ops.Gather)


def stays_narrow(cast: Tensor) -> bool:
    """Whether this pass will remove the cast, so that folding it would only double its bytes."""

    def is_read_narrow(tensor: Tensor, user: Tensor) -> bool:
        if isinstance(user.op, ops.View):
            return not user.is_output and all(is_read_narrow(user, u) for u in user.users)
        if isinstance(user.op, ops.Matmul):
            return user.operands[0] != tensor or user.shape[-1] == 1
        return isinstance(user.op, ops.Gather)

    return _widens_weights(cast) and all(is_read_narrow(cast, user) for user in cast.users)


def memory_key(array: Array) -> Hashable:
    """A value that is equal for arrays that are the same elements of the same memory."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


class ConstantCache:
    """An element-wise function of arrays, computed once for weights that several ops share."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self._function = function
        # Each entry keeps its source array alive, so that no other array gets the same key.
        self._results: dict[Hashable, tuple[Array, Array]] = {}

    def __contains__(self, array: Array) -> bool:
        return memory_key(array) in self._results

    def __call__(self, array: Array) -> Array:
        if array not in self:
            result = self._function(array)
            self._results[memory_key(array)] = array, result
            self._results[memory_key(array.T)] = array.T, result.T
        return self._results[memory_key(array)][1]


def _widens_weights(tensor: Tensor) -> bool:
    if not isinstance(tensor.op, ops.Cast) or tensor.dtype != FLOAT32:
        return False
    source = tensor.operands[0].base
    return source.dtype in HALVES and isinstance(source.op, ops.Weight)


def _round(weights: Array, storage: DType) -> Array:
    with np.errstate(over="ignore"):
        narrow = weights.astype(storage)
    if (overflowed := np.isinf(narrow)).any() and np.isfinite(weights[overflowed]).any():
        largest = np.abs(weights[np.isfinite(weights)]).max()
        raise Error(f"the option weights cannot apply: a weight of {largest:g} overflows {storage}")
    return narrow
