"""Large models compile with work in proportion, and those past a limit are refused."""

import functools
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenjit
from tenjit import limits
from tenjit.codegen.host.cpu import CpuHost
from tenjit.compiler.pipeline import pipeline_for, run_passes
from tenjit.dialect import dims, ops
from tenjit.dialect.interpreter import interpret
from tenjit.errors import UnsupportedError
from tenjit.frontends.onnx import import_onnx
from tenjit.passes.fold_constants import FoldConstants
from tenjit.target import find_target
from tests.frontends.onnx.test_import import FUNCTION, X, parse, run
from tests.support.onnx_tools import Builder, normal

END = 1 << 62


def test_the_docs_give_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    for name in filter(str.isupper, vars(limits)):
        assert f"| {getattr(limits, name):,} |" in page, name


# Past a limit


def calling(levels, calls):
    """Each function calls the one before it `calls` times."""
    functions = f"{FUNCTION} F0 (v0) => (v1) {{ v1 = Neg(v0) }}"
    for level in range(1, levels):
        body = " ".join(f"v{n + 1} = own.F{level - 1}(v{n})" for n in range(calls))
        functions += f" {FUNCTION} F{level} (v0) => (v{calls}) {{ {body} }}"
    return parse(f"{{ y = own.F{levels - 1}(x) }}", functions=functions)


def branching(levels):
    body = "y0 = Neg(x)"
    for n in range(levels):
        sides = f"then_branch = t () => (y{n}) {{ {body} }}, else_branch = e () => (x) {{}}"
        body = f"y{n + 1} = If(c) <{sides}>"
    return parse(f"{{ {body} y = Identity(y{levels}) }}", "float[2,3] x, bool c")


def looping(levels):
    body = "y0 = Neg(x)"
    for n in range(levels):
        graph = f"b (i{n}, c{n}, v{n}) => (c{n}, y{n}) {{ {body} }}"
        body = f'y{n + 1} = Loop(one, "", x) <body = {graph}>'
    return parse(f"<int64 one = {{1}}> {{ {body} y = Identity(y{levels}) }}")


def test_nesting_up_to_the_limits():
    np.testing.assert_array_equal(run(calling(limits.NESTING, 1)), -X)
    np.testing.assert_array_equal(run(looping(limits.NESTED_LOOPS)), -X)
    np.testing.assert_array_equal(tenjit.compile(branching(limits.NESTING))(X, True), -X)


def with_many_nodes():
    model = parse("{ y = Neg(x) }")
    model.graph.MergeFromString(b"\n\0" * limits.NODES)
    return model


def with_ones(count, body, dtype="int64"):
    return parse(f"<{dtype}[{count}] k = {{{','.join('1' * count)}}}> {{ {body} }}", "float[1] x")


def with_initializer(rank):
    model = parse("{ y = Abs(k) }")
    model.graph.initializer.append(onnx.TensorProto(name="k", data_type=1, dims=[1] * rank))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_many_nodes, "250,000 nodes"),
        (lambda: calling(20, 10), "250,000 nodes"),
        (lambda: calling(limits.NESTING + 1, 1), "24 subgraphs and calls"),
        (lambda: calling(1200, 1), "24 subgraphs and calls"),
        (lambda: branching(limits.NESTING + 1), "24 subgraphs and calls"),
        (lambda: looping(limits.NESTED_LOOPS + 1), "8 loops"),
        (lambda: parse("{ y = Abs(x) }", f"float[{','.join('1' * 33)}] x"), "33 axes"),
        (lambda: with_initializer(100), "100 axes"),
        (lambda: with_ones(900, "y = Reshape(x, k)"), "900 axes"),
        (lambda: with_ones(900, "y = Expand(x, k)"), "900 axes"),
        (lambda: with_ones(900, "y = Unsqueeze(x, k)"), "901 axes"),
        (lambda: with_ones(900, "y = ConstantOfShape(k)"), "900 axes"),
        (lambda: parse("{ y = Reshape(x, k) }", "float[1] x, int64[4000000000] k"), "16,384"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit(make, message):
    with pytest.raises(UnsupportedError, match=message):
        import_onnx(make())


def test_unrolled_nodes_count(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 50)
    body = "b (i, c, a) => (c, z) { z = SequenceInsert(a, x) }"
    loop = f's = SequenceEmpty()  t = Loop(n, "", s) <body = {body}>'
    model = parse(f"<int64 n = {{99}}> {{ {loop}  y = ConcatFromSequence<axis = 0>(t) }}")
    with pytest.raises(UnsupportedError, match="50 nodes"):
        import_onnx(model)


def test_folding_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_ELEMENTS", 20_000)
    op = Builder()
    value = op.constant(first := normal(100))
    for _ in range(10):
        value = op.Concat(value, value, axis=0)
    graph = import_onnx(op.model())
    FoldConstants().run(graph)
    assert [weight.size for weight in graph.weights.values()] == [12_800]
    np.testing.assert_array_equal(interpret(graph, [])[0], np.tile(first, 1024))


def test_a_vast_window_is_not_folded():
    pool = "MaxPool<kernel_shape = [4000000000], pads = [3999999999, 0]>(k)"
    graph = import_onnx(parse(f"<float[1,1,2] k = {{1, 2}}> {{ y = {pool} }}"))
    FoldConstants().run(graph)
    assert any(isinstance(tensor.op, ops.Pool) for tensor in graph.tensors())


# Formulas of sizes


def test_a_size_may_be_squared_again_and_again():
    op = Builder()
    value = op.Sub(op.Shape(op.input("x", "n")), [2])
    for _ in range(40):
        value = op.Mul(value, value)
    op.check(op.feeds(n=1), op.feeds(n=2))


def rejoined(steps, *slices):
    op = Builder()
    x = op.input("x", "n", 2)
    for _ in range(steps):
        x = op.Concat(*(op.Slice(x, [a], [b], [0], [step]) for a, b, step in slices), axis=0)
    return op


def test_rolling_an_axis_keeps_its_size_short():
    op = rejoined(30, (1, END, 1), (0, 1, 1))
    model = op.check(*(op.feeds(n=n) for n in (0, 1, 2, 9)))
    assert len(str(model.outputs[0].shape[0])) < 100


@pytest.mark.parametrize("steps", [8, pytest.param(30, marks=pytest.mark.slow)])
def test_a_size_that_keeps_growing_gets_a_symbol(steps):
    op = rejoined(steps, (0, END, 2), (1, END, 2))
    graph = import_onnx(op.model())
    assert graph.data_dependent_symbols and max(len(str(t.shape)) for t in graph.tensors()) < 20_000
    op.check(*(op.feeds(n=n) for n in (0, 1, 11)))


def joined(op, parts, in_one_node):
    first, *rest = (op.input(f"x{n}", f"n{n}", 2) for n in range(parts))
    if in_one_node:
        return op.Concat(first, *rest, axis=0)
    return reduce(lambda a, b: op.Concat(a, b, axis=0), rest, first)


def test_a_size_that_gains_a_symbol_at_each_node_stays_short():
    joined(op := Builder(), 70, in_one_node=False)
    graph = import_onnx(op.model())
    assert max(len(dims.variables(*t.shape)) for t in graph.tensors()) <= 65
    op.check(op.feeds(**{f"n{n}": n % 4 for n in range(70)}))


def test_a_long_formula_that_does_not_grow_is_kept():
    op = Builder()
    op.Neg(joined(op, 100, in_one_node=True))
    assert len(dims.variables(*import_onnx(op.model()).outputs[0].shape)) == 100


def test_the_host_loads_only_the_symbols_that_each_segment_needs():
    def loads(sizes):
        op = Builder()
        x = op.input("x", "n")
        for _ in range(sizes):
            x = op.Compress(x, op.Greater(x, np.float32(0)))
        graph, target = import_onnx(op.model()), find_target("host")
        run_passes(graph, pipeline_for(target))
        return str(CpuHost(graph, target).program.module).count("llvm.load")

    few, more, most = map(loads, (4, 5, 6))  # From the fourth on, they share all kernels.
    assert most - more == more - few


# Large graphs


def chain(op, nodes):
    x = y = op.input("x", "n", 8)
    for _ in range(nodes // 2):
        y = op.Tanh(op.Add(y, x))


def residuals(op, nodes):
    x = op.input("x", "n", 8)
    for seed in range(nodes // 3):
        x = op.Add(op.Relu(op.MatMul(x, normal(8, 8, seed=seed) / nodes)), x)


def many_readers(op, nodes):
    shared = total = op.Tanh(op.input("x", "n", 8))
    for seed in range(nodes // 2):
        total = op.Add(op.MatMul(shared, normal(8, 8, seed=seed) / nodes), total)


def views(op, nodes):
    x = op.input("x", 4, 6, 5)
    for _ in range(nodes // 2):
        x = op.Transpose(op.Reshape(x, [4, 6, 5]), perm=[1, 2, 0])


def wide_concatenation(op, nodes):
    op.Concat(*(op.Relu(op.input(f"x{n}", 3, 8)) for n in range(nodes)), axis=0)


SHAPES = [chain, residuals, many_readers, views, wide_concatenation]


def calls_to_plan(shape, nodes):
    """How many functions it takes to import a model and run the passes."""
    shape(op := Builder(), nodes)
    model, count = op.model(), 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    sys.settrace(note)
    try:
        run_passes(import_onnx(model), pipeline_for(find_target("host")))
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("shape", [many_readers, wide_concatenation])
def test_work_grows_in_proportion(shape):
    calls_to_plan(shape, 4)  # What is done once in a process does not count.
    assert calls_to_plan(shape, 600) < 6.6 * calls_to_plan(shape, 100)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_five_thousand_nodes(shape):
    shape(op := Builder(), 5000)
    op.check(op.feeds(n=3))


@pytest.mark.slow
def test_hundreds_of_parts_each_with_its_own_length():
    op = Builder()
    op.Concat(*(op.input(f"x{n}", f"n{n}", 2) for n in range(600)), axis=0)
    op.check(op.feeds(**{f"n{n}": n % 4 for n in range(600)}))


def test_a_chain_of_broadcasts_that_the_call_decides_loads_no_single_lanes():
    op = Builder()
    functools.reduce(op.Add, (op.input(f"x{n}", f"n{n}") for n in range(12)))
    assert tenjit.compile(op.model()).ir("llvm").count("insertelement") < 40
    op.check(op.feeds(**{f"n{n}": 1 if n % 3 else 37 for n in range(12)}))
