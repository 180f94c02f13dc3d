"""Python source that is generated once and then runs at every call: guards, and results."""

from collections.abc import Callable
from typing import Any

#: What a read gives where there is nothing.
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()


class Script:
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
        self.lines.append(f"{(name := self.variable())} = {expression}")
        return name

    def call(self, function: Any, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def function(self, parameters: str, result: str, guarded: bool = False) -> Callable[..., Any]:
        """If `guarded`, it gives None where a line raises."""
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
