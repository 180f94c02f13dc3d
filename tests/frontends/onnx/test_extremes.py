"""Ops whose results are in range although a step of the obvious formula is not."""

import numpy as np
import pytest
import torch

import tenjit
from tests.support.onnx_tools import Builder, assert_same, normal

HALF, MS = np.float16, {"domain": "com.microsoft"}
FORTIES, RESIDUAL = np.full((64, 64), 40, HALF), np.array([[[40000, 1, 2, 3]]], HALF)
LABELS, ONES = np.zeros(8000, np.int64), np.ones((1, 2, 8), np.float32)
STEPS, NO_PAST = ONES * np.float32([[1], [3]]), np.zeros((1, 1, 0, 8), np.float32)
GROUPED = {"num_heads": 1, "kv_num_heads": 1, "outputs": 3, **MS}
UNIT, BYTES = [np.float32(1), np.uint8(0)], np.ones((2, 2), np.uint8)
HIDES_FIRST = np.float32([[[[-np.inf, 0], [-np.inf, 0]]]])

CASES = {
    "gemm": ("Gemm", [FORTIES, FORTIES], {"alpha": 0.125}),
    "fused matmul": ("FusedMatMul", [FORTIES, FORTIES], {"alpha": 0.125, **MS}),
    "skip norm": ("SkipLayerNormalization", [RESIDUAL, RESIDUAL, np.ones(4, HALF)], MS),
    "skip rms": ("SkipSimplifiedLayerNormalization", [RESIDUAL, RESIDUAL, np.ones(4, HALF)], MS),
    "cross entropy": (
        "SoftmaxCrossEntropyLoss",
        [np.tile(HALF([0, 10]), (8000, 1)), LABELS],
        {"ignore_index": -100},
    ),
    "likelihood": (
        "NegativeLogLikelihoodLoss",
        [np.full((8000, 2), -10, HALF), LABELS],
        {"ignore_index": -100},
    ),
    "squares": ("ReduceSumSquare", [np.full(100_000, 1.5e-4, HALF)], {}),
    "mean": ("ReduceMean", [np.full(3000, 10**6, np.int32)], {}),
    "variance": ("MeanVarianceNormalization", [np.float32([[[[1e4, 10001], [10002, 10003]]]])], {}),
    "short range": ("Range", [*np.int16([-30000, 30000, 10000])], {}),
    "falling range": ("Range", [*np.int32([2e9, -2e9, -1e9 + 1])], {}),
    "empty range": ("Range", [*np.int32([5, 4, 3])], {}),
    "long range": ("Range", [*np.int64([0, 2**63 - 1, 2**61])], {}),
    "odd power": ("Pow", [np.float32([-1]), np.int64([2**24 + 1])], {}),
    "shrink": ("Shrink", [np.int32([-3, 0, 2, 3])], {"lambd": 1.5, "bias": 0.5}),
    "clip": ("Clip", [np.float32([np.inf, -np.inf]), np.float32(0)], {}),
    "scale by column": (
        "MatMulIntegerToFloat",
        [BYTES, BYTES, np.float32([1, 10]), np.float32([1])],
        MS,
    ),
    "overhanging window": (
        "QLinearAveragePool",
        [np.full((1, 1, 4), 90, np.uint8), *UNIT, *UNIT],
        {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1, **MS},
    ),
    "lowest fill": (
        "MultiHeadAttention",
        [*[ONES.astype(HALF)] * 3, None, np.int32([[0, 1]])],
        {"num_heads": 1, "unidirectional": 1, "mask_filter_value": -3.4e38, **MS},
    ),
    "hidden row": (
        "GroupQueryAttention",
        [ONES, ONES, STEPS, NO_PAST, NO_PAST, np.int32([1]), np.int32(2), *[None] * 3, HIDES_FIRST],
        GROUPED,
    ),
    "padded query": (
        "GroupQueryAttention",
        [ONES, ONES, STEPS, NO_PAST, NO_PAST, np.int32([0]), np.int32(2)],
        GROUPED,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_onnx_runtime(name):
    op_type, operands, attributes = CASES[name]
    op = Builder(21).with_microsoft()
    feeds = {f"x{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    names = {name: op.input(name, *x.shape, dtype=x.dtype) for name, x in feeds.items()}
    getattr(op, op_type)(*(names.get(f"x{n}", "") for n in range(len(operands))), **attributes)
    op.check(feeds)


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "pytorch_half_pixel"])
def test_resize_keeps_a_nan_to_its_image(coordinates):
    op = Builder(19)
    x, like = op.input("x", "n", 1, "h", "w"), op.input("like", "m", 1, "p", "q")
    op.Resize(x, "", "", op.Shape(like), mode="linear", coordinate_transformation_mode=coordinates)
    model, images = tenjit.compile(op.model()), normal(2, 1, 2, 3)
    images[1, 0, 0, 1] = np.nan
    np.testing.assert_array_equal(model(images, images), images)
    larger = np.zeros((2, 1, 4, 6), np.float32)
    np.testing.assert_array_equal(model(images, larger)[:1], model(images[:1], larger[:1]))


@pytest.mark.parametrize("scale", [512 / 1023, 224 / 135, 0.7, 1.5])
def test_resize_rounds_a_length_as_onnx_runtime_does(scale):
    op = Builder(19)
    op.Shape(op.Resize(op.input("x", 1, "n"), "", [1, scale]))
    op.check_sizes(*({"n": n} for n in (1023, 135, 10, 90, 170)))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 2, 3), (2, 1, 1, 2), (2, 1, 3, 1, 4)])
@pytest.mark.filterwarnings("ignore:Since version")
def test_an_affine_grid_with_sizes_of_one(size, align_corners):
    op, rank = Builder(20), len(size) - 2
    grid = op.AffineGrid(op.input("x", size[0], rank, rank + 1), size, align_corners=align_corners)
    feeds = op.feeds()
    want = torch.nn.functional.affine_grid(torch.from_numpy(feeds["x"]), size, align_corners)
    assert_same(tenjit.compile(op.model()).run(feeds), {grid: want.numpy()})
