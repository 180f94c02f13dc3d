"""Random nests of loops, branches and updates, compiled and compared with the interpreter.

All values are int64, so that any order of a sum gives the same result.
"""

from random import Random

import numpy as np
import pytest

import tenjit
from tenjit.codegen.host.parallel import ENOUGH_WORK, ParallelLoop
from tenjit.dialect import Graph, control
from tenjit.dialect import functions as fn
from tenjit.dialect.control import Iteration
from tenjit.dialect.interpreter import interpret
from tenjit.target import host
from tests.codegen.test_loops import at, put
from tests.support.harness import GPU, compile_graph, random, trace

RANKS = 2, 2, 1, 1, 0, 0


class Block:
    """Traces random statements on variables of `RANKS`, whose axes all have the size `n`."""

    def __init__(self, seed, n, values, by_rows, counters=(), earlier=()):
        #: Whether an outermost iteration writes only its own row, so that it may be parallel.
        self.by_rows = by_rows
        self.rng, self.n, self.graph = Random(seed), n, values[0].graph
        self.values, self.counters = list(values), list(counters)
        #: Values from before, which must have survived the updates since.
        self.earlier = list(earlier)

    def index(self):
        rng, n = self.rng, self.n
        if not self.counters or rng.random() < 0.1:
            return rng.choice([0, n - 1])
        i = rng.choice([*self.counters, self.counters[-1]])
        return rng.choice([i] * 12 + [n - 1 - i, i - 1, i // 2, (i + 1) % n])

    def key(self, rank, length):
        """An index for each axis, or a slice of `length` for one of them."""
        key = [self.index() for _ in range(rank)]
        if length is not None:
            start = self.rng.choice([0, self.n - length])
            key[self.rng.randrange(rank)] = slice(start, start + length)
        return tuple(key)

    def expression(self, length, depth=2):
        rng, draw = self.rng, self.rng.random()
        if depth and draw < 0.55:
            x, y = (self.expression(rng.choice([length] * 3 + [None]), depth - 1) for _ in "xy")
            return rng.choice([x.__add__, x.__sub__, x.__mul__, lambda y: fn.maximum(x, y)])(y)
        if depth and draw < 0.62 and length is None:
            terms = self.expression(length := self.length(), depth - 1).broadcast_to((length,))
            return fn.reduce(terms, "sum", [0])
        if draw > 0.95:
            return self.values[0].like(self.index())
        x = rng.choice([*self.values, *rng.sample(self.earlier, min(len(self.earlier), 2))])
        if x.rank == 1 and draw > 0.88:
            return fn.take(x, fn.rem(self.expression(length, 0), x.like(self.n)), 0)
        return at(x, *self.key(x.rank, length if x.rank else None))

    def length(self):
        i = self.rng.choice(self.counters or [0])
        return self.rng.choice([self.n, self.n - 1, i, self.n - i])

    def assign(self):
        rng, values = self.rng, self.values
        x = values[number := rng.randrange(len(values))]
        length = self.length() if x.rank and rng.random() < 0.35 else None
        key, value = self.key(x.rank, length), self.expression(length)
        if self.by_rows and self.counters:
            x, key = values[number := 0], (self.counters[0], *self.key(1, length))
        if rng.random() < 0.5:
            value = at(x, *key) + value
        if rng.random() < 0.15:
            self.earlier.append(x)
        values[number] = put(x, key, value) if x.rank else value

    def swap(self):
        first = self.rng.choice([0, 2, 4])
        self.values[first : first + 2] = self.values[first + 1], self.values[first]

    def bind(self):
        index = fn.rem(self.expression(None), self.values[0].like(self.n))
        self.counters.append(control.bind_index(index, self.n))

    def inner(self, seed, values, depth, *counter):
        counters = [*self.counters, *counter]
        return Block(seed, self.n, values, self.by_rows, counters, self.earlier).run(depth - 1)

    def branch(self, depth):
        seeds, condition = (self.rng.random(), self.rng.random()), self.expression(None) > 0
        sides = (lambda seed=seed: self.inner(seed, self.values, depth).values for seed in seeds)
        self.values = control.branch(condition, *sides)

    def loop(self, depth):
        rng, n, i = self.rng, self.n, self.rng.choice(self.counters or [0])
        seed, breaks = rng.random(), rng.random() < 0.1
        bounds = [(0, n, 1), (1, n, 1), (0, i, 1), (i + 1, n, 1), (n - 1, -1, -1), (1, n, 2)]
        bounds += [(0, n + 1, 1)] * (rng.random() < 0.2)

        def body(i, values):
            block = self.inner(seed, values, depth, i)
            return Iteration(block.values, condition=block.expression(None) < 5 if breaks else None)

        self.values = control.for_range(self.graph, rng.choice(bounds), body, self.values)

    def run(self, depth):
        for _ in range(self.rng.choice([1, 1, 1, 2, 3])):
            draw = self.rng.random()
            if depth > 0 and draw < (0.25, 0.5, 0.9)[depth - 1]:
                self.loop(depth)
            elif depth > -2 and draw > 0.8:
                self.branch(depth)
            else:
                self.rng.choice(
                    [self.assign] * 10 + [self.bind] + [self.swap] * (not self.by_rows)
                )()
        return self


def outcome(run, inputs):
    try:
        return [output.tolist() for output in run(inputs)]
    except (tenjit.InputError, IndexError):
        return "refused"


def compare(seed):
    def traced(*values):
        values[0].graph.require_at_most(1, n := values[0].shape[0], "empty")
        earlier = values[:3:2] if seed % 3 else ()
        return Block(seed, n, values, seed % 5 < 2, earlier=earlier).run(3).values

    size = ("n", 3, "n", 5)[seed % 4]
    try:
        graph = trace(traced, *(([size] * rank, np.int64) for rank in RANKS))
    except tenjit.ModelError:  # An index that is out of range at every size.
        return
    oracle, model = Graph(str(graph)), compile_graph(graph, host() if seed % 7 else GPU)
    for n in (1, 5) if size == "n" else (size,):
        inputs = [random(*[n] * rank, dtype=np.int64, seed=k) for k, rank in enumerate(RANKS)]
        # What no result needs may be dropped with its checks.
        if (want := outcome(lambda x: interpret(oracle, x), inputs)) != "refused":
            assert outcome(model.execute, inputs) == want
        else:
            outcome(model.execute, inputs)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 200))]
)
def test_a_random_nest_agrees_with_the_interpreter(seed, monkeypatch):
    monkeypatch.setattr(ParallelLoop, "_work_of", lambda *_: ENOUGH_WORK)
    compare(seed)
