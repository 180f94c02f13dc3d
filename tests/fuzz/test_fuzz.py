"""A seeded part of the fuzzer's run, and planted bugs that it must catch."""

import numpy as np
import pytest

from tenjit.codegen import builder, elementwise
from tenjit.codegen.loops import Span
from tenjit.dialect import ops
from tenjit.passes import fold_into_weights, limit_attention, simplify
from tests.fuzz.cases import Case
from tests.fuzz.check import Failure, check
from tests.fuzz.search import Batch, bundles
from tests.support.harness import CPUS


@pytest.fixture(autouse=True)
def _spills_are_no_failure(monkeypatch):
    """The emulator holds tuned kernels to their registers, which a random epilogue may exceed."""
    monkeypatch.setattr("tests.emulate.ptxas.assert_no_spills", lambda usages: None)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("target", ["host", *CPUS, "cuda"])
def test_random_programs(target, seed):
    """`python -m tests.fuzz FILE` checks the case that a failure prints."""
    compared = 0
    for bundle in bundles(Batch(f"{target}{seed}", 14, (target,)).cases):
        if _passes(Case.joined(bundle)):
            compared += len(bundle)
        else:
            compared += sum(map(_passes, bundle))
    assert compared >= 10, "the front end refused too many"


def _passes(case):
    try:
        return not check(case)["refused"]
    except Failure:
        print(case)
        raise


def body(op, function):
    return lambda patch: patch.setitem(elementwise.BODIES, op, function)


def replaced(owner, name, change):
    """`change` takes the original and its arguments."""

    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: change(original, *arguments))

    return plant


PLANTED = {
    "exp is off by 20 ulp": (
        body(ops.Exp, lambda x: elementwise.math.exp(x) * (1 + 20 * 2.0**-23)),
        Case.of([((99,), "float32", "spread")], ("np.exp(a)", "math", "x0")),
        "compiled",
    ),
    "a division rounds twice": (
        body(ops.Div, lambda x, y: x * (1 / y)),
        Case.of([((99,), "float32", "spread")] * 2, ("a / b", "divided", "x0", "x1")),
        "compiled",
    ),
    "max drops a NaN": (
        body(ops.Max, builder.larger),
        Case.of([((99,), "float32", "special")] * 2, ("np.maximum(a, b)", "ordered", "x0", "x1")),
        "compiled",
    ),
    "halves are not rounded between ops": (
        replaced(elementwise, "rounded", lambda _, value, *rest: value.astype(np.dtype("float32"))),
        Case.of(
            [((99,), "float16", "spread")] * 2,
            ("a + b", "exact", "x0", "x1"),
            ("a - b", "exact", "v0", "x1"),
        ),
        "compiled",
    ),
    "a long sum loses its last term": (
        replaced(Span, "whole", lambda whole, extent: whole(extent - (extent == 20001))),
        Case.of([((20001, 3), "float32")], ("np.cumsum(a, 0)", "summed", "x0")),
        "compiled",
    ),
    "adding 0.0 is dropped": (
        replaced(simplify, "is_negative_zero", lambda _, value: value == 0),
        Case.of([((400,), "float32", "special")], ("a + b", "contracted", "x0", 0.0)),
        "after simplify",
    ),
    "a folded scale is a little off": (
        replaced(fold_into_weights, "_scaled_weights", lambda fold, w, s: fold(w, s * 1.0001)),
        Case.of(
            [((9, 17), "float32", "spread"), ((17, 5), "float32", "spread", "constant")],
            ("a @ b", "folded", "x0", "x1"),
            ("a * b", "contracted", "v0", 0.1),
        ),
        "after fold-into-weights",
    ),
    "attention skips a key that counts": (
        replaced(limit_attention.fn, "positions", lambda positions, *given: positions(*given) - 1),
        Case.of(
            [((40, 8), "float32", "spread")] * 3 + [((40, 40), "bool")],
            ("a @ b.mT", "folded", "x0", "x1"),
            ("np.where(a, b, c)", "monotone", "x3", "v0", -np.inf),
            ("a.max(-1, keepdims=True)", "ordered", "v1"),
            ("a - b", "contracted", "v1", "v2"),
            ("np.exp(a)", "weighed", "v3"),
            ("a.sum(-1, keepdims=True)", "summed", "v4"),
            ("a / b", "rescaled", "v4", "v5"),
            ("a @ b", "attended", "v6", "x2"),
        ),
        "compiled",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_the_tolerance_leaves_no_room_for_a_planted_bug(bug, monkeypatch):
    plant, case, stage = PLANTED[bug]
    assert check(case)["results"] == 1
    plant(monkeypatch)
    with pytest.raises(Failure, match=f"^{stage}: in call 0, v. is wrong"):
        check(case)


def test_a_failure_is_shrunk_and_can_be_read_back():
    def no_sums(case):
        if "np.sum" in case.source:
            raise Failure("planted", "it sums")

    batch = Batch("planted", 100, ("host",))
    largest = max((x for x in batch.cases if "np.sum" in x.source), key=lambda x: len(x.steps))
    smallest, _ = batch.shrink(largest, Failure("planted"), no_sums, attempts=200)
    assert "np.sum" in smallest.source
    assert len(smallest.steps) < len(largest.steps)
    assert Case.read(str(largest)) == largest
