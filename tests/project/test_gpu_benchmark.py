"""`python -m benchmarks.gpu`, at toy sizes through the stand-in driver."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks import gpu, gpu_cases, gpu_races
from tests import emulate

pytestmark = pytest.mark.usefixtures("emulator")


def benchmark(*arguments, **knobs):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", *arguments]
    variables = emulate.environment(**knobs)
    variables.pop("PYTEST_XDIST_WORKER", None)  # Or the pytest that it starts takes itself for one.
    return subprocess.run(command, cwd=gpu.ROOT, env=variables, capture_output=True, text=True)


def test_the_crossover_is_measured(tmp_path):
    result = benchmark("--output", tmp_path / "gpu.json", "--only", "crossover")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert any("gpu_wins_from_rows" in row for row in rows)
    assert {row["engine"] for row in rows if row.get("seconds", 0) > 0} == {"cpu", "cuda", "auto"}


@pytest.mark.slow
def test_our_side_is_measured_and_missing_peers_are_named(tmp_path):
    sections = [f"--only={section}" for section in gpu.Section if section != "decoding"]
    result = benchmark("--output", tmp_path / "gpu.json", *sections)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert report["gpu"] == "Emulated sm_80"
    rows = report["rows"]
    assert any("1 passed" in row.get("output", "") for row in rows)
    assert any("gpu_wins_from_rows" in row for row in rows)
    timed = {row["engine"] for row in rows if row.get("seconds", 0) > 0}
    missing = {row["engine"] for row in rows if "sees no GPU" in row.get("unavailable", "")}
    assert (timed, missing) == ({"tenjit", "cpu", "cuda", "auto"}, {"eager", "torch.compile"})


@pytest.mark.slow
def test_decoding_is_measured(tmp_path):
    result = benchmark("--output", tmp_path / "gpu.json", "--only", "decoding")
    assert result.returncode == 0 and "tokens/s" in result.stdout, result.stdout + result.stderr
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert [row["tokens"] for row in rows if row.get("seconds", 0) > 0] == [5, 1, 1] * 2


def test_it_stops_on_time(tmp_path):
    result = benchmark("--output", tmp_path / "gpu.json", "--only", "models", "--seconds", "0.1")
    assert (result.returncode, result.stderr) == (1, "something failed in: models\n")
    assert "stopped after" in json.loads((tmp_path / "gpu.json").read_text())["rows"][0]["failed"]


FAILS_AND_HANGS = """
import time
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_hangs(): time.sleep(600)
"""


def test_a_run_that_is_cut_short_keeps_its_tracebacks(tmp_path, monkeypatch):
    def until_it_hangs(command, seconds, lines=gpu.output_lines):
        for line in lines([*command, "-p", "tests.conftest"], seconds):
            yield line
            if "test_hangs" in line:
                raise subprocess.SubprocessError("stopped")

    (path := tmp_path / "test_three.py").write_text(FAILS_AND_HANGS)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # The inner run has its own.
    monkeypatch.setattr(gpu, "output_lines", until_it_hangs)
    rows = gpu.run_tests([str(path)], 60, tiny=True, sanitize=False)
    passed, failed, stopped = (row for row in rows if "output" not in row)
    assert passed["outcome"] == "passed" and "assert 1 + 1 == 3" in failed["failed"]
    assert [case.split("::")[-1] for case in stopped["running"]] == ["test_hangs"]


def test_it_needs_a_gpu():
    assert "finds no GPU" in benchmark(devices=0).stderr


@pytest.mark.parametrize("results", [[1.001], [np.nan], [1] * 9 + [0]])
def test_a_wrong_result_gets_no_time(results):
    run = map(np.float32, results).__next__
    trial = gpu_cases.Trial({}, run, np.ones(()), gpu_cases.TOLERANCES["float32"])
    # The benchmark turns gradients off for its whole process.
    with torch.enable_grad(), pytest.raises(ArithmeticError, match="off by"):
        gpu_races.measure(trial, tiny=True)


def test_the_crossover_is_where_the_gpu_stays_ahead():
    def crossover(*gpu_times):
        return gpu_races.gpu_wins_from(
            {"rows": size, "engine": engine, "seconds": seconds}
            for size, gpu_time in enumerate(gpu_times, 1)
            for engine, seconds in [("cpu", 2), ("cuda", gpu_time)]
        )

    assert (crossover(1, 3, 1, 1), crossover(1, 3)) == (3, None)
