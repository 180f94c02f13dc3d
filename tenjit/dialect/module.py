"""The MLIR module behind a `Graph`: one function, with its symbols, signature and blocks.

This layer speaks of MLIR's operations and values. `graph` adds tensors and weights to it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tenjit.dialect import dims, ops, tj
from tenjit.dialect.dims import BoundedSymbol, Dim, Symbol, symbol_name
from tenjit.dialect.polynomials import lazy
from tenjit.errors import ModelError

#: An op remembers this many of the source ops that were folded into it.
SOURCE_LIMIT = 32
EMPTY = "func.func @main() { return }"
CONTROL_FLOW = ("scf.if", "scf.while")
#: The ops that end a segment.
_BARRIERS = (*CONTROL_FLOW, "tj.bind", "tj.holds", "tj.rebind")


class TjModule:
    """A module of one function, and the insertion point where new ops are built."""

    def __init__(self, text: str) -> None:
        self.context = tj.new_context()
        self.codec = tj.Codec(self.context)
        self.codec.has_complex = "complex<" in text
        try:
            self.module = ir.Module.parse(text, self.context)
        except ir.MLIRError as error:
            raise ModelError(str(error)) from None
        found = [op.operation for op in self.module.body]
        if [op.name for op in found] != ["func.func"] or len(found[0].regions[0].blocks) != 1:
            raise ModelError("a tj module holds exactly one function of one block")
        self.function = found[0]
        self.body = self.function.regions[0].blocks[0]
        self.terminator = terminator_of(self.body)
        #: What the source calls each symbol.
        self.labels: dict[Symbol, str] = {}
        #: The symbols that get their values during the call, and not from the inputs' shapes.
        #: Only tracing fills this in: parsing does not.
        self.data_dependent_symbols: list[Symbol] = []
        #: The iteration number of each loop that is being traced, outermost first.
        self.iterations: list[Dim] = []
        #: The source ops that were not traced, since they repeat earlier ones.
        self.repeated: list[str] = []
        #: How many random tensors have been traced.
        self.draws = 0
        self._labelled: dict[str, Symbol] = {}
        self._symbol_names: set[str] = set()
        self._parsed_text = text
        self._required: set[Dim] = set()
        #: New ops go in front of this one.
        self._insert_before = self.terminator
        self._location = ir.Location.unknown(self.context)
        #: The name of each kind of op that the module has, or once had.
        self.op_names = set(re.findall(r"\b[a-z]+\.[a-z_]\w*", text))
        if " < " in text:  # The extents of symbols must be known before any type is read.
            for operation in self.operations():
                if operation.name == "tj.bind" or "tj.iteration" in operation.attributes:
                    self._symbol_names.update(map(str, _declared(self, operation)))

    def __str__(self) -> str:
        return str(self.module)

    def operations(self, block: ir.Block | None = None) -> list[ir.Operation]:
        """The ops in the order of the text, with those in branches and loops, less terminators."""
        found = [op.operation for op in (block or self.body).operations][:-1]
        if self.op_names.isdisjoint(CONTROL_FLOW):
            return found
        return [op for outer in found for op in self._with_inner(outer)]

    def _with_inner(self, operation: ir.Operation) -> Sequence[ir.Operation]:
        if operation.name not in CONTROL_FLOW:
            return (operation,)
        return [operation, *(op for block in blocks_of(operation) for op in self.operations(block))]

    # Symbols

    def symbol(self, label: str) -> Symbol:
        """The symbol that the source calls `label`, which may be any text."""
        if label not in self._labelled:
            self._labelled[label] = symbol = self._unused_symbol(label)
            self.labels[symbol] = label
        return self._labelled[label]

    def fresh_symbol(self, hint: str, extent: Dim | None = None) -> Symbol:
        """A new symbol for a value that is computed during the call, perhaps in `range(extent)`."""
        label = f"{hint}_{len(self.data_dependent_symbols)}"
        while label in self._parsed_text:  # A pass may add symbols to a graph that was parsed.
            label += "_"
        symbol = self._unused_symbol(label)
        if extent is not None:
            symbol = self.codec.bounded[symbol.name] = BoundedSymbol(symbol.name, extent)
        self.data_dependent_symbols.append(symbol)
        return symbol

    def _unused_symbol(self, label: str) -> Symbol:
        self._symbol_names.add(name := symbol_name(label, self._symbol_names))
        return Symbol(name)

    @lazy
    def seed(self) -> Symbol:
        return self.fresh_symbol("seed")

    @lazy
    def call_number(self) -> Symbol:
        return self.fresh_symbol("call")

    # The signature

    @property
    def input_names(self) -> list[str]:
        return self._names("arg_attrs", len(self.body.arguments), "input")

    @property
    def output_names(self) -> list[str]:
        return self._names("res_attrs", len(self.terminator.operands), "output")

    def name_inputs(self, names: Iterable[str]) -> None:
        self._update_signature("arg_attrs", names)

    def _update_signature(self, attribute: str, names: Iterable[str]) -> None:
        with self.context:
            inputs = [argument.type for argument in self.body.arguments]
            results = [operand.type for operand in self.terminator.operands]
            attributes = self.function.attributes
            attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
            entries = [ir.DictAttr.get({"tj.name": self.codec.encode(name)}) for name in names]
            attributes[attribute] = ir.ArrayAttr.get(entries)

    def _names(self, attribute: str, count: int, prefix: str) -> list[str]:
        attributes = self.function.attributes
        names = [f"{prefix}{number}" for number in range(count)]
        if attribute in attributes:
            for number, entry in enumerate(attributes[attribute]):
                if "tj.name" in entry:
                    names[number] = entry["tj.name"].value
        return names

    # Building

    def _insert(self, name: str, *parts: Any, regions: int = 0) -> ir.Operation:
        """Build any MLIR op at the insertion point. `parts` are its types, operands, attributes."""
        self.op_names.add(name)
        ip = ir.InsertionPoint(self._insert_before)
        return ir.Operation.create(name, *parts, regions=regions, loc=self._location, ip=ip)

    def create(self, op: ops.Op, operands: Sequence[ir.Value], *types: ir.Type) -> ir.Operation:
        """Build `op` with results of `types`, without checking anything."""
        operation = self._insert("tj." + op.name, list(types), operands, self.codec.encode_op(op))
        self.codec.remember(operation, op)
        return operation

    def require(self, zero: Dim, message: str) -> None:
        """Demand that `zero` be 0: now if that can be decided, and otherwise at each call."""
        if zero == 0 or zero in self._required:
            return
        if dims.is_nonnegative(zero - 1) or dims.is_nonnegative(-zero - 1):
            raise ModelError(message)
        # Only a check that is made on entry covers all later ones.
        on_inputs = dims.variables(zero).isdisjoint(self.data_dependent_symbols)
        if on_inputs and self._insert_before.parent == self.function:
            self._required.add(zero)
        self.create(ops.Require(zero, message), ())

    def require_at_most(self, small: Dim, large: Dim, message: str) -> None:
        self.require(dims.maximum(small - large, 0), message)

    def location(self, sources: Iterable[str]) -> ir.Location:
        """A location that names source ops. `sources_of` reads them back."""
        distinct = list(dict.fromkeys(sources))[:SOURCE_LIMIT]
        printable = (source.encode(errors="replace").decode() for source in distinct)
        names = [ir.Location.name(text, context=self.context) for text in printable]
        if not names:
            return ir.Location.unknown(self.context)
        return ir.Location.fused(names, context=self.context) if len(names) > 1 else names[0]

    @contextmanager
    def source(self, description: str) -> Iterator[None]:
        """Attribute the ops built meanwhile to a source op, such as `Relu 'node_3'`."""
        outer, self._location = self._location, self.location([description])
        try:
            yield
        finally:
            self._location = outer

    # Building control flow

    def new_block(self) -> ir.Block:
        """A block to trace into. A placeholder op owns it until `add_control_flow` takes it."""
        block = self._insert("scf.execute_region", regions=1).regions[0].blocks.append()
        ir.Operation.create("scf.yield", loc=self._location, ip=ir.InsertionPoint(block))
        return block

    @contextmanager
    def inside(self, block: ir.Block, *iteration: Dim) -> Iterator[None]:
        """Build at the end of `block`. For a loop's body, `iteration` is the loop's counter."""
        outer = self._insert_before, self.iterations
        self._insert_before = terminator_of(block)
        self.iterations = [*self.iterations, *iteration]
        try:
            yield
        finally:
            self._insert_before, self.iterations = outer

    def end_block(self, name: str, operands: Sequence[ir.Value]) -> None:
        """Replace the terminator of the current block with the op `name`."""
        old, self._insert_before = self._insert_before, self._insert(name, [], operands)
        old.erase()


def sources_of(location: ir.Location) -> tuple[str, ...]:
    if location.is_a_fused():
        return tuple(source for part in location.locations for source in sources_of(part))
    return (location.name_str,) if location.is_a_name() else ()


# Blocks and segments


def blocks_of(operation: ir.Operation) -> list[ir.Block]:
    """The blocks of a branch or a loop. Any other op has none, even a fused group."""
    nested = operation.name in CONTROL_FLOW
    return [block for region in operation.regions for block in region.blocks] if nested else []


def terminator_of(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


@dataclass(frozen=True, eq=False)
class Segment:
    """Straight-line code: a run of ops with no control flow, during which no symbol changes.

    Fusion never crosses the end of a segment.
    """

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
    """The segments of `block` and of the blocks nested in it, in the order of the text."""
    for segment in segments(block):
        yield segment
        for inner in blocks_of(segment.end):
            yield from all_segments(inner)


# Where symbols get their values


def iteration_of(graph: TjModule, loop: ir.Operation) -> Symbol:
    """The symbol that counts the iterations of an `scf.while`, from 0.

    If it is bounded, the loop ends before it would reach its extent, whatever the condition.
    """
    (symbol,) = _declared(graph, loop)
    assert isinstance(symbol, Symbol)
    return symbol


def trip_count(graph: TjModule, loop: ir.Operation) -> Dim | None:
    """The most iterations of a loop, if it has a count. That may be negative, for none."""
    counter = iteration_of(graph, loop)
    return counter.extent if isinstance(counter, BoundedSymbol) else None


def condition_of(graph: TjModule, operation: ir.Operation) -> Dim:
    """The condition of a branch or a loop, as a size that is 0 where it does not hold."""
    user = operation if operation.name == "scf.if" else terminator_of(blocks_of(operation)[0])
    holds = graph.codec.decode_op(user.operands[0].owner.operation)
    assert isinstance(holds, ops.Holds)
    return holds.nonzero


def _declared(graph: TjModule, operation: ir.Operation) -> tuple[Dim, ...]:
    name = "symbols" if operation.name == "tj.bind" else "tj.iteration"
    try:
        return graph.codec.decode_declarations(operation.attributes[name])
    except (ValueError, TypeError):
        raise ModelError(f"{operation.name} has a malformed {name!r}") from None


def defined_symbols(graph: TjModule, operation: ir.Operation) -> list[Symbol]:
    """The symbols that `operation` gives values. A rebind does when `scf` forwards its result."""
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


def symbols_inside(graph: TjModule, loop: ir.Operation) -> set[Symbol]:
    """The symbols that get their values inside a loop, its counter among them."""
    inside = (operation for block in blocks_of(loop) for operation in graph.operations(block))
    return {symbol for operation in (loop, *inside) for symbol in defined_symbols(graph, operation)}


def used_symbols(graph: TjModule, operation: ir.Operation) -> frozenset[dims.Variable]:
    """The symbols in an op's attributes. Any others that it needs come with its operands' types."""
    if operation.name == "scf.while":
        return dims.variables(trip_count(graph, operation) or 0)
    if operation.name not in ops.OPS:
        return frozenset()
    return graph.codec.symbols_in(operation)
