"""A large program is compiled as several modules, side by side."""

import threading

import numpy as np
import pytest

import tenjit
from tenjit.codegen import builder, host, native
from tests.support.export_tools import need
from tests.support.harness import assert_close, random

X, W = random(7, 20), random(20, 20)


def layers(x):
    """Kernels that differ, and that call the same microkernels."""
    return np.tanh(np.maximum(x @ W, 0) @ W.T).sum(0)


@pytest.fixture(autouse=True)
def a_module_for_each_function(monkeypatch):
    monkeypatch.setattr(builder, "MODULE_OPS", 1)


def test_modules_call_each_other_when_loaded_cached_or_exported(tmp_path):
    fresh, cached = (tenjit.compile(layers, X) for _ in range(2))
    assert len(fresh.executable.artifact.code) > 3
    assert_close(fresh(X), layers(X))
    assert cached(X).tobytes() == fresh(X).tobytes()
    assert all(f"\n{kernel.name}:" in cached.ir("asm") for kernel in fresh.kernels)
    need("cc")
    fresh.export(tmp_path / "layers.so")
    assert tenjit.load(tmp_path / "layers.so")(X).tobytes() == fresh(X).tobytes()


def test_the_code_is_the_same_on_any_number_of_threads(monkeypatch):
    def code(threads):
        monkeypatch.setenv("TENJIT_NUM_THREADS", threads)
        return tenjit.compile(layers, X, cache=False).executable.artifact.code

    assert code("1") == code("4")


def test_a_failure_on_a_worker_is_reported(monkeypatch, tmp_path):
    def fail(*_):
        assert threading.current_thread() is not threading.main_thread()
        raise RuntimeError("no registers")

    tenjit.compile(layers, X, cache=False)  # The runtime is compiled once, by the caller.
    monkeypatch.setenv("TENJIT_DUMP", str(tmp_path))
    monkeypatch.setattr(native._Job, "emit", fail)
    with pytest.raises(tenjit.Error, match="code generation: RuntimeError: no registers"):
        tenjit.compile(layers, X, cache=False)


def test_layers_with_data_dependent_sizes_share_their_kernels():
    def selections(x, y):
        kept = x[x > 0], y[y > 0], x[x < 1]
        return [np.cumsum(np.outer(a, b).sum(1)) for a, b in zip(kept, kept[1:] + kept[:1])]

    x, y = random(300), random(300)[::-1].copy() + 0.5
    model = tenjit.compile(selections, x, y)
    scans = [kernel.name for kernel in model.kernels if kernel.name.startswith("scan")]
    assert max(map(scans.count, scans)) >= 3 and model.ir("llvm").count("define") < 40
    for inputs in (x, y), (-abs(x), y), (y, x):
        for got, expected in zip(model(*inputs), selections(*inputs), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-2)


def test_a_host_program_of_many_launches_is_not_optimized():
    def deep(x):
        for _ in [None] * host.MANY_LAUNCHES:  # A loop over a list is unrolled.
            x = np.tanh(x @ W) / 8
        return x

    model = tenjit.compile(deep, X, dynamic={"x": {0: "rows"}})
    assert "optnone" in model.ir("llvm")
    for x in X, X[:2]:
        assert_close(model(x), deep(x))
