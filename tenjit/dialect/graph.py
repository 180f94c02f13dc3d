"""The tracer that every front end and pass builds with: an MLIR value that acts like an array.

A `tj` program: one MLIR function, and the weights that it names.

The module is the only graph. MLIR aborts the process when it is misused, so everything that
changes the module goes through this file.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from tenjit.dialect import dims, indexing, ops, shapes, tj
from tenjit.dialect.dims import Dim, Expr, Shape, Symbol, symbol_name
from tenjit.dialect.indexing import Position
from tenjit.dialect.module import blocks_of, sources_of
from tenjit.dialect.polynomials import lazy
from tenjit.dialect.tj import Codec
from tenjit.dialect.types import BOOL, Array, DType, TensorType
from tenjit.errors import ModelError

#: A number or a symbolic size takes the element type of the tensor that it meets.
Operand: TypeAlias = "Tensor | float | Expr"

_PASSING_ON = ("func.return", "scf.yield", "scf.while", "scf.condition", "tj.bind", "tj.rebind")


class Tensor:
    """A handle to a value in a graph. `==` compares handles; `equal` compares elements.

    Operators broadcast as NumPy does and never promote: both sides have one element type.
    """

    __array_ufunc__ = None

    def __init__(self, graph: Graph, value: ir.Value) -> None:
        self.graph, self.value = graph, value
        self._hash = hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.value == other.value

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'tensor'} {self.type}>"

    # Its type

    @lazy
    def type(self) -> TensorType:
        return self.graph.codec.decode_type(self.value.type)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> Dim:
        return self.type.size

    # Its place in the graph

    @lazy
    def operation(self) -> Any:
        """The MLIR operation that defines it; None for an input."""
        return self.value.owner.operation if isinstance(self.value, ir.OpResult) else None

    @lazy
    def op(self) -> ops.Op | None:
        """The `tj` op that defines it; None for an input or the result of a fused group."""
        if self.operation is None or self.operation.name not in ops.OPS:
            return None
        return self.graph.codec.decode_op(self.operation)

    @property
    def operands(self) -> list[Tensor]:
        return [Tensor(self.graph, value) for value in self.operation.operands] if self.op else []

    @property
    def users(self) -> list[Tensor]:
        """The distinct results that are computed from it directly."""
        results = (result for use in self.value.uses for result in use.owner.results)
        return list(dict.fromkeys(Tensor(self.graph, result) for result in results))

    @property
    def is_used(self) -> bool:
        return next(iter(self.value.uses), None) is not None

    @property
    def is_output(self) -> bool:
        """Whether it leaves the function, or goes to a branch's end, a loop or a binding."""
        return any(use.owner.operation.name in _PASSING_ON for use in self.value.uses)

    @property
    def has_one_user(self) -> bool:
        """Whether it dies with its one user."""
        owners = (use.owner.operation for use in self.value.uses)
        first = next(owners, None)
        return first is not None and all(owner == first for owner in owners)

    @property
    def sources(self) -> tuple[str, ...]:
        return sources_of(self.operation.location) if self.operation is not None else ()

    def unview(self, at: Position | None = None) -> tuple[Tensor, Position]:
        """The tensor behind any views, and where in it `at` lies: by default, the index map."""
        base, position = self, indexing.identity(self.shape) if at is None else at
        while isinstance(base.op, ops.View):
            base, position = base.operands[0], base.op.at(position)
        return base, position

    def locate(self, position: Position) -> tuple[Tensor, Dim]:
        """The tensor behind any views, and the offset of `position` in it."""
        base, index = self.unview()
        return base, indexing.ravel(indexing.apply(index, self.shape, position), base.shape)

    @property
    def is_reshape(self) -> bool:
        """Whether it is all of the tensor behind any views, in the same order."""
        base, offset = self.locate(position := indexing.identity(self.shape))
        return base.size == self.size and offset == indexing.ravel(position, self.shape)

    @property
    def constant(self) -> Array | None:
        """Its value, if it is a constant or a view of one with a fixed shape."""
        match self.op:
            case ops.Constant(value=value):
                return value
            case ops.Weight(key=key):
                return self.graph.weights.get(key)
            case ops.View(shape=shape, index=index) as view:
                fixed = all(isinstance(v, dims.Index) for v in dims.variables(*shape, *index))
                if fixed and (base := self.operands[0].constant) is not None:
                    return view.evaluate(base)
        return None

    @property
    def scalar(self) -> Any:
        """The Python number in every element, if it is a broadcast of one constant; else None."""
        base = self
        while isinstance(base.op, ops.View):
            base = base.operands[0]
        op = base.op
        return op.value.item() if isinstance(op, ops.Constant) and op.value.size == 1 else None

    # Views

    def view(self, shape: Sequence[Dim], index: Sequence[Dim]) -> Tensor:
        """`result[i] = self[index]`, with `index` written in `indexing.identity(shape)`."""
        shape = tuple(shape)
        base, position = self, tuple(0 if n == 1 else i for i, n in zip(index, self.shape))
        if isinstance(self.op, ops.View):
            composed = self.op.at(position)
            if indexing.is_too_complex(composed):
                base = self.graph.emit(ops.Copy(), self)
            else:
                base, position = self.operands[0], composed
        if shape == base.shape and position == indexing.identity(shape):
            return base
        return self.graph.emit(ops.View(shape, position), base)

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """One size may be -1."""
        return self.view(*shapes.reshape(self.graph, self.shape, tuple(shape)))

    def transpose(self, order: Sequence[int]) -> Tensor:
        order = [shapes.axis(axis, self.rank) for axis in order]
        if sorted(order) != list(range(self.rank)):
            raise ModelError(f"{order} is not an order of the axes of {self.type}")
        shape = tuple(self.shape[axis] for axis in order)
        position = indexing.identity(shape)
        return self.view(shape, [position[order.index(axis)] for axis in range(self.rank)])

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = list(range(self.rank))
        moved = order.pop(shapes.axis(source, self.rank))
        order.insert(shapes.axis(destination, self.rank), moved)
        return self.transpose(order)

    def unsqueeze(self, *axes: int) -> Tensor:
        """Insert axes of size 1; `axes` count in the result."""
        rank = self.rank + len(axes)
        new, sizes = shapes.axes(axes, rank), iter(self.shape)
        shape = tuple(1 if axis in new else next(sizes) for axis in range(rank))
        return self.view(shape, [i for a, i in enumerate(indexing.identity(shape)) if a not in new])

    def squeeze(self, *axes: int) -> Tensor:
        gone = shapes.axes(axes, self.rank)
        for axis in gone:
            self.graph.require(self.shape[axis] - 1, f"cannot squeeze axis {axis} of {self.type}")
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in gone)
        kept = iter(indexing.identity(shape))
        return self.view(shape, [0 if axis in gone else next(kept) for axis in range(self.rank)])

    def broadcast_to(self, shape: Sequence[Dim]) -> Tensor:
        return self.view(shape, shapes.broadcast_index(self.graph, self.shape, tuple(shape)))

    def with_shape(self, shape: Sequence[Dim], message: str) -> Tensor:
        """The same tensor with its sizes spelt as `shape`, which they must equal at each call."""
        if len(shape) != self.rank:
            raise ModelError(message)
        for actual, expected in zip(self.shape, shape):
            self.graph.require(actual - expected, message)
        return self.view(shape, indexing.identity(tuple(shape)))

    def narrow(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """`length` elements from `start` on, which the caller knows to exist."""
        axis = shapes.axis(axis, self.rank)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        index = list(indexing.identity(shape))
        index[axis] = start + index[axis] * step
        return self.view(shape, index)

    def slice(self, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Tensor:
        """`start:stop:step` along one axis, clamped as Python does."""
        size = self.shape[shapes.axis(axis, self.rank)]
        return self.narrow(axis, *shapes.slice_range(size, start, stop, step), step)

    # Arithmetic

    def astype(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else self.graph.emit(ops.Cast(dtype), self)

    def like(self, value: Operand) -> Tensor:
        """`value` as a tensor; a number or a size becomes a scalar of this element type."""
        if isinstance(value, Expr):
            return self.graph.emit(ops.Sizes((value,))).reshape(()).astype(self.dtype)
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def equal(self, other: Operand) -> Tensor:
        return elementwise(ops.Equal(), self, other)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise(ops.Add(), self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise(ops.Add(), other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise(ops.Sub(), self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise(ops.Sub(), other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise(ops.Mul(), self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise(ops.Mul(), other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise(ops.Div(), self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise(ops.Div(), other, self)

    def __neg__(self) -> Tensor:
        return elementwise(ops.Neg(), self)

    def __abs__(self) -> Tensor:
        return elementwise(ops.Abs(), self)

    def __and__(self, other: Operand) -> Tensor:
        return elementwise(ops.And(), self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise(ops.Or(), self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return elementwise(ops.Xor(), self, other)

    def __invert__(self) -> Tensor:
        return self ^ self.graph.constant(True if self.dtype == BOOL else ~self.dtype.type(0))

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise(ops.Less(), self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise(ops.LessEqual(), self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise(ops.Less(), other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise(ops.LessEqual(), other, self)


def elementwise(op: ops.Elementwise, *operands: Operand) -> Tensor:
    """Apply `op` with broadcasting. Numbers take the type of the last tensor among `operands`."""
    model = [operand for operand in operands if isinstance(operand, Tensor)][-1]
    tensors = [model.like(operand) for operand in operands]
    shape = shapes.broadcast(model.graph, *(tensor.shape for tensor in tensors))
    return model.graph.emit(op, *(t.broadcast_to(shape) if t.rank else t for t in tensors))


#: Constants with more elements live in the side table.
INLINE_LIMIT = 64
#: An op remembers this many of the source ops that were folded into it.
SOURCE_LIMIT = 32


_EMPTY = "func.func @main() { return }"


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
        self.data_dependent_symbols: list[Symbol] = []
        #: The turn of each loop that is being traced, outermost first.
        self.iterations: list[Dim] = []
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
        copy.data_dependent_symbols = list(self.data_dependent_symbols)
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
        self.data_dependent_symbols.append(
            self._unused_symbol(f"{hint}_{len(self.data_dependent_symbols)}")
        )
        return self.data_dependent_symbols[-1]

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
            self.data_dependent_symbols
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
        outer = self._anchor, self.iterations
        self._anchor = block.operations[len(block.operations) - 1].operation
        self.iterations = [*self.iterations, *turn]
        try:
            yield
        finally:
            self._anchor, self.iterations = outer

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
