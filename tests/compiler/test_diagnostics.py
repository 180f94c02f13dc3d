"""`TENJIT_DUMP`, the log of recompilations, and what a bug in the compiler leaves behind."""

import logging
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tenjit as library
from tenjit.codegen.elementwise import BODIES
from tenjit.compiler import pipeline
from tenjit.dialect import Graph, ops
from tenjit.dialect.interpreter import interpret
from tenjit.passes.fuse import Fuse
from tenjit.target import host
from tests.support.cli_tools import in_own_folder, saved, tenjit  # noqa: F401
from tests.support.onnx_tools import Builder, normal

W, BIAS, X = normal(16, 8), normal(8), normal(3, 16)


def dense():
    op = Builder()
    op.Tanh(op.Add(op.MatMul(op.input("x", "n", 16), W), BIAS))
    op.graph.node[0].name = "secret"
    return op.model()


# TENJIT_DUMP


def test_the_dump_has_the_ir_after_every_pass(monkeypatch):
    monkeypatch.setenv("TENJIT_DUMP", "new/dump")
    model, folder = library.compile(dense()), Path("new/dump")
    names = [step.name for step in pipeline.pipeline_for(host())]
    stages = [f"{n:02}-{name}.mlir" for n, name in enumerate(["imported", *names])]
    assert sorted(x.name for x in folder.iterdir()) == [*stages, "asm.s", "llvm.ll", "lowered.mlir"]
    for file, stage in (stages[0], "imported"), (stages[-1], "fused"), ("llvm.ll", "llvm"):
        assert (folder / file).read_text() == model.ir(stage)

    before, after = (folder / name for name in stages[-3:-1])
    passed = tenjit("opt", before, "--passes", names[-2])
    assert passed.out.strip() == after.read_text().strip()


def test_a_dump_that_cannot_be_written(monkeypatch):
    monkeypatch.setenv("TENJIT_DUMP", "model.onnx")
    result = tenjit("run", *saved(dense(), x=X))
    assert result.status == 1 and "TENJIT_DUMP: cannot write" in result.err


# Why a function is compiled again


@pytest.fixture
def log(caplog):
    """Gives the reasons that were logged since it was last called."""

    def reasons():
        lines = [record.getMessage() for record in caplog.records if record.name == "tenjit"]
        caplog.clear()
        assert all(re.match(r"compiling \S+.* again: ", line) for line in lines)
        return [line.partition(" again: ")[2] for line in lines]

    with caplog.at_level(logging.INFO, "tenjit"):
        yield reasons


def test_a_numpy_function_says_why_it_is_compiled_again(log):
    @library.jit
    def scaled(x, mode="a"):
        return x * factor if mode == "a" else -x

    factor, x = 2, np.ones(4, np.float32)
    scaled(x), scaled(x + 1)
    assert log() == []
    scaled(x[:3])
    assert log() == ["the shape of 'x' changed from (4,) to (3,)"]
    scaled(x[:2])
    assert log() == []
    scaled(x.astype(np.float64))
    assert log() == ["the dtype of 'x' changed from float32 to float64"]
    factor = 3
    np.testing.assert_array_equal(scaled(x), x * 3)
    assert log() == ["the captured 'factor' changed from 2 to 3"]
    scaled(x, "a"), log(), scaled(x, "b")
    assert log() == ["the value of 'mode' changed from 'a' to 'b'"]


@pytest.mark.slow
def test_a_torch_module_says_why_it_is_compiled_again(log):
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(4, 2)).eval()
    jitted = library.jit(net)
    jitted(torch.ones(3, 4))
    assert log() == []
    jitted(torch.ones(5, 4))
    assert log() == ["tensor 'input' size mismatch at index 0. expected 3, actual 5"]
    with torch.no_grad():
        net[0].weight.mul_(2)
    jitted(torch.ones(5, 4))
    assert log() == []

    double = library.jit(lambda x: x * 2)
    double(torch.ones(3)), double(torch.ones(3, dtype=torch.int32))
    assert log() == ["tensor 'x' dtype mismatch. expected Float, actual Int"]


# Internal errors


@pytest.fixture
def reports(tmp_path, monkeypatch):
    """The temporary folder."""
    (folder := tmp_path / "reports").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def buggy(*_, **__):
    raise KeyError("a bug")


BUGS = {
    "the pass fuse": lambda patch: patch.setattr(Fuse, "run", buggy),
    "code generation": lambda patch: patch.setitem(BODIES, ops.Tanh, buggy),
}


@pytest.mark.parametrize(
    ("command", "step"),
    [("run", "the pass fuse"), ("explain", "code generation"), ("check", "code generation")],
)
def test_a_bug_leaves_a_reproducer_and_no_traceback(reports, command, step):
    with pytest.MonkeyPatch.context() as patch:
        BUGS[step](patch)
        result = tenjit(command, *saved(dense(), x=X))
        (path,) = reports.glob("tenjit-reproducer-*.mlir")
        replayed = tenjit("opt", path)
    problem = f"internal compiler error in {step}: KeyError: 'a bug'"
    assert result.status == 1 and problem in result.err and str(path) in result.err
    assert "Traceback" not in result.err and "in buggy" in path.read_text()
    assert replayed.status == 1 and problem in replayed.err
    assert list(reports.glob("tenjit-*")) == [path]
    assert tenjit("opt", path).status == 0  # Now that the bug is gone.


def test_a_reproducer_has_the_settings_and_none_of_the_models_secrets(reports, monkeypatch):
    BUGS["the pass fuse"](monkeypatch)
    with pytest.raises(library.Error, match="This is a bug in tenjit") as caught:
        library.compile(dense(), weights="bf16", target="aarch64")
    assert isinstance(caught.value.__cause__, KeyError)
    (path,) = reports.glob("tenjit-*")
    graph = Graph(path.read_text())
    (bias,) = [t.constant for t in graph.tensors() if isinstance(t.op, ops.Constant)]
    assert bias.shape == BIAS.shape and not np.isin(bias, BIAS).any()
    assert "secret" not in re.sub("(?m)^//.*", "", path.read_text())

    graph.weights = {t.op.key: W for t in graph.tensors() if isinstance(t.op, ops.Weight)}
    np.testing.assert_allclose(interpret(graph, [X])[0], np.tanh(X @ W + bias), rtol=1e-6)
    assert "xbf16>" in tenjit("opt", path, "--passes", "narrow-weights").out
    assert '"architecture": "aarch64"' in path.read_text()
    assert tenjit("opt", path, "--weights", "f16").status == 2


def test_a_function_leaves_its_reproducer_beside_the_dump(monkeypatch):
    BUGS["code generation"](monkeypatch)
    monkeypatch.setenv("TENJIT_DUMP", "dump")
    with pytest.raises(library.Error, match=r"dump/tenjit-reproducer-\w+\.mlir"):
        library.jit(lambda x: np.tanh(x))(X)


def test_a_reproducer_that_cannot_be_written_or_read(reports, monkeypatch):
    BUGS["the pass fuse"](monkeypatch)
    reports.rmdir()
    with pytest.raises(library.Error, match=r"(?s)'a bug'.*No reproducer could be written"):
        library.compile(dense())
    Path("cut.mlir").write_text('// tenjit reproducer {"options": \n')
    result = tenjit("opt", "cut.mlir")
    assert result.status == 1 and "settings" in result.err


@pytest.mark.parametrize(
    "place", ["frontends.onnx.importer.declare_inputs", "cli.data.read_inputs"]
)
def test_a_bug_before_there_is_ir_leaves_the_command_and_its_traceback(reports, monkeypatch, place):
    monkeypatch.setattr(f"tenjit.{place}", buggy)
    result = tenjit("run", *saved(dense(), x=X))
    (path,) = reports.glob("tenjit-crash-*.txt")
    assert result.status == 1 and "KeyError: 'a bug'" in result.err and str(path) in result.err
    assert "Traceback" not in result.err
    assert re.match(r"(?s)tenjit run model.onnx .*in buggy", path.read_text())
