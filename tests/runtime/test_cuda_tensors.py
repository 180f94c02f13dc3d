"""Tensors that are on the GPU already, and results that stay there."""

import ctypes
import gc

import numpy as np
import pytest

import tenjit
from tenjit.dialect.types import BFLOAT16
from tenjit.runtime import cuda_tensors
from tests.emulate import client
from tests.support.cuda_tools import (  # noqa: F401  (fixtures)
    WithDlpack,
    WithInterface,
    assert_looked_up,
    nothing_left,
    streams,
    torch,
)
from tests.support.export_tools import IDS, X, lookup
from tests.support.harness import assert_close, random

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("driver_context")
KINDS = [WithInterface, WithDlpack]


def centre(x):
    y = x - x.mean(0)
    return y / (y * y).sum(1, keepdims=True)


@pytest.fixture(scope="module")
def model():
    return lookup(device="cuda")


@pytest.fixture(scope="module")
def unchecked():
    """One that has no index to report on, so that a call need not wait."""
    return tenjit.compile(centre, X, device="cuda", dynamic={"x": {0: "n"}})


@pytest.mark.parametrize("kind", KINDS)
def test_used_in_place(unchecked, emulator, kind):
    x = kind(X)
    unchecked(x)
    copies = emulator.uploads, emulator.downloads
    results = [unchecked(x) for _ in range(3)]
    assert (emulator.uploads, emulator.downloads) == copies
    for result in results:
        assert_close(np.asarray(result), centre(X))
    np.testing.assert_array_equal(x.read(), X)


@pytest.mark.parametrize("first", KINDS)
@pytest.mark.parametrize("second", KINDS)
def test_the_producers_work_comes_first(model, streams, first, second):
    assert_looked_up(model(first(IDS, streams[0]), second(X, streams[1])), IDS, X)


@pytest.mark.parametrize("kind", KINDS)
def test_misaligned_empty_and_mixed_with_numpy(model, kind):
    assert_looked_up(model(kind(IDS, offset=8), kind(X, offset=4)), IDS, X)
    assert_looked_up(model(IDS.tolist(), kind(X)), IDS, X)
    assert_looked_up(model(kind(IDS[:0]), kind(X[:0])), IDS[:0], X[:0])


def test_a_result_is_the_callers(emulator):
    with nothing_left(emulator):
        model, x = lookup(device="cuda"), WithInterface(X)
        total = model(IDS, x)[0]
        want = np.asarray(total)
        assert_looked_up(model(IDS, total), IDS, want)

        interface = total.__cuda_array_interface__
        address, shape = interface["data"][0], interface["shape"]
        capsules = [total.__dlpack__(stream=1), total.__dlpack__(max_version=(1, 0))]
        assert total.__dlpack_device__() == (2, 0)
        with pytest.raises(BufferError):
            total.__dlpack__(dl_device=(1, 0))
        del model, x, total
        gc.collect()
        np.testing.assert_array_equal(client.download(address, shape, interface["typestr"]), want)
        for tensor in map(cuda_tensors._tensor_in, capsules):
            assert (tensor.data, tensor.device_type, tensor.shape[:2]) == (address, 2, [3, 4])
            assert cuda_tensors._dlpack_type_name(tensor) == "float32"
        assert ctypes.pythonapi.PyCapsule_IsValid(
            ctypes.py_object(capsules[1]), b"dltensor_versioned"
        )
        del capsules


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": "<f8"}, "must be float32, got float64"),
        ({"shape": (3, 2)}, r"got shape \[3, 2\]"),
        ({"strides": (4, 12)}, "row-major"),
        ({"stream": 0}, "stream is 0"),
        ({"mask": X}, "mask"),
        ({"data": (X.ctypes.data, False)}, "knows no memory"),
    ],
)
def test_tensors_that_do_not_fit(model, changes, message):
    with pytest.raises(tenjit.InputError, match=message):
        model(IDS, WithInterface(X, **changes))


def test_a_model_for_the_cpu_refuses_them():
    with pytest.raises(tenjit.InputError, match="'x' is on a GPU"):
        lookup()(IDS, WithInterface(X))


def test_no_room_for_a_result(model, emulator):
    x = WithInterface(X)
    model(IDS, x)
    with nothing_left(emulator), pytest.raises(tenjit.Error, match="out of memory"):
        emulator.memory_limit = 0
        model(IDS, x)


def test_torch_tensors_run_on_the_current_stream(unchecked, torch, pytestconfig):
    unchecked(random(99, 4))  # Growing the arena would wait.
    pair, calls = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for step in range(6):
        with torch.cuda.stream(pair[step % 2]):
            x = torch.tensor(random(7, 4, seed=step), device="cuda")
            calls.append((x, unchecked(x)))
    last = calls[-1][1]
    assert type(last) is torch.Tensor
    if not pytestconfig.getoption("gpu"):  # The stand-in runs nothing until something waits.
        assert np.isnan(client.download(last.address, last.shape, np.float32)).all(), "it has run"
    for step, (_, result) in reversed(list(enumerate(calls))):
        with torch.cuda.stream(pair[step % 2]):
            assert_close(result.cpu().numpy(), centre(random(7, 4, seed=step)))


def test_a_call_in_the_callers_capture_is_refused_and_spoils_nothing(unchecked, torch, monkeypatch):
    stream, graph, relaxed = torch.cuda.Stream(), ctypes.c_uint64(), 2
    with torch.cuda.stream(stream):
        x, result = (torch.tensor(X, device="cuda") for _ in range(2))
        monkeypatch.setattr(torch, "empty", lambda *_, **__: result)  # It must not call the driver.
        unchecked(X)  # This call waits, so the next depends on no work outside the capture.
        client.call("cuStreamBeginCapture_v2", stream.cuda_stream, relaxed)
        try:
            with pytest.raises(tenjit.UnsupportedError, match="cannot be captured"):
                unchecked(x)
        finally:
            client.call("cuStreamEndCapture", stream.cuda_stream, ctypes.byref(graph))
        client.call("cuGraphDestroy", graph)
        assert_close(unchecked(x).cpu().numpy(), centre(X))


def test_a_call_like_the_last_is_still_checked(unchecked, torch):
    def on_gpu(x):
        return cuda_tensors.DeviceArray.copy_of(x, 0)

    x, backward = random(4, 4), random(4, 4)[::-1]
    for place in np.array, on_gpu, lambda x: torch.tensor(x, device="cuda"):
        for each in x, x + x.T, x[:3], x:
            result = unchecked(place(each))
            on_host = result.cpu().numpy() if type(result) is torch.Tensor else np.asarray(result)
            assert_close(on_host, centre(each))
        with pytest.raises(tenjit.InputError, match="must be float32"):
            unchecked(place(x.astype(np.float64)))
    for each in x, x.T, x, backward:
        assert_close(unchecked(each), centre(each))


@pytest.fixture
def real_torch(torch, pytestconfig):
    if not pytestconfig.getoption("gpu"):
        pytest.skip("needs PyTorch on a GPU")
    return torch


def test_torchs_own_kernels_come_before_and_after(unchecked, real_torch):
    torch = real_torch
    with torch.cuda.stream(torch.cuda.Stream()):
        busy = torch.ones(4096, 4096, device="cuda")
        for seed in range(4):  # Launched one by one, then captured, then replayed.
            x = torch.tensor(random(7, 4, seed=seed), device="cuda")
            late = x + (busy @ busy)[:7, :4] * 0  # The call is queued long before this is ready.
            assert_close((unchecked(late) * 2).cpu().numpy(), centre(x.cpu().numpy()) * 2)


def test_torch_views_of_any_strides_and_offset(unchecked, real_torch):
    x = real_torch.tensor(random(9, 9), device="cuda")
    for view in x[:4, :4].clone(), x[:4, :4], x[:4, 1:5].T, x.flatten()[1:17].view(4, 4):
        assert_close(unchecked(view).cpu().numpy(), centre(view.cpu().numpy()))


def test_torch_takes_a_device_array_and_refuses_to_capture_a_call(unchecked, real_torch):
    torch = real_torch
    x = torch.from_dlpack(unchecked(WithInterface(X)))
    assert_close(x.cpu().numpy(), centre(X))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        doubled = x * 2
        with pytest.raises(tenjit.UnsupportedError, match="cannot be captured"):
            unchecked(doubled)
    assert_close(unchecked(x).cpu().numpy(), centre(centre(X)))


@pytest.mark.parametrize("kind", KINDS)
def test_jit(kind):
    @tenjit.jit(device="cuda")
    def step(x, total, scale):
        total += x.sum(0)
        return {"scaled": x * scale, "largest": x.max()}

    total = np.zeros(4, np.float32)
    result = step(kind(X), total, 2.0)
    assert hasattr(result["scaled"], "__dlpack__") and type(result["scaled"]) is not np.ndarray
    np.testing.assert_array_equal(np.asarray(result["scaled"]), X * 2)
    assert type(result["largest"]) is np.float32 and result["largest"] == X.max()
    assert_close(total, X.sum(0))
    assert step.compile(kind(X), total, 2.0) is step.compile(X, total, 2.0)
    with pytest.raises(tenjit.InputError, match="'total' must be a writable"):
        step(X, kind(total), 2.0)


def test_types_that_numpy_lacks_or_dlpack_spells_apart():
    x, compare = X.astype(BFLOAT16), tenjit.jit(lambda x, y: (x + y, x > 0), device="cuda")
    doubled, positive = compare(WithInterface(x), WithDlpack(x))
    np.testing.assert_array_equal(np.asarray(positive), x > 0)
    np.testing.assert_array_equal(np.asarray(compare(doubled, doubled)[0]), x * 4)
