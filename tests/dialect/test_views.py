"""Index maps against NumPy, on random chains of views with fixed and symbolic sizes."""

import random

import numpy as np
import pytest

from tenjit.dialect import Graph, TensorType, dims, indexing, ops, shapes
from tenjit.dialect.dims import Symbol
from tenjit.dialect.interpreter import evaluate, interpret, specialize
from tenjit.dialect.types import INT64
from tenjit.dialect.verifier import verify


def random_view(rng, tensor, array):
    """One random view, applied to both."""
    rank = array.ndim
    axis = rng.randrange(rank)
    match rng.choice(["transpose", "merge", "split", "regroup", "slice", "broadcast"]):
        case "transpose":
            order = rng.sample(range(rank), rank)
            return tensor.transpose(order), array.transpose(order)
        case "merge":
            shapes = [
                (*x.shape[:axis], dims.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
                for x in (tensor, array)
            ]
        case "split" if array.size:
            size = array.shape[axis]
            factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
            shapes = [(*x.shape[:axis], -1, factor, *x.shape[axis + 1 :]) for x in (tensor, array)]
        case "regroup":
            order = rng.sample(range(rank), rank)
            shapes = [tuple(x.shape[a] for a in order) for x in (tensor, array)]
        case "slice":
            start, stop = (rng.choice([None, None, *range(-7, 8)]) for _ in range(2))
            step = rng.choice([1, 1, 2, 3, -1, -2])
            cut = (slice(None),) * axis + (slice(start, stop, step),)
            return tensor.slice(axis, start, stop, step), array[cut]
        case _:
            return tensor.broadcast_to((2, *tensor.shape)), np.broadcast_to(
                array, (2, *array.shape)
            )
    return tensor.reshape(shapes[0]), array.reshape(shapes[1])


def random_chain(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.randint(1, 4))]
    source = array = np.arange(np.prod(shape)).reshape(shape)
    graph = Graph()
    declared = [graph.symbol(f"n{a}") if rng.random() < 0.4 else n for a, n in enumerate(shape)]
    tensor = graph.add_input("x", TensorType(tuple(declared), INT64))
    for _ in range(rng.randint(1, 5)):
        tensor, array = random_view(rng, tensor, array)
    graph.set_outputs({"y": tensor})
    return graph, source, array


@pytest.mark.parametrize(
    "batch", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))]
)
def test_chains_of_views_match_numpy_and_survive_printing(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        graph, source, expected = random_chain(seed)
        parsed = Graph(str(graph))
        verify(parsed)
        for each in graph, parsed:
            np.testing.assert_array_equal(interpret(each, [source])[0], expected, strict=True)


def test_an_inverse_undoes_its_view():
    inverted = 0
    for seed in range(600):
        graph, source, viewed = random_chain(seed)
        base, index = graph.outputs[0].unview()
        inverse = indexing.invert(index, graph.outputs[0].shape, base.shape)
        if inverse is not None and base == graph.inputs[0]:
            sizes = {d: n for d, n in zip(base.shape, source.shape) if not isinstance(d, int)}
            back = specialize(ops.View(base.shape, inverse), sizes)
            np.testing.assert_array_equal(evaluate(back, np.array(viewed)), source, strict=True)
            inverted += 1
    assert inverted > 150


def test_splitting_heads_and_merging_them_again_is_no_view():
    graph = Graph()
    batch, seq = graph.symbol("batch"), graph.symbol("seq")
    x = graph.add_input("x", TensorType((batch, seq, 384), INT64))
    heads = x.reshape((batch, seq, -1, 32)).transpose([0, 2, 1, 3])
    folded = heads.reshape((-1, seq, 32)).reshape((batch, 12, seq, 32))
    assert folded.op == heads.op
    assert folded.transpose([0, 2, 1, 3]).reshape((-1, 384)).reshape(x.shape) == x


@pytest.mark.parametrize(
    ("shape", "strides", "start", "expected"),
    [
        ((2, 3), (12, 4), 0, True),
        ((2, 1, 3), (12, 9999, 4), 0, True),
        ((2, 1, 1, 2), (9999, 9999, 8, 4), 0, False),
        ((2, 1, 1, 2), (9999, 9999, 8, 4), 1, True),
        ((2, 1), (4, 9999), 0, True),
        ((2, 3), (4, 8), 1, False),
    ],
)
def test_a_size_one_axis_hides_no_wrong_stride(shape, strides, start, expected):
    assert indexing.is_contiguous(shape, strides, start, unit=4) == expected


def test_a_slice_from_a_symbolic_position_stays_piecewise_linear():
    n = Symbol("n")
    first, length = shapes.slice_range(2 * n - 1, n - 1, None, 1)
    assert all(len(monomial) <= 1 for monomial in dims.terms(shapes.wrap(n - 1, 2 * n - 1)))
    for value in range(1, 5):
        expected = range(2 * value - 1)[value - 1 :]
        got = [dims.substitute(dim, {n: value}) for dim in (first, length)]
        assert got == [expected.start, len(expected)]
    for value in range(5):
        wrapped = dims.substitute(shapes.wrap(n - 1, n + 3), {n: value})
        assert wrapped == range(value + 3)[value - 1]
