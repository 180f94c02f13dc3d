"""A sample of models that reaches every schedule, and ways to run their example programs."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import tenjit
from tenjit.compiler.pipeline import build
from tenjit.dialect import composites, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64
from tenjit.options import Options
from tenjit.runtime import link
from tenjit.runtime.model import Model
from tests.support.harness import math_ops, random, trace
from tests.support.onnx_tools import Builder


@dataclass
class Sample:
    function: object
    #: `(shape, dtype)` of each input.
    types: list
    #: The sizes of the symbols in each call. The last is large enough to wake the pool.
    calls: list

    def compile(self, target="host"):
        return Model(link(build(trace(self.function, *self.types), Options(target=target)), 2))

    def inputs(self):
        for sizes in self.calls:
            yield [
                random(*(sizes.get(n, n) for n in shape), dtype=dtype, seed=seed)
                for seed, (shape, dtype) in enumerate(self.types)
            ]


def products(x, y, i):
    w, whole = x.graph.constant(random(70, 83)), x.graph.constant(random(9, 21, dtype=np.int32))
    halves = fn.matmul(x.astype(FLOAT16), x.graph.constant(np.eye(70, 19, dtype=FLOAT16)))
    layer = fn.maximum(fn.matmul(x, w) + x.graph.constant(random(83)), 0)
    return [layer, fn.matmul(x, y), fn.matmul(i, whole), halves]


def images(x):
    def conv(filters, window, stride, groups):
        w, padding = random(filters, 12 // groups, window, window), (window // 2,) * 2
        op = ops.Conv((stride, stride), (1, 1), padding, padding, groups)
        return fn.conv(x, x.graph.constant(w), op)

    sliding = {"strides": (2, 2), "dilations": (1, 1), "pad_before": (1, 1), "pad_after": (1, 1)}
    pooled = fn.pool(x, ops.Pool(kind="max", window=(3, 3), **sliding))
    return [conv(19, 3, 1, 1), conv(16, 1, 2, 1), conv(12, 3, 1, 12), pooled]


def attention(q, k, v, bias):
    graph, bias = q.graph, bias.broadcast_to((*q.shape[:2], k.shape[1]))
    op = composites.Attention(0.3, -np.inf, False)
    return graph.emit(op, q, k, v, graph.constant(True), bias)


def rows(x):
    norms = [composites.Softmax((1,)), composites.LayerNorm((1,), 0.25)]
    reductions = [fn.reduce(x * x, "sum", (0,)), fn.reduce(x, "max", (0, 1))]
    others = [fn.arg_extreme(x, "min", 1), fn.scan(x, "max", 1)]
    return [*(x.graph.emit(op, x) for op in norms), *reductions, *others]


def math(*inputs):
    functions = math_ops()
    return [x.graph.emit(op, *[x, x][: len(op.operands)]) for op in functions for x in inputs]


def casts(*inputs):
    arithmetic = [x * x + x for x in inputs if x.dtype.kind in "iu"]
    singles = [x.astype(FLOAT32) for x in inputs]
    halves = [x.astype(half) for x in inputs[-2:] for half in (FLOAT16, BFLOAT16)]
    return [*arithmetic, *singles, *halves, inputs[-2].astype(np.dtype(np.int32)), inputs[-1] > 0]


def movement(x, i):
    taken = fn.take(x, i, 0)
    return [fn.concat([x, taken * 2], 0), x.transpose([1, 0]) + 1, x.slice(1, None, None, -2), x]


SAMPLES = {
    sample.function.__name__: sample
    for sample in [
        Sample(
            products,
            [(("m", 70), FLOAT32), ((70, "n"), FLOAT32), (("m", 9), np.int32)],
            [{"m": 0, "n": 2}, {"m": 1, "n": 5}, {"m": 151, "n": 67}],
        ),
        Sample(
            images,
            [(("n", 12, "h", "w"), FLOAT32)],
            [{"n": 1, "h": 3, "w": 4}, {"n": 2, "h": 19, "w": 23}],
        ),
        Sample(
            attention,
            [((2, n, 32), FLOAT32) for n in "mnn"] + [(("m", "n"), FLOAT32)],
            [{"m": 1, "n": 3}, {"m": 67, "n": 141}],
        ),
        Sample(rows, [(("m", "n"), FLOAT32)], [{"m": 1, "n": 1}, {"m": 301, "n": 397}]),
        Sample(math, [(("n",), FLOAT32), (("n",), FLOAT64)], [{"n": 1003}]),
        Sample(casts, [(("n",), dtype) for dtype in DTYPES], [{"n": 3}, {"n": 40001}]),
        Sample(
            movement,
            [(("m", "n"), FLOAT32), (("k",), np.int32)],
            [{"m": 9, "n": 1, "k": 0}, {"m": 231, "n": 277, "k": 77}],
        ),
    ]
}


@cache
def on_the_host(name):
    """A sample's model, and its calls with their results. The kernels' tests vouch for those."""
    model = SAMPLES[name].compile()
    return model, [(inputs, model.execute(inputs)) for inputs in SAMPLES[name].inputs()]


TABLE = np.arange(40, dtype=np.float32).reshape(10, 4) - 20


def lookup_proto(scale=1):
    """`TABLE[ids] * scale + x`, and the sums of its rows. It takes at most 6 of them."""
    op = Builder()
    ids, x = op.input("ids", "rows", dtype=np.int64), op.input("x", "rows", 4)
    positions = op.Slice(np.zeros((6, 4), np.float32), [0], op.Shape(ids))
    total = op.keep(op.Add(op.Add(op.Gather(TABLE * scale, ids), x), positions))
    op.ReduceSum(total, [1], keepdims=0)
    return op.model()


def lookup(scale=1, **options):
    return tenjit.compile(lookup_proto(scale), **options)


IDS, X = np.array([9, 0, -1]), random(3, 4)


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; .ci/run names its package")


@dataclass
class Example:
    """The example program of a library, built as its first comment says."""

    library: object
    compiler: str = "cc"

    def __post_init__(self):
        self.folder = self.library.parent
        sources = [f"./{self.library.stem}_main.c", f"./{self.library.name}"]
        flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,-rpath,$ORIGIN"]
        subprocess.run([self.compiler, *sources, *flags], cwd=self.folder, check=True)

    def call(self, *arguments, emulator=(), **variables):
        """Runs it in another folder, with an empty environment but for `variables`."""
        command = [*emulator, self.folder / "a.out", *arguments]
        command[0] = shutil.which(command[0])
        return subprocess.run(
            command, cwd=os.sep, env=variables, capture_output=True, text=True, timeout=120
        )

    def files(self, inputs, output_count):
        paths = [self.folder / f"{n}.npy" for n in range(len(inputs) + output_count)]
        for path, array in zip(paths, inputs):
            np.save(path, array)
        return paths

    def run(self, inputs, output_count, **how):
        paths = self.files(inputs, output_count)
        result = self.call(*paths, **how)
        assert (result.returncode, result.stderr) == (0, "")
        outputs = [np.load(path) for path in paths[len(inputs) :]]
        return [array.view(BFLOAT16) if array.dtype == "V2" else array for array in outputs]


def assert_same_bits(got, want):
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    assert [n for n, (x, y) in enumerate(zip(got, want)) if x.tobytes() != y.tobytes()] == []
