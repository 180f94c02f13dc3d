"""The copies of Python functions that are traced: the same code, with watched variables."""

from __future__ import annotations

import inspect
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenjit.frontends.numpy.context import Abort
from tenjit.jit.numpy import library
from tenjit.jit.numpy.containers import opened
from tenjit.jit.numpy.scopes import Scope
from tenjit.jit.numpy.script import Source
from tenjit.jit.numpy.state import Cell, State

if TYPE_CHECKING:
    from tenjit.jit.numpy.watcher import Watcher

#: A traced call takes several frames, so deeper ones are made for real.
_DEPTH = 64
#: A jitted function that another calls becomes a part of it.
_INLINED: dict[str, Any] = {
    "Jitted.__call__": lambda it, /, *args, **kwargs: it.function(*args, **kwargs),
    "Jitted.__get__": lambda it, owner, _: it if owner is None else types.MethodType(it, owner),
    "_Method.__call__": lambda it, /, *args, **kwargs: it._jitted(it._instance, *args, **kwargs),
}


class Functions:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._depth = watcher, 0
        #: By the `id` of the copy.
        self.cells: dict[int, Cell] = {}
        #: By the `id` of the real globals.
        self.scopes: dict[int, Scope] = {}

    def scope(self, variables: dict[str, Any]) -> Scope:
        watcher = self._watcher
        if id(variables) not in self.scopes:
            table = watcher.state(watcher.constant(variables))
            self.scopes[id(variables)] = Scope(table, watcher.is_users(variables.get("__name__")))
        return self.scopes[id(variables)]

    def _trusts(self, module: Any) -> bool:
        return self._watcher.is_users(module) or library.is_transparent(module)

    def traces(self, module: Any) -> bool:
        may_try = self._watcher.tracing.tries_libraries and not str(module).startswith("tenjit.")
        return may_try or self._trusts(module)

    def call(self, state: State, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call its copy if that can be traced, and otherwise the function itself."""
        watcher, function = self._watcher, state.source.value
        tracing, module = watcher.tracing, function.__globals__.get("__name__")
        watcher.require_same(f"{state.source.variable}.__code__", function.__code__)
        habits, is_users = library.habits(function.__code__), watcher.is_users(module)
        is_decorator = watcher.is_users(function.__module__) and hasattr(function, "__wrapped__")
        is_trusted = is_decorator or self._trusts(module)
        if module == "tenjit.jit.function" and (inlined := _INLINED.get(function.__qualname__)):
            return inlined(*args, **kwargs)
        # A real generator can be kept for a later call.
        is_lazy = tracing.is_live and inspect.isgeneratorfunction(function)
        can_copy = "needs_real_objects" not in habits and not is_lazy and self._depth < _DEPTH
        if not (can_copy and (is_trusted or self.traces(module))):
            return tracing.outside(state.proxy, args, kwargs)
        watcher.habits |= habits if is_users else habits - {"catches"}
        state.copy, refusals = state.copy or self._copy(state.source), len(tracing.refusals)
        self._depth += 1
        try:
            result = state.copy(*args, **kwargs)
        except (Exception, Abort) as error:
            if is_trusted or isinstance(error, LookupError | AttributeError | StopIteration):
                raise
        else:
            if is_trusted or len(tracing.refusals) == refusals:
                return result
        finally:
            self._depth -= 1
        return tracing.outside(state.proxy, args, kwargs)  # A library may need real values.

    def _copy(self, source: Source) -> types.FunctionType:
        watcher, function, variable = self._watcher, source.value, source.variable
        code = function.__code__
        watcher.require_same(f"{variable}.__globals__", function.__globals__)
        cells = tuple(
            self._cell(watcher.read(f"{variable}.__closure__[{place}]", cell, name))
            for place, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ()))
        )
        defaults, keywords = (
            watcher.wrap(watcher.read(f"{variable}.{name}", getattr(function, name), "defaults"))
            for name in ("__defaults__", "__kwdefaults__")
        )
        variables = self.scope(function.__globals__).table.inbox
        copy = types.FunctionType(code, variables, function.__name__, defaults, cells)
        copy.__kwdefaults__, copy.__qualname__ = opened(keywords), function.__qualname__
        return copy

    def _cell(self, source: Source) -> types.CellType:
        if (cell := self._watcher.state(source)).copy is None:
            cell.load()
            self.cells[id(cell.copy)] = cell
        return cell.copy

    def real_cell(self, copy: types.CellType) -> types.CellType:
        """The variable of a traced closure, for the same closure in the real program."""
        if id(copy) not in self.cells:
            cell: Any = self._watcher.fresh(types.CellType())
            cell.copy, self.cells[id(copy)] = copy, cell
        return self.cells[id(copy)].source.value
