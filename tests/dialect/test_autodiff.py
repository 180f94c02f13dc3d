"""Each op's derivative against central differences in float64, to the second order."""

import numpy as np
import pytest

from tenjit.dialect import adjoints, control, fourier, indexing, ops, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import (
    Attention,
    Composite,
    Gelu,
    LayerNorm,
    LogSoftmax,
    RmsNorm,
    ScaleBias,
    Softmax,
)
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import FLOAT16, FLOAT64, INT64
from tenjit.dialect.verifier import verify
from tenjit.errors import UnsupportedError
from tenjit.passes.differentiate import Differentiate
from tests.support.harness import GPU, assert_close, compile_graph, random, trace

SHAPE, STEP = (6, 8), 1e-6
ROWS = np.array([4, 0, 4, 2, 4])


def emit(op, *operands):
    return operands[0].graph.emit(op, *operands)


def view(shape, index):
    return lambda x: x.view(shape, index(*indexing.identity(shape)))


def scatter(kind):
    def function(x):
        updates = fn.tanh(x.narrow(0, 1, len(ROWS)) * 3)
        return emit(ops.Scatter(kind), x, x.graph.constant(ROWS), updates)

    return function


def image(x):
    return x.reshape((1, 3, 4, 4))


def conv(groups, filters, *sliding):
    shape = (2, 2, 4 // groups, filters)
    return lambda x: emit(
        ops.Conv(*sliding, groups),
        image(x),
        x.reshape((48,)).narrow(0, 0, int(np.prod(shape))).reshape(shape),
    )


def attention(x):
    q, k, v = (x.narrow(1, start, 3) for start in (0, 2, 5))
    scores = x.narrow(1, 1, x.shape[0])
    keep = fn.positions(scores, 1) <= fn.positions(scores, 0)
    return emit(Attention(0.7, -np.inf, False), q, k, v, keep, scores)


def as_complex(x):
    return fn.from_parts(x.narrow(1, 0, 4), x.narrow(1, 4, 4))


def branch(x):
    def side(sign):
        return control.branch(
            fn.reduce(x, "sum", [0, 1]) * sign > 0,
            lambda: [fn.tanh(x) * x, x.narrow(0, 0, 2)],
            lambda: [x, fn.exp(x.narrow(0, 1, 3))],
        )

    return [*side(1), *side(-1)]


def recurrence(x):
    def step(_, carries):
        h, unrelated = carries
        return control.Iteration([fn.tanh(h * x), unrelated + 1], [h.narrow(0, 0, 1)])

    carries, stacked = control.loop(step, [x, x.graph.constant(0, INT64)], count=x.shape[0])
    return [carries[0], *stacked]


def substitution(x):
    """A triangular nest that updates elements in place."""

    def row(i, carries):
        def term(j, inner):
            (a,) = inner
            value = a.view((), (i, 0)) - x.view((), (i, j + 1)) * a.view((), (j, 0))
            return [fn.update_at(a, (i, 0), value)]

        return control.for_range(x.graph, (0, i, 1), term, carries)

    return control.for_range(x.graph, (0, x.shape[0], 1), row, [x * 0.5])


def until_small(x):
    def step(carries):
        (y,) = carries
        return control.branch(
            y.view((), (0, 0)) > 0, lambda: [fn.tanh(y) * 0.7], lambda: [y * x * 0.2]
        )

    return control.while_loop(lambda y: fn.reduce(abs(y[0]), "max", [0, 1]) > 0.05, step, [x])


def swapped(x):
    """A carry that becomes active only in the second iteration."""
    start = [x, *[fn.full(x.graph, x.shape, 1, x.dtype)] * 2]
    return control.for_range(x.graph, (0, 4, 1), lambda _, c: [c[2] * c[0], c[0], c[1]], start)


def within(op):
    """`op` on (0, 1), or above 1 for `acosh`."""
    return lambda x: emit(op(), fn.sigmoid(x) + (op is ops.Acosh))


ELEMENTWISE = [op for op in ops.OPS.values() if issubclass(op, ops.Elementwise)]
UNARY = [op for op in ELEMENTWISE if issubclass(op, ops.Math | ops.Neg | ops.Abs | ops.Copy)]
UNARY = [op for op in UNARY if len(op.operands) == 1 and op is not Gelu]
BINARY = [ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Rem, ops.Max, ops.Min, ops.Pow, ops.Atan2]
KINDS = "sum", "prod", "max", "min"

#: The functions of any number of rows.
FLEXIBLE = {
    **{op.name: within(op) for op in UNARY},
    **{op.name: lambda x, op=op: emit(op(), abs(x) + 0.3, fn.tanh(x * 2)) for op in BINARY},
    "scalar operand": lambda x: x * fn.reduce(x, "sum", [0, 1]),
    "select": lambda x: fn.where(x > 0, fn.sqrt(x) * fn.log(x), x * x),
    "two selects": lambda x: [fn.where(x > n, y, 0) for y in [fn.sqrt(x)] for n in (0, 1)],
    "steps": lambda x: fn.floor(x * 3) * x + x.astype(INT64).astype(FLOAT64),
    "scale_bias": lambda x: emit(ScaleBias(3, 1), x),
    "gelu": lambda x: [emit(Gelu(approximate), x) for approximate in (False, True)],
    "softmax": lambda x: [emit(Softmax((1,)), x), emit(LogSoftmax((0, 1)), x)],
    "norms": lambda x: [emit(RmsNorm((1,), 0.1), x), emit(LayerNorm((0,), 0.1), x)],
    **{f"reduce {k}": lambda x, k=k: [fn.reduce(x, k, a) for a in ([0], [0, 1])] for k in KINDS},
    **{f"scan {k}": lambda x, k=k: [fn.scan(x, k, a) for a in (0, 1)] for k in KINDS},
    "product with a zero": lambda x: fn.reduce(
        x - random(*SHAPE, dtype=FLOAT64)[1, 2], "prod", [1]
    ),
    "sort": lambda x: [sorting.sort(x, 0), sorting.top_k(x, 3, 1)[0]],
    "partition": lambda x: sorting.partition(x, x.graph.constant([3]), 1),
    "compress": lambda x: sorting.compress(x, x.narrow(1, 0, 1).squeeze(1) > 0, 0),
    "concat": lambda x: fn.concat([x, x * x, x.narrow(1, 1, 2)], 1),
    "matmul": lambda x: fn.matmul(x.reshape((-1, 2, 4)), x.narrow(0, 0, 4)),
    "batched matmul": lambda x: fn.matmul(x.reshape((-1, 2, 4)), x.reshape((-1, 4, 2))),
    "gather": lambda x: [fn.take(x, x.graph.constant(ROWS[None]), axis) for axis in (0, 1)],
    **{f"scatter {kind}": scatter(kind) for kind in ("set", *KINDS)},
    "update": lambda x: fn.update(x, lambda t: t.narrow(1, 1, 3, 2), fn.exp(x.narrow(1, 0, 3))),
    "transpose": lambda x: x.transpose([1, 0]).reshape((-1, 4)),
    "broadcast": lambda x: x.unsqueeze(1).broadcast_to((x.shape[0], 3, 8)),
    "slices": lambda x: [x.slice(0, 1, -1).slice(1, 1, None), x.slice(0, None, None, -2)],
    "reshaped slice": lambda x: x.reshape((-1,)).narrow(0, 3, 36).reshape((4, 9)),
    "reversed": lambda x: x.narrow(1, 6, 6, -1),
    "diagonal": view((5,), lambda i: (i, i + 2)),
    "windows": view((4, 6, 3, 3), lambda i, j, a, b: (i + a, j + b)),
    "strided windows": view((5, 3, 3), lambda i, j, b: (i, 2 * j + b)),
    "repeat and tile": view((10, 24), lambda i, j: (i // 2, j % 8)),
    "roll": view((5, 8), lambda i, j: (i, (j + 3) % 8)),
    "uneven": view((7,), lambda i: (i * 3 // 8, i * 3 % 8)),
    "complex": lambda x: [abs(z := as_complex(x)), fn.as_pairs(fn.exp(z) / (z + fn.conj(z * z)))],
    "real to complex": lambda x: fn.as_pairs(fn.sqrt(x.astype(np.dtype(complex)) * (1 + 2j))),
    **{
        f"{kind} of {n}": lambda x, kind=kind, n=n: fn.each_part(
            fn.tanh, fourier.transform(x if kind == "rfft" else as_complex(x), kind, 1, n, 0.5)
        )
        for kind in ("fft", "ifft", "rfft", "irfft")
        for n in (5, 6)
    },
    "branch": branch,
    "recurrence": recurrence,
    "substitution": substitution,
    "until small": until_small,
    "swapped": swapped,
}
FUNCTIONS = FLEXIBLE | {
    "attention": attention,
    "conv": conv(1, 3, (1, 1), (1, 1), (1, 0), (1, 1)),
    "strided conv": conv(2, 4, (2, 1), (1, 2), (0, 2), (1, 0)),
    **{
        f"pool {kind}": lambda x, kind=kind: emit(
            ops.Pool(kind, (1, 2), (1, 1), (1, 0), (0, 1), (2, 3)), image(x)
        )
        for kind in KINDS
    },
}


def scalar(results):
    """A sum in which each element has a weight of its own."""
    total = 0
    for y in results if isinstance(results, list) else [results]:
        for part in (fn.real(y), fn.imag(y) * 0.7):
            weights = emit(ops.Sin(), fn.iota(y.graph, y.size).astype(part.dtype) + 1)
            total += fn.reduce(part.reshape((y.size,)) * weights, "sum", [0])
    return total


def gradient(function, number):
    def traced(x):
        primal = emit(ops.Primal(number), x)
        return emit(ops.Gradient(), scalar(function(primal)), primal)

    return traced


def differentiated(function, rows, dtype=FLOAT64):
    graph = trace(function, ([rows, SHAPE[1]], dtype))
    Differentiate().run(graph)
    verify(graph)
    return graph


def assert_matches_differences(function, rows=SHAPE[0]):
    values = differentiated(lambda x: scalar(function(x)), rows)
    x, direction = (random(*SHAPE, dtype=FLOAT64, seed=seed) for seed in (0, 1))
    (got,) = interpret(differentiated(gradient(function, 0), rows), [x])
    (above,), (below,) = (interpret(values, [x + step * direction]) for step in (STEP, -STEP))
    assert np.vdot(got, direction) == pytest.approx((above - below) / (2 * STEP), 1e-6, 1e-7)
    return got


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_derivatives(name):
    assert assert_matches_differences(FUNCTIONS[name]).any()


@pytest.mark.parametrize("name", FLEXIBLE)
def test_symbolic_sizes(name):
    assert assert_matches_differences(FLEXIBLE[name], "n").any()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name):
    assert assert_matches_differences(gradient(lambda x: FUNCTIONS[name](fn.tanh(x) * 2), 1)).any()


COMPILED = ["substitution", "until small", "windows", "scatter max", "rfft of 6"]


@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in COMPILED)) for n in FUNCTIONS]
)
def test_compiled(name, target):
    function, x = gradient(FUNCTIONS[name], 0), random(*SHAPE, dtype=FLOAT64)
    (want,) = interpret(differentiated(function, SHAPE[0]), [x])
    assert_close(compile_graph(trace(function, (SHAPE, FLOAT64)), target)(x), want, 1e-12)


@pytest.mark.parametrize("op", ops.OPS.values(), ids=list(ops.OPS))
def test_each_op_has_a_derivative_or_says_that_it_has_none(op):
    rules = adjoints.DERIVATIVES.get(op, op.derivatives)
    expands = issubclass(op, Composite)
    if rules is None:
        assert expands or op is ops.Rebind  # A branch looks through that, and a loop refuses it.
    else:
        assert len(rules) in (0, len(op.operands))


def test_a_composite_of_halves_is_differentiated_in_float32():
    function, x = gradient(FLEXIBLE["norms"], 0), random(*SHAPE, dtype=FLOAT16) * 300
    (want,) = interpret(differentiated(function, SHAPE[0]), [x.astype(FLOAT64)])
    assert_close(interpret(differentiated(function, SHAPE[0], FLOAT16), [x])[0], want, 0.005)


def test_a_linear_loop_keeps_no_tape():
    def function(x):
        return control.for_range(x.graph, (0, 1000, 1), lambda _, c: [c[0] * 0.999 + x], [x])

    assert "1000x" not in str(differentiated(gradient(function, 0), 6))
    assert "6x6x8" in str(differentiated(gradient(recurrence, 0), 6))


def through_bits(x):
    return emit(ops.Bitcast(FLOAT64), emit(ops.Bitcast(INT64), x) ^ 1)


def growing(x):
    return control.for_range(x.graph, (0, 3, 1), lambda _, c: [fn.concat([c[0], x], 0)], [x])


@pytest.mark.parametrize("function, message", [(through_bits, "bitcast"), (growing, "shapes")])
def test_what_has_no_derivative_is_refused(function, message):
    with pytest.raises(UnsupportedError, match=f"{message} has no derivative"):
        differentiated(gradient(function, 0), 6)
