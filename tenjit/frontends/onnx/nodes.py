"""Lists of nodes: their order, and the copy of a function's body that a call stands for."""

from collections.abc import Container, Iterable, Sequence

from onnx import AttributeProto, FunctionProto, NodeProto

from tenjit.errors import ModelError


def describe(node: NodeProto) -> str:
    """A node without a name goes by its first output."""
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def in_order(nodes: Sequence[NodeProto], given: Container[str]) -> list[NodeProto]:
    """`nodes`, each after those that it reads from. The values in `given` exist beforehand."""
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
        names = [name for name in node.input if name and name not in given]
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
    """The body of `function`, with `attributes` in place of references. The last of a name wins."""
    actual = {attribute.name: attribute for attribute in (*function.attribute_proto, *attributes)}
    body = []
    for node in function.node:
        copy = NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload,
            name=node.name,
            input=node.input,
            output=node.output,
        )
        for attribute in node.attribute:
            source = actual.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if source is not None:
                copy.attribute.append(source)
                copy.attribute[-1].name = attribute.name
        body.append(copy)
    return body
