"""The functions beyond NumPy's that a step may call, written in NumPy and in the dialect."""

import hashlib
import math
import operator
from functools import partial, reduce
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tenjit.dialect import control, ops, random, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.quantized import BLOCK, Planes
from tenjit.dialect.types import BFLOAT16, BOOL, FLOATS
from tenjit.frontends.decompositions import ensure
from tenjit.frontends.numpy.context import current
from tenjit.frontends.numpy.conversion import as_tensor
from tenjit.frontends.numpy.tracers import Tracer
from tests.fuzz import philox

#: `Place(n)` says that an op is the nth random one of its graph. Only the oracle reads it.
_COMMON = {
    "Place": int,
    "np": np,
    "inf": math.inf,
    "nan": math.nan,
    "bfloat16": BFLOAT16,
    "sign": np.sign,
}


def _windows(x, window, sliding, fill):
    """The windows of `x`, in the shape `[batch, channels, *positions, *window]`."""
    strides, dilations, before, after = sliding
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after)], constant_values=x.dtype.type(fill))
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilations)]
    windows = sliding_window_view(padded, reach, tuple(range(2, x.ndim)))
    return windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]


def _conv(x, w, sliding, groups):
    def product(windows, filters):
        # Not by np.dot, for which a factor that is a lone 0 hides an infinity.
        rows, depth = np.moveaxis(windows, 1, x.ndim - 1), math.prod(filters.shape[1:])
        return (
            rows.reshape(*rows.shape[: x.ndim - 1], depth) @ filters.reshape(len(filters), depth).T
        )

    pairs = zip(np.split(_windows(x, w.shape[2:], sliding, 0), groups, 1), np.split(w, groups))
    joined = np.concatenate([product(*pair) for pair in pairs], -1)
    return np.moveaxis(joined, -1, 1).astype(x.dtype)


def _pool(x, kind, window, sliding):
    axes = tuple(range(-len(window), 0))
    if kind == "sum":
        return _windows(x, window, sliding, 0).sum(axes, x.dtype)
    lowest = -np.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    return _windows(x, window, sliding, lowest).max(axes)


def _least(x, count):
    if count > x.shape[-1]:
        raise ValueError("too few elements")
    return np.argsort(x, kind="stable")[..., :count]


def _erf(x):
    return np.vectorize(math.erf, otypes=[float])(np.asarray(x, float)).astype(x.dtype)


def _codes(rows, depth, bits):
    """The codes of a block-quantized matrix, and their scales."""
    # Not from np.random, which a traced function may not call.
    noise = np.frombuffer(hashlib.shake_128(bytes([rows, bits])).digest(rows * depth), np.uint8)
    noise = noise.reshape(rows, depth)
    return noise.astype(np.int64) % 2**bits, (noise[:, 1::BLOCK] / 70 - 1.8).astype(np.float16)


def _dequantized(rows, depth, bits):
    codes, scales = _codes(rows, depth, bits)
    return (codes - 2 ** (bits - 1)).astype(np.float32) * scales.repeat(BLOCK, 1)


def _unwidened(name, x, y):
    return getattr(operator, name)(x, y if np.ndim(y) else x.dtype.type(y))


def _sign(x):
    """ml_dtypes keeps the sign of -0.0, which NumPy's own floats and PyTorch's bfloat16 drop."""
    return np.sign(x.astype(np.float32)).astype(BFLOAT16) if x.dtype == BFLOAT16 else np.sign(x)


IN_NUMPY = _COMMON | {
    "sign": _sign,
    "unwidened": _unwidened,
    "quantized": _dequantized,
    "baked": np.array,
    "conv": _conv,
    "pool": _pool,
    "least": _least,
    "erf": _erf,
    "uniform": philox.uniform,
    "normal": philox.normal,
}


def _repeated(count, body, carry, *others):
    carry, *others = map(as_tensor, (carry, *others))

    def iterate(carry):
        with mock.patch.object(current().region, "checks", {}) as checks:
            result = as_tensor(body(*map(Tracer.owning, (carry, *others))))
        for message, conditions in checks.items():  # They cannot wait for the function's end.
            ensure(reduce(operator.and_, conditions), message)
        return result

    if as_tensor(count).dtype == BOOL:
        return control.branch(as_tensor(count), lambda: [iterate(carry)], lambda: [carry])[0]
    (count,) = control.bind_sizes(as_tensor(count), "a negative count")
    return control.loop(lambda _, last: control.Iteration([iterate(*last)]), [carry], count)[0][0]


def _quantized(rows, depth, bits):
    codes, scales = _codes(rows, depth, bits)
    return Planes.of(codes, bits, 2 ** (bits - 1), scales=scales).trace(current().graph)


def _drawn(distribution, like, *places):
    like = as_tensor(like)
    return distribution(like.graph, like.shape, like.dtype)


def _traced(function):
    """`function`, which returns a tensor of the dialect, as one that returns a traced array."""
    return lambda *arguments: Tracer.owning(function(*arguments))


IN_DIALECT = _COMMON | {
    name: _traced(function)
    for name, function in {
        "baked": as_tensor,
        "conv": lambda x, w, sliding, groups: fn.conv(
            as_tensor(x), as_tensor(w), ops.Conv(*sliding, groups)
        ),
        "pool": lambda x, kind, window, sliding: fn.pool(
            as_tensor(x), ops.Pool(kind, *sliding, window)
        ),
        "least": lambda x, count: sorting.top_k(as_tensor(x), count, -1, largest=False)[1],
        "erf": lambda x: fn.erf(as_tensor(x)),
        "unwidened": lambda name, x, y: getattr(operator, name)(
            as_tensor(x), as_tensor(y, x.dtype)
        ),
        "quantized": _quantized,
        "uniform": partial(_drawn, random.uniform),
        "normal": partial(_drawn, random.normal),
        "repeated": _repeated,
    }.items()
}
