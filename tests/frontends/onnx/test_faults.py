"""Mistakes that users have met in other compilers and runtimes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tenjit
from tests.support.onnx_tools import Builder, assert_same, normal

pytestmark = pytest.mark.usefixtures("device")

LOWEST = np.iinfo(np.int64).min


def repeated(*values):
    """Long enough for whole vectors and a remainder."""
    return np.resize(np.float32(values), 43)


def test_a_buffer_outlives_the_views_that_read_it():
    op = Builder()
    x = op.input("x", 21, 21)
    product = op.MatMul(x, normal(21, 21))
    mixed = op.Add(op.Transpose(product), product)
    op.Sub(op.Slice(mixed, [-1], [LOWEST], [1], [-1]), mixed)
    op.check()


def test_inputs_may_have_any_strides():
    op = Builder()
    a, b, c = (op.input(name, 4, 9) for name in "abc")
    op.Add(op.Sub(a, b), c)
    repeated_column = np.broadcast_to(normal(4, 1), (4, 9))
    op.check({"a": normal(9, 4).T, "b": normal(4, 27)[::-1, ::3], "c": repeated_column})


def test_one_array_as_two_inputs_does_not_merge_them():
    op = Builder()
    a, b = op.input("a", 4, 4), op.input("b", 4, 4)
    op.Add(op.MatMul(b, a), op.Mul(b, b))
    same = normal(4, 4)
    op.check({"a": same, "b": same}, {"a": same, "b": normal(4, 4, seed=1)})


def test_outputs_own_their_memory():
    op = Builder()
    x = op.input("x", 3, 4)
    op.Identity(x)
    op.Flatten(x, axis=0)
    op.Identity(normal(3))
    op.Identity(normal(100))
    feeds = op.feeds()
    model = op.check(feeds)
    first = model.run(feeds)
    expected = {name: value.copy() for name, value in first.items()}
    for value in first.values():
        value[...] = -1
    assert_same(feeds, op.feeds())
    assert_same(model.run(feeds), expected)


def test_a_fused_value_can_be_an_output():
    op = Builder()
    hidden = op.keep(op.Sub(op.MatMul(op.input("x", 5, 6), normal(6, 9)), normal(9)))
    op.Add(op.keep(op.Tanh(hidden)), hidden)
    op.check()


def test_models_that_differ_in_one_weight_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TENJIT_CACHE_DIR", str(tmp_path))
    x, weights, compiled = normal(2, 10), normal(10, 10), []
    for corner in (1, 2):
        weights[-1, -1] = corner
        op = Builder()
        op.MatMul(op.input("x", 2, 10), weights)
        (tmp_path / "model.onnx").write_bytes(op.model().SerializeToString())
        compiled.append((tenjit.compile(tmp_path / "model.onnx"), x @ weights))
    for model, expected in compiled:
        np.testing.assert_allclose(model(x), expected, rtol=1e-4, atol=1e-5)


def test_a_symbolic_size_of_one_broadcasts():
    op = Builder()
    a, b = op.input("a", 3, "n"), op.input("b", 3, "m")
    op.Div(op.Expand(b, op.Shape(a)), a)
    model = op.check(op.feeds(n=6, m=6), op.feeds(n=1, m=19), op.feeds(n=19, m=1))
    with pytest.raises(tenjit.InputError, match="broadcast"):
        model.run(op.feeds(n=2, m=3))


def test_backward_slices():
    op = Builder()
    x = op.input("x", "n", 2)
    for start, end, step in [(8, 2, -3), (-2, LOWEST, -2), (100, -100, -1), (2, 8, -1)]:
        op.Slice(x, [start], [end], [0], [step])
    op.check_sizes({"n": 11}, {"n": 4})


def test_negative_indices_count_from_the_end():
    op = Builder()
    x, i = op.input("x", 5, 2), op.input("i", 3, 2, dtype=np.int64)
    op.Gather(x, i)
    op.GatherElements(x, i)
    feeds = {"x": normal(5, 2), "i": np.array([[-5, 4], [-1, 0], [2, -3]])}
    model = op.check(feeds)
    with pytest.raises(tenjit.InputError, match="out of range"):
        model.run({**feeds, "i": feeds["i"] - 1})


def test_div_truncates_and_mod_follows_the_divisor():
    op = Builder()
    a, b = (op.input(name, 6, dtype=np.int64) for name in "ab")
    for divisor in (b, 8, -2):
        op.Div(a, divisor)
        op.Mod(a, divisor)
    op.check({"a": np.array([17, -17, 17, -17, -21, 0]), "b": np.array([3, 3, -3, -3, 7, -4])})


def test_empty_tensors():
    op = Builder()
    empty = op.input("empty", 4, "n")
    op.ReduceSum(empty, [1])
    op.ReduceProd(empty, [1])
    op.Concat(normal(4, 2), empty, axis=1)
    op.MatMul(normal(3, 4), empty)
    op.MatMul(empty, op.Transpose(empty))
    op.Softmax(empty)
    op.check_sizes({"n": 0}, {"n": 2})


def test_nan_survives_comparisons():
    op = Builder()
    a, b = op.input("a", 43), op.input("b", 43)
    for first, second in [(a, b), (b, a)]:
        op.Max(first, second)
        op.Min(first, second)
    op.Relu(a)
    op.Clip(a, 0.0, 6.0)
    op.check({"a": repeated(-np.inf, np.nan, 7, -1, np.inf), "b": repeated(np.nan, 2, -3)})


def test_fully_masked_rows_of_attention():
    op = Builder()
    q, k, v = op.input("q", 3, 8), op.input("k", 8, 19), op.input("v", 19, 4)
    keep, scores = op.input("keep", 3, 19, dtype=bool), op.MatMul(q, k)
    weights = op.Softmax(op.Where(keep, scores, -np.inf))
    op.MatMul(weights, v)
    op.MatMul(op.Where(op.IsNaN(weights), 0.0, weights), v)
    op.MatMul(op.Softmax(op.Where(keep, scores, np.finfo(np.float32).min)), v)
    op.check({**op.feeds(), "keep": np.arange(19) < np.array([[0], [2], [19]])})


def test_old_softmax_spans_the_trailing_axes():
    op = Builder(12)
    op.Softmax(op.input("x", 2, 3, 4, 2), axis=-3)
    total = op.check()(normal(2, 3, 4, 2)).sum(axis=(1, 2, 3))
    np.testing.assert_allclose(total, 1, rtol=1e-5)


def test_variance_does_not_cancel_under_a_large_mean():
    op = Builder()
    op.LayerNormalization(op.input("x", 3, 32), np.ones(32, np.float32))
    spread = np.round(normal(3, 32) * 3) * np.float32([[1], [0], [1]])
    centred = spread - spread.mean(axis=1, keepdims=True)
    expected = centred / np.sqrt(spread.var(axis=1, keepdims=True) + 1e-5)
    got = tenjit.compile(op.model())(spread + np.float32([[20000], [4321], [-16000]]))
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_activations_do_not_overflow():
    op = Builder()
    x = op.input("x", 43)
    for name in ["Softplus", "Sigmoid", "Tanh", "Elu", "Mish", "LogSoftmax", "ReduceLogSumExp"]:
        getattr(op, name)(x)
    op.Gelu(x, approximate="tanh")
    op.check({"x": repeated(-900, -104, -20, -0.7, 20, 89, 900)})


def test_an_average_leaves_out_what_ceil_mode_adds():
    op = Builder(22)
    x = op.input("x", 1, 3, "h", "w")
    window = {"kernel_shape": [4, 3], "strides": [3, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    op.AveragePool(x, **window, count_include_pad=1)
    op.AveragePool(x, **window)
    op.check_sizes({"h": 7, "w": 6}, {"h": 9, "w": 5})


def test_odd_same_padding_goes_to_the_right_side():
    op = Builder()
    x = op.input("x", 1, 3, "h", "w")
    for side in ("SAME_UPPER", "SAME_LOWER"):
        op.Conv(x, normal(2, 3, 4, 3), strides=[3, 2], auto_pad=side)
    op.check_sizes({"h": 9, "w": 8}, {"h": 7, "w": 5})


def test_nearest_resize_stays_inside_the_input():
    op = Builder()
    x = op.input("x", 1, 2, 4, "w")
    for rounding in ("floor", "ceil"):
        op.Resize(x, "", [1.0, 1.0, 2.0, 8.0], nearest_mode=rounding)
    op.check_sizes({"w": 3}, {"w": 1})


def test_an_output_may_be_listed_twice():
    op = Builder()
    op.Neg(op.input("x", 3))
    op.Abs("x")
    model, x = op.model(), normal(3)
    model.graph.output.append(model.graph.output[0])
    first, between, second = tenjit.compile(model)(x)
    np.testing.assert_array_equal([first, between, second], [-x, abs(x), -x])
    assert not np.shares_memory(first, second)


def test_attention_whose_other_outputs_are_unread_is_one_kernel():
    op = Builder(23)
    x, mask = op.input("x", "b", "s", 16), op.input("mask", "b", 1, "s", "s")
    normed = op.LayerNormalization(x, normal(16))
    q, k, v = (op.MatMul(normed, normal(16, 16, seed=seed) / 4) for seed in range(3))
    y, *_ = op.Attention(q, k, v, mask, q_num_heads=2, kv_num_heads=2, outputs=4)
    result, model, feeds = op.Add(y, x), op.model(), op.feeds(b=2, s=5)
    del model.graph.output[:-1]
    compiled = tenjit.compile(model)
    assert any(kernel.name.startswith("attention") for kernel in compiled.kernels)
    assert_same(compiled.run(feeds), {result: ReferenceEvaluator(model).run(None, feeds)[0]})
