"""Which launches of a fused graph feed which, and why they are not one."""

from dataclasses import dataclass

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.groups import Group, buffer_of, forwarded_operands, groups, is_free
from tenjit.dialect.module import CONTROL_FLOW, blocks_of, terminator_of
from tenjit.passes.fuse import Unfused


@dataclass(frozen=True)
class Edge:
    """A launch reads from memory what another has written."""

    #: The number of the other.
    launch: int
    not_fused_because: str


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.groups = graph, groups(graph)
        self._names = dict(zip(graph.inputs, graph.input_names))
        #: For each result, its launch and the member behind it.
        self._writers = {
            result: (number, member)
            for number, group in enumerate(self.groups)
            for result, member in zip(group.results, group.yields)
        }
        #: What control flow may hand to each of its results and arguments.
        self._senders: dict[Tensor, list[Tensor]] = {}
        for flow in (op for op in graph.operations() if op.name in CONTROL_FLOW):
            blocks = blocks_of(flow)
            receivers = [flow.results, *(block.arguments for block in blocks)]
            for sender in [flow, *map(terminator_of, blocks)]:
                for values in receivers:
                    for value, tensor in zip(values, forwarded_operands(graph, sender)):
                        self._senders.setdefault(Tensor(graph, value), []).append(buffer_of(tensor))
        self._outputs = [
            (name, self._origins(buffer_of(tensor)))
            for name, tensor in zip(graph.output_names, graph.outputs)
        ]

    def edges(self, group: Group) -> list[Edge]:
        """One for each launch that it reads, with the reason of the first op that does."""
        reasons: dict[int, str] = {}
        inputs = set(group.inputs)
        for member in (member for member in group.members if not is_free(member)):
            for read in inputs.intersection(x.unview()[0] for x in member.operands):
                for origin in self._origins(read) & self._writers.keys():
                    number, writer = self._writers[origin]
                    noted = self.graph.unfused.get((writer.value, member.value))
                    # Fusion notes all that it refuses, and never sees two segments at once.
                    reasons.setdefault(number, str(noted or Unfused.OTHER_SEGMENT))
        return [Edge(*entry) for entry in sorted(reasons.items())]

    def inputs(self, group: Group) -> list[str]:
        """The model's inputs that it reads."""
        origins = {origin for tensor in group.inputs for origin in self._origins(tensor)}
        return [name for tensor, name in self._names.items() if tensor in origins]

    def outputs(self, group: Group) -> list[str]:
        return [name for name, origins in self._outputs if not origins.isdisjoint(group.results)]

    def _origins(self, tensor: Tensor) -> set[Tensor]:
        found, pending = set(), [tensor]
        while pending:
            if (tensor := pending.pop()) not in found:
                found.add(tensor)
                pending += self._senders.get(tensor, ())
        return found
