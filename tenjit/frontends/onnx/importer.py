"""Walks an ONNX graph and traces each node into a `tj` graph."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.known import Memo
from tenjit.dialect.types import Array
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.onnx import ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.onnx.errors import within
from tenjit.frontends.onnx.files import TensorReader, read_model
from tenjit.frontends.onnx.nodes import describe, in_order, instantiate
from tenjit.frontends.onnx.registry import OLDEST_OPSET, Definition, Node, find_definition
from tenjit.frontends.onnx.schemas import Schema, find_schema
from tenjit.frontends.onnx.signature import declare_inputs

#: The version of each domain. The standard's own domain is "".
Opsets: TypeAlias = Mapping[str, int]
#: The values in reach, by name. An initializer is read when it is first used.
Scope: TypeAlias = dict[str, Tensor | TensorProto | None]


def import_onnx(
    source: str | os.PathLike[str] | ModelProto,
    pinned: Mapping[str, int] | None = None,
    values: Mapping[str, Array] | None = None,
) -> Graph:
    """The graph of a model, with the dimensions that `pinned` names fixed. The inputs that `values`
    names stay in the signature, but those values are used in their place."""
    if isinstance(source, ModelProto):
        importer, title = _Importer(source, {}, None), f"model {source.graph.name!r}"
    else:
        importer, title = _Importer(*read_model(source), Path(source)), os.fspath(source)
    with within(title):
        return importer.run(pinned or {}, values or {})


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in owner.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise UnsupportedError(
            f"expected an opset from {OLDEST_OPSET} to {newest}, got {opsets['']}"
        )
    return opsets


def _schema(node: NodeProto, opsets: Opsets) -> Schema | None:
    if _domain(node.domain):
        return None
    if "" not in opsets:
        raise ModelError("expected an opset for the standard ops; the file may be truncated")
    return find_schema(node.op_type, opsets[""])


def _definition(node: NodeProto, opsets: Opsets) -> Definition | None:
    domain = _domain(node.domain)
    if not domain and not _schema(node, opsets):
        return None
    return find_definition(node.op_type, opsets.get(domain, 1), domain)


def _check_text(model: ModelProto) -> None:
    """Protobuf hands out a string that is not UTF-8 as bytes."""
    graph = model.graph
    names = [info.name for info in (*graph.input, *graph.output)]
    names += [size.dim_param for info in graph.input for size in info.type.tensor_type.shape.dim]
    for nodes in (graph.node, *(function.node for function in model.functions)):
        names += [node.op_type for node in nodes]
    if garbled := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"expected names in UTF-8, got {garbled[0]!r}")


class _Importer:
    def __init__(
        self, model: ModelProto, payloads: Mapping[str, memoryview], path: Path | None
    ) -> None:
        self.model, self.payloads, self.reader = model, payloads, TensorReader(path)
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.graph = Graph()
        self.memo: Memo = {}

    def run(self, pinned: Mapping[str, int], values: Mapping[str, Array]) -> Graph:
        source, opsets = self.model.graph, _opsets(self.model)
        if not source.output:
            raise ModelError("expected a graph with at least one output")
        _check_text(self.model)
        if source.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        self.check_support(source.node, opsets)
        scope: Scope = {proto.name: proto for proto in source.initializer}
        inputs = [info for info in source.input if info.name not in scope]
        scope |= declare_inputs(self.graph, inputs, pinned)
        scope |= {name: self.graph.constant(value) for name, value in values.items()}
        for node in in_order(source.node, scope):
            self.trace(node, scope, opsets, describe(node))
        outputs = {}
        for info in source.output:
            if (tensor := self.value(scope, info.name)) is None:
                raise ModelError(f"nothing defines the output {info.name!r}")
            outputs[info.name] = tensor
        self.graph.set_outputs(outputs)
        return self.graph

    def check_support(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        """Name all the ops that we lack at once, so that nobody has to find them one by one."""
        users: dict[str, list[str]] = {}
        for node in nodes:
            for op in dict.fromkeys(self.missing_ops(node, opsets)):
                users.setdefault(op, []).append(describe(node))
        lines = [
            f"\n  {op} in {first}" + (f" and {len(rest)} more" if rest else "")
            for op, (first, *rest) in users.items()
        ]
        if lines:
            raise UnsupportedError("these ops are not supported:" + "".join(lines))

    def missing_ops(
        self, node: NodeProto, opsets: Opsets, callers: tuple[FunctionProto, ...] = ()
    ) -> Iterator[str]:
        schema = _schema(node, opsets)
        if _definition(node, opsets) or (schema and schema.has_tailored_body):
            return
        function = schema.fixed_body() if schema else self.local_function(node)
        if function is None:
            domain = _domain(node.domain)
            yield f"{domain}.{node.op_type} (opset {opsets.get(domain, '?')})".lstrip(".")
        elif function in callers:
            raise ModelError(f"the function {function.name!r} calls itself")
        else:
            inner_opsets = {**opsets, **_opsets(function)}
            for inner in function.node:
                yield from self.missing_ops(inner, inner_opsets, (*callers, function))

    def local_function(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def value(self, scope: Scope, name: str) -> Tensor | None:
        value = scope.get(name) if name else None
        if isinstance(value, TensorProto):
            with within(f"initializer {name!r}"):
                array = self.reader.read(value, self.payloads.get(name))
                value = scope[name] = self.graph.constant(array)
        return value

    def trace(self, node: NodeProto, scope: Scope, opsets: Opsets, source: str) -> None:
        """Add the outputs of `node` to `scope`. Its ops are attributed to `source`."""
        with within(describe(node)):
            inputs = [self.value(scope, name) for name in node.input]
            results = self.apply(node, inputs, opsets, source)
            for position, name in enumerate(node.output):
                if name and position >= len(results):
                    raise UnsupportedError(f"output {position} ({name!r}) is not supported")
        scope.update(zip(node.output, results))

    def apply(
        self, node: NodeProto, inputs: Sequence[Tensor | None], opsets: Opsets, source: str
    ) -> Sequence[Tensor | None]:
        if schema := _schema(node, opsets):
            schema.check(node, inputs)
        function, defaults = None if schema else self.local_function(node), []
        if function is None and (definition := _definition(node, opsets)):
            used = max((n + 1 for n, name in enumerate(node.output) if name), default=1)
            attributes = {a.name: self.attribute(a) for a in node.attribute}
            with self.graph.source(source):
                about = Node(self.graph, opsets.get(_domain(node.domain), 1), used, self.memo)
                return definition(about, inputs, attributes)
        if schema:
            function = schema.fixed_body() or schema.tailored_body(node, inputs)
            defaults = schema.defaults
        assert function is not None, "check_support lets nothing else through"
        return self.expand(function, inputs, [*defaults, *node.attribute], opsets, source)

    def expand(
        self,
        function: FunctionProto,
        inputs: Sequence[Tensor | None],
        attributes: Sequence[AttributeProto],
        opsets: Opsets,
        source: str,
    ) -> list[Tensor | None]:
        if len(inputs) > len(function.input):
            raise ModelError(f"expected at most {len(function.input)} input(s), got {len(inputs)}")
        declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
        if unknown := [a.name for a in attributes if a.name not in declared]:
            raise ModelError(f"there is no attribute {unknown[0]!r}; it has {sorted(declared)}")
        body, opsets = instantiate(function, attributes), {**opsets, **_opsets(function)}
        self.check_support(body, opsets)
        scope: Scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        for node in in_order(body, scope):
            self.trace(node, scope, opsets, source)
        return [self.value(scope, name) for name in function.output]

    def attribute(self, proto: AttributeProto) -> Any:
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.INTS:
                return list(proto.ints)
            case AttributeProto.FLOATS:
                return list(proto.floats)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in proto.strings]
            case AttributeProto.TENSOR:
                return self.reader.read(proto.t)
        raise UnsupportedError(f"the attribute {proto.name!r} is not supported")
