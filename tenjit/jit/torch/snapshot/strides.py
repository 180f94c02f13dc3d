"""Finds out whether a function's result depends on how its arguments lie in memory.

It rarely does. It takes code that asks for a tensor's strides, or that writes to either side of an
op such as `reshape`, which gives a view for some strides and a copy for others.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

_QUERIES = {"is_contiguous", "stride", "sym_stride", "dim_order", "resize_", "resize_as_"}
#: Any op with a `memory_format` may be one of these too.
_VIEWS_OR_COPIES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}


class ObservedStrides(NamedTuple):
    """The arguments whose strides matter to a function, by index."""

    #: It observes these, or views of them, so the gaps between their slices count too.
    exact: frozenset[int] = frozenset()
    #: It observes a computed tensor, which is dense but may have the axis order of any of these.
    order: frozenset[int] = frozenset()


class StrideWatcher(TorchFunctionMode):
    """Notes the tensors whose strides matter to the code that runs under it."""

    def __init__(self, arguments: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._storages = {index: x.untyped_storage() for index, x in arguments.items()}
        self._queried: list[torch.Tensor] = []
        #: The operand and the result of each view or copy, and their versions at that time.
        self._reshaped: list[tuple[tuple[torch.Tensor, ...], object]] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), _name(function)
        if not isinstance(x := args[0] if args else kwargs.get("input"), torch.Tensor):
            return result
        # A call checks an argument that `as_strided` reads by itself, along with its offset.
        is_addressed = "as_strided" in name and not self._arguments_behind(x)
        if name in _QUERIES or is_addressed:
            self._queried.append(x)
        elif name in _VIEWS_OR_COPIES or ("memory_format" in kwargs and not _is_new(name)):
            self._reshaped.append(((x, result), _versions(x, result)))
        return result

    def observed(self) -> ObservedStrides:
        written = [pair[0] for pair, versions in self._reshaped if _versions(*pair) != versions]
        behind = [self._arguments_behind(x) for x in (*self._queried, *written)]
        order = () if all(behind) else self._storages
        return ObservedStrides(frozenset().union(*behind), frozenset(order))

    def _arguments_behind(self, x: torch.Tensor) -> set[int]:
        storage = torch._C._has_storage(x) and x.untyped_storage()  # Under `vmap` it has none.
        return {index for index, each in self._storages.items() if each is storage}


def observed_by(exported: ExportedProgram, arguments: list[torch.fx.Node]) -> ObservedStrides:
    """Watch a run of `exported` on fake tensors, if it has an op that can observe strides."""
    graphs = (m.graph for m in exported.graph_module.modules() if hasattr(m, "graph"))
    ops = {
        node.target for graph in graphs for node in graph.nodes if hasattr(node.target, "_schema")
    }
    if not any(op._schema.is_mutable or "stride" in _name(op) for op in ops):
        return ObservedStrides()
    examples = {node: node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")}
    mode: Any = torch._guards.detect_fake_mode([*examples.values()])
    with mode, torch.no_grad(), (mode.shape_env or ShapeEnv()).ignore_fresh_unbacked_symbols():
        # Detached, since an op in place may change a tensor's shape.
        tensors = {node: x.detach() for node, x in examples.items() if isinstance(x, torch.Tensor)}
        watched = {index: tensors[node] for index, node in enumerate(arguments) if node in tensors}
        with StrideWatcher(watched) as watcher:
            exported.graph_module(*(examples | tensors).values())
    return watcher.observed()


def _name(function: Callable[..., Any]) -> str:
    """The name of a function of torch's, or of an ATen op without its overload."""
    return getattr(function, "__name__", "").partition(".")[0]


def _is_new(name: str) -> bool:
    return name.endswith(("clone", "copy", "_like"))


def _versions(*tensors: torch.Tensor) -> object:
    """A value that changes with each write. Inference mode counts none, so assume one."""
    return [object() if x.is_inference() else x._version for x in tensors]
