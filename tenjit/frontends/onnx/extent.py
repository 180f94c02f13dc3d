"""Holds a model to the limits on nodes and nesting, without expanding any function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx import NodeProto

from tenjit import limits
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.onnx.nodes import subgraphs
from tenjit.frontends.onnx.support import Opsets, Support, opsets_of, schema_for

_LOOPS = ("Loop", "Scan", "SequenceMap")
_Function: TypeAlias = tuple[str, str, str]


@dataclass(frozen=True)
class Extent:
    """One past a limit cannot be made."""

    nodes: int = 0
    nesting: int = 0
    loops: int = 0

    def __post_init__(self) -> None:
        for found, limit, what in [
            (self.nodes, limits.NODES, "nodes, with those of its subgraphs and calls"),
            (self.nesting, limits.NESTING, "subgraphs and calls within one another"),
            (self.loops, limits.NESTED_LOOPS, "loops within one another"),
        ]:
            if found > limit:
                raise UnsupportedError(f"the model has more than the limit of {limit:,} {what}")

    def around(self, inner: "Extent", is_loop: bool = False) -> "Extent":
        return Extent(
            self.nodes + inner.nodes,
            max(self.nesting, inner.nesting + 1),
            max(self.loops, inner.loops + is_loop),
        )


def check_extent(nodes: Sequence[NodeProto], opsets: Opsets, support: Support) -> None:
    #: None while the function's body is being measured.
    functions: dict[_Function, Extent | None] = {}

    def measure(nodes: Sequence[NodeProto], opsets: Opsets, depth: int) -> Extent:
        Extent(nesting=depth)
        extent = Extent(len(nodes))
        for node in nodes:
            for graph in subgraphs(node):
                inner = measure(graph.node, opsets, depth + 1)
                extent = extent.around(inner, node.op_type in _LOOPS)
            if (function := support.local_function(node)) and not schema_for(node, opsets):
                if (key := (function.domain, function.name, function.overload)) not in functions:
                    functions[key] = None
                    own = {**opsets, **opsets_of(function)}
                    functions[key] = measure(function.node, own, depth + 1)
                if (body := functions[key]) is None:
                    raise ModelError(f"the function {function.name!r} calls itself")
                extent = extent.around(body)
        return extent

    measure(nodes, opsets, 0)
