"""What a name in a graph can stand for. Only tensors reach the compiled program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx import GraphProto

from tenjit.dialect import Tensor
from tenjit.dialect.types import DType
from tenjit.errors import ModelError


@dataclass(frozen=True)
class TensorList:
    """A sequence. Its length is known while importing."""

    items: tuple[Tensor, ...]
    dtype: DType

    @property
    def type(self) -> str:
        return f"a sequence of {self.dtype}"


@dataclass(frozen=True)
class Nothing:
    """An empty optional. One that has an element is just that element."""

    type = "an empty optional"


Value: TypeAlias = Tensor | TensorList | Nothing


@dataclass(frozen=True)
class Subgraph:
    """A graph in an attribute. Each call traces it again, at the place where the tracer stands."""

    proto: GraphProto
    trace: Callable[[Sequence[Value]], list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.trace(inputs)


def tensors_only(values: Sequence[Value | None], role: str) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise ModelError(f"expected {role} to be tensors")
    return tensors
