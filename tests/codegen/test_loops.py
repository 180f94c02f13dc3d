"""Loops that update arrays in place, against the same loops in Python."""

import signal
from functools import reduce

import numpy as np
import pytest

import tenjit
from tenjit.compiler.pipeline import build
from tenjit.dialect import Graph, control, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.control import Iteration
from tenjit.dialect.interpreter import interpret
from tenjit.options import Options
from tenjit.runtime import link
from tenjit.runtime.model import Model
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


def repeat(start, stop, body, *carries, step=1):
    """`for i in range(start, stop, step): carries = body(i, *carries)`."""

    def iterate(i, values):
        results = body(i, *values)
        return results if isinstance(results, list | tuple) else [results]

    last = control.for_range(carries[0].graph, (start, stop, step), iterate, carries)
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


def test_an_update_may_read_what_it_overwrites(target):
    def traced(x, y):
        def step(k, x, y):
            before = x
            x = put(x, slice(1, None), at(x, slice(-1)) + at(x, slice(1, None)))
            y = put(y, slice(k), at(y, slice(k)) + 0.5 * at(at(y, slice(k)), slice(None, None, -1)))
            return put(x, 0, at(before, -1)), y

        return repeat(0, y.shape[0], step, x, y)

    def oracle(x, y):
        x, y = x.copy(), y.copy()
        for k in range(len(y)):
            x[1:], x[0] = x[:-1] + x[1:], x[-1]
            y[:k] += 0.5 * y[:k][::-1]
        return x, y

    calls = [(random(n, dtype=D), random(m, dtype=D)) for n, m in [(1, 2), (37, 19), (5, 0)]]
    check(target, traced, oracle, [(["n"], D), (["m"], D)], *calls)


def test_carries_trade_places_and_outlive_a_loop(target):
    def traced(a, b, steps):
        def step(_, a, b, low, high):
            inner = at(a, slice(2, None)) - at(a, slice(-2))
            return put(b, slice(1, -1), inner * low), a, high, low + high

        (count,) = control.bind_integers(steps)
        return *repeat(0, count, step, a, b, a.like(0.5), a.like(0.25)), a + b

    def oracle(a, b, steps):
        both, a, b, low, high = a + b, a.copy(), b.copy(), 0.5, 0.25
        for _ in range(steps):
            b[1:-1] = (a[2:] - a[:-2]) * low
            a, b, low, high = b, a, high, low + high
        return a, b, low, high, both

    sizes = [(9, -1), (9, 3), (2, 2), (300 if target is GPU else 100_000, 4)]
    calls = [(random(n, dtype=D), random(n, dtype=D, seed=1), steps) for n, steps in sizes]
    check(target, traced, oracle, [(["n"], D), (["n"], D), ([], I)], *calls)


def test_a_range_takes_any_bounds_and_step(target):
    def traced(bounds):
        start, stop, step = control.bind_integers(bounds)
        return repeat(start, stop, lambda i, sum: sum * 3 + i, bounds.like(0), step=step)

    def oracle(bounds):
        return [reduce(lambda sum, i: sum * 3 + i, range(*bounds), np.int64(0))]

    ranges = [[2, 9, 3], [2, 8, 3], [5, -4, -2], [5, 1, 1], [1, 5, -1], [-3, -2, 7]]
    model = check(target, traced, oracle, [([3], I)], *([np.array(each)] for each in ranges))
    with pytest.raises(tenjit.InputError, match="step is zero"):
        model(np.array([1, 5, 0]))


def test_an_index_before_a_falling_counter_wraps_at_the_end():
    def traced(x):
        n = x.shape[0]
        return repeat(n - 1, -1, lambda i, y: put(y, i, at(x, i - 1)), x, step=-1)

    check(host(), traced, lambda x: [np.roll(x, 1)], [(["n"], D)], [random(5, dtype=D)])


def test_a_while_loop_tests_before_each_iteration(target):
    def traced(n):
        def step(values):
            n, count = values
            is_even = (n & 1).equal(0)
            return *control.branch(is_even, lambda: [n / 2], lambda: [3 * n + 1]), count + 1

        return control.while_loop(lambda values: values[0] > 1, step, [n, n.like(0)])[1]

    model = compile_graph(trace(traced, ([], I)), target)
    assert [model(np.int64(n)) for n in (1, 6, 7)] == [0, 8, 16]


def test_a_small_body_is_no_launch():
    model = compile_graph(trace(cholesky, ([40, 40], D)))
    assert "llvm.func internal @reduce" not in model.ir("lowered")


def test_a_nest_of_scalars_becomes_kernels(target):
    def traced(a, b):
        def row(i, c):
            def element(j, c):
                def term(k, c):
                    return put(c, (i, j), at(c, i, j) + at(a, i, k) * at(b, k, j))

                return repeat(0, a.shape[1], term, put(c, (i, j), a.like(i * j % 3)))

            return repeat(0, b.shape[1], element, c)

        return repeat(0, a.shape[0], row, fn.full(a.graph, (a.shape[0], b.shape[1]), 0, a.dtype))

    def oracle(a, b):
        return [a @ b + np.outer(range(len(a)), range(b.shape[1])) % 3]

    sizes = [(5, 19, 11), (2, 0, 3), (0, 2, 1)]
    calls = [(random(m, k, dtype=D), random(k, n, dtype=D)) for m, k, n in sizes]
    model = check(target, traced, oracle, [(["m", "k"], D), (["k", "n"], D)], *calls)
    assert "scf.while" not in model.ir("fused")


def test_small_branches_become_selects_and_vectors(target):
    def traced(x):
        def clip(i, x, count):
            def unless_low():
                low = at(x, i) < -1
                return control.branch(low, lambda: [put(x, i, -1), count - 1], lambda: [x, count])

            return control.branch(at(x, i) > 1, lambda: [put(x, i, 1), count + 100], unless_low)

        return repeat(0, x.shape[0], clip, x, x.graph.constant(0, I))

    def oracle(x):
        return x.clip(-1, 1), 100 * (x > 1).sum() - (x < -1).sum()

    model = check(target, traced, oracle, [(["n"], D)], *([random(n, dtype=D)] for n in (0, 37)))
    assert "scf.while" not in model.ir("fused")


def test_a_sum_of_no_array_goes_by_chunks():
    def traced(n):
        def term(i, total):
            return fn.where(n.like(i % 3).equal(0), total + i * i, total)

        return repeat(0, *control.bind_integers(n), term, n.like(7))

    model = compile_graph(trace(traced, ([], I)))
    assert "tj.reduce" in model.ir("fused")
    for n in -5, 0, 10, 200_001:
        assert model(np.int64(n)) == 7 + sum(i * i for i in range(0, n, 3))


def test_a_loop_that_never_runs_checks_and_reads_nothing(target):
    def traced(x, y, count):
        def term(i, total):
            return total + at(x, i) * fn.exp(at(y, 100_000))

        return repeat(0, *control.bind_integers(count), term, x.like(1))

    model = compile_graph(trace(traced, (["n"], D), (["m"], D), ([], I)), target)
    x, y = random(3, dtype=D), np.zeros(100_001)
    assert model(x, y[:0], np.int64(0)) == 1
    assert_close(model(x, y, np.int64(3)), 1 + x.sum())
    for inputs in (x, y, np.int64(4)), (x, y[1:], np.int64(1)):
        with pytest.raises(tenjit.InputError, match="out of range"):
            model(*inputs)


def test_threads_share_independent_iterations():
    def traced(x, picks, scale):
        def row(i, out):
            def halve(state):
                return [state[0] * scale, state[1] + 1]

            picked = fn.scan(fn.take(x, at(picks, i), 0), "sum", 0)
            first = [at(picked, -1), picks.like(0)]
            return put(out, i, control.while_loop(lambda state: state[0] > 1, halve, first)[1])

        scale = scale * 0.5
        return repeat(0, picks.shape[0], row, fn.full(x.graph, picks.shape[:1], 0, np.dtype(I)))

    model = compile_graph(trace(traced, ([9], D), (["n", 40], I), ([], D)), threads=3)
    assert "@parallel_" in model.ir("lowered")
    x, picks = 3.0 ** np.arange(9), abs(random(3000, 40, dtype=I)) % 9
    for n in 0, 1, 3000:
        assert_close(model(x, picks[:n], D(1)), np.ceil(np.log2(x[picks[:n]].sum(1))).astype(I))
    picks[2500, 3] = 11
    with pytest.raises(IndexError, match="index 11 is out of range for an axis of size 9"):
        model(x, picks, D(1))


@pytest.mark.parametrize("rows", [1, 64])
def test_a_signal_stops_a_loop_that_one_iteration_never_leaves(rows):
    def traced(x):
        def row(i, x):
            (last,) = control.while_loop(lambda v: v[0] > 0, lambda v: [v[0] + 1], [at(x, i)])
            return put(x, i, last)

        return repeat(0, x.shape[0], row, x)

    def interrupt(*_):
        raise TimeoutError

    model, x = compile_graph(trace(traced, (["n"], D))), np.zeros(rows * 100)
    x[-1], before = 1, signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            model(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert not model(x * 0).any()


def doublings(x):
    grown = repeat(0, x.shape[0], lambda i, y: fn.concat([y, y + at(x, i)], 0), x)
    return grown, total(grown)


def test_a_library_runs_loops_and_outgrows_its_arena(tmp_path):
    graph = trace(lambda x, a: (*doublings(x), cholesky(a)), (["n"], D), (["m", "m"], D))
    model = Model(link(build(graph, Options()), 2))
    model.export(tmp_path / "loops.so")
    loaded = tenjit.load(tmp_path / "loops.so")
    for n in 3, 12, 12, 0:
        inputs = random(n, dtype=D), positive_definite(n)
        for got, want in zip(loaded(*inputs), model(*inputs), strict=True):
            np.testing.assert_array_equal(got, want)


def test_a_call_goes_on_when_the_arena_runs_out(monkeypatch):
    model, arenas = compile_graph(trace(doublings, (["n"], D))), []
    take = model.executable._take_arena
    monkeypatch.setattr(model.executable, "_take_arena", lambda f: arenas.append(0) or take(f))
    want = x = random(12, dtype=D)
    for step in x:
        want = np.concatenate([want, want + step])
    for calls in 1, 2:
        assert_close(model(x)[0], want)
        assert len(arenas) == calls
