"""Erases the ops that no output needs. Conditions on sizes stay."""

from tenjit.dialect import Graph


def dce(graph: Graph) -> None:
    for tensor in reversed(graph.tensors()):
        if not tensor.is_used and tensor.op is not None:
            graph.erase(tensor)
