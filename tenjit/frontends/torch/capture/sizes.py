"""What torch assumed of the symbolic sizes while it traced."""

from collections.abc import Sequence

import torch

from tenjit.dialect import Graph


class Assumptions:
    def __init__(self, sizes: Sequence[Sequence[int | torch.SymInt]]) -> None:
        """`sizes` are those of each leaf of the arguments, as the function saw them."""
        self._sizes = [size for leaf in sizes for size in leaf]
        self._symbols = [size for size in self._sizes if isinstance(size, torch.SymInt)]
        self._guards = None
        if self._symbols:
            self._solver = self._symbols[0].node.shape_env
            self._guards = self._solver.produce_guards_expression(
                self._symbols, ignore_static=False
            )

    def hold(self, sizes: Sequence[tuple[int, ...]]) -> bool:
        pairs = list(zip(self._sizes, (size for leaf in sizes for size in leaf)))
        if any(isinstance(traced, int) and traced != size for traced, size in pairs):
            return False
        symbols = [size for traced, size in pairs if isinstance(traced, torch.SymInt)]
        return not self._guards or self._solver.evaluate_guards_expression(self._guards, symbols)


def is_fixed(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or size.node.expr.is_number


def require_least(graph: Graph, label: str, size: torch.SymInt) -> None:
    """Importers pass over a lower bound of 2, which torch commonly assumes without need."""
    least = int(size.node.shape_env.bound_sympy(size.node.expr).lower)
    if least > 0 and label in graph.labels.values():
        message = f"the function was traced for {label} of at least {least}"
        graph.require_at_most(least, graph.symbol(label), message)
