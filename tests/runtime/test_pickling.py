"""Every kind of model pickles with its code and weights, or says why not."""

import copy
import dataclasses
import functools
import os
import pickle
import platform
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest

import tenjit
from tenjit.compiler import pipeline
from tenjit.compiler.cache import is_cached
from tenjit.runtime import pickling
from tenjit.runtime.threads import thread_count
from tests.support.export_tools import IDS, TABLE, X, lookup, lookup_proto, need
from tests.support.harness import assert_close, random
from tests.support.onnx_tools import Builder

W = random(4, 40)


def again(model):
    return pickle.loads(pickle.dumps(model))


def assert_looks_up(model):
    for rows in 3, 2:
        total, sums = model(IDS[:rows], x=X[:rows])
        assert_close(total, (TABLE[IDS] + X)[:rows])
        assert_close(sums, total.sum(1))


def elsewhere(value, script, emulator=()):
    """What `script` prints in a new process, where `value` has arrived by pickle."""
    start = "import pickle, sys; value = pickle.load(sys.stdin.buffer)\n"
    command = [*emulator, sys.executable, "-c", start + script]
    result = subprocess.run(command, input=pickle.dumps(value), capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().strip()


@pytest.mark.every_device
def test_a_fresh_and_a_cached_model(device, monkeypatch):
    fresh, cached = lookup(), lookup()
    assert (is_cached(cached) and not is_cached(fresh)) or device == "auto"
    pickles = [pickle.dumps(model) for model in (fresh, cached)]
    monkeypatch.setattr(pipeline, "build", None)
    for model in map(pickle.loads, pickles):
        assert (model.inputs, model.kernels) == (fresh.inputs, fresh.kernels)
        assert_looks_up(again(model))
        assert len(model.profile(IDS, X)) == len(model.kernels)
        with pytest.raises(tenjit.InputError, match="index 10 is out of range"):
            model([10, 0, 0], X)
        with pytest.raises(tenjit.UnsupportedError, match="unpickled model has no IR"):
            model.ir("fused")


def test_buffers_may_travel_apart_and_models_be_copied():
    model, buffers = lookup(), []
    stream = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    shifted = [memoryview(b"." + buffer.raw())[1:] for buffer in buffers]
    assert shifted
    for twin in pickle.loads(stream, buffers=shifted), copy.copy(model), copy.deepcopy(model):
        assert_looks_up(twin)


def test_a_library_outlives_its_file_and_no_compiler_is_imported(tmp_path):
    again(lookup()).export(path := tmp_path / "net.so")
    loaded = tenjit.load(path, threads=2)
    path.unlink()
    descriptors = []
    for _ in range(3):
        assert_looks_up(again(again(loaded)))
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert descriptors[2] <= descriptors[0]

    script = """
*pickles, inputs = value
for model in map(pickle.loads, pickles):
    names = "llvmlite", "mlir", "onnx", "tenjit.compiler"
    print(model(*inputs)[1].tolist(), *(name for name in names if name in sys.modules))"""
    sums = loaded(IDS, X)[1].tolist()
    value = pickle.dumps(loaded), pickle.dumps(lookup()), (IDS, X)
    assert elsewhere(value, script).splitlines() == [f"{sums}", f"{sums} llvmlite"]


def test_auto_takes_the_cpu_where_there_is_no_gpu(emulator, monkeypatch):
    stream = pickle.dumps(lookup(device="auto"))
    monkeypatch.setattr("tenjit.compiler.auto.faster_device", lambda *_: "cuda")
    for capability in 90, 0:
        monkeypatch.setattr("tenjit.compiler.auto.capability", functools.partial(int, capability))
        uploads = emulator.uploads
        assert_looks_up(pickle.loads(stream))
        assert (emulator.uploads > uploads) == bool(capability)


def test_the_default_thread_count_is_that_of_the_other_side(monkeypatch):
    pickles = [pickle.dumps(lookup(threads=threads)) for threads in (None, 3)]
    monkeypatch.setenv("TENJIT_NUM_THREADS", "5")
    assert [pickle.loads(x).executable._threads for x in pickles] == [thread_count(None), 3]


@dataclasses.dataclass
class Scores:
    best: float
    all: dict


def score(batch, totals, scale, mode="max"):
    hidden = (batch["x"] @ W * scale).astype(ml_dtypes.bfloat16).astype(np.float32)
    totals += hidden.sum(axis=0)
    return Scores(hidden.max(), {"hidden": hidden, "mode": mode, "rows": len(hidden)})


def test_a_function_keeps_its_structure():
    sizes = {"batch.x": {0: "n"}}
    model = tenjit.compile(score, {"x": X}, np.zeros(40, np.float32), 2.0, "sum", dynamic=sizes)
    totals, x = np.ones((2, 40), np.float32), random(7, 4)
    got, want = (f({"x": x}, t, 0.5, mode="sum") for f, t in zip((again(model), model), totals))
    assert (type(got), got.best, type(got.best)) == (Scores, want.best, np.float32)
    np.testing.assert_equal(got.all, want.all | {"rows": 7, "mode": "sum"})
    assert_close(got.all["hidden"], x @ W * 0.5, 1e-2)
    assert_close(totals[0], 1 + want.all["hidden"].sum(axis=0))
    with pytest.raises(tenjit.InputError, match="compiled for mode = 'sum'"):
        again(model)({"x": x}, totals[0], 0.5, "max")


def test_a_model_from_jit_takes_its_captured_arrays_along():
    bias = np.ones(4, np.float32)
    model = tenjit.jit(lambda x: x + bias).compile(X)
    bias[:] = 2
    twin = again(model)
    bias[:] = 3
    assert_close(twin(X), X + 2)


@tenjit.jit
def decorated(x):
    return x * 2


def test_a_jitted_function_pickles_as_a_function_does():
    assert again(decorated) is decorated
    twin = again(tenjit.jit(np.negative, threads=1))
    assert_close(twin(X), -X)
    assert twin._options.threads == 1


def test_a_session_takes_its_state_along():
    def add(x, total):
        total += x
        return total * 1

    session = tenjit.compile(add, X, X.copy()).session({"total": "total.updated"})
    assert_close(again(session)(X), X)
    session(X)
    for each in again(session), copy.copy(session), session:
        assert_close(each(X), X * 2)


def test_what_of_a_function_cannot_travel():
    with pytest.raises(tenjit.UnsupportedError, match=r"'f' by identity.*partial"):
        pickle.dumps(tenjit.compile(lambda f, x: f(x), np.exp, X))
    assert_close(again(tenjit.compile(functools.partial(lambda f, x: f(x), np.abs), X))(X), abs(X))
    lock = threading.Lock()
    with pytest.raises(tenjit.UnsupportedError, match=r"default arguments.*lock"):
        pickle.dumps(tenjit.compile(lambda x, unused=lock: x + 1, X))


def test_a_model_that_is_compiled_by_value(tmp_path):
    op = Builder()
    op.ReduceSum(op.MatMul(op.input("x", "n", 4), W), op.input("axes", 1, dtype=np.int64))
    onnx.save(op.model(), path := tmp_path / "net.onnx")
    stream = pickle.dumps(tenjit.compile(path))
    onnx.save(op.model(), path, save_as_external_data=True, size_threshold=100)
    with pytest.raises(tenjit.UnsupportedError, match=r"weights are in other files.*onnx\.load"):
        pickle.dumps(tenjit.compile(path))
    path.unlink()
    assert_close(pickle.loads(stream)(X, [0]), (X @ W).sum(0, keepdims=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_torch_modules_and_exported_programs():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 40)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, double):
            self.calls += 1
            y = self.linear(x) * (2 if double else 1)
            return {"y": y, "more": (y.relu(), self.calls * 1)}

    net, x = Net(), torch.from_numpy(X)
    sizes = {"x": {0: "n"}}
    for source, options in [
        ((net, x, True), {"dynamic": sizes}),
        ((torch.export.export(net, (x, True)),), {}),
    ]:
        twin = again(tenjit.compile(*source, **options))
        results = [twin(x, double=True) for _ in range(2)]
        torch.testing.assert_close(results[0]["y"], net.linear(x) * 2)
        assert [result["more"][1].item() for result in results] == [1, 2]
        assert net.calls == 0


def test_another_build_refuses_the_pickle(monkeypatch):
    stream = pickle.dumps(lookup())
    monkeypatch.setattr(pickling, "_version", lambda: "a later tenjit")
    monkeypatch.delattr("tenjit.runtime.linked._unpickle")
    with pytest.raises(tenjit.UnsupportedError, match=r"pickled by tenjit build .* a later tenjit"):
        pickle.loads(stream)


def test_a_model_for_another_architecture():
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64"
    with pytest.raises(tenjit.UnsupportedError, match="this CPU cannot run"):
        again(lookup(target=other))(IDS, X)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86")
def test_on_a_cpu_that_cannot_run_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")  # Or NumPy itself may not start.
    need("qemu-x86_64")
    newer, older = (tenjit.compile(lookup_proto(), target=t) for t in ("x86-64-v3", "x86-64"))
    newer.export(tmp_path / "net.so")
    script = """
import tenjit
*pickles, inputs = value
for stream in pickles:
    try:
        print(pickle.loads(stream)(*inputs)[1].tolist())
    except tenjit.UnsupportedError as error:
        print(error)"""
    models = newer, tenjit.load(tmp_path / "net.so"), older
    value = *map(pickle.dumps, models), (IDS, X)
    *refusals, sums = elsewhere(value, script, ["qemu-x86_64", "-cpu", "Westmere"]).splitlines()
    assert ["cannot run the model's target: it lacks avx, avx2" in x for x in refusals] == [
        True
    ] * 2
    assert sums == str(older(IDS, X)[1].tolist())
