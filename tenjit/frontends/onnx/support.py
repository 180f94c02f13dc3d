"""Decides how each node of a model is traced, and checks nodes against ONNX's schemas.

A node is traced by tenjit's definition of its op if there is one. Otherwise it is expanded, into
the function body that the standard gives for the op or into one of the model's own functions.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto
from onnx.checker import ValidationError
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from tenjit import limits
from tenjit.dialect import Tensor
from tenjit.dialect.types import FLOAT16, DType
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.onnx import ops, registry  # noqa: F401  (`ops` registers the definitions)
from tenjit.frontends.onnx.files import ELEMENT_TYPES
from tenjit.frontends.onnx.nodes import describe, subgraphs
from tenjit.frontends.onnx.registry import EmptyOptional, OnnxDefinition, OnnxValue, TensorList

_DTYPES = {f"tensor({TensorProto.DataType.Name(c).lower()})": t for c, t in ELEMENT_TYPES.items()}
_DTYPES["tensor(float8e4m3fn)"] = FLOAT16  # Narrow floats are read as float16.
_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}
#: How a schema's type strings spell each kind of value, as regular expressions.
_KINDS = {Tensor: r"(?<!seq\()tensor", TensorList: "seq", EmptyOptional: "optional"}
#: The version of each domain. The standard's own domain is "".
Opsets: TypeAlias = Mapping[str, int]
#: ONNX Runtime's optimiser writes these ops into the standard's domain, whatever the opset.
_ORT_OPS = ("LayerNormalization", "SimplifiedLayerNormalization")
_UNSUPPORTED_TYPES = {
    code: name.lower()
    for name, code in onnx.TensorProto.DataType.items()
    if code and code not in ELEMENT_TYPES
}
_LOOPS = ("Loop", "Scan", "SequenceMap")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in owner.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= opsets.get("", newest) <= newest:
        raise UnsupportedError(f"expected an opset from 1 to {newest}, got {opsets['']}")
    return opsets


def opset_for(node: NodeProto, opsets: Opsets) -> int:
    return opsets.get(_domain(node.domain), 1)


def schema_for(node: NodeProto, opsets: Opsets) -> "Schema | None":
    """The standard's schema for `node`, or None if its op is not standard or is too old."""
    if _domain(node.domain):
        return None
    if "" not in opsets:
        raise ModelError("expected an opset for the standard ops; the file may be truncated")
    schema = find_schema(node.op_type, opsets[""])
    if schema and opsets[""] < registry.OLDEST_OPSET:
        # Old opsets have other broadcasting rules, so accept only ops that stayed the same since.
        later = find_schema(node.op_type, registry.OLDEST_OPSET)
        return schema if later and later.since == schema.since else None
    return schema


class OpResolver:
    """Finds the definition or the local function for each node of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def local_function(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def definition(self, node: NodeProto, opsets: Opsets) -> OnnxDefinition | None:
        domain = _domain(node.domain)
        standard = not domain and node.op_type not in _ORT_OPS
        if not schema_for(node, opsets) and (standard or self.local_function(node)):
            return None
        return registry.find_definition(node.op_type, opset_for(node, opsets), domain)

    def check(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        """Raise one error that lists every unsupported op in `nodes` and in their subgraphs."""
        users: dict[str, list[str]] = {}
        for node in _walk(nodes):
            for op in dict.fromkeys(self._unsupported(node, opsets)):
                users.setdefault(op, []).append(describe(node))
        lines = [
            f"\n  {op} in {first}" + (f" and {len(rest)} more" if rest else "")
            for op, (first, *rest) in users.items()
        ]
        if lines:
            raise UnsupportedError("these ops are not supported:" + "".join(lines))

    def _unsupported(self, node: NodeProto, opsets: Opsets) -> Iterator[str]:
        schema = schema_for(node, opsets)
        domain = _domain(node.domain)
        name = f"{registry.full_name(domain, node.op_type)} (opset {opsets.get(domain, '?')})"
        if definition := self.definition(node, opsets):
            for form in _unsupported_attributes(node, definition, schema):
                yield f"{name} {form}"
            return
        if schema and schema.has_context_dependent_body:
            return
        function = schema.fixed_body() if schema else self.local_function(node)
        if function is None:
            yield name
        else:
            inner_opsets = {**opsets, **opsets_of(function)}
            for inner in _walk(function.node):
                yield from self._unsupported(inner, inner_opsets)


def _unsupported_attributes(
    node: NodeProto, definition: OnnxDefinition, schema: "Schema | None"
) -> Iterator[str]:
    """Describe each attribute of `node` that `definition` does not accept."""
    for attribute in node.attribute:
        name = attribute.name
        if attribute.ref_attr_name or (schema and not schema.takes(attribute)):
            continue  # A function call will supply its value, or `Schema.check` will reject it.
        if name not in definition.parameters:
            yield f"with the attribute {name!r}"
        elif choices := definition.choices.get(name):
            given = onnx.helper.get_attribute_value(attribute)
            given = given.decode(errors="replace") if isinstance(given, bytes) else given
            if given not in choices:
                yield f"with {name}={given!r} (not one of {list(choices)})"
        elif (node.op_type, name) == ("Cast", "to") and attribute.i in _UNSUPPORTED_TYPES:
            yield f"to {_UNSUPPORTED_TYPES[attribute.i]}"


def _walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Each of `nodes`, and the nodes of their subgraphs at any depth."""
    for node in nodes:
        if not isinstance(node.op_type, str):  # Protobuf hands out bad UTF-8 as bytes.
            raise ModelError(f"expected names in UTF-8, got {node.op_type!r}")
        yield node
        for graph in subgraphs(node):
            yield from _walk(graph.node)


@dataclass(frozen=True)
class _FormalInput:
    name: str
    optional: bool
    dtypes: list[DType]
    #: Inputs with the same type variable have the same element type. It is "" if there is none.
    variable: str
    #: Which of `Tensor`, `TensorList` and `EmptyOptional` the input may be.
    kinds: tuple[type, ...]


class Schema:
    """What the standard says about an op at one opset: its inputs, attributes and body.

    This copies the fields of ONNX's `OpSchema` once, because reading them is slow.
    """

    def __init__(self, schema: Any, opset: int) -> None:  # The stubs of `OpSchema` lack fields.
        self._schema, self._opset = schema, opset
        self.since = schema.since_version
        self._attributes = schema.attributes
        #: Whether ONNX generates the op's body from a node's attributes and input types.
        self.has_context_dependent_body = schema.has_context_dependent_function
        #: How many outputs must stay when unused ones are dropped. None if none may be dropped.
        self.required_outputs = max(schema.min_output, 1) if _can_drop_outputs(schema) else None
        self._inputs = [
            _FormalInput(
                formal.name,
                formal.option == OpSchema.FormalParameterOption.Optional,
                [*dict.fromkeys(t for spelling, t in _DTYPES.items() if spelling in spellings)],
                formal.type_str if formal.is_homogeneous else "",
                tuple(kind for kind, pattern in _KINDS.items() if re.search(pattern, spellings)),
            )
            for formal in schema.inputs
            for spellings in [" ".join(formal.types)]
        ]

    def check(self, node: NodeProto, inputs: Sequence[OnnxValue | None]) -> None:
        schema = self._schema
        _check_count("input", len(inputs), schema.min_input, schema.max_input)
        _check_count("output", len(node.output), schema.min_output, schema.max_output)
        self._check_inputs(inputs)
        self._check_attributes({attribute.name: attribute for attribute in node.attribute})

    def _check_inputs(self, inputs: Sequence[OnnxValue | None]) -> None:
        bound: dict[str, DType] = {}
        for position, tensor in enumerate(inputs):
            formal = self._inputs[min(position, len(self._inputs) - 1)]
            if tensor is None:
                if not formal.optional:
                    raise ModelError(f"the input {formal.name!r} is required")
                continue
            if not isinstance(tensor, formal.kinds):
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
            if attribute.type != (expected := self._attributes[name].type.value):
                wanted, got = map(AttributeProto.AttributeType.Name, (expected, attribute.type))
                raise ModelError(f"the attribute {name!r} must be of type {wanted}, got {got}")
        for name, formal in self._attributes.items():
            if formal.required and name not in given:
                raise ModelError(f"the attribute {name!r} is required")

    def takes(self, attribute: AttributeProto) -> bool:
        formal = self._attributes.get(attribute.name)
        return formal is not None and attribute.type == formal.type.value

    @property
    def defaults(self) -> list[AttributeProto]:
        values = (formal.default_value for formal in self._attributes.values())
        return [value for value in values if value.type]

    def fixed_body(self) -> FunctionProto | None:
        """The op's function body, if it has one that is the same for every node."""
        schema = self._schema
        if not schema.has_function:
            return None
        version = self._body_version(schema.function_opset_versions)
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))

    def context_dependent_body(
        self, node: NodeProto, inputs: Sequence[OnnxValue | None]
    ) -> FunctionProto:
        schema = self._schema
        version = self._body_version(schema.context_dependent_function_opset_versions)
        types = [_type_proto(tensor).SerializeToString() for tensor in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            body = FunctionProto.FromString(build(version, node.SerializeToString(), types))
        except (InferenceError, ValidationError, RuntimeError, ValueError, IndexError) as error:
            raise ModelError(str(error).removeprefix("[ShapeInferenceError] ")) from None
        if not body.node:
            got = ", ".join(str(tensor.type) for tensor in inputs if tensor)
            raise UnsupportedError(f"ONNX gives no function body for these attributes and {got}")
        return body

    def _body_version(self, versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= self._opset), default=min(versions))


@cache
def find_schema(op_type: str, opset: int) -> Schema | None:
    try:
        return Schema(onnx.defs.get_schema(op_type, opset), opset)
    except onnx.defs.SchemaError:
        return None


def _can_drop_outputs(schema: OpSchema) -> bool:
    optional = any(out.option == OpSchema.FormalParameterOption.Optional for out in schema.outputs)
    # The optional outputs of BatchNormalization put it in training mode.
    return optional and schema.name != "BatchNormalization"


def _check_count(noun: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        bound = f"at least {least}" if count < least else f"at most {most}"
        raise ModelError(f"expected {least if least == most else bound} {noun}(s), got {count}")


def _type_proto(tensor: OnnxValue | None) -> onnx.TypeProto:
    if isinstance(tensor, TensorList):
        element = onnx.helper.make_tensor_type_proto(_CODES[tensor.dtype], None)
        return onnx.helper.make_sequence_type_proto(element)
    if not isinstance(tensor, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return onnx.helper.make_tensor_type_proto(_CODES[tensor.dtype], shape)


def check_limits(nodes: int = 0, nesting: int = 0, loops: int = 0) -> None:
    for found, limit, what in [
        (nodes, limits.NODES, "nodes, with those of its subgraphs and calls"),
        (nesting, limits.NESTING, "subgraphs and calls within one another"),
        (loops, limits.NESTED_LOOPS, "loops within one another"),
    ]:
        if found > limit:
            raise UnsupportedError(f"the model has more than the limit of {limit:,} {what}")


class _GraphSize(NamedTuple):
    """The number of nodes in a graph, and the depths to which its subgraphs and its loops nest."""

    nodes: int
    nesting: int = 0
    loops: int = 0

    def including(self, inner: "_GraphSize", is_loop: bool = False) -> "_GraphSize":
        nesting = max(self.nesting, inner.nesting + 1)
        loops = max(self.loops, inner.loops + is_loop)
        check_limits(self.nodes + inner.nodes, nesting, loops)
        return _GraphSize(self.nodes + inner.nodes, nesting, loops)


def check_model_size(nodes: Sequence[NodeProto], opsets: Opsets, resolver: OpResolver) -> None:
    """Refuse a model past the limits on nodes and nesting, without expanding any function."""
    # A function's entry is None while its body is being measured, which reveals recursion.
    functions: dict[tuple[str, str, str], _GraphSize | None] = {}

    def measure(nodes: Sequence[NodeProto], opsets: Opsets, depth: int) -> _GraphSize:
        check_limits(len(nodes), depth)
        size = _GraphSize(len(nodes))
        for node in nodes:
            for graph in subgraphs(node):
                inner = measure(graph.node, opsets, depth + 1)
                size = size.including(inner, node.op_type in _LOOPS)
            if (function := resolver.local_function(node)) and not schema_for(node, opsets):
                if (key := (function.domain, function.name, function.overload)) not in functions:
                    functions[key] = None
                    own = {**opsets, **opsets_of(function)}
                    functions[key] = measure(function.node, own, depth + 1)
                if (body := functions[key]) is None:
                    raise ModelError(f"the function {function.name!r} calls itself")
                size = size.including(body)
        return size

    measure(nodes, opsets, 0)
