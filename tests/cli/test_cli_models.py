"""Each command with each kind of MODEL, and each shared flag with each command."""

import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest

import tenjit as library
from tests.support.cli_tools import in_own_folder, tenjit  # noqa: F401
from tests.support.onnx_tools import Builder, normal

W, X = normal(32, 8), normal(3, 32)
WANTED = np.maximum(X @ W, 0)


@pytest.fixture
def files(in_own_folder, monkeypatch):  # noqa: F811
    """The folder holds model.onnx and x.npy, and stands in for the Hub's repository owner/repo."""
    op = Builder()
    op.Relu(op.MatMul(op.input("x", "rows", 32), W))
    onnx.save(op.model(), "model.onnx")
    np.save("x.npy", X)

    def download(repo, path, revision):
        assert repo == "owner/repo"
        return str(Path(path).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def save_pt2():
    import torch

    class Dense(torch.nn.Module):
        def forward(self, x):
            return torch.relu(x @ torch.from_numpy(W))

    axes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(Dense(), (torch.from_numpy(X),), dynamic_shapes=axes)
    torch.export.save(program, "model.pt2")


def succeeded(*arguments):
    result = tenjit(*arguments)
    assert (result.status, result.err) == (0, "")
    return result


def output_of(source, *flags):
    succeeded("run", source, "--input", "x=x.npy", "-o", "out.npz", *flags)
    (y,) = np.load("out.npz").values()
    return y


@pytest.mark.parametrize(
    "source",
    [
        "hf://owner/repo/model.onnx",
        pytest.param("model.onnx", marks=pytest.mark.slow),
        pytest.param("model.pt2", marks=pytest.mark.slow),
        pytest.param("hf://owner/repo/model.pt2", marks=pytest.mark.slow),
    ],
)
def test_every_command(files, source):
    if source.endswith(".pt2"):
        save_pt2()
    np.testing.assert_allclose(output_of(source), WANTED, atol=1e-5)
    timed = "--input", "x=x.npy", "--seconds=0", "--json"
    assert succeeded("bench", source, *timed).json["launches"] == 1
    (launch,) = succeeded("explain", source, "--no-time", "--json").json["launches"]
    assert launch["inputs"] == ["x"] and "relu" in launch["ops"][-1].lower()
    assert succeeded("check", source, "-i", "x=x.npy", "--json").json["launches_checked"] == 1

    succeeded("export", source, "-o", "out/net.so")
    np.testing.assert_allclose(output_of("out/net.so"), WANTED, atol=1e-5)
    assert succeeded("bench", "out/net.so", *timed).json["launches"] == 1
    shutil.copy("x.npy", "out")
    script = "cc net_main.c ./net.so -Wl,-rpath,'$ORIGIN' && ./a.out x.npy y.npy"
    subprocess.run(script, shell=True, cwd="out", check=True)
    np.testing.assert_allclose(np.load("out/y.npy"), WANTED, atol=1e-5)


@pytest.mark.parametrize(
    ("status", "command", "message"),
    [
        (1, "run model.gguf", "tokens=FILE.npy"),
        (1, "export model.gguf -o net.so", "model.gguf: No such file"),
        (1, "explain model.gguf", "No such file"),
        (1, "check folder/absent.onnx", "No such file"),
        (2, "run model.onnx --context 5", "only to a language model"),
        (1, "explain net.so", "the model that it came from"),
        (1, "check net.so", "the model that it came from"),
        (1, "explain absent.onnx", "absent.onnx"),
        (1, "check hf://owner/repo/absent.onnx", "cannot fetch absent.onnx"),
        (1, "check model.onnx --input z=x.npy", "there is no input 'z'"),
        (1, "check model.onnx --input x=x.npy --dim rows=2", "'x'"),
        (1, "explain model.onnx --size width=2", "'rows'"),
        (1, "explain model.onnx --dim width=2", "'rows'"),
        (2, "explain model.onnx --device auto", "one device"),
        (2, "check model.onnx --weights f8", "q4_0"),
        (2, "check model.onnx --size rows", "NAME=SIZE"),
        (2, "explain", "MODEL"),
    ],
)
def test_what_does_not_apply(files, status, command, message):
    result = tenjit(*command.split())
    assert (result.status, result.out) == (status, "")
    assert message in result.err and "internal" not in result.err


class Reached(library.Error):
    pass


@pytest.mark.parametrize("command", ["run", "export", "bench", "explain", "check"])
def test_the_shared_flags_reach_the_compiler(files, monkeypatch, command):
    def chosen(options):
        seen.append(options)
        raise Reached("so far")

    seen = []
    monkeypatch.setattr("tenjit.compiler.reproducer.Settings.chosen", chosen)
    flags = "--device cuda --cuda-arch sm_90 --target host --dim rows=3 --weights q8_0".split()  # noqa: SIM905
    flags += ["-o", "net.so"] if command == "export" else ["--threads", "3"]
    assert "so far" in tenjit(command, "model.onnx", *flags).err
    threads = None if command == "export" else 3
    assert seen == [
        library.Options("cuda", threads, cuda_arch="sm_90", dims={"rows": 3}, weights="q8_0")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        ("--weights f16", 1e-5, 1e-3),
        ("--weights bf16", 1e-4, 1e-2),
        ("--weights q8_0", 1e-4, 3e-2),
        ("--weights q4_0", 1e-2, 0.3),
        ("--device cuda --cuda-arch sm_80", 0, 1e-6),
        ("--device auto", 0, 1e-6),
    ],
)
def test_the_flags_change_what_runs(files, flags, least, most):
    error = np.linalg.norm(output_of("model.onnx", *flags.split()) - WANTED)
    assert least <= error / np.linalg.norm(WANTED) < most
