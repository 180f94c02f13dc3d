"""Typed pointers: loads, stores and atomics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from mlir import ir

from tenjit.codegen.builder.control import choose
from tenjit.codegen.builder.state import attribute, create, current, mlir_type, named_type
from tenjit.codegen.builder.values import (
    Number,
    Value,
    constant,
    from_lanes,
    lane_count,
    lanes,
    number,
    shuffle,
    unify,
)
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INT64, DType

BYTE: DType = np.dtype(np.uint8)

_SEQUENTIAL = "7"  # LLVM's seq_cst


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. `p + n` is `n` elements on; `p[n]` reads or writes a scalar."""

    ssa: ir.Value
    dtype: DType
    #: A power of two that divides the address. A GPU's vector accesses depend on knowing it.
    alignment: int = 1

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        return Pointer(
            create("llvm.inttoptr", [named_type("!llvm.ptr")], [address.ssa]).result, dtype
        )

    @property
    def address(self) -> Value:
        return Value(create("llvm.ptrtoint", [mlir_type(INT64)], [self.ssa]).result, INT64)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.ssa, dtype, self.alignment)

    def __add__(self, offset: Dim | Value) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        scales = [1] if isinstance(offset, Value) else dims.terms(offset).values()
        alignment = math.gcd(self.alignment, math.gcd(*scales) * self.dtype.itemsize)
        return Pointer(self._step(number(offset)), self.dtype, alignment)

    def _step(self, offset: Value) -> ir.Value:
        return create(
            "llvm.getelementptr",
            [self.ssa.type],
            [self.ssa, offset.ssa],
            elem_type=ir.TypeAttr.get(mlir_type(self.dtype)),
            rawConstantIndices=attribute("array<i32: -2147483648>"),  # One dynamic index.
        ).result

    def _alignment(self) -> ir.Attribute:
        return attribute(f"{max(self.alignment, self.dtype.itemsize)} : i64")

    def load(self, lanes: int = 1) -> Value:
        type = mlir_type(self.dtype, lanes)
        ssa = create("llvm.load", [type], [self.ssa], alignment=self._alignment()).result
        return Value(ssa, self.dtype, lanes)

    def store(self, value: Value) -> None:
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        create("llvm.store", [], [value.ssa, self.ssa], alignment=self._alignment())

    def __getitem__(self, offset: Dim | Value) -> Value:
        """One element for each lane of `offset`, by the cheapest load that its stride allows."""
        if (run := even_run(offset)) is None:
            offsets = number(offset)
            return from_lanes([(self + offsets.lane(n)).load() for n in range(offsets.lanes)])
        start, stride, count = run
        first = self + start

        def one_by_one() -> Value:
            return from_lanes([(first + stride * lane).load() for lane in range(count)])

        if stride == 1:
            return first.load(count)
        if stride == -1:
            backward = (first + (1 - count)).load(count)
            return shuffle(backward, backward, range(count)[::-1])
        if isinstance(stride, int):
            return one_by_one()
        # A symbolic stride is mostly that of a broadcast that may or may not take place.
        like = constant(0, self.dtype, count)
        return choose(number(stride).eq(1), lambda: first.load(count), one_by_one, like)

    def __setitem__(self, offset: Dim | Value, value: Number) -> None:
        if isinstance(value, int | float):
            value = constant(value, self.dtype)
        if (run := even_run(offset)) is None:
            offsets = number(offset)
            places = [self + offsets.lane(lane) for lane in range(offsets.lanes)]
        else:
            start, stride, count = run
            first = self + start
            if stride == 1:
                return first.store(*unify(value, lanes=count))
            places = [first + stride * lane for lane in range(count)]
        (elements,) = unify(value)
        for lane, place in enumerate(places):
            place.store(elements.lane(lane))
        return None

    def prefetch(self, level: Literal[1, 2]) -> None:
        """Ask for this cache line. The address need not be valid."""
        read, data, hint = (attribute(f"{n} : i32") for n in (0, 1, 4 - level))
        create("llvm.intr.prefetch", [], [self.ssa], rw=read, cache=data, hint=hint)

    def touch(self) -> None:
        """Load a byte that nothing uses."""
        create("llvm.load", [mlir_type(BYTE)], [self.ssa], volatile_=attribute("unit"))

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


def stack(dtype: DType, count: int, lanes: int = 1) -> Pointer:
    """Room for `count` values until the function returns."""
    # At the very start, or LLVM would not promote it to registers.
    entry = current.get().scopes[0].owner.regions[0].blocks[0]
    with ir.InsertionPoint.at_block_begin(entry):
        size = create("arith.constant", [mlir_type(INT64)], [], value=attribute(str(count))).result
        element = ir.TypeAttr.get(mlir_type(dtype, lanes))
        room = create("llvm.alloca", [named_type("!llvm.ptr")], [size], elem_type=element)
    return Pointer(room.result, dtype)


def even_run(offset: Dim | Value) -> tuple[Dim, Dim, int] | None:
    """The start, stride and count of a vector of evenly spaced offsets."""
    if isinstance(offset, Value) or (count := lane_count(offset)) == 1:
        return None
    stride, start = dims.divide(offset, lanes(count))
    return None if lane_count(start, stride) > 1 else (start, stride, count)


class Cell:
    """A variable that can be assigned inside loops and branches. LLVM keeps it in registers."""

    def __init__(self, value: Value) -> None:
        self._home, self._lanes = stack(value.dtype, 1, value.lanes), value.lanes
        self.value = value

    @property
    def value(self) -> Value:
        return self._home.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._home.store(value.spread(self._lanes))
