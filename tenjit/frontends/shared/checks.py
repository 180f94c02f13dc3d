"""How a decomposition rejects its arguments."""

from tenjit.errors import ModelError


def expect(condition: object, expectation: str) -> None:
    """Reject a use that breaks a rule of its op."""
    if not condition:
        raise ModelError(f"expected {expectation}")
