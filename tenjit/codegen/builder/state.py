"""Where the builder is: the function in hand and the regions open in it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from tenjit.dialect.dims import Variable
from tenjit.dialect.types import BOOL, FLOATS, DType


@dataclass
class Scope:
    """An open region of `owner`, and the values that have been emitted in it."""

    owner: ir.Operation
    known: dict[Hashable, Any] = field(default_factory=dict)


@dataclass
class State:
    parsed: dict[str, Any]
    scopes: list[Scope] = field(default_factory=list)
    #: The value of each variable, and the depth of the scope that defines it.
    bindings: dict[Variable, tuple[Any, int]] = field(default_factory=dict)

    @contextmanager
    def inside(self, owner: ir.Operation, block: ir.Block) -> Iterator[None]:
        self.scopes.append(Scope(owner))
        with ir.InsertionPoint(block):
            yield
        self.scopes.pop()


current: ContextVar[State] = ContextVar("builder")


def depth() -> int:
    """How many regions are open inside the function."""
    return len(current.get().scopes) - 1


@contextmanager
def hoisted(level: int) -> Iterator[None]:
    """Build in the scope at depth `level`, ahead of the regions that are open inside it."""
    scopes = current.get().scopes
    if not (inner := scopes[level + 1 :]):
        yield
        return
    del scopes[level + 1 :]
    with ir.InsertionPoint(inner[0].owner):
        yield
    scopes += inner


def remember(key: Hashable, value: object, level: int) -> None:
    """Keep `value` for as long as the scope at depth `level` is open."""
    current.get().scopes[level].known[key] = value


def recall(key: Hashable) -> Any:
    return next((s.known[key] for s in current.get().scopes if key in s.known), None)


def named_type(name: str) -> ir.Type:
    parsed = current.get().parsed
    if name not in parsed:
        parsed[name] = ir.Type.parse(name)
    return parsed[name]


def attribute(text: str) -> ir.Attribute:
    parsed = current.get().parsed
    if text not in parsed:
        parsed[text] = ir.Attribute.parse(text)
    return parsed[text]


def mlir_type(dtype: DType, lanes: int = 1) -> ir.Type:
    bits = 1 if dtype == BOOL else dtype.itemsize * 8
    name = f"{'f' if dtype in FLOATS else 'i'}{bits}"
    return named_type(name if lanes == 1 else f"vector<{lanes}x{name}>")


def create(
    name: str,
    results: Sequence[ir.Type],
    operands: Sequence[ir.Value],
    regions: int = 0,
    **attributes: ir.Attribute,
) -> ir.Operation:
    return ir.Operation.create(name, results, operands, attributes, regions=regions)
