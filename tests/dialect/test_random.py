"""The generator against its published vectors, and the statistics of what is drawn from it."""

import math

import ml_dtypes
import numpy as np
import pytest

from tenjit.dialect import control, random
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, INT32
from tenjit.errors import ModelError
from tests.support.harness import trace

COUNT = 40_000
#: Five standard errors of a statistic whose terms have variance 1.
NOISE = 5 / math.sqrt(COUNT)


def draw(function, seed=0):
    graph = trace(lambda x: function(x.graph), ((), np.float32))
    return interpret(graph, [np.zeros((), np.float32)], seed)


def assert_independent(samples):
    samples = np.array(samples)
    assert np.unique(samples).size == samples.size
    shifted = [*samples, *np.roll(samples, 1, axis=1)]
    assert np.abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < NOISE


def test_philox_gives_the_published_answers():
    # The authors' known answers for philox2x32 with 10 rounds, with the second word on the left.
    counters = np.uint64([0, 0xFFFFFFFF_FFFFFFFF, 0x85A308D3_243F6A88])
    keys = np.uint64([0, 0xFFFFFFFF, 0x13198A2E])
    graph = trace(random.philox, *[((3,), np.uint64)] * 2)
    (got,) = interpret(graph, [counters, keys])
    assert got.tolist() == [0x6CD10DF2_FF1DAE59, 0xAB4FD7AD_2C3F628B, 0xF62A4C12_DD7CE038]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_moments(dtype):
    flat, bell = draw(lambda g: [f(g, (COUNT,), dtype) for f in (random.uniform, random.normal)])
    assert flat.dtype == bell.dtype == dtype
    flat, bell = flat.astype(np.float64), bell.astype(np.float64)
    assert 0 <= flat.min() < 0.001 and 0.99 < flat.max() < 1
    centred = (flat + float(ml_dtypes.finfo(dtype).epsneg) / 2 - 0.5) * math.sqrt(12)
    assert abs(centred.mean()) < NOISE and abs(centred.var() - 1) < NOISE
    for power, moment, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs((bell**power).mean() - moment) < NOISE * math.sqrt(variance)


def test_ops_seeds_and_turns_share_no_numbers():
    def sample(graph, seed=None):
        return random.uniform(graph, (COUNT,), FLOAT64, seed)

    def everywhere(graph):
        def inner(iteration, carries):
            return control.Iteration([], [sample(graph)])

        def outer(iteration, carries):
            return control.Iteration([], control.loop(inner, [], 2, graph=graph)[1])

        (stacked,) = control.loop(outer, [], 2, graph=graph)[1]
        return [stacked, sample(graph), sample(graph), sample(graph, 7), sample(graph, 7)]

    first, second = draw(everywhere, seed=1), draw(everywhere, seed=2)
    np.testing.assert_array_equal(first[-2:], second[-2:])
    assert_independent(np.concatenate([x.reshape(-1, COUNT) for x in first + second[:-2]]))


def test_refusals():
    with pytest.raises(ModelError, match="not int32"):
        draw(lambda graph: random.normal(graph, (2,), INT32))
    with pytest.raises(ModelError, match="negative size"):
        draw(lambda graph: random.uniform(graph, (-1,), FLOAT32))
