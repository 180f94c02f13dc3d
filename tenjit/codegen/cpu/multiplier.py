"""The arithmetic of the register tile, for each way in which its operands can be stored."""

from dataclasses import dataclass

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.integer_dot import pair_dot, reinterpret, small_quad_dot
from tenjit.codegen.storage import from_storage
from tenjit.dialect.layouts import steps_in_word
from tenjit.dialect.types import DType
from tenjit.target import Target


@dataclass(frozen=True)
class Multiplier:
    """Sums in `dtype`. Narrow floats are widened, and narrow integers share a lane."""

    target: Target
    dtype: DType
    left: DType
    right: DType

    def __str__(self) -> str:
        return str(self.left) if self.left == self.right else f"{self.left}_by_{self.right}"

    @property
    def steps(self) -> int:
        return steps_in_word(self.left, self.right)

    def row(self, first: Pointer) -> Value:
        """The steps from `first` on, in every lane."""
        return first.to(self.dtype).load().splat(self.target.lanes(self.dtype))

    def columns(self, first: Pointer) -> Value:
        """The same steps of a column in each lane."""
        raw = first.load(self.target.lanes(self.dtype) * self.steps)
        if self.steps == 1:
            return from_storage(raw, self.right, self.target)
        return reinterpret(raw if self.steps == 4 else raw.astype(self.left), self.dtype)

    def add(self, sums: Value, row: Value, columns: Value) -> Value:
        if self.steps == 1:
            return b.fma(row, columns, sums)
        # `narrow-integers` chooses quads only for weights with which they are exact.
        return (pair_dot if self.steps == 2 else small_quad_dot)(sums, row, columns, self.target)
