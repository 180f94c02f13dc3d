"""What the ONNX standard says about each op: its inputs, its attributes and its function body."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto
from onnx.checker import ValidationError
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from tenjit.dialect import Tensor
from tenjit.dialect.types import FLOAT16, DType
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.onnx.files import ELEMENT_TYPES
from tenjit.frontends.onnx.values import Nothing, TensorList, Value

_DTYPES = {f"tensor({TensorProto.DataType.Name(c).lower()})": t for c, t in ELEMENT_TYPES.items()}
_DTYPES["tensor(float8e4m3fn)"] = FLOAT16  # It stands in for narrow floats; see `NARROW_TYPES`.
_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}
_SORTS = {Tensor: r"(?<!seq\()tensor", TensorList: "seq", Nothing: "optional"}


@dataclass(frozen=True)
class _Input:
    name: str
    optional: bool
    dtypes: list[DType]
    #: Inputs with the same type variable have the same element type. "" ties nothing.
    variable: str
    #: The sorts of value that it takes.
    sorts: tuple[type, ...]


class Schema:
    """An `OpSchema` at one opset. Its fields are copied once, as reading them is slow."""

    def __init__(self, schema: OpSchema, opset: int) -> None:
        self._schema, self._opset = schema, opset
        self.since = schema.since_version
        self._attributes = schema.attributes
        #: How many outputs a node needs, if the others can go without changing those.
        self.least_outputs = max(schema.min_output, 1) if _has_side_outputs(schema) else None
        self._inputs = [
            _Input(
                formal.name,
                formal.option == OpSchema.FormalParameterOption.Optional,
                [*dict.fromkeys(t for spelling, t in _DTYPES.items() if spelling in spellings)],
                formal.type_str if formal.is_homogeneous else "",
                tuple(sort for sort, pattern in _SORTS.items() if re.search(pattern, spellings)),
            )
            for formal in schema.inputs
            for spellings in [" ".join(formal.types)]
        ]

    def check(self, node: NodeProto, inputs: Sequence[Value | None]) -> None:
        schema = self._schema
        _check_count("input", len(inputs), schema.min_input, schema.max_input)
        _check_count("output", len(node.output), schema.min_output, schema.max_output)
        self._check_inputs(inputs)
        self._check_attributes({attribute.name: attribute for attribute in node.attribute})

    def _check_inputs(self, inputs: Sequence[Value | None]) -> None:
        bound: dict[str, DType] = {}
        for position, tensor in enumerate(inputs):
            formal = self._inputs[min(position, len(self._inputs) - 1)]
            if tensor is None:
                if not formal.optional:
                    raise ModelError(f"the input {formal.name!r} is required")
                continue
            if not isinstance(tensor, formal.sorts):
                raise ModelError(f"the input {formal.name!r} cannot be {tensor.type}")
            if not isinstance(tensor, Tensor):
                continue
            allowed = [bound[formal.variable]] if formal.variable in bound else formal.dtypes
            if tensor.dtype not in allowed:
                wanted = " or ".join(map(str, allowed))
                raise ModelError(f"the input {formal.name!r} must be {wanted}, got {tensor.type}")
            if formal.variable:
                bound[formal.variable] = tensor.dtype

    def _check_attributes(self, given: Mapping[str, AttributeProto]) -> None:
        for name, attribute in given.items():
            if name not in self._attributes:
                known = f"opset {self._opset} has {sorted(self._attributes) or 'none'}"
                raise ModelError(f"there is no attribute {name!r}; {known}")
            if attribute.type != (expected := self._attributes[name].type.value):  # type: ignore[attr-defined]
                wanted, got = map(AttributeProto.AttributeType.Name, (expected, attribute.type))
                raise ModelError(f"the attribute {name!r} must be of type {wanted}, got {got}")
        for name, formal in self._attributes.items():
            if formal.required and name not in given:
                raise ModelError(f"the attribute {name!r} is required")

    def takes(self, attribute: AttributeProto) -> bool:
        formal = self._attributes.get(attribute.name)
        return formal is not None and attribute.type == formal.type.value  # type: ignore[attr-defined]

    @property
    def defaults(self) -> list[AttributeProto]:
        values = (formal.default_value for formal in self._attributes.values())
        return [value for value in values if value.type]

    @property
    def has_tailored_body(self) -> bool:
        """Whether ONNX writes a function body to fit each node."""
        return self._schema.has_context_dependent_function  # type: ignore[attr-defined]

    def fixed_body(self) -> FunctionProto | None:
        schema = self._schema
        if not schema.has_function:  # type: ignore[attr-defined]
            return None
        version = self._nearest(schema.function_opset_versions)  # type: ignore[attr-defined]
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]

    def tailored_body(self, node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto:
        schema = self._schema
        version = self._nearest(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
        types = [_type_proto(tensor).SerializeToString() for tensor in inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        try:
            body = FunctionProto.FromString(build(version, node.SerializeToString(), types))
        except (InferenceError, ValidationError, RuntimeError, ValueError, IndexError) as error:
            raise ModelError(str(error).removeprefix("[ShapeInferenceError] ")) from None
        if not body.node:
            got = ", ".join(str(tensor.type) for tensor in inputs if tensor)
            raise UnsupportedError(f"ONNX gives no function body for these attributes and {got}")
        return body

    def _nearest(self, versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= self._opset), default=min(versions))


@cache
def find_schema(op_type: str, opset: int) -> Schema | None:
    try:
        return Schema(onnx.defs.get_schema(op_type, opset), opset)
    except onnx.defs.SchemaError:
        return None


def _has_side_outputs(schema: OpSchema) -> bool:
    optional = any(out.option == OpSchema.FormalParameterOption.Optional for out in schema.outputs)
    return optional and schema.name != "BatchNormalization"  # There they mean that it is training.


def _check_count(noun: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        bound = f"at least {least}" if count < least else f"at most {most}"
        raise ModelError(f"expected {least if least == most else bound} {noun}(s), got {count}")


def _type_proto(tensor: Value | None) -> onnx.TypeProto:
    if isinstance(tensor, TensorList):
        element = onnx.helper.make_tensor_type_proto(_CODES[tensor.dtype], None)
        return onnx.helper.make_sequence_type_proto(element)
    if not isinstance(tensor, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return onnx.helper.make_tensor_type_proto(_CODES[tensor.dtype], shape)
