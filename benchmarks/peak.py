"""A loop of nothing but independent FMAs: the most that one core can do."""

from collections.abc import Callable

from tenjit.compiler.explain.roofline import Loops
from tenjit.compiler.target import host


def fma_loop() -> tuple[Callable[[], object], int]:
    """A function to time, and the floating-point operations in a call of it."""
    loops = Loops(host())
    return loops.multiply, loops.flops
