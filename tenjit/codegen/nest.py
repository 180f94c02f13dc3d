"""Chooses the loops over a domain from the way that they would walk through memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tenjit.codegen.elements import Point
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index, Variable
from tenjit.dialect.groups import Group
from tenjit.dialect.types import FLOATS
from tenjit.target import Processor


def vector_lanes(group: Group, target: Processor) -> int:
    """As many lanes as fill a register with the group's widest type of number."""
    floats = [m.dtype for m in group.members if m.dtype in FLOATS]
    return min(map(target.lanes, floats or [tensor.dtype for tensor in group.yields]))


@dataclass(frozen=True)
class Nest:
    #: Outermost first. The last is the one to vectorise.
    loops: list[Index]
    #: The loops that run over reduced axes.
    reduced: set[Index]
    #: Each axis of the domain, in terms of the loops.
    axes: Point
    #: Whether some tensor is contiguous along the last loop but one, and not along the last.
    transposes: bool

    @staticmethod
    def plan(domain: dims.Shape, offsets: Sequence[Dim], reduced: Collection[Dim] = ()) -> "Nest":
        """Loops in the order of the first offset's memory, split and merged to suit them all."""
        axes, loops = indexing.split_axes(indexing.axes_of(indexing.identity(domain)), offsets)
        offsets = [dims.substitute(offset, axes) for offset in offsets]
        inner = dims.variables(*(axes[axis] for axis in reduced if isinstance(axis, Index)))
        strides = {loop: [indexing.stride(offset, loop) for offset in offsets] for loop in loops}
        loops.sort(key=lambda loop: _distance(strides[loop]), reverse=True)

        runs: list[list[Index]] = []
        for loop in loops:
            last = runs[-1][-1] if runs else None
            if last and (last in inner) == (loop in inner) and _continues(last, loop, strides):
                runs[-1].append(loop)
            else:
                runs.append([loop])
        across = next((run for run in runs[:-1] if 1 in strides[run[-1]]), None)
        transposes = across is not None and any(
            along == 1 and last not in (0, 1)
            for along, last in zip(strides[across[-1]], strides[loops[-1]])
        )
        if across and transposes:
            runs.remove(across)
            runs.insert(-1, across)

        merged, values = [], dict[Variable, Dim]()
        for number, run in enumerate(runs):
            extents = tuple(loop.extent for loop in run)
            merged.append(Index(f"loop{number}", dims.product(extents)))
            values.update(zip(run, indexing.unravel(merged[-1], extents)))
        return Nest(
            merged,
            {loop for loop, run in zip(merged, runs) if run[0] in inner},
            {axis: dims.substitute(value, values) for axis, value in axes.items()},
            transposes,
        )

    def point(self, turns: Point) -> Point:
        """The point of the domain that the loops are at."""
        return {**self.axes, **turns}


def _distance(strides: Sequence[Dim | None]) -> float:
    """The step in memory of the first tensor that moves with a loop."""
    moving = next((stride for stride in strides if stride != 0), 0)
    return 1.5 if moving is None else abs(dims.estimate(moving))


def _continues(outer: Index, inner: Index, strides: dict[Index, list[Dim | None]]) -> bool:
    extents = outer.extent, inner.extent
    return all(
        near is not None and indexing.is_contiguous(extents, (far, near), unit=near)
        for far, near in zip(strides[outer], strides[inner])
    )
