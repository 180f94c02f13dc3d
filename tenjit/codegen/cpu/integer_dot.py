"""Dot products within the lanes of int32 vectors, each of which holds two int16 or four bytes.

Sums wrap, and never saturate. Any number of lanes will do: a long vector is split in registers.
"""

from collections.abc import Callable

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.dialect.types import INT8, INT16, INT32, UINT8, DType
from tenjit.target import Target

#: By the number of int32 lanes.
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def pair_dot(acc: Value, x: Value, y: Value, target: Target) -> Value:
    """`acc + x0*y0 + x1*y1`. With VNNI, LLVM joins the multiply and the add where that pays."""
    if target.architecture != "x86_64" or acc.lanes < 4:
        return _spelt_out(acc, reinterpret(x, INT16), reinterpret(y, INT16))

    def pmaddwd(x: Value, y: Value) -> Value:
        return _x86(_PMADDWD[x.lanes], INT32, reinterpret(x, INT16), reinterpret(y, INT16))

    return acc + _in_registers(pmaddwd, _widest(target, "avx512bw"), x, y)


def quad_dot(acc: Value, unsigned: Value, signed: Value, target: Target) -> Value:
    """`acc` plus four products of bytes. It is fast only if `target.has_quad_dot`."""
    if target.features.isdisjoint(["avxvnni", "avx512vnni"]) or acc.lanes < 4:
        return _spelt_out(acc, reinterpret(unsigned, UINT8), reinterpret(signed, INT8))

    def vpdpbusd(acc: Value, x: Value, y: Value) -> Value:
        name = f"avx512.vpdpbusd.{acc.lanes * 32}"
        return _x86(name, INT32, acc, reinterpret(x, UINT8), reinterpret(y, INT8))

    return _in_registers(vpdpbusd, _widest(target, "avx512vnni"), acc, unsigned, signed)


def small_quad_dot(acc: Value, unsigned: Value, signed: Value, target: Target) -> Value:
    """Likewise, where each sum of two neighbouring products is known to fit an int16.

    It is fast if `target.has_small_quad_dot`.
    """
    if target.has_quad_dot or not target.has_small_quad_dot or acc.lanes < 4:
        return quad_dot(acc, unsigned, signed, target)
    pairs = short_pairs(None, unsigned, signed, target)
    return pair_dot(acc, pairs, b.constant(0x1_0001, INT32, acc.lanes), target)


def short_pairs(acc: Value | None, unsigned: Value, signed: Value, target: Target) -> Value:
    """The first step of `small_quad_dot`: each int16 of `acc`, plus two products of bytes."""

    def pmaddubsw(x: Value, y: Value) -> Value:
        pairs = _x86(_PMADDUBSW[x.lanes], INT16, reinterpret(x, UINT8), reinterpret(y, INT8))
        return reinterpret(pairs, INT32)

    pairs = _in_registers(pmaddubsw, _widest(target, "avx512bw"), unsigned, signed)
    if acc is None:
        return pairs
    return reinterpret(reinterpret(acc, INT16) + reinterpret(pairs, INT16), INT32)


def reinterpret(value: Value, dtype: DType) -> Value:
    """The same bits, as lanes of another size."""
    lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
    cast = b.create("llvm.bitcast", [b.mlir_type(dtype, lanes)], [value.ssa])
    return Value(cast.result, dtype, lanes)


def _spelt_out(acc: Value, x: Value, y: Value) -> Value:
    sums = x.astype(INT32) * y.astype(INT32)
    while sums.lanes > acc.lanes:
        even, odd = (b.shuffle(sums, sums, range(n, sums.lanes, 2)) for n in (0, 1))
        sums = even + odd
    return acc + sums


def _widest(target: Target, feature_for_512_bits: str) -> int:
    return 16 if feature_for_512_bits in target.features else 8 if "avx2" in target.features else 4


def _in_registers(instruction: Callable[..., Value], lanes: int, *operands: Value) -> Value:
    if operands[0].lanes <= lanes:
        return instruction(*operands)
    half = operands[0].lanes // 2
    low, high = (
        _in_registers(instruction, lanes, *(b.shuffle(x, x, part) for x in operands))
        for part in (range(half), range(half, 2 * half))
    )
    return b.shuffle(low, high, range(2 * half))


def _x86(name: str, dtype: DType, *operands: Value) -> Value:
    lanes = operands[0].lanes * operands[0].dtype.itemsize // dtype.itemsize
    types, values = [b.mlir_type(dtype, lanes)], [operand.ssa for operand in operands]
    return Value(b.call_intrinsic(f"llvm.x86.{name}", types, values).result, dtype, lanes)
