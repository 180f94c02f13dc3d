"""Makes the seed of the random ops a constant, if the user has chosen one."""

from tenjit.dialect import Graph, ops
from tenjit.dialect.types import INT64
from tenjit.passes import rewrite


def fix_seed(graph: Graph, seed: int | None = None) -> None:
    if seed is not None:
        wrapped = (seed + 2**63) % 2**64 - 2**63
        rewrite(graph, lambda _: graph.constant(wrapped, INT64), on=ops.Seed)
