"""`tenjit.onnx_backend`, and a seeded part of ONNX's node tests. `make conformance` runs all."""

import random
import subprocess
import sys
import unittest
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper

import tenjit
from tenjit import onnx_backend
from tests.support.onnx_tools import Builder, normal
from tools import conformance, onnx_reference

#: Some of ONNX's files of tests that are quick to load.
MODULES = """affinegrid argmax blackmanwindow cast center_crop_pad clip compress conv convtranspose
    cumsum einsum gathernd gemm gru if_ layernormalization loop lstm mod negativeloglikelihoodloss
    nonmaxsuppression onehot pad quantizelinear rangeop reduce_log_sum_exp reshape resize
    reversesequence rnn scan scatternd slice softmax split tensorscatter topk trilu unique"""


@cache
def sample():
    """One test of each file, so that none with many tests crowds out the rest."""
    chooser, chosen, seen = random.Random(0), [], 0
    for module in MODULES.split():
        cases = conformance.load([module])
        chosen.append(chooser.choice(cases[seen:] or cases))
        seen = len(cases)
    return chosen


@pytest.mark.parametrize(
    ("inputs", "device", "part"),
    [
        ("given", "cpu", slice(None)),
        ("symbolic", "cpu", slice(0, None, 5)),
        ("constant", "cpu", slice(1, None, 5)),
        ("given", "cuda", slice(2, None, 8)),
    ],
)
def test_node_tests(inputs, device, part):
    verdicts = {case.name: conformance.judge(case, inputs, device) for case in sample()[part]}
    assert {name: got for name, got in verdicts.items() if got[0] != "passed"} == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_onnx_s_own_runner_takes_the_module():
    import onnx.backend.test

    runner = onnx.backend.test.BackendTest(onnx_backend).include("test_(relu|top_k|reduce_sum_k)")
    result = unittest.TestResult()
    runner.test_suite.run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) >= 20


def test_inputs_and_outputs_go_by_position_or_name():
    op = Builder()
    name = op.Sub(op.input("a", 3), op.input("b", 3))
    a, b = normal(3), normal(3, seed=1)
    prepared = onnx_backend.prepare(op.model(), threads=1)
    for inputs in [a, b], {"b": b, "a": onnx.numpy_helper.from_array(a)}:
        results = prepared.run(inputs)
        np.testing.assert_array_equal([results[0], results[name]], [a - b, a - b])
    with pytest.raises(tenjit.InputError, match="'b' is missing"):
        prepared.run(a)


def test_run_node():
    x = normal(2, 3)
    [y] = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, x[0, 0]])
    np.testing.assert_array_equal(y, np.minimum(x, x[0, 0]))
    old = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[1])
    assert onnx_backend.run_node(old, {"x": x}, opset_version=11).y.shape == (2, 1, 3)


def test_devices():
    assert [onnx_backend.supports_device(d) for d in ("CPU", "CUDA", "TPU")] == [True, True, False]
    with pytest.raises(tenjit.UnsupportedError, match="got 'TPU'"):
        onnx_backend.prepare(Builder().model(), "TPU")


def test_it_is_an_attribute_of_the_package():
    code = "import tenjit; assert tenjit.onnx_backend.supports_device('CPU')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_docs_list_every_op():
    text = onnx_reference.PAGE.read_text()
    current = onnx_reference.filled(text, ops=onnx_reference.op_table())
    assert text == current, "run python -m tools.onnx_reference"
