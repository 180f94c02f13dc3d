"""Gives each output a buffer of its own. The caller may write to a result, so it can share memory
with no input, constant or other result."""

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.groups import is_free


def own_outputs(graph: Graph) -> None:
    outputs: dict[str, Tensor] = {}
    for name, tensor in zip(graph.output_names, graph.outputs):
        borrowed = is_free(tensor) or isinstance(tensor.op, ops.Constant | ops.Weight | None)
        if borrowed or tensor in outputs.values():
            with graph.source(next(iter(tensor.sources), f"output {name!r}")):
                tensor = graph.emit(ops.Copy(), tensor)
        outputs[name] = tensor
    graph.set_outputs(outputs)
