"""The passes, each a transformation from `tj` to `tj` in a file of its own.

This file has their base class, and `rewrite`, the driver that most of them are written with.
`tenjit.compiler.pipeline` puts them in order.
"""

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, dataclass_transform

from tenjit.dialect import Graph, Tensor, ops
from tenjit.errors import Error


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Pass:
    """A transformation of a graph. Subclasses are frozen dataclasses whose fields are options.

    `PackWeights(vector_bytes=32)` is `pack-weights{vector-bytes=32}` to `tenjit opt`. So that it
    can be written there, an option is a bool, an int or a `Literal` of strings, or else None.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if inspect.get_annotations(cls):  # The others can inherit the slowly built methods.
            dataclasses.dataclass(frozen=True)(cls)
        cls.name = re.sub(r"(?<=.)(?=[A-Z])", "-", cls.__name__).lower()

    def run(self, graph: Graph) -> None:
        """Change `graph` in place."""
        raise NotImplementedError

    @classmethod
    def option_types(cls) -> dict[str, Any]:
        """The type of each option, by its name with dashes."""
        hints = typing.get_type_hints(cls)
        return {f.name.replace("_", "-"): hints[f.name] for f in dataclasses.fields(cls)}

    def with_options(self, texts: Mapping[str, str]) -> Self:
        """A copy with some options changed, which are given as on the command line."""
        types, values = self.option_types(), {}
        for option, text in texts.items():
            if option not in types:
                others = ", ".join(types) or "none"
                raise Error(f"the pass {self.name} has no option {option!r}; it has {others}")
            try:
                values[option.replace("-", "_")] = _parse_option(text, types[option])
            except ValueError as expected:
                raise Error(f"{self.name}: {option} must be {expected}, got {text!r}") from None
        return dataclasses.replace(self, **values)

    def check(self, option: str, valid: bool, expected: str) -> None:
        """For `__post_init__`, where an option's type allows more than the pass does."""
        if not valid:
            value = getattr(self, option.replace("-", "_"))
            raise Error(f"{self.name}: {option} must be {expected}, got {value}")


#: Given an op's result, traces and returns its replacement, or returns None.
Rule = Callable[[Tensor], Tensor | None]


def rewrite(graph: Graph, *rules: Rule, on: type[ops.Op] | UnionType = ops.Op) -> None:
    """Apply rewrite rules, like MLIR's greedy pattern driver, but in one sweep.

    Each op of the classes `on` is visited, producers first, and replaced by the first rule that
    matches. The ops that a rule builds are visited next, so each rule must make progress. What a
    rule builds and does not use is erased. A scalar replacement is broadcast to the op's shape.

    Only the current op and its producers are ever erased, so no pending handle dangles.
    """
    pending = graph.results_of(_names_of(on, len(ops.OPS)))[::-1]  # type: ignore[arg-type]
    while pending:
        tensor = pending.pop()
        if not tensor.is_used:
            graph.erase_unused(tensor)
            continue
        with graph.before(tensor.operation) as built:
            for rule in rules:
                if (new := rule(tensor)) is not None:
                    new = new if new.rank else new.broadcast_to(tensor.shape)
                    break
        # Erase one op at a time, newest first: `erase_unused` could take operands of `new`.
        kept = []
        for each in reversed(built):
            if each == new or each.is_used:
                kept.append(each)
            else:
                graph.erase(each)
        if new is not None:
            graph.replace(tensor, new, built=kept)
            pending += [each for each in kept if isinstance(each.op, on)]


@cache
def _names_of(kinds: type[ops.Op] | UnionType, defined: int) -> frozenset[str]:
    """The ops of these kinds that have a result. The answer holds while so many are `defined`."""
    found = ops.OPS.items()
    return frozenset(name for name, op in found if issubclass(op, kinds) and op.result == "tensor")


def _parse_option(text: str, annotation: Any) -> Any:
    """The value that `text` spells. Otherwise a `ValueError` says what was expected."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    alternatives = typing.get_args(annotation) if is_union else (annotation,)
    if int in alternatives and re.fullmatch(r"-?[0-9]{1,30}", text):
        return int(text)
    words: dict[str, Any] = {}
    for alternative in alternatives:
        if typing.get_origin(alternative) is Literal:
            words |= {word: word for word in typing.get_args(alternative)}
        elif alternative is bool:
            words |= {"true": True, "false": False}
        elif alternative is NoneType:
            words["none"] = None
    if text not in words:
        raise ValueError(" or ".join(["an integer", *words] if int in alternatives else words))
    return words[text]
