"""The Python objects around a trace: the function's state, its results and its float arguments.

`torch.export` runs the function's own code on fake tensors, and deals only in tensors and modules.
The classes here bridge the rest.
"""

import contextlib
import inspect
import operator
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, TypeAlias

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from tenjit.errors import UnsupportedError
from tenjit.jit.torch.tensors import from_array

#: For each module, its dictionary of buffers and a copy of that dictionary.
Buffers = list[tuple[dict[str, Any], dict[str, Any]]]


class ReachableState:
    """The modules and mutable containers that can be reached from a function and its arguments. The
    trace may leave fake tensors in them, which must be taken out again."""

    def __init__(self, *roots: Any) -> None:
        #: The modules that are no other's child. `torch.export` takes care of their tensors.
        self.modules: list[torch.nn.Module] = []
        self._containers: list[Any] = []
        seen: dict[int, Any] = {}
        pending, owned = list(roots), set[int]()
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, torch.nn.Module):
                if id(value) not in owned:
                    self.modules.append(value)
                owned.update(map(id, (*value.children(), value._parameters, value._buffers)))
            elif isinstance(value, dict | list | deque | CellType) and id(value) not in owned:
                self._containers.append(value)
            if isinstance(value, FunctionType) and _is_followed(value):
                self._containers += [value.__globals__] * (id(value.__globals__) not in owned)
                owned.add(id(value.__globals__))
            pending += _members(value)
        self._attributed = [
            (tensors, name, real)
            for module in self._all_modules()
            for tensors in (module._parameters, module._buffers)
            for name, real in tensors.items()
            if getattr(real, "__dict__", None)
        ]

    def _all_modules(self) -> Iterable[torch.nn.Module]:
        return dict.fromkeys(module for root in self.modules for module in root.modules())

    def lend_attributes(self) -> None:
        """Give the fake parameters and buffers the attributes that were set on the real ones."""
        for tensors, name, real in self._attributed:
            vars(tensors[name]).update(vars(real) | vars(tensors[name]))

    def buffers(self) -> Buffers:
        return [(module._buffers, dict(module._buffers)) for module in self._all_modules()]

    def undo_rebinding(self, buffers: Buffers, inputs: Sequence[Any], origin: str) -> list[Any]:
        """Undo each assignment to a buffer since `buffers` was taken, which export would ignore.
        Returns the pairs of the old tensor and the new one, for the caller to copy in place."""
        pairs = []
        for now, before in buffers:
            changed = {name: new for name, new in now.items() if new is not before.get(name)}
            _restore(now, before)
            for name, new in changed.items():
                old: Any = before.get(name)
                if _tensor_type(old) == _tensor_type(new):
                    pairs.append((old, new))
                elif _depends(new, [*inputs, *[old] * (old is not None)]):
                    raise _leak_error(origin, name)
        return pairs

    @contextlib.contextmanager
    def undoing_leaks(self, inputs: Sequence[torch.Tensor], origin: str) -> Iterator[None]:
        """On exit, undo the changes that put traced values into the containers.

        That is harmless for a table that is built on first use. A value that depends on `inputs`
        would be lost, so it raises instead.
        """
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
            raise _leak_error(origin, kept[0])


def _leak_error(origin: str, key: object) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} keeps a traced value (in {key!r}), which a snapshot cannot: return it, keep it"
        " in a registered buffer of a fixed shape, or use tenjit.jit"
    )


def _tensor_type(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else (tensor.dtype, str(tensor.shape))


def _is_followed(function: FunctionType) -> bool:
    return not str(function.__module__).startswith(("torch.", "logging"))


def _members(value: Any) -> Sequence[Any]:
    """The objects that `value` holds or names, as far as the search for state follows them."""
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
    """The FX nodes of those `tensors` that the current trace knows."""
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    slots = (proxy_tensor.get_proxy_slot(tensor, tracer, None) for tensor in tensors)
    return [slot.proxy.node for slot in slots if slot]


# Results


#: Builds a function's result from the outputs of its graph.
Build: TypeAlias = Callable[[Sequence[Any]], Any]

_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class TracedResults:
    """A function's result, taken apart into `tensors` and a way to `build` it from real ones."""

    def __init__(self, returned: Any, devices: Container[torch.device]) -> None:
        """A result that is on none of the arguments' `devices` is moved to its own when built."""
        self._devices = devices
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        #: The structure of the result and its constants, as text by which to compare traces.
        self.form: list[str] = []
        self.build = self._tree(returned, "output")

    def _tree(self, value: Any, name: str) -> Build:
        leaves, structure = pytree.tree_flatten_with_path(value)
        parts = [self._leaf(leaf, path_name(name, path)) for path, leaf in leaves]
        self.form.append(str(structure))
        if structure.is_leaf():
            return parts[0]
        return lambda given: structure.unflatten([part(given) for part in parts])

    def _leaf(self, leaf: Any, name: str) -> Build:
        if type(leaf) is TracedFloat:
            return self._leaf(leaf.value, name)
        if dtype := _SYMBOLIC.get(type(leaf)):
            tensor = self._leaf(torch.full((), leaf, dtype=dtype), name)
            return lambda given: tensor(given).item()
        if isinstance(leaf, torch.Tensor):
            index = next((n for n, x in enumerate(self.tensors) if x is leaf), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(leaf)
                self.names.append(name)
            if (device := leaf.device) not in self._devices:
                return lambda given: from_array(given[index]).to(device)
            return lambda given: given[index]
        if is_traced(leaf):  # A dataclass, say, or a cache of keys and values.
            state, kind = self._tree(vars(leaf), name), type(leaf)
            return lambda given: _rebuild_record(kind, state(given))
        self.form.append(repr(leaf))
        return lambda _: leaf


def path_name(root: str, path: Sequence[Any]) -> str:
    """The name of a leaf of a pytree, such as `output.hidden_states.0`."""
    return ".".join([root, *(str(getattr(key, key.__match_args__[0])) for key in path)])


def is_traced(value: Any, depth: int = 4) -> bool:
    """Whether `value` is, or holds, a fake tensor or a symbolic number."""
    return any(
        isinstance(leaf, (torch._subclasses.FakeTensor, TracedFloat, *_SYMBOLIC))
        or (depth and _is_record(leaf) and is_traced(vars(leaf), depth - 1))
        for leaf in pytree.tree_leaves(value)
    )


def _is_record(value: Any) -> bool:
    plain = hasattr(value, "__dict__") and not isinstance(value, type | Enum | torch.Tensor)
    return plain and not isinstance(value, type(torch))


def _rebuild_record(kind: type, state: dict[str, Any]) -> Any:
    record: Any = object.__new__(kind)
    vars(record).update(state)
    return record


# Float arguments


class ValueNeeded(BaseException):
    """Python needs the value of a float, so the function must be traced again with it fixed. It is
    no `Exception`, or the function might catch it."""


class TracedFloat:
    """A float argument as a run-time value: a `SymFloat` that passes for a `float`. It supports
    arithmetic and torch's functions. Any other use raises `ValueNeeded`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(x, float)` true, so the function branches as for a number."""
        return float

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        if not any(type(leaf) is TracedFloat for leaf in leaves):
            raise ValueNeeded
        leaves = [leaf.value if type(leaf) is TracedFloat else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return function(*args, **kwargs)

    def __neg__(self) -> "TracedFloat":
        return TracedFloat(-self.value)

    def __abs__(self) -> "TracedFloat":
        return TracedFloat(abs(self.value))


def _arithmetic(
    operation: Callable[..., Any], reflected: bool
) -> Callable[[TracedFloat, Any], Any]:
    def method(self: TracedFloat, other: Any) -> Any:
        other = other.value if type(other) is TracedFloat else other
        result = operation(other, self.value) if reflected else operation(self.value, other)
        return result if isinstance(result, torch.Tensor) else TracedFloat(result)

    return method


def _need_value(*_: Any) -> NoReturn:
    raise ValueNeeded


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(TracedFloat, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(TracedFloat, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("bool", "float", "int", "hash", "format", "str", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(TracedFloat, f"__{_name}__", _need_value)
