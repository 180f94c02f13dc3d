"""What a function reads from globals, closures and objects stays live under `jit`."""

import functools
import random
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy import zeros

import tenjit
from tests.support.numpy_oracle import assert_same, check, sample

pytestmark = pytest.mark.usefixtures("device")

TABLE = sample(6, 2)
SCALE = 2.0


def lookup(index):
    return TABLE[index] * SCALE


def test_globals_of_helpers(monkeypatch):
    f, index = tenjit.jit(lambda index: lookup(index) + 1), np.array([4, 0])
    model = check(f, index).compile(index)
    monkeypatch.setattr(sys.modules[__name__], "TABLE", TABLE + 1)
    check(f, index)
    TABLE[4] = 0
    assert check(f, index).compile(index) is model
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0)
    check(f, index)
    with pytest.raises(tenjit.InputError, match="has changed"):
        model(index)


def test_closures_containers_and_defaults():
    layers, config, shift = [sample(3, 3)], SimpleNamespace(gain=2), sample(3)

    def f(x, bias=shift):
        for w in layers:
            x = x @ w * config.gain
        return x + bias

    jitted = check(f, sample(3))
    layers.append(sample(3, 3, seed=1))
    check(jitted, sample(3))
    config.gain = -1
    shift += 1
    check(jitted, sample(3))


def test_compile_takes_a_snapshot():
    w = sample(20, 30)

    def f(x):
        return x @ w

    model, want = tenjit.compile(f, sample(2, 20)), f(sample(2, 20))
    w[...] = 0
    assert_same(model(sample(2, 20)), want)
    assert [info.name for info in model.inputs] == ["x"]


@dataclass
class Linear:
    w: np.ndarray

    @property
    def width(self):
        return self.w.shape[1]

    def __call__(self, x):
        out = np.zeros(self.width, x.dtype)
        out[:] = x @ self.w
        return out


class Scaled(Linear):
    gain = 2

    @tenjit.jit
    def __call__(self, x):
        return super().__call__(x) * self.gain


def test_methods():
    x, first, second = sample(3), Scaled(sample(3, 4)), Scaled(sample(3, 4, seed=1))
    for layer in first, second:
        assert_same(layer(x), x @ layer.w * 2)
    assert first.__call__.compile(x) is second.__call__.compile(x)
    first.w, first.gain = first.w + 1, 3
    assert_same(first(x), x @ first.w * 3)
    assert_same(tenjit.compile(Linear(first.w), x)(x), x @ first.w)


def test_functions_calling_functions():
    @tenjit.jit
    def inner(x, n):
        return x if n == 0 else inner(x * 2, n - 1)

    def padded(x, width):
        import numpy

        out = zeros(len(x) + width)
        out[width:] = x
        return out + numpy.array([x[0]])

    pad = functools.partial(padded, width=2)
    f = tenjit.jit(lambda x, then: then(pad(inner(x, 2))))
    x = sample(3)
    assert_same(f(x, np.abs), np.abs(pad(x * 4)))
    models = set()
    for gain in 1, 2, 1:
        scale = lambda y: y * gain  # noqa: B023, E731
        assert_same(f(x, scale), pad(x * 4) * gain)
        models.add(f.compile(x, scale))
    assert len(models) == 2


def test_a_captured_generator_of_pythons_is_refused():
    rng = random.Random(0)
    with pytest.raises(tenjit.UnsupportedError, match="random"):
        tenjit.jit(lambda x: x + rng.random())(sample(3))
