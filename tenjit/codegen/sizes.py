"""How large things are: a group's FLOPs and bytes, and sizes that are computed at run time."""

import math
from collections.abc import Iterable, Mapping
from functools import partial, reduce

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.composites import Attention, AttentionGradients
from tenjit.dialect.dims import Call, Dim, Symbol
from tenjit.dialect.groups import Group
from tenjit.dialect.quantized import QuantizedMatmul
from tenjit.dialect.scaled_rows import QuantizeRows
from tenjit.dialect.sorting import Partition, Sort
from tenjit.dialect.types import FLOAT64
from tenjit.runtime.artifact import ALIGNMENT, Frame
from tenjit.runtime.memory import SLACK, WORTH_FREEING

#: Below this `cost_of` some work, waking threads for it costs more than it saves.
PARALLEL_WORK = 400_000
#: About how many operations a sort spends on each byte of its keys.
_SORT_FLOPS_PER_BYTE = 8


def flops_of(members: Iterable[Tensor]) -> Dim:
    """A multiply-add counts as two operations, and any element-wise op as one. Profiles report the
    count, and small kernels stay on one thread."""
    counts = []
    for member in members:
        match member.op, member.operands:
            case ops.Matmul() | QuantizedMatmul(), [a, *_]:
                counts.append(2 * member.size * a.shape[-1])
            case ops.Conv(), [_, w]:
                counts.append(2 * member.size * dims.product(w.shape[:-1]))
            case Attention(), [q, k, *_]:
                counts.append(2 * (q.size + member.size) * k.shape[-2])
            case AttentionGradients(), [q, k, *_]:
                counts.append(10 * q.size * k.shape[-2])
            case ops.Pool(window=window), _:
                counts.append(member.size * dims.product(window))
            case ops.Argsort() | Sort() | Partition(), [keys, *_]:
                counts.append(keys.size * keys.dtype.itemsize * _SORT_FLOPS_PER_BYTE)
            case QuantizeRows(rotation=run), [x, _]:
                counts.append(x.size * 2 * run.bit_length())
            case ops.Fft(length=length), _:  # Five for each halving of a complex signal.
                counts.append(member.size * 5 * dims.estimate(length, 1024).bit_length() // 2)
            case ops.Combining(), [x]:
                counts.append(x.size)
            case ops.Elementwise() as op, _ if not isinstance(op, ops.Copy):
                counts.append(member.size)
    return dims.total(counts)


def bytes_moved(group: Group) -> Dim:
    """A group's memory traffic: each input and result once, but only gathered rows of a table."""
    traffic = {tensor: tensor.type.nbytes for tensor in [*group.inputs, *group.results]}
    if group.anchor is None or isinstance(group.anchor.op, ops.Reduce):  # It may touch only a part.
        for tensor in traffic:
            part = dims.product(group.domain) * tensor.dtype.itemsize
            traffic[tensor] = min(traffic[tensor], part, key=partial(dims.estimate, size=1024))
    for member in group.members:
        if isinstance(member.op, ops.Gather):
            traffic[member.operands[0].unview()[0]] = member.type.nbytes
    return dims.total(traffic.values())


def cost_of(flops: Dim, traffic: Dim) -> Dim:
    return flops + 4 * traffic


def aligned(size: Dim) -> Dim:
    return dims.ceildiv(size, ALIGNMENT) * ALIGNMENT


def bind_symbols(frame: Pointer, symbols: Mapping[Symbol, int]) -> None:
    """Make the symbolic sizes available, given the number of each in the call's frame.

    Each is loaded when it is first used, since a kernel needs few of a model's symbols. So their
    words in the frame must not change until the last use.
    """
    b.bind_lazily(symbols, lambda symbol: frame[Frame.SYMBOLS + symbols[symbol]])


def largest(sizes: Iterable[Dim]) -> Value:
    sizes = set(sizes)
    value = b.number(max((size for size in sizes if isinstance(size, int)), default=0))
    for size in sorted((size for size in sizes if not isinstance(size, int)), key=str):
        value = b.larger(size, value)
    return value


def buffer_bytes(sizes: Iterable[Dim]) -> Value:
    """The aligned size of a buffer that can hold any one of `sizes`."""
    return b.number(aligned(b.variable(largest(sizes))))


def count_small_call(count: Pointer, held: Value, needed: Value) -> None:
    """Keep `count` at the number of small calls in a row, as `runtime/memory.py` defines them."""
    is_small = (held >= WORTH_FREEING) & (needed < held / SLACK)
    count[0] = b.select(is_small, count[0] + 1, 0)


def cannot_wrap(size: Dim) -> bool:
    """Whether `size` is short of wrapping around in an int64, even in bytes."""

    def bound(size: Dim) -> int:
        if isinstance(size, Call):
            return max(map(bound, size.args))
        if isinstance(size, Symbol):
            is_bounded = isinstance(size, dims.BoundedSymbol)
            return min(bound(size.extent), dims.MAX_SIZE) if is_bounded else dims.MAX_SIZE  # type: ignore[attr-defined]
        return sum(abs(k) * math.prod(map(bound, atoms)) for atoms, k in dims.terms(size).items())

    return bound(size) < 1 << 56


def any_too_large(sizes: Iterable[Dim]) -> Value:
    """Whether any of `sizes` may exceed `MAX_SIZE`, even if it has wrapped around in an int64."""
    return reduce(b.larger, map(_bound, sorted(set(sizes), key=str)), _bound(0)) > dims.MAX_SIZE


def _bound(size: Dim) -> Value:
    """An upper bound on `size`, computed in floats, which do not wrap around."""
    if isinstance(size, Symbol):
        return b.number(size).astype(FLOAT64)
    if isinstance(size, Call):
        # While its arguments have not overflowed, its integer value is right.
        arguments = reduce(b.larger, map(_bound, size.args))
        return b.select(arguments < 2.0**62, abs(b.number(size).astype(FLOAT64)), arguments)
    total = b.constant(0, FLOAT64)
    for monomial, scale in dims.terms(size).items():
        total += reduce(Value.__mul__, map(_bound, monomial), b.constant(abs(scale), FLOAT64))
    return total
