"""The modules that a function reaches, and a check that a trace leaves no fake tensor behind."""

import contextlib
import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from tenjit.errors import UnsupportedError
from tenjit.jit.torch.snapshot.results import is_traced

#: For each module, its dictionary of buffers and a copy of that.
Buffers = list[tuple[dict[str, Any], dict[str, Any]]]


class State:
    def __init__(self, *roots: Any) -> None:
        #: Those that no other holds as a child. torch.export takes care of their tensors.
        self.modules: list[torch.nn.Module] = []
        self._containers: list[Any] = []
        seen: dict[int, Any] = {}
        pending, owned = list(roots), set[int]()
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, torch.nn.Module):
                self.modules += [value] * (id(value) not in owned)
                owned.update(map(id, (*value.children(), value._parameters, value._buffers)))
            elif isinstance(value, dict | list | deque | CellType) and id(value) not in owned:
                self._containers.append(value)
            if isinstance(value, FunctionType) and _is_followed(value):
                self._containers += [value.__globals__] * (id(value.__globals__) not in owned)
                owned.add(id(value.__globals__))
            pending += _members(value)

    def buffers(self) -> Buffers:
        modules = (module for root in self.modules for module in root.modules())
        return [(module._buffers, dict(module._buffers)) for module in dict.fromkeys(modules)]

    def rebound(self, buffers: Buffers, inputs: Sequence[Any], origin: str) -> list[Any]:
        """Put back the `buffers` that were given new tensors, which torch.export would forget, and
        give the pairs of the old tensor and the new one."""
        pairs = []
        for now, before in buffers:
            changed = {name: new for name, new in now.items() if new is not before.get(name)}
            _restore(now, before)
            for name, new in changed.items():
                old: Any = before.get(name)
                if _type(old) == _type(new):
                    pairs.append((old, new))
                elif _depends(new, [*inputs, *[old] * (old is not None)]):
                    raise _kept(origin, name)
        return pairs

    @contextlib.contextmanager
    def kept_real(self, inputs: Sequence[torch.Tensor], origin: str) -> Iterator[None]:
        """Undo the changes that put traced values into Python's state. A table that is made on
        first use loses nothing by that; a value that depends on the `inputs` would."""
        before = list(map(_content, self._containers))
        try:
            yield
        finally:
            kept = []
            for container, old in zip(self._containers, before):
                new = _content(container)
                changed = [key for key, item in new.items() if item is not old.get(key)]
                if traced := [key for key in changed if is_traced(new[key])]:
                    kept += [key for key in traced if _depends(new[key], inputs)]
                    _restore(container, old)
        if kept:
            raise _kept(origin, kept[0])


def _kept(origin: str, key: object) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} keeps a traced value (in {key!r}), which a snapshot cannot: return it, keep it"
        " in a registered buffer of a fixed shape, or use tenjit.jit"
    )


def _type(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else (tensor.dtype, str(tensor.shape))


def _is_followed(function: FunctionType) -> bool:
    return not str(function.__module__).startswith(("torch.", "logging"))


def _members(value: Any) -> Sequence[Any]:
    match value:
        case dict() | list() | deque() | CellType():
            return list(_content(value).values())
        case tuple():
            return value
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
        case FunctionType() if _is_followed(value):
            named = filter(value.__globals__.__contains__, value.__code__.co_names)
            return *map(value.__globals__.get, named), value.__closure__, value.__defaults__
        case FunctionType() | ModuleType() | torch.Tensor() | type():
            return ()
    methods = (inspect.getattr_static(type(value), name, None) for name in ("__call__", "forward"))
    return getattr(value, "__dict__", None), *methods


def _content(container: Any) -> dict[Any, Any]:
    if isinstance(container, CellType):
        return {} if container == CellType() else {"a closure": container.cell_contents}
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _restore(container: Any, content: dict[Any, Any]) -> None:
    if isinstance(container, CellType):
        container.cell_contents = content.get("a closure")
    elif isinstance(container, dict):
        for key in container.keys() - content.keys():
            del container[key]
        container.update(content)
    else:
        container.clear()
        container.extend(content.values())


def _depends(value: Any, sources: Sequence[Any]) -> bool:
    """Whether `value` was computed from any of the tensors among `sources`, or may have been."""
    leaves = [leaf for leaf in pytree.tree_leaves(value) if is_traced(leaf)]
    if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return True
    pending, seen = _nodes(leaves), set()
    while pending:
        seen.add(node := pending.pop())
        pending += [earlier for earlier in node.all_input_nodes if earlier not in seen]
    return not seen.isdisjoint(_nodes(sources))


def _nodes(tensors: Sequence[Any]) -> list[torch.fx.Node]:
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    slots = (proxy_tensor.get_proxy_slot(tensor, tracer, None) for tensor in tensors)
    return [slot.proxy.node for slot in slots if slot]
