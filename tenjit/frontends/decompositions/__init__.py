"""Composite ops that several front ends share, written as plain functions over `Tensor`.

Each module holds one topic. This file holds the two ways in which they reject their arguments:
`expect` while compiling, and `ensure` at run time.
"""

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.types import INT64
from tenjit.errors import ModelError


def expect(condition: object, expectation: str) -> None:
    """Fail the compilation with "expected ..." unless `condition` holds."""
    if not condition:
        raise ModelError(f"expected {expectation}")


def ensure(conditions: Tensor, message: str) -> None:
    """Make a call of the compiled model fail unless every element of `conditions` is true."""
    failures = fn.reduce((~conditions).astype(INT64), "sum", range(conditions.rank))
    conditions.graph.require(control.bind_sizes(failures, message)[0], message)
