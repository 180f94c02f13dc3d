"""Keeps the results that a loss does not use out of the backward pass.

AOTAutograd would give each a gradient of zeros. Then a parameter that only such results depend on
gets zeros where eager gives None, and so decays in an optimiser; and 0 * inf spreads NaNs.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from tenjit.frontends.torch.ops.creation import absent_gradient

Compiler = Callable[[fx.GraphModule], Callable[[list[Any]], Any]]


def pass_none(results: Sequence[Any], is_ours: Callable[[Any], bool]) -> None:
    """Have autograd pass None for those of a forward graph's `results` that are not used."""
    for result in results:
        for tensor in result, getattr(result, "_base", None):
            if is_ours(node := getattr(tensor, "grad_fn", None)):
                node.set_materialize_grads(False)  # type: ignore[union-attr]
                return


def backward_pass(module: fx.GraphModule, compiler: Compiler) -> Callable[[list[Any]], Any]:
    """What runs `module`. It compiles once for each set of tangents that are None."""
    nodes = module.graph.find_nodes(op="placeholder")
    tangents = [number for number, node in enumerate(nodes) if node.name.startswith("tangents")]

    @cache
    def without(*absent: int) -> Callable[[list[Any]], Any]:
        return compiler(_pruned(module, tangents, absent) if absent else module)

    return lambda arguments: without(*[n for n in tangents if arguments[n] is None])(arguments)


def _pruned(module: fx.GraphModule, tangents: Sequence[int], absent: Collection[int]) -> Any:
    """As in autograd, what follows only from absent gradients is absent. Beside others it is 0."""
    graph = fx.Graph()
    output = graph.output(graph.graph_copy(module.graph, {}))
    inputs = graph.find_nodes(op="placeholder")
    #: For each tensor that depends on a tangent, whether it is absent.
    is_absent = {inputs[number]: number in absent for number in tangents}
    for node in list(graph.nodes)[len(inputs) : -1]:
        operands = [x for x in node.all_input_nodes if x in is_absent]
        if operands and isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            is_absent[node] = all(map(is_absent.get, operands))
        for operand in [] if is_absent.get(node) else filter(is_absent.get, operands):
            example = operand.meta["val"]
            shape = [size if isinstance(size, int) else None for size in example.shape]
            with graph.inserting_before(node):
                zeros = graph.call_function(absent_gradient, (shape, example.dtype, example.device))
            zeros.meta["val"] = example
            node.replace_input_with(operand, zeros)
    output.args = fx.map_arg(output.args, lambda x: None if is_absent.get(x) else x)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)
