"""Generates the Python functions that run at every call, above all a trace's guards.

The guards for a function that reads `self.rate` look like this, where `c0` is a constant:

    t1 = leaves[0].__dict__
    t2 = t1[c0]
    if not (type(t2) is c1): return None
    return [*leaves, t2]
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from tenjit.jit.arguments import StaticValue

#: The result of reading an attribute, an item or a variable that does not exist.
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()


class Script:
    """The body of a Python function, written line by line."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self._variables = 0

    def constant(self, value: Any) -> str:
        """A name for `value`, which the function will keep alive."""
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def variable(self) -> str:
        self._variables += 1
        return f"t{self._variables}"

    def let(self, expression: str) -> str:
        """Assign `expression` to a new variable, and return its name."""
        self.lines.append(f"{(name := self.variable())} = {expression}")
        return name

    def call(self, function: Any, *arguments: str) -> str:
        """The expression that calls `function`."""
        return f"{self.constant(function)}({', '.join(arguments)})"

    def function(self, parameters: str, result: str, guarded: bool = False) -> Callable[..., Any]:
        """Compile the lines to a function. If `guarded`, it returns None where a line raises."""
        body = [*self.lines, f"return {result}"]
        if guarded:
            body = ["try:", *(f" {line}" for line in body), "except Exception: return None"]
        scope = dict(self._constants.values())
        source = "\n ".join([f"def generated({parameters}):", *body])
        exec(compile(source, "<tenjit>", "exec"), scope)
        return scope.pop("generated")


class ValueSource:
    """A real value, with its name in messages and the variable that holds it in the guards."""

    def __init__(self, value: Any, variable: str, name: str) -> None:
        self.value, self.variable, self.name = value, variable, name


class Guards(Script):
    """The script that repeats every read of a trace, and checks what the trace assumed of it."""

    def __init__(self) -> None:
        super().__init__()
        #: What is compiled in of each captured name, to explain a recompilation.
        self.compiled_in: dict[str, Hashable] = {}
        self._conditions: set[str] = set()
        self._sources: weakref.WeakSet[ValueSource] = weakref.WeakSet()

    def source(self, value: Any, variable: str, name: str) -> ValueSource:
        self._sources.add(source := ValueSource(value, variable, name))
        return source

    def read(self, expression: str, value: Any, name: str) -> ValueSource:
        """The source of a value that `expression` yields at each call."""
        return self.source(value, self.let(expression), name)

    def constant_source(self, value: Any, name: str = "") -> ValueSource:
        """The source of a value that earlier guards have shown to be this very object."""
        return self.source(value, self.constant(value), name)

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return None")

    def require_same(self, expression: str, value: Any) -> None:
        if expression != (constant := self.constant(value)):
            self.require(f"{expression} is {constant}")

    def require_alias(self, source: ValueSource, first: ValueSource) -> None:
        if source.variable != first.variable:
            self.require(f"{source.variable} is {first.variable}")

    def require_equal(self, source: ValueSource) -> Any:
        """Guard that the source keeps its present value, and return that."""
        variable = source.variable
        self.compiled_in.setdefault(source.name, static := StaticValue(source.value))
        if variable != (constant := self.constant(source.value)):
            is_equal = self.call(_same, variable, self.constant(static))
            self.require(f"{variable} is {constant} or {is_equal}")
        return source.value

    def close(self) -> None:
        """Let go of the real objects: proxies lie in cycles, and would keep them alive."""
        for source in self._sources:
            source.value = None
        self._constants.clear()


def _same(value: Any, static: StaticValue) -> bool:
    return type(value) is type(static.value) and StaticValue(value) == static
