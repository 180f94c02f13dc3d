"""Sorting, searching and selection, in the interpreter against NumPy."""

import numpy as np
import pytest

from tenjit.dialect import sorting
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import DTYPES, FLOATS
from tenjit.errors import InputError, ModelError
from tests.support.harness import random, trace


def run(function, *arrays, symbolic=False):
    def shape(number, x):
        return [f"n{number}_{axis}" for axis in range(x.ndim)] if symbolic else x.shape

    graph = trace(function, *((shape(n, x), x.dtype) for n, x in enumerate(arrays)))
    return interpret(graph, arrays)


def assert_all_equal(got, want):
    for one, other in zip(got, want, strict=True):
        assert one.shape == other.shape
        np.testing.assert_array_equal(one, other)


def extremes(dtype):
    if dtype in FLOATS:
        values = [np.nan, 0.0, -0.0, np.inf, -np.nan, 1e-7, -np.inf, 0.0, -1e-7, 3, -3, 3]
        return np.array(values).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([high, 0, low, 1, high, low + 1, high - 1, low], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_order_of_each_type(dtype):
    x = extremes(dtype)
    plain = x.astype(np.float64) if dtype in FLOATS else x
    _, ranks = np.unique(plain, return_inverse=True)
    up, down = (np.argsort(sign * ranks, kind="stable") for sign in (1, -1))
    got = run(lambda x: [sorting.argsort(x, 0), *sorting.top_k(x, len(up), 0)], x)
    assert_all_equal([got[0], got[2]], [up, down])
    assert got[1].tobytes() == x[down].tobytes()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sorting_along_any_axis(axis):
    x = random(3, 4, 5, dtype=np.int16)
    got = run(lambda x: [sorting.sort(x, axis), *sorting.top_k(x, 2, axis)], x, symbolic=True)
    top = np.argsort(-x, axis, kind="stable").take([0, 1], axis)
    assert_all_equal(got, [np.sort(x, axis), np.take_along_axis(x, top, axis), top])


def test_top_k_refuses_more_than_there_are():
    with pytest.raises(ModelError, match="top 4"):
        run(lambda x: sorting.top_k(x, 4, 0), random(3))
    with pytest.raises(InputError, match="top 4"):
        run(lambda x: sorting.top_k(x, 4, 0), random(3), symbolic=True)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 7, 12])
def test_searchsorted(length, symbolic):
    values = extremes(np.dtype(np.float32)).reshape(3, 4)
    table = np.sort(values.ravel()[:length])
    got = run(
        lambda table, values: [sorting.searchsorted(table, values, r) for r in (False, True)],
        table,
        values,
        symbolic=symbolic,
    )
    assert_all_equal(got, [np.searchsorted(table, values, side) for side in ("left", "right")])


def test_searchsorted_with_a_table_for_each_row():
    tables, values = np.sort(random(3, 9)), random(3, 5)
    want = np.array([np.searchsorted(*pair) for pair in zip(tables, values)])
    assert_all_equal(run(sorting.searchsorted, tables, values, symbolic=True), [want])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(1,), (9,), (0, 3), (3, 1, 4)])
def test_nonzero(shape, symbolic):
    x = random(*shape).round()
    assert_all_equal(run(sorting.nonzero, x, symbolic=symbolic), [np.array(np.nonzero(x))])


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(axis):
    x, mask = random(4, 5), np.array([True, False, True])
    got = run(lambda x, mask: sorting.compress(x, mask, axis), x, mask)
    assert_all_equal(got, [np.compress(mask, x, axis)])


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    ("shape", "axis"), [((0,), None), ((1,), 0), ((5, 4), None), ((20, 3), 0), ((2, 30, 2), -2)]
)
def test_unique(shape, axis, ordered):
    x = random(*shape, dtype=np.int32) // (2 if axis is None else 9)
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(first.size) if ordered else np.argsort(first)
    want = values.take(order, axis), first[order], order.argsort()[inverse.ravel()], counts[order]
    for symbolic in False, True:
        got = run(lambda x: sorting.unique(x, axis, ordered), x, symbolic=symbolic)
        assert_all_equal(got, want)
