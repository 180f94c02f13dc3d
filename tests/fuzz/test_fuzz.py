"""A seeded part of the fuzzer's run, and planted bugs that it must catch."""

import numpy as np
import pytest

from tenjit.codegen import builder, elementwise
from tenjit.codegen.cpu import winograd
from tenjit.codegen.loops import Span
from tenjit.dialect import functions as fn
from tenjit.dialect import ops, random
from tenjit.dialect.quantized import Planes
from tenjit.passes import fold_into_weights, limit_attention, narrow_weights, simplify
from tests.fuzz import gradients, philox
from tests.fuzz.cases import Case
from tests.fuzz.check import Failure, check
from tests.fuzz.search import Bundle
from tests.support.harness import CPUS


@pytest.fixture(autouse=True)
def _spills_are_no_failure(monkeypatch):
    """The emulator holds tuned kernels to their registers, which a random epilogue may exceed."""
    monkeypatch.setattr("tests.emulate.ptxas.assert_no_spills", lambda usages: None)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("target", ["host", *CPUS, "cuda"])
def test_random_programs(target, seed):
    """`python -m tests.fuzz FILE` checks the case that a failure prints."""
    _compare_most(Bundle(f"{target}{seed}", [target], ["numpy"], [None]))


@pytest.mark.parametrize("frontend", ["onnx", "export", "backend"])
def test_random_programs_through_another_front_end(frontend):
    _compare_most(Bundle(frontend, ["host"], [frontend], [None]))


@pytest.mark.parametrize("weights", ["f16", "bf16", "q8_0", "q4_0"])
def test_random_programs_with_narrow_weights(weights):
    bundle = Bundle(weights, ["host"], ["numpy"], [weights], most_moves=2)
    assert "narrowed" in repr(bundle.cases)
    _compare_most(bundle)


def test_gradients_of_random_programs():
    assert gradients.check_bundle("1.0")["passed"] >= 3


def test_a_wrong_derivative_is_caught(monkeypatch):
    case = Case.of([((9,), "float32")], ("np.tanh(a)", "math", "x0"))
    monkeypatch.setattr(ops.Tanh, "derivatives", (lambda g, y, x: g * (1.001 - y * y),))
    with pytest.raises(AssertionError, match="the slope is"):
        gradients.check(case)


def _compare_most(bundle):
    cases = bundle.cases
    compared = len(cases) if _passes(Case.joined(cases)) else sum(map(_passes, cases))
    assert compared >= 0.75 * len(cases) > 4, "the front end refused too many"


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


def _truncated(_, weights, storage):
    return (weights.view(np.uint32) & 0xFFFF_0000).view(np.float32).astype(storage)


def _product(weights):
    inputs = [((9, 64), "float32", "spread"), ((64, 70), "float32", "spread", "constant")]
    step = "a @ b", f"narrowed({weights!r}, 1, 0)", "x0", "x1"
    return Case.of(inputs, step, weights=weights)


def _wide_conv(layout):
    inputs = [
        ((1, 32, 16, 16), "float32", "outliers"),
        ((32, 32, 3, 3), "float32", "spread", layout),
    ]
    step = "conv(a, b, ((1, 1), (1, 1), (1, 1), (1, 1)), 1)", "by_patches", "x0", "x1"
    return Case.of(inputs, step)


def _remainder(frontend):
    inputs = [((99,), "int32", "spread")]
    return Case.of(inputs, ("a % b", "jumpy", "x0", 7), frontend=frontend)


#: The remainder of C, whose sign is the dividend's, where Python's is wanted.
_signed_remainder = replaced(fn, "where", lambda where, condition, x, y: where(condition, y, y))
_never_repaired = replaced(winograd.Fallback, "repair", lambda *_: None)

PLANTED = {
    **{
        f"a remainder through {frontend} has the dividend's sign": (
            _signed_remainder,
            _remainder(frontend),
            "after tracing",
        )
        for frontend in ("onnx", "export", "backend")
    },
    "weights are cut to bfloat16, not rounded": (
        replaced(narrow_weights, "_round", _truncated),
        _product("bf16"),
        "after narrow-weights",
    ),
    "q8_0 has the precision of q4_0": (
        replaced(Planes, "rounded", lambda rounded, values, _: rounded(values, "q4_0")),
        _product("q8_0"),
        "after quantize-weights",
    ),
    "q4_0 has scales that are a little large": (
        replaced(Planes, "rounded", lambda rounded, values, to: rounded(values * 1.05, to)),
        _product("q4_0"),
        "after quantize-weights",
    ),
    "Philox has a wrong constant": (
        lambda patch: patch.setattr(random, "GOLDEN", 0),
        Case.of([((99,), "float32")], ("uniform(a, Place(1))", "sized", "x0")),
        "after tracing",
    ),
    "a normal draw is off by 40 ulp": (
        replaced(fn, "sqrt", lambda sqrt, x: sqrt(x) * (1 + 40 * 2.0**-23)),
        Case.of([((99,), "float32")], ("normal(a, Place(1))", "box_muller", "x0")),
        "after tracing",
    ),
    **{
        f"an outlier spreads over Winograd's patch, by {kind} filters": (
            _never_repaired,
            _wide_conv(layout),
            "compiled",
        )
        for kind, layout in [("constant", "constant"), ("input", "rows")]
    },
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


def test_the_oracles_philox_gives_the_known_answers_of_random123():
    for given, wanted in [
        ((0, 0, 0), (0xFF1DAE59, 0x6CD10DF2)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xDD7CE038, 0xF62A4C12)),
    ]:
        assert philox.philox(*np.uint32(given[:2]), given[2]) == wanted


def test_block_quantized_products_are_compared():
    steps = ("quantized(8, 32, 4)", "sized", "x0"), ("a @ b.T", "by_blocks", "x0", "v0")
    assert check(Case.of([((3, 32), "float32")], *steps))["kernel quantized_matmul"] == 1


def test_a_failure_is_shrunk_and_can_be_read_back():
    def no_sums(case):
        if "np.sum" in case.source:
            raise Failure("planted", "it sums")

    bundles = [Bundle(seed, ["host"], ["numpy"]) for seed in range(8)]
    summing = [(x, bundle) for bundle in bundles for x in bundle.cases if "np.sum" in x.source]
    largest, bundle = max(summing, key=lambda pair: len(pair[0].steps))
    smallest, _ = bundle.shrink(largest, Failure("planted"), no_sums, attempts=200)
    assert "np.sum" in smallest.source
    assert len(smallest.steps) < len(largest.steps)
    assert Case.read(str(largest)) == largest
