"""Snapshots of functions that `torch.export` alone would trace into something else."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenjit
from tests.support.torch_tools import assert_same, check, seeded


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.data.add_(x.data.sum(0))
        self.layer.weight.data.mul_(0.5)
        return x @ self.layer.weight.data + self.total


def test_data_is_read_and_written_like_the_tensor():
    ours = Running()
    theirs, model = copy.deepcopy(ours), tenjit.compile(ours, seeded(2, 3))
    for _ in range(2):
        check(model, theirs, seeded(2, 3))
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


def test_a_parameter_keeps_its_attributes():
    layer = nn.Linear(3, 3)
    layer.weight.gain = 5

    def function(x):
        return layer(x) * getattr(layer.weight, "gain", 1)

    check(tenjit.compile(function, seeded(2, 3)), function, seeded(2, 3))


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight, 2, 0, 0.1)
        return super().forward(x)


def assign_data(x):
    y = x * 2
    y.data = x * 3
    return y


def set_grad(x):
    x.grad = x * 2
    return x + 1


def project(x):
    torch.manual_seed(0)
    return x @ torch.randn(3, 3)


def project_in_a_fork(x):
    with torch.random.fork_rng():
        return project(x)


def or_else(function):
    def catching(x, *rest):
        try:
            return function(x, *rest)
        except Exception:
            return -x

    return catching


REFUSED = {
    "a result's data": (assign_data, "assign to `.data`"),
    "a weight's data": (MaxNorm(3, 3), "assign to `.data`"),
    "caught data": (or_else(assign_data), "assign to `.data`"),
    "reading grad": (lambda x: x if x.grad is None else x - x.grad, "`.grad`"),
    "setting grad": (set_grad, "`.grad`"),
    "a seed": (project, "seeds the generator"),
    "a seed in a fork": (project_in_a_fork, "seeds the generator"),
    "caught numpy": (or_else(lambda x: x + x.numpy().sum()), "not NumPy's"),
    "caught bool": (or_else(lambda x: x if x.sum() > 0 else x * 2), "torch.where"),
    "caught item": (or_else(lambda x: x if x.sum().item() > 0 else x * 2), "torch.where"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_cannot_stand_for_is_refused(name):
    function, advice = REFUSED[name]
    torch.rand(1)
    with pytest.raises(tenjit.UnsupportedError, match=advice):
        tenjit.compile(function, seeded(2, 3))


def saliency(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (x * x).sum().backward()
        return x.grad


@pytest.mark.parametrize(
    "function",
    [
        saliency,
        lambda x: (torch.manual_seed(4), F.dropout(x * 2, 0.5, training=False))[1],
        or_else(lambda x: x * x.size(5)),
    ],
)
def test_what_only_resembles_that_is_compiled(function):
    check(tenjit.compile(function, seeded(2, 3)), function, seeded(2, 3))


def test_the_need_of_a_floats_value_is_not_caught():
    function = or_else(lambda x, rate: x * math.sqrt(rate))
    check(tenjit.compile(function, seeded(3), 2.0), function, seeded(3), 2.0)


def test_a_mask_of_bools_is_not_taken_for_a_bias():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    model, causal = tenjit.compile(attend, seeded(1, 2, 4), seeded(2, 2)), torch.eye(2).bool()
    with pytest.raises(tenjit.InputError, match="a mask"):
        model(seeded(1, 2, 4), causal)
    with pytest.raises(tenjit.InputError, match="a mask"):
        model.run({"x": seeded(1, 2, 4), "mask": causal})


def test_an_update_is_not_narrowed():
    x = torch.tensor([1, 3], dtype=torch.int16)
    with pytest.raises(tenjit.InputError, match="it is updated"):
        tenjit.compile(lambda x: x.mul_(0.5), seeded(2))(x)
    assert x.tolist() == [1, 3]
