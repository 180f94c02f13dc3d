"""The instructions of sm_80 that matrix kernels are made of, named as in the PTX manual."""

from collections.abc import Sequence

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect.types import FLOAT16, FLOAT32, INT32, DType

#: The sizes that `cp_async` can copy, in bytes.
COPY_SIZES = 16, 8, 4

_GLOBAL, _SHARED = 1, 3


def cp_async(target: Pointer, source: Pointer, size: int, valid: Value) -> None:
    """Start copying to shared memory. Unless `valid`, it writes zeros and reads nothing."""
    cache = "cg" if size == 16 else "ca"
    read = b.select(valid, b.constant(size, INT32), 0)
    operands = [_in_space(target, _SHARED), _in_space(source, _GLOBAL), read.ssa]
    _call(f"cp.async.{cache}.shared.global.{size}.s", [], operands)


def commit_group() -> None:
    """Make a group of the copies that this thread has started since the last group."""
    _call("cp.async.commit.group", [], [])


def wait_group(pending: int) -> None:
    """Wait for all of this thread's groups but the last `pending`."""
    _call("cp.async.wait.group", [], [b.constant(pending, INT32).ssa])


def ldmatrix(row: Pointer, transposed: bool) -> list[Value]:
    """Load four 8x8 matrices of halves. Lane `n` points at row `n % 8` of matrix `n // 8`.

    Of each, lane `n` gets columns `n % 4 * 2` and the next in row `n // 4`, as one word.
    """
    name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16"
    return _four(name, INT32, [_in_space(row, _SHARED)])


def mma(
    dtype: DType, left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value]
) -> list[Value]:
    """A warp's `[16, 16] @ [16, 8] + [16, 8]`, from four words, two words and four float32."""
    words = [word.ssa for word in (*left, *right)]
    if dtype == FLOAT16:
        words = [_bitcast(word, b.mlir_type(FLOAT16, 2)) for word in words]
    name = f"mma.m16n8k16.row.col.{'f32.f32' if dtype == FLOAT16 else 'bf16'}"
    return _four(name, FLOAT32, [*words, *(value.ssa for value in sums)])


def pack_halves(pair: Value, dtype: DType) -> Value:
    """Two float32, rounded to halves, in one word."""
    type = b.named_type(f"vector<2x{'f16' if dtype == FLOAT16 else 'bf16'}>")
    halves = b.create("arith.truncf", [type], [pair.ssa]).result
    return Value(_bitcast(halves, b.mlir_type(INT32)), INT32)


def dp4a(unsigned: Value, signed: Value, total: Value) -> Value:
    """`total` plus the four products of the bytes of two words."""
    return Value(
        _call("idp4a.u.s", [total.type], [unsigned.ssa, signed.ssa, total.ssa]).result, INT32
    )


def ex2(x: Value) -> Value:
    """`2**x` to about 22 bits, with subnormal results flushed to 0."""
    if x.lanes > 1:
        return b.from_lanes([ex2(x.lane(lane)) for lane in range(x.lanes)])
    return Value(_call("ex2.approx.ftz", [x.type], [x.ssa]).result, FLOAT32)


def _call(name: str, results: Sequence[ir.Type], operands: Sequence[ir.Value]) -> ir.Operation:
    return b.call_intrinsic(f"llvm.nvvm.{name}", results, operands)


def _four(name: str, dtype: DType, operands: Sequence[ir.Value]) -> list[Value]:
    type = b.mlir_type(dtype)
    four = _call(name, [b.named_type(f"!llvm.struct<({', '.join([str(type)] * 4)})>")], operands)
    places = (b.attribute(f"array<i64: {n}>") for n in range(4))
    parts = (b.create("llvm.extractvalue", [type], [four.result], position=n) for n in places)
    return [Value(part.result, dtype) for part in parts]


def _in_space(pointer: Pointer, space: int) -> ir.Value:
    type = b.named_type(f"!llvm.ptr<{space}>")
    return b.create("llvm.addrspacecast", [type], [pointer.ssa]).result


def _bitcast(value: ir.Value, type: ir.Type) -> ir.Value:
    return b.create("llvm.bitcast", [type], [value]).result
