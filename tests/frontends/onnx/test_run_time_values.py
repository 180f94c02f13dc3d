"""Models whose sizes, or whose parameters such as axes, come from the data."""

import itertools

import numpy as np
import onnx
import pytest

import tenjit
from tenjit.compiler import pipeline
from tenjit.dialect.interpreter import interpret
from tenjit.frontends.onnx import import_onnx
from tests.support.onnx_tools import Builder, assert_same, normal, run_onnxruntime

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def integers(op, **shapes):
    return [op.input(name, *shape, dtype=np.int64) for name, shape in shapes.items()]


def arrays(**values):
    return {name: np.asarray(value) for name, value in values.items()}


def sweep(op, calls):
    """One import, which the interpreter runs for each of `calls`."""
    model = op.model()
    graph = import_onnx(model)
    for feeds in calls:
        got = interpret(graph, [feeds[name] for name in graph.input_names])
        assert_same(dict(zip(graph.output_names, got)), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_one_compilation_serves_all_sizes(device):
    op = Builder()
    x = op.input("x", "n", 6)
    shape, pads, split, pair, k = integers(op, shape=[3], pads=[4], split=[2], pair=[2], k=[1])
    op.Reshape(x, shape)
    op.Pad(x, pads)
    op.Split(x, split, axis=1, outputs=2)
    op.Tile(x, pair)
    op.Expand(op.Unsqueeze(x, [0]), op.Concat(k, [1, 1], axis=0))
    op.ConstantOfShape(pair)
    op.Slice(x, k, [-1], [1])
    op.TopK(x, k, outputs=2)
    op.OneHot(split, op.Add(k, [1]), [0.0, 1.0])
    op.Range(op.Squeeze(k), 9, 2)
    first = arrays(x=normal(2, 6), shape=[0, -1, 2], pads=[1, 0, 0, 2], split=[1, 5], pair=[2, 3])
    second = arrays(x=normal(5, 6), shape=[3, 5, 2], pads=[0, -2, -1, 1], split=[6, 0], pair=[0, 1])
    compiled = op.check(first | arrays(k=[3]), second | arrays(k=[1]))
    with pytest.raises(tenjit.InputError, match="cannot reshape"):
        compiled.run(first | arrays(k=[1], shape=[5, -1, 1]))
    with pytest.raises(tenjit.InputError, match="'repeats' cannot be negative"):
        compiled.run(first | arrays(k=[1], pair=[1, -1]))


def test_known_sizes_stay_known_beside_those_from_data():
    op = Builder()
    [n] = integers(op, n=[1])
    op.Reshape(op.input("x", 4, 6), op.Concat(n, [3, 2], axis=0))
    assert import_onnx(op.model()).outputs[0].shape[1:] == (3, 2)


def test_slices_by_data():
    op = Builder()
    x, (start, end) = op.input("x", "n"), integers(op, start=[1], end=[1])
    for step in 1, 3, -1, -2:
        op.Slice(x, start, end, [0], [step])
    bounds = itertools.product([LOWEST, -9, -2, 0, 1, 5, HIGHEST], [LOWEST, -9, -2, 0, 3, 5, 99])
    sweep(op, (arrays(x=normal(5), start=[a], end=[b]) for a, b in bounds))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_ranges_by_data(dtype):
    op = Builder()
    op.Range(*(op.input(name, dtype=dtype) for name in "abc"))
    bounds = itertools.product([-3, 2], [-7, 2, 3, 8], [-5, -1, 2.5])
    sweep(op, (arrays(a=dtype(a), b=dtype(b), c=dtype(c)) for a, b, c in bounds))
    with pytest.raises(tenjit.InputError, match="delta cannot be 0"):
        interpret(import_onnx(op.model()), [np.zeros((), dtype)] * 3)


def test_results_whose_size_depends_on_the_data(device):
    op = Builder()
    x = op.input("x", "n", 3)
    op.NonZero(op.Relu(x))
    op.Compress(x, op.Greater(op.ReduceSum(x, [1], keepdims=0), 0.0), axis=0)
    op.Unique(op.Round(x), sorted=0, outputs=4)
    op.check(op.feeds(n=7), {"x": -np.ones((2, 3), np.float32)})


@pytest.mark.parametrize(("device", "centred"), [("cpu", 0), ("cuda", 1)], indirect=["device"])
def test_non_max_suppression(device, centred):
    op = Builder()
    boxes, scores = op.input("boxes", 2, "n", 4), op.input("scores", 2, 3, "n")
    [most], floor = integers(op, most=[1]), op.input("floor", 1)
    op.NonMaxSuppression(boxes, scores, most, [0.15], floor, center_point_box=centred)

    def feeds(count, most, floor):
        sample = op.feeds(n=count)
        return sample | arrays(boxes=abs(sample["boxes"]), most=[most], floor=np.float32([floor]))

    op.check(feeds(30, HIGHEST, 0), feeds(30, 2, -9), feeds(5, 3, 9), feeds(5, 0, 0))


@pytest.fixture
def parametric():
    op = Builder()
    x, (axes, steps) = op.input("x", "n", 4), integers(op, axes=["a"], steps=[1])
    op.ReduceSum(x, axes, keepdims=0)
    op.Slice(x, [1], [9], [1], steps)
    return op


def test_axes_and_steps_as_inputs_select_a_compilation(parametric, device, monkeypatch):
    builds, build = [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *args: builds.append(build(*args)) or builds[-1])
    calls = [
        arrays(x=normal(n, 4), axes=axes, steps=[2])
        for n, axes in [(3, [0]), (3, [1, 0]), (5, [0]), (2, [1, 0])]
    ]
    parametric.check(*calls)
    before = len(builds)
    assert before == 2 or device == "auto"
    parametric.check(*calls)
    assert len(builds) == before, "a second model finds them in the cache"


def test_what_a_model_compiled_by_value_tells(parametric, tmp_path):
    onnx.save(parametric.model(), tmp_path / "m.onnx")
    model = tenjit.compile(tmp_path / "m.onnx", dims={"n": 2})
    (tmp_path / "m.onnx").unlink()
    assert [(i.name, i.shape) for i in model.inputs] == [
        ("x", (2, 4)),
        ("axes", ("a",)),
        ("steps", (1,)),
    ]
    with pytest.raises(tenjit.Error, match=r"before the first call.*'axes'"):
        model.ir("fused")
    with pytest.raises(tenjit.UnsupportedError, match=r"cannot export.*'axes'.*initializer"):
        model.export(tmp_path / "m.so")
    x = normal(2, 4)
    with pytest.raises(tenjit.InputError, match="'steps' must be"):
        model(x, [0], [1, 1])
    with pytest.raises(tenjit.Error, match="axis 7 is out of range"):
        model(x, [7], [1])
    np.testing.assert_allclose(model(x, [-1], [1])[0], x.sum(1), rtol=1e-6)
    assert [o.shape for o in model.outputs] == [(2,), (2, 3)]
    assert len(model.profile(x, [-1], [1])) == len(model.kernels) > 0


def test_axes_that_follow_from_large_inputs_are_refused():
    op = Builder()
    x = op.input("x", 9, 9)
    op.CumSum(x, op.ArgMax(op.ReduceMax(x, [0], keepdims=0), keepdims=0))
    with pytest.raises(tenjit.UnsupportedError, match="'axis' depends on run-time data"):
        tenjit.compile(op.model())


def test_an_output_that_is_listed_twice_comes_twice():
    op = Builder()
    op.Neg(op.input("x", 3))
    model, x = op.model(), normal(3)
    model.graph.output.append(model.graph.output[0])
    first, second = tenjit.compile(model)(x)
    np.testing.assert_array_equal([first, second], [-x, -x])
    assert not np.shares_memory(first, second)


def test_the_mean_of_scattered_integers_rounds_down_and_never_overflows():
    op = Builder(opset=onnx.defs.onnx_opset_version())
    x, updates = integers(op, x=[3], updates=[4])
    op.ScatterElements(x, [0, 0, 1, 2], updates, reduction="mean")
    given = [np.array([HIGHEST, -4, LOWEST]), np.array([HIGHEST, HIGHEST - 1, 1, LOWEST])]
    assert interpret(import_onnx(op.model()), given)[0].tolist() == [HIGHEST - 1, -2, LOWEST]
