"""Puts the operands of products and attention in a form that their kernels can read.

Mostly that is a `tj.copy`, where a view has a layout that the kernel cannot read in place. Fusion
then usually folds the copy into the kernel that produces the tensor. A product with one row or a
few columns becomes a reduction.
"""

from dataclasses import replace
from typing import Literal

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attention
from tenjit.dialect.groups import (
    DOT_K_UNIT,
    NARROW_CHANNELS,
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


class Materialize(Pass):
    #: Whose kernels will read the operands.
    device: Literal["cpu", "cuda"] = "cpu"

    def run(self, graph: Graph) -> None:
        if self.device == "cuda":
            rules = [_matrix_vector_as_reduction, _store_for_tiles]
        else:
            rules = [_as_reduction_on_cpu, _widen_halves, _widen_channels, _store_for_rows]
        rewrite(graph, *rules, on=ops.Matmul | ops.Conv | Attention)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.graph.emit(ops.Copy(), tensor)


def _strides(tensor: Tensor) -> list[dims.Dim | None]:
    """The stride of each axis in memory. It is None if it varies, or the tensor has no buffer."""
    axes = indexing.identity(tensor.shape)
    base, offset = tensor.locate(axes)
    return [None if is_free(base) else indexing.stride(offset, axis) for axis in axes]


def _has_contiguous_rows(tensor: Tensor) -> bool:
    strides = _strides(tensor)
    return strides[-1] is not None and indexing.is_contiguous(
        tensor.shape, strides, tensor.rank - 1
    )


def _has_strided_filters(filters: Tensor) -> bool:
    """Whether the filter axis is strided, as in PyTorch, and `pack-weights` cannot help."""
    return filters.constant is None and not _has_contiguous_rows(filters)


def _widen_halves(tensor: Tensor) -> Tensor | None:
    """Cast to float32 the half operands that a CPU's kernel reads in place."""
    if not isinstance(tensor.op, ops.Matmul | ops.Conv | Attention) or tensor.dtype not in HALVES:
        return None
    # A product's right operand is widened by the microkernel.
    operands = tensor.operands
    for number, operand in enumerate(
        operands if isinstance(tensor.op, Attention) else operands[:1]
    ):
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
    w = (
        _copy(w) if _has_strided_filters(w) else w
    )  # Else the reshape would have no contiguous axis.
    result = tensor.graph.emit(pointwise, runs, w.reshape((*window, 1, width * channels, filters)))
    return result.view(tensor.shape, indexing.identity(tensor.shape))


def _store_for_rows(tensor: Tensor) -> Tensor | None:
    """Copy the operands that a CPU reads through row pointers, if their rows are strided."""
    operands = tensor.operands
    match tensor.op:
        case ops.Matmul() | ops.Conv():
            to_copy = [] if _has_contiguous_rows(operands[0]) else [0]
            # Where vectors run across groups, each run of pixels would gather the filters again.
            to_copy += (
                [1] if has_narrow_groups(tensor) and _has_strided_filters(operands[1]) else []
            )
        case Attention():
            to_copy = [n for n in (1, 2) if not _has_contiguous_rows(operands[n])]
            to_copy += [2] if _strides(operands[2])[-2] is None else []
        case _:
            return None
    return _store(tensor, to_copy)


def _store_for_tiles(tensor: Tensor) -> Tensor | None:
    """Copy what a GPU would load slowly. It loads tiles through any view of a buffer."""
    match tensor.op, tensor.operands:
        case ops.Matmul(), [a, b]:
            fits = [not is_free(operand.base) for operand in (a, b)]
        case ops.Conv(), [x, w]:
            fits = [_has_contiguous_rows(x), not is_free(w.base)]
        case Attention(), [q, k, v, *_]:
            fits = [_has_contiguous_rows(operand) for operand in (q, k, v)]
        case _:
            return None
    return _store(tensor, [n for n, fit in enumerate(fits) if not fit])


def _store(tensor: Tensor, to_copy: list[int]) -> Tensor | None:
    stored = (_copy(x) if n in to_copy else x for n, x in enumerate(tensor.operands))
    return tensor.graph.emit(tensor.op, *stored) if to_copy else None
