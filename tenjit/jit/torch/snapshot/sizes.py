"""What torch assumed of the symbolic sizes while it traced."""

from typing import Any

import torch
from torch.export import ExportedProgram

from tenjit.dialect import Graph

Size = int | torch.SymInt


def spare_convolutions(mode: Any) -> None:
    """A fake convolution asks about sizes, such as whether the batch is 1, only to choose among
    torch's own kernels. The answers must not become conditions."""
    dispatch = mode.dispatch

    def unrecorded(op: Any, *rest: Any) -> Any:
        if op is not torch.ops.aten.convolution.default:
            return dispatch(op, *rest)
        with mode.shape_env.suppress_guards():
            return dispatch(op, *rest)

    mode.dispatch = unrecorded


def note_squeezes(exported: ExportedProgram) -> None:
    """`squeeze` keeps a symbolic axis, and torch does not record that it must then not be 1."""
    for node in exported.graph.nodes:
        if getattr(node.target, "_opname", None) in ("squeeze", "squeeze_"):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in [axes] if isinstance(axes, int) else axes:
                size = shape[axis] if shape else 1
                if not isinstance(size, int) and size.node.has_hint() and size.node.hint > 1:
                    torch._check(size >= 2)


def bounds(size: Size) -> tuple[Any, Any]:
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return found.lower, found.upper


def require_least(graph: Graph, label: str, least: int) -> None:
    """The importer passes over a lower bound of 2, which torch commonly assumes without need."""
    if least > 0 and label in graph.labels.values():
        message = f"the function was traced for {label} of at least {least}"
        graph.require_at_most(least, graph.symbol(label), message)
