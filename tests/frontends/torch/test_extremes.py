"""Ops whose results are in range, and accurate, although a step of the obvious formula is not."""

import math

import pytest
import torch
import torch.nn.functional as F

import tenjit
from tests.support.torch_tools import seeded

FIRST = torch.zeros(4096, dtype=torch.long)
ONES, ZERO = torch.ones(4096, 32).bfloat16(), torch.zeros(1, 32).bfloat16()
FORTIES, IMAGE = torch.full((1, 4, 64), 40.0).half(), torch.full((1, 4, 160, 160), 200.3)
RAMP = torch.arange(5.0).expand(1, 1, 3, 5).contiguous()


def stretched(**how):
    return lambda x: F.interpolate(x, scale_factor=1.125, **how)


CASES = {
    "index_add": (lambda x, i, y: x.index_add(0, i, y), ZERO, FIRST, ONES),
    "scatter_add": (lambda x, i, y: x.scatter_add(0, i, y), ZERO[0], FIRST, ONES[:, 0].clone()),
    "scatter mean": (
        lambda x, i, y: x.scatter_reduce(0, i[:, None].expand(-1, 32), y, "mean"),
        *(ZERO, FIRST, ONES),
    ),
    "alpha": (lambda x: torch.baddbmm(x[..., :4], x, x.mT, beta=0, alpha=1 / 8), FORTIES),
    "beta": (lambda x: torch.baddbmm(x[..., :4] * 1e3, x * 0, x.mT, beta=1e-8), FORTIES),
    "phase": (lambda x: x.cumsum(0), torch.full((48_000,), 2 * math.pi * 440 / 48_000)),
    "cumprod": (lambda x: x.cumprod(0), torch.tensor([1e30, 1e30, 1e-30, 1e-30])),
    "div": (lambda x: x.div(0.1, rounding_mode="trunc"), torch.tensor([0.1, 0.2]).half()),
    "antialias": (stretched(mode="bilinear", antialias=True), RAMP),
}


@pytest.mark.parametrize("name", CASES)
def test_against_eager(name):
    function, *args = CASES[name]
    want = function(*args)
    rtol = 1e-2 if args[0].itemsize == 2 else 1e-6
    torch.testing.assert_close(tenjit.compile(function, *args)(*args), want, rtol=rtol, atol=0)


NORMS = {
    "layer": lambda x: F.layer_norm(x, [160, 160]),
    "group": lambda x: F.group_norm(x, 2),
    "group by channels": lambda x: F.group_norm(F.max_pool2d(x, 2), 2),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_the_norm_of_a_constant_is_zero(name):
    assert tenjit.compile(NORMS[name], IMAGE)(IMAGE).abs().max() < 1e-6


def test_a_deviation_at_any_offset_and_scale():
    x = seeded(10_000) * torch.tensor([[1], [1e20], [1e-25]]) + torch.tensor([[1e6], [0], [0]])
    got = tenjit.compile(lambda x: x.std(1), x)(x)
    torch.testing.assert_close(got, x.double().std(1).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_symbolic_axis_that_keeps_its_length_is_copied(mode):
    function = stretched(mode=mode)
    model = tenjit.compile(function, seeded(1, 1, 12, 12), dynamic={"x": {2: "h", 3: "w"}})
    for x in RAMP, seeded(1, 1, 12, 5), seeded(1, 1, 200, 5):
        torch.testing.assert_close(model(x), function(x), rtol=1e-4, atol=1e-4)


def test_draws_stay_inside_their_interval():
    def function(x):
        half = torch.empty(100_000, dtype=torch.bfloat16).uniform_(10, 11)
        return half.max(), x.new_empty(2**26).exponential_().min()

    highest, lowest = tenjit.compile(function, torch.zeros(1), seed=0)(torch.zeros(1))
    assert highest < 11 and 0 < lowest < 2**-24  # That is a uniform draw of 0.
