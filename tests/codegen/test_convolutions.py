"""Winograd's method, narrow groups and transposed convolutions, against PyTorch in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tenjit.codegen.cpu import conv
from tenjit.dialect import functions as fn
from tenjit.dialect import ops
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.sliding import conv_transpose
from tenjit.frontends.decompositions import nn
from tenjit.frontends.decompositions.windows import spatial_axes
from tests.support.harness import CPUS, GPU, assert_close, compile_graph, cpu, random, trace

F32 = np.float32


def double(x):
    return torch.from_numpy(x.astype(np.float64))


@pytest.fixture
def chosen(monkeypatch):
    """The names of the Winograd schedules that are built."""
    names = []
    for kind in conv.FiltersFirst, conv.PatchesFirst:

        def schedule(self, original=kind.schedule):
            names.append(type(self).__name__)
            original(self)

        monkeypatch.setattr(kind, "schedule", schedule)
    return names


WINOGRAD = {
    # channels, filters, window, strides, dilations, padding, weights, target, schedule
    "few filters": (16, 37, (3, 3), (1, 1), (1, 1), (1, 1), F32, CPUS[1], "FiltersFirst"),
    "many filters": (136, 40, (3, 3), (1, 1), (1, 1), (0, 2), F32, CPUS[1], "PatchesFirst"),
    "wide vectors": (48, 70, (3, 3), (1, 1), (2, 3), (2, 3), F32, CPUS[2], "PatchesFirst"),
    "pieces": (22, 20, (5, 3), (1, 1), (1, 1), (2, 1), F32, CPUS[0], "FiltersFirst"),
    "1-d in halves": (64, 96, (7,), (1,), (3,), (9,), np.float16, CPUS[1], "PatchesFirst"),
    "3-d": (16, 16, (3, 2, 3), (1, 2, 1), (1, 1, 1), (1, 1, 1), F32, CPUS[1], "FiltersFirst"),
}


@pytest.mark.parametrize("case", WINOGRAD)
def test_winograd(case, chosen):
    channels, filters, window, strides, dilations, padding, dtype, name, schedule = WINOGRAD[case]
    w, op = (
        random(filters, channels, *window, dtype=dtype),
        ops.Conv(strides, dilations, padding, padding, 1),
    )
    shape = ("n", channels, *"dhw"[-len(window) :])
    graph = trace(lambda x: fn.maximum(fn.conv(x, x.graph.constant(w), op), -1), (shape, dtype))
    model = compile_graph(graph, cpu(name))
    assert chosen == [schedule]
    convolve = getattr(functional, f"conv{len(window)}d")
    for images, space in (1, (1, 3, 1)), (1, (4, 8, 12)), (3, (5, 14, 29)), (0, (3, 3, 3)):
        x = random(images, channels, *space[-len(window) :], dtype=dtype)
        want = convolve(double(x), double(w), None, strides, padding, dilations).clamp(min=-1)
        assert_close(model(x), want, 1e-5 if dtype == F32 else 1e-3)


def test_winograd_at_fixed_sizes_with_a_residual_and_a_nan(chosen):
    # Enough channels for several blocks along K, in both schedules.
    x, weights = random(1, 264, 23, 26), [random(16, 264, 3, 3), random(264, 16, 3, 3)]
    x[0, 3, 0, 0] = np.nan
    op = ops.Conv((1, 1), (1, 1), (1, 1), (1, 1), 1)

    def block(x):
        first, second = map(x.graph.constant, weights)
        return fn.conv(fn.conv(x, first, op), second, op) + x

    target = replace(cpu(CPUS[1]), l2_bytes=256 << 10)
    got = compile_graph(trace(block, (x.shape, F32)), target)(x)
    assert chosen == ["FiltersFirst", "PatchesFirst"]
    first, second = map(double, weights)
    want = functional.conv2d(functional.conv2d(double(x), first, padding=1), second, padding=1)
    assert_close(got, want + double(x))


TRANSPOSED = [
    # window, strides, dilations, padding, output padding, groups
    ((2, 2), (2, 2), (1, 1), (0, 0), (0, 0), 1),
    ((3, 3), (2, 2), (1, 1), (1, 1), (1, 1), 1),
    ((4, 5), (2, 3), (1, 1), (1, 0), (0, 2), 2),
    ((1, 2), (2, 3), (1, 1), (0, 0), (1, 0), 1),
    ((3, 2), (2, 1), (2, 3), (1, 0), (1, 0), 4),
    ((16,), (8,), (1,), (4,), (0,), 1),
    ((2, 3, 1), (2, 2, 1), (1, 1, 1), (0, 1, 0), (0, 0, 0), 1),
]


def transposed(window, strides, dilations, padding, extra, groups):
    """The graph for any sizes, an input, and what PyTorch makes of it."""
    x, w = random(2, 4, *(3, 5, 4)[: len(window)]), random(4, 16 // groups, *window)
    x[0, 0, 1] = np.inf  # No zero is multiplied, so it makes no NaN of its own.

    def layer(x):
        axes = spatial_axes(x.shape, window, strides, dilations, padding * 2)
        return conv_transpose(x, x.graph.constant(w), axes, groups, extra) + 1

    spread = getattr(functional, f"conv_transpose{len(window)}d")
    want = spread(double(x), double(w), None, strides, padding, extra, groups, dilations) + 1
    return trace(layer, (("n", 4, *"dhw"[: len(window)]), F32)), x, want


@pytest.mark.parametrize("case", TRANSPOSED, ids=str)
def test_the_phases_of_a_transposed_convolution(case):
    graph, x, want = transposed(*case)
    with np.errstate(invalid="ignore"):
        assert_close(interpret(graph, [x])[0], want)


@pytest.mark.parametrize("case", TRANSPOSED[:2], ids=str)
def test_a_compiled_transposed_convolution(case):
    graph, x, want = transposed(*case)
    assert_close(compile_graph(graph)(x), want)


@pytest.mark.parametrize(
    ("depth", "groups", "stride", "target"),
    [
        (4, 7, 1, CPUS[2]),
        (8, 3, 2, CPUS[1]),
        (16, 2, 1, CPUS[1]),
        (2, 7, 2, CPUS[2]),
        (2, 6, 1, GPU),
    ],
    ids=str,
)
def test_narrow_groups(depth, groups, stride, target):
    x, w = random(2, depth * groups, 5, 11), random(depth * groups, depth, 2, 3)
    x[0, 1, 2, 3] = np.inf  # It must stay in its group.
    op = ops.Conv((stride, stride), (1, 1), (1, 1), (1, 1), groups)
    graph = trace(lambda x: fn.conv(x, x.graph.constant(w), op), (("n", *x.shape[1:3], "w"), F32))
    model = compile_graph(graph, target if target is GPU else cpu(target))
    assert_close(model(x), functional.conv2d(double(x), double(w), None, stride, 1, 1, groups))


@pytest.mark.parametrize("merged", [False, True], ids=["by axes", "as exported"])
def test_a_group_norm_between_convolutions_stays_channels_last(merged):
    x, w = random(2, 12, 5, 7), random(12, 12, 1, 1)
    scale, op = random(3, 1), ops.Conv((1, 1), (1, 1), (0, 0), (0, 0), 1)

    def layers(x):
        y = fn.conv(x, x.graph.constant(w), op) + 100
        if not merged:
            return fn.conv(nn.group_norm(y, 3, 1e-5), x.graph.constant(w), op)
        grouped = y.reshape((y.shape[0], 3, 4 * y.shape[2] * y.shape[3]))
        scaled = nn.layer_norm(grouped, [2], 1e-5) * x.graph.constant(scale)
        return fn.conv(scaled.reshape(y.shape), x.graph.constant(w), op)

    graph = trace(layers, (("n", 12, "h", "w"), F32))
    got = compile_graph(graph)(x)
    assert str(graph).count('"tj.copy"') == 2  # Those of the input and the output.
    scales = double(scale).repeat_interleave(4) if merged else None
    y = functional.group_norm(functional.conv2d(double(x), double(w)) + 100, 3, scales)
    assert_close(got, functional.conv2d(y, double(w)))


def test_a_depthwise_window_over_rows_of_any_length():
    w, op = random(20, 1, 2, 3), ops.Conv((1, 2), (1, 2), (1, 3), (0, 4), 20)
    model = compile_graph(
        trace(lambda x: fn.conv(x, x.graph.constant(w), op), ((1, 20, 3, "w"), F32))
    )
    for width in 1, 9, 10, 11, 12, 24, 31:  # Results from shorter than a run to several.
        padded = functional.pad(double(x := random(1, 20, 3, width)), (3, 4, 1, 0))
        assert_close(model(x), functional.conv2d(padded, double(w), None, (1, 2), 0, (1, 2), 20))
