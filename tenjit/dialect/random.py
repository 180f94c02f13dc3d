"""Random numbers from Philox 2x32-10, of "Parallel random numbers: as easy as 1, 2, 3" (2011).

An element is a function of its position and its *stream*, which is a hash of the seed, the op's
number and the iteration of each loop around it. So there is no state, the ops fuse like any others,
and the numbers depend on neither the device nor the threads.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np

from tenjit.dialect import control, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Graph, Tensor, elementwise
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, widened
from tenjit.errors import ModelError

_UINT64 = np.dtype(np.uint64)
_LOW_HALF = 0xFFFF_FFFF
#: 2**64 divided by the golden ratio.
GOLDEN = 0x9E37_79B9_7F4A_7C15
#: The shift and the factor of each round of SplitMix64.
SPLIT_MIX = (30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)

_op_numbers: WeakKeyDictionary[Graph, Iterator[int]] = WeakKeyDictionary()


class Stream:
    """A seed that the graph computes. Equal seeds give equal series of draws.

    The loops that are open where it is made, or else the first `depth` of them, do not change it.
    """

    def __init__(self, seed: Tensor, depth: int | None = None) -> None:
        self.seed, self.op_numbers = seed, itertools.count(1)
        self.depth = len(seed.graph.iterations) if depth is None else depth


#: None stands for the call's own seed. An int is mixed with the number of the call.
Seed: TypeAlias = Stream | int | None


def bits(graph: Graph, shape: Sequence[Dim], seed: Seed = None) -> Tensor:
    """Uniform uint64s."""
    for size in shape:
        graph.require_at_most(0, size, f"the shape {list(shape)} has a negative size")
    graph.draws += 1
    if isinstance(seed, Stream):
        stream = _scramble(seed.seed.astype(_UINT64))
        numbers = next(seed.op_numbers), *graph.iterations[seed.depth :]
    else:
        stream = control.seed(graph, counted=seed is not None).astype(_UINT64)
        if seed is not None:
            stream = _scramble(stream) + graph.constant(seed % 2**64, _UINT64)
        numbers = next(_op_numbers.setdefault(graph, itertools.count(1))), *graph.iterations
    for number in numbers:
        stream = _scramble(stream + stream.like(number) * GOLDEN)
    positions = fn.iota(graph, dims.product(shape)).reshape(shape).astype(_UINT64)
    return philox(positions + (stream & (_LOW_HALF << 32)), key=stream)


def uniform(graph: Graph, shape: Sequence[Dim], dtype: DType, seed: Seed = None) -> Tensor:
    """Uniform floats in [0, 1), on a grid as fine as `dtype` is just below 1."""
    _check_float(dtype)
    digits = ml_dtypes.finfo(dtype).nmant + 1
    return _fraction(bits(graph, shape, seed), digits, widened(dtype)).astype(dtype)


def normal(graph: Graph, shape: Sequence[Dim], dtype: DType, seed: Seed = None) -> Tensor:
    """Standard normal floats, by the Box-Muller transform."""
    _check_float(dtype)
    if dtype == FLOAT64:
        radial, angle = (1 - uniform(graph, shape, dtype, seed) for _ in range(2))
    else:
        drawn = bits(graph, shape, seed)
        radial, angle = _fraction(drawn, 31, FLOAT32) + 2.0**-31, _fraction(drawn, 24, FLOAT32, 32)
    radius = fn.sqrt(fn.log(radial) * -2)
    return (radius * elementwise(ops.Cos(), angle * math.tau)).astype(dtype)


def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Encrypt uint64 counters, whose low half is the first word, with the low half of `key`."""
    # Words are held in 64 bits, for the sake of the product. Only `first` has a clean high half.
    first, second = counter & _LOW_HALF, _shifted(counter, 32)
    for round in range(10):
        product = first * 0xD256_D193
        round_key = key + round * (GOLDEN >> 32)
        first, second = (_shifted(product, 32) ^ second ^ round_key) & _LOW_HALF, product
    return first | elementwise(ops.ShiftLeft(), second, 32)


def _scramble(x: Tensor) -> Tensor:
    """SplitMix64's output function: a bijection in which each bit of `x` affects every bit."""
    for shift, factor in SPLIT_MIX:
        x = (x ^ _shifted(x, shift)) * factor
    return x ^ _shifted(x, 31)


def _fraction(drawn: Tensor, digits: int, dtype: DType, end: int = 64) -> Tensor:
    """The `digits` bits below bit `end` of `drawn`, read as a binary fraction."""
    whole = _shifted(drawn, end - digits) & (2**digits - 1)
    # CPUs convert vectors of signed integers, and narrow ones best.
    return whole.astype(INT32 if digits < 32 else INT64).astype(dtype) * 2.0**-digits


def _shifted(x: Tensor, count: int) -> Tensor:
    return elementwise(ops.ShiftRight(), x, count)


def _check_float(dtype: DType) -> None:
    if dtype not in FLOATS:
        raise ModelError(f"random numbers of this kind are floats, and not {dtype}")
