"""Each schedule against NumPy or PyTorch in float64: full and edge tiles, at every vector width."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tenjit.dialect import functions as fn
from tenjit.dialect import ops
from tenjit.dialect.composites import Attention, LayerNorm, Softmax
from tenjit.dialect.types import BFLOAT16
from tenjit.errors import InputError
from tests.support.harness import CPUS, GPU, assert_close, compile_graph, cpu, random, trace

F32 = np.float32
each_cpu = pytest.mark.parametrize("target", [cpu(name) for name in CPUS], ids=CPUS)
each_target = pytest.mark.parametrize("target", [*map(cpu, CPUS), GPU], ids=[*CPUS, "cuda"])
each_device = pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])


def wide(x):
    return x.astype(np.float64)


def schedules(model):
    return [kernel.name.rsplit("_", 1)[0] for kernel in model.kernels]


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize(("depth", "columns"), [(1, 2), (1, 5), (7, 17), (64, 128), (601, 83)])
def test_matmul_by_a_weight_with_an_epilogue(target, depth, columns):
    w, bias = random(depth, columns), random(columns)

    def layer(x, residual):
        return fn.maximum(fn.matmul(x, x.graph.constant(w)) + x.graph.constant(bias), 0) + residual

    graph = trace(layer, (("m", depth), F32), (("m", columns), F32))
    model = compile_graph(graph, target)
    assert schedules(model) == ["loop" if columns == 2 else "matmul"]  # A tiny one is unrolled.
    for rows in [0, 1, 2, 3, 4, 5, 6, 7, 13, 150, 401]:
        x, residual = random(rows, depth), random(rows, columns, seed=1)
        assert_close(model(x, residual), np.maximum(wide(x) @ w + bias, 0) + residual)


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_batched_matmul_of_any_sizes(target, transposed):
    def flip(name, x):
        return x.move_axis(1, 2) if name == transposed else x

    shapes = [("b", "k", "m") if transposed == "a" else ("b", "m", "k")]
    shapes += [("b", "n", "k") if transposed == "b" else ("b", "k", "n")]
    graph = trace(lambda a, b: fn.matmul(flip("a", a), flip("b", b)), *((s, F32) for s in shapes))
    model = compile_graph(graph, target)
    for case in [
        (1, 1, 1, 1),
        (2, 6, 16, 64),
        (3, 7, 33, 65),
        (1, 80, 700, 19),
        (2, 3, 0, 4),
        (2, 3, 4, 0),
    ]:
        sizes = dict(zip("bmkn", case))
        a, b = (random(*map(sizes.get, shape), seed=n) for n, shape in enumerate(shapes))
        left, right = (x.swapaxes(1, 2) if n == transposed else x for n, x in zip("ab", (a, b)))
        assert_close(model(a, b), wide(left) @ right)


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, BFLOAT16, np.int32, np.int64, np.uint8], ids=str
)
def test_matmul_in_other_types(dtype):
    a, b = random(13, 70, dtype=dtype), random(70, 37, dtype=dtype)
    graph = trace(
        lambda a, v: [fn.matmul(a, v), fn.matmul(a, a.graph.constant(b))],
        (a.shape, dtype),
        (b.shape, dtype),
    )
    # Halves are accumulated in float32 and rounded once.
    tolerance = {np.float64: 1e-14, np.float16: 2**-11}.get(dtype, 2**-8)
    for got in compile_graph(graph)(a, b):
        assert got.dtype == dtype
        assert_close(got, a @ b if a.dtype.kind in "iu" else wide(a) @ wide(b), tolerance)


def test_part_of_a_matrix_as_wide_as_a_panel_is_not_read_past_its_end():
    a, b = random(7, 5), random(5, 16)
    graph = trace(lambda a, b: fn.matmul(a, b.slice(1, 3, None)), (a.shape, F32), (b.shape, F32))
    assert_close(compile_graph(graph, cpu("x86-64-v3"))(a, b), wide(a) @ b[:, 3:])


@each_device
def test_matrix_times_vector_reads_the_matrix_in_place(target):
    a, u, v = random(70, 301), random(70), random(301)
    graph = trace(
        lambda a, u, v: [fn.matmul(u, a), fn.matmul(a, v)], *((x.shape, F32) for x in (a, u, v))
    )
    model = compile_graph(graph, target)
    assert schedules(model) == ["reduce", "reduce"]
    for got, want in zip(model(a, u, v), [wide(u) @ a, wide(a) @ v]):
        assert_close(got, want)


CONVOLUTIONS = {
    # channels, filters, window, strides, dilations, padding, groups
    "pointwise": (20, 35, (1, 1), (1, 1), (1, 1), (0, 0), 1),
    "strided pointwise": (16, 16, (1, 1), (2, 2), (1, 1), (0, 0), 1),
    "3x3": (70, 19, (3, 3), (1, 1), (1, 1), (1, 1), 1),
    "deep": (600, 8, (2, 1), (1, 1), (1, 1), (1, 0), 1),
    "first layer": (3, 18, (7, 7), (2, 2), (1, 1), (3, 3), 1),
    "patches": (3, 32, (4, 4), (4, 4), (1, 1), (0, 0), 1),
    "dilated": (5, 9, (3, 2), (1, 2), (2, 3), (2, 1), 1),
    "grouped": (12, 30, (3, 3), (2, 1), (1, 1), (1, 1), 3),
    "depthwise": (77, 77, (3, 3), (2, 2), (1, 1), (1, 1), 77),
    "depthwise with a multiplier": (6, 18, (3, 5), (1, 1), (2, 1), (2, 2), 6),
    "1-d": (17, 5, (5,), (3,), (1,), (2,), 1),
    "3-d": (2, 4, (2, 3, 2), (1, 2, 1), (1, 1, 1), (1, 1, 0), 1),
}


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(target, case):
    channels, filters, window, strides, dilations, padding, groups = CONVOLUTIONS[case]
    w = random(filters, channels // groups, *window)
    op = ops.Conv(strides, dilations, padding, padding, groups)
    shape = ("n", channels, *"dhw"[-len(window) :])
    graph = trace(lambda x: fn.maximum(fn.conv(x, x.graph.constant(w), op), -1), (shape, F32))
    model = compile_graph(graph, target)
    convolve = getattr(functional, f"conv{len(window)}d")
    for images, space in (1, (4, 5, 7)), (2, (7, 12, 13)):
        x = random(images, channels, *space[-len(window) :])
        operands = (torch.from_numpy(wide(array)) for array in (x, w))
        want = convolve(*operands, None, strides, padding, dilations, groups)
        assert_close(model(x), want.clamp(min=-1))


@pytest.mark.parametrize("case", ["3x3", "first layer", "grouped", "depthwise"])
def test_convolution_by_an_input(case):
    channels, filters, window, strides, dilations, padding, groups = CONVOLUTIONS[case]
    x, w = random(2, channels, 9, 8), random(filters, channels // groups, *window)
    op = ops.Conv(strides, dilations, padding, padding, groups)
    graph = trace(lambda x, w: fn.conv(x, w, op), (x.shape, F32), (w.shape, F32))
    operands = (torch.from_numpy(wide(array)) for array in (x, w))
    want = functional.conv2d(*operands, None, strides, padding, dilations, groups)
    assert_close(compile_graph(graph, cpu("x86-64-v3"))(x, w), want)


@each_device
def test_a_window_that_covers_only_padding(target):
    op = ops.Conv((1,), (1,), (2,), (4,), 2)
    graph = trace(lambda x, w: fn.conv(x, w, op), ((2, 2, "n"), F32), ((2, 1, 3), F32))
    assert_close(
        compile_graph(graph, target)(random(2, 2, 0), random(2, 1, 3)), np.zeros((2, 2, 4))
    )


@each_device
def test_a_window_too_wide_to_unroll(target):
    x = random(2, 11, 40)
    op = ops.Pool("max", (3,), (1,), (5,), (5,), (13,))
    got = compile_graph(trace(lambda x: fn.pool(x, op), (x.shape, F32)), target)(x)
    assert_close(got, functional.max_pool1d(torch.from_numpy(x), 13, 3, 5), 0)


@each_target
def test_pooling(target):
    sliding = {"strides": (2, 1), "pad_before": (1, 1), "pad_after": (1, 1), "window": (3, 2)}
    pools = [
        ops.Pool(kind="max", dilations=(1, 2), **sliding),
        ops.Pool(kind="sum", dilations=(1, 1), **sliding),
    ]
    graph = trace(lambda x: [fn.pool(x, op) for op in pools], (("n", "c", "h", "w"), F32))
    model = compile_graph(graph, target)
    for shape in (1, 1, 2, 3), (2, 83, 9, 6):
        x = torch.from_numpy(random(*shape))
        x[0, 0, 1, 1] = np.nan
        highest, total = model(x.numpy())
        assert_close(highest, functional.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2)), 0)
        assert_close(total, functional.avg_pool2d(x, (3, 2), (2, 1), 1, divisor_override=1))


@pytest.mark.crossed
@each_target
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_reductions_on_any_axes(target, axes):
    graph = trace(
        lambda x: [fn.reduce(x * x, "sum", axes), fn.reduce(x, "max", axes) + 1],
        (("a", "b", "c"), F32),
    )
    model = compile_graph(graph, target)
    for shape in (
        (1, 1, 1),
        (3, 0, 2),
        (2, 3, 5),
        (5, 7, 91),
        (3, 1100, 67),
        (40000, 2, 3),
        (2, 2, 70001),
    ):
        x = random(*shape)
        total, highest = model(x)
        assert_close(total, (wide(x) ** 2).sum(axes))
        assert_close(highest, x.max(axes, initial=-np.inf) + 1, 0)


@pytest.mark.crossed
@each_device
@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int64, np.float16, np.float64], ids=str
)
def test_reductions_in_other_types(target, dtype):
    kinds = ["max", "min"] + ["sum"] * (dtype is not bool)
    x = random(300, 259, dtype=dtype)
    cases = [(kind, axes) for kind in kinds for axes in [(0,), (1,), (0, 1)]]
    graph = trace(lambda x: [fn.reduce(x, *case) for case in cases], (x.shape, dtype))
    for got, (kind, axes) in zip(compile_graph(graph, target)(x), cases):
        want = getattr(wide(x) if x.dtype.kind == "f" else x, kind)(axes)
        assert_close(got, want.astype(dtype), 2**-10 if dtype == np.float16 else 1e-13)


@each_device
def test_a_long_sum_keeps_its_precision(target):
    x = np.full((4_000_000, 2), 0.1, F32)
    graph = trace(lambda x: [fn.reduce(x, "sum", axes) for axes in [(0,), (0, 1)]], (x.shape, F32))
    for got, want in zip(compile_graph(graph, target)(x), [wide(x).sum(0), wide(x).sum()]):
        assert_close(got, want)


@pytest.mark.crossed
@each_target
@pytest.mark.parametrize("axes", [(0,), (2,), (1, 2)], ids=str)
def test_row_kernels(target, axes):
    def rows(x):
        return [x.graph.emit(Softmax(axes), x), x.graph.emit(LayerNorm(axes, 0.25), x + 1)]

    model = compile_graph(trace(rows, (("a", "b", "c"), F32)), target)
    assert schedules(model) == ["reduce", "reduce"]
    for shape in (1, 1, 1), (4, 3, 8), (5, 2, 197), (3, 130, 77), (2, 3, 1500):
        x = random(*shape) * 5
        softmax, norm = model(x)
        weights = np.exp(wide(x) - x.max(axes, keepdims=True))
        assert_close(softmax, weights / weights.sum(axes, keepdims=True))
        centred = wide(x + 1) - wide(x + 1).mean(axes, keepdims=True)
        assert_close(norm, centred / np.sqrt(centred.var(axes, keepdims=True) + 0.25))


def attend(q, k, v, keep, bias, fill, zero_nans):
    scores = np.where(keep, wide(q) @ k.swapaxes(-1, -2) * 0.3, fill) + bias
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights /= weights.sum(-1, keepdims=True)
    return (np.nan_to_num(weights) if zero_nans else weights) @ v


@pytest.mark.crossed
@each_cpu
@pytest.mark.parametrize(("depth", "width"), [(32, 32), (5, 19), ("d", "e")])
@pytest.mark.parametrize("masks", ["none", "by key", "full"])
def test_attention(target, depth, width, masks):
    zero_nans, rows = masks == "full", "m" if masks == "full" else 1

    def attention(q, k, v, keep, bias):
        graph, scores = q.graph, (*q.shape[:2], k.shape[1])
        extras = [keep.broadcast_to(scores), bias.broadcast_to(scores)]
        if masks == "none":
            extras = [graph.constant(True), q.like(-0.0)]
        return graph.emit(Attention(0.3, -np.inf, zero_nans), q, k, v, *extras)

    shapes = [
        ("b", "m", depth),
        ("b", "n", depth),
        ("b", "n", width),
        ("b", rows, "n"),
        (rows, "n"),
    ]
    types = [F32, F32, F32, bool, F32]
    model = compile_graph(trace(attention, *zip(shapes, types)), target)
    # The limits of the keys take a reduction each over the masks, the queries and the keys.
    assert schedules(model) == ["reduce"] * 3 * (masks != "none") + ["attention"]
    for queries, keys in (1, 1), (3, 0), (16, 16), (67, 23), (9, 1100):
        sizes = {"b": 2, "m": queries, "n": keys, "d": 11, "e": 7}
        q, k, v, keep, bias = (
            random(*(sizes.get(n, n) for n in shape), dtype=dtype, seed=seed)
            for seed, (shape, dtype) in enumerate(zip(shapes, types))
        )
        keep[0, -1] = False  # A query that sees no key,
        keep[1, 0, :-1] = False  # and one that sees none in the first blocks.
        extras = (True, 0) if masks == "none" else (keep, bias)
        assert_close(model(q, k, v, keep, bias), attend(q, k, v, *extras, -np.inf, zero_nans))


def test_attention_takes_its_keys_by_head_from_their_projection():
    def attention(q, x, w):
        k, v = (fn.matmul(x, w * n).reshape((-1, 2, 1, 8)).move_axis(0, 2) for n in (1, 2))
        shared = (each.broadcast_to(q.shape) for each in (k, v))
        return q.graph.emit(Attention(0.3, 0, False), q, *shared, x.graph.constant(True), x.like(0))

    types = ((2, 3, "n", 8), F32), (("n", 5), F32), ((5, 16), F32)
    model = compile_graph(trace(attention, *types), cpu("x86-64-v3"))
    assert schedules(model) == ["matmul", "loop", "matmul", "attention"]  # The loop is `w * 2`.
    for length in 0, 1, 131:
        q, x, w = random(2, 3, length, 8), random(length, 5), random(5, 16, seed=1)
        k = np.moveaxis((x @ w).reshape(length, 2, 1, 8), 0, 2)
        assert_close(model(q, x, w), attend(q, k, 2 * k, True, 0, 0, False))


@each_target
def test_loops_over_views(target):
    def views(x, y):
        return [
            x.transpose([1, 0]) + 1,
            x.slice(1, None, None, -1) * y,
            x.slice(1, 1, None, 3),
            x.reshape((-1,)),
        ]

    model = compile_graph(trace(views, (("m", "n"), F32), (("m", 1), F32)), target)
    for shape in (0, 3), (1, 1), (3, 8), (37, 67), (2, 20011):
        x, y = random(*shape), random(shape[0], 1)
        for got, want in zip(model(x, y), [x.T + 1, x[:, ::-1] * y, x[:, 1::3], x.ravel()]):
            assert_close(got, want, 0)


@each_target
def test_scatter_applies_repeated_indices_in_order(target):
    def scatters(x, i, u):
        return [fn.put_nd(x, [i], u, ops.Scatter(kind)) for kind in ("set", "sum")]

    types = (("n", "c"), F32), (("k",), np.int32), (("k", "c"), F32)
    model = compile_graph(trace(scatters, *types), target)
    for rows, count, width in (9, 0, 3), (9, 4, 0), (0, 0, 2), (9, 40, 1), (50, 31, 531):
        x, i, u = random(rows, width), random(count, dtype=np.int32), random(count, width, seed=1)
        last, total = x.copy(), x.copy()
        last[i] = u
        np.add.at(total, i, u)
        for got, want in zip(model(x, i, u), [last, total]):
            assert_close(got, want, 0)
    with pytest.raises(InputError, match="index 9 is out of range"):
        model(random(9, 2), np.int32([9]), random(1, 2))


@each_target
def test_gather_concat_and_scan(target):
    def mixed(x, i):
        rows, columns = fn.take(x, i, 0), fn.take(x, i, 1)
        joined = [fn.concat([x, rows * 2], 0), fn.concat([columns, x, -x], 1) + 1]
        return [*joined, fn.scan(x, "sum", 0), fn.scan(x, "max", 1)]

    model = compile_graph(trace(mixed, (("n", "n"), F32), (("k",), np.int32)), target)
    for size, count in (9, 0), (9, 1), (131, 77):
        x, i = random(size, size), random(count, dtype=np.int32)
        joined = [np.concatenate([x, x[i] * 2]), np.concatenate([x[:, i], x, -x], 1) + 1]
        for got, want in zip(model(x, i), [*joined, x.cumsum(0), np.maximum.accumulate(x, 1)]):
            assert_close(got, want, 0)
