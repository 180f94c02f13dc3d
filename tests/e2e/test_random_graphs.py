"""Random graphs of views, arithmetic and anchors: each pass, and the code, against the interpreter.

The values are small whole numbers in float64, so that every order of evaluation is exact.
"""

import random

import numpy as np
import pytest

from tenjit.dialect import dims
from tenjit.dialect import functions as fn
from tenjit.dialect.interpreter import interpret
from tests.e2e.harness import CPUS, GPU, compile_graph, cpu, trace


def fitting(rng, values, x):
    """Some earlier value, viewed so that it broadcasts against `x`."""
    for y in rng.sample(values, len(values)):
        if y.size == x.size and (y.shape != x.shape or rng.random() < 0.7):
            return y.reshape(x.shape)
        if y.rank == x.rank and all(a in (1, b) for a, b in zip(y.shape, x.shape)):
            return y
    return x.slice(-1, None, None, -1)


def step(rng, values):
    x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
    axis, other = rng.randrange(x.rank), fitting(rng, values, x)
    moves = {
        "add": lambda: x + other,
        "sub": lambda: other - x,
        "max": lambda: fn.maximum(x, other),
        "scale": lambda: x * rng.choice([-1, 2]) + rng.choice([0, 1]),
        "select": lambda: fn.where(x < other, other, 1),
        "costly": lambda: fn.rem(x, 7),
        "transpose": lambda: x.transpose(rng.sample(range(x.rank), x.rank)),
        "regroup": lambda: x.reshape(rng.sample(x.shape, x.rank)),
        "merge": lambda: x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))),
        "slice": lambda: x.slice(axis, rng.choice([None, 1]), None, rng.choice([1, 2, -1])),
        "reduce": lambda: fn.reduce(
            x, "sum", rng.sample(range(x.rank), rng.randint(1, x.rank)), True
        ),
        "centre": lambda: x - fn.reduce(x, "sum", [axis], keepdims=True),
        "scan": lambda: fn.scan(x, "max", axis),
        "concat": lambda: fn.concat([x, other.broadcast_to(x.shape)], axis),
        "gather": lambda: fn.take(x, -1 - fn.iota(x.graph, x.shape[axis] // 2), axis),
        "matmul": lambda: fn.rem(fn.matmul(x, other.broadcast_to(x.shape).move_axis(-1, -2)), 64),
    }
    result = moves[rng.choice(list(moves))]()
    return result if dims.estimate(result.size) < 10**7 else x


def check(seed, on_gpu=False):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 8, 9, 16, 19]) for _ in range(rng.randint(2, 3))]
    declared = [f"n{axis}" if rng.random() < 0.3 else size for axis, size in enumerate(shape)]

    def program(*values):
        values = list(values)
        for _ in range(rng.randint(2, 12)):
            values.append(step(rng, values))
        return [values[-1], *rng.sample(values, rng.randint(0, 2))]

    graph = trace(program, *[(declared, np.float64)] * 2)
    shapes = [shape, [rng.choice([0, 1, 1, 5]) if isinstance(n, str) else n for n in declared]]
    calls = [
        list(np.random.default_rng(seed).integers(-4, 5, (2, *s)).astype(float)) for s in shapes
    ]
    expected = [interpret(graph, inputs) for inputs in calls]

    def compare(run, stage):
        for inputs, outputs in zip(calls, expected):
            for got, want in zip(run(inputs), outputs, strict=True):
                np.testing.assert_array_equal(got, want, f"seed {seed}, {stage}", strict=True)

    def after_pass(name):
        compare(lambda inputs: interpret(graph, inputs), f"after {name}")

    target = GPU if on_gpu else cpu(rng.choice(CPUS))
    compare(compile_graph(graph, target, after_pass=after_pass).execute, "compiled")


@pytest.mark.parametrize("batch", range(6))
def test_random_graphs(batch):
    for seed in range(batch * 20, batch * 20 + 20):
        check(seed, on_gpu=seed % 4 == 0)
