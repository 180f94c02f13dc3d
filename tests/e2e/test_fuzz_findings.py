"""The smallest case of each bug that the fuzzer has found."""

import pytest

from tests.fuzz.cases import Case
from tests.fuzz.check import check

FINDINGS = {
    "a product of bytes that is one word deep": Case.of(
        [((17, 4), "uint8"), ((4, 64), "int8", "spread", "constant")],
        ("a.astype(np.int32)", "cast", "x0"),
        ("a.astype(np.int32)", "cast", "x1"),
        ("a @ b", "summed", "v0", "v1"),
    ),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_finding(finding):
    assert check(FINDINGS[finding])["results"] == 1
