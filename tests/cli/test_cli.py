"""The `tenjit` command: its results, its exit status and its messages."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tenjit.cli import main, measure

WEIGHTS = np.random.default_rng(0).standard_normal((16, 8), np.float32)
X = np.random.default_rng(1).standard_normal((3, 5, 16), np.float32)
WANTED = np.maximum(X @ WEIGHTS, 0)


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def tenjit(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that holds model.onnx and x.npy."""
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "model.onnx")
    np.save("x.npy", X)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return Result(stop.value.code, *capsys.readouterr())

    return call


def model_of(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def info(name, shape, type=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, type, shape)


def dense(x="x", y="y"):
    nodes = [helper.make_node("MatMul", [x, "w"], ["h"]), helper.make_node("Relu", ["h"], [y])]
    inputs, outputs = [info(x, ["batch", "length", 16])], [info(y, ["batch", "length", 8])]
    return model_of(nodes, inputs, outputs, [numpy_helper.from_array(WEIGHTS, "w")])


def assert_saved(path, name="y"):
    with np.load(path) as saved:
        assert list(saved) == [name]
        np.testing.assert_allclose(saved[name], WANTED, rtol=1e-5, atol=1e-5)


# run


def test_run_as_a_process(tenjit):
    command = [sys.executable, "-m", "tenjit.cli", "run", "model.onnx", "--input", "x=x.npy"]
    done = subprocess.run([*command, "-o", "out.npz"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "y: float32[3, 5, 8]\n", "")
    assert_saved("out.npz")


def test_run_takes_an_npz_and_the_shared_flags(tenjit):
    np.savez("all.npz", x=np.asfortranarray(X))
    flags = ["--dim", "batch=3", "--threads", "1", "--target", "host", "--device", "cpu", "--json"]
    result = tenjit("run", "model.onnx", "--input", "all.npz", "-o", "out", *flags)
    assert json.loads(result.out) == {"outputs": {"y": {"dtype": "float32", "shape": [3, 5, 8]}}}
    assert_saved("out")


@pytest.mark.parametrize(("x", "y"), [("a=b", "file"), ("/in/0:0", "../出力"), ("x y", "y.npy")])
def test_names_may_be_any_text(tenjit, x, y):
    onnx.save(dense(x, y), "model.onnx")
    np.save("n=1.npy", X)
    assert tenjit("run", "model.onnx", "--input", f"{x}=n=1.npy", "-o", "out.npz").status == 0
    assert_saved("out.npz", y)


def test_bfloat16_goes_in_and_out(tenjit):
    x, y = (info(name, [2], onnx.TensorProto.BFLOAT16) for name in "xy")
    onnx.save(model_of([helper.make_node("Neg", ["x"], ["y"])], [x], [y]), "model.onnx")
    np.save("x.npy", np.array([1.5, -3], ml_dtypes.bfloat16))
    assert tenjit("run", "model.onnx", "--input", "x=x.npy", "-o", "out.npz").status == 0
    assert np.load("out.npz")["y"].view(ml_dtypes.bfloat16).tolist() == [-1.5, 3]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("flag", ["x=trap.npy", "trap.npz"])
def test_nothing_is_unpickled(tenjit, flag):
    np.save("trap.npy", np.array([Trap()]))
    np.savez("trap.npz", x=np.array([Trap()]))
    result = tenjit("run", "model.onnx", "--input", flag)
    assert result.status == 1 and "trap.np" in result.err
    assert not Path("unpickled").exists()


def test_a_failed_write_leaves_the_old_file(tenjit, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(28, "No space left on device")

    Path("out.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    result = tenjit("run", "model.onnx", "--input", "x=x.npy", "-o", "out.npz")
    assert result.status == 1 and "No space left" in result.err
    assert Path("out.npz").read_text() == "old"
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "x.npy", "out.npz"}


@pytest.mark.parametrize(
    ("status", "command", "message"),
    [
        (1, "run missing.onnx", "missing.onnx"),
        (1, "run x.npy", "not an ONNX model"),
        (1, "run model.onnx", "'x'"),
        (1, "run model.onnx --input z=x.npy", "'z'"),
        (1, "run model.onnx --input x=missing.npy", "missing.npy"),
        (1, "run model.onnx --input missing.npz", "missing.npz"),
        (1, "run model.onnx --input x=model.onnx", "expected an .npy file"),
        (1, "run model.onnx --input model.onnx", "expected an .npz file"),
        (1, "run model.onnx --input x=cut.npy", "cut.npy"),
        (1, "run model.onnx --input x=x.npy --dim batch=2", "'x'"),
        (1, "run model.onnx --input x=x.npy -o nowhere/out.npz", "cannot write"),
        (1, "run model.onnx --input x=x.npy -o .", "cannot write"),
        (1, "run hf://only", "hf://OWNER/REPO/PATH"),
        (1, "bench model.onnx --size width=2", "'batch', 'length'"),
        (1, "bench model.onnx --size length=99999999999999999999", "too large"),
        (1, "opt missing.mlir", "missing.mlir"),
        (1, "opt model.onnx", "UTF-8"),
        (2, "run", "MODEL"),
        (2, "run model.onnx --input x.npy", "NAME=x.npy"),
        (2, "run model.onnx --input x=x.npy --input x=x.npy", "twice"),
        (2, "run model.onnx --dim batch", "NAME=SIZE"),
        (2, "run model.onnx --dim batch=-1", "NAME=SIZE"),
        (2, "run model.onnx --threads 0", "--threads"),
        (2, "run model.onnx --target z80", "x86-64-v3"),
        (2, "run model.onnx --device cuda --cuda-arch sm_75", "sm_80"),
        (2, "export model.onnx -o net.so --device auto", "one device"),
        (2, "bench model.onnx --against nothing", "onnxruntime"),
        (2, "bench model.onnx --seconds nan", "--seconds"),
        (2, "opt missing.mlir --passes cse,nothing", "fold-constants"),
        (2, "frobnicate", "frobnicate"),
    ],
)
def test_failures(tenjit, status, command, message):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:200])
    result = tenjit(*command.split())
    assert (result.status, result.out) == (status, "")
    assert message in result.err


# hf://


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for a repository. A file reaches the cache only when asked for."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    (remote / "onnx").mkdir(parents=True)

    def download(repo, path, revision):
        assert (repo, revision) == ("owner/repo", "v1")
        (cache / path).parent.mkdir(parents=True, exist_ok=True)
        (cache / path).write_bytes((remote / path).read_bytes())
        return str(cache / path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    path = remote / "onnx" / "m.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def test_a_model_comes_from_the_hub_with_its_data(tenjit, hub):
    result = tenjit("run", "hf://owner/repo@v1/onnx/m.onnx", "--input", "x=x.npy", "-o", "out.npz")
    assert result.status == 0
    assert_saved("out.npz")


def test_a_file_that_the_hub_lacks(tenjit, hub):
    hub.with_suffix(".data").unlink()
    result = tenjit("run", "hf://owner/repo@v1/onnx/m.onnx")
    assert result.status == 1 and "cannot fetch onnx/m.data" in result.err


def test_data_outside_the_models_folder_is_not_fetched(tenjit, hub):
    model = onnx.load(hub, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../../x.npy"
    hub.write_bytes(model.SerializeToString())
    result = tenjit("run", "hf://owner/repo@v1/onnx/m.onnx")
    assert result.status == 1 and "must be in the model's folder" in result.err


# bench


def test_bench_says_what_it_made_up(tenjit):
    result = tenjit("bench", "model.onnx", "--seconds", "0", "--profile")
    assert result.status == 0
    for text in "made-up inputs  x", "batch=1, length=128", "compile time", "ms median", "MatMul":
        assert text in result.out


def test_bench_against_onnxruntime(tenjit):
    flags = "--dim batch=2 --size length=7 --threads 1 --seconds 0.05 --profile --json"
    figures = json.loads(tenjit("bench", "model.onnx", "--against=onnxruntime", *flags.split()).out)
    assert (figures["sizes"], figures["threads"], figures["launches"]) == ({"length": 7}, 1, 1)
    assert figures["compile_seconds"] > 0 and figures["peak_memory_bytes"] > 1 << 24
    for latency in figures["latency"], figures["against"]["latency"]:
        assert 0 < latency["min_seconds"] < latency["median_seconds"] < latency["p90_seconds"]
    assert figures["against"]["relative_error"] < 1e-5
    (kernel,) = figures["profile"]
    assert kernel["gflops"] > 0 and any("MatMul" in op for op in kernel["ops"])


def test_bench_fits_made_up_inputs_to_the_given_ones(tenjit):
    x, bias, y = (info(name, ["batch", "length", 16]) for name in ("x", "bias", "y"))
    onnx.save(model_of([helper.make_node("Add", ["x", "bias"], ["y"])], [x, bias], [y]), "add.onnx")
    figures = json.loads(tenjit("bench", "add.onnx", "-i", "x=x.npy", "--seconds=0", "--json").out)
    assert (figures["sizes"], figures["made_up_inputs"]) == ({"batch": 3, "length": 5}, ["bias"])


def test_bench_without_onnxruntime(tenjit, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = tenjit("bench", "model.onnx", "--against", "onnxruntime")
    assert result.status == 1 and "pip install onnxruntime" in result.err


@pytest.mark.parametrize(
    ("got", "error"),
    [([3, 4, np.inf], 0), ([3, 5, np.inf], 0.2), ([3, 4, 0], None), ([np.nan, 4, np.inf], None)],
)
def test_the_relative_error_hides_no_nan_or_infinity(got, error):
    assert measure.relative_error([got], [[3, 4, np.inf]]) == error


# opt


def test_opt_goes_on_after_a_bad_function_and_prints_what_it_can_read(tenjit):
    good = "func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> { return %x : tensor<4xf32> }\n"
    Path("two.mlir").write_text(f"nonsense\n// -----\n{good}")
    result = tenjit("opt", "two.mlir", "--passes", "dce")
    assert result.status == 1 and "two.mlir:1:" in result.err
    Path("again.mlir").write_text(text := result.out.removeprefix("// -----\n"))
    assert "@f" in text and tenjit("opt", "again.mlir") == Result(0, text, "")
