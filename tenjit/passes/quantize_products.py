"""Turns float32 products with constant weights into products of bytes, with no calibration data.

    x @ w  =  (x * f @ H) @ (H @ (w / f)) / len(H)  ≈  quantize_rows(x, f) @ codes * scales

Each row of `x` gets its scale at run time, and each column of `w` at compile time. Two exact
rewrites keep the rounding errors small beside the terms of the sum:

- The *factors* `f` move the size of each row of `w` into the column of `x` that it multiplies. The
  result then does not depend on the units of each feature.
- The Hadamard matrix H spreads outliers over their neighbours (see `dialect/scaled_rows.py`). The
  factors have random signs, so that H does not gather a row's mean into one element.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.groups import TILE_BYTES
from tenjit.dialect.scaled_rows import LEVELS, ZERO_POINT, QuantizeRows, hadamard
from tenjit.dialect.types import FLOAT32, FLOAT64, INT8, INT32, Array, widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.narrow_integers import Dot4
from tenjit.passes.narrow_to_bfloat16 import taps_of

#: With fewer channels, or fewer uses of each element, quantizing costs more than it saves.
LEAST_DEPTH, LEAST_USES = 32, 64
#: The matrix unit is so fast on bfloat16 that it takes so many times more of both to gain by bytes.
TILES_MARGIN = 4
#: A longer sum of products of bytes could overflow an int32.
MAX_DEPTH = 2**31 // (255 * 127) // TILE_BYTES * TILE_BYTES
#: A smaller factor would make subnormals of ordinary numbers, and those are slow.
_LEAST_FACTOR = 2.0**-60
#: How many weights are quantized at a time, which stay in the cache.
_CHUNK = 1 << 17


class QuantizeProducts(Pass):
    #: For which weights the CPU has an exact dot product of four bytes, as in `narrow-integers`.
    #: With "none", the pass does nothing.
    dot4: Dot4 = "none"
    #: Whether the products will run on the matrix unit.
    tiles: bool = False

    def run(self, graph: Graph) -> None:
        if self.dot4 == "none":
            return
        # Products of one tensor share their factors, so that it is quantized once.
        energies: dict[Tensor, list[Array]] = defaultdict(list)
        inputs = {}
        for product in filter(self._is_profitable, graph.tensors()):
            x, w = product.operands
            if (energy := _row_energy(_matrix(w))) is not None:
                inputs[product.value] = x
                energies[x].append(energy)
        factors = {x: np.sqrt(sum(parts)) for x, parts in energies.items()}
        # A rewrite replaces the operands of later products, so those are looked up beforehand.
        chosen = {value: factors[x] for value, x in inputs.items()}
        rewrite(graph, partial(self._quantize, chosen), on=ops.Matmul | ops.Conv)

    def _is_profitable(self, product: Tensor) -> bool:
        if not isinstance(op := product.op, ops.Matmul | ops.Conv):
            return False
        (x, w), margin = product.operands, TILES_MARGIN if self.tiles else 1
        if widened(x.dtype) != FLOAT32 or w.constant is None or not product.size:
            return False
        if op.groups > 1 if isinstance(op, ops.Conv) else w.rank > 2:
            return False
        depth, uses = dims.estimate(w.shape[-2]), taps_of(product) * dims.estimate(w.shape[-1])
        # Each tap has a scale of its own, which would interrupt the matrix unit too often.
        if self.tiles and taps_of(product) > 1:
            return False
        is_broadcast = dims.estimate(w.size) > dims.estimate(w.base.size)
        large = LEAST_DEPTH * margin <= depth <= MAX_DEPTH and uses >= LEAST_USES * margin
        return large and not is_broadcast

    def _quantize(self, chosen: dict[object, Array], product: Tensor) -> Tensor | None:
        if (sizes := chosen.pop(product.value, None)) is None:
            return None
        (x, w), op, graph = product.operands, product.op, product.graph
        assert isinstance(op, ops.Matmul | ops.Conv)
        if isinstance(op, ops.Conv) and taps_of(product) == 1:
            x, op = _subsampled(x, op, product.shape)
        missing = -len(sizes) % (TILE_BYTES if self.tiles else 16)
        depth = len(sizes) + missing
        rotation = math.gcd(depth, 64)
        signs = np.random.RandomState(0).choice(np.array([-1, 1], FLOAT32), depth)
        # At most 1 / rotation, so that the transform cannot overflow.
        factors = np.pad(sizes / sizes.max(), (0, missing)).clip(_LEAST_FACTOR) * signs / rotation
        codes, scales = _quantize_columns(_matrix(w), factors, rotation, self.dot4 == "small")
        if scales.max() > np.finfo(FLOAT32).max:
            return None

        x = fn.pad(x.astype(FLOAT32), [0] * x.rank, [*[0] * (x.rank - 1), missing])
        quantize = QuantizeRows(rotation, depth + (TILE_BYTES if self.tiles else 4))
        rows = graph.emit(quantize, x, graph.constant(factors)).narrow(x.rank - 1, 0, depth + 4)
        weights = graph.constant(codes.reshape(*map(dims.estimate, w.shape[:-2]), depth + 4, -1))
        sums = graph.emit(replace(op, narrow=True, scaled=True), rows, weights)
        sums = sums.view(product.shape, indexing.identity(product.shape))
        return (sums * graph.constant(scales, FLOAT32)).astype(product.dtype)


def _matrix(w: Tensor) -> Array:
    """Constant weights as `[taps, depth, columns]`."""
    assert w.constant is not None
    return w.constant.reshape(-1, *w.constant.shape[-2:])


def _subsampled(x: Tensor, op: ops.Conv, shape: dims.Shape) -> tuple[Tensor, ops.Conv]:
    """Only the pixels that a window of one pixel reads, which may be a quarter of them."""
    if any(pad != 0 for pad in op.pad_before + op.pad_after):
        return x, op
    image, *pixel, channel = indexing.identity(shape := (*shape[:-1], x.shape[-1]))
    index = [image, *(at * stride for at, stride in zip(pixel, op.strides)), channel]
    return x.view(shape, index), replace(op, strides=(1,) * len(pixel))


def _unit_columns(weights: Array) -> Iterator[tuple[slice, Array, Array]]:
    """A few columns at a time: which they are, their peaks, and the columns divided by those."""
    step = max(_CHUNK // math.prod(weights.shape[:2]), 16)
    for part in (slice(start, start + step) for start in range(0, weights.shape[-1], step)):
        columns = np.ascontiguousarray(weights[..., part], FLOAT32)
        peaks = np.maximum(abs(columns).max((0, 1)), np.finfo(FLOAT32).smallest_normal)
        with np.errstate(invalid="ignore"):
            yield part, peaks, columns / peaks


def _row_energy(weights: Array) -> Array | None:
    """For each k, the sum of its squared weights in unit columns. None if no row has a scale."""
    squares = (np.einsum("tkn,tkn->k", x, x) for _, _, x in _unit_columns(weights))
    energy = sum(squares, np.zeros(weights.shape[1], FLOAT32))
    return energy if np.isfinite(energy).all() and energy.any() else None


def _quantize_columns(
    weights: Array, factors: Array, rotation: int, small: bool
) -> tuple[Array, Array]:
    """The weights for `quantize_rows(x, factors)`, as int8 codes and a scale for each column.

    After each tap's codes come four rows that hold an int32 for each column, which corrects for
    the rows' zero point. With `small`, the sum of two neighbouring codes fits a byte too.
    """
    (taps, given, columns), depth = weights.shape, len(factors)
    matrix = hadamard(np.eye(rotation, dtype=FLOAT32), rotation)
    codes, scales = np.empty((taps, depth + 4, columns), INT8), np.empty(columns, FLOAT64)
    for part, sizes, unit in _unit_columns(weights):
        levels = np.zeros((taps, depth, len(sizes)), FLOAT32)
        np.divide(unit, factors[:given, None] * rotation, out=levels[:, :given])
        levels = (matrix @ levels.reshape(-1, rotation, len(sizes))).reshape(levels.shape)
        peaks = abs(levels).max((0, 1))
        if small:
            peaks = np.maximum(peaks, abs(levels[:, ::2] + levels[:, 1::2]).max((0, 1)))
        scales[part] = peaks.astype(FLOAT64) * sizes / LEVELS
        levels *= LEVELS / np.maximum(peaks, _LEAST_FACTOR)
        codes[:, :depth, part] = np.rint(levels, out=levels)
        offsets = (levels.sum(1).astype(INT32) * -ZERO_POINT)[..., None]
        codes[:, depth:, part] = offsets.view(INT8).swapaxes(1, 2)
    return codes, scales
