"""Block-quantized matrices, such as GGUF's, and the ops that read them.

Every format is held as the same five arrays, or *planes*, and an element's value is

    (code - zero) * scale * subscale + offset * suboffset

The first plane packs the unsigned codes into 32-bit words. In the others, each entry applies to an
equally long run of its row. A plane that the format lacks is a scalar.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Composite
from tenjit.dialect.graph import Graph, Tensor, elementwise
from tenjit.dialect.types import FLOAT16, FLOAT32, INT8, INT32, INT64, Array, DType, TensorType
from tenjit.errors import InputError

#: The codes in a block, which at n bits each fill n words. Activations have one scale a block.
BLOCK = 32
PLANES = ("words", "scales", "subscales", "offsets", "suboffsets")
#: The scalar that stands for a plane which a format lacks.
ABSENT = {"subscales": 1, "offsets": 0, "suboffsets": 1}
WORD: DType = np.dtype(np.uint32)


class BitField(NamedTuple):
    """`width` bits of each code, from `low_bit` on. Codes of 5 bits have fields of 4 and 1.

    A *quad* is four neighbouring codes. A field of a quad lies in the four bytes of one word, so
    that a shift and a mask turn the word into an operand of an integer dot product.
    """

    low_bit: int
    width: int

    @staticmethod
    def all_of(bits: int) -> list["BitField"]:
        widths = [width for width in (8, 4, 2, 1) if bits & width]
        return [BitField(sum(widths[:n]), width) for n, width in enumerate(widths)]

    def word(self, quad: Any) -> Any:
        """Which word of a block holds this field of `quad`."""
        return self.low_bit + quad // (8 // self.width)

    def shift(self, quad: Any) -> Any:
        return quad % (8 // self.width) * self.width

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) * 0x0101_0101


def scaled(codes: Tensor, zero: int, scales: Tensor, **finer: Tensor) -> Tensor:
    """The values that `codes` stand for, given the planes that the format has."""

    def repeated(plane: Tensor) -> Tensor:
        *row, column = indexing.identity(codes.shape)
        codes_per_entry = codes.shape[-1] // plane.shape[-1]
        return plane.view(codes.shape, [*row, column // codes_per_entry]).astype(FLOAT32)

    def product(coarse: Tensor, fine: str) -> Tensor:
        return repeated(coarse) * repeated(finer[fine]) if fine in finer else repeated(coarse)

    values = (codes.astype(FLOAT32) - zero) * product(scales, "subscales")
    return values + product(finer["offsets"], "suboffsets") if "offsets" in finer else values


class Dequantize(Composite):
    """The float32 rows that the planes of a block-quantized matrix stand for."""

    bits: int
    zero: int
    operands = PLANES

    def infer(self, words: TensorType, *planes: TensorType) -> TensorType:
        fits = 0 < self.bits <= 8 and words.dtype == WORD and words.rank > 0
        self.check(fits and words.shape[-1] % self.bits == 0, "whole blocks of words", words)
        length = words.shape[-1] // self.bits * BLOCK
        for plane in (planes[0], *(plane for plane in planes[1:] if plane.rank)):
            fits = plane.rank == words.rank and plane.shape[:-1] == words.shape[:-1]
            fits = fits and length % (plane.shape[-1] * 16) == 0
            self.check(fits, "a whole number of codes for each scale", words, plane)
        return TensorType((*words.shape[:-1], length), FLOAT32)

    def expand(self, *operands: Tensor) -> Tensor:
        words, scales, *others = operands
        graph, shape = words.graph, (*words.shape[:-1], words.shape[-1] // self.bits, BLOCK)
        *row, block, code = indexing.identity(shape)
        quads, bytes = np.divmod(np.arange(BLOCK), 4)
        codes = words.like(0)
        for field in BitField.all_of(self.bits):
            word = words.view(shape, [*row, block * self.bits + field.word(code // 4)])
            shifts = graph.constant(8 * bytes + field.shift(quads), WORD)
            part = elementwise(ops.ShiftRight(), word, shifts) & (1 << field.width) - 1
            codes = codes | part * (1 << field.low_bit)
        codes = codes.reshape((*shape[:-2], shape[-2] * BLOCK)).astype(INT32)
        finer = {name: plane for name, plane in zip(PLANES[2:], others) if plane.rank}
        return scaled(codes, self.zero, scales, **finer)


class QuantizedMatmul(Composite):
    """`x @ dequantize(planes)[:columns].T`, where `x` is quantized to int8 `codes`.

    `steps` holds the scale of each block of `x`. `sums` holds the sum of `x` over each run of
    elements that share all their scales, times `-zero` unless that is 0. No format has both a zero
    and offsets.
    """

    bits: int
    zero: int
    columns: int
    operands: ClassVar[tuple[str, ...]] = ("codes", "steps", "sums", *PLANES)

    def infer(self, *types: TensorType) -> TensorType:
        codes, steps, sums, *planes = types
        rows, depth = (matrix := Dequantize(self.bits, self.zero).infer(*planes)).shape
        fits = codes.dtype == INT8 and codes.shape[-1:] == (depth,)
        self.check(fits and dims.is_nonnegative(rows - self.columns), "int8 rows", codes, matrix)
        self.check(not (self.zero and planes[3].rank), "a zero or offsets, and not both")
        for plane, run in (steps, BLOCK), (sums, run_length(depth, *planes[1:])):
            wanted = TensorType((*codes.shape[:-1], depth // run), FLOAT32)
            self.check(plane == wanted, str(wanted), plane)
        return TensorType((*codes.shape[:-1], self.columns), FLOAT32)

    def expand(self, *operands: Tensor) -> Tensor:
        codes, steps, _, *planes = operands
        matrix = Dequantize(self.bits, self.zero).expand(*planes).narrow(0, 0, self.columns)
        return fn.matmul(scaled(codes, 0, steps), matrix.move_axis(0, 1))


class IndexedQuantizedMatmul(QuantizedMatmul):
    """A `quantized_matmul` in which each row of `x` picks a matrix, as in a mixture of experts.

    The planes hold `count` matrices of equally many rows, one after another. `matrices` has the
    number of one for each row, which must be in range. A kernel reads no other matrix.
    """

    count: int
    operands = (*QuantizedMatmul.operands, "matrices")

    def infer(self, *types: TensorType) -> TensorType:
        *others, matrices = types
        result, rows = super().infer(*others), others[3].shape[0]
        fits = self.count > 0 and rows % self.count == 0
        fits = fits and dims.is_nonnegative(rows // self.count - self.columns)
        self.check(fits, f"{self.count} matrices of {self.columns} rows or more", others[3])
        self.check(matrices == TensorType(result.shape[:-1], INT64), "a matrix a row", matrices)
        return result

    def expand(self, *operands: Tensor) -> Tensor:
        codes, steps, _, *planes, matrices = operands

        def picked(plane: Tensor) -> Tensor:
            stack = plane.reshape((self.count, plane.shape[0] // self.count, plane.shape[1]))
            return plane.graph.emit(ops.Gather(0), stack.narrow(1, 0, self.columns), matrices)

        rows = Dequantize(self.bits, self.zero).expand(
            *(picked(x) if x.rank else x for x in planes)
        )
        return fn.matmul(rows, scaled(codes, 0, steps).unsqueeze(-1)).squeeze(rows.rank - 1)


def run_length(depth: dims.Dim, *planes: TensorType) -> int:
    """How many neighbouring elements of a block share all their scales."""
    return min(BLOCK, *(dims.estimate(depth // plane.shape[-1]) for plane in planes if plane.rank))


@dataclass(frozen=True)
class Planes:
    """The planes of a constant matrix, or of a stack of them, as NumPy arrays."""

    bits: int
    zero: int
    arrays: dict[str, Array]

    @staticmethod
    def of(codes: Array, bits: int, zero: int, **others: Array) -> "Planes":
        """Pack `codes`, which are given one to a byte."""
        quads = np.ascontiguousarray(codes, np.uint8).view("<u4").ravel()
        fields = []
        for field in BitField.all_of(bits):
            own = quads if field.width == bits else quads >> field.low_bit & field.mask
            in_word = 8 // field.width
            shifted = (own[quad::in_word] << field.shift(quad) for quad in range(1, in_word))
            fields.append(reduce(or_, shifted, own[::in_word]).reshape(-1, field.width))
        words = np.concatenate(fields, 1) if fields[1:] else fields[0]
        shape = (*codes.shape[:-1], codes.shape[-1] // BLOCK * bits)
        return Planes(bits, zero, {"words": words.reshape(shape), **others})

    @staticmethod
    def rounded(values: Array, format: str) -> "Planes":
        """`values` quantized to "q8_0" or "q4_0", with the scales that GGUF's tools choose."""
        blocks = values.astype(FLOAT32).reshape(*values.shape[:-1], -1, BLOCK)
        peak = np.take_along_axis(blocks, abs(blocks).argmax(-1, keepdims=True), -1)
        bits, scales = (8, abs(peak) / 127) if format == "q8_0" else (4, peak / -8)
        if not (abs(scales) <= np.finfo(FLOAT16).max).all():
            raise InputError(f"{format} cannot hold a value of {abs(peak).max()}")
        zero = 1 << bits - 1
        with np.errstate(divide="ignore", over="ignore"):
            levels = blocks * np.nan_to_num(1 / scales, posinf=0, neginf=0)
        codes = np.minimum(levels + np.float32(zero + 0.5), 2 * zero - 1).astype(np.uint8)
        halves = scales[..., 0].astype(FLOAT16)
        return Planes.of(codes.reshape(values.shape), bits, zero, scales=halves)

    def trace(self, graph: Graph) -> Tensor:
        """The matrix as a `tj.dequantize` of constants."""
        planes = (graph.constant(self.arrays.get(name, ABSENT.get(name))) for name in PLANES)
        return graph.emit(Dequantize(self.bits, self.zero), *planes)
