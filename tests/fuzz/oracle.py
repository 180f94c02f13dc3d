"""Runs a case's steps in NumPy, with their doubts."""

import warnings
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from tests.fuzz import doubts
from tests.fuzz.cases import Block
from tests.fuzz.doubts import Approx, Undecided
from tests.fuzz.extensions import IN_NUMPY


@contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


@lru_cache(maxsize=4096)
def _function(text, count, is_statement):
    body = f"a = a.copy(); {text}; return a" if is_statement else f"return {text}"
    exec(f"def step({', '.join('abc'[:count])}): {body}", scope := dict(IN_NUMPY))
    return scope["step"]


def _operand(operand, scope):
    return scope[operand] if isinstance(operand, str) else Approx.certain(operand)


def evaluate(step, scope):
    """The result of `step`; for a statement, the new content of what it updates."""
    if isinstance(step, Block):
        return _evaluate_block(step, scope)
    function = _function(step.text, len(step.operands), not step.name)
    value, doubt = getattr(doubts, step.rule)(
        function, *(_operand(x, scope) for x in step.operands)
    )
    if step.rule == "viewed":
        return Approx(value, doubt)
    doubt = np.array(np.broadcast_to(doubt, value.shape), order="C")
    doubt[np.isnan(doubt)] = np.inf
    return Approx(value, doubt)


def _evaluate_block(block, scope):
    count, inner = _operand(block.count, scope), dict(scope)
    if not count.is_certain:
        raise Undecided
    for _ in range(int(count.value)):
        for step in block.steps:
            record(step, evaluate(step, inner), inner)
        inner[block.carry] = inner[block.steps[-1].name]
    return Approx(*(np.array(part, order="C") for part in inner[block.carry]))


def record(step, result, scope):
    if step.name:
        scope[step.name] = result
    else:
        for old, new in zip(scope[step.operands[0]], result):
            old[...] = new


def add_input(input, call, scope):
    scope[input.name] = scope.get(input.layout) or Approx.certain(input.array(call, {}))


def expected(case, call):
    """The function's results by name, and then its arguments as it leaves them."""
    scope = {}
    for input in case.inputs:
        add_input(input, call, scope)
    for step in case.steps:
        record(step, evaluate(step, scope), scope)
    return [(name, scope[name]) for name in (*case.outputs, *(x.name for x in case.arguments))]


def complaint(got, want):
    """What is wrong with the array `got`, if anything."""
    got, value = np.asarray(got), np.asarray(want.value)
    if (got.dtype, got.shape) != (value.dtype, value.shape):
        return f"is {got.dtype}{list(got.shape)}, not {value.dtype}{list(value.shape)}"
    if got.tobytes() == value.tobytes():
        return None
    wrong = doubts.distance(got, value) > want.doubt
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"is wrong in {wrong.sum()} of {wrong.size} elements: at {list(at)} it is {got[at]!r},"
        f" not {value[at]!r} ± {want.doubt[at]:.3g}"
    )
