"""Block-quantized arrays, against the `gguf` package's decoding and a product in NumPy."""

import gguf
import numpy as np
import pytest

import tenjit
from tenjit import QuantizedArray
from tenjit.dialect import functions as fn
from tests.support.harness import CPUS, GPU, assert_close, compile_graph, cpu, random, trace

FORMATS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"]
RARER = ["q2_k", "q3_k", "iq4_nl", "iq4_xs", "tq2_0", "mxfp4"]


def blocks(format, rows, depth):
    """Random bytes, but for the blocks whose scales they would make huge or tiny."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * depth // elements
    pool = np.random.default_rng(size).integers(0, 256, (count * 60, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(gguf.dequantize(pool, kind)).max(-1)
    data = np.resize(pool[(peaks > 0.1) & (peaks < 30)], (count, size)).reshape(rows, -1)
    return QuantizedArray(data, format), gguf.dequantize(data, kind)


def in_8_bits(x):
    parts = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    steps = abs(parts).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(parts * (1 / np.maximum(steps, 1e-30))) * steps).reshape(x.shape).astype(float)


@pytest.mark.parametrize("format", FORMATS + RARER)
def test_decoding_is_that_of_gguf(format):
    q, want = blocks(format, 3, 512)
    np.testing.assert_array_equal(q.dequantize(), want)


@pytest.mark.parametrize(
    ("target", "formats"),
    [
        (cpu("x86-64-v3"), ["q8_0", "q4_0", "q4_k", "q6_k"]),
        (cpu("x86-64"), ["q5_k"]),
        (cpu("x86-64-v4"), ["q8_0"]),
        (GPU, ["q8_0", "q4_0", "q5_1", "q6_k"]),
        *(
            pytest.param(target, FORMATS + RARER, marks=pytest.mark.slow)
            for target in [*map(cpu, CPUS), GPU]
        ),
    ],
)
def test_products_and_gathers(target, formats):
    matrices = [blocks(format, 43, 512) for format in formats]

    def traced(x, indices):
        tensors = [q._planes.trace(x.graph) for q, _ in matrices]
        products = (fn.matmul(x, w.move_axis(0, 1)) + 1 for w in tensors)
        return *products, *(fn.take(w, indices, 0) for w in tensors)

    model = compile_graph(trace(traced, (["n", 512], np.float32), ([2], np.int64)), target)
    assert sum("quantized_matmul" in kernel.name for kernel in model.kernels) == len(formats)
    for rows in 1, 0, 4, 11, 70:
        x = random(rows, 512)
        x[1:2], x[2:3], x[3:4, :32] = 1, -1, 0  # The largest sums, and a block without a scale.
        results = model(x, [42, -43])
        for product, gathered, (_, w) in zip(results, results[len(formats) :], matrices):
            assert_close(product, in_8_bits(x) @ w.T + 1)
            np.testing.assert_array_equal(gathered, w[[42, 0]])


@pytest.mark.parametrize(
    ("target", "format"),
    [
        (cpu("x86-64-v3"), "q8_0"),
        (GPU, "q4_0"),
        *(pytest.param(t, "q4_k", marks=pytest.mark.slow) for t in [*map(cpu, CPUS), GPU]),
    ],
)
def test_each_row_picks_its_matrices(target, format):
    flat, w = blocks(format, 5 * 43, 256)
    stack = QuantizedArray(flat._blocks, format, (5, 43, 256))

    def traced(x, picks):
        matrices = fn.take(stack._planes.trace(x.graph), picks, 0).move_axis(-1, -2)
        return fn.matmul(x.unsqueeze(1, 2), matrices) + 1

    model = compile_graph(trace(traced, (["n", 256], np.float32), (["n", 3], np.int64)), target)
    assert model.kernels[-1].name.startswith("quantized_matmul")
    for rows in 1, 0, 11, *[700] * (target != GPU):
        x, picks = random(rows, 256), np.random.default_rng(0).integers(-5, 5, (rows, 3))
        want = in_8_bits(x)[:, None, None] @ w.reshape(5, 43, 256)[picks].mT + 1
        assert_close(model(x, picks), want)
    with pytest.raises(tenjit.InputError, match="index 5 is out of range"):
        model(random(1, 256), [[0, 5, 1]])


def test_the_option_weights_rounds_a_stack():
    w, x, picks = random(4, 24, 64), random(3, 2, 64), np.array([3, 0, 3])
    model = tenjit.compile(lambda x, picks: x @ w[picks].mT, x, picks, weights="q4_0")
    rounded = QuantizedArray.quantize(w, "q4_0").dequantize()
    assert_close(model(x, picks), in_8_bits(x) @ rounded[picks].mT)


def test_matrices_are_joined():
    (a, first), (b, second) = blocks("q4_k", 3, 256), blocks("q4_k", 5, 256)
    np.testing.assert_array_equal(QuantizedArray.join([a, b]).dequantize(), [*first, *second])
    with pytest.raises(tenjit.InputError, match="differ only in their rows"):
        QuantizedArray.join([a, blocks("q8_0", 3, 256)[0]])


@pytest.mark.parametrize("pairs", [1, 6, 71])
def test_the_widest_codes_do_not_saturate(pairs):
    w = np.repeat(np.float32([[127], [-127]]), 64, 1)
    q, x = QuantizedArray.quantize(w), np.tile(w, (pairs, 1))
    np.testing.assert_array_equal(tenjit.jit(lambda x: x @ q.T)(x), x @ w.T)


def test_a_function_uses_one_in_any_way(device):
    (q, w), other = blocks("q4_0", 32, 64), QuantizedArray.quantize(random(2, 3, 32))

    def function(x, other):
        return x @ q.T, q @ x[0], x[:, :32] @ q, q[3] * 2, other.sum(1), q[x.argmax(1) % 32]

    x = random(3, 64)
    x[2, 5] = np.nan
    got, want = tenjit.jit(function)(x, other), function(x, np.asarray(other))
    assert_close(got[0], in_8_bits(x) @ w.T)
    assert_close(got[1], w @ in_8_bits(x[0]))
    for actual, expected in zip(got[2:], want[2:]):
        assert_close(actual, expected)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_the_option_weights_rounds_as_gguf_does(format):
    w, odd, x = random(96, 128), random(128, 5)[:100], random(2, 96)
    kind = gguf.GGMLQuantizationType[format.upper()]
    rounded = gguf.dequantize(gguf.quantize(w.T, kind), kind)
    np.testing.assert_array_equal(QuantizedArray.quantize(w.T, format).dequantize(), rounded)
    model = tenjit.compile(lambda x: (x @ w)[:, :100] @ odd, x, weights=format)
    assert_close(model(x), (in_8_bits(x) @ rounded.T)[:, :100] @ odd)
    assert model.executable.artifact.weights.nbytes < w.nbytes / 2.5


def test_bad_arrays_are_refused():
    with pytest.raises(tenjit.UnsupportedError, match="'q9_9' is not among q4_0"):
        QuantizedArray(bytes(18), "q9_9")
    with pytest.raises(tenjit.InputError, match=r"expected 36 bytes for \[2, 32\] in q4_0, got 35"):
        QuantizedArray(bytes(35), "q4_0", (2, 32))
    with pytest.raises(tenjit.InputError, match="whole blocks of 32"):
        QuantizedArray.quantize(random(4, 33))
    with pytest.raises(tenjit.InputError, match="cannot hold a value of nan"):
        QuantizedArray.quantize(np.full(32, np.nan))
    q = QuantizedArray.quantize(random(2, 32))
    with pytest.raises(tenjit.Error, match="read-only"):
        tenjit.jit(lambda x: q.__setitem__(0, x))(random(32))
