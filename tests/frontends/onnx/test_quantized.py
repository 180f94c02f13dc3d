"""Quantized graphs. Integers must agree exactly."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx.reference import ReferenceEvaluator

import tenjit
from benchmarks.models import Workload
from tenjit.frontends.decompositions.quantization import FORMATS
from tests.frontends.onnx.test_attention import MS
from tests.models.test_models import relative_error
from tests.support.onnx_tools import Builder, assert_same, normal


def codes(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    generator = np.random.default_rng(shape)
    return generator.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def scales(*shape):
    return abs(normal(*shape)) / 50 + np.float32(0.01)


def test_quantizing_rounds_to_even_and_saturates(device):
    op = Builder(21)
    x = op.input("x", "n", 7)
    op.QuantizeLinear(x, 0.5)
    op.DequantizeLinear(op.keep(op.QuantizeLinear(x, 0.5, np.int16(-3))), 0.5, np.int16(-3))
    for scale, zero, how in [
        (scales(7), codes(7, dtype=np.int8), {}),
        (scales(3, 3), codes(3, 3), {"block_size": 3}),
    ]:
        op.DequantizeLinear(op.keep(op.QuantizeLinear(x, scale, zero, **how)), scale, zero, **how)
    op.DynamicQuantizeLinear(x, outputs=3)
    ties = np.resize(np.float32([0.25, 0.75, -0.25, -1.25, 1e9, -1e9, 127.25]), (3, 7))
    op.check(op.feeds(n=3), {"x": ties}, {"x": np.zeros((3, 7), np.float32)})


def test_integer_products_are_exact(device):
    op = Builder(21)
    a, image = op.input("a", "n", 2, 1100, dtype=np.uint8), op.input("i", 1, 4, "h", 6, dtype="u1")
    b, w, zero = codes(1100, 5) | 0xE0, codes(6, 2, 3, 3), np.uint8(7)
    op.MatMulInteger(a, b, zero, codes(5) // 16)  # The sums are beyond what float32 holds.
    op.QLinearMatMul(a, 0.01, zero, b, scales(5), codes(5), 97.3, zero)
    window = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}
    op.ConvInteger(image, w, np.uint8(130), zero, **window)
    bias = codes(6).astype(np.int32)
    op.QLinearConv(image, 0.02, zero, w, scales(6), np.uint8([99] * 6), 0.73, zero, bias, **window)
    op.check({"a": codes(3, 2, 1100) | 0x80, "i": codes(1, 4, 5, 6)})


def test_the_quantized_ops_of_onnx_runtime():
    op = Builder().with_microsoft()
    x, a = op.input("x", "n", 40), op.input("a", "n", 40, dtype=np.uint8)
    b, zero = codes(40, 3), np.uint8(120)
    op.DynamicQuantizeMatMul(x, b, scales(3), codes(3), normal(3), **MS)
    op.MatMulIntegerToFloat(a, b, 0.02, scales(3), zero, codes(3), **MS)
    op.QGemm(a, 0.02, zero, b.T, 0.01, zero, np.int32([5, -900, 7]), 0.37, zero, transB=1, **MS)
    nibbles = {"K": 40, "N": 3, "block_size": 16, "bits": 4, **MS}
    op.MatMulNBits(x, codes(3, 3, 8), scales(9), **nibbles)
    op.MatMulNBits(x, codes(3, 3, 8), scales(9), codes(6), "", normal(3), **nibbles)
    for name in "QLinearAdd", "QLinearMul":
        getattr(op, name)(a, 0.0213, zero, codes(40), 0.0171, zero, 0.0337, zero, **MS)
    for name in "QLinearSigmoid", "QLinearLeakyRelu":
        getattr(op, name)(a, 0.0213, zero, 0.0137, zero, **MS)
    op.QLinearSoftmax(a, 0.0213, zero, 1 / 256, np.uint8(0), opset=13, axis=-1, **MS)
    window = {"kernel_shape": [3], "strides": [2], "pads": [1, 0], **MS}
    op.QLinearAveragePool(op.Reshape(a, [0, 4, 10]), 0.0213, zero, 0.0171, zero, **window)
    op.QLinearConcat(0.0337, zero, a, 0.0213, zero, a, 0.0511, np.uint8(3), axis=1, **MS)
    op.QLinearGlobalAveragePool(op.Reshape(a, [0, 2, 4, 5]), 0.0213, zero, 0.0071, zero, **MS)
    op.check(op.feeds(n=4) | {"a": codes(4, 40)})


def test_weights_narrower_than_a_byte_or_in_float8():
    op = Builder(21)
    x = op.input("x", 3, 5)
    for dtype in ml_dtypes.int4, ml_dtypes.uint4:
        w, zeros = codes(3, 5, dtype=dtype), codes(3, 3, dtype=dtype)
        op.Add(x, op.DequantizeLinear(w, scales(3, 3), zeros, block_size=2))
    for dtype in ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2:
        op.Add(x, op.DequantizeLinear(normal(3, 5).astype(dtype), scales(5)))
    op.check()


def test_quantizing_to_four_bits_is_refused():
    op = Builder(21)
    op.QuantizeLinear(op.input("x", 4), 0.5, np.array(1, ml_dtypes.int4))
    with pytest.raises(tenjit.UnsupportedError, match="int4"):
        tenjit.compile(op.model())


@pytest.mark.parametrize(
    "names", [["q5_1", "q4_k"], pytest.param(FORMATS, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_gguf_blocks(names):
    op, feeds = Builder(29), {}
    for name in names:
        layout = FORMATS[name]
        feeds[name] = codes(6 * layout.nbytes)
        x = op.input(name, 6 * layout.nbytes, dtype=np.uint8)
        op.DequantizePacked(x, format=f"gguf:{name}", shape=[3, 2 * layout.elements])
    model = op.model()
    with np.errstate(all="ignore"):
        want = ReferenceEvaluator(model).run(None, feeds)
    assert_same(
        tenjit.compile(model).run(feeds), {o.name: y for o, y in zip(model.graph.output, want)}
    )


@pytest.mark.slow
def test_quantized_minilm():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    model, session = tenjit.compile(path), onnxruntime.InferenceSession(path)
    lengths = range(4, 44, 2)
    errors = [relative_error(model, session, Workload("minilm", 1, n).feeds()) for n in lengths]
    # One activation that rounds the other way can grow to a tenth of the result, as it also does
    # between ONNX Runtime's own levels of optimisation. Without one, the results are the same.
    assert np.mean(errors) < 0.05
    assert np.median(errors) < 1e-4
