"""The kernels of backward passes, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch

from tenjit.dialect import functions as fn
from tenjit.dialect import ops, sliding
from tenjit.dialect.composites import Attention
from tenjit.frontends.decompositions.windows import spatial_axes
from tests.support.harness import CPUS, GPU, assert_close, compile_graph, cpu, random, trace

TARGETS = [*map(cpu, CPUS)]


@pytest.mark.crossed
@pytest.mark.parametrize("target", TARGETS, ids=CPUS)
@pytest.mark.parametrize(
    "batch, m, k, n, dtype",
    [
        ((), 101, 150, 77, np.float32),
        ((), 7, 700, 5, np.float32),
        ((), 200, "k", 130, np.float32),
        ((), 33, "k", "n", np.float64),
        ((3,), 40, 50, 20, np.float32),
    ],
)
def test_a_transposed_operand_is_not_copied(batch, m, k, n, dtype, target):
    def product(a, b):
        return fn.tanh(fn.matmul(a.move_axis(-1, -2), b) * 0.1)

    model = compile_graph(trace(product, ((*batch, k, m), dtype), ((*batch, k, n), dtype)), target)
    assert [kernel.name for kernel in model.kernels] == ["matmul_0"]
    for depth in [0, 1, 500] if k == "k" else [k]:
        a, b = (random(*batch, depth, size, dtype=dtype) for size in (m, 70 if n == "n" else n))
        assert_close(model(a, b), np.tanh(a.swapaxes(-1, -2) @ b * 0.1))


@pytest.mark.crossed
@pytest.mark.parametrize("target", [*TARGETS, GPU], ids=[*CPUS, "cuda"])
@pytest.mark.parametrize(
    "channels, filters, groups, window, stride, dilation, pad",
    [
        (3, 20, 1, 7, 2, 1, 3),
        (16, 16, 1, 3, 1, 1, 1),
        (20, 12, 2, 3, 2, 2, 0),
        (32, 8, 1, 1, 2, 1, 0),
        (8, 8, 8, 3, 1, 1, 4),
        (5, 6, 1, 4, 3, 1, 5),
    ],
)
def test_gradients_of_convolutions(
    channels, filters, groups, window, stride, dilation, pad, target
):
    x, w = random(3, channels, 13, 12), random(filters, channels // groups, window, window)
    leaves = [torch.from_numpy(each).requires_grad_() for each in (x, w)]
    y = torch.conv2d(*leaves, None, stride, pad, dilation, groups)
    g = random(*y.shape)

    def gradients(g, x, w):
        axes = spatial_axes(x.shape, [window] * 2, [stride] * 2, [dilation] * 2, [pad] * 4)
        return [
            sliding.input_gradient(g, w, axes, groups),
            sliding.filter_gradient(g, x, axes, groups),
        ]

    types = [(("n", *each.shape[1:]), each.dtype) for each in (g, x)]
    model = compile_graph(trace(gradients, *types, (w.shape, w.dtype)), target)
    for got, want in zip(model(g, x, w), torch.autograd.grad(y, leaves, torch.from_numpy(g))):
        assert_close(got, want.numpy())


def test_a_large_scatter_adds_in_order():
    types = ((50, 300), np.float32), (("n",), np.int64), (("n", 300), np.float32)
    graph = trace(lambda x, *rest: x.graph.emit(ops.Scatter("sum"), x, *rest), *types)
    model = compile_graph(graph)
    for count in 5, 1000:
        x, rows, updates = random(50, 300), np.arange(count) ** 2 % 47, random(count, 300)
        got = model(x, rows, updates)
        np.add.at(x, rows, updates)
        np.testing.assert_array_equal(got, x)


@pytest.mark.crossed
@pytest.mark.parametrize("target", [*TARGETS, GPU], ids=[*CPUS, "cuda"])
@pytest.mark.parametrize(
    "heads, queries, keys, depth, masks",
    [
        (2, 70, 45, 20, "keep"),
        (1, 256, 40, 8, "keep kept"),
        (3, "n", "m", 80, "bias kept"),
        (2, 5, 3, 16, ""),
    ],
)
def test_gradients_of_attention(heads, queries, keys, depth, masks, target):
    def gradients(q, k, v, g, keep, bias, kept):
        keep, bias, kept = (x.broadcast_to((heads, *x.shape)) for x in (keep, bias, kept))
        keep = keep if "keep" in masks else q.graph.constant(True)
        operands = q, k, v, keep, bias if "bias" in masks else q.like(-0.0)
        op, kept = Attention(0.3, -np.inf, False), kept if "kept" in masks else None
        return [op.derivative(number, g, *operands, kept=kept) for number in range(3)]

    types = [((heads, count, depth), np.float32) for count in (queries, keys, keys, queries)]
    types += [((queries, keys), dtype) for dtype in (bool, np.float32, bool)]
    model = compile_graph(trace(gradients, *types), target)
    names = [kernel.name for kernel in model.kernels]
    assert target is GPU or not any(name.startswith("matmul") for name in names)
    for n, m in [(1, 1), (67, 130)] if queries == "n" else [(queries, keys)]:
        arrays = [random(heads, size, depth, seed=i) for i, size in enumerate((n, m, m, n))]
        # Causal, and the first query sees no key.
        keep, bias, kept = np.tri(n, m, -1, bool), random(n, m), random(n, m, seed=1) > -1
        q, k, v, g = (torch.from_numpy(x).double().requires_grad_() for x in arrays)
        scores = q @ k.mT * 0.3 + torch.from_numpy(bias) * ("bias" in masks)
        scores = scores.where(torch.from_numpy(keep), -np.inf) if "keep" in masks else scores
        weights = torch.ops.aten._safe_softmax(scores, -1)
        y = (weights * torch.from_numpy(kept) if "kept" in masks else weights) @ v
        for got, want in zip(
            model(*arrays, keep, bias, kept), torch.autograd.grad(y, (q, k, v), g)
        ):
            np.testing.assert_allclose(got, want, atol=1e-4)
