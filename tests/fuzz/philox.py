"""The numbers that random ops must draw, computed in NumPy without any of the compiler's code."""

import math

import ml_dtypes
import numpy as np

#: The option `seed` of every case.
SEED = 20_260_101
#: The iteration of each loop around the step that the oracle is evaluating, outermost first.
iterations = []


def philox(first, second, key):
    """Philox 2x32-10 of two arrays of uint32, as in Random123."""
    for _ in range(10):
        high, low = np.divmod(first.astype(np.uint64) * 0xD256_D193, 2**32)
        first, second = high.astype(np.uint32) ^ second ^ np.uint32(key), low.astype(np.uint32)
        key = (key + 0x9E37_79B9) % 2**32
    return first, second


def _split_mix(x):
    x = (x ^ x >> 30) * 0xBF58_476D_1CE4_E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D0_49BB_1331_11EB % 2**64
    return x ^ x >> 31


def _words(shape, place):
    """The low and the high word of each element."""
    stream = SEED
    for number in place, *iterations:
        stream = _split_mix((stream + number * 0x9E37_79B9_7F4A_7C15) % 2**64)
    positions = np.arange(math.prod(shape), dtype=np.uint32)
    words = philox(positions, np.full_like(positions, stream >> 32), stream % 2**32)
    return [word.reshape(shape).astype(np.uint64) for word in words]


def uniform(like, place):
    low, high = _words(like.shape, place)
    digits = ml_dtypes.finfo(like.dtype).nmant + 1
    return (((high << 32 | low) >> 64 - digits) / 2**digits).astype(like.dtype)


def normal(like, *places):
    """A float64 takes two places among the random ops, as it is made from two uniform draws."""
    if like.dtype == np.float64:
        tail, angle = (1 - uniform(like, place) for place in places)
    else:
        low, high = _words(like.shape, *places)
        tail = ((high >> 1).astype(np.float32) + 1) / 2**31
        angle = (low >> 8).astype(np.float32) / 2**24
    return (np.sqrt(-2 * np.log(tail)) * np.cos(angle * math.tau)).astype(like.dtype)
