"""An exported library as C programs see it: its interface, its header and its example."""

import ctypes
import importlib.util
import io
import json
import os
import re
import subprocess
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import tenjit
from tenjit.compiler.export.sources import symbol_prefix
from tenjit.runtime import abi
from tenjit.runtime.abi import Mode, Status
from tenjit.runtime.loaded import open_library
from tenjit.runtime.threads import cpu_quota
from tests.support.export_tools import (
    IDS,
    TABLE,
    Example,
    X,
    assert_same_bits,
    lookup,
    need,
    on_the_host,
)
from tests.support.harness import random
from tests.support.onnx_tools import Builder

WANTED = TABLE[IDS] + X


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "net.so"
    lookup().export(path)
    return path


@pytest.fixture(scope="module")
def example(path):
    return Example(path)


def integers(*values):
    return (ctypes.c_int64 * len(values))(*values)


def tensors(*arrays):
    def tensor(a):
        return abi.DLTensor(a.ctypes.data, 1, 0, a.ndim, *abi.dtype_of(a.dtype), integers(*a.shape))

    return (abi.DLTensor * len(arrays))(*map(tensor, arrays))


def floats(tensor):
    pointer = ctypes.cast(tensor.data, ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tensor.shape[: tensor.ndim]).copy()


class Call:
    """A correct call, for a test to spoil."""

    def __init__(self, path, version=1, options=None, option_count=0):
        self.library, self.context = open_library(path), ctypes.c_void_p()
        self.created = self.library.create(self.context, version, options, option_count)
        self.total, self.sums = np.zeros((3, 4), np.float32), np.zeros(3, np.float32)
        self.inputs, self.outputs = tensors(IDS, X), tensors(self.total, self.sums)

    def run(self, mode=Mode.CALLER_BUFFERS, counts=(2, 2)):
        inputs, outputs = (self.inputs, counts[0]), (self.outputs, counts[1])
        status = self.library.run(self.context, *inputs, *outputs, mode)
        message = ctypes.c_char_p()
        assert self.library.error(self.context, message) == status
        return status, message.value.decode()

    def __del__(self):
        self.library.destroy(self.context)


# The file


def test_what_the_library_shows_and_needs(path):
    def output(*command):
        return subprocess.check_output([*command, path], text=True)

    shown = output("nm", "--dynamic", "--defined-only", "--format=just-symbols").split()
    assert shown == ["net_create", "net_destroy", "net_error", "net_run", "tenjit_manifest"]
    headers = output("readelf", "--wide", "--dynamic", "--segments")
    assert set(re.findall(r"NEEDED.*\[(.*)\]", headers)) <= {"libc.so.6", "libm.so.6"}
    assert "NODELETE" not in headers and "TEXTREL" not in headers
    assert re.search(r"GNU_STACK .* RW ", headers)
    # The weights are last, alone and read-only: mapped from the file, and out of the code's way.
    loads = re.findall(r"LOAD .* (R[WE ]*?) +0x", headers)
    assert loads[-1] == "R" and re.search(rf"0{len(loads) - 1} +\.tenjit\.weights *\n", headers)

    symbol = ctypes.c_char.in_dll(ctypes.CDLL(path), "tenjit_manifest")
    manifest = json.loads(ctypes.string_at(ctypes.addressof(symbol)))
    assert manifest["abi"] == 1 and manifest["features"]
    assert manifest["inputs"][1] == {"name": "x", "dtype": "float32", "shape": ["rows", 4]}


# Calls


def test_shapes_first_and_then_the_callers_buffers(path):
    call = Call(path)
    call.outputs[0].shape[0] = call.outputs[1].shape[0] = -1
    call.inputs[0].data = None
    assert call.run(Mode.SHAPES_ONLY) == (Status.OK, "")
    assert (call.outputs[0].shape[:2], call.outputs[1].shape[0]) == ([3, 4], 3)
    call.inputs[0].data, call.inputs[0].byte_offset = IDS.ctypes.data - 5, 5
    call.inputs[1].strides = integers(4, 1)
    assert call.run() == (Status.OK, "")
    assert_same_bits([call.total], [WANTED])


def test_outputs_from_the_context_can_be_the_next_inputs(path):
    call, wanted = Call(path), X
    call.outputs = (abi.DLTensor * 2)()
    for _ in range(3):
        assert call.run(Mode.CONTEXT_BUFFERS) == (Status.OK, "")
        assert_same_bits([floats(call.outputs[0])], [wanted := TABLE[IDS] + wanted])
        assert call.outputs[0].data != call.inputs[1].data
        call.inputs[1] = call.outputs[0]


def test_empty_tensors_need_no_data_and_single_axes_no_stride(path):
    call = Call(path)
    call.inputs[1].strides = integers(999, 1)
    for rows in 1, 0:
        for tensor in [*call.inputs, *call.outputs]:
            tensor.shape[0], tensor.data = rows, tensor.data if rows else None
        assert call.run() == (Status.OK, "")


@pytest.mark.parametrize(
    ("side", "field", "value", "message"),
    [
        ("inputs", "data", None, "the data of the input 'x' is null"),
        ("inputs", "shape", None, "the shape of the input 'x' is null"),
        ("inputs", "ndim", 3, "'x' must be float32[rows, 4], got rank 3"),
        ("inputs", "ndim", -1, "got rank -1"),
        ("inputs", "bits", 64, "got float64"),
        ("inputs", "code", 200, "got code 200 with 32 bits and 1 lanes"),
        ("inputs", "lanes", 4, "4 lanes"),
        ("inputs", "device_type", 2, "must be on the CPU, got device type 2"),
        ("inputs", "byte_offset", 2, "must be aligned to 4 bytes"),
        ("inputs", "strides", integers(1, 3), "row-major without gaps, got strides [1, 3]"),
        ("inputs", "strides", integers(8, 1), "got strides [8, 1]"),
        ("inputs", "shape", integers(3, 5), "got shape [3, 5]"),
        ("inputs", "shape", integers(2, 4), "got shape [2, 4], while rows is 3"),
        ("inputs", "shape", integers(-3, 4), "cannot have the shape [-3, 4]"),
        ("inputs", "shape", integers(2**62, 4), "cannot have the shape"),
        ("outputs", "data", None, "the data of the output"),
        ("outputs", "shape", None, "the shape of the output"),
        ("outputs", "shape", integers(2), "must have the shape [3], got [2]"),
        ("outputs", "ndim", 0, "got rank 0"),
        ("outputs", "code", 0, "got int32"),
        ("outputs", "strides", integers(-1), "got strides [-1]"),
        ("outputs", "data", X.ctypes.data + 44, "overlaps the input 'x'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_a_status(path, side, field, value, message):
    call = Call(path)
    setattr(getattr(call, side)[1], field, value)
    status, text = call.run()
    assert status == Status.BAD_TENSOR and message in text
    call.inputs, call.outputs = tensors(IDS, X), tensors(call.total, call.sums)
    assert call.run() == (Status.OK, "")


def test_a_bad_call_is_a_status(path):
    call = Call(path)
    assert call.run(mode=3) == (Status.BAD_CALL, "there is no mode 3")
    assert call.run(counts=(1, 2))[1] == "expected 2 inputs and 2 outputs, got 1 and 2"
    call.outputs[1].data = call.outputs[0].data + 44
    assert re.fullmatch("the output .* overlaps the output .*", call.run()[1])
    call.outputs = None
    assert call.run() == (Status.BAD_CALL, "the outputs are null")
    call.inputs = None
    assert call.run() == (Status.BAD_CALL, "the inputs are null")
    library = call.library
    assert library.create(None, 1, None, 0) == Status.BAD_CALL
    assert library.run(None, None, 0, None, 0, 0) == library.error(None, None) == Status.BAD_CALL
    assert library.destroy(None) == Status.OK


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((2,), Status.UNSUPPORTED, "the library has ABI 1, and the caller expects 2"),
        ((1, None, 1), Status.BAD_CALL, "the options are null"),
        ((1, abi.Option(7, 1), 1), Status.BAD_CALL, "there is no option 7"),
        ((1, abi.Option(1, 0), 1), Status.BAD_CALL, "threads must be at least 1, got 0"),
    ],
)
def test_a_context_that_failed_keeps_its_message(path, arguments, status, message):
    call = Call(path, *arguments)
    assert (call.created, call.run()) == (status, (status, message))


def test_too_large_an_output_is_a_status(tmp_path):
    dynamic = {"x": {0: "n"}}
    model = tenjit.compile(lambda x: x.sum(1), random(2, 0), dynamic=dynamic)
    model.export(tmp_path / "net.so")
    call = Call(tmp_path / "net.so")
    call.inputs = tensors(np.empty((2**47, 0), np.float32))
    assert call.run(Mode.CONTEXT_BUFFERS, (1, 1))[0] == Status.NO_MEMORY


def test_the_default_thread_count_is_the_runtimes(tmp_path, monkeypatch):
    model, calls = on_the_host("rows")
    model.export(tmp_path / "net.so")
    monkeypatch.delenv("TENJIT_NUM_THREADS", raising=False)
    cores, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))

    def threads_after_a_call():
        loaded = tenjit.load(tmp_path / "net.so")
        loaded.execute(calls[-1][0])
        return 1 + len(set(os.listdir("/proc/self/task")) - before)

    try:
        for count in 1, 2:
            os.sched_setaffinity(0, sorted(cores)[:count])
            assert threads_after_a_call() == min(count, len(cores), cpu_quota())
    finally:
        os.sched_setaffinity(0, cores)
    monkeypatch.setenv("TENJIT_NUM_THREADS", "3")
    assert threads_after_a_call() == 3


# The header

TWO_MODELS = """
#include <ATen/dlpack.h>
#include <assert.h>
#include <stdio.h>
#include "net.h"
#include "Net.h"
#include "net.h"

#define SAME(field) static_assert(offsetof(DLTensor, field) == offsetof(tenjit_tensor, field), "")
SAME(data); SAME(device); SAME(ndim); SAME(dtype); SAME(shape); SAME(strides); SAME(byte_offset);
static_assert(sizeof(DLTensor) == sizeof(tenjit_tensor) && (int)kDLCPU == (int)TENJIT_CPU, "");
static_assert((int)kDLBfloat == (int)TENJIT_BFLOAT && (int)kDLBool == (int)TENJIT_BOOL, "");

int main(void) {
    int64_t ids[] = {6}, shape[] = {1, 4};
    float x[] = {0, 0, 0, 0};
    tenjit_tensor in[net_inputs] = {
        {ids, {TENJIT_CPU, 0}, 1, {TENJIT_INT, 64, 1}, shape, NULL, 0},
        {x, {TENJIT_CPU, 0}, 2, {TENJIT_FLOAT, 32, 1}, shape, NULL, 0},
    }, out[2];
    tenjit_option threads = {TENJIT_THREADS, 2};
    net_context *first;
    Net_context *second;
    assert(!net_create(&first, net_abi, &threads, 1) && !Net_create(&second, Net_abi, NULL, 0));
    assert(!net_run(first, in, net_inputs, out, net_outputs, TENJIT_CONTEXT_BUFFERS));
    in[Net_in_x] = out[0];
    assert(!Net_run(second, in, Net_inputs, out, Net_outputs, TENJIT_CONTEXT_BUFFERS));
    printf("%g", *(float *)out[0].data);
    return net_destroy(first) || Net_destroy(second);
}
"""


def test_two_models_and_dlpack_in_one_program_in_c_and_cpp(path, tmp_path):
    need("c++")
    lookup(10).export(tmp_path / "Net.so")
    (tmp_path / "two.c").write_text(TWO_MODELS)
    dlpack = Path(importlib.util.find_spec("torch").origin).parent / "include"
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-isystem", dlpack, "-I", path.parent]
    flags += [path, "./Net.so", f"-Wl,-rpath,{path.parent}:{tmp_path}"]
    for compiler in ["cc", "-std=c11"], ["c++", "-std=c++11"]:
        subprocess.run([*compiler, "two.c", *flags], cwd=tmp_path, check=True)
        assert subprocess.check_output(tmp_path / "a.out") == b"44"


@pytest.mark.parametrize("name", ["3d-net.v2", "模型 ??", 'a"b\\,*'])
def test_any_names_give_valid_c(name, tmp_path):
    names = ["input.1", "input_1", "x*/y", "/*", "int", "7", "ü\u202e", 'a"\\', "??/\n%s%n$x"]
    op = Builder()
    op.Gather(TABLE, reduce(op.Add, [op.input(n, "*/ %s\n??)", dtype=np.int64) for n in names]))
    proto = op.model()
    proto.graph.node[-1].name = '"*/%n'
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "*/ return"
    model, path = tenjit.compile(proto), tmp_path / f"{name}.so"
    model.export(path)
    inputs = [np.array([1, 0])] * len(names)
    assert_same_bits(Example(path).run(inputs, 1), [TABLE[[9, 0]]])
    loaded = tenjit.load(path)
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
    with pytest.raises(tenjit.InputError, match=re.escape('"*/%n')):
        loaded(*(x * 2 for x in inputs))


def test_a_model_takes_no_name_that_is_taken():
    names = ["resnet-50", "3d", "_x", "pthread", "timer", "tenjit", "模型"]
    prefixes = ["resnet_50", *(f"model_{name}" for name in names[1:-1]), "u6a21u578b"]
    assert list(map(symbol_prefix, names)) == prefixes


# The example program


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_the_example_reads_what_numpy_writes(example, version):
    paths = example.files([IDS.astype(">i8"), X], 2)
    for x in X, np.asfortranarray(X), X.astype(">f4"), np.asfortranarray(X.astype(">f4")):
        paths[1].write_bytes(npy(x, version))
        assert example.call(*paths).returncode == 0
        assert_same_bits([np.load(paths[2])], [WANTED])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an .npy file"),
        (npy(X)[:50], "truncated"),
        (npy(X)[:-1], "truncated"),
        (npy(X).replace(b"NUMPY\1", b"NUMPY\4"), "unknown version"),
        (npy(X).replace(b"shape", b"shope"), "malformed"),
        (npy(X).replace(b"(3, 4)", b"(3,-4)"), "malformed"),
        (npy(X).replace(b"(3, 4), }" + b" " * 18, b"(3, 9000000000000000000), }"), "memory"),
        (npy(X.astype("S4")), "expected an array of numbers"),
        (npy(np.zeros(3, "f4,f4")), "expected an array of numbers"),
        (npy(X.astype(np.float64)), "the input 'x' must be float32[rows, 4], got float64"),
        (npy(X[:2]), "while rows is 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_example_refuses_a_bad_file(example, content, message, tmp_path):
    ids, x = example.files([IDS, X], 0)
    x.write_bytes(content)
    result = example.call(ids, x, tmp_path / "a.npy", tmp_path / "b.npy")
    assert result.returncode == 1 and message in result.stderr
    assert not any(tmp_path.iterdir())


def test_the_example_explains_a_wrong_call(example, tmp_path):
    result = example.call()
    assert result.returncode == 2 and "the input 'x': float32[rows, 4]" in result.stderr
    *paths, _ = example.files([IDS, X], 2)
    result = example.call(*paths, tmp_path / "absent" / "out.npy")
    assert result.returncode == 1 and "out.npy: No such file" in result.stderr
