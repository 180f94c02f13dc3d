"""Sorting and what is built on it, long scans and scatters, and random numbers, compiled."""

import numpy as np
import pytest

import tenjit
from tenjit.codegen.cpu import quicksort
from tenjit.codegen.cpu import sort as cpu_sort
from tenjit.codegen.cuda import scan as cuda_scan
from tenjit.codegen.cuda import sort as cuda_sort
from tenjit.dialect import functions as fn
from tenjit.dialect import ops, sorting
from tenjit.dialect import random as rng
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import FLOAT32, FLOAT64, INT64
from tests.codegen.test_kernels import each_cpu, each_device, each_target, schedules
from tests.support.harness import GPU, assert_close, compile_graph, random, trace

F32 = np.float32


def tied(*shape, dtype=F32):
    """Half of the elements have equals."""
    x = random(*shape, dtype=np.float64) * 30
    return np.where(random(*shape, dtype=bool), x.round(), x).clip(-127, 127).astype(dtype)


def order(x):
    return np.argsort(x, kind="stable")


@pytest.fixture
def few_merges(monkeypatch):
    """So that a row that is short enough to emulate leaves the last merge many runs."""
    monkeypatch.setattr(cuda_sort, "FAN", 3)
    monkeypatch.setattr(cuda_sort, "MERGES", 2)


@each_target
def test_argsort_of_any_size(target, few_merges):
    model = compile_graph(trace(lambda x: sorting.argsort(x, 1), (("m", "n"), F32)), target)
    assert schedules(model) == ["loop", "sort"]
    shapes = [(0, 5), (2, 0), (1, 1), (100, 3), (5, 96), (3, 97), (2, 256), (2, 257), (1, 3001)]
    for shape in shapes + ([] if target is GPU else [(70, 9001), (1, 140_003), (3, 40_000)]):
        for x in tied(*shape), np.zeros(shape, F32):
            assert_close(model(x), order(x))


def patterns(*shape, dtype=F32):
    """Rows of the kinds that trouble a quicksort, with the ends of the type's range."""
    x, ends = tied(*shape, dtype=dtype), [0, 1]
    if x.dtype.kind in "iu":
        ends = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    elif x.dtype.kind == "f":
        ends = [np.nan, np.inf, -np.inf, -0.0, 0.0, np.finfo(dtype).smallest_subnormal]
    special = np.random.default_rng(0).choice(np.array(ends, dtype), shape)
    mostly = random(*shape, seed=1) < 1.5
    yield from (x, np.sort(x)[:, ::-1], np.ones_like(x), special, np.where(mostly, x, special))
    yield np.where(mostly, x[:, :1], x)


SHAPES = [(0, 5), (2, 0), (1, 1), (3, 3001), (1, 70_001), (9, 33_000)]
SHAPES += [(2, 2**n + more) for n in range(2, 10) for more in (-1, 0, 1)]


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize("dtype", [F32, np.float64, np.int32, np.uint64, np.uint8, np.float16])
def test_sort_of_any_size(target, dtype):
    model = compile_graph(trace(lambda x: sorting.sort(x, 1), (("m", "n"), dtype)), target)
    assert schedules(model) == ["sort"]
    for shape in SHAPES:
        for x in patterns(*shape, dtype=dtype):
            got = model(x)
            np.testing.assert_array_equal(got, np.sort(x, kind="stable"), strict=True)
            assert np.signbit(got[got == 0]).sum() == np.signbit(x[x == 0]).sum()


def test_a_sort_whose_pivots_fail_ends_in_a_heapsort(monkeypatch):
    monkeypatch.setattr(quicksort, "DEPTH_FACTOR", 0)
    model = compile_graph(trace(lambda x: sorting.sort(x, 1) * 2, ((2, 1001), F32)))
    for x in patterns(2, 1001):
        np.testing.assert_array_equal(model(x), np.sort(x) * 2)


@each_device
def test_partition_at_any_ranks(target, few_merges):
    def parts(x, ranks):
        return sorting.partition(x, ranks, 1)

    model = compile_graph(trace(parts, (("m", "n"), F32), (("m", "q"), np.int64)), target)
    for length, count in [(5, 1), (700, 2)] + [(9001, 1), (9001, 7), (9001, 65)] * (target is None):
        ranks = np.random.default_rng(0).integers(0, length, (2, count))
        for x in patterns(2, length):
            got, want = model(x, ranks), np.sort(x)
            np.testing.assert_array_equal(np.sort(got), want)
            for row, rank in zip(np.arange(2).repeat(count), ranks.flat):
                np.testing.assert_array_equal(got[row, rank], want[row, rank])
                np.testing.assert_array_equal(np.sort(got[row, :rank]), want[row, :rank])


@pytest.mark.parametrize("entry_bits", [62, 30])
def test_argsort_of_keys_that_differ_only_in_low_bits(entry_bits, monkeypatch):
    """With fewer bits in an entry, ties take several rounds, as in a row of billions."""
    monkeypatch.setattr(cpu_sort, "_ENTRY_BITS", entry_bits)

    def orders(x):
        return [sorting.argsort(x, 1), sorting.argsort(x, 1, count=5)]

    model, rng = compile_graph(trace(orders, (("m", "n"), np.int64))), np.random.default_rng(0)
    for shape in (3, 7), (2, 1000), (1, 70_001):
        for clusters in 2, 500:
            centres = rng.integers(-(2**63), 2**63 - 1, clusters) >> 41 << 41
            x = rng.choice(centres, shape) + (
                rng.integers(0, 9, shape) << rng.choice([0, 37], shape)
            )
            everything, least = model(x)
            assert_close(everything, order(x))
            assert_close(least, order(x)[:, :5])


@each_target
def test_top_k_of_any_size(target, few_merges):
    def top(x, k):
        return sorting.top_k(x, k.size, 1)

    model = compile_graph(trace(top, (("m", "n"), F32), (("k",), F32)), target)
    cases = [(2, 5, 0), (9, 5, 5), (3, 64, 8), (1, 3001, 1), (2, 1000, 60), (1, 1000, 300)]
    for rows, length, k in cases + ([] if target is GPU else [(2, 50_257, 50)]):
        masked = np.where(np.arange(length) % 400 == 3, tied(rows, length), -np.inf)
        for x in tied(rows, length), masked, np.sort(tied(rows, length)):
            (values, places), want = model(x, random(k)), order(-x)[:, :k]
            assert_close(places, want)
            assert_close(values, np.take_along_axis(x, want, 1), 0)


@each_device
def test_sorting_keys_of_each_width_through_views(target):
    arrays = [tied(300, 2, dtype=np.float64), tied(2, 130, dtype=np.float16).T]
    arrays += [tied(3, 2, dtype=np.int8)]
    arrays[0][::7], arrays[1][::5] = np.nan, -0.0
    graph = trace(
        lambda *xs: [sorting.argsort(x, 0) + 1 for x in xs], *((x.shape, x.dtype) for x in arrays)
    )
    for got, x in zip(compile_graph(graph, target)(*arrays), arrays):
        assert_close(got, order(x.T).T + 1)


@each_device
def test_selection_and_searching(target, few_merges):
    def select(x):
        distinct = sorting.unique(x, None)
        return [*distinct, sorting.flat_nonzero(x), sorting.searchsorted(distinct[0], x)]

    model = compile_graph(trace(select, (("n",), np.int8)), target)
    for length in 0, 1, 500:
        x = tied(length, dtype=np.int8) // 4
        distinct = np.unique(x, True, True, True)
        for got, want in zip(model(x), [*distinct, np.flatnonzero(x), distinct[2]], strict=True):
            assert_close(got, want)


@pytest.mark.slow
@each_device
def test_unique_rows_as_they_first_appear(target):
    model = compile_graph(trace(lambda x: sorting.unique(x, 0, False), (("m", "n"), F32)), target)
    for shape in (0, 2), (1, 1), (300, 3):
        x = random(*shape).round()
        first = np.sort(np.unique(x, return_index=True, axis=0)[1])
        values, places, inverse, counts = model(x)
        assert_close(places, first)
        assert_close(values, x[first], 0)
        assert_close(values[inverse], x, 0)
        assert_close(counts, np.bincount(inverse))


def test_a_gpu_scatters_many_repeated_indices_in_order(few_merges):
    def scatters(x, i, u):
        return [fn.put_nd(x, [i], u, ops.Scatter(kind)) for kind in ("set", "sum")]

    x, i, u = random(200, 2), tied(2500, dtype=np.int64), random(2500, 2)
    last, total = x.copy(), x.copy()
    last[i] = u
    np.add.at(total, i, u)
    model = compile_graph(trace(scatters, *((a.shape, a.dtype) for a in (x, i, u))), GPU)
    for got, want in zip(model(x, i, u), [last, total]):
        assert_close(got, want, 0)


def test_a_gpu_scans_long_rows_in_segments(monkeypatch):
    def scans(x):
        return [
            fn.scan(x, "sum", 1),
            fn.scan(x.transpose([1, 0]), "sum", 0),
            fn.scan(x > 7, "max", 1),
        ]

    monkeypatch.setattr(cuda_scan, "SEGMENT", 64)
    model = compile_graph(trace(scans, (("m", "n"), np.int32)), GPU)
    for shape in (2, 0), (3, 64), (3, 65), (1, 2500), (2, 4200):
        x = random(*shape, dtype=np.int32)
        for got, want in zip(model(x), [x.cumsum(1), x.T.cumsum(0), (x > 7).cumsum(1) > 0]):
            assert_close(got, want)


@each_device
def test_random_numbers_are_the_same_on_each_device(target):
    def draws(x):
        flat = rng.uniform(x.graph, x.shape, FLOAT64, seed=3)
        return [flat, rng.normal(x.graph, x.shape, FLOAT32, seed=3) + x]

    graph, x = trace(draws, (("m", "n"), F32)), random(3, 67)
    flat, bell = interpret(graph, [x])
    model = compile_graph(graph, target)
    assert schedules(model) == ["loop"] * 3  # The call's key, and one for each draw.
    got = model(x)  # Only the first call draws what the interpreter does.
    assert_close(got[0], flat, 0)
    assert_close(got[1], bell, 1e-6)


@pytest.mark.slow
@each_device
def test_a_row_of_over_a_million(target):
    def long(x):
        return [
            sorting.argsort(x, 0),
            sorting.top_k(x, 50, 0)[1],
            fn.scan(x.astype(INT64), "sum", 0),
        ]

    x = tied(1_200_003)
    got = compile_graph(trace(long, (("n",), F32)), target)(x)
    for one, want in zip(got, [order(x), order(-x)[:50], x.astype(INT64).cumsum()], strict=True):
        assert_close(one, want)


def test_a_gpu_sets_a_few_rows_without_sorting(emulator):
    def put(x, indices, rows):
        x = x.copy()
        x[indices] = rows
        return x

    rng, x, launches = np.random.default_rng(0), np.zeros((20, 3), np.float32), []
    dynamic = {"indices": {0: "n"}, "rows": {0: "n"}}
    model = tenjit.compile(put, x, np.arange(5), x[:5].copy(), dynamic=dynamic, device="cuda")
    for count in 64, 65:
        inputs = x, rng.integers(-20, 20, count), rng.standard_normal((count, 3), np.float32)
        before = emulator.launches
        np.testing.assert_array_equal(model(*inputs), put(*inputs))
        launches.append(emulator.launches - before)
    assert launches[0] == launches[1] - 1
