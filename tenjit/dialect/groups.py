"""What the passes hand to code generation: fused groups, and the layouts of their operands.

A group is the ops of one kernel, in an `scf.execute_region`. The kernel runs over an iteration
space, its *domain*. The attribute `tj.domain` is its shape, and `tj.stores` has an index map from
the domain to each result. The rest is derived from the results backward, by asking which elements
of its operands an element needs.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property

from mlir import ir

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.composites import Attention, AttentionGradients, LimitedAttention
from tenjit.dialect.dims import Dim, Index, Shape, Symbol, Variable
from tenjit.dialect.graph import Graph, Tensor
from tenjit.dialect.indexing import Position
from tenjit.dialect.quantized import IndexedQuantizedMatmul, QuantizedMatmul
from tenjit.dialect.scaled_rows import QuantizeRows
from tenjit.dialect.sorting import Partition, Sort
from tenjit.dialect.types import BFLOAT16, FLOATS, INT8, UINT8, DType, widened

#: The ops that decide their kernel's loops, which IREE calls roots. A group has one, or only
#: reductions over the same rows, or none.
ANCHORS = (
    ops.Matmul,
    QuantizedMatmul,
    IndexedQuantizedMatmul,
    QuantizeRows,
    ops.Conv,
    Attention,
    LimitedAttention,
    AttentionGradients,
    ops.Pool,
    ops.Reduce,
    ops.Scan,
    ops.Scatter,
    ops.Argsort,
    Sort,
    Partition,
    ops.Fft,
    ops.Concat,
)
#: The slot of a result that lives in the caller's buffer, and not in the arena.
NO_SLOT = -1


def is_free(tensor: Tensor) -> bool:
    """Whether `tensor` needs no buffer. Its op is cloned into each group that uses it."""
    scalar = isinstance(tensor.op, ops.Constant) and tensor.size == 1
    return scalar or isinstance(tensor.op, ops.View | ops.Iota | ops.Sizes | ops.Seed)


def reads(tensor: Tensor, position: Position) -> list[tuple[Tensor, Position]]:
    """The operands' elements that the element of `tensor` at `position` is computed from.

    An anchor's operands come with their own identity maps, which for a reduction or a scan is the
    domain. A gather reads at a data-dependent position, for which the index `gathered` stands.
    """
    operands = tensor.operands
    match tensor.op:
        case ops.Elementwise():
            return [(operand, position if operand.rank else ()) for operand in operands]
        case ops.View() as view:
            return [(operands[0], view.at(position))]
        case ops.Update(extents=extents):  # Its kernel runs over the values, and writes in place.
            return [(operands[1], indexing.identity(extents))]
        case ops.Gather(axis=axis):
            x, indices = operands
            end, gathered = axis + indices.rank, Index("gathered", x.shape[axis])
            return [
                (x, (*position[:axis], gathered, *position[end:])),
                (indices, position[axis:end]),
            ]
    return [(operand, indexing.identity(operand.shape)) for operand in operands]


class Group:
    """An accessor for one fused group.

    `members` are the ops inside it, `yields` are the members that it stores, and `results` are the
    same values as the ops outside see them.
    """

    def __init__(self, graph: Graph, operation: ir.Operation) -> None:
        self.graph, self.operation = graph, operation
        *body, terminator = (op.operation for op in operation.regions[0].blocks[0])
        self.members = [Tensor(graph, op.result) for op in body]
        self.results = [Tensor(graph, result) for result in operation.results]
        self.yields = [Tensor(graph, value) for value in terminator.operands]

    @cached_property
    def domain(self) -> Shape:
        return self.graph.codec.decode_dims(self.operation.attributes["tj.domain"])

    @cached_property
    def stores(self) -> list[tuple[Tensor, Position]]:
        """The member behind each result, and its position for each point of the domain."""
        codec, maps = self.graph.codec, self.operation.attributes["tj.stores"]
        return [(t, codec.decode_dims(m, self.domain)) for t, m in zip(self.yields, maps)]

    @cached_property
    def inputs(self) -> list[Tensor]:
        inside = set(self.members)
        used = (operand for member in self.members for operand in member.operands)
        return list(dict.fromkeys(operand for operand in used if operand not in inside))

    @cached_property
    def variables(self) -> frozenset[Variable]:
        """The symbols that its kernel may need, and the indices of its maps."""
        sizes = (size for tensor in (*self.inputs, *self.members) for size in tensor.shape)
        return dims.variables(*sizes).union(*(m.op.variables for m in self.members if m.op))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols among its `variables` and in its domain, and those in their extents."""
        found = self.variables | dims.variables(*self.domain)
        while not (more := dims.variables(*(getattr(v, "extent", 0) for v in found))) <= found:
            found |= more
        return frozenset(variable for variable in found if isinstance(variable, Symbol))

    @cached_property
    def anchor(self) -> Tensor | None:
        return next((m for m in reversed(self.members) if isinstance(m.op, ANCHORS)), None)

    @cached_property
    def update(self) -> Tensor | None:
        """Its `tj.update`, which is then its one result, and has the buffer of its operand."""
        return self.yields[0] if isinstance(self.yields[0].op, ops.Update) else None

    @cached_property
    def updated(self) -> Tensor | None:
        """The input that its scatter can update in place, writing only the rows that change."""
        if self.anchor is None or not isinstance(self.anchor.op, ops.Scatter):
            return None
        x, *others = self.anchor.operands
        base = x.base
        alone = base not in (other.base for other in others)
        return base if alone and x.is_reshape and base in self.inputs else None

    @property
    def stores_only_anchor(self) -> bool:
        """Whether its one result is the anchor, or a copy of a reshape of that."""
        first, *others = self.yields
        stored = first.operands[0] if isinstance(first.op, ops.Copy) else first
        return not others and stored.base == self.anchor and stored.is_reshape

    @property
    def slots(self) -> list[int]:
        """The arena slot of each result, as `plan-memory` chose it."""
        return list(self.operation.attributes["tj.slots"])

    @slots.setter
    def slots(self, slots: Sequence[int]) -> None:
        self.operation.attributes["tj.slots"] = self.graph.codec.encode(tuple(slots))

    def key(self) -> Hashable:
        """A value that is equal for groups that can share one compiled kernel."""
        number = {tensor: n for n, tensor in enumerate([*self.inputs, *self.members])}
        attributes = self.operation.attributes
        signature = *(tensor.type for tensor in self.inputs), *map(number.get, self.yields)
        body = ((m.key, *map(number.get, m.operands)) for m in self.members)
        return signature, *body, attributes["tj.domain"], attributes["tj.stores"]

    def positions(
        self, roots: Iterable[tuple[Tensor, Position]], until: tuple[type[ops.Op], ...] = ANCHORS
    ) -> dict[Tensor, list[Position]]:
        """Where `roots` need each member and input. The search stops at the ops in `until`."""
        found: dict[Tensor, list[Position]] = {}
        inside, pending = set(self.members), list(roots)
        while pending:
            tensor, position = pending.pop()
            if position not in found.setdefault(tensor, []):
                found[tensor].append(position)
                if tensor in inside and not isinstance(tensor.op, until):
                    pending += reads(tensor, position)
        return found

    def can_overwrite(self, tensor: Tensor) -> bool:
        """Whether the result may reuse the buffer of the input `tensor`.

        It may if each element of `tensor` is read only at the offset that is then written.
        """
        if self.anchor is not None or len(self.results) > 1:
            return self.updated == tensor
        (result,), (written,) = self.results, self.store_offsets()
        if (result.size, result.dtype.itemsize) != (tensor.size, tensor.dtype.itemsize):
            return False
        return all(read == written for t, read in self.load_offsets(self.stores) if t == tensor)

    def store_offsets(self) -> list[Dim]:
        return [indexing.ravel(position, tensor.shape) for tensor, position in self.stores]

    def offsets(self) -> list[Dim]:
        """The offset of each store, and of each load that it needs outside the anchor."""
        return self.store_offsets() + [offset for _, offset in self.load_offsets(self.stores)]

    def load_offsets(self, roots: Iterable[tuple[Tensor, Position]]) -> list[tuple[Tensor, Dim]]:
        """The offset of each element of an input that `roots` need."""
        found = self.positions(roots)
        return [(t, indexing.ravel(p, t.shape)) for t in self.inputs for p in found.get(t, ())]


def is_group(operation: ir.Operation) -> bool:
    return operation.name == "scf.execute_region"


def groups(graph: Graph) -> list[Group]:
    return [Group(graph, op) for op in graph.operations() if is_group(op)]


def outline(
    members: Sequence[Tensor],
    domain: Shape,
    stores: Mapping[Tensor, Position],
    before: ir.Operation,
) -> None:
    """Move `members` into a new group in front of `before`, which stores the keys of `stores`."""
    graph = members[0].graph
    codec, location = graph.codec, members[-1].operation.location
    maps = [codec.encode_dims(position) for position in stores.values()]
    region = ir.Operation.create(
        "scf.execute_region",
        [tensor.value.type for tensor in stores],
        attributes={
            "no_inline": ir.UnitAttr.get(graph.context),
            "tj.domain": codec.encode_dims(domain),
            "tj.stores": ir.ArrayAttr.get(maps, graph.context),
        },
        regions=1,
        loc=location,
        ip=ir.InsertionPoint(before),
    )
    with location:
        body = ir.InsertionPoint(region.regions[0].blocks.append())
    end = ir.Operation.create("scf.yield", [], [t.value for t in stores], loc=location, ip=body)
    copies: dict[Tensor, Tensor] = {}

    def move_in(tensor: Tensor) -> Tensor:
        for number, operand in enumerate(tensor.operands):
            if is_free(operand):
                if operand not in copies:
                    clone = operand.operation.clone(ir.InsertionPoint(end))
                    copies[operand] = move_in(graph.new_tensor(clone.result))
                tensor.operation.operands[number] = copies[operand].value
        tensor.operation.move_before(end)
        return tensor

    for member in members:
        move_in(member)
    for tensor, result in zip(stores, map(graph.new_tensor, region.results)):
        uses = [(use.owner.operation, use.operand_number) for use in tensor.value.uses]
        for owner, number in uses:
            if owner.parent.operation != region:
                owner.operands[number] = result.value


def forwarded_operands(graph: Graph, operation: ir.Operation) -> list[Tensor]:
    """The tensors that the last op of a segment takes, without its condition."""
    first = operation.name in ("scf.if", "scf.condition")  # The condition comes first.
    return [Tensor(graph, value) for value in list(operation.operands)[first:]]


def buffer_of(tensor: Tensor) -> Tensor:
    """The tensor that owns the buffer of a forwarded operand, behind any rebind and views."""
    return (tensor.operands[0] if isinstance(tensor.op, ops.Rebind) else tensor).base


# Operand layouts. A pass lays an operand out by these rules, and a schedule then relies on them.

#: With fewer channels, one tap of a window gives the microkernel too short a K.
NARROW_CHANNELS = 16
#: The CPU's dot-product microkernel needs K to be a multiple of this, which is whole vectors.
DOT_K_UNIT = 16
#: Weights that are multiples of this, such as whole numbers, give sums that must stay exact.
FIXED_POINT = 2.0**-8


#: The rows of the CPU's MR x NR microkernel. Each takes a general register for its pointer, and
#: x86 has few more to give.
MR = 6
#: How many independent accumulators keep two FMA units busy.
FMA_CHAINS = 8
#: Up to this M, dot products and rank updates beat packing.
SMALL_M = 24
#: A transposed A is read in place if so many of its rows lie side by side.
LEAST_RUN = 4
#: The bytes in a row of one of AMX's tiles, and the columns in a panel for them.
TILE_BYTES, TILE_PANEL = 64, 32


def panel_width(vector_bytes: int, registers: int, dtype: DType, columns: Dim) -> int:
    """NR, the width of the CPU's microkernel and of a packed panel, for a matrix of `columns`.

    It is as many vectors as fit in the registers, unless a narrower panel wastes less on padding.
    """
    lanes, most = vector_bytes // widened(dtype).itemsize, (registers - 2) // (MR + 1)
    if not isinstance(columns, int):
        return most * lanes
    # One k costs its FMAs, but no less than the latency of one, plus a little for its loads.
    cost = {
        n * lanes: -(-columns // (n * lanes)) * (max(MR * n, FMA_CHAINS) + 1)
        for n in range(most, 0, -1)
    }
    # Each width has its own functions to compile, so a narrower one has to gain something.
    return next(width for width in cost if cost[width] <= 1.03 * min(cost.values()))


def has_narrow_groups(conv: Tensor) -> bool:
    """Whether `conv` has groups too narrow to be worth a matrix product each.

    That is so if a group has one input channel. It is also so if the convolution has as many
    filters as channels, and a group's channels divide `NARROW_CHANNELS`.
    """
    if not isinstance(conv.op, ops.Conv) or conv.op.groups == 1:
        return False
    x, w = conv.operands
    square = x.shape[-1] == w.shape[-1] and x.dtype in FLOATS
    return w.shape[-2] == 1 or (square and NARROW_CHANNELS % w.shape[-2] == 0)


def column_run(product: Tensor) -> int:
    """For a matmul whose A is stored transposed: how many consecutive rows have their elements side
    by side. That is all of them in a matrix, and some in a view of an image's windows. It is 0 if a
    CPU cannot read A by such runs."""
    a, b = product.operands
    batch, row_axes = b.shape[:-2], a.shape[b.rank - 2 : -1]
    rows, is_plain = dims.product(row_axes), a.dtype == product.dtype == widened(a.dtype)
    if not is_plain or a.dtype not in FLOATS or not isinstance(rows, int) or a.size == 0:
        return 0
    row, k = indexing.index("row", rows), indexing.index("step", a.shape[-1])

    def offset(row: Dim, k: Dim) -> Dim:
        return a.locate((*indexing.identity(batch), *indexing.unravel(row, row_axes), k))[1]

    if is_free(a.base) or indexing.is_contiguous(
        a.shape[-1:], [indexing.stride(offset(row, k), k)]
    ):
        return 0
    if offset(row, k) != offset(row, 0) + offset(0, k) - offset(0, 0):
        return 0
    factors = [n for n in range(1, math.isqrt(rows) + 1) if rows % n == 0]
    for run in sorted({*factors, *(rows // n for n in factors)}, reverse=True):
        number, within = indexing.index("run", rows // run), Index("within", run)
        if run >= LEAST_RUN and indexing.stride(offset(number * run + within, 0), within) == 1:
            return run
    return 0


def locate_through_cast(operand: Tensor, position: Position) -> tuple[Tensor, Dim]:
    """Like `Tensor.locate`, but it looks through a cast too, which packing can do on the way."""
    base, at = operand.unview(position)
    is_cast = isinstance(base.op, ops.Cast)
    return base.operands[0].locate(at) if is_cast else operand.locate(position)


def k_per_lane(left: DType, right: DType) -> int:
    """How many values of k a lane multiplies at once: two int16 or bfloat16, four bytes, or one."""
    return 4 // left.itemsize if left != right == INT8 or left == right == BFLOAT16 else 1


def suits_tiles(product: Tensor) -> bool:
    """Whether a matmul or convolution runs on the matrix unit, if the CPU has one."""
    (x, w), op = product.operands, product.op
    assert isinstance(op, ops.Matmul | ops.Conv)
    if not op.narrow or has_narrow_groups(product):
        return False
    if op.scaled:
        return w.size == w.shape[-2] * w.shape[-1] and (w.shape[-2] - 4) % TILE_BYTES == 0
    return (x.dtype, w.dtype) in [(BFLOAT16, BFLOAT16), (UINT8, INT8)]


def tile_depth(product: Tensor) -> int:
    """The rows that each tap has in a panel for the matrix unit, which reads whole tiles."""
    w = product.operands[1]
    depth = w.shape[-2]
    assert isinstance(depth, int) and isinstance(product.op, ops.Matmul | ops.Conv)
    return depth if product.op.scaled else depth + -depth % (TILE_BYTES // w.dtype.itemsize)
