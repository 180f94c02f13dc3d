"""ONNX's random ops, by their moments. Bounds are five standard errors."""

import numpy as np
import pytest
from onnx import TensorProto

import tenjit
from tests.support.onnx_tools import Builder

COUNT = 20_000


def assert_moments(draws, mean, variance, kurtosis):
    draws = draws.astype(np.float64)
    assert abs(draws.mean() - mean) < 5 * np.sqrt(variance / draws.size)
    assert abs(draws.var() / variance - 1) < 5 * np.sqrt((kurtosis - 1) / draws.size)


def assert_share(hits, chance):
    assert abs(hits.mean() - chance) <= 5 * np.sqrt(chance * (1 - chance) / hits.size)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_moments(device):
    op = Builder()
    x, chances = op.input("x", "n"), [0.5, 0, 0.3, 0.2]
    op.RandomUniform(shape=[COUNT], low=-1.0, high=5.0)
    op.RandomUniformLike(x, dtype=TensorProto.DOUBLE)
    op.RandomNormal(shape=[2, COUNT // 2], mean=3.0, scale=2.0)
    op.RandomNormalLike(x)
    op.Bernoulli(x, dtype=TensorProto.BOOL)
    op.Multinomial(
        np.float32([[np.log(c) + 90 if c else -np.inf for c in chances]]), sample_size=COUNT
    )
    op.Dropout(x, 0.75, True, outputs=2)
    results = tenjit.compile(op.model(), seed=1)(np.full(COUNT, 0.2, np.float32))
    wide, unit, shifted, standard, coins, classes, dropped, kept = results
    assert [str(r.dtype) for r in (unit, coins, classes)] == ["float64", "bool", "int32"]
    assert wide.min() >= -1 and wide.max() <= 5
    assert_moments(wide, 2, 3, 1.8)
    assert_moments(unit, 0.5, 1 / 12, 1.8)
    assert_moments(shifted, 3, 4, 3)
    assert_moments(standard, 0, 1, 3)
    assert abs(np.corrcoef(shifted.ravel(), standard)[0, 1]) < 5 / np.sqrt(COUNT)
    assert_share(coins, 0.2)
    for number, chance in enumerate(chances):
        assert_share(classes == number, chance)
    assert_share(kept, 0.25)
    np.testing.assert_allclose(dropped, kept * 0.8, rtol=1e-6)


@pytest.mark.parametrize("seed", [None, 7])
def test_only_the_option_repeats_the_draws(seed):
    op = Builder()
    op.RandomUniform(shape=[16])
    op.RandomUniform(shape=[16], seed=0.5)
    model = tenjit.compile(op.model(), seed=seed)
    (free, own), (free_again, own_again) = model(), model()
    assert np.array_equal(free, free_again) == (seed is not None)
    assert np.array_equal(own, own_again) == (seed is not None)


def test_a_nodes_seed_gives_each_loaded_model_the_same_sequence(tmp_path):
    op = Builder()
    op.RandomNormal(shape=[16], seed=2.0)
    first, second = (tenjit.compile(op.model()) for _ in range(2))
    want = np.array([first() for _ in range(4)])
    assert len(np.unique(want)) == want.size
    first.export(tmp_path / "noise.so")
    for model in second, tenjit.load(tmp_path / "noise.so"):
        np.testing.assert_array_equal([model() for _ in range(4)], want)
