"""RNN, GRU and LSTM, against ONNX Runtime."""

import numpy as np
import pytest

import tenjit
from tenjit.dialect.interpreter import interpret
from tenjit.frontends.onnx import import_onnx
from tests.support.onnx_tools import Builder, assert_same, normal, run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, UNITS = 3, 5


def add_layer(op, kind, direction="bidirectional", **attributes):
    ways, rows = 2 if direction == "bidirectional" else 1, GATES[kind] * UNITS
    shapes = (ways, rows, FEATURES), (ways, rows, UNITS), (ways, 2 * rows)
    weights = [normal(*shape) * 0.5 for shape in shapes]
    state = op.Slice("state", [0], [ways])
    more = [op.Neg(state), normal(ways, 3 * UNITS)] if kind == "LSTM" else []
    attributes |= {"hidden_size": UNITS, "direction": direction, "outputs": 3 if more else 2}
    getattr(op, kind)("x", *weights, "lengths", state, *more, **attributes)


@pytest.fixture
def op():
    op = Builder()
    op.input("x", "time", "batch", FEATURES)
    op.input("lengths", "batch", dtype=np.int32)
    op.input("state", 2, "batch", UNITS)
    return op


def feeds(op, time, *lengths):
    return op.feeds(time=time, batch=len(lengths)) | {"lengths": np.int32(lengths)}


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True
)
def test_any_time_and_batch(op, device):
    add_layer(op, "LSTM")
    add_layer(op, "GRU", "reverse")
    compiled = op.check(feeds(op, 6, 6, 2, 0), feeds(op, 1, 1))
    with pytest.raises(tenjit.InputError, match="length must be from 0 to"):
        compiled.run(feeds(op, 2, 3))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"direction": "reverse", "activations": ["Relu"], "clip": 0.7}),
        ("RNN", {"activations": ["Softsign", "Softplus"]}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("GRU", {"direction": "forward", "clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"direction": "forward", "clip": 0.7}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Elu", "Tanh", "Sigmoid", "ScaledTanh", "Affine"],
                "activation_alpha": [0.3, 0.8, 0.9, 0.4],
                "activation_beta": [0.4, 0.6, 0.1],
            },
        ),
    ],
)
def test_attributes(op, kind, attributes):
    add_layer(op, kind, **attributes)
    model, given = op.model(), feeds(op, 4, 4, 1, 3)
    graph = import_onnx(model)
    got = interpret(graph, [given[name] for name in graph.input_names])
    assert_same(dict(zip(graph.output_names, got)), run_onnxruntime(model, given))


def test_weights_of_the_wrong_shape(op):
    op.GRU("x", normal(1, 4 * UNITS, FEATURES), normal(1, 3 * UNITS, UNITS), hidden_size=UNITS)
    with pytest.raises(tenjit.Error, match=r"expected W of shape \[1, 15, 3\]"):
        import_onnx(op.model())
