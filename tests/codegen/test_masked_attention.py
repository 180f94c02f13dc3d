"""Attention that skips masked keys, and that splits the keys when it has few queries."""

import ml_dtypes
import numpy as np
import pytest

from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attention, Softmax
from tenjit.dialect.types import BFLOAT16
from tests.codegen.test_kernels import F32, each_cpu, schedules, wide
from tests.support.harness import GPU, assert_close, compile_graph, cpu, random, trace

F = np.float32
LOWEST = np.finfo(F).min


def attend(q, k, v, keep, bias, fill, zero_nans):
    with np.errstate(invalid="ignore"):
        scores = np.where(keep, q @ k.swapaxes(-1, -2) / 8, F(fill)) + bias
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf), dtype=float)
        weights /= weights.sum(-1, keepdims=True)
    return (np.nan_to_num(weights) if zero_nans else weights) @ v


@pytest.mark.parametrize(
    ("target", "depth", "fill", "zero_nans", "stored"),
    [
        (cpu("x86-64-v3"), 64, -np.inf, False, np.float16),
        (cpu("x86-64-v4"), 128, LOWEST, False, F),
        (GPU, 64, -np.inf, True, np.float16),
        pytest.param(cpu("x86-64"), 20, -np.inf, True, np.float16, marks=pytest.mark.slow),
        pytest.param(GPU, 128, LOWEST, False, F, marks=pytest.mark.slow),
    ],
)
def test_any_count_of_queries_over_a_partly_filled_cache(target, depth, fill, zero_nans, stored):
    def traced(q, k, v, keep, bias):
        scores = (*q.shape[:-1], k.shape[-2])
        k, v = k.astype(q.dtype), v.astype(q.dtype)
        op = Attention(1 / 8, float(fill), zero_nans)
        return q.graph.emit(op, q, k, v, keep.broadcast_to(scores), bias.broadcast_to(scores)) * 2

    heads = ([2, "queries", depth], F), *[([2, "keys", depth], stored)] * 2
    graph = trace(traced, *heads, (["queries", "keys"], bool), (["keys"], F))
    model = compile_graph(graph, target)
    assert "tj.limited_attention" in model.ir("fused")
    assert len(model.kernels) == 4  # One reduction each for the masks, the queries and the keys.
    for queries, keys, past in (
        (1, 1, 0),
        (1, 700, 290),
        (7, 45, 38),
        (9, 300, 3),
        (40, 333, 250),
        (2, 0, 0),
    ):
        q, k, v = random(2, queries, depth), random(2, keys, depth, seed=1), random(2, keys, depth)
        k, v = k.astype(stored), v.astype(stored)
        keep = np.arange(keys) <= np.arange(queries)[:, None] + past
        bias = np.where(np.arange(keys) % 7 == 5, -np.inf, random(keys)).astype(F)
        want = attend(q, k, v, keep, bias, fill, zero_nans) * 2
        unfilled = k.copy(), v.copy()
        for cache in unfilled:
            cache[:, past + queries + 64 :] = np.nan  # Only what is skipped can hold this.
        assert_close(model(q, *unfilled, keep, bias), want)
        keep[-1], keep[0, : past // 2] = False, False  # No key at all, and none in the first parts.
        assert_close(model(q, k, v, keep, bias), attend(q, k, v, keep, bias, fill, zero_nans) * 2)


@pytest.mark.parametrize("target", [cpu("x86-64-v3"), GPU])
@pytest.mark.parametrize("by_bias", [False, True])
def test_a_huge_score_outweighs_a_finite_mask(target, by_bias):
    def traced(q, k, v, keep):
        scores = (*q.shape[:-1], 100)
        if by_bias:
            masks = keep.like(True), fn.where(keep, q.like(0), LOWEST).broadcast_to(scores)
        else:
            masks = keep.broadcast_to(scores), q.like(-0.0)
        return q.graph.emit(Attention(1 / 8, float(LOWEST), False), q, k, v, *masks)

    types = ([2, "m", 32], F), ([2, 100, 32], F), ([2, 100, 32], F), ([100], bool)
    model = compile_graph(trace(traced, *types), target)
    assert "tj.limited_attention" in model.ir("fused")
    for queries in 2, 20:
        q, k, v = abs(random(2, queries, 32)), random(2, 100, 32, seed=1), random(2, 100, 32)
        keep = np.arange(100) < 1
        k[1, 0] = -np.inf  # The one visible key has less weight than those that are hidden.
        masks = (True, np.where(keep, F(0), LOWEST)) if by_bias else (keep, F(0))
        assert_close(model(q, k, v, keep), attend(q, k, v, *masks, LOWEST, False))


@pytest.mark.parametrize("target", [cpu("x86-64-v3"), GPU])
@pytest.mark.parametrize(("dtype", "scale"), [(F, 1 / 8), (F, -1 / 8), (BFLOAT16, 1 / 8)])
def test_a_subnormal_query_beside_an_infinite_key(target, dtype, scale):
    def traced(q, k, v):
        return q.graph.emit(
            Attention(scale, -np.inf, False), q, k, v, q.graph.constant(True), q.like(-0.0)
        )

    types = (["m", 32], dtype), ([40, 32], dtype), ([40, 32], dtype)
    model = compile_graph(trace(traced, *types), target)
    for queries in 2, 20:
        q, k, v = (random(n, 32, seed=n).astype(dtype) for n in (queries, 41, 40))
        q[:, 3], k = ml_dtypes.finfo(dtype).smallest_subnormal, k[1:]
        k[7, 3] = -np.inf * scale
        scores = q.astype(float) @ k.astype(float).T * scale
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        want = weights @ v.astype(float) / weights.sum(-1, keepdims=True)
        atol = 8 * float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(model(q, k, v).astype(float), want, atol=atol, equal_nan=False)


def test_a_fixed_count_of_keys_that_ends_in_a_short_vector():
    def traced(q, k, keep):
        op = Attention(1 / 8, -np.inf, False)
        return q.graph.emit(op, q, k, k, keep, q.like(-0.0))

    graph = trace(traced, (["queries", 16], F), ([40, 16], F), (["queries", 40], bool))
    model, k = compile_graph(graph, cpu("x86-64-v4")), random(40, 16)
    for queries in 9, 19, 35, 40:
        q, keep = random(queries, 16), np.tri(queries, 40, dtype=bool)
        assert_close(model(q, k, keep), attend(q, k, k, keep, 0, -np.inf, False))


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_a_fixed_count_of_queries_whose_last_block_is_narrower(target):
    def traced(q, k, keep):
        op = Attention(1 / 8, -np.inf, False)
        return q.graph.emit(op, q, k, k, keep, q.like(-0.0))

    q, k, keep = random(133, 24), random(197, 24), np.tri(133, 197, 64, dtype=bool)
    model = compile_graph(trace(traced, *((x.shape, x.dtype) for x in (q, k, keep))), cpu(target))
    assert_close(model(q, k, keep), attend(q, k, k, keep, 0, -np.inf, False))


@each_cpu
def test_rows_whose_weights_are_zeroed(target):
    def traced(q, k, v, blank):
        weights = q.graph.emit(Softmax((2,)), fn.matmul(q, k))
        return fn.matmul(fn.where(blank, 0, weights), v)

    types = [(shape, F32) for shape in [(2, "m", 8), (2, 8, "n"), ("n", 5)]]
    model = compile_graph(trace(traced, *types, (("m", 1), np.dtype(bool))), target)
    assert "attention" in schedules(model)
    q, k, v, blank = random(2, 9, 8), random(2, 8, 19), random(19, 5), random(9, 1) > 0
    v[3, 1] = np.inf
    weights = np.exp(wide(q) @ k)
    with np.errstate(invalid="ignore"):
        want = np.where(blank, 0, weights / weights.sum(2, keepdims=True)) @ v
    assert_close(model(q, k, v, blank), want)
