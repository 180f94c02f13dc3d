"""Each family of ONNX ops against ONNX Runtime, in old and new opsets."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import tenjit
from tests.support.onnx_tools import Builder, normal

pytestmark = pytest.mark.usefixtures("device")

END = np.iinfo(np.int64).max


def test_math_functions():
    op = Builder()
    x = op.input("x", "n", 5)
    unit, large = op.Mul(op.Tanh(x), 0.9), op.Add(op.Abs(x), 1.1)
    everywhere = "Neg Floor Ceil Round Sign Exp Sigmoid Erf Sin Cos Atan Sinh Cosh Asinh"
    domains = {x: everywhere, unit: "Tan Asin Acos Atanh", large: "Sqrt Log Acosh Reciprocal"}
    for argument, names in domains.items():
        for name in names.split():
            getattr(op, name)(argument)
    op.check(op.feeds(n=7))


def test_arithmetic_broadcasts():
    op = Builder()
    x, y, z = op.input("x", "n", 1, 5), op.input("y", "m", 1), op.input("z")
    op.Div(op.Sub(op.Mul(x, y), z), op.Add(op.Abs(y), 1.0))
    op.Sum(op.Max(x, y, z), op.Min(x, y), op.Mean(x, y, z), op.Sum(x))
    op.Mod(x, y, fmod=1)
    op.Add(op.Pow(op.Abs(x), y), op.Pow(x, 3))
    op.check_sizes({"n": 2, "m": 3}, {"n": 1, "m": 1}, {"n": 0, "m": 2})


def test_integers_and_logic():
    op = Builder()
    i, j = (op.input(name, 19, dtype=np.int32) for name in "ij")
    u = op.input("u", 19, dtype=np.uint8)
    op.Xor(op.And(op.Less(i, j), op.Not(op.Equal(i, np.int32(1)))), op.GreaterOrEqual(i, j))
    op.Where(op.Or(op.Greater(i, np.int32(3)), op.LessOrEqual(j, i)), i, op.Neg(j))
    op.BitwiseXor(op.BitwiseAnd(i, op.BitwiseNot(j)), op.BitwiseOr(i, j))
    op.BitShift(op.BitShift(u, np.uint8(5), direction="LEFT"), np.uint8(2), direction="RIGHT")
    op.Add(op.Pow(i, 3), op.Pow(j, 2.0))
    op.check()


def test_casts_and_special_values():
    op = Builder()
    x, half = op.input("x", 6), op.input("half", 6, dtype=np.float16)
    op.IsNaN(x)
    op.IsInf(x)
    op.IsInf(x, detect_negative=0)
    op.Cast(x, to=TensorProto.BOOL)
    op.CastLike(x, half)
    op.Cast(op.Cast(half, to=TensorProto.INT8), to=TensorProto.DOUBLE)
    special = np.float32([np.nan, np.inf, -np.inf, 0, -2.7, 1e-3])
    op.check({"x": special, "half": np.float16([-2.9, -0.5, 0, 0.5, 1.5, 100])})


def test_activations():
    op = Builder(22)
    x = op.input("x", 2, 3, 7)
    for name in ["Relu", "Selu", "HardSwish", "Softplus", "Softsign", "Mish", "Gelu"]:
        getattr(op, name)(x)
    for name in ["LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "HardSigmoid"]:
        getattr(op, name)(x, alpha=0.7)
    op.PRelu(x, normal(3, 1))
    op.Shrink(x, lambd=0.4, bias=0.1)
    op.Clip(x, "", 0.5)
    op.Clip(x, 1.0, -1.0)
    op.Dropout(x, 0.3, False, outputs=2)
    op.check()


def test_attributes_of_old_opsets():
    op = Builder(9)
    x = op.input("x", "n", 1, 4, 6)
    op.Clip(x, min=-0.5, max=0.25)
    op.Unsqueeze(op.Squeeze(x, axes=[1]), axes=[0, 4])
    op.Slice(x, starts=[1, -4], ends=[100, -1], axes=[2, 3])
    op.Split(x, axis=3, split=[1, 5], outputs=2)
    op.Pad(x, pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.5)
    op.ReduceSum(x, axes=[0, 2], keepdims=0)
    op.Softmax(x)
    op.LogSoftmax(x, axis=2)
    op.Hardmax(x, axis=2)
    op.Dropout(x, ratio=0.2)
    op.Upsample(x, [1.0, 1.0, 2.0, 1.5], mode="linear")
    op.check(op.feeds(n=3))


def test_reshaping():
    op = Builder()
    x = op.input("x", "n", 8, "h", 6)
    op.Reshape(op.Transpose(x), [0, -1, 4])
    op.Flatten(op.Transpose(x, perm=[2, 0, 3, 1]), axis=-2)
    op.Expand(op.Unsqueeze(x, [-1]), [2, 1, 1, 1, 1, 3])
    op.Tile(x, [2, 1, 3, 1])
    op.DepthToSpace(x, blocksize=2)
    op.DepthToSpace(x, blocksize=2, mode="CRD")
    op.SpaceToDepth(x, blocksize=2)
    op.check_sizes({"n": 3, "h": 4}, {"n": 1, "h": 2})


def test_a_size_that_computes_to_zero_copies_the_inputs():
    op = Builder()
    x, count = op.input("x", "a", "b"), op.Shape(op.input("m", "n"))
    op.Reshape(x, op.Concat(count, [-1], axis=0))
    op.Reshape(x, op.Concat([-1], op.Div(count, [2]), axis=0))
    op.check_sizes({"a": 4, "b": 3, "n": 0}, {"a": 4, "b": 3, "n": 1}, {"a": 4, "b": 3, "n": 6})


def test_an_empty_tensor_is_reshaped_rightly_or_refused():
    op = Builder()
    x = op.input("x", "a", "b")
    op.Reshape(x, op.Concat(op.Shape(x, start=1), [-1], axis=0))
    model = op.check(op.feeds(a=2, b=3), op.feeds(a=0, b=3))
    with pytest.raises(tenjit.InputError, match="pin b where it is 0"):
        model.run(op.feeds(a=2, b=0))
    assert tenjit.compile(op.model(), dims={"b": 0})(**op.feeds(a=2, b=0)).shape == (2, 0)


def test_slice_split_and_concat():
    op = Builder()
    x = op.input("x", "n", 7)
    op.Slice(x, [1, -100], [END, 5], [0, 1], [2, 3])
    op.Slice(x, [-2], [np.iinfo(np.int32).max])
    op.Slice(x, [-100], [-END], [0], [-1])
    op.Split(x, axis=-1, num_outputs=3, outputs=3)
    first, second = op.Split(x, [2, 5], axis=1, outputs=2)
    op.Concat(second, x, first, axis=-1)
    op.check_sizes({"n": 5}, {"n": 1})


@pytest.mark.crossed
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    op = Builder()
    x = op.input("x", "n", "m")
    op.Pad(x, [2, 0, 1, 3], 7.0, mode=mode)
    op.Pad(x, [-1, 2], "", [-1], mode=mode)
    op.check(op.feeds(n=3, m=5), op.feeds(n=6, m=19))


def test_gathers():
    op = Builder()
    x = op.input("x", 2, "n", 4)
    op.Gather(x, -1, axis=1)
    op.Gather(x, np.int32([[3, 0], [-2, 1]]), axis=-1)
    op.GatherElements(x, [[[2, 0, -1]], [[1, 1, 0]]], axis=1)
    op.GatherND(x, [[1, -1], [0, 2], [0, 0]])
    op.GatherND(x, [[[2, 3]], [[0, -4]]], batch_dims=1)
    op.Trilu(x, 1)
    op.Trilu(x, upper=0)
    op.check_sizes({"n": 3}, {"n": 6})


def test_scatters():
    op = Builder()
    x = op.input("x", 2, "n", 4)
    elements, rows = op.input("elements", 2, 1, 3), op.input("rows", 3, 4)
    op.Exp(op.ScatterElements(x, [[[2, 0, -1]], [[1, 1, 0]]], elements, axis=1))
    op.ScatterND(op.Neg(x), [[1, -1], [0, 2], [0, 0]], rows)
    for reduction in "add", "mul", "max", "min":
        op.ScatterElements(x, [[[3, 3, -1]], [[1, 1, 0]]], elements, axis=-1, reduction=reduction)
        op.ScatterND(x, [[1, 2], [0, 2], [1, 2]], rows, reduction=reduction)
    op.check_sizes({"n": 3}, {"n": 6})


def test_creation():
    op = Builder()
    x = op.input("x", "n", "m")
    n = op.Gather(op.Shape(x), 0)
    op.Shape(x, start=-1)
    op.Size(x)
    op.ConstantOfShape(op.Shape(x), value=numpy_helper.from_array(np.int32([7])))
    op.Range(n, 0, -2)
    op.Range(0.5, op.Cast(n, to=TensorProto.FLOAT), 0.25)
    op.EyeLike(x, k=1)
    op.OneHot([[0, -1], [2, 9]], 3, [-1.0, 2.0], axis=1)
    op.Add(op.Constant(value_floats=[1.0, 2.0]), op.Constant(value_float=0.5))
    op.check_sizes({"n": 5, "m": 3}, {"n": 0, "m": 1})


def test_shapes_computed_from_sizes():
    op = Builder()
    x = op.input("x", "n", "m")
    n, m = op.Split(op.Shape(x), num_outputs=2, outputs=2)
    third = op.Ceil(op.Div(op.Cast(m, to=TensorProto.FLOAT), 3.0))
    op.Slice(x, [0], op.Cast(third, to=TensorProto.INT64), [1])
    op.Reshape(op.Transpose(x), op.ReduceProd(op.Shape(x)))
    to_multiple = op.Mod(op.Neg(m), [4])
    padded = op.Pad(x, op.Concat([0, 0, 0], to_multiple, axis=0))
    op.Reshape(padded, op.Concat(n, [-1, 4], axis=0))
    wanted = op.Concat([2, -1], m, axis=0)
    op.Expand(x, op.Where(op.Equal(wanted, -1), 1, wanted))
    op.check_sizes({"n": 2, "m": 7}, {"n": 1, "m": 12})


@pytest.mark.crossed
@pytest.mark.parametrize("opset", [11, 18])
def test_reductions(opset):
    op = Builder(opset)
    x = op.Add(op.Abs(op.input("x", "n", 3, 9)), 0.1)
    names = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    for number, name in enumerate(names.split()):
        reduce, axes = getattr(op, "Reduce" + name), [[-1], [0, 2], [1]][number % 3]
        if opset < 13:
            reduce(x, axes=axes, keepdims=number % 2)
        else:
            reduce(x, axes, keepdims=1 - number % 2)
    op.ReduceMax(x)
    op.check(op.feeds(n=4))


def test_positions_and_running_totals():
    op = Builder()
    x = op.input("x", "n", 11, dtype=np.int32)
    op.ArgMax(x, axis=1, select_last_index=1)
    op.ArgMin(x, keepdims=0)
    op.CumSum(x, 0)
    op.CumSum(x, -1, exclusive=1, reverse=1)
    op.ReduceSumSquare(x, noop_with_empty_axes=1)
    op.check_sizes({"n": 4}, {"n": 1})


def test_normalizations():
    op = Builder(23)
    x = op.input("x", "n", 6, "h", 5)
    scale, bias = normal(6), normal(6, seed=1)
    op.Softmax(x, axis=1)
    op.LogSoftmax(x)
    op.LayerNormalization(x, normal(5), normal(5, seed=1), outputs=3)
    op.RMSNormalization(x, normal(5), epsilon=0.1)
    op.InstanceNormalization(x, scale, bias)
    op.GroupNormalization(x, scale, bias, num_groups=2)
    op.BatchNormalization(x, scale, bias, normal(6, seed=2), abs(normal(6, seed=3)))
    op.LpNormalization(x, axis=1)
    op.LRN(x, size=3, alpha=0.5)
    op.check(op.feeds(n=2, h=3), op.feeds(n=1, h=8))


def test_matrix_products():
    op = Builder()
    x, y = op.input("x", "n", 6), op.input("y", 2, 1, 6, "m")
    op.MatMul(x, y)
    op.MatMul(normal(6), y)
    op.Gemm(x, normal(5, 6), normal(5), transB=1, alpha=0.5, beta=2.0)
    op.Gemm(x, x, transA=1)
    op.check_sizes({"n": 3, "m": 4}, {"n": 1, "m": 17})


def test_einsum():
    op = Builder()
    x, y = op.input("x", "n", 3, 4), op.input("y", "n", 4, 4)
    op.Einsum(x, y, equation="bij, bjk -> kbi")
    op.Einsum(y, equation="...ii->...i")
    op.Einsum(x, equation="cab")
    op.Einsum(x, y, normal(4), equation="bij,bjk,k->i")
    op.check(op.feeds(n=2))


def test_convolutions():
    op = Builder()
    x = op.input("x", "n", 4, "h", "w")
    op.Conv(x, normal(6, 2, 3, 2), normal(6), group=2, dilations=[2, 1], pads=[1, 0, 2, 1])
    op.Conv(x, normal(4, 1, 3, 3), group=4, strides=[2, 3], auto_pad="SAME_UPPER")
    op.Conv(op.Reshape(x, [0, 0, -1]), normal(3, 4, 5), strides=[4], auto_pad="VALID")
    op.check_sizes({"n": 2, "h": 7, "w": 6}, {"n": 1, "h": 4, "w": 11})


def test_transposed_convolutions():
    op = Builder()
    x = op.input("x", 2, 4, "h", 3)
    op.ConvTranspose(x, normal(4, 3, 2, 4), normal(3), strides=[2, 2], pads=[0, 1, 0, 1])
    op.ConvTranspose(x, normal(4, 1, 3, 2), group=2, strides=[2, 3], output_padding=[1, 2])
    op.ConvTranspose(x, normal(4, 2, 3, 3), strides=[2, 1], dilations=[1, 2], auto_pad="SAME_LOWER")
    op.check_sizes({"h": 4}, {"h": 1})


def test_pools():
    op = Builder(22)
    x = op.input("x", 2, 3, "h", "w")
    op.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)
    op.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 1])
    op.AveragePool(x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 1, 0])
    op.AveragePool(x, kernel_shape=[3, 4], strides=[2, 3], auto_pad="SAME_LOWER")
    op.GlobalAveragePool(x)
    op.GlobalMaxPool(x)
    op.check_sizes({"h": 5, "w": 8}, {"h": 6, "w": 7})


@pytest.mark.parametrize(
    "transformation", ["half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
)
def test_resize_by_scales(transformation):
    op = Builder()
    x = op.input("x", 1, 2, "h", "w")
    for mode in ("nearest", "linear"):
        op.Resize(
            x, "", [1, 1, 2.5, 0.75], mode=mode, coordinate_transformation_mode=transformation
        )
    op.check(op.feeds(h=3, w=7), op.feeds(h=4, w=10))


def test_resize_to_sizes():
    op = Builder()
    x, like = op.input("x", 1, 2, 4, "w"), op.input("like", 1, 2, "h", 8)
    pytorch = {"coordinate_transformation_mode": "pytorch_half_pixel"}
    op.Resize(x, "", "", op.Shape(like), mode="linear", **pytorch)
    op.Resize(x, "", "", [8, 2], axes=[3, 2], nearest_mode="round_prefer_ceil")
    op.Resize(x, "", "", [1, 2, 7, 8], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5)
    op.check(op.feeds(w=5, h=7), op.feeds(w=12, h=1))


def test_ops_that_onnx_defines_by_a_function():
    op = Builder(23)
    q, k, v = (op.input(name, 2, heads, "n", 8) for name, heads in zip("qkv", (4, 2, 2)))
    positions = op.input("positions", 2, "n", dtype=np.int64)
    rotated = op.RotaryEmbedding(q, normal(32, 4), normal(32, 4, seed=1), positions)
    op.Attention(rotated, k, v, is_causal=1)
    op.check(op.feeds(n=5), op.feeds(n=1))
