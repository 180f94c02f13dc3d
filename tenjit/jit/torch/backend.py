"""The back end for `torch.compile(module, backend="tenjit")`, which `tenjit.jit` uses too.

Dynamo hands it a graph of torch calls. AOTAutograd resolves autocast, aliasing, mutation and
autograd in that, and yields functional graphs of ATen ops: one for inference, or a forward and a
backward one. tenjit compiles each of those, with the parameters as inputs like any other.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tenjit.errors import UnsupportedError
from tenjit.frontends.torch import from_aot
from tenjit.jit.torch import boundary, gradients, guards, transformer
from tenjit.jit.torch.compiled_graph import (
    CompiledGraph,
    RoundedGraph,
    rounded_weights,
)
from tenjit.options import Options
from tenjit.runtime.memory import Workspace

#: By a frame's code, the memory that Dynamo's compilations of it share.
_workspaces: WeakValueDictionary[CodeType, Workspace] = WeakValueDictionary()


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """The entry point that torch calls. `options` are the fields of `tenjit.Options`."""
    return compile_graph(module, examples, Options.from_keywords(options or {}), _leave_to_torch)


def _leave_to_torch(error: UnsupportedError) -> None:
    warnings.warn(f"tenjit leaves a graph to PyTorch: {error}", RuntimeWarning, stacklevel=2)


def _raise(error: UnsupportedError) -> None:
    raise error


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    refuse: Callable[[UnsupportedError], None] = _raise,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs.

    `refuse` is called for a graph that tenjit cannot compile. If it returns, torch runs that graph.
    """
    code = InstructionTranslator.current_tx().f_code
    title, workspace = code.co_name, _workspaces.setdefault(code, Workspace())
    forward_metadata: list[Any] = []  # Stays empty for inference.

    @unset_fake_temporarily()
    def lower(graph: fx.GraphModule, parameters: Sequence[int] = ()) -> Any:
        outer, inner = boundary.split(graph)
        try:
            if TracingContext.try_get():
                guards.refuse_cached_draws(inner)
            if weights := rounded_weights(inner, parameters, options):
                return partial(outer, RoundedGraph(inner, title, options, weights))
            has_ops = any(node.op == "call_function" for node in inner.graph.nodes)
            if not has_ops and not inner.graph.output_node().all_input_nodes:
                return partial(outer, list)
            compiled = CompiledGraph(inner, title, options)
            if forward_metadata:
                compiled.share_with_torch()
            else:
                compiled.executable.use_workspace(workspace)
            return partial(outer, compiled)
        except UnsupportedError as error:
            refuse(error)
            return lambda arguments: graph(*arguments)

    def lower_inference(graph: fx.GraphModule, _: Any) -> Any:
        return _boxed(lower(graph, TracingContext.get().fw_metadata.static_input_indices))  # type: ignore[union-attr]

    def lower_forward(graph: fx.GraphModule, _: Any) -> Any:
        forward_metadata.append(TracingContext.get().fw_metadata)
        # No kernel overwrites a saved tensor, so `retain_graph` may be used.
        forward_metadata[0].bw_donated_idxs = []
        return _boxed(lower(graph))

    try:
        guards.add_guards(module, examples)
    except UnsupportedError as error:
        refuse(error)
        return module.forward
    _compare_in_the_tensors_type(module)
    inner_results = gradients.inner_results(module)
    transformer.follow_autocast(module)
    with from_aot.overridden():
        compiled = aot_autograd(
            partition_fn=gradients.partition,
            inference_compiler=lower_inference,
            fw_compiler=lower_forward,
            bw_compiler=lambda graph, _: _boxed(gradients.backward_pass(graph, lower)),
            decompositions=from_aot.decompositions(),
            keep_inference_input_mutations=True,
        )(module, examples)
    if not forward_metadata:
        return compiled

    def call(*arguments: Any) -> Any:
        results = compiled(*arguments)
        gradients.prepare_backward(results, inner_results, forward_metadata[0])
        return results

    return call


def _compare_in_the_tensors_type(module: fx.GraphModule) -> None:
    """AOTAutograd would compare a symbolic float as a float64, where eager rounds it first."""
    for node in module.graph.nodes:
        values = {x: x.meta.get("example_value") for x in node.all_input_nodes}
        floats = [x for x, value in values.items() if isinstance(value, torch.SymFloat)]
        tensors = [value for value in values.values() if isinstance(value, torch.Tensor)]
        name = getattr(node.target, "__name__", node.target)
        if floats and tensors and name in ("lt", "le", "gt", "ge", "eq", "ne"):
            dtype = tensors[0].dtype
            dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
            with module.graph.inserting_before(node):
                rounded = module.graph.call_function(_scalar, (floats[0], dtype))
            node.replace_input_with(floats[0], rounded)
            module.recompile()


def _scalar(value: Any, dtype: torch.dtype) -> torch.Tensor:
    return (torch.ones((), dtype=torch.float64, device="cpu") * value).to(dtype)


def _boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """AOTAutograd's boxed convention: take one list, and empty it to free the activations."""

    def call(arguments: list[Any]) -> Any:
        results = function(arguments)
        arguments.clear()
        return results

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
