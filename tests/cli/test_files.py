"""Files as users come by them: arrays saved in any layout, and pointers in place of models."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tenjit
import tenjit.llm
from tenjit.cli.data import read_inputs
from tests.frontends.onnx.test_import import POINTER
from tests.support.export_tools import IDS, Example, X, lookup
from tests.support.onnx_tools import Builder

ARRAY = np.arange(24).reshape(2, 3, 4)


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("m.onnx", tenjit.compile),
        ("m.pt2", tenjit.compile),
        ("m.so", tenjit.load),
        ("m.gguf", tenjit.llm.load),
        ("x.npy", lambda path: read_inputs([f"x={path}"])),
        ("x.npz", lambda path: read_inputs([str(path)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_git_lfs_pointer_is_named(name, load, tmp_path):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(tenjit.Error, match=f"{name}.*Git LFS pointer"):
        load(tmp_path / name)


def test_arrays_in_any_order_and_byte_order(tmp_path):
    op, dtypes = Builder(), ["f2", "f4", "f8", "i2", "i8", "u4"]
    for dtype in dtypes:
        op.Identity(op.input(dtype, 2, 3, 4, dtype=dtype))
    model = tenjit.compile(op.model())
    for order, ends in ["C<", "C>", "F<", "F>"]:
        arrays = {dtype: ARRAY.astype(ends + dtype, order) for dtype in dtypes}
        np.savez_compressed(tmp_path / "all.npz", **arrays)
        for version, (name, array) in enumerate(arrays.items()):
            (tmp_path / f"{name}.npy").write_bytes(npy(array, (version % 3 + 1, 0)))
        for flags in [f"{tmp_path}/all.npz"], [f"{name}={tmp_path}/{name}.npy" for name in arrays]:
            for dtype, got in zip(dtypes, model(**read_inputs(flags))):
                np.testing.assert_array_equal(got, ARRAY.astype(dtype), strict=True)


@pytest.mark.parametrize("ends", "<>")
def test_bfloat16_in_either_byte_order(ends, tmp_path):
    bits = ARRAY.astype(ml_dtypes.bfloat16).view(np.uint16).astype(ends + "u2", "F")
    (tmp_path / "x.npy").write_bytes(npy(bits).replace(b"u2'", b"V2'"))
    np.testing.assert_array_equal(read_inputs([f"x={tmp_path}/x.npy"])["x"].astype(int), ARRAY)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_a_damaged_array_file_is_an_input_error(suffix, tmp_path):
    path, refused = tmp_path / f"x{suffix}", 0
    (np.save if suffix == ".npy" else np.savez_compressed)(path, ARRAY.astype(np.int8))
    whole, flag = path.read_bytes(), f"x={path}" if suffix == ".npy" else str(path)
    for place in range(len(whole)):
        for rest in b"", *(byte + whole[place + 1 :] for byte in (b"\xff", b"{", b"\x0c")):
            path.write_bytes(whole[:place] + rest)
            try:
                read_inputs([flag])
            except tenjit.InputError:
                refused += 1
    assert refused > 2 * len(whole)


def test_an_array_that_no_memory_holds(tmp_path):
    (tmp_path / "x.npy").write_bytes(npy(ARRAY).replace(b"4), }" + b" " * 14, b"4" * 15 + b"), }"))
    with pytest.raises(tenjit.InputError, match="does not fit in memory"):
        read_inputs([f"x={tmp_path}/x.npy"])


def test_an_archive_with_one_name_twice(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        for name in "x", "x.npy":
            archive.writestr(name, npy(ARRAY))
    with pytest.raises(tenjit.InputError, match="one name"):
        read_inputs([f"{tmp_path}/x.npz"])


def test_the_example_program_guesses_at_no_header(tmp_path):
    lookup().export(tmp_path / "m.so")
    example = Example(tmp_path / "m.so")
    paths = example.files([IDS, X], 2)
    for content, message in [
        (POINTER, "Git LFS pointer"),
        (npy(X).replace(b"False", b"1    "), "malformed"),
        (npy(X).replace(b"<f4", b"!f4"), "expected an array of numbers"),
        (npy(X.astype(object)), "expected an array of numbers"),
    ]:
        paths[1].write_bytes(content)
        result = example.call(*paths)
        assert result.returncode == 1 and message in result.stderr
