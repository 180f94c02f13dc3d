"""The option `precision`, and products of bfloat16, on each kind of CPU that this one can play."""

import numpy as np
import pytest

from tenjit.dialect import control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attention
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import BFLOAT16, FLOAT32
from tenjit.target import AMX
from tests.support.harness import assert_close, compile_graph, cpu, random, trace, with_unit

BFLOAT16_UNITS, INT8_UNITS = ["amx", "zen4"], ["amx", "vnni", "avx2"]


def rounded(x):
    return x.astype(BFLOAT16).astype(np.float64)


def convolve(x, w, stride=1, pad=0, groups=1):
    """In float64, of `[batch, height, width, channels]` by `[*window, channels, filters]`."""
    x = np.pad(x.astype(np.float64), [(0, 0), (pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))[
        :, ::stride, ::stride
    ]
    pairs = zip(np.split(windows, groups, 3), np.split(w, groups, 3))
    return np.concatenate([np.einsum("bhwcij,ijcf->bhwf", *pair) for pair in pairs], -1)


def conv_op(stride=1, pad=0, groups=1):
    return ops.Conv((stride, stride), (1, 1), (pad, pad), (pad, pad), groups)


def row_errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def linear(w, unit, rows="m", **options):
    def program(x):
        return fn.matmul(x, x.graph.constant(w)) + 1

    graph = trace(program, ([rows, len(w)], FLOAT32))
    return compile_graph(graph, with_unit(unit), **options), graph


@pytest.mark.parametrize("unit", BFLOAT16_UNITS)
@pytest.mark.parametrize("k, n", [(64, 96), (37, 45), (1100, 70)])
def test_bf16_is_the_product_of_the_rounded_operands(unit, k, n):
    w = random(k, n)
    model, _ = linear(w, unit, precision="bf16")
    for m in 0, 1, 16, 17, 32, 75, 300:
        x = random(m, k)
        assert_close(model(x), rounded(x) @ rounded(w) + 1)


@pytest.mark.parametrize("unit", BFLOAT16_UNITS)
@pytest.mark.parametrize("transposed", [False, True], ids=["row-major", "column-major"])
@pytest.mark.parametrize("m, k, n", [("m", 96, 50), (600, 64, 64), (40, 2080, 33)])
def test_bf16_rounds_weights_that_are_inputs(unit, transposed, m, k, n):
    def program(x, w):
        return fn.matmul(x, w.move_axis(0, 1) if transposed else w)

    graph = trace(program, ([m, k], FLOAT32), ([n, k] if transposed else [k, n], FLOAT32))
    model, w = compile_graph(graph, with_unit(unit), precision="bf16"), random(k, n)
    for x in (random(rows, k) for rows in ([3, 70] if m == "m" else [m])):
        assert_close(model(x, w.T if transposed else w), rounded(x) @ rounded(w))


@pytest.mark.parametrize("unit", BFLOAT16_UNITS)
def test_a_batch_of_bfloat16_products_takes_the_unit_unasked(unit):
    def program(a, b):
        return fn.matmul(a, b.move_axis(1, 2))

    graph = trace(program, ([3, 45, 64], BFLOAT16), ([3, "n", 64], BFLOAT16))
    model = compile_graph(graph, with_unit(unit))
    assert "dpbf16ps" in model.ir("llvm")
    a, b = random(3, 45, 64, dtype=BFLOAT16), random(3, 50, 64, dtype=BFLOAT16)
    assert_close(model(a, b), rounded(a) @ rounded(b).swapaxes(1, 2), tolerance=2**-8)


@pytest.mark.parametrize("length, sizes", [("n", [1, 2, 33, 201]), (75, [75])])
def test_bf16_attention(length, sizes):
    def program(q, k, v):
        scores = fn.matmul(q, k.move_axis(1, 2)) * 0.25
        keep, bias = fn.positions(scores, 2) <= fn.positions(scores, 1), q.like(-0.0)
        op = Attention(0.25, -np.inf, zero_nans=False)
        return q.graph.emit(op, q, k, v, keep.broadcast_to(scores.shape), bias)

    types = (([2, length, width], FLOAT32) for width in (32, 32, 21))
    model = compile_graph(trace(program, *types), with_unit("zen4"), precision="bf16")
    assert "dpbf16ps" in model.ir("llvm")
    for n in sizes:
        q, k, v = random(2, n, 32), random(2, n, 32, seed=1), random(2, n, 21)
        v[1, -1, 3] = np.inf
        weights = np.tril(np.exp(rounded(q) @ rounded(k).mT / 4))
        got, want = model(q, k, v), weights / weights.sum(-1, keepdims=True) @ rounded(v[0])
        assert_close(got[0], want[0], tolerance=2**-8)
        assert got[1, -1, 3] == np.inf


CONVOLUTIONS = {
    "3x3": ((3, 3, 32, 40), 1, 1, 1),
    "strided 1x1": ((1, 1, 128, 256), 2, 0, 1),
    "few channels": ((7, 7, 3, 64), 2, 3, 1),
    "odd channels": ((3, 3, 41, 24), 2, 0, 1),
    "groups": ((3, 3, 24, 64), 1, 1, 2),
}


def convolution(name, unit, constant=True, **options):
    shape, *sliding = CONVOLUTIONS[name]
    w, channels = random(*shape), shape[2] * sliding[-1]

    def program(x, *given):
        filters = x.graph.constant(w) if constant else given[0].transpose([2, 3, 1, 0])
        return x.graph.emit(conv_op(*sliding), x, filters)

    oihw = [] if constant else [w.transpose(3, 2, 0, 1)]
    types = ([2, "h", 11, channels], FLOAT32), *((x.shape, FLOAT32) for x in oihw)
    model = compile_graph(trace(program, *types), with_unit(unit), **options)
    return lambda x: model(x, *oihw), random(2, 9, 11, channels), w, sliding


@pytest.mark.parametrize("unit", BFLOAT16_UNITS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_bf16_convolutions(unit, name):
    model, x, w, sliding = convolution(name, unit, precision="bf16")
    assert_close(model(x), convolve(rounded(x), rounded(w), *sliding))


@pytest.mark.parametrize(
    "unit, name", [("amx", "3x3"), ("amx", "strided 1x1"), ("zen4", "strided 1x1")]
)
def test_bf16_convolutions_by_filters_that_are_inputs(unit, name):
    model, x, w, sliding = convolution(name, unit, constant=False, precision="bf16")
    assert_close(model(x), convolve(rounded(x), rounded(w), *sliding))


def test_a_cpu_that_gains_nothing_stays_in_float32():
    w, x = random(64, 64), random(40, 64)
    for precision in "bf16", "int8":
        graph = trace(lambda x: fn.matmul(x, x.graph.constant(w)), (x.shape, FLOAT32))
        assert_close(compile_graph(graph, cpu("x86-64"), precision=precision)(x), x @ w)


def test_only_code_that_uses_amx_needs_it():
    plain, _ = linear(random(64, 64), "amx")
    narrow, _ = linear(random(64, 64), "amx", precision="bf16")
    assert not plain.executable.artifact.features & AMX
    assert narrow.executable.artifact.features >= AMX


@pytest.mark.parametrize("unit", INT8_UNITS)
@pytest.mark.parametrize("k, n", [(128, 256), (200, 270), (2500, 257)])
def test_int8_products_are_near_and_as_the_ops_define_them(unit, k, n):
    w, stages = random(k, n), {}

    def keep(name):
        stages[name] = graph.copy() if name == "quantize-products" else None

    graph = trace(lambda x: fn.matmul(x, x.graph.constant(w)), (["m", k], FLOAT32))
    model = compile_graph(graph, with_unit(unit), after_pass=keep, precision="int8")
    for m in 0, 1, 5, 32, 75:
        x = random(m, k)
        errors = row_errors(got := model(x), x.astype(np.float64) @ w)
        assert ((errors > 0.005) & (errors < 0.02)).all()
        assert_close(got, interpret(stages["quantize-products"], [x])[0])


@pytest.mark.parametrize("unit", INT8_UNITS)
def test_int8_copes_with_outliers_units_and_means(unit):
    units = 10.0 ** np.linspace(-6, 6, 256, dtype=FLOAT32)
    x, w = random(40, 256), random(256, 256)
    x[0] *= 1e20
    x[1] *= 1e-20
    x[2, 7] = 300
    x[3] += 50
    x[4] = 0
    model, _ = linear(w / units[:, None], unit, precision="int8")
    got = model(x * units)
    assert (got[[1, 4]] == 1).all()
    assert row_errors(got, x.astype(np.float64) @ w + 1).max() < 0.02


@pytest.mark.parametrize("unit", INT8_UNITS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_with_int8_a_row_depends_only_on_its_own_input(unit, bad):
    model, _ = linear(random(128, 256), unit, rows=40, precision="int8")
    clean = model(x := random(40, 128))
    x[17, 5] = bad
    got = model(x)
    assert np.isfinite(got[17]).all() if np.isfinite(bad) else np.isnan(got[17]).all()
    np.testing.assert_array_equal(np.delete(got, 17, 0), np.delete(clean, 17, 0))


@pytest.mark.parametrize("unit", ["vnni", "avx2"])
@pytest.mark.parametrize("name", ["3x3", "strided 1x1", "odd channels"])
def test_int8_convolutions_keep_an_outlier_to_its_windows(unit, name):
    model, x, w, sliding = convolution(name, unit, precision="int8")
    errors = row_errors(clean := model(x), convolve(x, w, *sliding))
    assert errors.mean() > 0.005 and errors.max() < 0.03
    for bad in 1e20, np.nan:
        x[1, 4, 6, 3] = bad
        reached = convolve(~(abs(x) < 1e10), np.ones_like(w), *sliding) > 0
        assert reached.any()
        np.testing.assert_array_equal(model(x) != clean, reached)


@pytest.mark.parametrize("weight", [np.inf, np.nan, 1e30, 1e-30, 0])
def test_int8_with_a_column_of_extreme_weights(weight):
    w, x = random(128, 128), random(9, 128)
    w[:, 3] *= weight
    graph = trace(lambda x: fn.matmul(x, x.graph.constant(w)), (x.shape, FLOAT32))
    got = compile_graph(graph, with_unit("avx2"), precision="int8")(x)
    with np.errstate(invalid="ignore"):
        want = x.astype(np.float64) @ w
    for columns in np.s_[3:4], np.s_[4:]:  # Weights that are not finite stay in float32.
        assert_close(got[:, columns], want[:, columns], 0.02 if np.isfinite(weight) else 1e-5)


@pytest.mark.parametrize("unit, precision", [("amx", "bf16"), ("amx", "int8"), ("avx2", "int8")])
def test_products_in_a_loop(unit, precision):
    w, x = random(256, 256) / 16, random(33, 256)

    def program(x):
        def step(_, carries):
            return control.Iteration([fn.tanh(fn.matmul(carries[0], x.graph.constant(w)))])

        return control.loop(step, [x], count=3)[0]

    model = compile_graph(trace(program, (x.shape, FLOAT32)), with_unit(unit), precision=precision)
    errors = row_errors(model(x), np.tanh(np.tanh(np.tanh(x @ w) @ w) @ w))
    assert errors.min() > 0.001 and errors.max() < 0.04
