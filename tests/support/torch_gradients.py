"""Compares gradients with those of eager PyTorch."""

import torch
from torch.utils import _pytree as pytree

from tests.support.torch_tools import assert_same, seeded


def _gradients(results, tensors):
    results = [y for y in pytree.tree_leaves(results) if getattr(y, "requires_grad", False)]
    weights = [seeded(*y.shape, seed=n).to(y.dtype) for n, y in enumerate(results)]
    return torch.autograd.grad(
        results, [x for x in tensors if x.requires_grad], weights, allow_unused=True
    )


def assert_same_gradients(got, ours, want, theirs, error=1e-4):
    """Of two results, each for its own tensors. Some gradients are 0 but for rounding, as that of a
    bias before a softmax, so one that is small is held to a hundredth of the largest instead."""
    got, want = _gradients(got, ours), _gradients(want, theirs)
    assert [g if g is None else (g.dtype, g.shape) for g in got] == [
        g if g is None else (g.dtype, g.shape) for g in want
    ]
    pairs = [(a.double(), b.double()) for a, b in zip(got, want) if b is not None]
    floor = max(b.norm() for _, b in pairs) / 100
    for a, b in pairs:
        assert (a - b).norm() <= error * max(b.norm(), floor)


def check_gradients(compiled, eager, *args, error=1e-4, **kwargs):
    """The results, and the gradients of the parameters and of the arguments that require them."""
    leaves = [*getattr(eager, "parameters", list)(), *pytree.tree_leaves((args, kwargs))]
    tensors = [x for x in leaves if getattr(x, "requires_grad", False)]
    got, want = compiled(*args, **kwargs), eager(*args, **kwargs)
    assert_same(got, want, error)
    assert_same_gradients(got, tensors, want, tensors, error)
