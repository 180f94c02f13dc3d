"""Spells a reduction of a few elements, such as a point's x, y and z, as element-wise ops.

They fuse with whatever is around them, and leave the long axes to the vectors.
"""

import itertools
from functools import partial, reduce

from tenjit.dialect import Graph, Tensor, dims, elementwise, indexing, ops
from tenjit.dialect.types import widened
from tenjit.passes.rewriting import rewrite

MAX_TERMS = 4
#: With fewer results nothing is gained, and a reduction is less to compile.
MIN_RESULTS = 256


def unroll_reductions(graph: Graph) -> None:
    rewrite(graph, _unroll, on=ops.Reduce)


def _unroll(tensor: Tensor) -> Tensor | None:
    op, (x,) = tensor.op, tensor.operands
    assert isinstance(op, ops.Reduce)
    lengths = [x.shape[axis] for axis in op.axes]
    few = dims.product(lengths) in range(1, MAX_TERMS + 1)
    if not few or dims.estimate(tensor.size, MIN_RESULTS) < MIN_RESULTS:
        return None

    def term(places: tuple[int, ...]) -> Tensor:
        fixed, kept = dict(zip(op.axes, places)), iter(indexing.identity(tensor.shape))
        index = [fixed[axis] if axis in fixed else next(kept) for axis in range(x.rank)]
        base, position = x.unview(tuple(index))
        return base.view(tensor.shape, position).astype(widened(x.dtype))

    terms = [term(places) for places in itertools.product(*map(range, map(dims.estimate, lengths)))]
    if op.kind == "sum":  # It starts from 0, and so is never -0.
        terms[0] += 0
    return reduce(partial(elementwise, op.combiner), terms).astype(tensor.dtype)
