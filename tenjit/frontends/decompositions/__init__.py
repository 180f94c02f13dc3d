"""Decompositions that several front ends share: plain functions over `Tensor`, a topic a file.

How a decomposition rejects its arguments.
"""

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.types import INT64
from tenjit.errors import ModelError


def expect(condition: object, expectation: str) -> None:
    """Reject a use that breaks a rule of its op."""
    if not condition:
        raise ModelError(f"expected {expectation}")


def ensure(conditions: Tensor, message: str) -> None:
    """Fail the call unless all of these bools are true."""
    failures = fn.reduce((~conditions).astype(INT64), "sum", range(conditions.rank))
    conditions.graph.require(control.bind_sizes(failures, message)[0], message)
