"""Rewritten attention and quantized products keep the source's finite results at extreme values."""

import ml_dtypes
import numpy as np
import pytest

from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Softmax
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import BFLOAT16
from tests.support.harness import GPU, assert_close, compile_graph, random, trace

LOWEST = float(np.finfo(np.float32).min)
Q, K, V = random(40, 32), random(64, 32), random(64, 32, seed=1)
VISIBLE = np.arange(64) < 20


def attend(scores, v):
    return fn.matmul(scores.graph.emit(Softmax((1,)), scores), v)


def dots(q, k):
    return fn.matmul(q, k.move_axis(0, 1))


def assert_as_written(function, *arrays, target=None, keys=64, tolerance=1e-5):
    """The interpreter gives the result of the source, as no pass has touched its graph."""
    types = [([keys if size == 64 else size for size in x.shape], x.dtype) for x in arrays]
    (want,) = interpret(trace(function, *types), arrays)
    assert np.isfinite(want).all()
    assert_close(compile_graph(trace(function, *types), target)(*arrays), want, tolerance)


@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize(("queries", "keys"), [(40, 64), (1, 64), (40, "keys"), (1, "keys")])
def test_the_mean_of_huge_values_is_finite(target, queries, keys):
    arrays = Q[:queries] / 100, K, np.full_like(V, 3e38)
    assert_as_written(lambda q, k, v: attend(dots(q, k), v), *arrays, target=target, keys=keys)


def test_the_mean_of_huge_bfloat16_values_is_finite_on_tensor_cores():
    arrays = (x.astype(BFLOAT16) for x in (Q / 100, K, np.full_like(V, 3e38)))
    assert_as_written(lambda q, k, v: attend(dots(q, k), v), *arrays, target=GPU, tolerance=0.02)


@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("queries", "keys", "dtype", "gap", "tolerance"),
    [
        (40, 320, np.float32, 88, 2e-4),
        (40, "keys", np.float32, 88, 2e-4),
        (1, 320, np.float32, 88, 2e-4),
        (40, 320, np.float64, 709, 1e-11),
        (40, 320, BFLOAT16, 82, 2e-2),
    ],
)
def test_a_tiny_weight_of_a_huge_value_counts(target, queries, keys, dtype, gap, tolerance):
    """The best key comes in a later block than one of the two others, and before the second.

    The last query weighs all keys alike, and its sum would overflow before it is divided.
    """
    q, k, v = (np.zeros((count, 32), dtype) for count in (queries, 320, 320))
    q[: max(queries - 1, 1), 0], k[:, 0], k[150, 0], k[[3, 300], 0] = 1, -2000, 0, -gap
    v[[3, 300]] = float(ml_dtypes.finfo(dtype).max) * 0.75
    types = [([queries, 32], dtype), ([keys, 32], dtype), ([keys, 32], dtype)]
    model = compile_graph(trace(lambda q, k, v: attend(dots(q, k), v), *types), target)
    scores = q.astype(np.longdouble if dtype is np.float64 else float) @ k.astype(float).T
    want = np.exp(scores) / np.exp(scores).sum(1, keepdims=True) @ v.astype(float)
    for count in {queries, max(queries - 1, 1)}:  # With that query, and without.
        got = model(q[np.arange(queries) % count], k, v)
        np.testing.assert_allclose(got[:count].astype(float), want[:count], rtol=tolerance)


def test_scales_that_keep_the_scores_finite_stay_before_the_product():
    assert_as_written(lambda q, k, v: attend(dots(q * 1e-10, k * 1e-10), v), Q * 1e20, K * 1e20, V)


@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("queries", [40, 1])
def test_a_moved_scale_still_keeps_the_scores_finite(queries, target):
    arrays = abs(Q[:queries]) * 1e19, abs(K) * 1e19, V
    assert_as_written(lambda q, k, v: attend(dots(q / 8, k / 8), v), *arrays, target=target)


@pytest.mark.parametrize(("dtype", "depth"), [(BFLOAT16, 32), (BFLOAT16, 160), (np.float32, 160)])
def test_a_moved_scale_does_so_on_tensor_cores_and_for_deep_heads(dtype, depth):
    q, k = (np.full((count, depth), (1e39 / depth) ** 0.5) for count in (40, 64))
    k[np.arange(64) != 7] /= 2
    arrays = (x.astype(dtype) for x in (q, k, V))
    assert_as_written(lambda q, k, v: attend(dots(q * 0.1875, k), v), *arrays, target=GPU)


def test_a_large_scale_of_the_scores_leaves_the_queries_finite():
    assert_as_written(lambda q, k, v: attend(dots(q, k) * 64, v), Q * 5e37, K * 1e-30, V)


def test_scores_may_lie_below_a_fill():
    def filled(q, k, v, keep):
        return attend(fn.where(keep, dots(q, k), -1e30), v)

    assert_as_written(filled, abs(Q) * 1e16, -abs(K) * 1e16, V, VISIBLE)


@pytest.mark.parametrize(("seen", "unseen"), [(0, -1e30), (LOWEST * 0.24999, LOWEST / 4)])
def test_scores_may_outweigh_a_bias(seen, unseen):
    bias = np.where(VISIBLE, seen, unseen).astype(np.float32)
    assert_as_written(lambda q, k, v, b: attend(dots(q, k) + b, v), Q * 1e17, K * 1e17, V, bias)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_bias_may_sink_the_visible_scores_below_a_fill(rows):
    def filled(q, k, v, keep, bias):
        return attend(fn.where(keep, dots(q, k), LOWEST) + bias, v)

    bias = np.where(VISIBLE, -np.inf, np.zeros((rows, 64))).astype(np.float32)
    assert_as_written(filled, Q, K, V, VISIBLE, bias)


@pytest.mark.parametrize(("scale", "most"), [(1e20, 1), (1e-22, 256)])
def test_quantized_scales_whose_product_is_out_of_range(scale, most):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, most, (8, 256), np.uint8), rng.integers(0, 127, (256, 32), np.int8)

    def product(x):
        left, right = (y.astype(np.dtype(np.float32)) * scale for y in (x, x.graph.constant(w)))
        return fn.matmul(left, right)

    assert_as_written(product, x, tolerance=1e-4)


@pytest.mark.parametrize(("scale", "most"), [(1e20, 1), (1e-22, 256)])
def test_a_quantized_scale_that_is_an_input(scale, most):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, most, (8, 256), np.uint8), rng.integers(0, 127, (256, 32), np.int8)

    def product(x, given):
        weights = x.graph.constant(w).astype(given.dtype) * scale
        return fn.matmul(x.astype(given.dtype) * given, weights)

    assert_as_written(product, x, np.float32(scale), tolerance=1e-4)


@pytest.mark.parametrize(("size", "scale"), [(2.0**40, 1e30), (2.0**126, 3)])
def test_a_scale_of_terms_that_cancel(size, scale):
    x, w = np.full((8, 2), size, np.float32), np.array([[1.1, 2.3], [-1.1, -2.3]], np.float32)
    assert_as_written(lambda x: fn.matmul(x, x.graph.constant(np.tile(w, 4))) * scale, x)
