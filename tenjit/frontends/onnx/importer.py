"""Walks an ONNX graph and traces each node into a `tj` graph."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto

from tenjit.dialect import Graph, Tensor, TensorType, control, dims, ops
from tenjit.dialect.dims import Symbol
from tenjit.dialect.interpreter import Memo
from tenjit.dialect.types import FLOAT32, HALVES, Array, DType
from tenjit.errors import Error, ModelError, UnsupportedError, ValuesNeeded
from tenjit.frontends.onnx import files, support
from tenjit.frontends.onnx.files import ParsedModel
from tenjit.frontends.onnx.nodes import (
    captured,
    describe,
    free_names,
    instantiate,
    operation_key,
    topological_order,
    within,
    without_unused_outputs,
)
from tenjit.frontends.onnx.registry import OnnxNode, OnnxValue, Subgraph

#: The name, element type and shape of an input or output.
Declaration: TypeAlias = tuple[str, DType, tuple[int | str, ...]]
#: The function bodies of these ops keep sums that a half cannot hold.
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def import_onnx(
    source: str | os.PathLike[str] | onnx.ModelProto | ParsedModel,
    pinned: Mapping[str, int] | None = None,
    values: Mapping[str, Array] | None = None,
) -> Graph:
    """Trace a model into a new graph.

    `pinned` fixes symbolic dimensions, by label. `values` gives constants for some inputs: those
    inputs stay in the signature, but the graph uses the constants instead.
    """
    source = source if isinstance(source, ParsedModel) else ParsedModel.read(source)
    with within(source.title):
        return _OnnxImporter(source).run(pinned or {}, values or {})


@dataclass(frozen=True)
class _GraphScope:
    """The values and the opsets that are visible to the nodes of one graph or function body."""

    #: Values by name. An initializer is a function that reads it, so unused ones are never read.
    values: dict[str, OnnxValue | Callable[[bool], Tensor] | None]
    opsets: support.Opsets
    #: Inside a function's body, the calling node, to which the traced ops are attributed.
    caller: str | None = None

    def get(self, name: str, widen: bool = False) -> OnnxValue | None:
        """The value called `name`. With `widen`, it may be an initializer in `NARROW_TYPES`."""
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
        self.source, self.reader = source, files.TensorReader(source)
        self.resolver = support.OpResolver(source.model)
        self.graph = Graph()
        self.memo: Memo = {}
        self.bound_symbols: dict[dims.Variable, Tensor] = {}
        self.node_count = self.depth = 0

    def run(self, pinned: Mapping[str, int], values: Mapping[str, Array]) -> Graph:
        main, opsets = self.source.model.graph, support.opsets_of(self.source.model)
        if not main.output:
            raise ModelError("expected a graph with at least one output")
        _check_names(main)
        support.check_model_size(main.node, opsets, self.resolver)
        self.resolver.check(main.node, opsets)
        inputs = declare_inputs(self.graph, _runtime_inputs(main), pinned)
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
        def read(proto: onnx.TensorProto, widen: bool) -> Tensor:
            narrow = widen and proto.data_type in files.NARROW_TYPES
            reader = self.reader.read_narrow if narrow else self.reader.read
            with within(f"initializer {proto.name!r}"):
                return self.graph.constant(reader(proto, payloads.get(proto.name)))

        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        return {proto.name: cache(partial(read, proto)) for proto in graph.initializer}

    def trace(
        self, nodes: Sequence[NodeProto], scope: _GraphScope, wanted: Iterable[str] | None = None
    ) -> None:
        """Trace `nodes`, and add their outputs to `scope`.

        If `wanted` is given, optional outputs that it does not name and no node reads are left out.
        """
        wanted = [name for node in nodes for name in node.output] if wanted is None else wanted
        read = {*wanted, *(name for node in nodes for name in (*node.input, *captured(node)))}
        read.discard("")
        # `check_model_size` cannot count unrolled loops, or graphs that are passed to functions.
        self.node_count += len(nodes)
        support.check_limits(self.node_count, self.depth)
        self.depth += 1
        traced: dict[Hashable, Sequence[OnnxValue | None]] = {}
        for node in topological_order(nodes, scope.values):
            with within(describe(node)):
                # An unused optional output could force a slower decomposition of the op.
                if (schema := support.schema_for(node, scope.opsets)) and schema.required_outputs:
                    node = without_unused_outputs(node, schema.required_outputs, read)
                widen = node.op_type == "DequantizeLinear"
                inputs = [scope.get(name, widen) for name in node.input]
                results = self.apply_once(node, inputs, scope, traced)
                for position, name in enumerate(node.output):
                    if name and position >= len(results):
                        raise UnsupportedError(f"output {position} ({name!r}) is not supported")
                scope.values.update(zip(node.output, results))
        self.depth -= 1

    def apply_once(
        self,
        node: NodeProto,
        inputs: Sequence[OnnxValue | None],
        scope: _GraphScope,
        traced: dict[Hashable, Sequence[OnnxValue | None]],
    ) -> Sequence[OnnxValue | None]:
        """The outputs of an equal node that has been `traced`, or else new ones.

        Exporters repeat constants and arithmetic on shapes in each layer. And `cse` could not
        merge equal nodes whose sizes depend on data, as each would get symbols of its own.
        """
        graph, key = self.graph, (operation_key(node), *inputs)
        if (results := traced.get(key)) is not None:
            graph.repeated.append(source := scope.caller or describe(node))
            for x in results:
                if isinstance(x, Tensor) and x.operands and not isinstance(x.op, ops.View):
                    x.operation.location = graph.location([*x.sources, source])
            return results
        draws, operands = graph.draws, [x for x in inputs if isinstance(x, Tensor)]
        results = [
            control.with_short_sizes(x, operands) if isinstance(x, Tensor) else x
            for x in self.apply(node, inputs, scope)[: len(node.output)]
        ]
        if graph.draws == draws:
            traced[key] = results
        return results

    def apply(
        self, node: NodeProto, inputs: Sequence[OnnxValue | None], scope: _GraphScope
    ) -> Sequence[OnnxValue | None]:
        """Trace one node, by its definition or by expanding a function, and return its outputs."""
        if schema := support.schema_for(node, scope.opsets):
            schema.check(node, inputs)
        if definition := self.resolver.definition(node, scope.opsets):
            used = max((n + 1 for n, name in enumerate(node.output) if name), default=1)
            attributes = {a.name: self.attribute(a, scope) for a in node.attribute}
            opset = support.opset_for(node, scope.opsets)
            context = OnnxNode(self.graph, opset, used, self.memo, self.bound_symbols)
            source = self.graph.source(scope.caller or describe(node))
            with source, _requesting_values(context, inputs):
                return definition(context, inputs, attributes)
        first = inputs[0] if schema and node.op_type in _LOSSES else None
        if isinstance(first, Tensor) and first.dtype in HALVES:
            wide = self.apply(node, _recast(inputs, first.dtype, FLOAT32), scope)
            return _recast(wide, FLOAT32, first.dtype)
        if schema:
            body = schema.fixed_body() or schema.context_dependent_body(node, inputs)
            return self.expand(body, node, inputs, schema.defaults, scope)
        function = self.resolver.local_function(node)
        assert function is not None, "OpResolver.check lets nothing else through"
        return self.expand(function, node, inputs, [], scope)

    def expand(
        self,
        function: onnx.FunctionProto,
        call: NodeProto,
        inputs: Sequence[OnnxValue | None],
        defaults: Iterable[AttributeProto],
        outer: _GraphScope,
    ) -> list[OnnxValue | None]:
        """Inline `function` for the node `call`. `defaults` supply attributes that it omits."""
        if len(inputs) > len(function.input):
            raise ModelError(f"expected at most {len(function.input)} input(s), got {len(inputs)}")
        declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
        if unknown := [a.name for a in call.attribute if a.name not in declared]:
            raise ModelError(f"there is no attribute {unknown[0]!r}; it has {sorted(declared)}")
        body = instantiate(function, [*defaults, *call.attribute])
        opsets = {**outer.opsets, **support.opsets_of(function)}
        self.resolver.check(body, opsets)
        values = {name: outer.values[name] for name in captured(call)}
        values |= dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        scope = _GraphScope(values, opsets, outer.caller or describe(call))
        self.trace(body, scope, function.output)
        return [scope.get(name) for name in function.output]

    def subgraph(self, proto: GraphProto, outer: _GraphScope) -> Subgraph:
        seen = {name: outer.values[name] for name in free_names(proto)}
        seen |= self.initializers(proto, {})
        names = [info.name for info in _runtime_inputs(proto)]

        def trace(inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
            if len(inputs) != len(names):
                problem = f"expected {len(inputs)} input(s), got {len(names)}"
                raise ModelError(f"the graph {proto.name!r}: {problem}")
            scope = replace(outer, values=seen | dict(zip(names, inputs)))
            self.trace(proto.node, scope, [info.name for info in proto.output])
            return scope.outputs(proto)

        return Subgraph(proto, trace)

    def attribute(self, proto: AttributeProto, scope: _GraphScope) -> Any:
        """The attribute's value, as a definition receives it."""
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


def _recast(values: Sequence[OnnxValue | None], old: DType, new: DType) -> list[OnnxValue | None]:
    return [x.astype(new) if isinstance(x, Tensor) and x.dtype == old else x for x in values]


@contextmanager
def _requesting_values(node: OnnxNode, inputs: Sequence[OnnxValue | None]) -> Iterator[None]:
    """If an op is refused and has data-dependent sizes, ask for the inputs that decide them.

    With those inputs as constants the sizes are constant too, which the op may support.
    """
    bound, earlier = node.bound_symbols, len(node.bound_symbols)
    try:
        yield
    except ValuesNeeded:
        raise
    except UnsupportedError as error:
        shapes = [size for x in inputs if isinstance(x, Tensor) for size in x.shape]
        symbols = {*dims.variables(*shapes), *list(bound)[earlier:]} & bound.keys()
        node.request_values((bound[symbol] for symbol in symbols), str(error))
        raise


def _check_names(graph: GraphProto) -> None:
    """Refuse names that are not UTF-8, which protobuf returns as bytes."""
    names = [info.name for info in (*graph.input, *graph.output)]
    names += [size.dim_param for info in graph.input for size in info.type.tensor_type.shape.dim]
    if garbled := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"expected names in UTF-8, got {garbled[0]!r}")


def _runtime_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a caller passes. One that has an initializer is a constant instead."""
    stored = {proto.name for proto in graph.initializer}
    return [info for info in graph.input if info.name not in stored]


def declare_inputs(
    graph: Graph, inputs: Sequence[ValueInfoProto], pinned: Mapping[str, int]
) -> dict[str, Tensor]:
    """Add `inputs` to `graph`, with a symbol for each dimension label that is not `pinned`."""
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
            dtype = files.element_type(info.type.tensor_type.elem_type)
            types[info.name] = TensorType(shape, dtype)
    if unknown := [label for label in pinned if label not in labels]:
        known = ", ".join(map(repr, labels)) or "none"
        raise Error(f"there is no dimension {unknown[0]!r} to pin; the inputs have {known}")
    return graph.add_inputs(types)


def declared_signature(
    source: GraphProto, pinned: Mapping[str, int]
) -> tuple[list[Declaration], list[Declaration]]:
    """The inputs and outputs that a graph declares, without tracing it.

    An output that declares no supported element type gets the dtype `object`.
    """
    graph = Graph()
    inputs: list[Declaration] = [
        (name, x.dtype, tuple(graph.labels[n] if isinstance(n, Symbol) else n for n in x.shape))  # type: ignore[misc]
        for name, x in declare_inputs(graph, _runtime_inputs(source), pinned).items()
    ]
    outputs = []
    for info in source.output:
        declared = info.type.tensor_type
        sizes = _declared_sizes(info, set()) if declared.HasField("shape") else []
        dtype = files.ELEMENT_TYPES.get(declared.elem_type, np.dtype(object))
        outputs.append((info.name, dtype, tuple(sizes)))
    return inputs, outputs


def _declared_sizes(info: ValueInfoProto, named: set[str]) -> list[int | str]:
    """An integer or a label for each axis. An axis with neither gets a label not in `named`."""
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
    """Describe everything that is unsupported in a model, a line for each.

    `import_onnx` stops at the first node that fails. This goes on, with new graph inputs as
    placeholders for that node's outputs, if the model declares their types. If it does not, the
    nodes downstream are checked only by their op types and attributes.
    """
    importer, main = _OnnxImporter(source), source.model.graph
    found: list[str] = []

    @contextmanager
    def collecting() -> Iterator[None]:
        """Catch the errors of the block, and add those about unsupported things to `found`."""
        try:
            yield
        except ValuesNeeded:
            pass
        except UnsupportedError as error:
            whole, *listed = str(error).split("\n  ")
            found.extend(listed or [whole])
        except Error:
            pass  # It may be caused by a placeholder rather than by the model.

    def declare(info: ValueInfoProto) -> None:
        labels = {size.dim_param for size in info.type.tensor_type.shape.dim}
        own = {label: size for label, size in pinned.items() if label in labels}
        scope.values.update(declare_inputs(importer.graph, [info], own))

    def can_trace(node: NodeProto) -> bool:
        try:
            importer.resolver.check([node], opsets)
        except UnsupportedError:  # The check of all the nodes has recorded it already.
            return False
        return all(name in scope.values for name in (*node.input, *captured(node)) if name)

    with collecting():
        opsets = support.opsets_of(source.model)
        support.check_model_size(main.node, opsets, importer.resolver)
        with collecting():
            importer.resolver.check(main.node, opsets)
        scope = _GraphScope({**importer.initializers(main, source.payloads)}, opsets)
        nodes = topological_order(main.node, {*scope.values, *(info.name for info in main.input)})
        for info in _runtime_inputs(main):
            with collecting():
                declare(info)
        declared = {info.name: info for info in (*main.value_info, *main.output)}
        for node in nodes:
            if can_trace(node):
                with collecting():
                    importer.depth = 0
                    importer.trace([node], scope)
            for name in declared.keys() & set(node.output) - scope.values.keys():
                with suppress(Error):
                    declare(declared[name])
    return list(dict.fromkeys(found))
