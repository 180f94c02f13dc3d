"""The structure that control flow gives a graph: nested blocks, each a row of segments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mlir import ir

from tenjit.dialect import dims, ops
from tenjit.dialect.dims import Symbol

if TYPE_CHECKING:
    from tenjit.dialect.graph import Graph

CONTROL_FLOW = ("scf.if", "scf.while")
_BARRIERS = (*CONTROL_FLOW, "tj.bind", "tj.holds", "tj.rebind")


@dataclass(frozen=True, eq=False)
class Segment:
    """Ops that all run or all do not, and while which no symbol changes. Fusion stays inside it."""

    operations: list[ir.Operation]
    #: What the host program does next: control flow, a binding, or the block's terminator.
    end: ir.Operation


def segments(block: ir.Block) -> Iterator[Segment]:
    *body, terminator = (op.operation for op in block.operations)
    run: list[ir.Operation] = []
    for operation in body:
        if operation.name in _BARRIERS:
            yield Segment(run, operation)
            run = []
        else:
            run.append(operation)
    yield Segment(run, terminator)


def all_segments(block: ir.Block) -> Iterator[Segment]:
    """With those of nested blocks, in the order of the text."""
    for segment in segments(block):
        yield segment
        for inner in blocks_of(segment.end):
            yield from all_segments(inner)


def terminator_of(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def iteration_of(graph: Graph, loop: ir.Operation) -> Symbol:
    """The symbol that counts the turns of an `scf.while`."""
    (turn,) = graph.codec.decode_dims(loop.attributes["tj.iteration"])
    assert isinstance(turn, Symbol)
    return turn


def defined_symbols(graph: Graph, operation: ir.Operation) -> list[Symbol]:
    """The symbols that get their values from `operation`, or from passing on its result."""
    if operation.name == "scf.while":
        return [iteration_of(graph, operation)]
    if operation.name not in ("tj.bind", "tj.rebind", "tj.seed"):
        return []
    match op := graph.codec.decode_op(operation):
        case ops.Bind():
            sizes = op.symbols
        case ops.Seed():
            sizes = (op.symbol,)
        case ops.Rebind():
            before = graph.codec.decode_type(operation.operands[0].type).shape
            sizes = tuple(new for new, old in zip(op.shape, before) if new != old)
    return [size for size in sizes if isinstance(size, Symbol)]


def used_symbols(graph: Graph, operation: ir.Operation) -> frozenset[dims.Variable]:
    """Those in an op's attributes. Any other comes with the type of an operand."""
    if operation.name not in ops.OPS:
        return frozenset()
    return frozenset(v for v in graph.codec.decode_op(operation).variables if isinstance(v, Symbol))


def sources_of(location: ir.Location) -> tuple[str, ...]:
    if location.is_a_fused():
        return tuple(source for part in location.locations for source in sources_of(part))
    return (location.name_str,) if location.is_a_name() else ()


def blocks_of(operation: ir.Operation) -> list[ir.Block]:
    """Those of a branch or a loop. A fused group counts as one op."""
    nested = operation.name in CONTROL_FLOW
    return [block for region in operation.regions for block in region.blocks] if nested else []
