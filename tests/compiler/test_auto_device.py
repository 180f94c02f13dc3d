"""`device="auto"`."""

import os

import numpy as np
import onnx
import pytest

import tenjit
from tenjit.compiler import auto, pipeline
from tests.support.cuda_tools import WithInterface, assert_looked_up
from tests.support.export_tools import IDS, X, lookup, lookup_proto
from tests.support.harness import assert_close, random

W = random(256, 256)
SMALL, LARGE = random(1, 256), random(256, 256)


@pytest.fixture
def compiled(monkeypatch):
    """The device of each compilation so far."""
    devices, build = [], pipeline.build

    def recording(graph, options):
        devices.append(options.device)
        return build(graph, options)

    monkeypatch.setattr(pipeline, "build", recording)
    return devices


def test_the_cost_model():
    def matmul(n):
        return auto.faster_device([(2 * n**3, 12 * n * n)], [4 * n * n] * 3, threads=4)

    assert (matmul(64), matmul(2048)) == ("cpu", "cuda")
    # Copying costs more than one pass over memory, and launches more than tiny kernels.
    assert auto.faster_device([(10**8, 8 * 10**8)], [4 * 10**8] * 2, threads=4) == "cpu"
    assert auto.faster_device([(10**5, 10**4)] * 1000, [4, 4], threads=4) == "cpu"


def test_each_call_goes_where_its_work_pays(emulator, compiled):
    w = W.copy()
    options = {"device": "auto", "threads": 1, "dynamic": {"x": {0: "n"}}}
    model = tenjit.compile(lambda x: x @ w, LARGE, **options)
    w[:] = 0  # A later compilation still sees the snapshot.
    assert len(compiled) == 1
    for x, on_gpu in [(SMALL, False), (LARGE, True)] * 2:
        uploads = emulator.uploads
        assert_close(model(x), x @ W)
        assert (emulator.uploads > uploads) == on_gpu
    assert sorted(compiled) == ["cpu", "cuda"] and ".entry" in model.ir("ptx")
    assert [entry.name for entry in model.profile(SMALL)] == [k.name for k in model.kernels]

    if (child := os.fork()) == 0:  # Where CUDA cannot be used.
        try:
            assert_close(model(LARGE), LARGE @ W)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_only_what_is_needed_is_compiled(driver_context, compiled):
    product = tenjit.jit(lambda x: x @ W, device="auto", threads=1)
    assert_close(product(LARGE), LARGE @ W)
    double = tenjit.jit(lambda x: x * 2, device="auto")
    assert_close(double(X), X * 2)
    assert_close(np.asarray(double(WithInterface(X[0]))), X[0] * 2)
    assert compiled == ["cuda", "cpu", "cuda"]


def test_tensors_on_the_gpu_stay_there_even_when_the_source_is_gone(driver_context, tmp_path):
    onnx.save(lookup_proto(), path := tmp_path / "net.onnx")
    model = tenjit.compile(path, device="auto")
    path.unlink()
    assert_looked_up(model(IDS, X), IDS, X)
    assert_looked_up(results := model(IDS, WithInterface(X)), IDS, X)
    assert results[0].__dlpack_device__() == (2, 0)
    with pytest.raises(tenjit.InputError, match=r"gather\d.*index 10"):
        model(IDS + 1, WithInterface(X))


@pytest.mark.parametrize(
    ("knob", "value"), [("devices", 0), ("capability", 75), ("driver_version", 11040)]
)
def test_without_a_usable_gpu(emulator, compiled, knob, value):
    setattr(emulator, knob, value)
    assert_close(tenjit.jit(lambda x: x @ W, device="auto", threads=1)(LARGE), LARGE @ W)
    assert compiled == ["cpu"]


def test_an_export_must_name_its_device(emulator, tmp_path):
    emulator.devices = 0
    with pytest.raises(tenjit.Error, match="one device"):
        lookup(device="auto").export(tmp_path / "net.so")
