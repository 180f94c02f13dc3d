"""Each graph pass leaves a valid graph that computes the same values, and does its job."""

import math
from collections import Counter

import numpy as np
import pytest

from tenjit.compiler.pipeline import pipeline_for
from tenjit.dialect import Graph, TensorType, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attention, Gelu, LayerNorm, RmsNorm, Softmax
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import BFLOAT16, DTYPES, FLOATS, INTEGERS
from tenjit.dialect.verifier import verify
from tenjit.errors import InputError
from tenjit.target import host

PIPELINE = pipeline_for(host())
PASSES = {step.name: step for step in PIPELINE}
#: The pipeline, as far as it knows nothing of memory or of the target.
ORDER = [step.name for step in PIPELINE[: PIPELINE.index(PASSES["fold-into-weights"]) + 1]]
SIZES = {"b": 2, "s": 5, "t": 3}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -7.0, 1e-3, 300.0, math.inf, -math.inf, math.nan]


def run_pass(name, graph):
    PASSES[name].run(graph)
    verify(graph)


def trace(function, *specs):
    """A spec is a shape, whose strings are symbols, with an optional element type at its end."""
    graph = Graph()
    for number, spec in enumerate(specs):
        typed = spec and not isinstance(spec[-1], int | str)
        shape, dtype = (spec[:-1], spec[-1]) if typed else (spec, np.float32)
        shape = tuple(graph.symbol(n) if isinstance(n, str) else n for n in shape)
        graph.add_input(f"x{number}", TensorType(shape, np.dtype(dtype)))
    results = function(*graph.inputs)
    results = results if isinstance(results, tuple) else (results,)
    graph.set_outputs({f"y{number}": result for number, result in enumerate(results)})
    return graph


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def feeds_for(graph):
    feeds = []
    for seed, tensor in enumerate(graph.inputs):
        values = random(*(SIZES.get(str(n), n) for n in tensor.shape), seed=seed)
        feeds.append(values > -0.5 if tensor.dtype == bool else values.astype(tensor.dtype))
    return feeds


def optimise(graph, feeds=None, order=ORDER, exact=False):
    """Run the passes, comparing values after each. Returns the ops left that compute something."""
    feeds = feeds or feeds_for(graph)
    wanted = interpret(graph, feeds)
    for name in order:
        run_pass(name, graph)
        for got, want in zip(interpret(graph, feeds), wanted, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            if want.dtype not in FLOATS:
                np.testing.assert_array_equal(got, want, err_msg=name)
                continue
            got, want = got.astype(np.float64), want.astype(np.float64)
            tolerance = 0 if exact else 1e-5
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=name)
            if exact:
                assert (np.signbit(got) == np.signbit(want))[want == 0].all(), name
    names = (tensor.op.name for tensor in graph.tensors())
    return Counter(name for name in names if name not in ("view", "constant", "weight"))


def power(x, exponent):
    return elementwise(ops.Pow(), x, exponent)


# Exact rules


FLOAT_RULES = {
    "x + 0": lambda x: x + 0.0,
    "x + -0": lambda x: x + -0.0,
    "x - 0": lambda x: x - 0.0,
    "x - -0": lambda x: x - -0.0,
    "0 - x": lambda x: 0.0 - x,
    "x * 0": lambda x: x * 0.0,
    "x * 2 * 0": lambda x: x * 2.0 * 0.0,
    "x * 1 / 1": lambda x: x * 1.0 / 1.0,
    "x / -4": lambda x: x / -4.0,
    "x / 3": lambda x: x / 3.0,
    "x - x": lambda x: x - x,
    "-x": lambda x: -x,
    "-(-x)": lambda x: -(-x),  # noqa: B002
    "-(x + 1)": lambda x: -(x + 1.0),
    "(x - 300) * 0.75": lambda x: (x - 300.0) * 0.75,
    "clip": lambda x: fn.minimum(fn.maximum(x, -math.inf), math.inf),
    **{f"x ** {y}": lambda x, y=y: power(x, y) for y in (-1, 0, 0.5, 1, 2)},
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rule", FLOAT_RULES)
def test_floats_keep_nan_infinity_and_the_sign_of_zero(rule, dtype):
    # NumPy computes `x ** 0.5` as `sqrt(x)` for a scalar exponent, so that one is tested below.
    values = [v for v in SPECIAL if rule != "x ** 0.5" or math.copysign(1, v) > 0]
    graph = trace(FLOAT_RULES[rule], ("s", dtype))
    optimise(graph, [np.array(values, dtype)], exact=True)


def test_a_power_of_one_half_follows_c():
    graph = trace(lambda x: power(x, 0.5), (4,))
    run_pass("simplify", graph)
    (got,) = interpret(graph, [np.array([-0.0, -math.inf, 4, math.inf], np.float32)])
    assert got.tobytes() == np.array([0.0, math.inf, 2, math.inf], np.float32).tobytes()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_truncate_as_before(dtype):
    limits = np.iinfo(dtype)

    def function(x):
        neutral = fn.maximum(~~((x + 0) * 1 - 0), limits.min) | 0
        return neutral, x * 0, x / 2, x * 3 + 5, x & 0, x | ~x.like(0), x & ~x.like(0)

    feed = np.array([limits.min, limits.min + 1, 0, 7, limits.max], dtype)
    assert optimise(trace(function, ("s", dtype)), [feed]) == {"div": 1, "mul": 1, "add": 1}


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_cast_chains_lose_what_they_lost(source):
    if source in INTEGERS:
        feed = np.array([np.iinfo(source).min, 0, 3, np.iinfo(source).max - 2], source)
    else:
        feed = np.array([0, 1, 1.001, 100.3]).astype(source)
    graph = trace(lambda x: tuple(x.astype(t).astype(source) for t in DTYPES), (4, source))
    left = optimise(graph, [feed], ["simplify"], exact=True)
    assert (left["cast"] < 2 * (len(DTYPES) - 1)) == (source.itemsize < 8)


def test_slices_of_a_concat_read_its_parts():
    def function(x, y):
        both = fn.concat([x, y, x], 0)
        return both.narrow(0, x.shape[0], 3), both.narrow(0, 0, x.shape[0])

    assert not optimise(trace(function, ("s", 2), (3, 2)))


def test_an_op_on_broadcasts_runs_at_the_small_shape():
    graph = trace(lambda x, y: fn.exp(x.broadcast_to(y.shape)) * 2, (4,), ("b", 4))
    optimise(graph)
    assert {t.shape for t in graph.tensors() if not isinstance(t.op, ops.View)} == {(1, 4)}


# Constants and shapes


def test_a_view_of_a_weight_shares_its_memory():
    weight = random(16, 32)
    graph = trace(lambda x: x + x.graph.constant(weight).transpose([1, 0]).narrow(0, 4, 8), (8, 16))
    optimise(graph)
    (folded,) = graph.weights.values()
    assert folded.shape == (8, 16) and np.shares_memory(folded, weight)


def test_broadcast_constants_fold_on_their_bases():
    def function(x):
        return x + fn.exp(x.graph.constant(random(100)).broadcast_to(x.shape) * 2)

    graph = trace(function, ("b", 100))
    assert optimise(graph) == {"add": 1}
    assert [weight.size for weight in graph.weights.values()] == [100]


def test_an_outer_product_is_not_stored():
    def function(x):
        return x + x.graph.constant(random(100, 1)) * x.graph.constant(random(100))

    assert optimise(trace(function, (100, 100))) == {"add": 1, "mul": 1}


@pytest.mark.parametrize("odd", [None, 0, 501, 999])
def test_only_a_uniform_weight_becomes_a_scalar(odd):
    weight = np.zeros(1000, BFLOAT16)
    if odd is not None:
        weight[odd] = -0.0
    graph = trace(lambda x: x * x.graph.constant(weight), (1000, BFLOAT16))
    optimise(graph, order=["fold-constants"], exact=True)
    assert len(graph.weights) == (odd is not None)


def test_a_bad_constant_index_fails_the_call():
    graph = trace(lambda x: fn.take(x, x.graph.constant([0, 2, 4]), 0), (4,))
    for name in ORDER:
        run_pass(name, graph)
    with pytest.raises(InputError, match="index 4 is out of range"):
        interpret(graph, feeds_for(graph))


@pytest.mark.parametrize(
    ("indices", "gathers"),
    [([1, 3, 5], 0), ([-1, -2, -3], 0), ([[0, 1], [3, 4]], 0), ([2, 2], 0), ([0, 1, 3], 1)],
)
def test_evenly_spaced_indices_become_a_view(indices, gathers):
    graph = trace(lambda x: fn.take(x, x.graph.constant(indices), 1), ("b", 6, 2))
    assert optimise(graph)["gather"] == gathers


def test_arithmetic_on_sizes_needs_no_kernel_of_its_own():
    def function(x):
        sizes = fn.sizes(x.graph, x.shape)
        return fn.reduce(sizes * 3 - 7, "prod", [0]) / 2, sizes >= 0

    assert optimise(trace(function, ("b", "s"))) == {"sizes": 1}


def test_a_table_read_by_position_is_checked_at_the_call():
    def function(x):
        rows = fn.iota(x.graph, x.shape[0]) + 2
        return x + fn.take(x.graph.constant(random(7, 16)), rows, 0)

    graph = trace(function, ("s", 16))
    assert optimise(graph) == {"add": 1}
    assert interpret(graph, [random(0, 16)])[0].shape == (0, 16)
    with pytest.raises(InputError, match="out of range"):
        interpret(graph, [random(6, 16)])


# Scales


def test_a_scale_and_a_bias_meet_through_views():
    graph = trace(lambda x: 0.25 - (x * 3).transpose([1, 0]).reshape((-1,)), ("b", 4))
    assert optimise(graph) == {"scale_bias": 1}


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_norm_leaves_one_addition(groups):
    def function(x):
        bias, mean, gain, shift = (x.graph.constant(random(8, 1, 1, seed=n)) for n in range(4))
        w = x.graph.constant(random(8, 4 // groups, 3, 3))
        y = fn.conv(x, w, ops.Conv((1, 1), (1, 1), (1, 1), (1, 1), groups)) + bias
        return (y - mean) / fn.sqrt(gain * gain + 1) * fn.tanh(gain) + shift

    assert optimise(trace(function, ("b", 4, "s", 6))) == {"conv": 1, "add": 1}


def test_scales_on_both_sides_of_a_matmul_fold():
    def function(x):
        y = fn.matmul((x * 0.3).reshape((-1, 8)), x.graph.constant(random(8, 12))) + 1
        return 2 - y.reshape((*x.shape[:2], 3, 4)) * x.graph.constant(random(3, 4) / 4)

    assert optimise(trace(function, ("b", "s", 8))) == {"matmul": 1, "add": 1}


def test_a_scale_for_each_row_does_not_fold():
    def function(x):
        y = fn.matmul(x, x.graph.constant(random(12, 12)))
        return y.transpose([1, 0]) * x.graph.constant(random(12))

    assert optimise(trace(function, (12, 12))) == {"matmul": 1, "mul": 1}


# Raising


def softmax(x, axis=-1):
    e = fn.exp(x - fn.reduce(x, "max", [axis], keepdims=True))
    return e / fn.reduce(e, "sum", [axis], keepdims=True)


def mean(x, axes=(-1,)):
    return fn.mean(x, axes, keepdims=True)


@pytest.mark.parametrize("shape", [(4, 3, 6), ("b", "s", "t"), (1, "s", 8)], ids=str)
@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("kind", [Softmax, RmsNorm, LayerNorm])
def test_a_row_op_is_raised_from_its_definition(kind, axes, shape):
    op = kind(axes) if kind is Softmax else kind(axes, 0.125)

    def textbook(x):  # `LayerNorm`'s own definition also corrects the mean.
        return RmsNorm(axes, 0.125).expand(x - mean(x, axes))

    graph = trace(textbook if kind is LayerNorm else op.expand, shape)
    assert optimise(graph) == {op.name: 1}
    assert graph.outputs[0].op == op


ROOT = math.sqrt(2 / math.pi)
SPELLINGS = {
    "softmax": [softmax, lambda x: softmax(x.transpose([1, 0]))],
    "layer_norm": [
        lambda x: (x - mean(x)) / fn.sqrt(mean(power(x - mean(x), 2)) + 1e-5),
        lambda x: (x - mean(x)) / power(1e-5 + mean(power(x - mean(x), 2)), 0.5),
        lambda x: power(mean(power(x - mean(x), 2)), -0.5) * (x - mean(x)),
    ],
    "rms_norm": [
        lambda x: fn.sqrt(1 / (mean(x * x) + 1e-6)) * x,
        lambda x: x / fn.sqrt(fn.reduce(x * x, "sum", [1]) * (1 / 6) + 1e-6).unsqueeze(1),
    ],
    "gelu": [
        Gelu(False).expand,
        Gelu(True).expand,
        lambda x: x * (fn.erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda x: (0.5 + fn.erf(x * math.sqrt(0.5)) / 2) * x,
        lambda x: x * 0.5 * (fn.tanh((x + power(x, 3) * 0.044715) * ROOT) + 1),
        lambda x: 0.5 * x * (1 + fn.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ],
}


@pytest.mark.parametrize("first", [[], ["simplify", "form-scale-bias"]], ids=["plain", "scaled"])
@pytest.mark.parametrize(
    ("name", "spelling"), [(name, each) for name in SPELLINGS for each in SPELLINGS[name]]
)
def test_spellings(name, spelling, first):
    assert optimise(trace(spelling, ("b", 6)), order=first + ORDER) == {name: 1}


def test_gelu_of_a_scaled_value():
    graph = trace(lambda x: Gelu(False).expand(x * 3), ("b", 6))
    assert optimise(graph) == {"scale_bias": 1, "gelu": 1}


def test_a_maximum_broadcast_along_the_wrong_axis_is_no_softmax():
    def function(x):
        e = fn.exp(x - fn.reduce(x, "max", [1]))
        return e / fn.reduce(e, "sum", [1])

    assert "softmax" not in optimise(trace(function, (4, 4)))


def scores(q, k):
    return fn.matmul(q, k.move_axis(-1, -2))


def merged(x):
    return x.reshape((dims.product(x.shape[:2]), *x.shape[2:]))


def without_nans(w):
    return fn.where(fn.isnan(w), 0, w)


def through_merged_heads(q, k, v, keep, bias):
    s = scores(merged(q), merged(k)).reshape((*q.shape[:-1], k.shape[-2])) + bias
    return fn.matmul(merged(softmax(s)), merged(v))


def with_weights(weights):
    return lambda q, k, v, keep, bias: fn.matmul(weights(scores(q, k), keep, bias), v)


ATTENTIONS = {
    "plain": with_weights(lambda s, keep, bias: softmax(s)),
    "divided": with_weights(lambda s, keep, bias: softmax(bias + s / 5.656854)),
    "kept": with_weights(lambda s, keep, bias: softmax(fn.where(keep, s * 0.3, -1e9) + bias)),
    "dropped": with_weights(lambda s, keep, bias: softmax(fn.where(keep, -3, s) * 0.5)),
    "bias first": with_weights(lambda s, keep, bias: softmax(fn.where(~keep, s + bias, -2))),
    "two biases": with_weights(lambda s, keep, bias: softmax(s + bias + 2)),
    "masked rows": with_weights(
        lambda s, keep, bias: without_nans(softmax(fn.where(keep & (bias > 9), s, -math.inf)))
    ),
    "scaled operands": lambda q, k, v, *_: fn.matmul(softmax(scores(q * 0.6, k * 0.6)), v),
    "merged heads": through_merged_heads,
    "one matrix": lambda q, *_: fn.matmul(
        softmax(fn.matmul(q, q.graph.constant(random(4, 7)))), q.graph.constant(random(7, 2))
    ),
    "definition": lambda q, k, v, keep, bias: Attention(0.5, -9, True).expand(q, k, v, keep, bias),
}


def attention_inputs(batch, queries, keys):
    q, k, v = (batch, 3, queries, 4), (batch, 3, keys, 4), (batch, 3, keys, 6)
    return q, k, v, (queries, keys, bool), (batch, 1, 1, keys)


@pytest.mark.parametrize("sizes", [("b", "s", "t"), (2, 4, 4), (1, 1, "t")], ids=str)
@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_attention(spelling, sizes):
    left = optimise(trace(ATTENTIONS[spelling], *attention_inputs(*sizes)))
    assert left["attention"] == 1 and not {"matmul", "softmax", "mul", "div"} & set(left)


def test_layers_may_share_a_negated_mask():
    def function(x, keep):
        for _ in range(2):
            x = fn.matmul(softmax(fn.where(~keep, -1e9, scores(x, x))), x)
        return x

    assert optimise(trace(function, ("s", 4), ("s", "s", bool))) == {"attention": 2}


@pytest.mark.parametrize(
    "weights",
    [
        lambda s, keep, bias: softmax(s, -2),
        lambda s, keep, bias: softmax(s).transpose([0, 1, 3, 2]),
        lambda s, keep, bias: softmax((s + bias) * 0.5),
        lambda s, keep, bias: softmax(fn.where(keep, s, bias)),
        lambda s, keep, bias: softmax(s + fn.tanh(s)),
        lambda s, keep, bias: fn.where(keep, 0, softmax(s)),
    ],
)
def test_near_misses_of_attention(weights):
    assert "attention" not in optimise(trace(with_weights(weights), *attention_inputs(2, 4, 4)))


# The driver


def test_sources_follow_the_ops_and_not_their_shared_constants():
    def function(x):
        results = []
        for name, value in ("first", x), ("second", fn.exp(x)):
            with x.graph.source(f"{name} mul"):
                scaled = value * 2
            with x.graph.source(f"{name} add"):
                results.append(scaled + 1)
        return tuple(results)

    graph = trace(function, (4,))
    optimise(graph)
    sources = [set(output.sources) for output in graph.outputs]
    assert sources == [{"first mul", "first add"}, {"second mul", "second add"}]


def test_a_long_chain_needs_no_deep_recursion():
    def function(x):
        for _ in range(600):
            x = (x * x).transpose([1, 0]) + 1
        return x

    graph = trace(function, (2, 2))
    for name in ORDER:
        run_pass(name, graph)
    assert Counter(t.op.name for t in graph.tensors())["scale_bias"] == 600
