"""Compares what tenjit returns with what eager PyTorch does."""

import torch
from torch.utils import _pytree as pytree

import tenjit


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(got, want, error=1e-4):
    """The same structure, types and shapes, and a relative error of at most `error`."""
    (got, structure), (want, expected) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert structure == expected
    for ours, theirs in zip(got, want):
        if not isinstance(theirs, torch.Tensor):
            assert type(ours) is type(theirs) and ours == theirs
            continue
        assert type(ours) is torch.Tensor and ours.requires_grad == theirs.requires_grad
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (ours.double() - theirs.double()).norm() <= error * theirs.double().norm()


def check(compiled, eager, *args, **kwargs):
    """A `Model` is a detached snapshot. All else has gradients where eager has."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(compiled, tenjit.Model)):
        want = eager(*args, **kwargs)
    assert_same(compiled(*args, **kwargs), want)


def compiled_graphs(monkeypatch):
    """A list that gains each graph that the back end compiles."""
    from tenjit.jit.torch.compiled_graph import CompiledGraph

    graphs, build = [], CompiledGraph.__init__
    monkeypatch.setattr(CompiledGraph, "__init__", lambda *a: (build(*a), graphs.append(a[0]))[0])
    return graphs
