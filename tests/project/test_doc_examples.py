"""Runs the examples of README.md and docs/.

A page's `python` and `sh` blocks run in order as one script, in a folder of their own. A Python
block that quotes the package is not run. Nor is a command that works on the checkout, but it must
name a target or a file that exists. `<!-- not run: WHY -->` before a block leaves it out.
"""

import importlib.util
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import snapshot_download

from tests.support.llm_tools import Type, write_gguf
from tests.support.onnx_tools import Builder, normal

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"(<!-- not run: .+? -->\s*)?^```(python|sh)\n(.*?)^```", re.M | re.S)
_ON_THE_CHECKOUT = re.compile(
    r"(pip|make|pytest|lit|python examples|python -m (benchmarks|tests|tools))\b"
)
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: What an example may use without making it, besides model.onnx, x.npy and model-q4_0.gguf.
_GIVEN = """
import subprocess, numpy as np, tenjit
x, w = np.load("x.npy"), np.ones((16, 8), np.float32)
"""
_GIVEN_ON_A_GPU = """
from tests.support.cuda_tools import WithInterface, client
(context := client.context()).__enter__()
x_on_gpu = WithInterface(x)
"""


@cache
def _source():
    return "".join(path.read_text() for path in (ROOT / "tenjit").rglob("*.py"))


def _blocks(page):
    return [
        (kind, text) for left_out, kind, text in _BLOCK.findall(page.read_text()) if not left_out
    ]


def _assert_exists(command):
    match command.partition("#")[0].split():
        case ["make", target, *_]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M), command
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module), command
        case ["python", script, *_]:
            assert (ROOT / script).exists(), command


def _steps(page):
    for kind, text in _blocks(page):
        if kind == "python":
            yield from [] if text in _source() else [text]
            continue
        lines = text.replace("\\\n", "").splitlines()
        for command in filter(_ON_THE_CHECKOUT.match, lines):
            _assert_exists(command)
        if script := "\n".join(line for line in lines if not _ON_THE_CHECKOUT.match(line)):
            command = ["bash", "-euo", "pipefail", "-c", script]
            yield f"subprocess.run({command!r}, check=True)"


def _case(page):
    """Each process compiles afresh, so only the pages that start no second one are quick."""
    text = "".join(text for _, text in _blocks(page))
    slow = re.search(r"hf://|torch|llm|cuda|^tenjit ", text, re.M)
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if slow else [])


_PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if _blocks(page)]


@pytest.mark.parametrize("page", list(map(_case, _PAGES)))
def test_the_examples_work(page, tmp_path):
    if script := "\n".join(_steps(page)):
        _run(script, tmp_path)


def _run(script, folder):
    op = Builder()
    op.Relu(op.MatMul(op.input("x", "rows", 16), normal(16, 8)))
    op.graph.node[-1].output[0] = "y"
    onnx.save(op.model(), folder / "model.onnx")
    np.save(folder / "x.npy", normal(3, 16))
    if "model-q4_0.gguf" in script:
        chat_model = snapshot_download(_CHAT_MODEL, allow_patterns=["*.json", "*.safetensors"])
        write_gguf(chat_model, folder / "model-q4_0.gguf", Type.Q4_0)
    given = _GIVEN + _GIVEN_ON_A_GPU * ("x_on_gpu" in script)
    (folder / "example.py").write_text(given + script)

    paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT}
    env = os.environ | {k: f"{v}{os.pathsep}{os.environ.get(k, '')}" for k, v in paths.items()}
    command = [sys.executable, "example.py"]
    subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, check=True)
