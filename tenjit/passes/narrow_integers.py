"""Narrows the operands of an int32 product of quantized bytes to what is multiplied fast.

The weights become int8. The other operand becomes uint8 where the CPU's dot product of four bytes
is exact, and otherwise int16, for a dot product of two. With zero points `p` and `q`, so that
`x = a - p` and `w = b - q`, two sums correct the result:

    x @ w  =  a @ b  -  p * sum(b)  -  sum(x) * q
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BYTES, INT8, INT16, INT32, UINT8, Array, DType
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import Read

Dot4 = Literal["all", "small", "none"]
_BYTES_PER_LANE = 4


class NarrowIntegers(Pass):
    #: For which weights the CPU has an exact dot product of four bytes. It is "all" with VNNI, and
    #: on a GPU. AVX2 adds pairs of products in int16, so there only "small" weights are safe.
    dot4: Dot4 = "none"

    def run(self, graph: Graph) -> None:
        rewrite(graph, lambda product: _narrow(product, self.dot4), on=ops.Matmul | ops.Conv)


def has_integer_kernel(product: Tensor) -> bool:
    """Whether each group has one matrix of fixed shape, and no lane would span two groups."""
    w = product.operands[1]
    if dims.variables(*w.shape) or w.size == 0:
        return False
    if isinstance(product.op, ops.Conv):
        return product.op.groups == 1 or w.shape[-2] % _BYTES_PER_LANE == 0
    return w.rank == 2 and w.shape[-1] != 1


def _narrow(product: Tensor, dot4: Dot4) -> Tensor | None:
    (x, w), graph = product.operands, product.graph
    if x.dtype != INT32 or not has_integer_kernel(product):
        return None
    if (left := _unsigned(product)) is None or (right := _signed(w)) is None:
        return None
    (a, p), (b, q), op = left, right, product.op
    assert isinstance(op, ops.Matmul | ops.Conv)
    missing = -b.shape[-2] % _BYTES_PER_LANE
    if missing:
        b = np.pad(b, [(0, 0)] * (b.ndim - 2) + [(0, missing), (0, 0)])
    if dot4 == "none" or (dot4 == "small" and not _is_small(b)):
        a = Read(a.tensor.astype(INT16), a.position)
    stored = a.over(x.shape)
    filled = fn.pad(stored, [0] * x.rank, [*[0] * (x.rank - 1), missing])
    if isinstance(op, ops.Conv) and p.scalar != 0:  # Its padding has to stand for zeros of x.
        before, after = ([0, *pads, 0] for pads in (op.pad_before, op.pad_after))
        filled = fn.pad(filled, before, after, value=p.astype(filled.dtype))
        none = (0,) * len(op.strides)
        op = replace(op, pad_before=none, pad_after=none)
    result = graph.emit(replace(op, narrow=True), filled, graph.constant(b))
    result = result.view(product.shape, indexing.identity(product.shape))
    if p.scalar != 0:
        sums = b.sum(tuple(range(b.ndim - 1)), INT32)
        if p.scalar is None:
            result -= p * graph.constant(sums)
        else:
            result -= graph.constant(sums * np.int32(p.scalar))
    if q.any():
        result -= _sums_of_rows(product, stored.astype(INT32) - p) * graph.constant(q)
    return result


def _unsigned(product: Tensor) -> tuple[Read, Tensor] | None:
    """The left operand as `(a, p)`: uint8 values, and an int32 zero point for all or each row."""
    x = product.operands[0]
    read = Read.of(x)
    wide, *zeros = read.operands if isinstance(read.op, ops.Sub) else [read]
    if not isinstance(wide.op, ops.Cast) or (a := wide.operands[0]).tensor.dtype not in BYTES:
        return None
    zero = _zero_point(product, zeros[0], a.tensor.dtype) if zeros else x.graph.constant(0, INT32)
    if zero is None or a.tensor.dtype == UINT8:
        return None if zero is None else (a, zero)
    moved = Read(a.tensor.astype(UINT8) ^ 0x80, a.position)
    return moved, zero + 0x80 if zero.scalar is None else zero.like(zero.scalar + 0x80)


def _zero_point(product: Tensor, zero: Read, byte: DType) -> Tensor | None:
    """`zero` as a tensor, if it has a form that the product can correct for."""
    shape, axes = product.operands[0].shape, dims.variables(*zero.position)
    if isinstance(product.op, ops.Matmul):
        rows = (*shape[:-1], 1) if axes else ()
        return None if indexing.identity(shape)[-1] in axes else zero.over(rows)
    # A convolution pads with it, so it has to be a byte like the rest.
    if zero.scalar is not None:
        fits = np.iinfo(byte).min <= zero.scalar <= np.iinfo(byte).max
    else:
        fits = isinstance(zero.op, ops.Cast) and zero.operands[0].tensor.dtype == byte
    return zero.over(()) if fits and not axes else None


def _signed(w: Tensor) -> tuple[Array, Array] | None:
    """Constant weights as `(b, q)`: int8 values, and an int32 zero point for each column."""
    if (weights := w.constant) is None:
        return None
    depth = tuple(range(weights.ndim - 1))
    low, high = weights.min(depth).astype(np.int64), weights.max(depth).astype(np.int64)
    if (high - low > 255).any():
        return None
    shift = np.clip(0, -128 - low, 127 - high).astype(INT32)
    return (weights + shift if shift.any() else weights).astype(INT8), shift


def _is_small(weights: Array) -> bool:
    """Whether each pair of weights, times bytes up to 255, sums to something that fits int16."""
    if weights.min() >= -64 and weights.max() <= 64:
        return True
    even, odd = weights[..., ::2, :], weights[..., 1::2, :]
    return bool(np.abs(even.astype(INT16) + odd).max() <= 128)


def _sums_of_rows(product: Tensor, x: Tensor) -> Tensor:
    """For each element of `product`, the sum of the elements of `x` that it is made from."""
    if not isinstance(op := product.op, ops.Conv):
        return fn.reduce(x, "sum", [-1], keepdims=True)
    *window, _, filters = map(dims.estimate, product.operands[1].shape)
    sums = fn.reduce(x.reshape((*x.shape[:-1], op.groups, x.shape[-1] // op.groups)), "sum", [-1])
    sliding = op.strides, op.dilations, op.pad_before, op.pad_after
    pool = ops.Pool("sum", *sliding, window=tuple(window))
    pooled = x.graph.emit(pool, sums)
    *pixel, filter = indexing.identity(product.shape)
    return pooled.view(product.shape, [*pixel, filter // (filters // op.groups)])
