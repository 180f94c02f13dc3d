"""The smallest case of each bug that the fuzzer has found."""

import pytest

from tests.fuzz.cases import Block, Case, Input, Step
from tests.fuzz.check import check

FINDINGS = {
    "a product of bytes that is one word deep": Case.of(
        [((17, 4), "uint8"), ((4, 64), "int8", "spread", "constant")],
        ("a.astype(np.int32)", "cast", "x0"),
        ("a.astype(np.int32)", "cast", "x1"),
        ("a @ b", "summed", "v0", "v1"),
    ),
    "a convolution of bytes with one filter in each group": Case.of(
        [((2, 8, 5), "uint8"), ((2, 4, 1), "int32", "whole", "constant")],
        ("a.astype(np.int32)", "cast", "x0"),
        ("conv(a, b, ((1,), (1,), (0,), (0,)), 2)", "convolved", "v0", "x1"),
    ),
    "a window over nothing but padding": Case(
        (Input("x0", ((2, 64, 3), (2, 64, 0)), "float64"),),
        (Step("v0", "pool(a, 'sum', (1,), ((2,), (1,), (1,), (1,)))", ("x0",), "summed"),),
        ("v0",),
    ),
    "the first of no indices": Case(
        (Input("x0", ((1, 67), (2, 13)), "float32"), Input("x1", ((17,), (0,)), "int64")),
        (
            Step("v0", "np.take(a, b % a.shape[1], 1)", ("x0", "x1"), "indexed"),
            Step("v1", "a[:, :1]", ("v0",), "viewed"),
            Step("v2", "np.any(a, (0, 1), keepdims=True)", ("v1",), "decided"),
        ),
        ("v2",),
    ),
    "two lanes with a stride of four": Case.of(
        [((3, 2, 4), "int8", "spread"), ((2, 1), "int8")], ("a // b", "exact", "x0", "x1")
    ),
    "a constant folded in a loop whose carry changes its size": Case(
        (Input("x0", ((3,),), "float32"), Input("x1", ((3,),), "float32", layout="constant")),
        (
            Block(
                "v2",
                count=2,
                carry="x0",
                steps=(
                    Step("v0", "-a", ("x1",), "exact"),
                    Step("v1", "np.concatenate([a, b])", ("x0", "v0"), "monotone"),
                ),
            ),
        ),
        ("v2",),
    ),
    "the least integer, modulo a symbolic size": Case(
        (
            Input("x0", ((7,), (4,)), "float32"),
            Input("x1", ((8, 8), (8, 8)), "int64", "extreme", "constant"),
        ),
        (Step("v0", "np.take(a, b % a.shape[0])", ("x0", "x1"), "indexed"),),
        ("v0",),
    ),
    "a row that only an empty view names": Case(
        (
            Input("x0", ((2, 3), (0, 1)), "float64"),
            Input("x1", ((3, 64), (1, 64)), "float64"),
            Input("x2", ((64, 0), (64, 0)), "float64"),
        ),
        (
            Step("v0", "a @ b", ("x0", "x1"), "summed"),
            Step("v1", "a @ b", ("v0", "x2"), "summed"),
            Step("v2", "a.reshape(-1)", ("v1",), "viewed"),
        ),
        ("v2",),
    ),
    "a sum with a symbolic size that wraps": Case(
        (Input("x0", ((7,), (4,)), "float32"),),
        (Step("v0", "baked(np.int32([2**31 - 5])) + a.shape[0] < 0", ("x0",), "sized"),),
        ("v0",),
    ),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_finding(finding):
    assert check(FINDINGS[finding])["results"] >= 1


@pytest.mark.parametrize("reader", ["np.cumsum(a, 1)", "a.T + 1"])
@pytest.mark.parametrize("length, widths", [(17, (2, 1)), (18, (0, 2)), (17, (0, 3)), (16, (3, 1))])
def test_a_tile_that_crosses_a_border_stays_in_its_buffer(reader, length, widths):
    steps = (
        Step("v0", f"np.pad(a, [(0, 0), {widths}], 'edge')", ("x0",), "monotone"),
        Step("v1", reader, ("v0",), "summed"),
    )
    case = Case((Input("x0", ((8, length),), "int32"),), steps, ("v1",))
    assert check(case)["results"] >= 1


@pytest.mark.parametrize("target", ["host", "cuda"])
@pytest.mark.parametrize("lengths", [(0,), (3, 0)], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("reader", ["np.sum(a, 2)", "np.sum(a, (1, 2))", "a @ a.mT"])
def test_a_sum_over_an_empty_gather_checks_no_index(target, lengths, reader):
    inputs = (
        Input("x0", tuple((2, 2, n) for n in lengths), "float32"),
        Input("x1", tuple((n,) for n in lengths), "int64"),
    )
    steps = (
        Step("v0", "np.take(a, b % a.shape[2], 2)", ("x0", "x1"), "indexed"),
        Step("v1", reader, ("v0",), "summed"),
    )
    assert check(Case(inputs, steps, ("v1",), target))["results"] >= 1
