"""Dependence analysis: which elements of its carries each iteration of a loop reads and writes.

A *version* of a carry is the body's argument, or an update of a version. A carry is *in place* if
the body yields a version of it. It then acts as an array that the iterations share, and they depend
on each other only where their accesses to it may meet.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.dims import BoundedSymbol, Dim, Index, Symbol, Variable
from tenjit.dialect.groups import forwarded_operands, reads
from tenjit.dialect.indexing import Position
from tenjit.dialect.module import (
    blocks_of,
    condition_of,
    iteration_of,
    symbols_inside,
    terminator_of,
    trip_count,
)

#: To compare more pairs of accesses would take too long.
MAX_PAIRS = 2048


def loops(graph: Graph) -> Iterator["Loop"]:
    """The loops whose carries keep their sizes, each before those round it."""
    for operation in [op for op in reversed(graph.operations()) if op.name == "scf.while"]:
        loop = Loop(graph, operation)
        if not any(isinstance(first.op, ops.Rebind) for first in loop.firsts):
            yield loop


def is_always_valid(tensor: Tensor) -> bool:
    """Whether the op's sizes and positions are provably in range, whatever has been checked."""
    slack = list(tensor.shape)
    if isinstance(tensor.op, ops.View | ops.Update):
        pairs = zip(tensor.op.index, tensor.operands[0].shape)
        slack += [gap for at, size in pairs for gap in (at, size - 1 - at)]
    return all(map(dims.is_nonnegative, slack))


@dataclass(frozen=True)
class Access:
    #: What is read, which is a version or a view of one, or else the update that writes.
    tensor: Tensor
    version: Tensor
    position: Position
    writes: bool = False


class Loop:
    """An accessor for one `scf.while`."""

    def __init__(self, graph: Graph, operation: ir.Operation) -> None:
        self.graph, self.operation, self.body = graph, operation, blocks_of(operation)[1]
        self.counter = iteration_of(graph, operation)
        #: How often it runs, unless a condition may end it first. It may be negative, for never.
        self.count = trip_count(graph, operation) if condition_of(graph, operation) == 1 else None
        #: The symbols that may differ from one iteration to the next.
        self.varying = symbols_inside(graph, operation)
        self.firsts, self.results = forwarded_operands(graph, operation), graph.tensors([operation])
        self.arguments = [Tensor(graph, argument) for argument in self.body.arguments]
        self.yields = forwarded_operands(graph, terminator_of(self.body))

    @property
    def operations(self) -> list[ir.Operation]:
        """The body's own ops, without the terminator."""
        return [op.operation for op in self.body.operations][:-1]

    @property
    def always_runs(self) -> bool:
        return self.count is not None and dims.is_nonnegative(self.count - 1)

    @cached_property
    def _uses(self) -> "_Uses":
        return _Uses(self)

    def carry_of(self, tensor: Tensor) -> int | None:
        """The number of the carry that `tensor` is a version of."""
        return self._uses.versions.get(tensor)

    def accesses(self, carry: int) -> list[Access]:
        """In the order of the text."""
        return [each for each in self._uses.accesses if self.carry_of(each.version) == carry]

    def is_in_place(self, carry: int) -> bool:
        return self.carry_of(self.yields[carry]) == carry and carry not in self._uses.replaced

    def is_dead(self, carry: int) -> bool:
        return not self.arguments[carry].is_used and not self.results[carry].is_used

    def are_independent(self, writes: Sequence[Access]) -> bool:
        """Whether no iteration touches an element that one of `writes` writes in another."""
        pairs = [
            (write, other)
            for write in writes
            for other in self._uses.accesses
            if self.carry_of(other.version) == self.carry_of(write.version)
        ]
        is_few = len(pairs) <= MAX_PAIRS
        return is_few and not any(self.may_follow(a, b) or self.may_follow(b, a) for a, b in pairs)

    def may_follow(self, first: Access, second: Access) -> bool:
        """Whether `second` may touch an element that `first` did in an earlier iteration."""
        later = BoundedSymbol("later'", self.count or 0)
        return self._may_meet(first, BoundedSymbol("earlier'", later), second, later)

    def may_meet(self, first: Access, second: Access) -> bool:
        """Whether the two may touch the same element, in any iterations."""
        one, other = (BoundedSymbol(name, self.count or 0) for name in ("one'", "other'"))
        return self._may_meet(first, one, second, other)

    def _may_meet(self, first: Access, one: Variable, second: Access, other: Variable) -> bool:
        here = [self._in_iteration(entry, one) for entry in first.position]
        there = [self._in_iteration(entry, other) for entry in second.position]
        return not indexing.are_apart(here, there)

    def _in_iteration(self, dim: Dim, iteration: Variable) -> Dim:
        """`dim` with variables of that iteration's own in place of all that vary."""

        def own(variable: Variable) -> Variable:
            name = variable.name + iteration.name
            if variable == self.counter:
                return iteration
            if isinstance(variable, Index | BoundedSymbol):
                return type(variable)(name, self._in_iteration(variable.extent, iteration))
            return Symbol(name)

        varying = (v for v in dims.variables(dim) if isinstance(v, Index) or v in self.varying)
        return dims.substitute(dim, {variable: own(variable) for variable in varying})


class _Uses:
    """Follows the versions of a loop's carries, through the branches and loops inside it too."""

    def __init__(self, loop: Loop) -> None:
        self.graph = loop.graph
        self.versions = {argument: number for number, argument in enumerate(loop.arguments)}
        self.accesses: list[Access] = []
        #: The carries that an inner loop starts from and does not keep in place.
        self.replaced: set[int] = set()
        for number, tensor in enumerate(self._walk(loop.body)):
            if self.versions.get(tensor) != number:
                self._read(tensor)

    def _read(self, tensor: Tensor, position: Position | None = None) -> None:
        base, position = tensor.unview(position)
        if base in self.versions:
            self.accesses.append(Access(tensor, base, position))

    def _walk(self, block: ir.Block) -> list[Tensor]:
        """Record the accesses of `block`, and return what it yields."""
        for operation in [op.operation for op in block.operations][:-1]:
            results = self.graph.tensors([operation])
            if operation.name == "scf.while":
                self._loop(operation, results)
            elif operation.name == "scf.if":
                for result, *sides in zip(results, *map(self._walk, blocks_of(operation))):
                    self._join(result, *sides)
            elif operation.name == "tj.bind":
                self._read(Tensor(self.graph, operation.operands[0]))
            elif results and operation.name != "tj.view":
                self._op(*results)
        return forwarded_operands(self.graph, terminator_of(block))

    def _op(self, tensor: Tensor) -> None:
        for operand, position in reads(tensor, indexing.identity(tensor.shape)):
            self._read(operand, position)
        if isinstance(tensor.op, ops.Update):
            if (carry := self.versions.get(tensor.operands[0])) is None:
                self._read(tensor.operands[0])
            else:
                self.versions[tensor] = carry
                self.accesses.append(Access(tensor, tensor, tensor.op.index, writes=True))

    def _loop(self, operation: ir.Operation, results: list[Tensor]) -> None:
        (test, body), firsts = blocks_of(operation), forwarded_operands(self.graph, operation)
        for first, *arguments in zip(firsts, test.arguments, body.arguments):
            if (carry := self.versions.get(first)) is not None:
                self.versions.update((Tensor(self.graph, each), carry) for each in arguments)
        self._walk(test)
        for result, first, last in zip(results, firsts, self._walk(body)):
            self._join(result, first, last)
            if first in self.versions and result not in self.versions:
                self.replaced.add(self.versions[first])

    def _join(self, result: Tensor, one: Tensor, other: Tensor) -> None:
        """`result` is either `one` or `other`."""
        if one in self.versions and self.versions[one] == self.versions.get(other):
            self.versions[result] = self.versions[one]
        else:
            self._read(one)
            self._read(other)
