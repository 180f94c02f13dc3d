"""The oracle: it runs a case's steps in NumPy, and bounds the error of each result."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tests.fuzz import bounds, philox
from tests.fuzz.bounds import Approx, Undecided
from tests.fuzz.cases import LETTERS, Block
from tests.fuzz.extensions import IN_NUMPY


@contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


@lru_cache(maxsize=4096)
def _function(text, count, is_statement):
    body = f"a = a.copy(); {text}; return a" if is_statement else f"return {text}"
    exec(f"def step({', '.join(LETTERS[:count])}): {body}", scope := dict(IN_NUMPY))
    return scope["step"]


@lru_cache(maxsize=256)
def _rule(text):
    return eval(text, vars(bounds))


def _operand(operand, scope):
    return scope[operand] if isinstance(operand, str) else Approx.exactly(operand)


def evaluate(step, scope):
    """The result of `step`; for a statement, the new content of what it updates."""
    if isinstance(step, Block):
        return _evaluate_block(step, scope)
    function = _function(step.text, len(step.used), not step.name)
    value, bound = _rule(step.rule)(function, *(_operand(x, scope) for x in step.used))
    if step.rule == "viewed":
        return Approx(value, bound)
    bound = np.array(np.broadcast_to(bound, value.shape), order="C")
    bound[np.isnan(bound)] = np.inf
    return Approx(value, bound)


def _evaluate_block(block, scope):
    count, inner = _operand(block.count, scope), dict(scope)
    if not count.is_exact:
        raise Undecided
    outer = philox.iterations
    for iteration in range(int(count.value)):
        philox.iterations = outer if np.asarray(count.value).dtype == bool else [*outer, iteration]
        try:
            for step in map(_as_term, block.steps) if count.value > 1 else block.steps:
                record(step, evaluate(step, inner), inner)
        finally:
            philox.iterations = outer
        old, new = (np.size(inner[name].value) for name in (block.carry, block.steps[-1].name))
        # The next iteration may grow as much again, and take all memory before a draft can object.
        if iteration + 1 < count.value and new > old and new * new > max(old, 1) << 22:
            raise OverflowError("the loop's carry grows too fast")
        inner[block.carry] = inner[block.steps[-1].name]
    return Approx(*(np.array(part, order="C") for part in inner[block.carry]))


def _as_term(step):
    """The additions of a loop may become one sum, in another order."""
    is_addition = getattr(step, "text", "") in ("a + b", "a - b", "b - a")
    return replace(step, rule="accumulated") if is_addition and step.name else step


def record(step, result, scope):
    if step.name:
        scope[step.name] = result
    else:
        for old, new in zip(scope[step.operands[0]], result):
            old[...] = new


def add_input(input, call, scope):
    scope[input.name] = scope.get(input.layout) or Approx.exactly(input.array(call, {}))


def expected(case, call):
    """The function's results by name, and then its arguments as it leaves them."""
    scope = {}
    for input in case.inputs:
        add_input(input, call, scope)
    for step in case.steps:
        record(step, evaluate(step, scope), scope)
    return [(name, scope[name]) for name in (*case.outputs, *(x.name for x in case.arguments))]


def complaint(got, want):
    """A message if the array `got` is outside the bounds of `want`, and otherwise None."""
    got, value = np.asarray(got), np.asarray(want.value)
    if (got.dtype, got.shape) != (value.dtype, value.shape):
        return f"is {got.dtype}{list(got.shape)}, not {value.dtype}{list(value.shape)}"
    if got.tobytes() == value.tobytes():
        return None
    wrong = bounds.distance(got, value) > want.bound
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"is wrong in {wrong.sum()} of {wrong.size} elements: at {list(at)} it is {got[at]!r},"
        f" not {value[at]!r} ± {want.bound[at]:.3g}"
    )
