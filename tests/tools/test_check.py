"""`tenjit check` names what is really broken, and takes no rounding for a fault."""

import os
import signal
import threading
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tenjit.codegen import builder as b
from tenjit.codegen import math
from tenjit.codegen.elementwise import BODIES
from tenjit.dialect import ops
from tenjit.dialect.groups import NO_SLOT, groups
from tenjit.passes import rewrite
from tenjit.passes.form_scale_bias import FormScaleBias
from tenjit.passes.plan_memory import PlanMemory
from tenjit.passes.raise_gelu import RaiseGelu
from tenjit.tools.check import TappedProgram
from tests.support.cli_tools import CONTROL_FLOW, in_own_folder, saved, tenjit  # noqa: F401
from tests.support.onnx_tools import Builder, normal

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.slow)]


def check(*arguments):
    result = tenjit("check", *arguments, "--json")
    assert result.out, result.err
    assert result.status == (0 if result.json["ok"] else 1)
    return result.json


def layers():
    op = Builder()
    x = op.Relu(op.MatMul(op.input("x", "n", 32), normal(32, 32)))
    op.MatMul(op.Tanh(op.MatMul(x, normal(32, 32, seed=1) / 32)), normal(32, 32, seed=2))
    return op.model()


def test_all_that_is_unsupported_is_listed():
    op = Builder()
    op.StringNormalizer(op.Frobnicate(op.Relu(op.Frobnicate(op.input("x", 4)))))
    result = tenjit("check", *saved(op.model()), "--json")
    first, second = result.json["unsupported"]
    assert first.startswith("Frobnicate") and first.endswith("and 1 more") and "String" in second
    assert result.status == 1 and first in result.err and second in result.err


def test_the_list_goes_on_past_what_shows_only_in_tracing():
    model = """(string[2] text, int32[1, 1, 3] x, int64[100] axes) => (y, z, int32[1, 1, 6] wide)
        <int32[1, 1, 3] odd, float[3] scales = {1, 1, 2}> {
        odd = Frobnicate(x)
        wide = Resize<mode = "linear">(odd, , scales)
        y = ReduceSum(wide, axes)
        z = Identity(text)
    }"""
    found = [line.split()[0] for line in check(*saved(model))["unsupported"]]
    assert found == ["Frobnicate", "input", "Resize", "ReduceSum"]


def test_a_sound_model_agrees():
    result = tenjit("check", *saved(layers()), "--size", "n=5")
    assert (result.status, result.err) == (0, "")
    for text in "made-up inputs  x", "n=5", "3 of 3 ran and agree", "agrees with the interpreter":
        assert text in result.out


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_kernel_that_differs_is_named(monkeypatch, device):
    monkeypatch.setitem(BODIES, ops.Tanh, lambda x: math.tanh(x) * 1.001)
    result = tenjit("check", *saved(layers()), "--device", device, "--json")
    fault = result.json["fault"]
    assert (fault["kind"], fault["name"], fault["launch"]) == ("kernel", "matmul_1", 1)
    assert fault["ops"] == ["MatMul 'matmul2'", "Tanh 'tanh3'"]
    assert result.status == 1 and "the kernel matmul_1 (launch #1)" in result.err
    assert "Tanh 'tanh3'" in result.err


@pytest.mark.parametrize(
    ("special", "message"), [(0.25, "is 0.0, not -0.25"), (np.nan, "is 0.0, not nan")]
)
def test_one_wrong_element_shows_among_huge_ones(monkeypatch, special, message):
    monkeypatch.setitem(BODIES, ops.Neg, lambda x: b.select(x > 1, -x, 0))
    x = np.full((50, 40), 1e30, np.float32)
    x[31, 7] = special
    op = Builder()
    op.Max(op.Neg(op.Abs(op.input("x", 50, 40))), op.input("z", 50, 40))
    # It would take the place of the Neg.
    monkeypatch.setattr(FormScaleBias, "run", lambda self, graph: None)
    fault = check(*saved(op.model(), x=x, z=np.full_like(x, -np.inf)))["fault"]
    assert fault["detail"] == f"1 of 2000 elements differ, and the one at [31, 7] {message}"


def test_a_pass_that_changes_the_results_is_named(monkeypatch):
    def drop_tanh(self, graph):
        rewrite(graph, lambda tensor: tensor.operands[0], on=ops.Tanh)

    monkeypatch.setattr(RaiseGelu, "run", drop_tanh)
    fault = check(*saved(layers()))["fault"]
    assert (fault["kind"], fault["name"]) == ("pass", "raise-gelu")


def test_a_fault_between_the_kernels_is_not_blamed_on_one(monkeypatch):
    plan_memory = PlanMemory.run

    def one_slot(self, graph):
        plan_memory(self, graph)
        for group in groups(graph):
            group.slots = [slot if slot == NO_SLOT else 0 for slot in group.slots]

    monkeypatch.setattr(PlanMemory, "run", one_slot)
    op = Builder()
    op.MatMul(op.CumSum(op.input("x", 8, 8), 0), op.CumSum(op.input("z", 8, 8), 0))
    found = check(*saved(op.model()))
    assert (found["fault"]["kind"], found["launches_checked"]) == ("host", 3)


@pytest.mark.parametrize("device", DEVICES)
def test_control_flow_is_followed(device):
    found = check(*saved(CONTROL_FLOW), "--size", "n=7", "--device", device)
    assert found["ok"] and found["launches_checked"] == found["launches"] - 1  # Not the Cos.


def test_a_kernel_that_goes_wrong_in_a_later_iteration(monkeypatch):
    monkeypatch.setitem(BODIES, ops.Tanh, lambda x: b.select(x < 0.6, x, math.tanh(x)))
    fault = check(*saved(CONTROL_FLOW, x=np.full((3, 8), -9, np.float32)))["fault"]
    assert fault["ops"] == ["Tanh 'w'"] and "24 of 24 elements" in fault["detail"]


def test_random_ops_draw_what_the_interpreter_does():
    op = Builder()
    op.Add(op.RandomNormalLike(x := op.input("x", 40)), x)
    found = check(*saved(op.model()))
    assert found["ok"] and max(found["relative_errors"].values()) < 1e-5


def cancelling(op):
    w = normal(512, 16)
    op.MatMul(op.input("x", 8, 1024), np.concatenate([w, -w]))
    return {"x": np.tile(normal(8, 512) * 1e3, 2) + normal(8, 1024) * 1e-3}


def steps(op):
    """Every sum is a whole number but for rounding, so `floor` may go either way."""
    w = np.tile(np.float32([[0.1], [0.7], [0.2]]), (100, 16))
    y = op.MatMul(op.input("x", 64, 300), w)
    op.Cast(op.Floor(y), to=6)
    return {"x": np.repeat(np.rint(normal(64, 100) * 9), 3, axis=1)}


def winograd_with_a_nan(op):
    op.Relu(op.Conv(op.input("x", 1, 64, 16, 16), normal(64, 64, 3, 3), pads=[1] * 4))
    x = normal(1, 64, 16, 16)
    x[0, 0, 5, 5] = np.nan
    return {"x": x}


def halves(op):
    x = op.input("x", 16, 64, dtype=np.float16)
    op.Softmax(op.Mul(op.MatMul(x, normal(64, 64).astype(np.float16)), np.float16(0.3)))
    return {}


def bfloat_scales(op):
    x, scale = op.input("x", 500, dtype=ml_dtypes.bfloat16), ml_dtypes.bfloat16(1.37)
    op.Sub(op.Mul(op.Mul(x, scale), scale), x)
    return {}


def special_values(op):
    x = op.input("x", 6)
    op.keep(op.Log(x)), op.Cast(op.Mul(x, 3.3), to=6)
    return {"x": np.float32([0, -1, np.inf, -np.inf, np.nan, 1e30])}


def a_long_sum(op):
    op.ReduceSum(op.input("x", 200_000, 2), [0])
    return {"x": np.full((200_000, 2), 0.1, np.float32)}


def no_rows(op):
    op.Softmax(op.input("x", "n", 4))
    return {"x": normal(0, 4)}


def a_table_of_one_row(op):
    op.Gather(normal(1, 4), op.input("ids", 20, dtype=np.int64))
    return {}


@pytest.mark.parametrize(
    "case",
    [
        cancelling,
        steps,
        pytest.param(winograd_with_a_nan, marks=pytest.mark.slow),
        halves,
        bfloat_scales,
        special_values,
        a_long_sum,
        no_rows,
        a_table_of_one_row,
    ],
)
def test_no_false_alarm(case):
    inputs = case(op := Builder())
    assert check(*saved(op.model(), **inputs))["fault"] is None


@pytest.mark.parametrize("weights", ["bf16", pytest.param("q4_0", marks=pytest.mark.slow)])
def test_rounded_weights_are_reported_and_are_no_fault(weights):
    found = check(*saved(layers()), "--weights", weights)
    assert found["ok"] and found["lossy_passes"]
    assert 1e-4 < max(found["relative_errors"].values()) < 0.3


def test_a_model_that_is_compiled_for_the_value_of_an_input():
    op = Builder()
    op.ReduceSum(op.input("x", 3, 4), op.input("axes", 1, dtype=np.int64), keepdims=0)
    result = tenjit("check", *saved(op.model()))
    assert result.status == 1 and "give 'axes' with --input" in result.err
    assert check(*saved(op.model(), axes=[1]))["ok"]


def test_a_bad_index_is_the_inputs_fault():
    a_table_of_one_row(op := Builder())
    result = tenjit("check", *saved(op.model(), ids=np.arange(20)))
    assert result.status == 1 and "out of range" in result.err


@pytest.mark.slow
def test_a_real_model_agrees_until_its_gelu_is_the_other_one(monkeypatch):
    assert check(MINILM, "--size", "sequence_length=24")["launches_checked"] > 50
    gelu = next(op for op, body in BODIES.items() if body is math.gelu)
    monkeypatch.setitem(BODIES, gelu, lambda x, approximate: math.gelu(x, not approximate))
    fault = check(MINILM, "--size", "sequence_length=24")["fault"]
    assert any("layer.0/intermediate" in op and "Erf" in op for op in fault["ops"])


ENDLESS = """(float x) => (float y) <bool yes = {1}, float five = {5}> {
    y = Loop(, yes, x) <body = body (int64 i, bool go, float v) => (bool on, float w) {
        w = Sin(v)
        on = Less(w, five)
    }>
}"""


@pytest.mark.parametrize("place", ["in a tap", "anywhere"])
def test_ctrl_c_stops_the_check_of_an_endless_loop(place, monkeypatch):
    report, sent = TappedProgram.report, []
    send = partial(os.kill, os.getpid(), signal.SIGINT)
    send = send if place == "in a tap" else threading.Timer(0.05, send).start

    def reporting(*arguments):
        if not sent:
            sent.append(send())
        return report(*arguments)

    monkeypatch.setattr(TappedProgram, "report", reporting)
    assert tenjit("check", *saved(ENDLESS, x=np.float32(1))).status == 130
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
