"""Corrects AOTAutograd's gradients where they would differ from eager mode's.

AOTAutograd gives a gradient of zeros to a result that the loss does not use. A parameter that only
such results depend on then gets zeros where eager mode gives None, so an optimiser decays it; and
0 * inf spreads NaNs. So the backward graph is pruned of such results before it is compiled.
"""

import operator
import sys
from collections.abc import Callable, Collection, Sequence
from functools import cache
from traceback import walk_stack
from typing import Any
from weakref import ref

import torch
from torch import fx
from torch._functorch.partitioners import default_partition
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.hooks import unserializable_hook

from tenjit.errors import UnsupportedError
from tenjit.frontends.torch.ops.creation import absent_gradient
from tenjit.jit.torch.saved_tensors import save_less
from tenjit.jit.torch.stages import Compiler, eager_budget, in_stages


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Split the joint graph into forward and backward. Random draws are saved, never recomputed."""
    for node in joint.graph.nodes:
        source: Any = node.args[0] if node.target is operator.getitem else node
        is_drawn = torch.Tag.nondeterministic_seeded in getattr(source.target, "tags", ())
        if is_drawn and "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    in_eager_mode = eager_budget(joint.graph)
    save_less(joint, kwargs["num_fwd_outputs"], kwargs.get("static_lifetime_input_indices") or ())
    forward, backward = default_partition(joint, *args, **kwargs)
    backward.meta["budget"] = in_eager_mode
    return forward, backward


def inner_results(module: fx.GraphModule) -> list[int]:
    """The positions of the results that the graph also uses in further differentiable ops."""

    def is_differentiable(node: Any) -> bool:
        values = pytree.tree_leaves(getattr(node, "meta", {}).get("example_value"))
        return any(getattr(value, "grad_fn", None) for value in values)

    results: Any = module.graph.output_node().args[0]
    inner = (is_differentiable(x) and any(map(is_differentiable, x.users)) for x in results)
    return [number for number, is_inner in enumerate(inner) if is_inner]


def prepare_backward(results: Sequence[Any], inner: Sequence[int], metadata: Any) -> None:
    """After a forward call, have autograd pass None as the gradient of each unused result.

    Autograd sees only the part of an `inner` result's gradient that comes from outside the graph,
    so a request for that gradient is refused. `metadata` identifies the graph's node in autograd.
    """
    tensors = (x for result in results for x in (result, getattr(result, "_base", None)))
    for node in (getattr(x, "grad_fn", None) for x in tensors):
        if node and getattr(getattr(node, "_forward_cls", None), "metadata", None) is metadata:
            node.set_materialize_grads(False)
            for number in inner:
                _refuse_inspection(results[number])
            return


def _refuse_inspection(result: torch.Tensor) -> None:
    tensor = ref(result)

    @unserializable_hook
    def check(_: Any) -> None:
        x = tensor()
        if len(hooks() or ()) > 1 or (x is not None and (x.retains_grad or _is_asked_for(x))):
            raise UnsupportedError(
                "retain_grad, a hook or torch.autograd.grad asks for the gradient of a result that"
                " the compiled function also computes with: compile the parts around it apart"
            )

    hooks = result.register_hook(check).hooks_dict_ref  # They outlive the tensor.


def _is_asked_for(x: torch.Tensor) -> bool:
    """Autograd does not tell a hook which gradients it will return, but its caller's frame does."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
    calls = (frame for frame in frames if frame.f_code is torch.autograd.grad.__code__)
    return any(x is each for call in calls for each in pytree.tree_leaves(call.f_locals["inputs"]))


def backward_pass(module: fx.GraphModule, compiler: Compiler) -> Callable[[list[Any]], Any]:
    """A function that runs the backward graph, compiled once for each set of absent tangents."""
    nodes = module.graph.find_nodes(op="placeholder")
    tangents = [number for number, node in enumerate(nodes) if node.name.startswith("tangents")]

    @cache
    def without(*absent: int) -> Callable[[list[Any]], Any]:
        pruned = _pruned(module, tangents, absent) if absent else module
        return in_stages(pruned, module.meta["budget"], compiler)

    return lambda arguments: without(*[n for n in tangents if arguments[n] is None])(arguments)


def _pruned(module: fx.GraphModule, tangents: Sequence[int], absent: Collection[int]) -> Any:
    """The backward graph without the tangents that are None.

    As in autograd, a value that depends only on absent tangents is absent too. Where an op mixes
    absent operands with others, they count as zeros.
    """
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
