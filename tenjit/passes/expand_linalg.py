"""Expands solvers and factorisations into loops, once their derivatives have been taken.

The parts of one factorisation are computed together, and only those that are used. A GPU takes each
step for a whole batch at once. A CPU goes through the batch in a loop, which its threads may share:
large matrices one by one, and small ones a few at a time, with one in each lane of a vector.
With symbolic sides it has both loops, and the call chooses.
"""

from collections.abc import Sequence
from typing import Literal

from tenjit.dialect import Graph, Tensor, control, dims, indexing, linalg, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.linalg.elimination import BLOCK
from tenjit.dialect.slots import SMALL
from tenjit.dialect.types import BOOL
from tenjit.passes import Pass, rewrite
from tenjit.passes.cse import Cse
from tenjit.passes.dce import Dce

#: So many small matrices are factorised at once. A scalar of each then still stays in registers.
LANES = SMALL


class ExpandLinalg(Pass):
    device: Literal["cpu", "cuda"] = "cpu"

    def run(self, graph: Graph) -> None:
        names = {name for name, op in ops.OPS.items() if issubclass(op, linalg.MatrixOp)}
        if names.isdisjoint(graph.op_names):
            return
        rewrite(graph, _in_algorithms, on=linalg.MatrixOp)
        Cse().run(graph)
        Dce().run(graph)
        families: dict[tuple[object, ...], list[Tensor]] = {}
        for part in graph.results_of(names):
            key = type(part.op), part.operation.block, *part.operands
            families.setdefault(key, []).append(part)
        for parts in families.values():
            with graph.before(parts[0].operation):
                for old, new in zip(parts, self._expanded(parts)):
                    old.value.replace_all_uses_with(new.value)
        Dce().run(graph)

    def _expanded(self, parts: Sequence[Tensor]) -> list[Tensor]:
        operands = parts[0].operands
        count = dims.product(operands[0].shape[:-2])
        if self.device == "cuda" or count == 1:
            return linalg.together([part.op for part in parts], *operands)

        def side_by_side() -> list[Tensor]:
            """The sizes are spelt so that the algorithms can tell that they are small."""
            small = [
                linalg.respelt(x, (*x.shape[:-2], *(dims.minimum(n, BLOCK) for n in x.shape[-2:])))
                for x in operands
            ]
            return _by_tiles(parts, small, LANES)

        longest = dims.maximum(*(side for x in operands for side in x.shape[-2:]))
        is_many = dims.estimate(count, LANES) >= LANES // 2
        are_small = fn.sizes(parts[0].graph, [dims.is_negative(longest - BLOCK - 1) * int(is_many)])
        return control.branch(
            are_small.astype(BOOL), side_by_side, lambda: _by_tiles(parts, operands, 1)
        )


def _in_algorithms(tensor: Tensor) -> Tensor | None:
    return None if isinstance(tensor.op, linalg.Algorithm) else tensor.op.expand(*tensor.operands)


def _by_tiles(parts: Sequence[Tensor], operands: Sequence[Tensor], lanes: int) -> list[Tensor]:
    """A loop that takes `lanes` matrices at a time. The last matrix fills up the last tile."""
    graph, count = parts[0].graph, dims.product(operands[0].shape[:-2])
    tiles = dims.ceildiv(count, lanes)

    def tile_of(x: Tensor, number: Dim) -> Tensor:
        lane, i, j = indexing.identity(shape := (lanes, *x.shape[-2:]))
        at = number * lanes + lane
        at = at if count % lanes == 0 else dims.minimum(at, count - 1)
        return x.reshape((count, *shape[1:])).view(shape, (at, i, j))

    def iteration(number: Dim, totals: list[Tensor]) -> list[Tensor]:
        tile = (tile_of(x, number) for x in operands)
        results = linalg.together([part.op for part in parts], *tile)
        return [
            fn.update_at(total, (number, *indexing.identity(x.shape)), x)
            for total, x in zip(totals, results)
        ]

    blanks = [fn.full(graph, (tiles, lanes, *x.shape[-2:]), 0, x.dtype) for x in parts]
    return [
        total.reshape((tiles * lanes, *x.shape[-2:])).narrow(0, 0, count).reshape(x.shape)
        for total, x in zip(control.for_range(graph, (0, tiles, 1), iteration, blanks), parts)
    ]
