"""Makes the seed of the random ops a constant, if the user has chosen one."""

from tenjit.dialect import Graph, ops
from tenjit.dialect.types import INT64
from tenjit.passes import Pass, rewrite


class FixSeed(Pass):
    #: With None, each call draws a fresh seed.
    seed: int | None = None

    def __post_init__(self) -> None:
        self.check("seed", -(2**63) <= (self.seed or 0) < 2**64, "an integer of 64 bits")

    def run(self, graph: Graph) -> None:
        if self.seed is not None:
            wrapped = (self.seed + 2**63) % 2**64 - 2**63
            rewrite(graph, lambda _: graph.constant(wrapped, INT64), on=ops.Seed)
