"""Cuts a backward graph into stages, so that it needs no more memory than eager mode.

A compiled graph holds all its arguments and results for the whole call. Eager mode frees each saved
tensor after its last use, and allocates each gradient only when it computes it. Between stages, so
does this. Each stage is compiled apart, so there are as few as will do.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import fx
from torch._ops import HigherOrderOperator

from tenjit.frontends.torch.ops.views import base_of
from tenjit.jit.torch.saved_tensors import (
    IS_REDONE,
    channels_first,
    channels_last,
    is_cheap,
    is_image,
    is_size,
    is_view,
    nbytes,
)

#: Makes a function from a list of arguments to the results of a graph.
Compiler = Callable[[fx.GraphModule], Callable[[list[Any]], Any]]

MAX_STAGES = 6
#: Stages have to save so many bytes.
LEAST_GAIN = 1 << 20
#: A stage starts with one of these, whose operands are in memory anyway.
_STARTS = {"mm", "bmm", "addmm", "convolution_backward", "attention_backward"}
_STARTS |= {"max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"}
#: An arena has about so many bytes of scratch, and its slots are so much larger than their use.
SCRATCH, ARENA_SLACK = 2 << 20, 1.4


class LiveRanges:
    """An estimate of a graph's memory. Positions count its nodes."""

    def __init__(self, graph: fx.Graph) -> None:
        self.nodes = list(graph.nodes)
        position = {node: n for n, node in enumerate(self.nodes)}
        readers: dict[fx.Node, list[fx.Node]] = {x: [] for x in self.nodes if not is_view(x)}
        for node in readers:
            for operand in [] if is_size(node) else node.all_input_nodes:
                readers[base_of(operand)].append(node)
        ranges = [(0, 0, 0, False)]
        for node, users in readers.items():
            is_callers = node.op == "placeholder" and node.name.startswith("primals")
            if users and not is_callers and users[0].target is not operator.getitem:
                is_fused = len(users) == 1 and is_cheap(users[0])
                start = -1 if node.op == "placeholder" else position[node]
                ranges.append((start, position[users[-1]], nbytes(node), is_fused))
            if _name(node) == "convolution_backward":  # The padded image, and Winograd's filters.
                _, image, filters = map(nbytes, node.args[:3])  # type: ignore[arg-type]
                ranges.append((position[node], position[node], image + 4 * filters, False))
        self.starts, self.ends, self.sizes, self.is_fused = map(np.array, zip(*ranges))
        self.is_fused &= self.starts >= 0
        self.end = len(self.nodes) - 1

    def peak(self, chosen: Any) -> int:
        """The most bytes of the `chosen` values that are in memory at once."""
        changes, sizes = np.zeros(self.end + 3, np.int64), self.sizes * (chosen & ~self.is_fused)
        np.add.at(changes, self.starts + 1, sizes)
        np.subtract.at(changes, self.ends + 2, sizes)
        return int(changes.cumsum().max())

    def live_at(self, cut: int) -> Any:
        return (self.starts < cut) & (cut <= self.ends)

    def needed(self, start: int, stop: int) -> int:
        """The bytes of a stage's arguments, results and arena, and of what waits for later ones."""
        held = self.sizes[self.live_at(start) | self.live_at(stop)].sum()
        return int(held + ARENA_SLACK * self.peak((start <= self.starts) & (self.ends < stop)))

    def cuts(self, budget: float) -> list[int]:
        """Where each stage starts, and where the last one ends."""
        places, previous = [], 0
        for n, node in enumerate(self.nodes):
            if previous and _name(node) in _STARTS:
                places.append(previous + 1)  # With what is computed again for it.
            if node.op == "call_function" and not is_view(node) and IS_REDONE not in node.meta:
                previous = n
        while self.needed(0, self.end) > budget + LEAST_GAIN:
            cuts = [0]
            while len(cuts) <= MAX_STAGES:
                cuts.append(self._next_cut(cuts[-1], [*places, self.end], budget))
                if cuts[-1] == self.end:
                    return cuts
            budget = budget * 1.05 + LEAST_GAIN / 8
        return [0, self.end]

    def _next_cut(self, start: int, places: list[int], budget: float) -> int:
        """The end of the longest stage that fits, or that needs no more than the shortest."""
        needs = {n: self.needed(start, n) for n in places if n > start}
        limit = max(budget, min(needs.values()))
        fitting = [n for n, needed in needs.items() if needed <= limit]
        is_inner = (self.starts >= 0) & (self.ends < self.end)
        # The fewer values cross a cut, the less it keeps from being fused.
        return min(fitting[:-3:-1], key=lambda n: self.sizes[self.live_at(n) & is_inner].sum())


def eager_budget(joint: fx.Graph) -> int:
    """The bytes that eager mode holds when the backward pass starts, less our scratch. At least
    those of the gradients, which the last stage holds in any case."""
    ranges = LiveRanges(joint)
    tags = [node.meta.get("partitioner_tag") for node in ranges.nodes]
    start = tags.index("is_backward") if "is_backward" in tags else ranges.end
    saved, gradients = (int(ranges.sizes[ranges.live_at(cut)].sum()) for cut in (start, ranges.end))
    return max(saved - SCRATCH, gradients)


def in_stages(
    module: fx.GraphModule, budget: int, compiler: Compiler
) -> Callable[[list[Any]], Any]:
    """Compile `module` to run in about `budget` bytes. The result may empty its list."""
    ranges, arguments = LiveRanges(module.graph), module.graph.find_nodes(op="placeholder")
    cuts = ranges.cuts(budget)
    if len(cuts) == 2 or not all(map(_is_movable, ranges.nodes)):
        return compiler(module)
    output = module.graph.output_node()
    wanted, stages = dict.fromkeys(output.all_input_nodes), list[Any]()
    returned = set(map(base_of, wanted))
    for start, stop in reversed(list(pairwise(cuts))):
        own = [node for node in ranges.nodes[start:stop] if node.op != "placeholder"]
        results = [node for node in own if node in wanted]
        graph, inputs = _stage(own, results, list(filter(is_size, arguments)), returned)
        dying = [node for node in inputs if node not in wanted]
        stages.insert(0, (compiler(fx.GraphModule(module, graph)), inputs, results, dying))
        wanted |= dict.fromkeys(inputs)

    def run(given: list[Any]) -> Any:
        values = dict(zip(arguments, given))
        given.clear()
        for stage, inputs, results, dying in stages:
            values.update(zip(results, stage([values[node] for node in inputs])))
            for node in dying:
                del values[node]
        return fx.map_arg(output.args[0], values.__getitem__)

    return run


def _name(node: fx.Node) -> str | None:
    return getattr(node.target, "_opname", None)


def _is_movable(node: fx.Node) -> bool:
    """Whether a node has no effect, no subgraph, and no size that depends on the data."""
    is_plain = not isinstance(node.target, HigherOrderOperator) and not node.is_impure()
    return node.op != "call_function" or (is_plain and not node.meta.get("unbacked_bindings"))


def _stage(
    own: Sequence[fx.Node], results: Sequence[fx.Node], sizes: list[fx.Node], returned: set[fx.Node]
) -> tuple[fx.Graph, list[fx.Node]]:
    """A graph that computes `results`, and the nodes that are its arguments. It makes the views and
    sizes of earlier stages again. Images that are not `returned` pass channels-last."""
    graph, members = fx.Graph(), set(own)
    copies, inputs = dict[fx.Node, fx.Node](), list[fx.Node]()

    def is_turned(node: fx.Node) -> bool:
        return is_image(node) and node.op != "placeholder" and base_of(node) not in returned

    def copy(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        is_free = is_view(node) or is_size(node) or node.op == "get_attr"
        if node in members or (is_free and node.op != "placeholder"):
            copies[node] = graph.node_copy(node, copy)
            return copies[node]
        with graph.inserting_before(None):
            copies[node] = argument = graph.placeholder(node.name)
        inputs.insert(0, node)
        argument.meta = {"val": node.meta["val"]}
        if is_turned(node):
            example = node.meta["val"].movedim(1, -1)
            argument.meta["val"] = example.new_empty(example.shape)
            copies[node] = channels_first(argument, node)
        return copies[node]

    for node in [*sizes, *own]:
        copy(node)
    graph.output([channels_last(copies[x]) if is_turned(x) else copies[x] for x in results])
    return graph, inputs
