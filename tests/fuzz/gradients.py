"""`python -m tests.fuzz.gradients`: the gradients of the fuzzer's programs, against differences.

A case's floats all become float64, and its results are summed with weights. The compiled gradient
must then give that sum's slope in a random direction, wherever NumPy finds the sum smooth.
"""

import random
import re
from collections import Counter
from dataclasses import replace
from typing import Annotated

import numpy as np
import typer

import tenjit
from tests.fuzz import oracle
from tests.fuzz.cases import Case
from tests.fuzz.extensions import IN_DIALECT, IN_NUMPY
from tests.fuzz.search import Bundle

STEP = 1e-6
_LOSS = """
def loss(floats, others):
    given = floats | others
    total = 0.0
    for y in program(*(given[name].copy() for name in NAMES)):
        if y.dtype == np.float64:
            total = total + (y.ravel() * np.cos(np.arange(y.size))).sum()
    return total
"""


def _repeated(count, body, carry, *others):
    for _ in range(int(count)):
        carry = body(carry, *others)
    return carry


def in_float64(case):
    case = Case.read(re.sub(r"bfloat16|float16|float32", "float64", repr(case)))
    smooth = (
        replace(x, elements="spread", layout="constant" if x.layout == "constant" else "rows")
        if x.dtype == "float64"
        else x
        for x in case.inputs
    )
    return replace(case, inputs=tuple(smooth))


def _loss(case, functions):
    scope = functions | {name.upper(): x for name, x in case.arrays(0).items()}
    scope |= {"NAMES": tuple(x.name for x in case.arguments), "float64": np.float64}
    exec(case.source + _LOSS, scope)
    return scope["loss"]


def _slope(case, floats, others, direction):
    """The slope along `direction`, and its error. None at a kink, a jump or a NaN."""
    loss = _loss(case, IN_NUMPY | {"repeated": _repeated})
    try:
        with oracle.quietly():
            below, here, above = (
                loss({name: x + step * direction[name] for name, x in floats.items()}, others)
                for step in (-STEP, 0, STEP)
            )
    except (ValueError, TypeError, IndexError):  # It needed the types that it was drawn with.
        return None
    if not np.isfinite([below, here, above]).all():
        return None
    slope, bend = (above - below) / (2 * STEP), abs(above - 2 * here + below) / STEP
    error = 1e-5 * abs(slope) + 1e-8 * (abs(here) + sum(x.size for x in floats.values()) ** 0.5)
    return (slope, error + bend) if slope and bend < 10 * error else None


def check(case):
    """Raises an `AssertionError`, or says how the case ended."""
    case, rng = in_float64(case), np.random.default_rng(0)
    arrays = case.arrays(0)
    floats = {x.name: arrays[x.name] for x in case.arguments if x.dtype == "float64"}
    others = {x.name: arrays[x.name] for x in case.arguments if x.name not in floats}
    direction = {name: rng.standard_normal(x.shape) for name, x in floats.items()}
    if "Place(" in case.source or not (found := _slope(case, floats, others, direction)):
        return "flat or not smooth"
    symbols = {f"floats.{x.name}": x.symbols for x in case.arguments if x.name in floats}
    symbols |= {f"others.{x.name}": x.symbols for x in case.arguments if x.name in others}
    try:
        function = tenjit.grad(_loss(case, IN_DIALECT))
        gradient = tenjit.compile(function, floats, others, dynamic=symbols, cache=False)
    except tenjit.UnsupportedError as error:
        return f"refused: {str(error).rpartition(': ')[2]}"
    got = sum(np.vdot(x, direction[name]) for name, x in gradient(floats, others).items())
    if not np.isfinite(got):
        return "0 times infinity"
    assert abs(got - found[0]) <= found[1], f"the slope is {found[0]}, not {got}, of\n{case}"
    return "passed"


def check_bundle(seed):
    return Counter(map(check, Bundle(seed, ["host"], ["numpy"], [None]).cases))


def main(
    bundles: Annotated[int, typer.Option(help="Each has about ten programs.")] = 200,
    seed: Annotated[int | None, typer.Option(help="By default a fresh one.")] = None,
):
    print(f"--seed {(seed := random.randrange(10**6) if seed is None else seed)}", flush=True)
    print(dict(sum((check_bundle(f"{seed}.{number}") for number in range(bundles)), Counter())))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
