"""The stand-ins for the builtins that branch or loop: `min`, `max`, `any`, `all` and `sum`."""

import operator
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from types import CellType, CodeType
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims
from tenjit.frontends.numpy import intervals
from tenjit.frontends.numpy.context import ACTIVE
from tenjit.frontends.numpy.scalars import is_run_time
from tenjit.frontends.numpy.tracers import Form, SymInt, Tracer, as_dim, call
from tenjit.jit.numpy.flow import iterables
from tenjit.jit.numpy.flow.branches import branch, condition, truth
from tenjit.jit.numpy.flow.liveness import Live, LoopLive, Names
from tenjit.jit.numpy.flow.loops import Loop, Site
from tenjit.jit.numpy.flow.merging import number_type
from tenjit.jit.numpy.flow.variables import Jump, Variables

#: The `sum` of a shorter array is unrolled, and so adds in Python's order.
_SHORT = 16


def as_bool(value: Any = False) -> Any:
    known = condition(value)
    return Tracer.owning(known, Form.PYTHON) if isinstance(known, Tensor) else known


def _is_vector(value: Any) -> bool:
    return issubclass(type(value), Tracer) and is_run_time(value) and value.ndim == 1


def _extreme(builtin: Any, /, *args: Any, **options: Any) -> Any:
    """`min` or `max`, which keep the earlier of two values unless the later is better."""
    if not args or options.keys() - {"key", "default"} or (args[1:] and "default" in options):
        return builtin(*args, **options)
    if len(args) == 1 and _is_vector(x := args[0]) and x.dtype.kind != "c" and not options:
        is_float = x.dtype.kind not in "biu"
        best = call(getattr(np, "nan" * is_float + builtin.__name__), x)
        return call(np.where, np.isnan(x[0]), x[0], best)[()] if is_float else best
    key, pairs = options.get("key"), list[tuple[Any, Any]]()
    for item in args if args[1:] else args[0]:
        pair = item, key(item) if key else item
        pairs = [_better(builtin, pairs[0], pair, key) if pairs else pair]
    return pairs[0][0] if pairs else builtin((), **options)


def _better(builtin: Any, old: tuple[Any, Any], new: tuple[Any, Any], key: Any) -> tuple[Any, Any]:
    values, kind = (old[0], new[0]), number_type(old[0])
    if not key and any(map(is_run_time, values)) and kind and number_type(new[0]) is kind:
        if all(type(x) in (int, SymInt) for x in values):
            return (
                SymInt.of((dims.minimum if builtin is min else dims.maximum)(*map(as_dim, values))),
            ) * 2
        bounds: list[Any] = [*map(intervals.of, values)]
        if np.dtype(kind).kind in "iu" and all(
            intervals.is_within(x, intervals.WIDEST) for x in bounds if kind is int
        ):
            best = call(np.minimum if builtin is min else np.maximum, *values)
            if kind is int:
                best = Tracer(best.memory, Form.PYTHON)
                best.memory.storage.bounds = tuple(map(builtin, *bounds))
            return best, best
    is_better = (operator.lt if builtin is min else operator.gt)(new[1], old[1])
    if key:
        return branch(is_better, lambda: new, lambda: old, roots=[old, new])
    return (branch(is_better, lambda: new[0], lambda: old[0], roots=values),) * 2


def _quantifier(builtin: Any, iterable: Any, /) -> Any:
    """`any` or `all`. The items of a generator are computed only up to one that decides."""
    if _is_vector(iterable):
        return as_bool(call(np.any if builtin is any else np.all, iterable))
    if type(iterable) in (list, tuple) and any(map(is_run_time, iterable)):
        return as_bool(
            reduce(operator.or_ if builtin is any else operator.and_, map(truth, iterable))
        )
    return builtin(iterable)


def _sum(iterable: Any, /, start: Any = 0) -> Any:
    is_array = issubclass(type(iterable), Tracer) and is_run_time(iterable) and iterable.ndim
    if not is_array or (type(length := iterable.shape[0]) is int and length <= _SHORT):
        return sum(iterable, start)
    dtype = (start + iterable[:0]).dtype
    return branch(
        iterable.shape[0] > 0, lambda: start + iterable.sum(0, dtype), lambda: start, roots=[start]
    )


def fold(function: Any, iterable: Any, element: Any, test: Any, *rest: Any) -> Any:
    """`function(element(x) for x in iterable if test(x))`, as a loop if it is one of `BUILTINS`."""
    builtin: Any = next((real for real, ours in BUILTINS.items() if ours is function), None)
    is_extreme = builtin in (min, max)
    items: Any = ACTIVE.get() and iterables.indexed(iterable)
    if builtin in (any, all) and iterables.is_private(iterable):
        items = items or iterable
    elif not (builtin and items) or (is_extreme and test):
        items = None
    if items is None or len(rest) > (builtin is sum):
        return function((element(x) for x in iterable if not test or test(x)), *rest)
    variables, total = Variables(), CellType((*rest, 0)[0] if builtin is sum else builtin is all)
    roots = [total, element, test]

    def decide() -> None:
        total.cell_contents, variables.jump = builtin is any, Jump.BREAK

    def add(item: Any) -> None:
        value = element(item)
        if builtin in (any, all):
            sides = (decide, _nothing) if builtin is any else (_nothing, decide)
            branch(value, *sides, roots, variables)
        else:
            total.cell_contents = (function if is_extreme else operator.add)(
                total.cell_contents, value
            )

    def body(item: Any) -> None:
        branch(not test or test(item), lambda: add(item), _nothing, [*roots, item], variables)

    def from_first() -> None:
        total.cell_contents = element(items.item(0))
        Loop(variables, site, body, roots=roots).run(None, items.rest())

    site = _site_of(element.__code__)
    if is_extreme:
        branch(SymInt.of(items.length) > 0, from_first, lambda: builtin(()), roots, variables)
    else:
        Loop(variables, site, body, roots=roots).run(None, items)
    return total.cell_contents


def _nothing() -> None:
    pass


@lru_cache(maxsize=1 << 8)
def _site_of(_: CodeType) -> Site:
    none: Names = frozenset()
    return Site(LoopLive(Live(none), none, none), False, False, none, none)


BUILTINS: dict[Any, Callable[..., Any]] = {
    **{builtin: partial(_extreme, builtin) for builtin in (min, max)},
    **{builtin: partial(_quantifier, builtin) for builtin in (any, all)},
    sum: _sum,
}
