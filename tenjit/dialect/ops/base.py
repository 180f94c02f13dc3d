"""What an op is: one class with its name, operands, attributes, shape rule and NumPy meaning."""

import dataclasses
import re
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, dataclass_transform

from tenjit.dialect import dims
from tenjit.dialect.types import TensorType
from tenjit.errors import ModelError

OPS: dict[str, type["Op"]] = {}
#: A unit attribute, which the IR leaves out where it is false.
Flag: TypeAlias = Annotated[bool, "unit"]


@dataclass_transform(frozen_default=True)
class Op:
    """An operation apart from its operands. Subclasses are frozen dataclasses of attributes.

    `ScaleBias` is registered as `tj.scale_bias`. Fields named `shape` and `dtype` are read from
    the result's type, and the others are MLIR attributes.

    `infer` takes the operands' types and gives the result's, or raises `ModelError`. `evaluate`
    takes arrays; by then the interpreter has replaced every symbol in the attributes.
    """

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]] = ("x",)
    result: ClassVar[Literal["tensor", "flag"] | None] = "tensor"

    infer: ClassVar[Any]
    evaluate: ClassVar[Any]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if not abstract:
            cls.name = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
            OPS["tj." + cls.name] = cls

    @property
    def variables(self) -> frozenset[dims.Variable]:
        """The symbols and indices in its attributes."""
        fields = (value if isinstance(value, tuple) else (value,) for value in vars(self).values())
        return dims.variables(*(entry for field in fields for entry in field))

    def check(self, condition: object, expectation: str, *types: TensorType) -> None:
        if not condition:
            got = f", got {' and '.join(map(str, types))}" if types else ""
            raise ModelError(f"{self.name} expects {expectation}{got}")
