"""Products whose weights are inputs, in PyTorch's layouts, against PyTorch in float64."""

import numpy as np
import pytest
from torch.nn import functional

from tenjit.dialect import functions as fn
from tenjit.dialect import ops
from tenjit.dialect.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.codegen.test_convolutions import WINOGRAD, chosen, double  # noqa: F401
from tests.codegen.test_kernels import CONVOLUTIONS, each_cpu, schedules, wide
from tests.support.harness import assert_close, compile_graph, cpu, random, trace

#: Halves are summed in float32 and rounded once.
TOLERANCES = {FLOAT64: 1e-14, FLOAT32: 1e-5, FLOAT16: 2**-11, BFLOAT16: 2**-8}


def linear(x, w):
    return fn.matmul(x, w.astype(x.dtype).transpose([1, 0]))


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize(
    ("depth", "columns"), [(3, 9), (32, 131), (400, 33), (1203, 70), (2064, 5)]
)
def test_linear_for_any_number_of_rows(target, depth, columns):
    """Where K suits it, a small M takes the microkernel of dot products."""
    w, bias = random(columns, depth), random(columns)
    types = (("m", depth), FLOAT32), (w.shape, FLOAT32), (bias.shape, FLOAT32)
    model = compile_graph(trace(lambda x, w, bias: linear(x, w) + bias, *types), target)
    assert schedules(model) == ["matmul"]
    for rows in [0, 1, 2, 3, 4, 5, 6, 13, 24, 25, 1200]:
        x = random(rows, depth)
        assert_close(model(x, w, bias), wide(x) @ w.T + bias)


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize(("depth", "columns"), [(4, 256), (36, 599)])
@pytest.mark.parametrize("stored", [FLOAT32, FLOAT16], ids=str)
def test_a_row_major_matrix_for_any_number_of_rows(target, depth, columns, stored):
    """A small M takes rank updates."""
    w = random(depth, columns, dtype=stored)

    def layer(x, w, residual):
        return fn.matmul(x, w.astype(FLOAT32)) + residual

    types = (("m", 2, depth), FLOAT32), (w.shape, stored), (("m", 2, columns), FLOAT32)
    model = compile_graph(trace(layer, *types), target)
    for rows in [0, 1, 12, 13, 70]:
        x, residual = random(rows, 2, depth), random(rows, 2, columns)
        assert_close(model(x, w, residual), wide(x) @ w + residual)


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize("rows", [1, 7, 40, 600])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(FLOAT32, BFLOAT16), (FLOAT16, FLOAT16), (BFLOAT16, FLOAT32), (FLOAT32, FLOAT64)],
    ids=str,
)
def test_weights_are_cast_as_they_are_read(target, rows, stored, dtype):
    depth = 128 if rows < 600 else 21  # With a large M, a first phase packs a small B.
    x, w = random(rows, depth, dtype=dtype), random(130, depth, dtype=stored)
    model = compile_graph(trace(linear, (x.shape, dtype), (w.shape, stored)), target)
    assert schedules(model) == ["loop"] * (dtype.itemsize == 2) + ["matmul"]  # That widens `x`.
    assert_close(model(x, w), wide(x) @ wide(w.astype(dtype)).T, TOLERANCES[dtype])


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_cast_rounds_each_weight(rows, transposed):
    w = random(256, 256)

    def product(x, w):
        rounded = w.astype(BFLOAT16)
        return fn.matmul(x, rounded.transpose([1, 0]) if transposed else rounded)

    # Ones pick single weights, and the sum of two shows if they were rounded only afterward.
    x = (np.eye(rows, 256) + np.eye(rows, 256, 1)).astype(BFLOAT16)
    model = compile_graph(trace(product, (x.shape, BFLOAT16), (w.shape, FLOAT32)))
    exact = wide((w.T if transposed else w).astype(BFLOAT16))
    assert_close(model(x, w), (wide(x) @ exact).astype(BFLOAT16), 0)


@pytest.mark.parametrize("rows", [3, 30, 600])
def test_columns_that_are_parts_of_longer_ones(rows):
    x, w = random(2, rows, 64), random(2, 21, 100)

    def product(x, w):
        return fn.matmul(x, w.slice(2, 36, None).move_axis(1, 2))

    model = compile_graph(trace(product, (x.shape, FLOAT32), (w.shape, FLOAT32)))
    assert_close(model(x, w), wide(x) @ w[..., 36:].swapaxes(1, 2))


def convolve(target, layout, x, w, strides, dilations, padding, groups=1):
    """The filters lie in memory with their axes in the order of `layout`."""
    spaces = list(range(2, w.ndim))
    order = {"oihw": [0, 1, *spaces], "ohwi": [0, *spaces, 1], "hwio": [*spaces, 1, 0]}[layout]
    op, stored = ops.Conv(strides, dilations, padding, padding, groups), w.transpose(order).copy()

    def layer(x, w):
        return fn.conv(x, w.astype(x.dtype).transpose(np.argsort(order).tolist()), op)

    graph = trace(layer, (("n", *x.shape[1:]), x.dtype), (stored.shape, w.dtype))
    reference = getattr(functional, f"conv{len(spaces)}d")
    want = reference(
        double(x), double(w.astype(x.dtype)), None, strides, padding, dilations, groups
    )
    assert_close(compile_graph(graph, target)(x, stored), want, TOLERANCES[x.dtype])


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize("layout", ["oihw", "ohwi", "hwio"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(target, layout, case):
    channels, filters, window, *sliding, groups = CONVOLUTIONS[case]
    x = random(2, channels, *(4, 9, 8)[-len(window) :])
    convolve(target, layout, x, random(filters, channels // groups, *window), *sliding, groups)


@pytest.mark.parametrize("layout", ["oihw", "ohwi"])
@pytest.mark.parametrize(("channels", "side"), [(16, 50), (150, 9)], ids=["many rows", "deep"])
def test_a_strided_convolution_under_autocast(layout, channels, side):
    x, w = random(1, channels, side, side, dtype=BFLOAT16), random(40, channels, 3, 3)
    convolve(cpu("x86-64-v3"), layout, x, w, (2, 2), (1, 1), (1, 1))


@pytest.mark.crossed
@pytest.mark.parametrize("layout", ["oihw", "ohwi", "hwio"])
@pytest.mark.parametrize("case", WINOGRAD)
def test_winograd(layout, case, chosen):  # noqa: F811
    channels, filters, window, *sliding, dtype, name, schedule = WINOGRAD[case]
    x = random(2, channels, *(5, 14, 71)[-len(window) :], dtype=dtype)
    convolve(cpu(name), layout, x, random(filters, channels, *window), *sliding)
    assert chosen == [schedule]
