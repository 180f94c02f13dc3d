"""Running sums and their kin: a warp for each contiguous row, and otherwise a thread."""

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.accumulator import Accumulator
from tenjit.compiler.codegen.cuda import device
from tenjit.compiler.codegen.cuda.device import WARP
from tenjit.compiler.codegen.cuda.kernel import Block, Kernel
from tenjit.compiler.codegen.cuda.loop import THREADS
from tenjit.compiler.codegen.elements import point_at
from tenjit.compiler.codegen.span import Span
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim


def scan(kernel: Kernel, anchor: Tensor) -> None:
    op = anchor.op
    assert isinstance(op, ops.Scan)
    before, length, after = (
        anchor.shape[: op.axis],
        anchor.shape[op.axis],
        anchor.shape[op.axis + 1 :],
    )
    rows, team = dims.product((*before, *after)), WARP if dims.product(after) == 1 else 1

    def body(block: Block, number: Dim) -> None:
        member = block.thread % team
        with device.below(number * (THREADS // team) + block.thread // team, rows) as row:
            others = indexing.unravel(row, (*before, *after))
            earlier = Accumulator(op, anchor.dtype, block.target, 1)

            def position(place: Dim) -> indexing.Position:
                return *others[: op.axis], place, *others[op.axis :]

            for turn in Span.whole(dims.ceildiv(length, team)).each():
                # Members past the end repeat the last element, and reach nobody before them.
                place = turn * team + member
                read = b.variable(b.number(dims.minimum(place, length - 1)), length)
                value = block.value(anchor.operands[0], position(read))
                for distance in (1 << bit for bit in range(team.bit_length() - 1)):
                    joined = earlier.combine(device.shuffle_from(value, member - distance), value)
                    value = b.select(b.number(member) >= distance, joined, value)
                with device.below(place, length) as place:
                    block.give(anchor, earlier.combine(earlier.result(1), value))
                    block.store_all(point_at(anchor.shape, position(place)))
                earlier.add(device.shuffle_from(value, WARP - 1) if team > 1 else value)

    kernel.launch((dims.ceildiv(rows, THREADS // team),), THREADS, body)
