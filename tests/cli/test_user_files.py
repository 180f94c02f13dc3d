"""What tenjit reads through links, and what it leaves alone when it writes."""

import io
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenjit
from tests.support.cli_tools import in_own_folder  # noqa: F401
from tests.support.cli_tools import tenjit as command
from tests.support.onnx_tools import Builder, normal

X, W = normal(2, 32), normal(32, 32)


def save(folder, w=W, by_value=False):
    op = Builder()
    y = op.MatMul(op.input("x", 2, 32), w)
    if by_value:
        op.ReduceSum(y, op.input("axes", 1, dtype=np.int64), keepdims=0)
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    (folder / "m.data").unlink(missing_ok=True)
    onnx.save(op.model(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def move_and_link(path, home):
    Path(home).parent.mkdir(parents=True, exist_ok=True)
    Path(path).rename(home)
    Path(path).symlink_to(os.path.relpath(home, Path(path).parent))


def assert_multiplies_by(path, w):
    np.testing.assert_allclose(tenjit.compile(path)(X), X @ w, atol=1e-4)


def test_a_link_finds_the_data_of_the_model_that_it_leads_to():
    link = Path("current.onnx")
    for name, w in ("v1", W), ("v2", -W):
        link.unlink(missing_ok=True)
        link.symlink_to(save(name, w))
        assert_multiplies_by(link, w)
    shutil.copy("v2/m.data", ".")
    assert_multiplies_by(link, -W)
    shutil.copy("v1/m.data", ".")
    with pytest.raises(tenjit.Error, match=r"its data may be m\.data or v2/m\.data"):
        tenjit.compile(link)


@pytest.mark.parametrize("home", ["hub/models--o--r/blobs/1", "hub/blobs/aa/1"])
def test_a_model_in_the_hubs_cache(home):
    model = save("hub/models--o--r/snapshots/abc/onnx")
    move_and_link(model, home)
    move_and_link(model.with_name("m.data"), "hub/models--o--r/blobs/2")
    move_and_link("hub/models--o--r/blobs/2", "hub/blobs/bb/2")
    Path("mine.onnx").symlink_to(model)
    for path in model, "mine.onnx":
        assert_multiplies_by(path, W)
    move_and_link("hub/blobs/bb/2", "hub/token")
    for path in model, "mine.onnx":
        with pytest.raises(tenjit.Error, match="must be inside the model's folder"):
            tenjit.compile(path)


def test_a_model_that_compiles_at_the_call_keeps_its_weights():
    model = tenjit.compile(save("v1", by_value=True))
    Path("v1/m.data").write_bytes((-W).tobytes())
    np.testing.assert_allclose(model(X, [0]), (X @ W).sum(0), atol=1e-4)
    shutil.rmtree("v1")
    np.testing.assert_allclose(model(X, [1]), (X @ W).sum(1), atol=1e-4)


@pytest.mark.parametrize("flags", [("run", "-o"), ("explain", "--no-time", "--html")])
@pytest.mark.parametrize("victim", ["v1/m.onnx", "v1/m.data", "x.npy"])
def test_no_output_replaces_what_the_command_reads(flags, victim):
    model = save("v1")
    np.save("x.npy", X)
    os.symlink(victim, "alias")
    before = Path(victim).read_bytes()
    for output in victim, "alias":
        result = command(*flags, output, model, "-i", "x=x.npy")
        assert result.status == 2 and "is read by this command" in result.err
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize(
    "flags", ["run -i x=x.npy -o y.npz", "explain --no-time --html y.html", "export -o y.so"]
)
def test_a_replaced_file_keeps_its_mode(flags):
    np.save("x.npy", X)
    (output := Path(flags.split()[-1])).touch()
    output.chmod(0o640)
    os.utime(output, (0, 0))
    assert command(*flags.split(), save("v1")).status == 0
    after = output.stat()
    assert stat.S_IMODE(after.st_mode) == 0o640 and after.st_size and after.st_mtime


def test_export_replaces_only_its_own_sources():
    header, example, model = Path("net.h"), Path("net_main.c"), save("v1")
    tenjit.compile(lambda first: first + 1, X).export("net.so")
    for file in header, example:  # As the first release wrote them.
        file.write_text(file.read_text().rpartition("\n/* tenjit export")[0])
    tenjit.compile(lambda second: second + 1, X).export("net.so")
    assert "second" in header.read_text() and "second" in example.read_text()
    os.remove("net.so")
    assert command("export", model, "-o", "net.so").out.split() == ["net.so", "net.h", "net_main.c"]

    example.write_text(edited := example.read_text().replace("int main", "int  main"))
    result = command("export", model, "-o", "net.so")
    assert result.out.split() == ["net.so", "net.h"] and "net_main.c is your own" in result.err
    assert example.read_text() == edited

    header.write_text("#define MINE\n")
    with pytest.raises(tenjit.Error, match=r"net\.h: tenjit did not write it"):
        tenjit.compile(lambda x: x + 1, X).export("net.so")
    assert header.read_text() == "#define MINE\n"
    np.testing.assert_allclose(tenjit.load("net.so")(X), X @ W, atol=1e-4)


def test_an_output_that_names_an_open_file_is_appended_to_it():
    np.save("x.npy", X)
    with open("log", "ab") as log:
        log.write(b"earlier")
        log.flush()
        assert (
            command("run", save("."), "-i", "x=x.npy", "-o", f"/dev/fd/{log.fileno()}").status == 0
        )
    content = Path("log").read_bytes()
    assert content.startswith(b"earlier")
    [y] = np.load(io.BytesIO(content.removeprefix(b"earlier"))).values()
    np.testing.assert_allclose(y, X @ W, atol=1e-4)


def test_a_full_disk_behind_the_standard_output_is_no_bug():
    with open("/dev/full", "wb") as full:
        arguments = [sys.executable, "-m", "tenjit.cli", "cache", "info"]
        result = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.stderr == "tenjit: error: cannot write the output: No space left on device\n"
    assert result.returncode == 1


def test_export_leaves_a_link_to_an_example_that_is_not_there_yet():
    Path("net_main.c").symlink_to("elsewhere.c")
    assert command("export", save("."), "-o", "net.so").status == 0
    assert Path("net_main.c").is_symlink()
