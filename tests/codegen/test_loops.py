"""Loops that update arrays in place, against the same loops in Python."""

import numpy as np
import pytest

import tenjit
from tenjit.dialect import Graph, control, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.control import Iteration
from tenjit.dialect.interpreter import interpret
from tenjit.target import host
from tests.codegen.test_control_flow import check, total
from tests.support.harness import GPU, assert_close, compile_graph, random, trace

D, I = np.float64, np.int64  # noqa: E741


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    return GPU if request.param == "cuda" else host()


def at(x, *key):
    """`x[key]`, for slices and integers."""
    for axis, entry in reversed(list(enumerate(key))):
        if isinstance(entry, slice):
            x = x.slice(axis, entry.start, entry.stop, entry.step or 1)
        else:
            x.graph.require_at_most(entry + 1, x.shape[axis], "out of range")
            x = x.narrow(axis, shapes.wrap(entry, x.shape[axis]), 1).squeeze(axis)
    return x


def put(x, key, values):
    """`x` after `x[key] = values`."""
    key = key if isinstance(key, tuple) else (key,)
    values = x.like(values).broadcast_to(at(x, *key).shape)
    return fn.update(x, lambda whole: at(whole, *key), values)


def repeat(start, stop, body, *carries):
    """`for i in range(start, stop): carries = body(i, *carries)`."""

    def step(counter, values):
        results = body(start + counter, *values)
        return Iteration(results if isinstance(results, list | tuple) else [results])

    last, _ = control.loop(step, carries, stop - start)
    return last if len(last) > 1 else last[0]


def cholesky(a):
    def row(i, a):
        def element(j, a):
            dot = fn.matmul(at(a, i, slice(j)), at(a, j, slice(j)))
            a = put(a, (i, j), at(a, i, j) - dot)
            return put(a, (i, j), at(a, i, j) / at(a, j, j))

        a = repeat(0, i, element, a)
        left = at(a, i, slice(i))
        return put(a, (i, i), fn.sqrt(at(a, i, i) - fn.matmul(left, left)))

    return repeat(0, a.shape[0], row, a)


def positive_definite(n):
    m = random(n, n, dtype=D)
    return m @ m.T + n * np.eye(n)


def test_a_counter_proves_its_slices_in_range(target):
    graph = trace(cholesky, (["n", "n"], D))
    assert "tj.require" not in str(graph) and "min(" not in str(graph)
    a = positive_definite(5)
    assert_close(np.tril(interpret(Graph(str(graph)), [a])[0]), np.linalg.cholesky(a))

    def oracle(a):
        return [np.linalg.cholesky(a) + np.triu(a, 1)]

    sizes = (0, 1, 2, 7) if target is GPU else (0, 1, 2, 45)
    check(target, cholesky, oracle, [(["n", "n"], D)], *([positive_definite(n)] for n in sizes))


def test_data_chooses_the_place_of_an_update(target):
    def traced(x, places):
        def swap(i, x):
            k = control.bind_index(at(places, i), x.shape[0])
            return put(put(x, i, at(x, k)), k, at(x, i))

        return repeat(0, places.shape[0], swap, x)

    def oracle(x, places):
        x = x.copy()
        for i, k in enumerate(places):
            x[[i, k]] = x[[k, i]]
        return [x]

    x = random(5, 20, dtype=D)
    model = check(target, traced, oracle, [(["n", 20], D), (["m"], I)], (x, [3, -1, 2, 0]), (x, []))
    with pytest.raises(IndexError, match="index -6 is out of range for an axis of size 5"):
        model(x, [1, -6, 1])
    with pytest.raises(tenjit.InputError, match="out of range"):
        model(x, [0] * 6)


def test_a_check_counts_though_its_loop_has_no_result(target):
    def traced(x):
        def body(i, _):
            def positive():
                control.check(at(x, i) < 3, "too large")
                return []

            control.branch(at(x, i) > 0, positive, list)
            return Iteration([])

        control.loop(body, [], x.shape[0], graph=x.graph)
        return total(x)

    model = compile_graph(trace(traced, (["n"], D)), target)
    assert model(np.array([1.0, -5, 2])) == -2
    with pytest.raises(tenjit.InputError, match="too large"):
        model(np.array([1.0, 5, 2]))
