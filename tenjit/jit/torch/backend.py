"""`torch.compile(module, backend="tenjit")`.

Dynamo hands over parameters and buffers as inputs. Here they become what a jitted function
captures, so that they are packed as constants, and guarded by identity and version.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tenjit.compiler.options import Options
from tenjit.errors import UnsupportedError
from tenjit.jit.torch.jit import TorchJitted

#: For how many sets of weights one graph keeps its compilations.
_INSTANCES = 128


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """`options` are the fields of `tenjit.Options`. The device is by default that of the inputs."""
    on_gpu = any(getattr(example, "is_cuda", False) for example in examples)
    chosen = Options.from_keywords({"device": "cuda" if on_gpu else "cpu", **(options or {})})
    results = [_example(node) for node in module.graph.output_node().all_input_nodes]
    if any(getattr(result, "requires_grad", False) and result.grad_fn for result in results):
        _warn("it needs gradients; for inference, call it under torch.no_grad()")
        return module.forward
    return _Graph(module, examples, chosen)


def _warn(reason: object) -> None:
    warnings.warn(f"tenjit leaves a graph to PyTorch: {reason}", RuntimeWarning, stacklevel=2)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_weight(node: fx.Node, example: Any) -> bool:
    marks = node.meta.get("tensor_dict", {})
    return isinstance(example, torch.nn.Parameter) or "_dynamo_static_input_type" in marks


class _Graph:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._module, self._options = module, options
        nodes = module.graph.find_nodes(op="placeholder")
        fakes = [_example(node) for node in nodes]
        self._weights = [n for n, pair in enumerate(zip(nodes, examples)) if _is_weight(*pair)]
        axes = {
            str(size): (n, axis)
            for n, fake in enumerate(fakes)
            for axis, size in enumerate(getattr(fake, "shape", ()))
        }
        #: The ints that are only the size of some tensor's axis.
        self._sizes = {
            n: axes[str(fake)]
            for n, fake in enumerate(fakes)
            if isinstance(fake, torch.SymInt) and str(fake) in axes
        }
        self._inputs = [n for n in range(len(nodes)) if n not in {*self._weights, *self._sizes}]
        self._symbolic = {
            (leaf, axis)
            for leaf, n in enumerate(self._inputs)
            for axis, size in enumerate(getattr(fakes[n], "shape", [fakes[n]]))
            if isinstance(size, torch.SymInt)
        }
        #: Dynamo wraps a float that has changed in a tensor, and the graph unwraps it.
        self._floats = {n for n, node in enumerate(nodes) if _is_wrapped_float(node)}
        self._traced = _with_floats(module, self._floats) if self._floats else module
        self._views = _views_of_inputs(module, fakes)
        self._instances: dict[tuple[int, ...], TorchJitted] = {}
        self._is_left = False

    def __call__(self, *args: Any) -> Any:
        if self._is_left:
            return self._module.forward(*args)
        weights = [args[n] for n in self._weights]
        jitted = self._instances.get(key := tuple(map(id, weights))) or self._add(key, weights)
        try:
            results = jitted(
                *[args[n].item() if n in self._floats else args[n] for n in self._inputs]
            )
        except UnsupportedError as error:
            _warn(error)
            self._is_left = True
            return self._module.forward(*args)
        if self._views:
            results = list(results)
            for place, view in zip(self._views[0], self._views[1](*args)):
                results[place] = view
        return results

    def _add(self, key: tuple[int, ...], weights: list[torch.Tensor]) -> TorchJitted:
        if len(self._instances) >= _INSTANCES:
            del self._instances[next(iter(self._instances))]
        function = partial(self._run, dict(zip(self._weights, weights)))
        jitted = self._instances[key] = TorchJitted(function, self._options)
        jitted._specializer.expected = self._symbolic
        return jitted

    def _run(self, weights: dict[int, torch.Tensor], *inputs: Any) -> Any:
        args = weights | dict(zip(self._inputs, inputs))
        args |= {n: args[tensor].shape[axis] for n, (tensor, axis) in self._sizes.items()}
        with fx.traceback.preserve_node_meta():  # So that errors name the user's lines.
            return fx.Interpreter(self._traced).run(*[args[n] for n in range(len(args))])


def _is_wrapped_float(node: fx.Node) -> bool:
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    unwrapped = all(user.target == "item" for user in node.users)
    return wrapped and unwrapped and _example(node).dtype is torch.float64


def _with_floats(module: fx.GraphModule, places: set[int]) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    nodes = graph.find_nodes(op="placeholder")
    for place in places:
        for item in list(nodes[place].users):
            item.replace_all_uses_with(nodes[place])
            graph.erase_node(item)
    return fx.GraphModule(module, graph)


def _views_of_inputs(
    module: fx.GraphModule, fakes: Sequence[Any]
) -> tuple[list[int], fx.GraphModule] | None:
    """The results that share memory with an input, and a graph that makes just those. The code
    after a graph break may write through them, so copies will not do."""

    def memory(value: Any) -> Any:
        return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None

    given = set(map(memory, fakes)) - {None}
    results: Any = module.graph.output_node().args[0]
    places = [
        n for n, x in enumerate(results) if isinstance(x, fx.Node) and memory(_example(x)) in given
    ]
    if not places:
        return None
    graph, copies = fx.Graph(), {}

    def view(node: fx.Node) -> fx.Node:
        if node not in copies:
            # An op in place gives back the very tensor that it has changed.
            same = (x for x in node.all_input_nodes if _example(x) is _example(node))
            copies[node] = view(x) if (x := next(same, None)) else graph.node_copy(node, view)
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        view(node)
    graph.output([view(results[place]) for place in places])
    return places, fx.GraphModule(module, graph)
