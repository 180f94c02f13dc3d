"""Traces branches, loops, and sizes that depend on the data.

A condition is always a size: one that comes from data is first bound to a symbol.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import MAX_SIZE, Dim, Shape, Symbol
from tenjit.dialect.graph import Graph, Tensor
from tenjit.dialect.interpreter import static_value
from tenjit.dialect.types import BOOL, INT64, INTEGERS, TensorType
from tenjit.errors import ModelError, UnsupportedError

#: Binding a size ends a segment, and hides what is known of it, so it is the last resort.
_MOST_REPEATS = 200
_MOST_SYMBOLS = 64


def seed(graph: Graph, counted: bool = False) -> Tensor:
    return graph.emit(ops.Seed(graph.call_number if counted else graph.seed, counted))


def bind_sizes(x: Tensor, message: str) -> tuple[Dim, ...]:
    """The elements of `x`, as sizes. A negative one fails the call with `message`."""
    if (known := _known_integers(x)) is None:
        return _bind(x, message)
    for size in known:
        x.graph.require_at_most(0, size, message)
    return known


def bind_integers(x: Tensor) -> tuple[Dim, ...]:
    """The elements of `x`, of either sign. Those that depend on data are clamped to `MAX_SIZE`."""
    if (known := _known_integers(x)) is not None:
        return known
    flat = fn.minimum(fn.maximum(x.astype(INT64), -MAX_SIZE), MAX_SIZE).reshape((x.size,))
    parts = _bind(fn.maximum(fn.concat([flat, -flat], 0), 0), "")
    return tuple(above - below for above, below in zip(parts, parts[len(parts) // 2 :]))


def with_short_sizes(x: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """`x`, with a new symbol in place of each size whose formula keeps growing from op to op.

    A formula that mentions the previous size twice, as after slicing and joining, doubles at each
    op. One that gains a symbol at each op, as in a chain of concats, makes the graph's total size
    quadratic. `operands` are the tensors that `x` was computed from.
    """
    shape = tuple(
        _bind(fn.sizes(x.graph, [size]), "")[0]
        if _is_repetitive(size) or _extends_long_formula(size, operands)
        else size
        for size in x.shape
    )
    return x if shape == x.shape else x.view(shape, indexing.identity(shape))


def _extends_long_formula(size: Dim, operands: Sequence[Tensor]) -> bool:
    if (count := len(dims.variables(size))) <= _MOST_SYMBOLS:
        return False
    before = max((len(dims.variables(*operand.shape)) for operand in operands), default=0)
    return _MOST_SYMBOLS // 2 <= before < count


def _is_repetitive(size: Dim) -> bool:
    calls = list(dims.calls(size))
    return len(calls) - len(set(calls)) > _MOST_REPEATS


def _known_integers(x: Tensor) -> tuple[Dim, ...] | None:
    if x.dtype not in (BOOL, *INTEGERS):
        raise ModelError(f"sizes must be integers, got {x.type}")
    if not isinstance(x.size, int):
        raise UnsupportedError(f"the number of sizes must be fixed, got {x.type}")
    if (known := static_value(x)) is None:
        return None if x.size else ()
    return tuple(n if isinstance(n, dims.Expr) else int(n) for n in known.ravel().tolist())


def _bind(x: Tensor, message: str, hint: str = "size") -> tuple[Dim, ...]:
    symbols = tuple(x.graph.fresh_symbol(hint) for _ in range(dims.estimate(x.size)))
    x.graph.create(ops.Bind(symbols, message), [x.reshape((x.size,)).astype(INT64)])
    return symbols


def _as_flag(condition: Tensor) -> Tensor:
    if condition.dtype != BOOL:
        raise ModelError(f"a condition must be a bool, got {condition.type}")
    condition.graph.require(condition.size - 1, f"a condition is one bool, got {condition.type}")
    return condition.view((1,), (0,) * condition.rank).astype(INT64)


def _truth(flag: Tensor) -> Dim:
    return (_known_integers(flag) or _bind(flag, "", "condition"))[0]


def _holds(graph: Graph, nonzero: Dim) -> ir.Value:
    return graph.create(
        ops.Holds(nonzero), [], ir.IntegerType.get_signless(1, graph.context)
    ).result


def _rebound(tensors: Sequence[Tensor], types: Sequence[TensorType]) -> list[ir.Value]:
    pairs = zip(tensors, types)
    return [(x if x.type == t else x.graph.emit(ops.Rebind(t.shape), x)).value for x, t in pairs]


def _check_alike(these: Sequence[Tensor], those: Sequence[Tensor], what: str) -> None:
    if len(these) != len(those):
        raise ModelError(f"{what} have {len(these)} and {len(those)} values")
    for a, b in zip(these, those):
        if a.dtype != b.dtype:
            raise ModelError(f"{what} must agree in type, got {a.type} and {b.type}")
        if a.rank != b.rank:
            raise UnsupportedError(f"{what} must agree in rank, got {a.type} and {b.type}")


def _covering(a: Tensor, b: Tensor, own: frozenset[Dim] = frozenset()) -> TensorType:
    """The type of `a`, with a symbol wherever `b` differs, unless it is among `own` already."""
    sizes = zip(a.shape, b.shape)
    shape = tuple(x if x == y or x in own else a.graph.fresh_symbol("size") for x, y in sizes)
    return TensorType(shape, a.dtype)


def branch(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """The results of one side. If the condition is known, only that side is traced."""
    graph, truth = condition.graph, _truth(_as_flag(condition))
    if truth == 0 or dims.is_nonnegative(truth - 1):
        return list(otherwise() if truth == 0 else then())
    blocks, sides = [graph.new_block(), graph.new_block()], []
    for block, side in zip(blocks, (then, otherwise)):
        with graph.inside(block):
            sides.append(list(side()))
    _check_alike(sides[0], sides[1], "the two branches")
    types = list(map(_covering, *sides))
    for block, results in zip(blocks, sides):
        with graph.inside(block):
            graph.end_block("scf.yield", _rebound(results, types))
    return graph.add_control_flow("scf.if", [_holds(graph, truth)], types, blocks)


@dataclass(frozen=True)
class Iteration:
    """What a loop's body gives: the next carries, values to collect, and whether to go on."""

    carries: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    condition: Tensor | None = None


def loop(
    body: Callable[[Dim, list[Tensor]], Iteration],
    carries: Sequence[Tensor],
    count: Dim | None = None,
    condition: Tensor | None = None,
    graph: Graph | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `body(turn, carries)` at most `count` times, while `condition` and then its own hold.

    Gives the last carries, and the stacked values of all turns along a new first axis. The body is
    traced again for as long as it changes a size that was taken to be fixed. `graph` is needed
    where there are neither carries nor a condition.
    """
    graph = graph or [*carries, *filter(None, [condition])][0].graph
    types, own = [carry.type for carry in carries], frozenset[Dim]()
    while True:
        attempt = _Loop(graph, carries, types)
        with graph.inside(attempt.block, attempt.turn):
            given = body(attempt.turn, list(attempt.arguments))
        _check_alike(carries, given.carries, "a loop's first and next values")
        wider = [_covering(a, b, own) for a, b in zip(attempt.arguments, given.carries)]
        if wider == types:
            return attempt.finish(given, count, condition)
        # Not erased, since the caller may remember its tensors. It is dead, and `dce` takes it.
        attempt.finish(Iteration(attempt.arguments), 0, None)
        own |= {
            new for a, b in zip(wider, types) for new, old in zip(a.shape, b.shape) if new != old
        }
        types = wider


class _Loop:
    """An `scf.while` whose body is being traced."""

    def __init__(self, graph: Graph, first: Sequence[Tensor], types: Sequence[TensorType]) -> None:
        self.graph, self.block = graph, graph.new_block()
        pairs = zip(types, first)
        changing = {new for t, x in pairs for new, old in zip(t.shape, x.shape) if new != old}
        #: The symbols that are the same in every turn.
        self.steady = {*graph.labels, *graph.data_dependent_symbols} - changing
        self.turn: Symbol = graph.fresh_symbol("turn")
        self.first: list[Tensor] = []
        self.arguments: list[Tensor] = []
        for value, type in zip(first, types):
            self._carry(value, type)

    def _carry(self, first: Tensor, type: TensorType) -> Tensor:
        self.first.append(first)
        self.arguments.append(self.graph.add_argument(self.block, type))
        return self.arguments[-1]

    def finish(
        self, given: Iteration, count: Dim | None, condition: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        graph, carried = self.graph, len(given.carries)
        flag = graph.constant([1], INT64) if condition is None else _as_flag(condition)
        with graph.inside(self.block):
            again = None if given.condition is None else _as_flag(given.condition)
        if again is not None and _known_integers(again) == (1,):
            again = None
        if again is None:
            if count is None:
                raise ModelError("a loop has neither a count nor a condition that can end it")
            count = dims.maximum(count, 0) * _truth(flag)
        exactly = count if again is None else None
        following = [*given.carries, *(self._stack(value, exactly) for value in given.stacked)]
        if again is not None:
            self._carry(flag, flag.type)
            following.append(again)
        types = [argument.type for argument in self.arguments]
        with graph.inside(self.block):
            graph.end_block("scf.yield", _rebound(following, types))
        with graph.inside(test := graph.new_block()):
            arguments = [graph.add_argument(test, type) for type in types]
            going = 1 if again is None else _truth(arguments[-1])
            going *= 1 if count is None else dims.is_negative(self.turn - count)
            graph.end_block("scf.condition", [_holds(graph, going), *(a.value for a in arguments)])
        first = _rebound(self.first, types)
        turn = {"tj.iteration": graph.codec.encode_dims((self.turn,))}
        results = graph.add_control_flow("scf.while", first, types, [test, self.block], turn)
        return results[:carried], results[carried : carried + len(given.stacked)]

    def _stack(self, value: Tensor, count: Dim | None) -> Tensor:
        """Add a carry that collects `value`, and give its next value."""
        graph = self.graph
        steady = [dims.variables(size) <= self.steady for size in value.shape]
        if count is not None and all(steady):
            blank = fn.full(graph, (count, *value.shape), 0, value.dtype)
            rows = self._carry(blank, blank.type)
            with graph.inside(self.block):
                matrix, row = rows.reshape((count, value.size)), value.reshape((1, value.size))
                place = fn.sizes(graph, [self.turn])
                return graph.emit(ops.Scatter("set"), matrix, place, row).reshape(rows.shape)
        # Its length, or the size of its rows, shows only on the way.
        sizes = list(zip((False, *steady), (0, *value.shape)))
        empty = fn.full(graph, [size if known else 0 for known, size in sizes], 0, value.dtype)
        shape: Shape = tuple(size if known else graph.fresh_symbol("size") for known, size in sizes)
        rows = self._carry(empty, TensorType(shape, value.dtype))
        with graph.inside(self.block):
            for earlier, size in zip(shape[1:], value.shape):
                graph.require((earlier - size) * shape[0], "a loop's turns differ in their shapes")
            earlier_rows = (shape[0], *value.shape)
            rows = rows.view(earlier_rows, indexing.identity(earlier_rows))
            return fn.concat([rows, value.unsqueeze(0)], 0)
