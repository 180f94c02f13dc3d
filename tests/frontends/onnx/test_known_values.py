"""A value that is known before the call must be the one that the call would compute."""

import numpy as np
import pytest

from tenjit.dialect import Graph, TensorType, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.interpreter import interpret, static_value
from tenjit.dialect.types import BOOL, FLOAT16, FLOAT32, INT32, INT64


def trace(function):
    """`function` of a tensor that holds the length of the graph's input."""
    graph = Graph()
    graph.add_input("x", TensorType((graph.symbol("n"),), FLOAT32))
    result = function(fn.sizes(graph, [graph.symbol("n")]))
    graph.set_outputs({"result": result})
    return result


def real(n):
    return n.astype(FLOAT32)


def pair(a, b):
    return fn.concat([a, b], 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: (n - 9) / 4,
        lambda n: (n - 9) / -4,
        lambda n: 20 / n,
        lambda n: fn.rem(n - 9, 4),
        lambda n: fn.modulo(-n, n.like(4)),
        lambda n: abs(5 - n.astype(INT32)),
        lambda n: fn.where((n > 3) & ~n.equal(7) | (n <= 1), n * n, -1),
        lambda n: (n - 2).astype(BOOL) ^ (n < 5),
        lambda n: fn.reduce(pair(n, n + 1).broadcast_to((3, 2)), "prod", [0, 1]),
        lambda n: fn.take(pair(n, fn.minimum(n, 3)), n.graph.constant([1, 1, -2]), 0),
        lambda n: fn.ceil(real(n) / 7).astype(INT64),
        lambda n: fn.floor(real(n) * 0.75 - 2.5).astype(INT64),
        lambda n: ((real(n) - 10) / 3).astype(INT64),
        lambda n: (real(pair(n, n * 0 + 5)) * n.graph.constant([2, 0.5], FLOAT32)).astype(INT64),
    ],
)
def test_arithmetic_on_sizes(function):
    result = trace(function)
    known, symbol = static_value(result), result.graph.symbol("n")
    assert known.shape == result.shape
    for n in range(24):
        [expected] = interpret(result.graph, [np.zeros(n, FLOAT32)])
        got = [dims.substitute(entry, {symbol: n}) for entry in known.flat]
        assert got == expected.ravel().tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n.graph.inputs[0].narrow(0, 0, 1).astype(INT64) + n,
        lambda n: real(n),
        lambda n: (real(n) * 0.7).astype(INT64),
        lambda n: (real(n) / 49 * 49).astype(INT64),
        lambda n: fn.sqrt(real(n)).astype(INT64),
        lambda n: n.astype(FLOAT16).astype(INT64),
        lambda n: n.astype(np.dtype(np.int8)),
        lambda n: n & 6,
        lambda n: fn.take(n, n.graph.constant([0, 5]), 0),
    ],
)
def test_what_cannot_be_said_exactly_is_unknown(function):
    assert static_value(trace(function)) is None


def test_a_constant_has_the_type_of_its_tensor():
    known = static_value(trace(lambda n: fn.sqrt(real(n - n + 9))))
    np.testing.assert_array_equal(known, np.float32([3]), strict=True)


def test_a_long_chain_needs_no_recursion():
    result = trace(lambda n: sum([n] * 2000, n))
    assert static_value(result).tolist() == [2001 * result.graph.symbol("n")]
