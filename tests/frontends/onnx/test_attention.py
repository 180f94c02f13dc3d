"""Attention as the standard spells it, and as ONNX Runtime's optimiser does."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import tenjit
from benchmarks.models import Workload
from tests.models.test_models import relative_error
from tests.support.onnx_tools import Builder, assert_same, normal

MS = {"domain": "com.microsoft"}


def attention_kernels(model):
    return sum(kernel.name.startswith("attention") for kernel in model.kernels)


def test_masked_grouped_and_cached_attention_is_one_kernel_each(device):
    op = Builder(25)
    q, (k, v) = op.input("q", "b", "s", 32), (op.input(name, "b", "t", 16) for name in "kv")
    past, keep = op.input("past", "b", 2, "p", 8), op.input("keep", "s", "t", dtype=bool)
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    op.Attention(q, k, v, "", past, past, **heads, is_causal=1, left_window_size=3, outputs=3)
    op.Attention(q, k, v, keep, "", "", op.input("lengths", "b", dtype=np.int64), **heads)
    model = tenjit.compile(op.model())
    assert attention_kernels(model) == 2
    for sizes in {"b": 2, "s": 5, "t": 7, "p": 3}, {"b": 1, "s": 1, "t": 1, "p": 0}:
        feeds = op.feeds(**sizes)
        feeds["keep"][0] = False
        names = [output.name for output in op.model().graph.output]
        want = ReferenceEvaluator(op.model()).run(None, feeds)
        assert_same(model.run(feeds), dict(zip(names, want)))


def test_a_nan_is_not_mistaken_for_a_masked_row():
    op = Builder(23)
    x = op.input("x", 1, 1, 2, 4)
    op.Attention(x, normal(1, 1, 3, 4), normal(1, 1, 3, 4), np.array([[1, 0, 1], [0, 0, 0]], bool))
    y = tenjit.compile(op.model())(np.full((1, 1, 2, 4), np.nan, np.float32))
    np.testing.assert_array_equal(y[0, 0], [[np.nan] * 4, [0] * 4])


def test_the_fused_ops_of_an_encoder(device):
    op = Builder(12).with_microsoft()
    ids, mask = (op.input(name, "b", "s", dtype=np.int32) for name in ("ids", "mask"))
    tables = normal(20, 16), normal(9, 16), normal(2, 16), normal(16), normal(16, seed=1)
    x, lengths = op.EmbedLayerNormalization(ids, mask, *tables, mask, **MS, outputs=2)
    y = op.Attention(x, normal(16, 48) / 4, normal(48), lengths, num_heads=2, **MS)
    y = op.SkipLayerNormalization(y, x, *tables[3:], normal(16, seed=2), **MS)
    y = op.FastGelu(op.BiasGelu(op.LayerNormalization(y, *tables[3:]), normal(16), **MS), **MS)
    y = op.MultiHeadAttention(y, x, x, normal(48), mask, num_heads=4, scale=0.3, **MS)
    y = op.SkipSimplifiedLayerNormalization(op.QuickGelu(y, **MS), x, normal(16), **MS)
    y = op.SimplifiedLayerNormalization(op.Gelu(y, **MS), normal(16))
    op.FusedMatMul(y, x, transB=1, alpha=0.5, **MS)
    calls = [op.feeds(b=2, s=7), op.feeds(b=1, s=1)]
    for feeds in calls:
        feeds["mask"][:] = 1
        feeds["mask"][0, 4:] = 0
    assert attention_kernels(op.check(*calls)) == 2


@pytest.mark.slow
def test_every_mask_and_cache_of_the_fused_ops(device):
    op = Builder().with_microsoft()
    x, memory = op.input("x", "b", "s", 16), op.input("memory", "b", 2, 5, 8)
    w, bias = normal(16, 48) / 4, normal(48)
    rows, square = (op.input(n, "b", *s, dtype=np.int32) for n, s in [("r", "s"), ("q", "ss")])
    scores, past = op.input("scores", 1, 2, "s", "s"), op.input("past", 2, "b", 2, 5, 8)
    fixed = {"num_heads": 2, **MS}
    op.Attention(x, w, bias, rows, "", scores, mask_filter_value=-3.0, **fixed)
    op.Attention(x, w, bias, square, **fixed)
    op.Attention(x, w, bias, np.int32([3, 4, 1, 0]), **fixed)
    op.Attention(x, w, bias, "", past, unidirectional=1, outputs=2, **fixed)
    op.Attention(x, w, bias, qkv_hidden_sizes=[12, 12, 24], **fixed)
    op.MultiHeadAttention(x, x, x, bias, "", "", memory, memory, outputs=3, **fixed)
    op.MultiHeadAttention(x, x, x, "", np.int32([3, 2]), scores, unidirectional=1, **fixed)
    op.MultiHeadAttention(x, memory, op.Neg(memory), bias, **fixed)
    codes = op.Cast(op.Mul(op.Abs(x), 30.0), to=onnx.TensorProto.UINT8)
    weights, scales = (w * 50).astype(np.int8), (0.02, 0.01)
    op.QAttention(codes, weights, bias, *scales, rows, np.uint8(20), np.int8(1), **fixed)
    op.SkipLayerNormalization(x, normal(4, 16), bias[:16], outputs=4, **MS)
    op.FusedMatMul(memory, memory, transA=1, transBatchA=1, transBatchB=1, **MS)
    op.check(op.feeds(b=2, s=4))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"local_window_size": 3, "rotary_interleaved": 1}, marks=pytest.mark.slow),
        pytest.param({"softcap": 2.0, "scale": 0.5}, marks=pytest.mark.slow),
    ],
    ids=["plain", "window", "softcap"],
)
def test_a_decoder_takes_a_prompt_and_then_steps(options):
    op = Builder().with_microsoft()
    q, (k, v) = op.input("q", "b", "s", 64), (op.input(name, "b", "s", 32) for name in "kv")
    past = [op.input(name, "b", 2, "p", 16) for name in ("keys", "values")]
    last, mask = op.input("last", "b", dtype=np.int32), op.input("mask", "b", "t")
    total = op.Cast(op.Gather(op.Shape(mask), 1), to=onnx.TensorProto.INT32)
    tables = np.cos(normal(12, 8)), np.sin(normal(12, 8))
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, **options, **MS}
    op.GroupQueryAttention(q, k, v, *past, last, total, *tables, outputs=3, **options)
    op.RotaryEmbedding(q, np.int64([2]), *tables, **MS)
    partial = {"num_heads": 2, "rotary_embedding_dim": 16, "interleaved": 1}
    places = op.Cast(op.Abs(op.ReduceMax(q, [2], keepdims=0)), to=onnx.TensorProto.INT64)
    op.RotaryEmbedding(q, places, *tables, **partial, **MS)
    op.check(
        op.feeds(b=2, s=5, p=0, t=5) | {"last": np.int32([4, 4])},
        op.feeds(b=2, s=1, p=5, t=6) | {"last": np.int32([5, 2])},
        op.feeds(b=1, s=3, p=4, t=7) | {"last": np.int32([6])},
    )


def test_causal_attention_with_any_number_of_keys():
    op = Builder().with_microsoft()
    q, k, past = op.input("q", 1, "s", 16), op.input("k", 1, "t", 16), op.input("p", 1, 2, 2, 8)
    causal = {"num_heads": 2, "unidirectional": 1, **MS}
    op.MultiHeadAttention(q, k, op.Neg(k), **causal)
    op.MultiHeadAttention(q, k, k, "", "", "", past, past, outputs=3, **causal)
    op.check(*(op.feeds(s=s, t=t) for s, t in [(3, 7), (1, 4), (4, 4), (5, 2), (12, 40)]))


def test_grouped_attention_reads_position_ids_as_onnx_runtime_does():
    op = Builder().with_microsoft()
    x, past = op.input("x", "b", "s", 32), op.input("past", "b", 2, "p", 16)
    last, total = op.input("last", "b", dtype=np.int32), op.input("total", dtype=np.int32)
    ids, tables = op.input("ids", "b", "n", dtype=np.int64), (normal(24, 8), normal(24, 8, seed=1))
    options = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, **MS}
    defaults = {"causal": 1, "qk_output": 0, "sliding_window_cache": 0, "qk_norm_epsilon": 1e-6}
    options |= defaults | {"k_quant_type": "NONE", "v_quant_type": "NONE"}
    op.GroupQueryAttention(x, x, x, past, past, last, total, *tables, ids, outputs=3, **options)

    def call(steps, before, ids):
        batch, length = len(ids), before + steps
        given = {"last": np.int32([length - 1] * batch), "total": np.array(length, np.int32)}
        return op.feeds(b=batch, s=steps, p=before, n=0) | given | {"ids": np.int64(ids)}

    op.check(
        call(3, 0, [[4, 0, 9], [7, 7, 1]]),
        call(1, 0, [[5], [9]]),
        call(1, 4, [[5], [9]]),
        call(3, 2, [[8, 1, 6]]),
        call(2, 2, [[8, 1, 6]]),
    )


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([normal(8, 24)], {}, "'num_heads' is required"),
        ([normal(8, 24)], {"num_heads": 3}, "cannot reshape"),
        ([normal(8, 24)], {"num_heads": 0}, "heads"),
        ([normal(8, 25)], {"num_heads": 2}, "cannot split"),
        ([normal(8, 24), "", np.int32([1, 2, 3])], {"num_heads": 2}, "does not fit"),
        ([normal(8, 24)], {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
    ],
)
def test_a_bad_fused_node_is_named(inputs, attributes, message):
    op = Builder().with_microsoft()
    op.Attention(op.input("x", 1, 4, 8), *inputs, **attributes, **MS)
    with pytest.raises(tenjit.Error, match=f"(?s)(?=.*attention0).*{message}"):
        tenjit.compile(op.model())


@pytest.mark.slow
def test_minilm_as_the_optimiser_leaves_it(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    workload, path = Workload("minilm", 3, 37), tmp_path / "optimised.onnx"
    optimised = optimize_model(str(workload.path), "bert", 12, 384, opt_level=0)
    optimised.save_model_to_file(str(path))
    assert {"Attention", "SkipLayerNormalization"} <= {node.op_type for node in optimised.nodes()}
    model, feeds = tenjit.compile(path), workload.feeds()
    feeds["attention_mask"][-1, 20:] = 0
    assert attention_kernels(model) == 6
    assert relative_error(model, onnxruntime.InferenceSession(path), feeds) < 1e-4
