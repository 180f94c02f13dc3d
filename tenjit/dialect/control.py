"""Tracing of branches, loops, and sizes that depend on the data.

A condition is always a symbolic integer. One that comes from data is first bound to a symbol.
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

#: Beyond so many repeated calls, or so many symbols, a new symbol replaces a size's formula. That
#: is a last resort, as binding a symbol ends a segment and hides the formula from the simplifier.
_MAX_REPEATS = 200
_MAX_SYMBOLS = 64


def seed(graph: Graph, counted: bool = False) -> Tensor:
    """The call's random seed as an int64 scalar or, if `counted`, the call's number."""
    return graph.emit(ops.Seed(graph.call_number if counted else graph.seed, counted))


def bind_sizes(x: Tensor, message: str) -> tuple[Dim, ...]:
    """The elements of `x` as symbolic sizes. A negative one fails the call with `message`."""
    if (static := _static_integers(x)) is None:
        return _bind(x, message)
    for size in static:
        x.graph.require_at_most(0, size, message)
    return static


def bind_integers(x: Tensor) -> tuple[Dim, ...]:
    """The elements of `x` as symbolic integers. Data-dependent ones are clamped to ±`MAX_SIZE`."""
    if (static := _static_integers(x)) is not None:
        return static
    flat = fn.minimum(fn.maximum(x.astype(INT64), -MAX_SIZE), MAX_SIZE).reshape((x.size,))
    parts = _bind(fn.maximum(fn.concat([flat, -flat], 0), 0), "")
    return tuple(above - below for above, below in zip(parts, parts[len(parts) // 2 :]))


def bind_index(index: Tensor, extent: Dim) -> Dim:
    """One integer as a position in `range(extent)`. Negatives wrap; a bad one fails the call."""
    return _bind(fn.check_index(index, extent), "", "index", extent)[0]


def check(condition: Tensor, message: str) -> None:
    """Fail the call with `message` if it gets here and `condition` is false."""
    if (zero := 1 - _as_size(_as_flag(condition))) != 0:
        condition.graph.create(ops.Require(zero, message, asserted=True), ())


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
    if (count := len(dims.variables(size))) <= _MAX_SYMBOLS:
        return False
    before = max((len(dims.variables(*operand.shape)) for operand in operands), default=0)
    return _MAX_SYMBOLS // 2 <= before < count


def _is_repetitive(size: Dim) -> bool:
    calls = list(dims.calls(size))
    return len(calls) - len(set(calls)) > _MAX_REPEATS


def _static_integers(x: Tensor) -> tuple[Dim, ...] | None:
    """The elements of `x`, or None if they are data-dependent."""
    if x.dtype not in (BOOL, *INTEGERS):
        raise ModelError(f"sizes must be integers, got {x.type}")
    if not isinstance(x.size, int):
        raise UnsupportedError(f"the number of sizes must be fixed, got {x.type}")
    if (static := static_value(x)) is None:
        return None if x.size else ()
    return tuple(n if isinstance(n, dims.Expr) else int(n) for n in static.ravel().tolist())


def _bind(x: Tensor, message: str, hint: str = "size", extent: Dim | None = None) -> Shape:
    symbols = tuple(x.graph.fresh_symbol(hint, extent) for _ in range(dims.estimate(x.size)))
    x.graph.create(ops.Bind(symbols, message), [x.reshape((x.size,)).astype(INT64).value])
    return symbols


def _as_flag(condition: Tensor) -> Tensor:
    """A condition as an int64 vector of one 0 or 1."""
    if condition.dtype != BOOL:
        raise ModelError(f"a condition must be a bool, got {condition.type}")
    condition.graph.require(condition.size - 1, f"a condition is one bool, got {condition.type}")
    return condition.view((1,), (0,) * condition.rank).astype(INT64)


def _as_size(flag: Tensor) -> Dim:
    return (_static_integers(flag) or _bind(flag, "", "condition", 2))[0]


def _holds(graph: Graph, nonzero: Dim) -> ir.Value:
    i1 = ir.IntegerType.get_signless(1, graph.context)
    return graph.create(ops.Holds(nonzero), [], i1).result


def _rebound(tensors: Sequence[Tensor], types: Sequence[TensorType]) -> list[ir.Value]:
    """The values of `tensors`, through a `tj.rebind` where that is needed to give them `types`."""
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


def _join(a: Tensor, b: Tensor, varying: frozenset[Dim] = frozenset()) -> TensorType:
    """A type for both `a` and `b`: that of `a`, with a new symbol for each size that differs.

    A size of `a` that is among `varying` is such a symbol already, and stays.
    """
    sizes = zip(a.shape, b.shape)
    shape = tuple(x if x == y or x in varying else a.graph.fresh_symbol("size") for x, y in sizes)
    return TensorType(shape, a.dtype)


def branch(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """Trace an `scf.if` and return its results. With a static condition, trace only one side."""
    graph, truth = condition.graph, _as_size(_as_flag(condition))
    if truth == 0 or dims.is_nonnegative(truth - 1):
        return list(otherwise() if truth == 0 else then())
    blocks, sides = [graph.new_block(), graph.new_block()], []
    for block, side in zip(blocks, (then, otherwise)):
        with graph.inside(block):
            sides.append(list(side()))
    _check_alike(sides[0], sides[1], "the two branches")
    return _finish_branch(graph, truth, blocks, sides, list(map(_join, *sides)))


def finish_branch(
    condition: Tensor,
    blocks: Sequence[ir.Block],
    sides: Sequence[Sequence[Tensor]],
    types: Sequence[TensorType],
) -> list[Tensor]:
    """`branch`, for a caller that has traced the two blocks, which are to yield `sides`."""
    return _finish_branch(condition.graph, _as_size(_as_flag(condition)), blocks, sides, types)


def _finish_branch(
    graph: Graph,
    truth: Dim,
    blocks: Sequence[ir.Block],
    sides: Sequence[Sequence[Tensor]],
    types: Sequence[TensorType],
) -> list[Tensor]:
    for block, results in zip(blocks, sides):
        with graph.inside(block):
            graph.end_block("scf.yield", _rebound(results, types))
    return graph.add_control_flow("scf.if", [_holds(graph, truth)], types, blocks)


@dataclass(frozen=True)
class Iteration:
    """What a loop's body returns: the next carries, values to stack, and whether to go on."""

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
    """Trace an `scf.while` that runs `body(iteration, carries)`, like JAX's `scan`.

    It runs at most `count` times, and not at all if that is negative. The iteration is then a
    symbol that knows `count` for its extent. `condition` decides on the first iteration, and the
    body's own condition on each later one. Returns the last carries, and the stacked values of all
    iterations along a new first axis.

    If the body changes a size of a carry, that size becomes a symbol and the body is traced again.
    `graph` is needed only where there are neither carries nor a condition.
    """
    graph = graph or [*carries, *filter(None, [condition])][0].graph
    types, varying = [carry.type for carry in carries], frozenset[Dim]()
    while True:
        attempt = Loop(graph, carries, types, count)
        with graph.inside(attempt.block, attempt.iteration):
            result = body(attempt.iteration, list(attempt.arguments))
        _check_alike(carries, result.carries, "a loop's first and next values")
        wider = [_join(a, b, varying) for a, b in zip(attempt.arguments, result.carries)]
        if wider == types:
            return attempt.finish(result, condition)
        # This attempt is left for `dce` to erase, since the caller may still hold its tensors.
        attempt.finish(Iteration(attempt.arguments), graph.constant(False))
        varying |= _changed_sizes(types, wider)
        types = wider


def range_length(graph: Graph, start: Dim, stop: Dim, step: Dim = 1) -> Dim:
    """`len(range(start, stop, step))`, except that it may be negative where that is 0."""
    graph.require(dims.is_negative(-step) + dims.is_negative(step) - 1, "a range's step is zero")
    sign = 1 - 2 * dims.is_negative(step)
    return dims.ceildiv((stop - start) * sign, dims.maximum(step, -step))


def for_range(
    graph: Graph,
    bounds: tuple[Dim, Dim, Dim],
    body: Callable[[Dim, list[Tensor]], Iteration | Sequence[Tensor]],
    carries: Sequence[Tensor],
) -> list[Tensor]:
    """Trace `for i in range(*bounds): carries = body(i, carries)`, and return the last carries.

    A body that may `break` returns an `Iteration` with a condition.
    """
    start, stop, step = bounds

    def iterate(counter: Dim, values: list[Tensor]) -> Iteration:
        result = body(start + counter * step, values)
        return result if isinstance(result, Iteration) else Iteration(result)

    return loop(iterate, carries, range_length(graph, start, stop, step), graph=graph)[0]


def while_loop(
    condition: Callable[[list[Tensor]], Tensor],
    body: Callable[[list[Tensor]], Sequence[Tensor]],
    carries: Sequence[Tensor],
) -> list[Tensor]:
    """Trace `while condition(carries): carries = body(carries)`, and return the last carries.

    The condition is traced twice: before the loop, and at the end of its body.
    """

    def iterate(_: Dim, values: list[Tensor]) -> Iteration:
        values = list(body(values))
        return Iteration(values, condition=condition(values))

    return loop(iterate, carries, condition=condition(list(carries)))[0]


def _changed_sizes(before: Sequence[TensorType], after: Sequence[TensorType]) -> set[Dim]:
    pairs = zip(before, after)
    return {new for a, b in pairs for old, new in zip(a.shape, b.shape) if new != old}


def _unclamped(count: Dim) -> Dim:
    """`n` for `max(n, 0)`. Inside a loop the two are equal, and more can be proved of the first."""
    is_clamp = isinstance(count, dims.Call) and count.function == "max" and 0 in count.args
    return dims.maximum(*(n for n in count.args if n != 0)) if is_clamp else count  # type: ignore[union-attr]


class Loop:
    """An `scf.while` whose body is being traced."""

    def __init__(
        self, graph: Graph, first: Sequence[Tensor], types: Sequence[TensorType], count: Dim | None
    ) -> None:
        self.graph, self.block, self.count = graph, graph.new_block(), count
        changing = _changed_sizes([x.type for x in first], types)
        #: The symbols that are loop-invariant.
        self.invariant = {*graph.labels, *graph.data_dependent_symbols} - changing
        # A counter in an empty range would prove anything, so such a loop's has no extent.
        self.is_empty = count is not None and dims.is_nonnegative(-count)
        extent = None if count is None or self.is_empty else _unclamped(count)
        self.iteration: Symbol = graph.fresh_symbol("iteration", extent)
        self.first: list[Tensor] = []
        self.arguments: list[Tensor] = []
        for value, type in zip(first, types):
            self.carry(value, type)

    def carry(self, first: Tensor, type: TensorType) -> Tensor:
        """Add a carry, and return the body's argument for it."""
        self.first.append(first)
        self.arguments.append(self.graph.add_argument(self.block, type))
        return self.arguments[-1]

    def finish(
        self, result: Iteration, condition: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Build the `scf.while`, now that the body has returned `result`."""
        graph, carried = self.graph, len(result.carries)
        flag = graph.constant([1], INT64) if condition is None else _as_flag(condition)
        with graph.inside(self.block):
            next_flag = None if result.condition is None else _as_flag(result.condition)
        if next_flag is not None and _static_integers(next_flag) == (1,):
            next_flag = None
        continues: Dim = 0 if self.is_empty else 1
        trip_count = None
        if next_flag is None:
            continues *= _as_size(flag)
            if self.count is None and continues != 0:
                raise ModelError("a loop has neither a count nor a condition that can end it")
            trip_count = dims.maximum(self.count or 0, 0) * continues
        yielded = [*result.carries, *(self._stack(value, trip_count) for value in result.stacked)]
        if next_flag is not None:
            self.carry(flag, flag.type)
            yielded.append(next_flag)
        types = [argument.type for argument in self.arguments]
        with graph.inside(self.block):
            graph.end_block("scf.yield", _rebound(yielded, types))
        with graph.inside(test := graph.new_block()):
            arguments = [graph.add_argument(test, type) for type in types]
            continues *= 1 if next_flag is None else _as_size(arguments[-1])
            values = [argument.value for argument in arguments]
            graph.end_block("scf.condition", [_holds(graph, continues), *values])
        first = _rebound(self.first, types)
        counter = {"tj.iteration": graph.codec.encode_declarations((self.iteration,))}
        results = graph.add_control_flow("scf.while", first, types, [test, self.block], counter)
        return results[:carried], results[carried : carried + len(result.stacked)]

    def _stack(self, value: Tensor, count: Dim | None) -> Tensor:
        """Add a carry that stacks `value`, and return that carry's next value."""
        graph = self.graph
        invariant = [dims.variables(size) <= self.invariant for size in value.shape]
        if count is not None and all(invariant):
            blank = fn.full(graph, (count, *value.shape), 0, value.dtype)
            rows = self.carry(blank, blank.type)
            with graph.inside(self.block):
                matrix, row = rows.reshape((count, value.size)), value.reshape((1, value.size))
                index = fn.sizes(graph, [self.iteration])
                return graph.emit(ops.Scatter("set"), matrix, index, row).reshape(rows.shape)
        # The number or the shape of the rows is not known beforehand, so the stack has to grow.
        sizes = list(zip((False, *invariant), (0, *value.shape)))
        empty = fn.full(graph, [size if fixed else 0 for fixed, size in sizes], 0, value.dtype)
        shape: Shape = tuple(size if fixed else graph.fresh_symbol("size") for fixed, size in sizes)
        rows = self.carry(empty, TensorType(shape, value.dtype))
        with graph.inside(self.block):
            message = "a loop's iterations differ in their shapes"
            for earlier, size in zip(shape[1:], value.shape):
                graph.require((earlier - size) * shape[0], message)
            earlier_rows = (shape[0], *value.shape)
            rows = rows.view(earlier_rows, indexing.identity(earlier_rows))
            return fn.concat([rows, value.unsqueeze(0)], 0)
