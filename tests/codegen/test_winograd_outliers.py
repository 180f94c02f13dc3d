"""Under Winograd's method a result depends only on its own terms. The oracle sums in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tenjit.dialect import functions as fn
from tenjit.dialect import ops
from tests.codegen.test_convolutions import F32, WINOGRAD, chosen, double  # noqa: F401
from tests.support.harness import compile_graph, cpu, random, trace

SPECIAL = [1e3, 1e5, -1e7, 1e20, 3e38, np.inf, np.nan]


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def images(x):
    pixel = [size // 2 for size in x.shape[2:]]
    for shift, value in enumerate(SPECIAL):
        place = *pixel[:-1], pixel[-1] + shift
        yield changed(x, (0, slice(None), *place), value if value != 3e38 else 3e36)
        yield changed(x, (1, -1, *place), value)
        yield changed(x, (0, 1, ..., slice(pixel[-1] + shift, None)), np.minimum(value, 1e30))
    yield changed(x, (..., slice(pixel[-1] + 1, None)), 0)
    yield np.where(x > 3, x, 0)
    yield changed(x * 1e-30, (0, 0, *pixel), 1e-20)
    yield x * 1e36


def banks(w):
    """Filters of which some weights are far larger or smaller than the rest."""
    corner = [0] * (w.ndim - 2)
    odd = w.copy()
    for number, value in enumerate(SPECIAL[:4]):
        odd[-1 - 3 * number, number, *corner] = value
    odd[1], odd[2, 1:], odd[4, ..., 1:] = 0, 0, 0
    return {"plain": w, "uneven": odd}


class Layer:
    def __init__(self, case, constant):
        channels, filters, window, strides, dilations, padding, _, name, _ = WINOGRAD[case]
        self.x = random(2, channels, *(5, 14, 71 if len(window) == 1 else 23)[-len(window) :])
        self.w = random(filters, channels, *window) / 16
        self.op, self.target = ops.Conv(strides, dilations, padding, padding, 1), cpu(name)
        self.model = None if constant else self._compile(lambda x, w: w, (self.w.shape, F32))

    def _compile(self, filters, *types):
        def layer(x, *w):
            return fn.conv(x, filters(x, *w), self.op)

        return compile_graph(trace(layer, (("n", *self.x.shape[1:]), F32), *types), self.target)

    def with_filters(self, w):
        if self.model:
            return lambda x: self.model(x, w)
        return self._compile(lambda x: x.graph.constant(w))

    def oracle(self, x, w):
        convolve, op = getattr(functional, f"conv{w.ndim - 2}d"), self.op
        return convolve(double(x), double(w), None, op.strides, op.pad_before, op.dilations).numpy()

    def check(self, got, x, w):
        with np.errstate(all="ignore"):
            want, terms = self.oracle(x, w), self.oracle(abs(x), abs(w))
            special, safe = ~np.isfinite(want), terms < torch.finfo(torch.float32).max
            np.testing.assert_array_equal(got[special], want[special])
            # The bound in docs/numerics.md.
            assert (abs(got - want) <= np.maximum(1e-3 * abs(want), 2e-5 * terms))[safe].all()


@pytest.fixture(params=[True, False], ids=["constant", "input"])
def layer(request, case, chosen):  # noqa: F811
    yield Layer(case, request.param)
    assert chosen


pytestmark = [pytest.mark.crossed, pytest.mark.parametrize("case", WINOGRAD)]


@pytest.mark.parametrize("bank", ["plain", "uneven"])
def test_outliers_and_zeros_stay_in_their_windows(layer, bank):
    w = banks(layer.w)[bank]
    model = layer.with_filters(w)
    for x in layer.x, *images(layer.x), np.maximum(layer.x, 0):
        layer.check(model(x), x, w)


def test_fill_values_that_cancel_across_channels(layer):
    w = layer.w.copy()
    w[:, 1] = -w[:, 0]
    model = layer.with_filters(w)
    for shift in range(4):
        x = changed(layer.x, (0, slice(2), ..., 8 + shift), 1e20)
        layer.check(model(x), x, w)


def test_filters_that_are_whole_or_not_finite(layer):
    x, w = np.rint(abs(layer.x) * 60) + 1, layer.w.copy()
    w[-1], w[-2] = np.rint(w[-1] * 32), np.rint(w[-2] * 32) / 16
    middle = [size // 2 for size in w.shape[2:]]
    w[0, 3, *middle], w[1, 2, *middle] = np.inf, np.nan
    got, want = layer.with_filters(w)(x), layer.oracle(x, w)
    np.testing.assert_array_equal(got[:, -2:], want[:, -2:])
    np.testing.assert_array_equal(got[:, :2, ..., 2:-2], want[:, :2, ..., 2:-2])
    layer.check(got[:, 2:], x, w[2:])
