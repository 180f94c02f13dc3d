"""Walks an ONNX graph and traces each node into a `tj` graph.

A model's inputs, with their sizes as symbols.

Finds all that is unsupported in a model, where importing stops at the first thing that it meets.

The outputs of a node that fails are stood in for by new inputs, if the model declares their types.
Otherwise the nodes that follow from it can only be judged by their kind and their attributes.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
)

from tenjit.dialect import Graph, Tensor, TensorType, control, dims
from tenjit.dialect.dims import Symbol
from tenjit.dialect.interpreter import Memo
from tenjit.dialect.types import Array, DType
from tenjit.errors import Error, ModelError, UnsupportedError, ValuesNeeded
from tenjit.frontends.onnx.files import (
    ELEMENT_TYPES,
    NARROW_TYPES,
    ParsedModel,
    TensorReader,
    element_type,
)
from tenjit.frontends.onnx.nodes import (
    captured,
    describe,
    in_order,
    instantiate,
    outer_names,
    within,
    without_unread,
)
from tenjit.frontends.onnx.registry import OnnxNode, OnnxValue, Subgraph, request_input_values
from tenjit.frontends.onnx.support import (
    Extent,
    OpResolver,
    Opsets,
    check_extent,
    opset_for,
    opsets_of,
    schema_for,
)


def import_onnx(
    source: str | os.PathLike[str] | ModelProto | ParsedModel,
    pinned: Mapping[str, int] | None = None,
    values: Mapping[str, Array] | None = None,
) -> Graph:
    """The graph of a model, with the dimensions that `pinned` names fixed. The inputs that `values`
    names stay in the signature, but those values are used in their place."""
    source = source if isinstance(source, ParsedModel) else ParsedModel.read(source)
    with within(source.title):
        return _OnnxImporter(source).run(pinned or {}, values or {})


def _check_text(graph: GraphProto) -> None:
    """Protobuf hands out a string that is not UTF-8 as bytes."""
    names = [info.name for info in (*graph.input, *graph.output)]
    names += [size.dim_param for info in graph.input for size in info.type.tensor_type.shape.dim]
    if garbled := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"expected names in UTF-8, got {garbled[0]!r}")


@dataclass(frozen=True)
class _GraphScope:
    """What the nodes of one graph or function body see."""

    #: By name. An initializer is a function, so that it is read only if it is used.
    values: dict[str, OnnxValue | Callable[[bool], Tensor] | None]
    opsets: Opsets
    #: In a function's body, the call that its ops are attributed to.
    caller: str | None = None

    def get(self, name: str, widen: bool = False) -> OnnxValue | None:
        """With `widen`, an initializer of a type that we lack comes in one that holds it."""
        value = self.values.get(name) if name else None
        return value(widen) if callable(value) else value

    def outputs(self, graph: GraphProto) -> list[OnnxValue]:
        results = []
        for info in graph.output:
            if (value := self.get(info.name)) is None:
                raise ModelError(f"nothing defines the output {info.name!r}")
            results.append(value)
        return results


class _OnnxImporter:
    def __init__(self, source: ParsedModel) -> None:
        self.source, self.reader = source, TensorReader(source)
        self.resolver = OpResolver(source.model)
        self.graph = Graph()
        self.memo: Memo = {}
        self.bound_symbols: dict[dims.Variable, Tensor] = {}
        self.traced = self.depth = 0

    def run(self, pinned: Mapping[str, int], values: Mapping[str, Array]) -> Graph:
        main, opsets = self.source.model.graph, opsets_of(self.source.model)
        if not main.output:
            raise ModelError("expected a graph with at least one output")
        _check_text(main)
        check_extent(main.node, opsets, self.resolver)
        self.resolver.check(main.node, opsets)
        inputs = declare_inputs(self.graph, true_inputs(main), pinned)
        inputs |= {name: self.graph.constant(value) for name, value in values.items()}
        stored = self.initializers(main, self.source.payloads)
        scope = _GraphScope({**stored, **inputs}, opsets)
        self.trace(main.node, scope, [info.name for info in main.output])
        outputs = []
        for info, value in zip(main.output, scope.outputs(main)):
            if not isinstance(value, Tensor):
                raise UnsupportedError(f"output {info.name!r}: expected a tensor, got {value.type}")
            outputs.append((info.name, value))
        self.graph.set_outputs(outputs)
        return self.graph

    def initializers(
        self, graph: GraphProto, payloads: Mapping[str, memoryview]
    ) -> dict[str, Callable[[bool], Tensor]]:
        def read(proto: TensorProto, widen: bool) -> Tensor:
            narrow = widen and proto.data_type in NARROW_TYPES
            reader = self.reader.read_narrow if narrow else self.reader.read
            with within(f"initializer {proto.name!r}"):
                return self.graph.constant(reader(proto, payloads.get(proto.name)))

        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        return {proto.name: cache(partial(read, proto)) for proto in graph.initializer}

    def trace(
        self, nodes: Sequence[NodeProto], scope: _GraphScope, wanted: Iterable[str] | None = None
    ) -> None:
        """Add the outputs of `nodes` to `scope`: all, or those that they read and the `wanted`."""
        wanted = [name for node in nodes for name in node.output] if wanted is None else wanted
        read = {*wanted, *(name for node in nodes for name in (*node.input, *captured(node)))}
        read.discard("")
        # An unrolled loop, or a graph that is passed to a function, shows its extent only now.
        self.traced += len(nodes)
        Extent(self.traced, self.depth)
        self.depth += 1
        for node in in_order(nodes, scope.values):
            with within(describe(node)):
                # An op may have to be traced the slow way for the sake of an optional output.
                if (schema := schema_for(node, scope.opsets)) and schema.least_outputs:
                    node = without_unread(node, schema.least_outputs, read)
                widen = node.op_type == "DequantizeLinear"
                results = self.apply(node, [scope.get(name, widen) for name in node.input], scope)
                for position, name in enumerate(node.output):
                    if name and position >= len(results):
                        raise UnsupportedError(f"output {position} ({name!r}) is not supported")
                short = (
                    control.with_short_sizes(x) if isinstance(x, Tensor) else x for x in results
                )
                scope.values.update(zip(node.output, short))
        self.depth -= 1

    def apply(
        self, node: NodeProto, inputs: Sequence[OnnxValue | None], scope: _GraphScope
    ) -> Sequence[OnnxValue | None]:
        if schema := schema_for(node, scope.opsets):
            schema.check(node, inputs)
        if definition := self.resolver.definition(node, scope.opsets):
            used = max((n + 1 for n, name in enumerate(node.output) if name), default=1)
            attributes = {a.name: self.attribute(a, scope) for a in node.attribute}
            about = OnnxNode(
                self.graph, opset_for(node, scope.opsets), used, self.memo, self.bound_symbols
            )
            with self.graph.source(scope.caller or describe(node)), self.sizes_to_blame(inputs):
                return definition(about, inputs, attributes)
        if schema:
            body = schema.fixed_body() or schema.tailored_body(node, inputs)
            return self.expand(body, node, inputs, schema.defaults, scope)
        function = self.resolver.local_function(node)
        assert function is not None, "OpResolver.check lets nothing else through"
        return self.expand(function, node, inputs, [], scope)

    @contextmanager
    def sizes_to_blame(self, inputs: Sequence[OnnxValue | None]) -> Iterator[None]:
        """What an op cannot do with sizes that are bound in mid-run, it may with their values."""
        earlier = len(self.bound_symbols)
        try:
            yield
        except ValuesNeeded:
            raise
        except UnsupportedError as error:
            shapes = [size for x in inputs if isinstance(x, Tensor) for size in x.shape]
            symbols = {
                *dims.variables(*shapes),
                *list(self.bound_symbols)[earlier:],
            } & self.bound_symbols.keys()
            request_input_values(
                map(self.bound_symbols.__getitem__, symbols), self.bound_symbols, str(error)
            )
            raise

    def expand(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: Sequence[OnnxValue | None],
        defaults: Iterable[AttributeProto],
        outer: _GraphScope,
    ) -> list[OnnxValue | None]:
        if len(inputs) > len(function.input):
            raise ModelError(f"expected at most {len(function.input)} input(s), got {len(inputs)}")
        declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
        if unknown := [a.name for a in call.attribute if a.name not in declared]:
            raise ModelError(f"there is no attribute {unknown[0]!r}; it has {sorted(declared)}")
        body = instantiate(function, [*defaults, *call.attribute])
        opsets = {**outer.opsets, **opsets_of(function)}
        self.resolver.check(body, opsets)
        values = {name: outer.values[name] for name in captured(call)}
        values |= dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        scope = _GraphScope(values, opsets, outer.caller or describe(call))
        self.trace(body, scope, function.output)
        return [scope.get(name) for name in function.output]

    def subgraph(self, proto: GraphProto, outer: _GraphScope) -> Subgraph:
        seen = {name: outer.values[name] for name in outer_names(proto)}
        seen |= self.initializers(proto, {})
        names = [info.name for info in true_inputs(proto)]

        def trace(inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
            if len(inputs) != len(names):
                problem = f"expected {len(inputs)} input(s), got {len(names)}"
                raise ModelError(f"the graph {proto.name!r}: {problem}")
            scope = replace(outer, values=seen | dict(zip(names, inputs)))
            self.trace(proto.node, scope, [info.name for info in proto.output])
            return scope.outputs(proto)

        return Subgraph(proto, trace)

    def attribute(self, proto: AttributeProto, scope: _GraphScope) -> Any:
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
            case AttributeProto.GRAPH:
                return self.subgraph(proto.g, scope)
            case AttributeProto.TYPE_PROTO:
                return proto.tp
        raise UnsupportedError(f"the attribute {proto.name!r} is not supported")


#: The name, element type and shape of an input or output.
Declaration: TypeAlias = tuple[str, DType, tuple[int | str, ...]]


def true_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """An input that has an initializer is a constant."""
    stored = {proto.name for proto in graph.initializer}
    return [info for info in graph.input if info.name not in stored]


def declare_inputs(
    graph: Graph, inputs: Sequence[ValueInfoProto], pinned: Mapping[str, int]
) -> dict[str, Tensor]:
    named = {size.dim_param for info in inputs for size in info.type.tensor_type.shape.dim}
    types: dict[str, TensorType] = {}
    labels: dict[str, None] = {}
    for info in inputs:
        with within(f"input {info.name!r}"):
            if not info.name or info.name in types:
                raise ModelError("expected a name of its own")
            sizes = _declared_sizes(info, named)
            labels |= dict.fromkeys(size for size in sizes if isinstance(size, str))
            fixed = (pinned.get(size, size) if isinstance(size, str) else size for size in sizes)
            shape = tuple(graph.symbol(size) if isinstance(size, str) else size for size in fixed)
            dtype = element_type(info.type.tensor_type.elem_type)
            types[info.name] = TensorType(shape, dtype)
    if unknown := [label for label in pinned if label not in labels]:
        known = ", ".join(map(repr, labels)) or "none"
        raise Error(f"there is no dimension {unknown[0]!r} to pin; the inputs have {known}")
    return graph.add_inputs(types)


def declared_signature(
    source: GraphProto, pinned: Mapping[str, int]
) -> tuple[list[Declaration], list[Declaration]]:
    """The inputs and outputs, without tracing. An output that declares no type holds objects."""
    graph = Graph()
    inputs: list[Declaration] = [
        (name, x.dtype, tuple(graph.labels[n] if isinstance(n, Symbol) else n for n in x.shape))  # type: ignore[misc]
        for name, x in declare_inputs(graph, true_inputs(source), pinned).items()
    ]
    outputs = []
    for info in source.output:
        declared = info.type.tensor_type
        sizes = _declared_sizes(info, set()) if declared.HasField("shape") else []
        outputs.append(
            (info.name, ELEMENT_TYPES.get(declared.elem_type, np.dtype(object)), (*sizes,))
        )
    return inputs, outputs


def _declared_sizes(info: ValueInfoProto, named: set[str]) -> list[int | str]:
    """An integer or a label for each axis. An axis without either gets a label not in `named`."""
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"expected a tensor, got {kind or 'no type'}")
    if not info.type.tensor_type.HasField("shape"):
        raise UnsupportedError("expected a shape: the rank of an input must be declared")
    sizes: list[int | str] = []
    for axis, size in enumerate(info.type.tensor_type.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            sizes.append(size.dim_value)
        elif size.dim_param not in ("", "?", "-1"):
            sizes.append(size.dim_param)
        else:
            label = f"{info.name}_{axis}"
            while label in named:
                label += "_"
            named.add(label)
            sizes.append(label)
    return sizes


def all_unsupported(source: ParsedModel, pinned: Mapping[str, int]) -> list[str]:
    """A line for each."""
    survey = _Survey(source, pinned)
    with survey.noting():
        survey.walk()
    return list(dict.fromkeys(survey.found))


class _Survey(_OnnxImporter):
    def __init__(self, source: ParsedModel, pinned: Mapping[str, int]) -> None:
        super().__init__(source)
        self.pinned = pinned
        self.found: list[str] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            whole, *listed = str(error).split("\n  ")
            self.found += [] if isinstance(error, ValuesNeeded) else listed or [whole]
        except Error:
            pass  # A stand-in may be to blame.

    def walk(self) -> None:
        main, opsets = self.source.model.graph, opsets_of(self.source.model)
        check_extent(main.node, opsets, self.resolver)
        with self.noting():
            self.resolver.check(main.node, opsets)
        scope = _GraphScope({**self.initializers(main, self.source.payloads)}, opsets)
        nodes = in_order(main.node, {*scope.values, *(info.name for info in main.input)})
        for info in true_inputs(main):
            with self.noting():
                self._declare(info, scope)
        declared = {info.name: info for info in (*main.value_info, *main.output)}
        for node in nodes:
            if self._can_try(node, scope):
                with self.noting():
                    self.depth = 0
                    self.trace([node], scope)
            for name in declared.keys() & set(node.output) - scope.values.keys():
                with suppress(Error):
                    self._declare(declared[name], scope)

    def _declare(self, info: ValueInfoProto, scope: _GraphScope) -> None:
        labels = {size.dim_param for size in info.type.tensor_type.shape.dim}
        pinned = {label: size for label, size in self.pinned.items() if label in labels}
        scope.values.update(declare_inputs(self.graph, [info], pinned))

    def _can_try(self, node: NodeProto, scope: _GraphScope) -> bool:
        try:
            self.resolver.check([node], scope.opsets)
        except UnsupportedError:  # It is on the list already.
            return False
        return all(name in scope.values for name in (*node.input, *captured(node)) if name)
