"""`tenjit opt --passes lower`. What it shows of each schedule is checked in tests/lit/lower."""

import re
from pathlib import Path

import pytest
from mlir import ir
from typer.testing import CliRunner

from tenjit.cli import app
from tenjit.codegen import cpu
from tenjit.codegen.host import cuda

LIT_TESTS = Path(__file__).parents[1] / "lit" / "lower"
DEVICES = {"CPU": ["--target", "x86-64-v3"], "CUDA": ["--device", "cuda", "--cuda-arch", "sm_80"]}
PRODUCT = """
func.func @main(%x: tensor<12x32xf32>, %w: tensor<32x16xf32>) -> tensor<12x16xf32> {
  %0 = "tj.matmul"(%x, %w) : (tensor<12x32xf32>, tensor<32x16xf32>) -> tensor<12x16xf32>
  %1 = "tj.exp"(%0) : (tensor<12x16xf32>) -> tensor<12x16xf32>
  return %1 : tensor<12x16xf32>
}"""
SOFTMAX = """
func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %0 = "tj.softmax"(%x) {axes = array<i64: 1>} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return %0 : tensor<4x8xf32>
}"""


def opt(text, passes, device="CPU"):
    return CliRunner().invoke(app, ["opt", "-", "--passes", passes, *DEVICES[device]], input=text)


def printed(text, passes, device="CPU"):
    result = opt(text, passes, device)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("prefix", "schedules"), [("CPU", cpu.SCHEDULES), ("CUDA", cuda.SCHEDULES)]
)
def test_every_schedule_has_a_lit_test(prefix, schedules):
    for name in {schedule.__name__ for schedule in schedules.values()}:
        text = (LIT_TESTS / f"{name}.mlir").read_text()
        assert re.search(rf"RUN: .* --passes lower .* --check-prefix {prefix}$", text, re.M), name
        assert re.search(rf"{prefix}[A-Z-]*: @{name}_\d+\(", text), name


@pytest.mark.parametrize("device", DEVICES)
def test_it_prints_kernels_alone_as_ir_that_parses(device):
    text = printed(PRODUCT, "lower", device)
    with ir.Context():
        module = ir.Module.parse(text)
        names = {symbol.attributes["sym_name"].value for symbol in module.body.operations}
    assert "matmul_0" in names
    assert all(name.startswith(("matmul_0", "microkernel", "shared_memory")) for name in names)


@pytest.mark.parametrize("device", DEVICES)
def test_it_runs_what_has_not_run_yet(device):
    whole = printed(PRODUCT, "lower", device)
    assert printed(PRODUCT, "fuse,plan-memory,lower", device) == whole
    assert printed(PRODUCT, "fuse, lower", device) == whole
    assert printed(printed(PRODUCT, "fuse,plan-memory", device), "lower", device) == whole


def test_a_program_may_have_no_kernels():
    text = "func.func @main(%x: tensor<0xf32>) -> tensor<0xf32> { return %x : tensor<0xf32> }"
    assert printed(text, "lower") == "// There are no kernels.\n"


def test_groups_that_needed_an_earlier_pass_are_an_error():
    assert "@reduce_0" in printed(SOFTMAX, "lower")
    result = opt(SOFTMAX, "fuse,plan-memory,lower")
    assert result.exit_code == 1
    assert "expand-composites" in result.stderr and "internal" not in result.stderr


@pytest.mark.parametrize("passes", ["lower,cse", "lower{a=1}", "lower,lower"])
def test_it_comes_last_and_has_no_options(passes):
    result = opt(PRODUCT, passes)
    assert result.exit_code == 2 and "lower must come last" in result.stderr
