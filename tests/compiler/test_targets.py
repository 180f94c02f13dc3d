"""Libraries for other CPUs, run under QEMU, and what happens on a CPU that lacks a feature."""

import platform
import re
import subprocess
from dataclasses import replace

import pytest

import tenjit
from tenjit.codegen import native
from tenjit.compiler.export.sources import feature_bit
from tenjit.runtime.cpu import CpuExecutable
from tenjit.runtime.linked import host_features
from tenjit.target import TARGETS, USEFUL_ON_X86, host
from tests.support.export_tools import (
    IDS,
    SAMPLES,
    Example,
    X,
    assert_same_bits,
    lookup,
    need,
    on_the_host,
)
from tests.support.harness import assert_close

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they build for x86-64")

CROSS = "aarch64-linux-gnu-gcc"
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "cortex-a53"]
#: SSE2 and nothing later.
OLDEST_X86 = ["qemu-x86_64", "-cpu", "qemu64,-pni,-cx16,-lahf-lm"]
#: The last of Intel's CPUs without AVX, and without the instruction that asks about it.
WESTMERE = ["qemu-x86_64", "-cpu", "Westmere"]


def check_emulated(name, target, compiler, emulator, folder):
    SAMPLES[name].compile(target).export(folder / "net.so")
    example = Example(folder / "net.so", compiler)
    for inputs, wanted in on_the_host(name)[1]:
        results = example.run(inputs, len(wanted), emulator=emulator, TENJIT_NUM_THREADS="3")
        for got, want in zip(results, wanted):
            assert got.dtype == want.dtype
            assert_close(got, want, 1e-14 if want.dtype == "float64" else 1e-5)
    alone = example.run(inputs, len(wanted), emulator=emulator, TENJIT_NUM_THREADS="1")
    assert_same_bits(alone, results)


@pytest.mark.parametrize("name", SAMPLES)
def test_aarch64(name, tmp_path, monkeypatch):
    need(CROSS, ARM[0])
    monkeypatch.setenv("CC", CROSS)
    check_emulated(name, "aarch64", CROSS, ARM, tmp_path)


@pytest.mark.parametrize("name", ["products", "rows", "math", "casts"])
def test_the_baseline_runs_on_the_oldest_x86(name, tmp_path):
    need(OLDEST_X86[0])
    check_emulated(name, "x86-64", "cc", OLDEST_X86, tmp_path)


def test_an_aarch64_library_needs_only_libc_and_does_not_load_here(tmp_path, monkeypatch):
    need(CROSS)
    monkeypatch.delenv("CC", raising=False)
    model = lookup(target="aarch64")
    model.export(tmp_path / "arm.so")
    dynamic = subprocess.check_output(["readelf", "-d", tmp_path / "arm.so"], text=True)
    assert set(re.findall(r"NEEDED.*\[(.*)\]", dynamic)) <= {"libc.so.6", "libm.so.6"}
    with pytest.raises(tenjit.UnsupportedError, match=r"is for aarch64 .* this is x86_64"):
        tenjit.load(tmp_path / "arm.so")
    monkeypatch.setenv("CC", "cc")
    with pytest.raises(tenjit.Error, match=r"cc is for x86_64.*gcc-aarch64-linux-gnu"):
        model.export(tmp_path / "arm.so")


@pytest.mark.parametrize(
    ("target", "emulator", "lacking"),
    [
        ("x86-64-v3", WESTMERE, "avx, avx2, bmi, bmi2, f16c, fma, lzcnt, movbe"),
        ("x86-64-v3", ["qemu-x86_64", "-cpu", "max,-fma"], "fma"),
        # The CPU has them, but the system does not save their registers.
        ("x86-64-v3", ["qemu-x86_64", "-cpu", "max,-xsave"], "avx, avx2, f16c, fma"),
        (
            "x86-64-v4",
            ["qemu-x86_64", "-cpu", "max,-avx512f"],
            "avx512bw, avx512cd, avx512dq, avx512f, avx512vl",
        ),
        ("host", OLDEST_X86, ", ".join(sorted(host().features - {"sse2"}))),
    ],
)
def test_an_absent_feature_is_a_status(target, emulator, lacking, tmp_path, monkeypatch):
    need(emulator[0])
    monkeypatch.setenv("CC", "cc -march=x86-64-v4")  # Even so, the check must run anywhere.
    lookup(target=target).export(tmp_path / "net.so")
    example = Example(tmp_path / "net.so")
    result = example.call(*example.files([IDS, X], 2), emulator=emulator)
    assert result.returncode == 1
    assert result.stderr.endswith(f"this CPU cannot run the model's target: it lacks {lacking}\n")


def test_the_check_agrees_with_llvm_on_every_feature(tmp_path):
    artifact = replace(lookup().executable.artifact, features=USEFUL_ON_X86)
    CpuExecutable(artifact).export(tmp_path / "net.so")
    if lacking := ", ".join(sorted(USEFUL_ON_X86 - host_features())):
        with pytest.raises(tenjit.UnsupportedError, match=f"it lacks {lacking}$"):
            tenjit.load(tmp_path / "net.so")
    else:
        tenjit.load(tmp_path / "net.so")


def test_every_feature_of_a_target_can_be_checked():
    for feature in USEFUL_ON_X86.union(*(target.features for target in TARGETS.values())):
        assert feature_bit(feature)


def test_the_name_of_a_cpu_brings_in_no_unchecked_feature():
    # For a Bulldozer, LLVM would rotate with XOP's one instruction.
    rotate = """define <4 x i32> @f(<4 x i32> %x, <4 x i32> %n) {
        %y = call <4 x i32> @llvm.fshl.v4i32(<4 x i32> %x, <4 x i32> %x, <4 x i32> %n)
        ret <4 x i32> %y
    }"""
    bulldozer = replace(host(), cpu="bdver4", features=TARGETS["x86-64-v3"].features)
    assert "vprot" in native.to_assembly(rotate, replace(bulldozer, unused=frozenset()))
    assert "vprot" not in native.to_assembly(rotate, bulldozer)


@pytest.mark.parametrize("name", SAMPLES)
def test_avx512_where_the_cpu_has_it(name):
    if not TARGETS["x86-64-v4"].features <= host_features():
        pytest.skip("this CPU lacks AVX-512, and so does QEMU")
    model = SAMPLES[name].compile("x86-64-v4")
    for inputs, wanted in on_the_host(name)[1]:
        for got, want in zip(model.execute(inputs), wanted):
            assert_close(got, want)
