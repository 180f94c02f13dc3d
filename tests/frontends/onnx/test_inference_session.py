"""`tenjit.onnxruntime`, beside ONNX Runtime itself."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tenjit
import tenjit.onnxruntime as ort
from tenjit.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf
from tests.support.harness import assert_close, random
from tests.support.onnx_tools import Builder

X = random(2, 3)


def model(shape=("batch", None), ir_version=10):
    """`y = x * scale` and `z = -x`, where `scale` is an input with a default."""
    nodes = [helper.make_node("Mul", ["x", "scale"], ["y"]), helper.make_node("Neg", ["x"], ["z"])]
    x, scale, y, z = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)
        for name, sizes in {"x": shape, "scale": [1], "y": shape, "z": shape}.items()
    )
    default = numpy_helper.from_array(np.float32([2]), "scale")
    graph = helper.make_graph(nodes, "scaling", [x, scale], [y, z], [default], "of x")
    opsets = [helper.make_opsetid("", 9)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, model_version=7)
    helper.set_model_props(proto, {"rate": "22050"})
    return proto.SerializeToString()


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = [getattr(session.get_modelmeta(), name) for name in ort.ModelMetadata.__annotations__]
    return (
        [[(x.name, x.type, x.shape) for x in each] for each in lists],
        meta,
        session.get_providers(),
    )


@pytest.mark.parametrize("version", [3, 10])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_session_describes_its_model_as_onnx_runtime_does(version, pinned):
    def session(runtime):
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        for label in ["batch", "absent"] if pinned else ():
            options.add_free_dimension_override_by_name(label, 2)
        return runtime.InferenceSession(model(ir_version=version), options, [ort.options.CPU])

    assert described(session(ort)) == described(session(onnxruntime))


@pytest.mark.parametrize("shape", [("batch", None), None])
def test_runs_agree_and_need_no_file(shape, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model(shape))
    ours, theirs = ort.InferenceSession(path), onnxruntime.InferenceSession(path)
    path.unlink()
    feeds = [{"x": X}, {"x": X[:1], "scale": np.float32([5])}, {"x": X if shape else X[0]}]
    for names, feed in zip([None, ["z", "y"], ["y"]], feeds):
        for got, want in zip(ours.run(names, feed), theirs.run(names, feed), strict=True):
            assert_close(got, want)


def test_bad_runs_and_bad_models():
    session = ort.InferenceSession(model())
    with pytest.raises(ValueError, match=r"\['x'\] are missing"):
        session.run(None, {})
    for names, feed in (["w"], {"x": X}), (None, {"x": X, "w": X}):
        with pytest.raises(InvalidArgument, match="'w'"):
            session.run(names, feed)
    with pytest.raises(InvalidProtobuf, match="not an ONNX model"):
        ort.InferenceSession(model()[:-9])


def test_what_cannot_be_honoured_is_an_error():
    with pytest.raises(tenjit.UnsupportedError, match="optimized_model_filepath"):
        ort.InferenceSession(model(), ort.SessionOptions(optimized_model_filepath="out.onnx"))
    with pytest.raises(tenjit.UnsupportedError, match="TensorrtExecutionProvider"):
        ort.InferenceSession(model(), providers=["TensorrtExecutionProvider"])
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 2


def test_the_first_available_provider_runs_the_model():
    providers = ["CoreMLExecutionProvider", ("CUDAExecutionProvider", {"device_id": 0})]
    with pytest.warns(UserWarning, match="CoreML"):
        session = ort.InferenceSession(model(), providers=providers)
    assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert_close(session.run(["y"], {"x": X})[0], X * 2)


def test_outputs_that_the_file_leaves_open_are_described():
    op = Builder()
    op.MatMul(op.input("x", "rows", 4), np.ones((4, 3), np.float32))
    content = op.model().SerializeToString()
    ours, theirs = (module.InferenceSession(content) for module in (ort, onnxruntime))
    assert described(ours)[0] == described(theirs)[0]
    names = (output.name for output in ours.get_outputs())
    assert ours.run(names, {"x": np.ones((1, 4), np.float32)})[0].tolist() == [[4, 4, 4]]
