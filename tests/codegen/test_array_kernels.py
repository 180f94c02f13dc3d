"""The schedules that array programs need: strips, tiles, short axes, searches and split rows."""

import numpy as np
import pytest

from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Softmax
from tenjit.frontends.decompositions import movement
from tests.codegen.test_kernels import F32, each_cpu, schedules, wide
from tests.support.harness import assert_close, compile_graph, random, trace


def softmax(x, axis):
    weights = np.exp(wide(x) - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@each_cpu
def test_transposes_and_scans_in_tiles(target):
    def tiles(x, y, z):
        turned = [each.transpose([1, 0]) for each in (x, y, z)]
        return [turned[0] * turned[1].astype(x.dtype), turned[2], fn.scan(z, "sum", 1)]

    types = [(("m", "n"), dtype) for dtype in (F32, np.uint8, np.float64)]
    model = compile_graph(trace(tiles, *types), target)
    for shape in (0, 5), (3, 2), (32, 4), (75, 263), (300, 18):
        x, y, z = (random(*shape, dtype=dtype) for _, dtype in types)
        for got, want in zip(model(x, y, z), [(x * y).T, z.T, z.cumsum(1)]):
            assert_close(got, want, 0)


@each_cpu
def test_a_short_last_axis(target):
    def points(p, planes):
        apart = p.unsqueeze(0) - p.unsqueeze(1)
        pull = fn.exp(-fn.reduce(apart * apart, "sum", [2], keepdims=True))
        unit = p / fn.reduce(abs(p), "max", [1], keepdims=True)
        forces = fn.reduce(apart * pull, "sum", [1])
        return [forces, unit, fn.reduce(p, "min", [0]), planes.transpose([1, 0])]

    model = compile_graph(trace(points, (("n", 3), F32), ((2, "n"), np.int16)), target)
    assert sorted(schedules(model)) == ["loop", "loop", "reduce", "reduce"]
    for count in 1, 16, 301:
        p, planes = random(count, 3), random(2, count, dtype=np.int16)
        apart = wide(p)[None] - p[:, None]
        forces = (apart * np.exp(-(apart**2).sum(2, keepdims=True))).sum(1)
        wanted = [forces, p / abs(p).max(1, keepdims=True), p.min(0), planes.T]
        for got, want in zip(model(p, planes), wanted):
            assert_close(got, want)


@each_cpu
def test_searches_find_the_first_extreme_or_nan(target):
    def searches(x, y):
        found = [fn.arg_extreme(x, "max", 1), fn.arg_extreme(x, "min", 1, last=True)]
        return [*found, fn.arg_extreme(y, "min", 1)]

    model = compile_graph(trace(searches, (("m", "n"), F32), (("m", 11), F32)), target)
    for rows, length in (1, 1), (19, 77), (2, 70_001):
        x, y = (np.round(random(rows, n)) for n in (length, 11))
        x[0, length // 2 :: 9] = y[-1, 9] = np.nan
        wanted = [x.argmax(1), length - 1 - x[:, ::-1].argmin(1), y.argmin(1)]
        for got, want in zip(model(x, y), wanted):
            assert_close(got, want)


@each_cpu
def test_searches_of_a_fixed_length_tell_places_from_a_table(target):
    descending = np.arange(300)[::-1].copy()

    def searches(x):
        masked = fn.where(x > 1, x.graph.constant(descending), np.iinfo(np.int64).max)
        return [fn.arg_extreme(x, "max", 1), fn.reduce(masked, "min", [1])]

    x = np.round(random(19, 300))
    x[0, 150::9] = np.nan
    lowest = np.where(x > 1, descending, np.iinfo(np.int64).max).min(1)
    model = compile_graph(trace(searches, (x.shape, F32)), target)
    for got, want in zip(model(x), [x.argmax(1), lowest]):
        assert_close(got, want)


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "uint64"])
def test_a_long_row_is_searched_in_one_pass(target, dtype):
    def searches(x, y):
        return [fn.arg_extreme(x, "max", 1), fn.arg_extreme(y, "min", 1)]

    model = compile_graph(trace(searches, *[(("m", "n"), dtype)] * 2), target)
    assert "cttz" in model.ir("llvm")
    for length in 15, 16, 63, 64, 65, 203:
        # The extremes come first at each place in turn, and again later.
        x = np.where(np.eye(length) + np.eye(length, k=37), 9, 5) - np.eye(length)[::-1] * 3
        x = np.vstack([x, np.zeros(length), random(length) ** 2]).astype(dtype)
        if x.dtype.kind == "f":
            x[-2], x[-1, length // 2 :: 7] = -np.inf, np.nan
        for got, want in zip(model(x, x), [x.argmax(1), x.argmin(1)]):
            assert_close(got, want)


@pytest.mark.parametrize("axis", [0, 1])
def test_passes_over_split_rows_do_not_depend_on_threads(axis):
    def rows(x):
        weights = x.graph.emit(Softmax((axis,)), x)
        return [weights, fn.reduce(weights * x, "sum", [axis]), fn.scan(x, "max", 0)]

    alone, shared = (compile_graph(trace(rows, (("m", "n"), F32)), None, n) for n in (1, 2))
    for shape in (1, 1), (2, 100_003), (9, 40_000), (331, 1100), (5000, 37):
        x = random(*shape)
        weights = softmax(x, axis)
        wanted = [weights, (weights * x).sum(axis), np.maximum.accumulate(x)]
        for got, same, want in zip(alone(x), shared(x), wanted):
            assert_close(got, want)
            assert_close(got, same, 0)


def test_equal_rows_give_equal_bits_wherever_they_stand():
    def products(x, v):
        return [fn.matmul(x, v), fn.matmul(v, x.transpose([1, 0]) + 0)]

    for length in 21, 1003:
        x, v = np.tile(abs(random(length)), (13, 1)), abs(random(length, seed=1))
        for got in compile_graph(trace(products, (x.shape, F32), (v.shape, F32)))(x, v):
            assert len(set(got)) == 1
            assert_close(got, wide(x) @ v)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
@pytest.mark.parametrize("shape", [(5, 70), ("m", "n")], ids=str)
def test_a_stencil_reads_its_borders_in_place(mode, shape):
    def stencil(x):
        wide = movement.pad(x, [0, 1], [1, 3], [0, 2], mode)
        return wide.slice(0, 1, None).slice(1, 5, None) - wide.slice(0, None, -1).slice(1, None, -5)

    model = compile_graph(trace(stencil, (shape, F32)))
    assert schedules(model) == ["loop"]
    for size in [shape] if shape[0] == 5 else [(1, 1), (2, 2), (3, 16), (4, 67)]:
        padded = np.pad(x := random(*size), [(1, 0), (3, 2)], mode)
        assert_close(model(x), padded[1:, 5:] - padded[:-1, :-5], 0)


def test_stacks_and_products_with_few_columns():
    def points(p, turn, a, b):
        x, y, z = (p.narrow(1, n, 1) for n in range(3))
        stacked = fn.concat([fn.exp(x), p.narrow(1, 1, 2), y * z], 1)
        return [stacked, fn.matmul(p, turn), fn.matmul(a, b), fn.matmul(a, a.graph.constant(fixed))]

    fixed, shapes = random(131, 2), [("n", 3), (3, 3), ("n", 131), (131, 3)]
    model = compile_graph(trace(points, *((shape, F32) for shape in shapes)))
    assert set(schedules(model)) == {"loop", "reduce"}
    for count in 0, 1, 301:
        p, turn, a, b = random(count, 3), random(3, 3), random(count, 131), random(131, 3)
        stacked = np.column_stack([np.exp(p[:, 0]), p[:, 1:], p[:, 1] * p[:, 2]])
        for got, want in zip(model(p, turn, a, b), [stacked, p @ turn, a @ b, a @ fixed]):
            assert_close(got, want)


@each_cpu
def test_long_columns_and_long_runs(target):
    def sums(x):
        return [fn.reduce(x, "sum", [0]), fn.reduce(x, "max", [1])]

    x = random(2051, 601)
    model = compile_graph(trace(sums, (x.shape, F32)), target)
    for got, want in zip(model(x), [wide(x).sum(0), x.max(1)]):
        assert_close(got, want)


@each_cpu
def test_a_large_product_is_transposed_by_a_loop(target):
    x, y = random(100, 9), random(9, 203)
    graph = trace(lambda x, y: fn.matmul(x, y).transpose([1, 0]), (x.shape, F32), (y.shape, F32))
    model = compile_graph(graph, target)
    assert schedules(model) == ["matmul", "loop"]
    assert_close(model(x, y), (wide(x) @ y).T)


def test_a_symmetric_product_of_any_size():
    graph = trace(lambda x: fn.matmul(x.transpose([1, 0]), x), (("k", "n"), np.float64))
    model = compile_graph(graph)
    assert "{upper}" in model.ir("fused")
    for shape in (3, 0), (0, 3), (5, 1), (300, 77), (40, 1300):
        x = random(*shape, dtype=np.float64)
        assert_close(model(x), x.T @ x, 1e-14)


@each_cpu
def test_a_matrix_times_its_transpose_is_split(target):
    def products(x, y):
        across = y.transpose([0, 2, 1])
        shifted = fn.matmul(x.narrow(1, 0, 130).transpose([1, 0]), x.narrow(1, 1, 130))
        return [fn.matmul(x.transpose([1, 0]), x) * 0.5, fn.matmul(y, across), shifted]

    model = compile_graph(trace(products, (("n", 267), F32), ((2, 131, 257), F32)), target)
    assert model.ir("fused").count("{upper}") == 2
    for rows in 0, 1, 300:
        x, y = random(rows, 267), random(2, 131, 257)
        wanted = [wide(x).T @ x * 0.5, wide(y) @ y.mT, wide(x[:, :130]).T @ x[:, 1:131]]
        for got, want in zip(model(x, y), wanted):
            assert_close(got, want)
