"""Helpers for ONNX's nodes: naming them in errors, sorting them, and instantiating functions."""

import copy
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from blake3 import blake3
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from tenjit.errors import Error, InternalError, ModelError


@contextmanager
def within(location: str) -> Iterator[None]:
    """Prefix the message of any error raised in the block with `location`, such as a node's name.

    An exception that is not one of tenjit's own becomes an `InternalError`.
    """
    try:
        yield
    except Error as error:
        error.args = (f"{location}: {error}",)
        raise
    except MemoryError:
        raise
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        advice = "This is a bug in tenjit, even if the model is malformed. Please report it."
        raise InternalError(
            f"{location}: internal error in the importer: {summary}\n{advice}"
        ) from error


def describe(node: NodeProto) -> str:
    """The node's op type and name, for messages. Its first output stands in for a missing name."""
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def operation_key(node: NodeProto) -> Hashable:
    """A value that is equal for nodes of one graph that differ only in their inputs and names."""
    attributes = (blake3(a.SerializeToString()).digest() for a in node.attribute)
    return node.domain, node.op_type, node.overload, *map(bool, node.output), *attributes


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def free_names(graph: GraphProto) -> list[str]:
    """The names of the values that `graph` reads from the graphs that enclose it."""
    own = {"", *(entry.name for entry in graph.input), *(t.name for t in graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in (*node.input, *captured(node))]
    read += [info.name for info in graph.output]
    return [name for name in dict.fromkeys(read) if name not in own]


def captured(node: NodeProto) -> list[str]:
    """The names that the subgraphs of `node` read from outside. ONNX lists none as an input."""
    return [name for graph in subgraphs(node) for name in free_names(graph)]


def without_unused_outputs(node: NodeProto, least: int, read: Container[str]) -> NodeProto:
    """`node` without its trailing outputs that are not in `read`. The first `least` are kept."""
    count = max([least, *(n + 1 for n, name in enumerate(node.output) if name in read)])
    if count >= len(node.output):
        return node
    shorter = copy.deepcopy(node)
    del shorter.output[count:]
    return shorter


def topological_order(nodes: Sequence[NodeProto], given: Container[str]) -> list[NodeProto]:
    """Sort `nodes` so that each follows its producers. The names in `given` need no producer."""
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(f"{describe(node)}: the value {name!r} is defined twice")
            producers[name] = number
    placed: dict[int, NodeProto] = {}
    waiting: set[int] = set()
    pending = list(reversed(range(len(nodes))))
    while pending:
        node = nodes[number := pending[-1]]
        names = [name for name in (*node.input, *captured(node)) if name and name not in given]
        if dangling := [name for name in names if name not in producers]:
            raise ModelError(f"{describe(node)}: nothing defines its input {dangling[0]!r}")
        if not (missing := [producers[name] for name in names if producers[name] not in placed]):
            placed.setdefault(pending.pop(), node)
        elif number in waiting:
            raise ModelError(f"{describe(node)}: it depends on its own output")
        else:
            waiting.add(number)
            pending += missing
    return list(placed.values())


def instantiate(function: FunctionProto, attributes: Iterable[AttributeProto]) -> list[NodeProto]:
    """A copy of the body of `function`, with its attribute references replaced by `attributes`.

    If several attributes have the same name, the last one is used.
    """
    actual = {attribute.name: attribute for attribute in (*function.attribute_proto, *attributes)}
    body = FunctionProto(node=function.node).node
    _resolve_references(body, actual)
    return list(body)


def _resolve_references(nodes: Iterable[NodeProto], actual: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _resolve_references(graph.node, actual)
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            name, reference = attribute.name, attribute.ref_attr_name
            if reference and reference in actual:
                attribute.CopyFrom(actual[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
