"""How much work a group is. Profiles report it, and small kernels stay on one thread by it."""

from collections.abc import Iterable

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.composites import Attention
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import Group
from tenjit.dialect.quantized import QuantizedMatmul

#: About how many operations a sort spends on each byte of its keys.
_SORTING_A_BYTE = 8


def flops(group: Group) -> Dim:
    return flops_of(group.members)


def flops_of(members: Iterable[Tensor]) -> Dim:
    """A multiply-add counts as two operations, and any element-wise op as one."""
    counts = []
    for member in members:
        match member.op, member.operands:
            case ops.Matmul() | QuantizedMatmul(), [a, *_]:
                counts.append(2 * member.size * a.shape[-1])
            case ops.Conv(), [_, w]:
                counts.append(2 * member.size * dims.product(w.shape[:-1]))
            case Attention(), [q, k, *_]:
                counts.append(2 * (q.size + member.size) * k.shape[-2])
            case ops.Pool(window=window), _:
                counts.append(member.size * dims.product(window))
            case ops.Argsort(), [keys]:
                counts.append(keys.size * keys.dtype.itemsize * _SORTING_A_BYTE)
            case ops.Combining(), [x]:
                counts.append(x.size)
            case ops.Elementwise() as op, _ if not isinstance(op, ops.Copy):
                counts.append(member.size)
    return dims.total(counts)


def bytes_moved(group: Group) -> Dim:
    """Each input and result once, except that only the gathered rows of a table are read."""
    traffic = {tensor: tensor.type.nbytes for tensor in [*group.inputs, *group.results]}
    for member in group.members:
        if isinstance(member.op, ops.Gather):
            traffic[member.operands[0].unview()[0]] = member.type.nbytes
    return dims.total(traffic.values())
