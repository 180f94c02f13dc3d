"""Loops and conditions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tenjit.codegen.builder.state import create, current
from tenjit.codegen.builder.values import Value, number, select, variable
from tenjit.dialect.dims import Dim


@dataclass
class Step:
    """One turn of a loop. `carry` holds values or pointers: assign it to pass them to the next
    turn, and read it after the loop for the results."""

    index: Dim = 0
    carry: list[Any] = field(default_factory=list)


def _rebound(models: Sequence[Any], values: Any) -> list[Any]:
    return [replace(model, ssa=ssa) for model, ssa in zip(models, values)]


@contextmanager
def loop(
    start: Dim, stop: Dim, carry: Sequence[Any] = (), extent: Dim | None = None
) -> Iterator[Step]:
    """Count from `start`, which is not negative, up to `stop`.

    `extent`, if given, is a bound on `stop` that says more to the index arithmetic.
    """
    if stop - start == 1:
        yield Step(start, list(carry))
        return
    bounds = [number(bound).ssa for bound in (start, stop, 1)]
    types = [item.ssa.type for item in carry]
    operation = create("scf.for", types, [*bounds, *(item.ssa for item in carry)], regions=1)
    body = operation.regions[0].blocks.append(bounds[0].type, *types)
    counter, *carried = body.arguments
    with current.get().inside(operation, body):
        index = variable(replace(number(0), ssa=counter), stop if extent is None else extent)
        step = Step(index, _rebound(carry, carried))
        yield step
        create("scf.yield", [], [item.ssa for item in step.carry])
    step.carry = _rebound(carry, operation.results)


@contextmanager
def loop_while(condition: Callable[..., Value], carry: Sequence[Any] = ()) -> Iterator[Step]:
    """Repeat for as long as `condition(*carry)` holds."""
    types = [item.ssa.type for item in carry]
    operation = create("scf.while", types, [item.ssa for item in carry], regions=2)
    test, body = (region.blocks.append(*types) for region in operation.regions)
    with current.get().inside(operation, test):
        again = condition(*_rebound(carry, test.arguments))
        create("scf.condition", [], [again.ssa, *test.arguments])
    with current.get().inside(operation, body):
        step = Step(carry=_rebound(carry, body.arguments))
        yield step
        create("scf.yield", [], [item.ssa for item in step.carry])
    step.carry = _rebound(carry, operation.results)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    operation = create("scf.if", [], [condition.ssa], regions=2)
    with current.get().inside(operation, operation.regions[0].blocks.append()):
        yield
        create("scf.yield", [], [])


def both_ways(flag: Dim) -> Iterator[bool]:
    """Opens a branch for each value that `flag`, which is 0 or 1, can have."""
    if isinstance(flag, int):
        yield bool(flag)
        return
    for value in False, True:
        with when(number(flag).eq(int(value))):
            yield value


def share_out(index: Dim, counts: Sequence[Dim]) -> Iterator[Dim]:
    """Ranges of these lengths lie in a row. Opens a branch for each, with `index` within it."""
    rest = number(index)
    for count in counts:
        with when(inside := rest < count):
            yield variable(rest, count)
        # A plain difference would have LLVM study the whole chain again for each loop.
        rest = select(inside, 1 << 62, rest - count)


def choose(
    condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value], like: Value
) -> Value:
    """Run one branch. Both give a value with the type and lanes of `like`."""
    operation = create("scf.if", [like.type], [condition.ssa], regions=2)
    for region, branch in zip(operation.regions, (then, otherwise)):
        with current.get().inside(operation, region.blocks.append()):
            create("scf.yield", [], [branch().spread(like.lanes).ssa])
    return replace(like, ssa=operation.result)
