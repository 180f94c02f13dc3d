"""Small models for the cache's tests, and ways to tell where a compilation came from."""

import os
import subprocess
import sys

import numpy as np
import onnx

import tenjit
from tenjit.compiler.cache import is_cached
from tests.support.onnx_tools import Builder, normal

X = normal(3, 16)
WEIGHTS = normal(16, 8)
#: Enough for the entry to be mapped rather than read.
LARGE = normal(16, 20_000)


def dense(weights=WEIGHTS):
    op = Builder()
    op.MatMul(op.input("x", "batch", 16), weights)
    return op.model()


def saved(path, weights=WEIGHTS, external=False):
    """The path of a `dense` model. External weights are in `weights.bin` beside it."""
    path.parent.mkdir(exist_ok=True)
    settings = {"location": "weights.bin", "size_threshold": 0} if external else {}
    onnx.save(dense(weights), path, save_as_external_data=external, **settings)
    return path


def assert_multiplies(model, weights=WEIGHTS):
    np.testing.assert_allclose(model(X), X @ weights, rtol=1e-5, atol=1e-5)


def hits(source, weights=WEIGHTS, **options):
    """Whether a `dense` model comes from the cache. Either way, it must be right."""
    model = tenjit.compile(source, **options)
    assert_multiplies(model, weights)
    return is_cached(model)


def overwrite(path, content):
    """Change a file in place, and set its modification time back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def python(program, *arguments, **how):
    """Start a process, whose output is piped unless `how` says otherwise."""
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | how
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], **how)


def output_of(process):
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    return out.strip()
