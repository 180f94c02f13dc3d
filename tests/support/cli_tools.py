"""Calls the `tenjit` command in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tenjit.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def tenjit(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with pytest.raises(SystemExit) as stop, redirect_stdout(out), redirect_stderr(err):
        main(list(map(str, arguments)))
    return Result(stop.value.code, out.getvalue(), err.getvalue())


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, **inputs):
    """The arguments that name `model`, which may be ONNX's text for a graph, and `inputs`."""
    if isinstance(model, str):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> test {model}')
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **inputs)
    return "model.onnx", "--input", "inputs.npz"


#: Five turns of a kernel, then one side of a branch, then a size that the data decides.
CONTROL_FLOW = """(float[n, 8] x) => (float[k] y) <int64 five = {5}, float zero = {0}> {
    start = Neg(x)
    last = Loop(five, , start) <body = body (int64 i, bool go, float[n, 8] v) => (bool on, w) {
        on = Identity(go)
        w = Tanh(v)
    }>
    top = ReduceMax<keepdims = 0>(last)
    positive = Greater(top, zero)
    side = If(positive) <
        then_branch = yes () => (a) { a = Sin(last) },
        else_branch = no () => (b) { b = Cos(last) }>
    keep = Greater(side, zero)
    flat = Constant<value = int64[1] {-1}>()
    mask = Reshape(keep, flat)
    kept = Compress(side, mask)
    y = Exp(kept)
}"""
