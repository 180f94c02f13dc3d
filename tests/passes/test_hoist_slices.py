"""A transformer layer of which a few rows are used."""

import numpy as np
import pytest

import tenjit
from tests.support.harness import assert_close, random

WEIGHTS = [random(32, 32, seed=n) / 6 for n in range(4)]
SLICES = {
    "first": np.s_[:, 0],
    "last": np.s_[:, -1],
    "last, if any": np.s_[:, -1:],
    "strided": np.s_[:, 1::7],
    "one image": np.s_[:1],
}


def layer(x):
    batch, length, width = x.shape
    q, k, v = ((x @ w).reshape(batch, length, 2, 16).transpose(0, 2, 1, 3) for w in WEIGHTS[:3])
    scores = q @ k.mT / 4
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    mixed = weights / weights.sum(-1, keepdims=True) @ v
    x = (x + mixed.transpose(0, 2, 1, 3).reshape(x.shape)).reshape(batch * length, width)
    x = x + np.tanh((x - x.mean(-1, keepdims=True)) @ WEIGHTS[3])
    return x.reshape(batch, length, width)


@pytest.mark.parametrize("name", SLICES)
def test_only_the_used_rows_are_computed(name):
    x, key = random(3, 20, 32), SLICES[name]
    model = tenjit.compile(lambda x: layer(x)[key], x, dynamic={"x": {0: "batch", 1: "length"}})
    sizes = [(3, 20), (1, 1), (0, 5), *[(2, 0)] * (name not in ("first", "last"))]
    for given in (random(*size, 32) for size in sizes):
        assert_close(model(given), layer(given.astype(np.float64))[key])
    (pinned, whole) = (tenjit.compile(f, x).profile(x) for f in (lambda x: layer(x)[key], layer))
    assert sum(k.flops for k in pinned) < 0.6 * sum(k.flops for k in whole)
