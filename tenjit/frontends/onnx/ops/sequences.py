"""Sequences and optionals. They exist only while importing, and compile to nothing."""

from dataclasses import replace

from onnx import TensorProto, TypeProto

from tenjit import limits
from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, INT64
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions.movement import pieces
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import (
    EmptyOptional,
    OnnxNode,
    OnnxValue,
    TensorList,
    expect,
    onnx_op,
)


def _checked_index(position: int, sequence: TensorList, spare: int = 0) -> int:
    """`position` as a non-negative index. It may be up to `spare` past the last item."""
    length = len(sequence.items)
    expect(-length <= position < length + spare, f"a position among {length}, got {position}")
    return position + length if position < 0 else position


def _stacked(sequence: TensorList, axis: int) -> Tensor:
    return fn.concat([item.unsqueeze(axis) for item in sequence.items], axis)


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int = TensorProto.FLOAT) -> TensorList:
    return TensorList((), element_type(dtype))


@onnx_op("SequenceConstruct")
def sequence_construct(*items: Tensor) -> TensorList:
    return TensorList(items, items[0].dtype)


@onnx_op("SequenceLength")
def sequence_length(sequence: TensorList, *, node: OnnxNode) -> Tensor:
    return node.graph.constant(len(sequence.items), INT64)


@onnx_op("SequenceAt")
def sequence_at(sequence: TensorList, position: Tensor, *, node: OnnxNode) -> Tensor:
    index = node.integer(position, "'position'")
    if not isinstance(index, int) and len({item.shape for item in sequence.items}) == 1:
        return fn.take(_stacked(sequence, 0), position.reshape(()), 0)
    [number] = node.constants(position, "in a sequence of unlike shapes, the position")
    return sequence.items[_checked_index(number, sequence)]


@onnx_op("SequenceInsert")
def sequence_insert(sequence: TensorList, item: Tensor, position: int | None = None) -> TensorList:
    expect(item.dtype == sequence.dtype, f"an item for {sequence.type}, got {item.type}")
    items = sequence.items
    index = len(items) if position is None else _checked_index(position, sequence, spare=1)
    return replace(sequence, items=(*items[:index], item, *items[index:]))


@onnx_op("SequenceErase")
def sequence_erase(sequence: TensorList, position: int = -1) -> TensorList:
    index = _checked_index(position, sequence)
    return replace(sequence, items=sequence.items[:index] + sequence.items[index + 1 :])


@onnx_op("ConcatFromSequence")
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: bool = False) -> Tensor:
    return _stacked(sequence, axis) if new_axis else fn.concat(sequence.items, axis)


@onnx_op("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: bool = True, node: OnnxNode
) -> TensorList:
    size = x.shape[shapes.axis(axis, x.rank)]
    if split is not None and split.rank:
        return TensorList(tuple(pieces(x, axis, node.sizes(split, "'split'"))), x.dtype)
    [chunk] = [1] if split is None else node.constants(split, "'split'")
    expect(chunk > 0, f"a positive length, got {chunk}")
    if not isinstance(size, int):
        raise UnsupportedError(f"a sequence's length must be fixed; pin the dimension {size}")
    if size > chunk * limits.LIST_LENGTH:
        raise UnsupportedError(f"a sequence may have at most {limits.LIST_LENGTH} tensors")
    lengths = [dims.minimum(chunk, size - start) for start in range(0, size, chunk)]
    items = pieces(x, axis, lengths)
    return TensorList(tuple(i if split or keepdims else i.squeeze(axis) for i in items), x.dtype)


@onnx_op("Optional")
def optional(element: OnnxValue | None = None, *, type: TypeProto | None = None) -> OnnxValue:
    return element or EmptyOptional()


@onnx_op("OptionalHasElement")
def optional_has_element(value: OnnxValue | None = None, *, node: OnnxNode) -> Tensor:
    return node.graph.constant(isinstance(value, Tensor | TensorList), BOOL)


@onnx_op("OptionalGetElement")
def optional_get_element(value: OnnxValue) -> OnnxValue:
    expect(not isinstance(value, EmptyOptional), "an optional that has an element")
    return value
