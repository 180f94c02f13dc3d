"""A `tj` program: one MLIR function, and the weights that it names.

The module is the only graph. MLIR aborts the process when it is misused, so everything that
changes the module goes through this file.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mlir import ir

from tenjit.dialect import dims, ops, tj
from tenjit.dialect.codec import Codec
from tenjit.dialect.dim_syntax import symbol_name
from tenjit.dialect.dims import Dim, Symbol
from tenjit.dialect.lazy import lazy
from tenjit.dialect.tensor import Tensor, sources_of
from tenjit.dialect.types import Array, DType, TensorType
from tenjit.errors import ModelError

#: Constants with more elements live in the side table.
INLINE_LIMIT = 64
#: An op remembers this many of the source ops that were folded into it.
SOURCE_LIMIT = 32

CONTROL_FLOW = ("scf.if", "scf.while")

_EMPTY = "func.func @main() { return }"


def blocks_of(operation: ir.Operation) -> list[ir.Block]:
    """Those of a branch or a loop. A fused group counts as one op."""
    nested = operation.name in CONTROL_FLOW
    return [block for region in operation.regions for block in region.blocks] if nested else []


class Graph:
    def __init__(self, text: str = _EMPTY) -> None:
        """An empty graph to trace into, or the one that `text` spells."""
        self.context = tj.new_context()
        self.codec = Codec(self.context)
        try:
            self.module = ir.Module.parse(text, self.context)
        except ir.MLIRError as error:
            raise ModelError(str(error)) from None
        match [op.operation for op in self.module.body]:
            case [function] if (
                function.name == "func.func" and len(function.regions[0].blocks) == 1
            ):
                self.function = function
            case _:
                raise ModelError("a tj module holds exactly one function of one block")
        self.body = self.function.regions[0].blocks[0]
        self.terminator = self.body.operations[len(self.body.operations) - 1].operation
        self.weights: dict[str, Array] = {}
        #: What the source calls each symbol.
        self.labels: dict[Symbol, str] = {}
        #: Those that get their values in mid-run, as far as they were made by tracing.
        self.late_symbols: list[Symbol] = []
        #: The turn of each loop that is being traced, outermost first.
        self.turns: list[Dim] = []
        #: Why `fuse` kept an op apart from one that reads it, by the results of the two.
        self.unfused: dict[tuple[ir.Value, ir.Value], str] = {}
        self._weight_keys = (f"w{n}" for n in itertools.count() if f'"w{n}"' not in text)
        self._labelled: dict[str, Symbol] = {}
        self._symbol_names: set[str] = set()
        self._required: set[Dim] = set()
        self._anchor = self.terminator
        self._location = ir.Location.unknown(self.context)
        self._created: list[Tensor] | None = None

    def __str__(self) -> str:
        return str(self.module)

    def copy(self) -> Graph:
        """One that neither passes over this graph nor changes to its weights' source can reach."""
        copy = Graph(self.module.operation.get_asm(enable_debug_info=True))
        copy.weights = {key: weight.copy() for key, weight in self.weights.items()}
        copy.labels, copy._required = dict(self.labels), set(self._required)
        copy.late_symbols = list(self.late_symbols)
        copy._labelled, copy._symbol_names = dict(self._labelled), set(self._symbol_names)
        return copy

    # The signature

    def symbol(self, label: str) -> Symbol:
        """The symbol that the source calls `label`, which may be any text."""
        if label not in self._labelled:
            self._labelled[label] = symbol = self._unused_symbol(label)
            self.labels[symbol] = label
        return self._labelled[label]

    def fresh_symbol(self, hint: str) -> Symbol:
        """One for a value that shows only in mid-run."""
        self.late_symbols.append(self._unused_symbol(f"{hint}_{len(self.late_symbols)}"))
        return self.late_symbols[-1]

    def _unused_symbol(self, label: str) -> Symbol:
        self._symbol_names.add(name := symbol_name(label, self._symbol_names))
        return Symbol(name)

    @lazy
    def seed(self) -> Symbol:
        return self.fresh_symbol("seed")

    @lazy
    def call_number(self) -> Symbol:
        return self.fresh_symbol("call")

    @property
    def symbols(self) -> list[Symbol]:
        """Those that the inputs' shapes give."""
        sizes = (size for tensor in self.inputs for size in tensor.shape)
        return list(dict.fromkeys(size for size in sizes if isinstance(size, Symbol)))

    def add_input(self, name: str, type: TensorType) -> Tensor:
        """A new argument. Each of its sizes is an integer or a symbol."""
        return self.add_inputs({name: type})[name]

    def add_inputs(self, types: Mapping[str, TensorType]) -> dict[str, Tensor]:
        """Many at once, as each addition writes the whole signature anew."""
        names = [*self.input_names, *types]
        arguments = {name: self.add_argument(self.body, type) for name, type in types.items()}
        self.name_inputs(names)
        return arguments

    def name_inputs(self, names: Iterable[str]) -> None:
        self._update_signature("arg_attrs", names)

    def add_argument(self, block: ir.Block, type: TensorType) -> Tensor:
        return Tensor(self, block.add_argument(self.codec.encode_type(type), self._location))

    def set_outputs(self, outputs: Mapping[str, Tensor] | Sequence[tuple[str, Tensor]]) -> None:
        """As pairs, they may repeat a name."""
        pairs = outputs.items() if isinstance(outputs, Mapping) else outputs
        values = [tensor.value for _, tensor in pairs]
        old = self.terminator
        self.terminator = self._anchor = ir.Operation.create(
            "func.return", operands=values, loc=self._location, ip=ir.InsertionPoint(old)
        )
        old.erase()
        self._update_signature("res_attrs", [name for name, _ in pairs])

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

    @property
    def inputs(self) -> list[Tensor]:
        return [Tensor(self, argument) for argument in self.body.arguments]

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self, operand) for operand in self.terminator.operands]

    @property
    def input_names(self) -> list[str]:
        return self._names("arg_attrs", len(self.body.arguments), "input")

    @property
    def output_names(self) -> list[str]:
        return self._names("res_attrs", len(self.terminator.operands), "output")

    # Building

    def location(self, sources: Iterable[str]) -> ir.Location:
        distinct = list(dict.fromkeys(sources))[:SOURCE_LIMIT]
        names = [ir.Location.name(self._printable(s), context=self.context) for s in distinct]
        if not names:
            return ir.Location.unknown(self.context)
        return ir.Location.fused(names, context=self.context)

    @staticmethod
    def _printable(text: str) -> str:
        return text.encode(errors="replace").decode()

    @contextmanager
    def source(self, description: str) -> Iterator[None]:
        """Attribute the ops built meanwhile to a source op, such as `Relu 'node_3'`."""
        outer, self._location = self._location, self.location([description])
        try:
            yield
        finally:
            self._location = outer

    @contextmanager
    def before(self, operation: ir.Operation) -> Iterator[list[Tensor]]:
        """Build in front of `operation`, with its sources. Yields the list of new tensors."""
        outer = self._anchor, self._location, self._created
        self._anchor, self._location, self._created = operation, operation.location, []
        try:
            yield self._created
        finally:
            self._anchor, self._location, self._created = outer

    def create(self, op: ops.Op, operands: Iterable[Tensor], *types: ir.Type) -> ir.Operation:
        operation = ir.Operation.create(
            "tj." + op.name,
            list(types),
            [operand.value for operand in operands],
            self.codec.encode_op(op),
            loc=self._location,
            ip=ir.InsertionPoint(self._anchor),
        )
        self.codec.remember(operation, op)
        return operation

    def emit(self, op: ops.Op, *operands: Tensor) -> Tensor:
        """Append `op` as it is. The tracer's functions add broadcasts and checks around this."""
        type = self.codec.encode_type(op.infer(*(operand.type for operand in operands)))
        tensor = Tensor(self, self.create(op, operands, type).result)
        if self._created is not None:
            self._created.append(tensor)
        return tensor

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        """A constant. A large array is not copied, so it must not change afterwards.

        It stands outside any branch or loop, so that all that comes later can use it.
        """
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        if array.size <= INLINE_LIMIT:
            tensor = self.emit(ops.Constant(array.copy(), array.dtype))
        else:
            tensor = self.emit(ops.Weight(key := next(self._weight_keys), array.shape, array.dtype))
            self.weights[key] = array
        while (owner := tensor.operation.parent) != self.function:
            tensor.operation.move_before(owner)
        return tensor

    def require(self, zero: Dim, message: str) -> None:
        """Demand that `zero` be 0: now if that is known, and otherwise at each call."""
        if zero == 0 or zero in self._required:
            return
        if dims.is_nonnegative(zero - 1) or dims.is_nonnegative(-zero - 1):
            raise ModelError(message)
        if self._anchor.parent == self.function and dims.variables(zero).isdisjoint(
            self.late_symbols
        ):
            self._required.add(zero)
        self.create(ops.Require(zero, message), ())

    def require_at_most(self, small: Dim, large: Dim, message: str) -> None:
        self.require(dims.maximum(small - large, 0), message)

    # Control flow

    def new_block(self) -> ir.Block:
        """One to trace into. A placeholder holds it until `add_control_flow` takes it."""
        place = ir.InsertionPoint(self._anchor)
        holder = ir.Operation.create("scf.execute_region", regions=1, loc=self._location, ip=place)
        block = holder.regions[0].blocks.append()
        ir.Operation.create("scf.yield", loc=self._location, ip=ir.InsertionPoint(block))
        return block

    @contextmanager
    def inside(self, block: ir.Block, *turn: Dim) -> Iterator[None]:
        """Build at the end of `block`, which with a `turn` is the body of a loop."""
        outer = self._anchor, self.turns
        self._anchor = block.operations[len(block.operations) - 1].operation
        self.turns = [*self.turns, *turn]
        try:
            yield
        finally:
            self._anchor, self.turns = outer

    def end_block(self, name: str, operands: Sequence[ir.Value]) -> None:
        old, place = self._anchor, ir.InsertionPoint(self._anchor)
        self._anchor = ir.Operation.create(name, [], operands, loc=self._location, ip=place)
        old.erase()

    def add_control_flow(
        self,
        name: str,
        operands: Sequence[ir.Value],
        types: Sequence[TensorType],
        blocks: Sequence[ir.Block],
        attributes: Mapping[str, ir.Attribute] | None = None,
    ) -> list[Tensor]:
        """The handles in `blocks` must not be used again."""
        results, place = list(map(self.codec.encode_type, types)), ir.InsertionPoint(self._anchor)
        operation = ir.Operation.create(
            name, results, operands, attributes, regions=len(blocks), loc=self._location, ip=place
        )
        for region, block in zip(operation.regions, blocks):
            holder = block.owner.operation
            block.append_to(region)
            holder.erase()
        return [Tensor(self, result) for result in operation.results]

    # Reading and rewriting

    def operations(self, block: ir.Block | None = None) -> list[ir.Operation]:
        """All but terminators, in the order of the text: also those in branches and loops."""
        found = []
        for operation in [op.operation for op in (block or self.body).operations][:-1]:
            found.append(operation)
            for inner in blocks_of(operation):
                found += self.operations(inner)
        return found

    def tensors(self, operations: Iterable[ir.Operation] | None = None) -> list[Tensor]:
        """The results of `operations`, by default of all."""
        operations = self.operations() if operations is None else operations
        return [Tensor(self, r) for op in operations if op.name != "tj.holds" for r in op.results]

    def requirements(self) -> list[tuple[ops.Require, tuple[str, ...]]]:
        """Each condition that the inputs' sizes decide, with the source ops that set it."""
        given = set(self.symbols)
        found = [op.operation for op in self.body.operations if op.operation.name == "tj.require"]
        decoded = ((self.codec.decode_op(op), sources_of(op.location)) for op in found)
        return [(op, sources) for op, sources in decoded if op.variables <= given]  # type: ignore[misc]

    def replace(self, old: Tensor, new: Tensor, built: Iterable[Tensor] = ()) -> None:
        """Use `new` wherever `old` is used, then erase `old` and whatever only it needed.

        `new` must not depend on `old`. It inherits the sources of the ops that go, and so does
        what was `built` for it. Constants and views hand on none: unrelated ops share them.
        """
        if old.type != new.type:
            raise AssertionError(f"cannot replace {old.type} with {new.type}")
        old.value.replace_all_uses_with(new.value)
        sources = self.erase_unused(old, keep=new)
        for heir in {new, *built}:
            if heir.operation is not None and len(heir.operation.operands):
                heir.operation.location = self.location([*sources, *heir.sources])

    def erase(self, tensor: Tensor) -> None:
        """Erase one op. Handles to its result must not be used again, not even as keys."""
        if tensor.is_used:
            raise AssertionError(f"cannot erase {tensor}, which is in use")
        if isinstance(tensor.op, ops.Weight):
            self.weights.pop(tensor.op.key, None)
        tensor.operation.erase()

    def erase_unused(self, tensor: Tensor, keep: Tensor | None = None) -> list[str]:
        """Erase an op that has no users, and so on up. Returns the sources of what went."""
        sources: list[str] = []
        pending = [tensor]
        while pending:
            tensor = pending.pop()
            if tensor.op is None or tensor.is_used or tensor == keep:
                continue
            operands = dict.fromkeys(tensor.operands)
            sources[:0] = tensor.sources if operands and not isinstance(tensor.op, ops.View) else ()
            self.erase(tensor)
            pending += [operand for operand in operands if not operand.is_used]
        return sources
