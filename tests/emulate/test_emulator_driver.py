"""The stand-in driver keeps the rules of the real one, so that host code that breaks them fails."""

import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import emulate
from tests.emulate import client, modules
from tests.emulate.client import call, get
from tests.emulate.test_emulator import compile_kernel

pytestmark = pytest.mark.usefixtures("emulator", "driver_context")

BLOCKING, NON_BLOCKING = 0, 1
GLOBAL, THREAD_LOCAL = 0, 1


def refused(error):
    return pytest.raises(client.DriverError, match=f"CUDA_ERROR_{error}$")


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def read(address):
    return client.download(address, 1, np.uint8)[0]


@pytest.fixture
def byte():
    address = get("cuMemAlloc_v2", 1)
    yield address
    call("cuMemFree_v2", address)


@pytest.fixture
def stream():
    handle = get("cuStreamCreate", NON_BLOCKING)
    yield handle
    call("cuStreamDestroy_v2", handle)


def test_memory_is_poisoned_bounded_and_counted(emulator):
    before = emulator.allocations
    emulator.memory_limit = emulator.allocated_bytes + 100
    address = get("cuMemAlloc_v2", 100)
    assert emulator.allocations == before + 1
    assert np.isnan(client.download(address, 25, np.float32)).all()
    with refused("INVALID_VALUE"):
        client.download(address + 1, 100, np.uint8)
    with refused("OUT_OF_MEMORY"):
        get("cuMemAlloc_v2", 1)
    call("cuMemFree_v2", address)
    assert emulator.allocations == before
    with refused("INVALID_VALUE"):
        call("cuMemFree_v2", address)


def test_a_context_is_current_in_one_thread():
    with refused("INVALID_CONTEXT"):
        in_another_thread(lambda: call("cuCtxSynchronize"))


def test_a_download_needs_a_synchronisation(byte, stream):
    result = np.zeros(1, np.uint8)
    call("cuMemcpyHtoDAsync_v2", byte, source := np.uint8([7]), 1, stream)
    source[0] = 8  # Pageable memory has been staged by now.
    call("cuMemcpyDtoHAsync_v2", result, byte, 1, stream)
    assert result[0] == 0
    call("cuStreamSynchronize", stream)
    assert result[0] == 7


@pytest.mark.parametrize(
    ("flags", "waits", "seen"),
    [(BLOCKING, False, 7), (NON_BLOCKING, False, 255), (NON_BLOCKING, True, 7)],
)
def test_what_the_legacy_stream_waits_for(byte, flags, waits, seen):
    stream, event = get("cuStreamCreate", flags), get("cuEventCreate", 0)
    call("cuMemsetD8Async", byte, 7, 1, stream)
    call("cuEventRecord", event, stream)
    if waits:
        call("cuStreamWaitEvent", 0, event, 0)
    assert read(byte) == seen
    call("cuEventDestroy_v2", event)
    call("cuStreamDestroy_v2", stream)
    with refused("INVALID_HANDLE"):
        call("cuStreamSynchronize", stream)


def end_capture(stream):
    graph = np.zeros(1, np.int64)
    call("cuStreamEndCapture", stream, graph)
    return int(graph[0])


def test_captured_work_runs_only_when_its_graph_is_launched(byte, stream):
    call("cuStreamBeginCapture_v2", stream, GLOBAL)
    call("cuMemsetD8Async", byte, 7, 1, stream)
    executable = get("cuGraphInstantiateWithFlags", graph := end_capture(stream), 0)
    call("cuGraphDestroy", graph)
    call("cuStreamSynchronize", stream)
    assert read(byte) == 255
    call("cuGraphLaunch", executable, stream)
    call("cuGraphExecDestroy", executable)
    call("cuStreamSynchronize", stream)
    assert read(byte) == 7


def allocate_and_free():
    with client.context():
        call("cuMemFree_v2", get("cuMemAlloc_v2", 1))


@pytest.mark.parametrize(
    ("mode", "mistake"),
    [
        (THREAD_LOCAL, lambda stream: call("cuStreamSynchronize", stream)),
        (THREAD_LOCAL, lambda stream: call("cuCtxSynchronize")),
        (THREAD_LOCAL, lambda stream: allocate_and_free()),
        (GLOBAL, lambda stream: in_another_thread(allocate_and_free)),
    ],
)
def test_what_spoils_a_capture(stream, mode, mistake):
    call("cuStreamBeginCapture_v2", stream, mode)
    if mode == THREAD_LOCAL:
        in_another_thread(allocate_and_free)
    with refused("STREAM_CAPTURE_UNSUPPORTED"):
        mistake(stream)
    with refused("STREAM_CAPTURE_INVALIDATED"):
        end_capture(stream)


def test_the_legacy_stream_cannot_be_captured():
    with refused("STREAM_CAPTURE_UNSUPPORTED"):
        call("cuStreamBeginCapture_v2", 0, GLOBAL)


def test_modules_that_cannot_be_loaded(emulator):
    llvm_ir, ptx = compile_kernel("")
    modules.admit(llvm_ir, ptx)
    with refused("NOT_FOUND"):
        client.load(ptx, "other")
    with refused("INVALID_PTX"):
        client.load(f"{ptx}// Never compiled.", "kernel")
    with emulate.knobs(capability=75), refused("INVALID_PTX"):
        client.load(ptx, "kernel")
    with emulate.knobs(driver_version=10020), refused("UNSUPPORTED_PTX_VERSION"):
        client.load(ptx, "kernel")


def emulated(script, *arguments):
    """Runs in a process that has not inherited the emulator."""
    script = f"import ctypes, os, sys\ncuda = ctypes.CDLL('libcuda.so.1')\n{script}"
    command = [sys.executable, "-m", "tests.emulate", "-c", script, *arguments]
    options = {"cwd": emulate.ROOT, "env": emulate.environment(present=False)}
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_script_gets_its_arguments_and_gives_its_status():
    result = emulated("print(cuda.cuInit(0), *sys.argv[1:]); sys.exit(3)", "--flag", "a b")
    assert (result.stdout, result.returncode) == ("0 --flag a b\n", 3)


def test_a_module_that_was_only_dumped_can_be_loaded(tmp_path, monkeypatch):
    llvm_ir, ptx = compile_kernel("")
    (tmp_path / "module.ll").write_text(llvm_ir)
    (tmp_path / "module.ptx").write_text(ptx := f"{ptx}// Never seen before: {uuid.uuid4()}")
    script = "from tests.emulate.client import *\nwith context(): load(sys.argv[1], 'kernel')"
    assert "not compiled under the emulator" in emulated(script, ptx).stderr
    monkeypatch.setenv("TENJIT_DUMP", str(tmp_path))
    assert emulated(script, ptx).returncode == 0


def test_nothing_works_before_cuinit_or_after_a_fork():
    script = """
count = ctypes.byref(ctypes.c_int())
print(cuda.cuDeviceGetCount(count), cuda.cuInit(0), cuda.cuDeviceGetCount(count), flush=True)
if os.fork():
    os.wait()
else:
    print(cuda.cuInit(0), cuda.cuDeviceGetCount(count))"""
    assert emulated(script).stdout == "3 0 0\n3 3\n"


ALLOCATE = """
from tests.emulate.client import context, download, get
with context():
    address = get('cuMemAlloc_v2', 1)
"""


def test_memory_goes_with_the_last_hold_on_the_context():
    result = emulated(f"{ALLOCATE}with context(): download(address, 1, 'u1')")
    assert "CUDA_ERROR_INVALID_VALUE" in result.stderr


def test_the_host_cannot_follow_a_device_address():
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    result = emulated(f"{no_core}{ALLOCATE}    ctypes.string_at(address, 1)")
    assert result.returncode == -signal.SIGSEGV
