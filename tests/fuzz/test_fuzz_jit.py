"""A seeded part of the differential test of `jit`, and bugs that it has to find."""

import pytest

from tenjit.frontends.numpy.memory import Storage
from tenjit.jit.numpy.flow.heap import Heap
from tenjit.jit.numpy.guards import Guards
from tenjit.jit.numpy.results import ResultBuilder
from tests.fuzz import jit_flow, jit_numpy


def test_a_seeded_part():
    counts = jit_numpy.run(examples=45, seed=0, shrinks=False)
    assert counts["calls"] > 150 and counts["live"] > 0


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (Guards, "require_equal", lambda self, source: source.value),
        (ResultBuilder, "replay_writes", lambda self: None),
        (ResultBuilder, "_must_be_a_view", lambda self, buffer: False),
    ],
    ids=["numbers have no guards", "writes are lost", "views are copies"],
)
def test_a_planted_bug_is_found(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(jit_numpy.Mismatch):
        jit_numpy.run(examples=200, seed=0, shrinks=False)


def test_a_seeded_part_of_the_loops_and_branches():
    assert jit_flow.run(examples=10, seed=10)["refused"] < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [(Storage, "leaders", []), (Heap, "restore", lambda self: None)],
    ids=["a twin does not follow", "a side keeps its writes"],
)
def test_a_planted_bug_in_control_flow_is_found(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(jit_numpy.Mismatch):
        jit_flow.run(examples=300, seed=0)
