"""The operands of the matrix kernels: in global memory, and as tiles in shared memory.

A `GlobalMatrix` is copied, a slice at a time, to a `SharedTile`. As in CUTLASS, both operands are
indexed `[mn, k]`: the sum runs over k, and mn is a row of the left or a column of the right.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import Block, nvvm
from tenjit.codegen.elementwise import from_storage, storage_dtype, to_storage
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim, Index, Variable
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, DType

#: Each unrolled copy keeps its address in registers, so beyond this many they run in a loop.
MOST_UNROLLED = 8


@dataclass(frozen=True)
class SharedTile:
    """A `[size_mn, size_k]` tile in shared memory, which may be the first of a ring of stages."""

    data: Pointer
    dtype: DType
    size_mn: int
    size_k: int
    #: Whether elements are adjacent along k, or else along mn.
    k_major: bool
    #: The leading dimension, in elements.
    pitch: int

    @staticmethod
    def new(
        block: Block, dtype: DType, size_mn: int, size_k: int, k_major: bool = True, stages: int = 1
    ) -> "SharedTile":
        runs, length = (size_mn, size_k) if k_major else (size_k, size_mn)
        # An odd number of 16-byte words, so that eight runs in a row start in different banks.
        pitch = length + nvvm.ALIGNMENT // dtype.itemsize
        data = block.shared(storage_dtype(dtype), stages * runs * pitch)
        return SharedTile(data, dtype, size_mn, size_k, k_major, pitch)

    def stage(self, number: Dim) -> Self:
        runs = self.size_mn if self.k_major else self.size_k
        return replace(self, data=self.data + number * runs * self.pitch)

    def part(self, number: Dim, parts: int) -> Self:
        """One of so many equal parts along k."""
        size = self.size_k // parts
        return replace(self, data=self.at(0, number * size), size_k=size) if parts > 1 else self

    def at(self, mn: Dim, k: Dim) -> Pointer:
        offset = mn * self.pitch + k if self.k_major else k * self.pitch + mn
        # The constant comes last, where it is part of the instruction.
        constant = dims.terms(offset).get((), 0)
        return self.data + (offset - constant) + constant

    def apply(self, block: Block, function: Callable[[Value], Value]) -> None:
        """Map a K-major tile's elements in place. It is complete after a barrier."""
        run, target = nvvm.ALIGNMENT // self.dtype.itemsize, block.kernel.target
        grid = self.size_mn, self.size_k // run
        for first in range(0, count := math.prod(grid), block.threads):
            with nvvm.below(first + block.thread, count) as number:
                mn, k = indexing.unravel(number, grid)
                x = from_storage(self.at(mn, k * run).load(run), self.dtype, target)
                self.at(mn, k * run).store(to_storage(function(x), self.dtype, target))


class GlobalMatrix:
    """An operand in global memory: the elements of `tensor` at `position(mn, k)`.

    It reads as zero outside its shape, and where a position falls outside one of the `padded` axes.
    If it is `aligned`, its code may only run where `misalignment` is 0.
    """

    def __init__(
        self,
        tensor: Tensor,
        shape: tuple[Dim, Dim],
        position: Callable[[Dim, Dim], Position],
        padded: Sequence[int] = (),
        aligned: bool = False,
    ) -> None:
        self.dtype, self.aligned = tensor.dtype, aligned
        self.mn, self.k = Index("mn", shape[0]), Index("k", shape[1])
        at = position(self.mn, self.k)
        self.base, self.offset = tensor.locate(at)
        self.padding = [(at[axis], tensor.shape[axis]) for axis in padded]

    @property
    def k_major(self) -> bool:
        """Whether its tiles are best stored K-major, given how it lies in memory."""
        return self._run(self.k) > 1 or indexing.stride(self.offset, self.mn) != 1

    @property
    def has_vectors(self) -> bool:
        return max(self._run(self.k), self._run(self.mn)) > 1

    @property
    def misalignment(self) -> Dim:
        """A formula of the symbols that is 0 for the sizes that allow 16-byte copies. It is the
        constant 0 if the sizes make no difference."""
        remainders = (self._remainder(axis, self._longest_run) for axis in (self.k, self.mn))
        return dims.total(each for each in remainders if not isinstance(each, int))

    @property
    def _longest_run(self) -> int:
        return nvvm.COPY_SIZES[0] // self.dtype.itemsize

    def _run(self, axis: Index) -> int:
        """How many elements along `axis` one access can take."""
        if self.aligned and not isinstance(self._remainder(axis, self._longest_run), int):
            return self._longest_run
        lengths = (size // self.dtype.itemsize for size in nvvm.COPY_SIZES)
        return next((n for n in lengths if n > 1 and self._remainder(axis, n) == 0), 1)

    def _remainder(self, axis: Index, length: int) -> Dim:
        """0 where `axis` splits into aligned, contiguous runs of `length` that no padding cuts."""
        within = Index("within", length)
        split: dict[Variable, Dim] = {
            axis: Index("run", dims.ceildiv(axis.extent, length)) * length + within
        }
        start = dims.substitute(self.offset, split) - within
        if within in dims.variables(start, *(dims.substitute(at, split) for at, _ in self.padding)):
            return 1
        multiples = [] if start % length == 0 else _coefficients(start)
        # What lies past the last row or column reaches no result, so it need only be readable.
        if axis is self.k or self.base.size % length != 0:
            multiples.append(axis.extent)
        remainders = {each % length for each in multiples} - {0}
        return 1 if any(isinstance(each, int) for each in remainders) else dims.total(remainders)

    def fetch(self, block: Block, tile: SharedTile, first_mn: Dim, first_k: Dim) -> None:
        """Start the copies that fill `tile`. They are complete after `wait_group` and a barrier."""
        run = self._run(self.k if tile.k_major else self.mn)
        count = tile.size_mn * tile.size_k // run
        copies = -(-count // block.threads)
        unrolled = copies if copies <= MOST_UNROLLED else MOST_UNROLLED // 2
        with b.loop(0, -(-copies // unrolled)) as batch:
            for copy in range(unrolled):
                own = (batch.index * unrolled + copy) * block.threads + block.thread
                with nvvm.below(own, count) as number:
                    if tile.k_major:
                        mn, k = indexing.unravel(number * run, (tile.size_mn, tile.size_k))
                    else:
                        k, mn = indexing.unravel(number * run, (tile.size_k, tile.size_mn))
                    self._copy(block, tile.at(mn, k), first_mn + mn, first_k + k, run)

    def _copy(self, block: Block, target: Pointer, mn: Dim, k: Dim, run: int) -> None:
        here: dict[Variable, Dim] = {self.mn: mn, self.k: k}
        source = block.buffers[self.base] + dims.substitute(self.offset, here)
        bounds = [(axis, axis.extent) for axis in (self.mn, self.k)] + self.padding
        tests = (_is_within(dims.substitute(at, here), extent) for at, extent in bounds)
        valid = reduce(Value.__and__, tests)
        if (size := run * self.dtype.itemsize) in nvvm.COPY_SIZES:
            nvvm.cp_async(target, source, size, valid)
        else:
            zero = partial(b.constant, 0, source.dtype)
            target.store(b.if_else(valid, source.load, zero, like=zero()))


def _coefficients(offset: Dim) -> list[Dim]:
    """The strides and the start of `offset`, seen as a polynomial in its indices."""
    found: dict[Dim, Dim] = defaultdict(int)
    for monomial, scale in dims.terms(offset).items():
        moving = [x for x in monomial if any(isinstance(v, Index) for v in x.variables)]
        found[dims.product(moving)] += dims.product(x for x in monomial if x not in moving) * scale
    return list(found.values())


def _is_within(index: Dim, extent: Dim) -> Value:
    if _lies_in(index, 0, extent):
        return b.constant(True, BOOL)
    # Without a sign, one comparison tests both ends.
    is_narrow = all(_lies_in(number, -(1 << 31), 1 << 31) for number in (index, extent))
    unsigned = np.dtype(np.uint32 if is_narrow else np.uint64)
    with b.hoisted(b.depth_of(index)):
        return b.number(index).astype(unsigned) < b.number(extent).astype(unsigned)


def _lies_in(number: Dim, start: Dim, stop: Dim) -> bool:
    return dims.is_nonnegative(number - start) and dims.is_nonnegative(stop - 1 - number)
