"""Puts the operands of products, attention and FFTs in a form that their kernels can read.

Mostly that is a `tj.copy`, where a view has a layout that the kernel cannot read in place. Fusion
then usually folds the copy into the kernel that produces the tensor. A product with one row or a
few columns becomes a reduction.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attending, Attention
from tenjit.dialect.groups import (
    DOT_K_UNIT,
    NARROW_CHANNELS,
    SMALL_M,
    column_run,
    has_narrow_groups,
    is_free,
    locate_through_cast,
)
from tenjit.dialect.types import FLOATS, HALVES, widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import emit_unbroadcast

#: A product with such an N, and a K of at least `LONG_AXIS`, is faster as a reduction.
FEW_COLUMNS = (2, 3, 4)
LONG_AXIS = 128
#: So many queries read a head's keys and values often enough to pay for a copy of them.
MANY_QUERIES = 96


class Materialize(Pass):
    #: Whose kernels will read the operands.
    device: Literal["cpu", "cuda"] = "cpu"

    def run(self, graph: Graph) -> None:
        if self.device == "cuda":
            rules = [_matrix_vector_as_reduction, _pad_channels, _store_for_tiles]
        else:
            rules = [_as_reduction_on_cpu, _widen_halves, _widen_channels, _store_for_rows]
            rules.append(_store_by_head)
        rewrite(graph, *rules, on=ops.Matmul | ops.Conv | Attending)
        rewrite(graph, _store_signals, on=ops.Fft)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.graph.emit(ops.Copy(), tensor)


def _strides(tensor: Tensor) -> list[dims.Dim | None]:
    """The stride of each axis in memory. It is None if it varies, or the tensor has no buffer."""
    axes = indexing.identity(tensor.shape)
    base, offset = tensor.locate(axes)
    return [None if is_free(base) else indexing.stride(offset, axis) for axis in axes]


def _has_contiguous_rows(tensor: Tensor) -> bool:
    stride = _strides(tensor)[-1]
    return stride is not None and indexing.is_contiguous(tensor.shape[-1:], [stride])


def _has_strided_filters(filters: Tensor) -> bool:
    """Whether the filter axis is strided, as in PyTorch, and `pack-weights` cannot help."""
    return filters.constant is None and not _has_contiguous_rows(filters)


def _widen_halves(tensor: Tensor) -> Tensor | None:
    """Cast to float32 the half operands that a CPU's kernel reads in place."""
    if not isinstance(tensor.op, ops.Matmul | ops.Conv | Attention) or tensor.dtype not in HALVES:
        return None
    # A product's right operand is widened by the microkernel.
    operands = tensor.operands
    read_in_place = operands if isinstance(tensor.op, Attention) else operands[:1]
    for number, operand in enumerate(read_in_place):
        # Cast behind the view, so that a broadcast is not materialized.
        base, index = operand.unview()
        dtype = widened(base.dtype)
        array = base.constant
        base = base.astype(dtype) if array is None else base.graph.constant(array, dtype)
        operands[number] = base.view(operand.shape, index)
    op = tensor.op if isinstance(tensor.op, Attention) else replace(tensor.op, narrow=True)
    return tensor.graph.emit(op, *operands).astype(tensor.dtype)


def _matrix_vector_as_reduction(tensor: Tensor) -> Tensor | None:
    """A product with one row or few columns, as a sum of element-wise products.

    With one row or one column nothing is reused, so packing at run time would be pure overhead. A
    few long columns would leave most lanes of a register tile empty.
    """
    if not isinstance(tensor.op, ops.Matmul):
        return None
    (a, b), wide = tensor.operands, widened(tensor.dtype)
    one_row = dims.product(a.shape[:-1] if b.rank == 2 else a.shape[-2:-1]) == 1
    if b.shape[-1] in FEW_COLUMNS and b.dtype in FLOATS and dims.estimate(b.shape[-2]) >= LONG_AXIS:
        if not _has_contiguous_rows(columns := b.move_axis(-1, -2)) and _has_contiguous_rows(a):
            array = columns.constant
            b = (_copy(columns) if array is None else b.graph.constant(array)).move_axis(-1, -2)
    elif b.shape[-1] != 1 and not (one_row and b.constant is None):
        return None
    a, b = (emit_unbroadcast(ops.Cast(wide), x) if x.dtype != wide else x for x in (a, b))
    return fn.reduce(a.unsqueeze(-1) * b.unsqueeze(-3), "sum", [-2]).astype(tensor.dtype)


def _as_reduction_on_cpu(tensor: Tensor) -> Tensor | None:
    """As above, except for what the dot-product microkernel takes without packing.

    That is a product by many contiguous columns, as in `nn.Linear`.
    """
    w = tensor.operands[1]
    if isinstance(tensor.op, ops.Matmul) and w.rank == 2 and w.dtype in FLOATS:
        position, (depth, columns) = indexing.identity(w.shape), w.shape
        by_column = indexing.stride(locate_through_cast(w, position)[1], position[0]) == 1
        fixed = isinstance(depth, int) and isinstance(columns, int)
        if by_column and fixed and depth % DOT_K_UNIT == 0 and dims.estimate(columns) >= LONG_AXIS:
            return None
    return _matrix_vector_as_reduction(tensor)


def _widen_channels(tensor: Tensor) -> Tensor | None:
    """Make a window's width part of the channels, where those alone are too short a K.

    Once the input is padded, the pixels of a row of the window are adjacent in memory.
    """
    if not isinstance(op := tensor.op, ops.Conv) or op.groups > 1 or op.dilations[-1] > 1:
        return None
    x, w = tensor.operands
    *window, width, channels, filters = w.shape
    if width == 1 or dims.estimate(channels) >= NARROW_CHANNELS:
        return None
    before, after = ([*[0] * (x.rank - 2), pads[-1], 0] for pads in (op.pad_before, op.pad_after))
    padded = fn.pad(x, before, after)
    if not indexing.is_contiguous(padded.shape, _strides(padded), x.rank - 2):
        padded = _copy(padded)
    shape = (*x.shape[:-2], tensor.shape[-2], width * channels)
    *outer, pixel, run = indexing.identity(shape)
    runs = padded.view(shape, [*outer, pixel * op.strides[-1] + run // channels, run % channels])
    pointwise = replace(
        op,
        strides=(*op.strides[:-1], 1),
        pad_before=(*op.pad_before[:-1], 0),
        pad_after=(*op.pad_after[:-1], 0),
    )
    if _has_strided_filters(w):  # Else the reshape would have no contiguous axis.
        w = _copy(w)
    result = tensor.graph.emit(pointwise, runs, w.reshape((*window, 1, width * channels, filters)))
    return result.view(tensor.shape, indexing.identity(tensor.shape))


def _pad_channels(tensor: Tensor) -> Tensor | None:
    """Give an image a fourth channel of zeros, so that a GPU copies a pixel in one piece."""
    if not isinstance(tensor.op, ops.Conv) or tensor.op.groups > 1 or tensor.dtype not in FLOATS:
        return None
    x, w = tensor.operands
    if x.shape[-1] != 3 or (array := w.constant) is None:
        return None
    filters = tensor.graph.constant(np.pad(array, [(0, 0)] * (w.rank - 2) + [(0, 1), (0, 0)]))
    padded = _copy(fn.pad(x, [0] * x.rank, [*[0] * (x.rank - 1), 1]))
    return tensor.graph.emit(tensor.op, padded, filters)


def _store_for_rows(tensor: Tensor) -> Tensor | None:
    """Copy the operands that a CPU reads through row pointers, if their rows are strided."""
    if isinstance(tensor.op, Attending):
        _, k, v, *_ = tensor.operands
        by_columns = v if isinstance(tensor.op, Attention) else k  # It is read transposed.
        fits = (
            _has_contiguous_rows(x) and (x != by_columns or _strides(x)[-2] is not None)
            for x in (k, v)
        )
        return _copy_unfit(tensor, [True, *fits])
    x, w = tensor.operands
    # Where vectors run across groups, each run of pixels would gather the filters again.
    gathers_filters = has_narrow_groups(tensor) and _has_strided_filters(w)
    return _copy_unfit(tensor, [_has_contiguous_rows(x) or _packs_a(tensor), not gathers_filters])


def _store_by_head(tensor: Tensor) -> Tensor | None:
    """Copy keys and values whose heads are interleaved, as a projection leaves them.

    A head's rows would otherwise fall on a few sets of the cache, and on a page each.
    """
    if not isinstance(tensor.op, Attending):
        return None
    q, k, v, *rest = tensor.operands
    # Symbolic queries that are not as many as the keys may be one step of decoding.
    typical = MANY_QUERIES if q.shape[-2] == k.shape[-2] else 1
    if dims.estimate(q.shape[-2], typical) < MANY_QUERIES:
        return None

    def stored(x: Tensor) -> Tensor:
        is_dense = _strides(x)[-2] == 0 or indexing.is_contiguous(x.shape, _strides(x), x.rank - 2)
        return x if is_dense or x.size == 0 else emit_unbroadcast(ops.Copy(), x)

    copies = [stored(k), stored(v)]
    return None if copies == [k, v] else tensor.graph.emit(tensor.op, q, *copies, *rest)


def _packs_a(product: Tensor) -> bool:
    """Whether the kernel should pack a transposed A itself. It then packs B too, which is a loss if
    that is a constant, or large beside A."""
    if not isinstance(product.op, ops.Matmul) or (b := product.operands[1]).constant is not None:
        return False
    rows, depth, columns = map(dims.estimate, (product.operands[0].shape[-2], *b.shape[-2:]))
    return (rows > SMALL_M or depth > SMALL_M * columns) and column_run(product) > 0


def _store_for_tiles(tensor: Tensor) -> Tensor | None:
    """Copy what a GPU would load slowly. It loads tiles through any view of a buffer."""
    if isinstance(tensor.op, Attention):
        return _copy_unfit(tensor, [_has_contiguous_rows(x) for x in tensor.operands[:3]])
    x, w = tensor.operands
    x_fits = _has_contiguous_rows(x) if isinstance(tensor.op, ops.Conv) else not is_free(x.base)
    return _copy_unfit(tensor, [x_fits, not is_free(w.base)])


def _store_signals(fft: Tensor) -> Tensor | None:
    """A Fourier transform reads through any strides, so a scalar is stored only once."""

    def stored(x: Tensor) -> Tensor:
        if None not in _strides(x):
            return x
        return _copy(x) if x.base.rank else _copy(x.base).broadcast_to(x.shape)

    operands = [stored(x) for x in fft.operands]
    return None if operands == fft.operands else fft.graph.emit(fft.op, *operands)


def _copy_unfit(tensor: Tensor, fits: list[bool]) -> Tensor | None:
    """The same op on copies of the operands that do not fit. `fits` covers the first few."""
    operands = (x if fit else _copy(x) for x, fit in zip(tensor.operands, fits))
    rest = tensor.operands[len(fits) :]
    return None if all(fits) else tensor.graph.emit(tensor.op, *operands, *rest)
