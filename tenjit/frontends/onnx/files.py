"""Reads ONNX files: the model, its tensors, and the external data files beside it."""

import math
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto

from tenjit.dialect.dims import MAX_SIZE
from tenjit.dialect.types import COMPLEXES, DTYPES, Array, DType
from tenjit.errors import ModelError, UnsupportedError
from tenjit.files import find_data_file, reject_lfs_pointer
from tenjit.frontends.onnx.nodes import within
from tenjit.limits import check_rank

ELEMENT_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in (*DTYPES, *COMPLEXES)
}
#: Types that only quantized weights may have: each one's width, and a dtype that holds it exactly.
NARROW_TYPES: dict[int, tuple[int, DType]] = {
    TensorProto.DataType.Value(name): (bits, np.dtype(dtype))
    for names, bits, dtype in [
        ("INT2 UINT2", 2, np.int8),
        ("INT4 UINT4", 4, np.int8),
        ("FLOAT4E2M1", 4, np.float16),
        ("FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ", 8, np.float16),
    ]
    for name in names.split()
}
#: Messages that hold no tensor. They are most of a model, so the search for tensors skips them.
_WITHOUT_TENSORS = ("ValueInfoProto", "StringStringEntryProto")
#: Protobuf's wire types, and the size in bytes of those that have a fixed one.
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


@dataclass(frozen=True)
class ParsedModel:
    """A model that has been read into memory, and can be imported any number of times."""

    model: ModelProto
    #: The `raw_data` of initializers, by name, where it was left out of `model`.
    payloads: Mapping[str, memoryview]
    path: Path | None
    #: The contents of external data files, by location. Any others are read from disk.
    data_files: Mapping[str, bytes | mmap.mmap] = field(default_factory=dict)

    @classmethod
    def read(
        cls, source: str | os.PathLike[str] | ModelProto, content: bytes | None = None
    ) -> Self:
        """`content` is that of the file `source`, if it has been read already."""
        if isinstance(source, ModelProto):
            return cls(source, {}, None)
        reject_lfs_pointer(source)
        try:
            content = Path(source).read_bytes() if content is None else content
        except OSError as error:
            raise ModelError(f"{source}: expected an ONNX file: {error.strerror}") from None
        if not content:
            raise ModelError(f"{source}: expected an ONNX model, but the file is empty")
        if (parsed := _parse_model(content)) is None:
            raise ModelError(f"{source}: not an ONNX model, or a truncated one")
        return cls(*parsed, Path(source))

    def in_memory(self) -> Self:
        """This model with a copy of its external data, so that the files may change afterwards."""
        with within(self.title):
            copies = {x: _data_file(self.path, x, copy=True) for x in data_locations(self.model)}
        return replace(self, data_files=copies)

    @property
    def title(self) -> str:
        return str(self.path or f"model {self.model.graph.name!r}")


def load_model(path: str | os.PathLike[str]) -> ModelProto:
    """Read a model's structure, without its weights. `import_onnx` needs the path instead."""
    return ParsedModel.read(path).model


def _parse_model(content: bytes) -> tuple[ModelProto, dict[str, memoryview]] | None:
    """Parse a model, or return None if it is malformed.

    Protobuf would copy each weight twice. So this walks the wire format down to the `raw_data` of
    each initializer, and returns views of those bytes beside the model.
    """
    model, payloads = ModelProto(), {}
    try:
        for graph in _merge_except(model, memoryview(content), ModelProto.GRAPH_FIELD_NUMBER):
            model.graph.SetInParent()
            for tensor in _merge_except(model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
                proto = model.graph.initializer.add()
                for payload in _merge_except(proto, tensor, TensorProto.RAW_DATA_FIELD_NUMBER):
                    payloads[proto.name] = payload
    except DecodeError:
        return None
    return (model, payloads) if model.HasField("graph") else None


def _merge_except(message: Message, data: memoryview, number: int) -> list[memoryview]:
    """Parse `data` into `message`, except for field `number`, whose occurrences are returned."""
    skipped = []
    merged = position = 0
    while position < len(data):
        start = position
        tag, position = _varint(data, position)
        kind = tag & 7
        if kind in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[kind]
        elif kind in (_VARINT, _DELIMITED):
            value, position = _varint(data, position)
            position += value if kind == _DELIMITED else 0
        if position > len(data) or not tag or kind not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
            raise DecodeError
        if tag == number << 3 | _DELIMITED:
            message.MergeFromString(bytes(data[merged:start]))
            skipped.append(data[position - value : position])
            merged = position
    message.MergeFromString(bytes(data[merged:]))
    return skipped


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """Decode the protobuf varint at `position`. Returns it and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError


def element_type(code: int) -> DType:
    """The dtype that a `TensorProto.DataType` stands for."""
    if code in ELEMENT_TYPES:
        return ELEMENT_TYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"expected an element type, got the code {code}")
    name = TensorProto.DataType.Name(code).lower()
    supported = ", ".join(map(str, ELEMENT_TYPES.values()))
    raise UnsupportedError(f"the element type {name} is not supported; these are: {supported}")


class TensorReader:
    """Turns `TensorProto`s into read-only arrays. Each data file is mapped once."""

    def __init__(self, source: ParsedModel | None) -> None:
        self._model_path = source.path if source else None
        self._files = dict(source.data_files if source else {})

    def read(self, proto: TensorProto, payload: memoryview | None = None) -> Array:
        """The tensor's elements. A `payload` is used in place of `proto.raw_data`."""
        dtype, shape = element_type(proto.data_type), _shape(proto)
        expected = math.prod(shape) * dtype.itemsize
        if proto.data_location == TensorProto.EXTERNAL:
            data: bytes | memoryview = self._external(proto, expected)
        elif payload is not None or proto.HasField("raw_data"):
            data = proto.raw_data if payload is None else payload
        else:
            try:
                return onnx.numpy_helper.to_array(proto)
            except ValueError:
                raise ModelError(f"expected the elements of a {dtype}{shape}") from None
        if len(data) != expected:
            raise ModelError(f"expected {expected} bytes for {dtype}{shape}, got {len(data)}")
        return np.frombuffer(data, dtype).reshape(shape)

    def read_narrow(self, proto: TensorProto, payload: memoryview | None = None) -> Array:
        """Like `read` for one of the `NARROW_TYPES`. The result has the wider dtype."""
        (bits, dtype), shape = NARROW_TYPES[proto.data_type], _shape(proto)
        if proto.data_location == TensorProto.EXTERNAL:
            payload = self._external(proto, (math.prod(shape) * bits + 7) // 8)
        if payload is not None:
            proto = TensorProto(dims=shape, data_type=proto.data_type, raw_data=bytes(payload))
        try:
            return onnx.numpy_helper.to_array(proto).astype(dtype)
        except ValueError:
            raise ModelError(f"expected {bits} bits for each element of {shape}") from None

    def _external(self, proto: TensorProto, expected: int) -> memoryview:
        fields = {entry.key: entry.value for entry in proto.external_data}
        location = fields.get("location", "")
        numbers = fields.get("offset", "0"), fields.get("length", str(expected))
        named = isinstance(location, str) and location and "\0" not in location
        if not named or not all(
            isinstance(n, str) and re.fullmatch("[0-9]{1,19}", n) for n in numbers
        ):
            raise ModelError(f"external data needs a location, offset and length, got {fields}")
        if location not in self._files:
            self._files[location] = _data_file(self._model_path, location)
        content, (offset, length) = self._files[location], map(int, numbers)
        if offset + length > len(content):
            needed = f"expected at least {offset + length} bytes, got {len(content)}"
            raise ModelError(f"the data file {location!r} is truncated: {needed}")
        return memoryview(content)[offset : offset + length]


def _shape(proto: TensorProto) -> list[int]:
    check_rank(len(proto.dims))
    if min(shape := list(proto.dims), default=0) < 0:
        raise ModelError(f"the shape {shape} has a negative size")
    if math.prod(filter(None, shape)) > MAX_SIZE:
        raise ModelError(f"the shape {shape} is too large")
    return shape


def data_locations(model: ModelProto) -> list[str]:
    """The external data files that `model` names, as paths from its folder."""
    return list(dict.fromkeys(_locations(model)))


def _locations(message: Any) -> Iterator[str]:
    """Search all of `message`: tensors occur in initializers, attributes, graphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            named = (entry.value for entry in message.external_data if entry.key == "location")
            # `TensorReader` reports a malformed location when the tensor is read.
            yield from (name for name in named if isinstance(name, str) and "\0" not in name)
        return
    for member, value in message.ListFields():
        if member.message_type is not None and member.message_type.name not in _WITHOUT_TENSORS:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(part)


def _data_file(model: Path | None, location: str, copy: bool = False) -> bytes | mmap.mmap:
    if model is None:
        raise ModelError(f"its data is in {location!r}: pass the model's path, or load it")
    try:
        reject_lfs_pointer(path := find_data_file(model, location))
        with path.open("rb") as file:
            if copy or not path.stat().st_size:
                return file.read()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot read the data file {location!r}: {error.strerror}") from None
