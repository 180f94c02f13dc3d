"""Every element-wise op on every element type, against NumPy."""

import ctypes

import numpy as np
import pytest

from tenjit.codegen import builder, elementwise, native
from tenjit.codegen.elementwise import BODIES, lower
from tenjit.compiler.pipeline import build
from tenjit.dialect import composites, ops
from tenjit.dialect.graph import Graph
from tenjit.dialect.interpreter import evaluate
from tenjit.dialect.types import (
    BFLOAT16,
    BOOL,
    DTYPES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INTEGERS,
    NUMBERS,
    TensorType,
)
from tenjit.options import Options
from tenjit.runtime import link
from tenjit.runtime.linked import load_object
from tenjit.target import find_target
from tests.support.harness import math_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

#: The second has neither an FMA nor conversions for float16.
CPUS = ("host", "x86-64")
TARGETS = (*CPUS, "cuda")
UINT16 = np.dtype(np.uint16)


def execute(graph, arrays, target):
    options = Options(device="cuda") if target == "cuda" else Options(target=target)
    return link(build(graph, options), 1).execute(arrays)


def run_each(cases, target):
    """The result of each `(op, arrays)`, all from one compiled graph."""
    graph, inputs, outputs = Graph(), {}, {}
    for op, arrays in cases:
        for array in arrays:
            if id(array) not in inputs:
                type = TensorType(array.shape, array.dtype)
                inputs[id(array)] = graph.add_input(f"x{len(inputs)}", type), array
        outputs[f"y{len(outputs)}"] = graph.emit(op, *(inputs[id(array)][0] for array in arrays))
    graph.set_outputs(outputs)
    return execute(graph, [array for _, array in inputs.values()], target)


def run_body(body, arrays, dtype, lanes, target):
    """`body` of values, without a schedule, so that the test chooses the number of lanes."""
    target, program, count = find_target(target), builder.Program(), -(-len(arrays[0]) // lanes)
    buffers = [*(np.resize(a, count * lanes) for a in arrays), np.empty(count * lanes, dtype)]

    def kernel(*pointers):
        with builder.loop(0, count) as step:
            *sources, result = (pointer + step.index * lanes for pointer in pointers)
            loaded = zip(sources, arrays)
            values = [elementwise.from_storage(p.load(lanes), a.dtype, target) for p, a in loaded]
            result.store(elementwise.to_storage(body(*values), dtype, target))

    program.define(
        "f", [elementwise.storage_dtype(b.dtype) for b in buffers], kernel, exported=True
    )
    code = native.to_object(native.to_llvm_ir(program), target)
    assert b"__trunc" not in code and b"__extend" not in code, "needs the compiler's own library"
    library = load_object(code, ["f"])
    ctypes.CFUNCTYPE(None)(library["f"])(*(ctypes.c_void_p(b.ctypes.data) for b in buffers))
    return buffers[-1][: len(arrays[0])]


def assert_same(got, want, label, zero_signs=True):
    """Equal bits, except that any NaN will do for a NaN."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), label
    bits = f"u{got.itemsize}"
    same = (got.view(bits) == want.view(bits)) | ((got != got) & (want != want))
    same |= (got == want) & (not zero_signs)
    assert same.all(), (label, np.flatnonzero(~same)[:5], got[~same][:5], want[~same][:5])


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 100, -1, -2, -7, info.bits - 1, info.bits, info.bits + 1]
        values += [info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max]
        return np.array([value for value in values if value >= info.min], dtype)
    infinity = np.array(np.inf, dtype).view(f"u{dtype.itemsize}")
    extremes = np.array([1, infinity - 1], infinity.dtype).view(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 127.9, 255.5, 6e4, 2**23 + 1, 3e9, 1e19, np.inf, np.nan]
    sizes = np.concatenate([np.array(sizes).astype(dtype), extremes])
    return np.concatenate([sizes, -sizes])


def grid(dtype):
    """Every pair of edge values, and enough more to end in a part of a vector."""
    values = edge_values(dtype)
    return [np.resize(axis, axis.size + 67) for axis in np.meshgrid(values, values)]


@pytest.mark.crossed
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_simple_ops_and_casts(dtype, target):
    x, y = grid(dtype)
    simple = [cls for cls in BODIES if not issubclass(cls, ops.Math | composites.Composite)]
    cases = [
        (cls(), [x, y][: len(cls.operands)])
        for cls in simple
        if dtype in cls.accepts and cls is not ops.Select
    ]
    cases += [(ops.Select(), [np.arange(len(x)) % 3 == 0, x, y])]
    cases += [(ops.Cast(other), [x]) for other in DTYPES]
    if dtype != BOOL:
        cases += [(ops.Bitcast(other), [x]) for other in NUMBERS if other.itemsize == x.itemsize]
    for (op, arrays), got in zip(cases, run_each(cases, target)):
        want = evaluate(op, *arrays)
        if isinstance(op, ops.Cast) and dtype in FLOATS and op.dtype in INTEGERS:
            info, whole = np.iinfo(op.dtype), np.trunc(x.astype(FLOAT64))
            in_range = (whole >= info.min) & (whole < info.max + 1)
            got, want = got[in_range], want[in_range]
        assert_same(got, want, op, zero_signs=not isinstance(op, ops.Max | ops.Min))


@pytest.mark.parametrize("target", ["host", "cuda"])
def test_a_bitcast_of_bfloat16_keeps_every_bit(target):
    bits = np.arange(1 << 16).astype(np.int16)
    (got,) = run_each([(ops.Bitcast(bits.dtype), [bits.view(BFLOAT16)])], target)
    np.testing.assert_array_equal(got, bits)


@pytest.mark.crossed
@pytest.mark.parametrize("target", ["host", "cuda"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_scale_bias(dtype, target):
    x, _ = grid(dtype)
    # These products are exact, so that an FMA changes nothing.
    coefficients = [(s, b) for s in (1.0, -1.0, 0.0, -2.0) for b in (0.0, -0.0, 3.0)]
    cases = [(composites.ScaleBias(*pair), [x]) for pair in coefficients]
    for (op, _), got in zip(cases, run_each(cases, target)):
        assert_same(got, evaluate(op, x), op)


@pytest.mark.parametrize("target", ["host", "cuda"])
def test_max_and_min_with_a_constant_keep_nan(target):
    x, graph = edge_values(FLOAT32), Graph()
    tensor = graph.add_input("x", TensorType(x.shape, x.dtype))
    cases = [(op, c, way) for op in (ops.Max(), ops.Min()) for c in (1, np.nan) for way in (1, -1)]
    results = [graph.emit(op, *[tensor, graph.constant(c, FLOAT32)][::way]) for op, c, way in cases]
    graph.set_outputs({f"y{n}": result for n, result in enumerate(results)})
    for (op, c, _), got in zip(cases, execute(graph, [x], target)):
        assert_same(got, evaluate(op, x, np.array(c, FLOAT32)), (op, c))


@pytest.mark.crossed
@pytest.mark.parametrize("target", ["host", "cuda"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_math_on_halves_is_float32_rounded(dtype, target):
    halves = grid(dtype)
    singles = [array.astype(FLOAT32) for array in halves]
    functions = math_ops()
    cases = [(op, arrays[: len(op.operands)]) for op in functions for arrays in (halves, singles)]
    results = run_each(cases, target)
    for op, half, single in zip(functions, results[::2], results[1::2]):
        assert_same(half, single.astype(dtype), op)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_widens_and_every_tie_rounds_to_even(dtype, target):
    halves = np.arange(1 << 16, dtype=UINT16).view(dtype)
    # Each finite half with the next one away from 0. Past the largest stands a power of two.
    below = halves[np.isfinite(halves.astype(FLOAT32))]
    above = (below.view(UINT16) + 1).view(dtype)
    low, high = below.astype(FLOAT64), above.astype(FLOAT64)
    high = np.where(np.isinf(high), np.ldexp(np.sign(low), np.frexp(low)[1]), high)
    even = np.where(below.view(UINT16) % 2 == 0, below, above)

    cases = [(ops.Cast(FLOAT32), [halves])]
    for wide in (FLOAT32, FLOAT64):
        tie = ((low + high) / 2).astype(wide)
        nearby = [np.nextafter(tie, 0), tie, np.nextafter(tie, 2 * tie), halves.astype(wide)]
        cases.append((ops.Cast(dtype), [np.concatenate(nearby)]))
    widened, *narrowed = run_each(cases, target)
    assert_same(widened, halves.astype(FLOAT32), "widened")
    for got in narrowed:
        assert_same(got, np.concatenate([below, even, above, halves]), "narrowed")


@pytest.mark.parametrize("target", ["host", "cuda"])
def test_any_nonzero_byte_is_true(target):
    flags = np.arange(256, dtype=np.uint8).view(BOOL)
    cases = [(ops.Cast(FLOAT32), [flags]), (ops.And(), [flags, flags[::-1].copy()])]
    numbers, both = run_each(cases, target)
    assert numbers.tolist() == [0] + [1] * 255
    assert both.view(np.uint8).tolist() == [0] + [1] * 254 + [0]


@pytest.mark.parametrize("target", CPUS)
def test_casts_do_not_depend_on_lanes_even_out_of_range(target):
    for x in map(edge_values, (FLOAT32, FLOAT64)):
        for dtype in (*INTEGERS, *HALVES):

            def body(value, dtype=dtype):
                return lower(ops.Cast(dtype), [value], [value.dtype], dtype, find_target(target))

            scalar, vector = (run_body(body, [x], dtype, lanes, target) for lanes in (1, 16))
            assert_same(vector, scalar, (x.dtype, dtype))
