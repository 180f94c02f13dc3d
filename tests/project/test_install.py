"""tenjit as users get it: outside the checkout, with only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.export_tools import IDS, TABLE, X, lookup_proto
from tests.support.harness import assert_close

ROOT = Path(__file__).parents[2]
JOB = """
import importlib, importlib.util, pickle, pkgutil, sys
import numpy as np, tenjit

assert tenjit.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
for module in pkgutil.walk_packages(tenjit.__path__, "tenjit.", onerror=lambda name: None):
    if not {"torch", "__main__"} & set(module.name.split(".")):
        importlib.import_module(module.name)

feeds = dict(np.load("inputs.npz"))
model = tenjit.compile("net.onnx")
model.export("net.so")
double = tenjit.compile(lambda x: x * 2, feeds["x"])
assert ".entry" in tenjit.compile("net.onnx", device="cuda").ir("ptx")
np.savez(
    "from_python.npz",
    compiled=model(**feeds)[0],
    loaded=tenjit.load("net.so")(**feeds)[0],
    jitted=tenjit.jit(lambda x: x / 2)(pickle.loads(pickle.dumps(double))(model(**feeds)[0])),
)
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_in_a_fresh_environment(way, tmp_path):
    source, work, programs = tmp_path / "source", tmp_path / "work", tmp_path / "env" / "bin"
    work.mkdir()
    variables = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}

    def run(*command, cwd=work):
        subprocess.run(command, cwd=cwd, env=variables, check=True)

    # A copy, so that what is not committed yet counts, and the build leaves nothing behind.
    shutil.copytree(ROOT / "tenjit", source / "tenjit", ignore=shutil.ignore_patterns("*.pyc"))
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source)
    files = [p.relative_to(source) for p in (source / "tenjit").rglob("*") if p.is_file()]
    run(sys.executable, "-m", "venv", programs.parent)
    if way == "wheel":
        run(programs / "pip", "wheel", "--quiet", "--no-deps", source)
        (package,) = work.glob("tenjit-*-py3-none-any.whl")
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Copy"]:
            run("git", *author, *command, cwd=source)
        package = f"git+{source.as_uri()}"
    run(programs / "pip", "install", "--quiet", "--no-compile", package)
    shutil.rmtree(source)
    (installed,) = programs.parent.glob("lib/python*/site-packages")
    assert Path("tenjit/py.typed") in files
    assert [file for file in files if not (installed / file).exists()] == []

    onnx.save(lookup_proto(), work / "net.onnx")
    np.savez(work / "inputs.npz", ids=IDS, x=X)
    run(programs / "python", "-c", JOB)
    run(programs / "tenjit", "run", "net.onnx", "--input", "inputs.npz", "-o", "from_command.npz")
    results = [*np.load(work / "from_python.npz").values()]
    results.append(next(iter(np.load(work / "from_command.npz").values())))
    assert_close(np.array(results), [TABLE[IDS] + X] * 4)
    shutil.rmtree(programs.parent)  # pytest keeps its last few folders.
