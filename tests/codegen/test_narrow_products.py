"""Products of bytes and of half weights, against NumPy and PyTorch in 64 bits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tenjit
from tenjit.codegen.host.cpu import CpuHost
from tenjit.compiler.pipeline import pipeline_for, run_passes
from tenjit.dialect import Graph, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8
from tenjit.frontends.decompositions.quantization import centred, integer_matmul
from tenjit.target import TARGETS, Target
from tests.support.harness import GPU, assert_close, compile_graph, cpu, random, trace
from tests.support.onnx_tools import Builder


class WithQuads(Target):
    """Takes VNNI's schedule, with the instruction spelt out."""

    has_quad_dot = True
    has_small_quad_dot = False


def vnni():
    return WithQuads(**vars(cpu("x86-64-v4")))


INTEGER_TARGETS = {"sse2": lambda: cpu("x86-64"), "avx2": lambda: cpu("x86-64-v3"), "vnni": vnni}
INTEGER_TARGETS["gpu"] = lambda: GPU


def bytes_of(dtype, *shape, limit=None):
    """Half of them at the ends of their range, where a sum would saturate."""
    low, high = (-limit, limit) if limit else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.random.default_rng(shape).integers(2 * low - 128, 2 * high + 128, shape)
    return values.clip(low, high).astype(dtype)


def weight_bytes(model):
    tensors = Graph(model.ir("fused")).tensors()
    return sum(tensor.type.nbytes for tensor in tensors if isinstance(tensor.op, ops.Weight))


@pytest.mark.parametrize("name", INTEGER_TARGETS)
def test_integer_matmuls_are_exact(name):
    full, small = bytes_of(INT8, 1099, 37), bytes_of(INT8, 1099, 70, limit=64)
    unsigned, zeros = bytes_of(UINT8, 1099, 3), np.array([0, 131, 255], UINT8)

    def products(x, zero, by_row):
        constant = x.graph.constant
        signed = x.astype(INT8)
        return [
            integer_matmul(x, constant(full), zero, None),
            integer_matmul(signed, constant(small), constant(-7, INT8), None),
            integer_matmul(x, constant(unsigned), by_row, constant(zeros)),
        ]

    graph = trace(products, (("n", 1099), UINT8), ((), UINT8), (("n", 1), UINT8))
    model = compile_graph(graph, INTEGER_TARGETS[name]())
    assert narrow_products(model) == 3
    for rows in 0, 1, 2, 15:
        x, by_row = bytes_of(UINT8, rows, 1099), bytes_of(UINT8, rows, 1)
        wide = x.astype(np.int64)
        wants = [
            (wide - 200) @ full,
            (x.astype(INT8).astype(np.int64) + 7) @ small,
            (wide - by_row) @ (unsigned.astype(np.int64) - zeros),
        ]
        for got, want in zip(model(x, np.uint8(200), by_row), wants, strict=True):
            assert_close(got, want)


@pytest.mark.parametrize(
    ("name", "channels", "groups", "dtype"),
    [
        ("avx2", 3, 1, UINT8),
        ("vnni", 16, 2, INT8),
        ("vnni", 18, 1, UINT8),
        ("gpu", 3, 1, UINT8),
        ("gpu", 32, 2, INT8),
    ],
    ids=str,
)
def test_an_integer_convolution_pads_with_its_zero_point(name, channels, groups, dtype):
    w, w_zero = bytes_of(UINT8, 10, channels // groups, 3, 2), bytes_of(UINT8, 10, 1, 1, 1)
    op = ops.Conv(
        strides=(2, 1), dilations=(1, 1), pad_before=(1, 2), pad_after=(1, 2), groups=groups
    )

    def convolve(x, zero):
        return fn.conv(centred(x, zero), centred(*map(x.graph.constant, (w, w_zero))), op)

    graph = trace(convolve, ((2, channels, 5, 7), dtype), ((), dtype))
    model = compile_graph(graph, INTEGER_TARGETS[name]())
    assert narrow_products(model) == 1
    x = bytes_of(dtype, 2, channels, 5, 7)
    operands = (torch.from_numpy(a.astype(np.float64) - z) for a, z in [(x, 100), (w, w_zero)])
    want = torch.conv2d(*operands, None, (2, 1), (1, 2), 1, groups).numpy()
    assert_close(model(x, dtype.type(100)), want.astype(INT32))


def test_an_integer_convolution_with_one_filter():
    x, w = bytes_of(UINT8, 1, 1, 3, 3), bytes_of(INT8, 1, 1, 2, 2)
    op = ops.Conv((1, 1), (1, 1), (0, 0), (0, 0), 1)
    graph = trace(
        lambda x: fn.conv(x.astype(INT32), x.graph.constant(w, INT32), op), (x.shape, UINT8)
    )
    model = compile_graph(graph)
    assert narrow_products(model) == 1
    assert_close(model(x), torch.conv2d(*(torch.from_numpy(a).int() for a in (x, w))).numpy())


def narrow_products(model):
    lines = model.ir("fused").splitlines()
    return sum(("tj.matmul" in line or "tj.conv" in line) and "xi8>)" in line for line in lines)


def test_dequantized_operands_are_multiplied_as_integers():
    op, scales = Builder(), np.linspace(0.01, 0.02, 20, dtype=FLOAT32)
    w, filters = bytes_of(INT8, 8, 20), random(20, 4, 1, 1)
    x = op.DequantizeLinear(op.input("x", 1, 4, 3, 8, dtype=UINT8), 0.5, np.uint8(3))
    op.MatMul(x, op.DequantizeLinear(w, scales, axis=1))
    steps = op.QuantizeLinear(filters, scales, np.zeros(20, INT8), axis=0)
    op.Conv(x, op.DequantizeLinear(steps, scales, axis=0))
    op.MatMul(x, op.DequantizeLinear(w, scales[:8], axis=0))  # No scale can follow the sum.
    model = tenjit.compile(op.model(), cache=False)
    assert narrow_products(model) == 2
    given = bytes_of(UINT8, 1, 4, 3, 8)
    real, each = (given - 3.0) * 0.5, scales[:, None]
    rounded = np.rint(filters[..., 0, 0] / each).clip(-128, 127) * each
    wants = real @ (w * scales), np.einsum("nchw,fc->nfhw", real, rounded), real @ (w * each[:8])
    for got, want in zip(model(given), wants, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (replace(v4 := TARGETS["x86-64-v4"], features=v4.features | {"avx512vnni"}), "vpdpbusd"),
        (TARGETS["aarch64"], "smull"),
    ],
    ids=["vnni", "neon"],
)
def test_other_cpus_get_their_own_instruction(target, instruction):
    w = bytes_of(INT8, 64, 64)
    graph = trace(lambda x: integer_matmul(x, x.graph.constant(w), None, None), ((6, 64), UINT8))
    run_passes(graph, pipeline_for(target))
    assert instruction in CpuHost(graph, target).compile().stages["asm"]()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("x86-64", FLOAT16), ("x86-64-v3", FLOAT16), ("x86-64-v4", BFLOAT16), ("gpu", BFLOAT16)],
    ids=str,
)
def test_weights_given_as_halves_stay_halves(name, dtype):
    w = random(128, 301, dtype=dtype)

    def product(x):
        return fn.matmul(x, x.graph.constant(w).astype(FLOAT32).transpose([1, 0]))

    rows = 5 if name == "gpu" else "n"
    model = compile_graph(
        trace(product, ((rows, 301), FLOAT32)), GPU if name == "gpu" else cpu(name)
    )
    assert weight_bytes(model) == w.nbytes
    for count in [5] if name == "gpu" else [1, 2, 3, 20]:
        x = random(count, 301)
        assert_close(model(x), x @ w.T.astype(np.float64))


@pytest.mark.parametrize(("weights", "dtype"), [("f16", FLOAT16), ("bf16", BFLOAT16)])
def test_the_option_rounds_weights_and_stores_a_tied_table_once(weights, dtype):
    table, ids = random(16384, 64), np.array([5, 16383, 77])
    model = tenjit.compile(lambda i: np.take(table, i, 0) @ table.T, ids, weights=weights)
    assert weight_bytes(model) == table.nbytes // 2
    rounded = table.astype(dtype).astype(np.float64)
    assert_close(model(ids), rounded[ids] @ rounded.T)


def test_the_option_applies_to_a_matrix_times_a_vector():
    w, x = random(32, 64), random(64)
    model = tenjit.compile(lambda x: w @ x, x, weights="f16")
    assert weight_bytes(model) == w.nbytes // 2
    assert_close(model(x), w.astype(FLOAT16).astype(np.float64) @ x)


def test_weights_that_do_not_fit_are_refused():
    w = random(9, 9) * 1e6
    with pytest.raises(tenjit.Error, match="overflows float16"):
        tenjit.compile(lambda x: x @ w, w, weights="f16")
    with pytest.raises(tenjit.Error, match="option weights must be one of f16, bf16"):
        tenjit.compile(lambda x: x @ w, w, weights="f8")
