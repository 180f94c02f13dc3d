"""Typed pointers: loads, stores, gathers and atomics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from mlir import ir

from tenjit.compiler.codegen.builder.state import attribute, create, current, mlir_type, named_type
from tenjit.compiler.codegen.builder.values import Number, Value, constant, number, unify
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INT64, DType

BYTE: DType = np.dtype(np.uint8)

_SEQUENTIAL = "7"  # LLVM's seq_cst


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. `p + n` is `n` elements on; `p[n]` reads or writes a scalar."""

    ssa: ir.Value
    dtype: DType

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(
            create("llvm.inttoptr", [named_type("!llvm.ptr")], [address.ssa]).result, dtype
        )

    @property
    def address(self) -> Value:
        return Value(create("llvm.ptrtoint", [mlir_type(INT64)], [self.ssa]).result, INT64)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.ssa, dtype)

    def __add__(self, offset: Dim | Value) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(self._step(number(offset)), self.dtype)

    def _step(self, offset: Value) -> ir.Value:
        type = "!llvm.ptr" if offset.lanes == 1 else f"vector<{offset.lanes}x!llvm.ptr>"
        return create(
            "llvm.getelementptr",
            [named_type(type)],
            [self.ssa, offset.ssa],
            elem_type=ir.TypeAttr.get(mlir_type(self.dtype)),
            rawConstantIndices=attribute("array<i32: -2147483648>"),  # One dynamic index.
        ).result

    def _alignment(self, type: str = "i64") -> ir.Attribute:
        return attribute(f"{self.dtype.itemsize} : {type}")

    def load(self, lanes: int = 1) -> Value:
        type = mlir_type(self.dtype, lanes)
        ssa = create("llvm.load", [type], [self.ssa], alignment=self._alignment()).result
        return Value(ssa, self.dtype, lanes)

    def store(self, value: Value) -> None:
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        create("llvm.store", [], [value.ssa, self.ssa], alignment=self._alignment())

    def __getitem__(self, offset: Dim | Value) -> Value:
        """One element for each lane of `offset`."""
        offsets = number(offset)
        if offsets.lanes == 1:
            return (self + offsets).load()
        operands = [self._step(offsets), constant(True, BOOL, offsets.lanes).ssa]
        type = mlir_type(self.dtype, offsets.lanes)
        gather = create(
            "llvm.intr.masked.gather", [type], operands, alignment=self._alignment("i32")
        )
        return Value(gather.result, self.dtype, offsets.lanes)

    def __setitem__(self, offset: Dim | Value, value: Number) -> None:
        offsets = number(offset)
        if isinstance(value, int | float):
            value = constant(value, self.dtype)
        (elements,) = unify(value, lanes=offsets.lanes)
        for lane in range(offsets.lanes):
            (self + offsets.lane(lane)).store(elements.lane(lane))

    def prefetch(self, level: Literal[1, 2]) -> None:
        """Ask for this cache line. The address need not be valid."""
        read, data, hint = (attribute(f"{n} : i32") for n in (0, 1, 4 - level))
        create("llvm.intr.prefetch", [], [self.ssa], rw=read, cache=data, hint=hint)

    def atomic_load(self) -> Value:
        order = {"alignment": self._alignment(), "ordering": attribute(_SEQUENTIAL)}
        return Value(create("llvm.load", [mlir_type(INT64)], [self.ssa], **order).result, INT64)

    def atomic(self, update: Literal["swap", "add", "and"], value: Dim | Value) -> Value:
        """Update an int64 and return what it held."""
        kind = attribute(str(("swap", "add", "sub", "and").index(update)))
        operands, order = [self.ssa, number(value).ssa], attribute(_SEQUENTIAL)
        old = create("llvm.atomicrmw", [mlir_type(INT64)], operands, bin_op=kind, ordering=order)
        return Value(old.result, INT64)

    def compare_and_swap(self, expected: Dim | Value, new: Dim | Value) -> Value:
        """Whether the int64 held `expected`, and so now holds `new`."""
        order = attribute(_SEQUENTIAL)
        pair = create(
            "llvm.cmpxchg",
            [named_type("!llvm.struct<(i64, i1)>")],
            [self.ssa, number(expected).ssa, number(new).ssa],
            success_ordering=order,
            failure_ordering=order,
        ).result
        second = attribute("array<i64: 1>")
        return Value(
            create("llvm.extractvalue", [mlir_type(BOOL)], [pair], position=second).result, BOOL
        )


def stack(dtype: DType, count: int) -> Pointer:
    """Room for `count` elements, aligned to a cache line, until the function returns."""
    size = constant(count, INT64)
    with current.get().hoisted(0):
        element, alignment = ir.TypeAttr.get(mlir_type(dtype)), attribute("64")
        pointer = named_type("!llvm.ptr")
        room = create("llvm.alloca", [pointer], [size.ssa], elem_type=element, alignment=alignment)
    return Pointer(room.result, dtype)
