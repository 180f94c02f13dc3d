"""What a GPU thread can do beyond the builder's own ops: find its place, wait, and share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOATS, INT32, INT64

WARP = 32
#: Every buffer, and every array in shared memory, starts at a multiple of this.
ALIGNMENT = 16

_SHARED_MEMORY = "shared_memory"
_UINT32 = np.dtype(np.uint32)


def special_register(name: Literal["tid", "ctaid"]) -> Value:
    register = b.create(f"nvvm.read.ptx.sreg.{name}.x", [b.mlir_type(INT32)], [])
    return Value(register.result, _UINT32).astype(INT64)


def barrier() -> None:
    """Every thread of the block must reach it."""
    b.create("nvvm.barrier0", [], [])


@contextmanager
def below(index: Dim, extent: Dim) -> Iterator[Dim]:
    """Run where `index < extent`. The index is bound afresh, so no load is hoisted outside."""
    if dims.is_nonnegative(extent - 1 - index):
        yield index
        return
    with b.when(b.number(index) < extent):
        yield b.variable(b.number(index), extent)


def shuffle_xor(value: Value, mask: int) -> Value:
    """The value of the thread whose number differs by `mask`. The whole warp must take part."""
    return _shuffle(value, "bfly", b.constant(mask, INT32))


def shuffle_from(value: Value, lane: Dim) -> Value:
    """The value of thread `lane` of this warp."""
    return _shuffle(value, "idx", b.number(lane).astype(INT32))


def _shuffle(value: Value, kind: str, operand: Value) -> Value:
    if value.lanes > 1:
        return b.from_lanes([_shuffle(value.lane(n), kind, operand) for n in range(value.lanes)])
    if value.dtype.itemsize == 8:
        bits = value.bitcast(INT64)
        low, high = (_shuffle(x.astype(_UINT32), kind, operand) for x in (bits, bits >> 32))
        return (high.astype(INT64) << 32 | low.astype(INT64)).bitcast(value.dtype)
    word = value if value.dtype in FLOATS else value.astype(INT32)
    everyone, last = b.constant(-1, INT32), b.constant(WARP - 1, INT32)
    operands = [everyone.ssa, word.ssa, operand.ssa, last.ssa]
    mode = b.attribute(f"#nvvm<shfl_kind {kind}>")
    moved = b.create("nvvm.shfl.sync", [word.type], operands, kind=mode)
    return Value(moved.result, word.dtype).astype(value.dtype)


def shared_memory(program: b.Program) -> Pointer:
    """The block's dynamic shared memory."""
    if _SHARED_MEMORY not in ir.SymbolTable(program.module.operation):
        with ir.InsertionPoint.at_block_begin(program.module.body):
            b.create(
                "llvm.mlir.global",
                [],
                [],
                regions=1,
                sym_name=ir.StringAttr.get(_SHARED_MEMORY),
                global_type=ir.TypeAttr.get(b.named_type("!llvm.array<0 x i8>")),
                linkage=b.attribute("#llvm.linkage<external>"),
                addr_space=b.attribute("3 : i32"),
                alignment=b.attribute(str(ALIGNMENT)),
            )
    name = ir.FlatSymbolRefAttr.get(_SHARED_MEMORY)
    start = b.create("llvm.mlir.addressof", [b.named_type("!llvm.ptr<3>")], [], global_name=name)
    # LLVM finds the address space again for each access.
    generic = b.create("llvm.addrspacecast", [b.named_type("!llvm.ptr")], [start.result])
    return Pointer(generic.result, b.BYTE, ALIGNMENT)
