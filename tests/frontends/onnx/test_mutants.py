"""Mutated files get an `Error`, or else compile and run."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = "averagepool conv gather gemm lstm pad reshape resize scan slice split topk"


def mutate(*arguments):
    command = [sys.executable, "-m", "tests.frontends.onnx.mutants", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return ast.literal_eval(done.stdout)


def test_mutants_of_a_few_ops():
    counts = mutate("400", "--every", "25", "--modules", *MODULES.split())
    assert min(counts["refused"], counts["imported"]) > 80 and counts["ran"] > 2


@pytest.mark.slow
def test_mutants_of_all_ops():
    counts = mutate("3000", "--every", "6")
    assert min(counts["refused"], counts["imported"]) > 600 and counts["ran"] > 100
