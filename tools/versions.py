"""Runs a sample of the tests with the lowest or the newest versions that pyproject.toml allows."""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: Between them, these use every dependency.
SAMPLE = """
    cli/test_cli cli/test_user_files cli/test_files compiler/test_hub compiler/test_cache
    compiler/test_progress runtime/test_pickling jit/test_jit frontends/numpy/test_functions
    frontends/numpy/test_library frontends/numpy/test_ufuncs frontends/onnx/test_recurrent
    frontends/onnx/test_faults llm/test_faults llm/test_answers llm/test_text
"""
TORCH_SAMPLE = "jit/test_torch_backend jit/test_torch_jit frontends/torch/test_ops"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("end", choices=["lowest", "newest"])
    parser.add_argument("--torch", action="store_true", help="with the extra: several gigabytes")
    arguments = parser.parse_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["torch"] * arguments.torch
    if arguments.end == "lowest":
        wanted = [requirement.replace(">=", "==") for requirement in wanted]
    names = SAMPLE.split() + TORCH_SAMPLE.split() * arguments.torch
    tests = [f"tests/{name}.py" for name in names]
    left_out = ["cuda", "auto", "transformers"] + ["pt2"] * (not arguments.torch)
    choice = ["-m", "not slow", "-k", f"not ({' or '.join(left_out)})"]
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "bin", "python")
        for command in (
            [sys.executable, "-m", "venv", folder],
            [python, "-m", "pip", "install", "--quiet", *wanted, "pytest", "onnxruntime", "scipy"],
            [python, "-m", "pip", "install", "--quiet", "--no-deps", "--editable", ROOT],
            [python, "-m", "pytest", "-q", *choice, *tests],
        ):
            if status := subprocess.call(command, cwd=ROOT):
                return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
