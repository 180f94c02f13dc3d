"""Tensors on a GPU as other libraries would offer them, and a model to give them to."""

import ctypes
import gc
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from tenjit.runtime import abi, cuda_driver
from tests.emulate import client
from tests.support.export_tools import TABLE

NON_BLOCKING = 1


def assert_looked_up(results, ids, x):
    """That these are the results of `export_tools.lookup`."""
    total, sums = map(np.asarray, results)
    np.testing.assert_array_equal(total, TABLE[ids] + x)
    np.testing.assert_allclose(sums, total.sum(1), rtol=1e-6)


@contextmanager
def nothing_left(emulator):
    def held():
        gc.collect()
        return emulator.allocations, emulator.handles, emulator.context_references

    cuda_driver.primary_context(0)  # The process keeps this one.
    before = held()
    yield
    assert held() == before


@pytest.fixture
def streams(driver_context):
    """Two that wait neither for one another nor for the default stream."""
    made = [client.get("cuStreamCreate", NON_BLOCKING) for _ in range(2)]
    yield made
    for stream in made:
        client.call("cuStreamDestroy_v2", stream)


class Memory:
    """A copy of `array` on the GPU. With a stream, it is only on its way there."""

    def __init__(self, array, stream=None, offset=0):
        self.array, self.stream = np.asarray(array, order="C"), stream
        start = client.get("cuMemAlloc_v2", max(self.array.nbytes + offset, 1))
        weakref.finalize(self, _free, start).atexit = False
        self.address = start + offset
        if self.array.nbytes:
            client.call("cuMemcpyHtoDAsync_v2", self.address, self.array, array.nbytes, stream or 0)
        if stream is None:
            client.call("cuStreamSynchronize", 0)

    def read(self):
        client.call("cuStreamSynchronize", self.stream or 0)
        return client.download(self.address, self.array.shape, self.array.dtype)

    def described(self):
        array, shape = self.array, (ctypes.c_int64 * self.array.ndim)(*self.array.shape)
        return abi.DLTensor(
            self.address, abi.CUDA, 0, array.ndim, *abi.dtype_of(array.dtype), shape
        )


def _free(address):
    with client.context():
        client.call("cuMemFree_v2", address)


class WithInterface(Memory):
    def __init__(self, array, stream=None, offset=0, **changes):
        super().__init__(array, stream, offset)
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.address if array.size else 0, False),
            "stream": stream,
            "version": 3,
        } | changes


class WithDlpack(Memory):
    """As producers were before DLPack 1."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        if self.stream:
            event = client.get("cuEventCreate", 0)
            client.call("cuEventRecord", event, self.stream)
            client.call("cuStreamWaitEvent", stream or 1, event, 0)
            client.call("cuEventDestroy_v2", event)
        self.tensor = self.described()
        self.managed = ctypes.create_string_buffer(bytes(self.tensor), 64)
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(self.managed, b"dltensor", None)


@pytest.fixture
def torch(pytestconfig, streams, monkeypatch):
    """PyTorch under `--gpu`. In emulation, a stand-in for what tenjit and its tests use of it."""
    if pytestconfig.getoption("gpu"):
        real = pytest.importorskip("torch")
        if not real.cuda.is_available():
            pytest.skip(f"PyTorch {real.__version__} sees no GPU")
        return real
    current, unused = [SimpleNamespace(cuda_stream=0)], list(streams)

    def stream_of(handle):
        return SimpleNamespace(cuda_stream=handle)

    @contextmanager
    def stream(chosen):
        current.append(chosen)
        yield
        current.pop()

    class Tensor(Memory):
        is_cuda, device = True, SimpleNamespace(index=0)
        contiguous = resolve_conj = resolve_neg = lambda self: self
        is_conj = is_neg = lambda self: False

        def __init__(self, array):
            super().__init__(array, current[-1].cuda_stream)
            self.shape, self.dtype = array.shape, f"torch.{array.dtype}"

        def is_contiguous(self):
            return True

        def data_ptr(self):
            return self.address

        def cpu(self):
            return SimpleNamespace(numpy=self.read)

    module = SimpleNamespace(
        Tensor=Tensor,
        float32=np.float32,
        tensor=lambda array, device: Tensor(array),
        empty=lambda shape, dtype, device: Tensor(np.zeros(shape, dtype)),
        cuda=SimpleNamespace(
            Stream=lambda: stream_of(unused.pop()),
            stream=stream,
            current_stream=lambda gpu: current[-1],
            OutOfMemoryError=MemoryError,
        ),
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    return module
