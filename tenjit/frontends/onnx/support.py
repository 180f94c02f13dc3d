"""How each node can be traced, and the one error that lists those which cannot."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import onnx
from onnx import FunctionProto, ModelProto, NodeProto

from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.onnx import ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.onnx.files import ELEMENT_TYPES
from tenjit.frontends.onnx.nodes import describe, subgraphs
from tenjit.frontends.onnx.registry import OLDEST_OPSET, Definition, find_definition, full_name
from tenjit.frontends.onnx.schemas import Schema, find_schema

#: The version of each domain. The standard's own domain is "".
Opsets: TypeAlias = Mapping[str, int]

#: ONNX Runtime's optimiser writes these into the standard's domain, whatever the opset.
_STRAYS = ("LayerNormalization", "SimplifiedLayerNormalization")

_OTHER_TYPES = {
    code: name.lower()
    for name, code in onnx.TensorProto.DataType.items()
    if code and code not in ELEMENT_TYPES
}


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


def schema_for(node: NodeProto, opsets: Opsets) -> Schema | None:
    if _domain(node.domain):
        return None
    if "" not in opsets:
        raise ModelError("expected an opset for the standard ops; the file may be truncated")
    schema = find_schema(node.op_type, opsets[""])
    if schema and opsets[""] < OLDEST_OPSET:
        # The first opsets have broadcasting rules of their own. What has not changed since is fine.
        later = find_schema(node.op_type, OLDEST_OPSET)
        return schema if later and later.since == schema.since else None
    return schema


class Support:
    """The ops that one model can use: ours, those that ONNX gives a body, and its own functions."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def local_function(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def definition(self, node: NodeProto, opsets: Opsets) -> Definition | None:
        domain = _domain(node.domain)
        standard = not domain and node.op_type not in _STRAYS
        if not schema_for(node, opsets) and (standard or self.local_function(node)):
            return None
        return find_definition(node.op_type, opset_for(node, opsets), domain)

    def check(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        """Name all the ops that we lack at once, so that nobody has to find them one by one."""
        users: dict[str, list[str]] = {}
        for node in _with_nested(nodes):
            for op in dict.fromkeys(self._missing(node, opsets)):
                users.setdefault(op, []).append(describe(node))
        lines = [
            f"\n  {op} in {first}" + (f" and {len(rest)} more" if rest else "")
            for op, (first, *rest) in users.items()
        ]
        if lines:
            raise UnsupportedError("these ops are not supported:" + "".join(lines))

    def _missing(self, node: NodeProto, opsets: Opsets) -> Iterator[str]:
        schema = schema_for(node, opsets)
        domain = _domain(node.domain)
        name = f"{full_name(domain, node.op_type)} (opset {opsets.get(domain, '?')})"
        if definition := self.definition(node, opsets):
            yield from (f"{name} {form}" for form in _missing_forms(node, definition, schema))
            return
        if schema and schema.has_tailored_body:
            return
        function = schema.fixed_body() if schema else self.local_function(node)
        if function is None:
            yield name
        else:
            inner_opsets = {**opsets, **opsets_of(function)}
            for inner in _with_nested(function.node):
                yield from self._missing(inner, inner_opsets)


def _missing_forms(node: NodeProto, definition: Definition, schema: Schema | None) -> Iterator[str]:
    """What the attributes alone show to be beyond `definition`."""
    for attribute in node.attribute:
        name = attribute.name
        if attribute.ref_attr_name or (schema and not schema.takes(attribute)):
            continue  # That is for the caller to fill in, or for the schema to reject.
        if name not in definition.parameters:
            yield f"with the attribute {name!r}"
        elif choices := definition.choices(name):
            given = onnx.helper.get_attribute_value(attribute)
            given = given.decode(errors="replace") if isinstance(given, bytes) else given
            if given not in choices:
                yield f"with {name}={given!r} (not one of {list(choices)})"
        elif (node.op_type, name) == ("Cast", "to") and attribute.i in _OTHER_TYPES:
            yield f"to {_OTHER_TYPES[attribute.i]}"


def _with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        if not isinstance(node.op_type, str):  # Protobuf hands out bad UTF-8 as bytes.
            raise ModelError(f"expected names in UTF-8, got {node.op_type!r}")
        yield node
        for graph in subgraphs(node):
            yield from _with_nested(graph.node)
