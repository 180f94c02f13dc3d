"""Parses a model but leaves its weights where they are. Protobuf would copy each of them twice."""

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse_model(content: bytes) -> tuple[ModelProto, dict[str, memoryview]] | None:
    """The model without its initializers' `raw_data`, and that data by name. None if malformed."""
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
    """Parse `data` into `message`, all but the field `number`, whose contents are returned."""
    held_back = []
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
            held_back.append(data[position - value : position])
            merged = position
    message.MergeFromString(bytes(data[merged:]))
    return held_back


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError
