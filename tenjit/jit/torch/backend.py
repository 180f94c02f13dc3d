"""`torch.compile(module, backend="tenjit")`: AOTAutograd, with tenjit for each of its graphs.

Autocast, aliasing, mutation and autograd are torch's to work out. What arrives here is a functional
graph of ATen ops, whose parameters are inputs like any other.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

from tenjit.compiler.options import Options
from tenjit.errors import UnsupportedError
from tenjit.frontends.torch import dispatch
from tenjit.jit.torch import boundary, gradients, guards, transformer
from tenjit.jit.torch.compiled_graph import CompiledGraph, RoundedGraph, rounded_weights


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """`options` are the fields of `tenjit.Options`."""
    return compile_graph(module, examples, Options.from_keywords(options or {}), _leave_to_torch)


def _leave_to_torch(error: UnsupportedError) -> None:
    warnings.warn(f"tenjit leaves a graph to PyTorch: {error}", RuntimeWarning, stacklevel=2)


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    refuse: Callable[[UnsupportedError], None],
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. If `refuse` returns, torch runs what tenjit cannot."""
    title = InstructionTranslator.current_tx().f_code.co_name
    forward: list[Any] = []

    def lower(graph: fx.GraphModule, parameters: Sequence[int] = ()) -> Any:
        outer, inner = boundary.split(graph)
        try:
            if options.weights and (weights := rounded_weights(inner, parameters)):
                return partial(outer, RoundedGraph(inner, title, options, weights))
            is_idle = not any(node.op == "call_function" for node in inner.graph.nodes)
            is_idle = is_idle and not inner.graph.output_node().all_input_nodes
            return partial(outer, list if is_idle else CompiledGraph(inner, title, options))
        except UnsupportedError as error:
            refuse(error)
            return lambda arguments: graph(*arguments)

    def lower_inference(graph: fx.GraphModule, _: Any) -> Any:
        return _boxed(lower(graph, TracingContext.get().fw_metadata.static_input_indices))  # type: ignore[union-attr]

    def lower_forward(graph: fx.GraphModule, _: Any) -> Any:
        forward.append(TracingContext.get().fw_metadata)
        return _boxed(lower(graph))

    nodes = module.graph.find_nodes(op="placeholder")
    given = {n: x for n, x in zip(nodes, examples) if isinstance(x, torch.Tensor)}
    guards.guard_hooks()
    guards.guard_integers(module)
    try:
        if written := [node._dynamo_source for node in given if _is_written(node)]:
            guards.guard_aliasing({n._dynamo_source: x for n, x in given.items()}, written)
    except UnsupportedError as error:
        refuse(error)
        return module.forward
    transformer.follow_autocast(module)
    # A donated buffer would forbid `retain_graph`, and no kernel here overwrites its inputs.
    with torch._functorch.config.patch(donated_buffer=False), dispatch.overridden():
        compiled = aot_autograd(
            inference_compiler=lower_inference,
            fw_compiler=lower_forward,
            bw_compiler=lambda graph, _: _boxed(gradients.backward_pass(graph, lower)),
            decompositions=dispatch.decompositions(),
            keep_inference_input_mutations=True,
        )(module, examples)
    if not forward:
        return compiled

    def is_ours(node: Any) -> bool:
        return getattr(getattr(node, "_forward_cls", None), "metadata", None) is forward[0]

    def call(*arguments: Any) -> Any:
        gradients.pass_none(results := compiled(*arguments), is_ours)
        return results

    return call


def _is_written(placeholder: fx.Node) -> bool:
    """Dynamo ran the graph on a fake tensor, whose version counts the writes."""
    return placeholder.meta["example_value"]._version > 0


def _boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """As AOTAutograd wants it: it takes one list, and empties that to free the activations."""

    def call(arguments: list[Any]) -> Any:
        results = function(arguments)
        arguments.clear()
        return results

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
