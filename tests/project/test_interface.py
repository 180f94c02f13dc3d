"""The public names as docs/api.md gives them. Most have files of their own; here is the rest."""

import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tenjit
from tenjit.runtime import abi
from tenjit.runtime.abi import Mode, Status
from tests.compiler.test_export_c import Call, floats, tensors
from tests.support.export_tools import (
    IDS,
    TABLE,
    Example,
    X,
    assert_same_bits,
    lookup,
    lookup_proto,
)
from tests.support.harness import assert_close
from tests.support.onnx_tools import Builder

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_has_every_name_and_option():
    rows = re.findall(r"^\| (`.*?) \|", (DOCS / "api.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"\w+", " ".join(rows)))
    options = [option.name for option in dataclasses.fields(tenjit.Options)]
    members = [name for name in vars(tenjit.Model) if name[0] != "_" and name != "execute"]
    assert {*tenjit.__all__, "llm", "onnx_backend", *options, *members} <= listed
    assert all(callable(getattr(tenjit, name)) for name in tenjit.__all__)
    assert issubclass(tenjit.InputError, tenjit.Error)
    assert issubclass(tenjit.UnsupportedError, tenjit.Error)


def test_options_are_frozen_and_have_their_defaults():
    options = tenjit.Options()
    assert (options.device, options.target, options.cache) == ("cpu", "host", True)
    assert options.threads is options.cuda_arch is options.weights is options.seed is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.threads = 2


def test_run_keeps_the_order_of_the_outputs():
    model = tenjit.compile(lambda x, y: {"z": x - y, "a": x + y}, X, X)
    results = model.run({"y": X, "x": X * 3})
    assert list(results) == [info.name for info in model.outputs] == ["output.z", "output.a"]
    assert_close(np.array([*results.values()]), [X * 2, X * 4])


def test_the_back_end_runs_a_model_in_one_step():
    total, _ = tenjit.onnx_backend.run_model(lookup_proto(), [IDS, X])
    assert_close(total, TABLE[IDS] + X)


@pytest.mark.parametrize(
    "attempt", [lookup, lambda: tenjit.jit(abs), lambda: tenjit.load("net.so")]
)
def test_elsewhere_than_on_linux(attempt, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(tenjit.UnsupportedError, match="tenjit needs Linux, not darwin"):
        attempt()


def test_what_a_failed_step_does_to_a_session():
    def remember(cache, place, row):
        cache[place] = row
        return cache.sum()

    model = tenjit.compile(remember, np.zeros(3), np.array(0), np.array(0.0))
    session = model.session({"cache": "cache.updated"})
    assert session.state == {}
    assert [session(np.array(n), np.array(n + 1.0)) for n in range(3)] == [1, 3, 6]
    with pytest.raises(tenjit.InputError, match="rank"):
        session(np.array([1]), np.array(9.0))
    assert session.state["cache"].tolist() == [1, 2, 3]
    with pytest.raises(tenjit.InputError, match="index 3 is out of range"):
        session(np.array(3), np.array(9.0))
    assert session(1, 5.0, cache=[0, 0, 7]) == 12


def test_outputs_sized_by_the_data_in_c(tmp_path):
    op = Builder()
    x = op.input("x", "n")
    op.Neg(x)
    op.Compress(op.Add(x, np.float32(-1)), op.Greater(x, np.float32(0)))
    tenjit.compile(op.model()).export(path := tmp_path / "late.so")
    x = np.float32([3, 0, 1, -2, 2])
    assert_same_bits(Example(path).run([x], 2), [-x, x[x > 0] - 1])

    call = Call(path)
    assert call.library.manifest.abi == abi.VERSION == 1

    def run(mode, inputs, outputs):
        call.inputs, call.outputs = inputs, outputs
        assert call.run(mode, (1, 2)) == (Status.OK, "")
        return outputs

    told = run(Mode.SHAPES_ONLY, tensors(x), tensors(x, x))
    assert [tensor.shape[0] for tensor in told] == [5, -1]
    first = run(Mode.CONTEXT_BUFFERS, tensors(x), (abi.DLTensor * 2)())
    mine = np.empty(3, np.float32)
    second = run(Mode.CALLER_BUFFERS, (abi.DLTensor * 1)(first[1]), tensors(mine, mine))
    assert (mine.tolist(), floats(second[1]).tolist()) == ([-2, 0, -1], [1, 0])
    assert floats(first[0]).tolist() == (-x).tolist(), "it lasts until the next run in its mode"
