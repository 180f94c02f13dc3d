"""Calling a model: input checks, results that the caller owns, and the thread pool."""

import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest

import tenjit

EMBED = """
<ir_version: 10, opset_import: ["" : 20]>
embed (float[V,4] table, int64[N] ids, float[N,1] scale) => (float[N,4] rows) {
  [lookup] picked = Gather(table, ids)
  rows = Mul(picked, scale)
}"""
TABLE = np.arange(20, dtype=np.float32).reshape(5, 4)
GOOD = {"table": TABLE, "ids": np.array([4, -1, 0]), "scale": np.float32([[1], [2], [3]])}
WANT = TABLE[[4, -1, 0]] * [[1], [2], [3]]


@cache
def compiled(device):
    return tenjit.compile(onnx.parser.parse_model(EMBED), device=device)


@pytest.fixture
def model(device):
    return compiled(device)


def test_the_signature(model):
    assert [(i.name, i.dtype, i.shape) for i in (*model.inputs, *model.outputs)] == [
        ("table", np.float32, ("V", 4)),
        ("ids", np.int64, ("N",)),
        ("scale", np.float32, ("N", 1)),
        ("rows", np.float32, ("N", 4)),
    ]


def misaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "change",
    [
        {"ids": np.int32([4, -1, 0])},
        {"ids": [4, -1, 0], "scale": [[1], [2.0], [3]]},
        {"table": TABLE.astype(np.float16)},
        {"table": TABLE.astype(np.uint8)},
        {"table": TABLE.astype(">f4")},
        {"table": np.asfortranarray(TABLE)},
        {"table": misaligned(TABLE)},
    ],
)
def test_inputs_that_convert_without_loss(model, change):
    np.testing.assert_array_equal(model(**GOOD | change), WANT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": [0]}, "no input 'idz'.*'ids'"),
        ({"table": TABLE.astype(np.float64)}, "'table' must be float32.*float64.*astype"),
        ({"table": TABLE.astype(np.int32)}, "'table' must be float32.*int32"),
        ({"ids": np.float32([4, 1, 0])}, "'ids' must be int64.*float32"),
        ({"ids": np.uint64([4, 1, 0])}, "'ids' must be int64.*uint64"),
        ({"ids": [4, 0.5, 0]}, "'ids' must be int64"),
        ({"ids": [4, 2**63, 0]}, "'ids' must be int64"),
        ({"scale": [[1e60], [0], [0]]}, "'scale' must be float32"),
        ({"ids": ["a", "b", "c"]}, "'ids' must be int64"),
        ({"ids": None}, "'ids' must be int64"),
        ({"ids": [[1], [1, 2]]}, "'ids' must be int64"),
        ({"table": np.ma.masked_equal(TABLE, 3)}, "'table' is a masked array"),
        ({"table": TABLE.ravel()}, r"'table' must be float32\[V, 4\].*rank 1"),
        ({"table": TABLE.T}, r"'table' must be float32\[V, 4\], got shape \[4, 5\]"),
        ({"ids": [1, 2]}, "'scale' .* N is 2 in 'ids'"),
        ({"ids": [0, 5, 0]}, "Gather 'lookup': index 5 is out of range for an axis of size 5"),
        ({"ids": [0, -6, 0]}, "index -6 is out of range"),
        ({"ids": [0, -(2**63), 2**63 - 1]}, "is out of range"),
        ({"table": TABLE[:0]}, "Gather 'lookup': cannot index an axis of size 0.*V = 0"),
    ],
)
def test_a_bad_input_is_named_and_the_next_call_works(model, change, message):
    with pytest.raises(tenjit.InputError, match=message):
        model(**GOOD | change)
    np.testing.assert_array_equal(model(**GOOD), WANT)


def test_inputs_by_position_and_name(model):
    table, ids, scale = GOOD.values()
    np.testing.assert_array_equal(model(table, scale=scale, ids=ids), WANT)
    np.testing.assert_array_equal(model.run(GOOD)["rows"], WANT)
    for args, kwargs, message in [
        ((table, ids), {}, "'scale' is missing"),
        ((table, ids, scale, scale), {}, "got 4 inputs"),
        ((table, ids, scale), {"ids": ids}, "'ids' is given twice"),
    ]:
        with pytest.raises(tenjit.InputError, match=message):
            model(*args, **kwargs)


def test_a_result_survives_the_next_call(model):
    first = model(**GOOD)
    model(**GOOD | {"ids": [1, 1, 1]})
    np.testing.assert_array_equal(first, WANT)


def test_kernels_stages_and_profile():
    model = compiled("cpu")
    (kernel,) = model.kernels
    assert [op.split()[0] for op in kernel.ops] == ["Gather", "Mul"]
    marks = {"imported": "tj.gather", "fused": "scf.execute_region", "lowered": "scf.for"}
    for stage, mark in (marks | {"llvm": f"@{kernel.name}(", "asm": f"{kernel.name}:"}).items():
        assert mark in model.ir(stage)
    with pytest.raises(tenjit.Error, match="no stage 'ptx'"):
        model.ir("ptx")
    (entry,) = model.profile(**GOOD)
    assert (entry.name, entry.ops) == (kernel.name, kernel.ops)
    assert entry.seconds > 0
    assert entry.gbps == pytest.approx((24 + 12 + 2 * WANT.size * 4) / entry.seconds / 1e9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "unknown option 'thread': did you mean 'threads'"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"target": "arm"}, "target must be one of host"),
        ({"dims": {"N": -1}}, "dims must be"),
        ({"dims": {"n": 1}}, "'n'"),
        ({"device": "gpu"}, "device must be cpu, cuda or auto"),
        ({"cuda_arch": "sm_75"}, "cuda_arch must be one of sm_80"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tenjit.Error, match=message):
        tenjit.compile(onnx.parser.parse_model(EMBED), **options)


def test_importing_tenjit_loads_nothing_heavy():
    script = "import sys, tenjit; print(*{'numpy', 'mlir', 'onnx', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
