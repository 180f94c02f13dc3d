"""Every op of the dialect has a way to become code, on each target."""

import numpy as np
import pytest

import tenjit
from tenjit.codegen import cpu, elementwise
from tenjit.codegen.host import cuda
from tenjit.compiler.pipeline import pipeline_for
from tenjit.dialect import control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Iterative, Routine, Rowwise
from tenjit.dialect.groups import ANCHORS
from tenjit.dialect.quantized import Dequantize
from tenjit.dialect.scaled_rows import QuantizeRows
from tenjit.dialect.types import FLOAT32
from tests.support.harness import GPU, compile_graph, trace

X = np.int32([3, 0, 2, 1])
TABLE = np.arange(100, dtype=np.int32) ** 2
#: One block of 8-bit codes.
CODES = np.arange(32, dtype=np.uint8)[None] * 7


def counted(x):
    (length,) = control.bind_sizes(x.narrow(0, 0, 1), "negative")
    return fn.iota(x.graph, length)


def chosen(x):
    return control.branch(x.narrow(0, 0, 1) > 2, lambda: [x.narrow(0, 0, 2)], lambda: [x])[0]


def looked_up(x):
    return fn.take(x.graph.constant(TABLE), x, 0)


def dequantized(x):
    words = x.graph.constant(CODES.view(np.uint32)) + x.narrow(0, 1, 1).astype(np.dtype("u4"))
    scales, *absent = map(x.graph.constant, (np.float16([[0.5]]), *np.float32([1, 0, 1])))
    return x.graph.emit(Dequantize(8, 128), words, scales, *absent)


def squared(x):
    z = fn.from_parts(x.astype(FLOAT32), x.astype(FLOAT32) + 1)
    return fn.real(z * z) + fn.imag(z * z)


def slope(x):
    primal = x.graph.emit(ops.Primal(0), x.astype(FLOAT32))
    return x.graph.emit(ops.Gradient(), fn.reduce(primal * primal, "sum", [0]), primal)


#: The ops that a pass replaces, with a program that has each and its result for `X`.
REPLACED = {
    Dequantize: (dequantized, (CODES - 128.0) / 2),
    **dict.fromkeys([ops.Complex, ops.Real, ops.Imag], (squared, 2 * X * X - 1)),
    **dict.fromkeys([ops.Primal, ops.Gradient], (slope, 2 * X)),
}
#: For each op that no table lowers: a program that has it, and the result for `X`.
PROGRAMS = {
    ops.Cast: (lambda x: x.astype(FLOAT32), np.float32(X)),
    ops.Bitcast: (
        lambda x: x.graph.emit(ops.Bitcast(FLOAT32), -x - 2**24),
        (-X - 2**24).view("f4"),
    ),
    ops.Constant: (lambda x: x + 5, X + 5),
    ops.Weight: (looked_up, TABLE[X]),
    ops.Gather: (looked_up, TABLE[X]),
    ops.CheckIndex: (lambda x: looked_up(x - 2), TABLE[X - 2]),
    ops.Iota: (lambda x: fn.iota(x.graph, x.size), np.arange(4)),
    ops.Sizes: (lambda x: fn.sizes(x.graph, [x.size, x.size * 3]), [4, 12]),
    ops.View: (lambda x: x.slice(0, None, None, -1), X[::-1]),
    ops.Update: (
        lambda x: fn.update(x, lambda t: t.narrow(0, 1, 1), x.narrow(0, 0, 1)),
        [3, 3, 2, 1],
    ),
    ops.Require: (lambda x: x.with_shape([3], "needs three"), tenjit.InputError),
    ops.Bind: (counted, np.arange(3)),
    ops.Holds: (chosen, X[:2]),
    ops.Rebind: (chosen, X[:2]),
    ops.Seed: (lambda x: control.seed(x.graph, counted=True), 1),
    **REPLACED,
}


@pytest.mark.parametrize("schedules", [cpu.SCHEDULES, cuda.SCHEDULES], ids=["cpu", "cuda"])
@pytest.mark.parametrize("op", ops.OPS.values(), ids=list(ops.OPS))
def test_each_op_has_exactly_one_lowering(op, schedules):
    if op is QuantizeRows and schedules is cuda.SCHEDULES:
        # It is no op of a source: only a pass makes it, which a GPU's pipeline must not have.
        assert "quantize-products" not in [step.name for step in pipeline_for(GPU)]
        return
    on_gpu = schedules is cuda.SCHEDULES and issubclass(op, Routine | ops.Fft)
    expanded = on_gpu or issubclass(op, Rowwise | Iterative)
    ways = [op in elementwise.BODIES, op in schedules, expanded, op in PROGRAMS]
    assert sum(ways) == 1
    assert (op in schedules or on_gpu) == (op in ANCHORS)


@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("op", PROGRAMS, ids=lambda op: op.__name__)
def test_an_op_outside_the_tables_compiles_and_runs(op, target):
    program, want = PROGRAMS[op]
    graph = trace(program, (["n"], np.int32))
    before = str(graph)
    model = compile_graph(graph, target)
    (name,) = (name for name, each in ops.OPS.items() if each is op)
    assert f'{name}"' in (before if op in REPLACED else str(graph))
    if want is tenjit.InputError:
        with pytest.raises(want, match="needs three"):
            model(X)
    else:
        np.testing.assert_array_equal(model(X), want)
