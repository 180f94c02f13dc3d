"""A library that runs on a GPU."""

import re
import subprocess

import onnx
import pytest
from typer.testing import CliRunner

import tenjit
from tenjit.cli import app
from tenjit.runtime import abi
from tenjit.runtime.abi import Mode, Status
from tests import emulate
from tests.compiler.test_export_c import Call, floats
from tests.support.cuda_tools import (  # noqa: F401  (fixtures)
    Memory,
    WithDlpack,
    WithInterface,
    assert_looked_up,
    nothing_left,
    streams,
    torch,
)
from tests.support.export_tools import IDS, Example, X, lookup_proto

# ruff: noqa: F811


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    onnx.save(lookup_proto(), folder / "net.onnx")
    flags = ["-o", f"{folder}/net.so", "--device", "cuda", "--cuda-arch", "sm_80"]
    assert CliRunner().invoke(app, ["export", f"{folder}/net.onnx", *flags]).exit_code == 0
    return folder / "net.so"


def options(*pairs):
    return {"options": (abi.Option * len(pairs))(*pairs), "option_count": len(pairs)}


def test_it_needs_only_libc_and_shows_only_its_interface(path):
    needed = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    assert set(re.findall(r"NEEDED.*\[(.*)\]", needed)) <= {"libc.so.6", "libm.so.6"}
    shown = subprocess.check_output(["nm", "-D", "--defined-only", "-j", path], text=True).split()
    assert shown == ["net_create", "net_destroy", "net_error", "net_run", "tenjit_manifest"]


def test_the_example_program(path, emulator):
    example, variables = Example(path), emulate.environment()
    assert_looked_up(example.run([IDS, X], 2, **variables), IDS, X)
    failed = example.call(*example.files([IDS, X], 2), **emulate.environment(devices=0))
    assert failed.returncode == 1 and "finds no GPU" in failed.stderr


def test_loaded(path, streams, emulator):
    loads = emulator.module_loads
    with nothing_left(emulator):
        model = tenjit.load(path)
        for _ in range(3):
            assert_looked_up(model(IDS, X), IDS, X)
            assert_looked_up(model(WithDlpack(IDS), WithInterface(X, streams[0])), IDS, X)
            assert_looked_up(model(WithDlpack(IDS, streams[1]), X), IDS, X)
            with pytest.raises(tenjit.InputError, match="index 10 is out of range"):
                model(IDS + 1, X)
        del model
    assert emulator.module_loads == loads + 1
    emulator.capability = 70
    with pytest.raises(tenjit.UnsupportedError, match="GPU is too old"):
        tenjit.load(path)


def test_loaded_with_torch_tensors(path, torch):
    results = tenjit.load(path)(*(torch.tensor(x, device="cuda") for x in (IDS, X)))
    assert_looked_up([result.cpu().numpy() for result in results], IDS, X)


@pytest.mark.parametrize("named", [False, True])
def test_tensors_on_the_gpu_from_c(path, streams, named):
    stream = streams[0] if named else 0
    call = Call(path, **options(*[(abi.OPTION_STREAM, stream)] * named))
    x, total = Memory(X, stream), Memory(call.total, stream, offset=4)
    call.inputs[1], call.outputs[0] = x.described(), total.described()
    assert call.run() == (Status.OK, "")
    assert_looked_up([total.read(), call.sums], IDS, X)

    assert call.run(Mode.CONTEXT_BUFFERS) == (Status.OK, "")
    assert_looked_up(map(floats, call.outputs), IDS, X)
    call.inputs[1].device_id = 1
    status, message = call.run()
    assert status == Status.BAD_TENSOR and "must be on the CPU or on GPU 0" in message


@pytest.mark.parametrize(
    ("pair", "status", "message"),
    [
        ((abi.OPTION_GPU, 63), Status.UNSUPPORTED, "there is no GPU 63"),
        ((abi.OPTION_GPU, -1), Status.BAD_CALL, "there is no GPU -1"),
        ((99, 0), Status.BAD_CALL, "there is no option 99"),
    ],
)
def test_bad_options(path, pair, status, message):
    call = Call(path, **options(pair))
    assert call.created == status and message in call.run()[1]
