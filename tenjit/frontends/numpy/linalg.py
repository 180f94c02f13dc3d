"""Products of vectors, matrices and tensors."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect import indexing as maps
from tenjit.dialect.types import BFLOAT16, BOOL, FLOAT32, INEXACT, INT64, widened
from tenjit.frontends.decompositions import linalg
from tenjit.frontends.numpy.context import current, expect
from tenjit.frontends.numpy.conversion import as_array, as_axis, as_sequence, as_tensor, promoted
from tenjit.frontends.numpy.shaping import moveaxis
from tenjit.frontends.numpy.tracers import FUNCTIONS, Tracer, call, implements


def _contract(x: Tensor, y: Tensor, left: Sequence[int], right: Sequence[int]) -> Tensor:
    """Contract the axes `left` of `x` with the axes `right` of `y`, as one matrix product."""
    rows = [axis for axis in range(x.rank) if axis not in left]
    columns = [axis for axis in range(y.rank) if axis not in right]
    message = f"the summed axes of {x.type} and {y.type} differ"
    for a, b in zip(left, right, strict=True):
        x.graph.require(x.shape[a] - y.shape[b], message)

    def matrix(t: Tensor, first: Sequence[int], second: Sequence[int]) -> Tensor:
        sizes = [dims.product(t.shape[axis] for axis in axes) for axes in (first, second)]
        flat = t.transpose([*first, *second]).reshape(sizes)
        # NumPy's bfloat16 keeps the subnormals, which a CPU's own bfloat16 product would not.
        return flat.astype(FLOAT32) if t.dtype == BFLOAT16 else flat

    product = fn.matmul(matrix(x, rows, left), matrix(y, right, columns)).astype(x.dtype)
    return product.reshape((*(x.shape[n] for n in rows), *(y.shape[n] for n in columns)))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    x, y = promoted(as_array(a), as_array(b))
    if not isinstance(axes, list | tuple):
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = ([as_axis(n, t.rank) for n in as_sequence(s)] for t, s in zip((x, y), axes))
    return Tracer.owning(_contract(x, y, left, right))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    x, y = as_array(a), as_array(b)
    if not x.ndim or not y.ndim:
        return x * y
    if y.ndim > 2 or np.result_type(x.dtype, y.dtype) == BFLOAT16:  # `@` would widen that.
        return Tracer.result(tensordot(x, y, (-1, -min(y.ndim, 2))).tensor)
    return x @ y


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    x, y = as_array(a), as_array(b)
    return Tracer.result(tensordot(x, y, (-1, -1)).tensor) if x.ndim and y.ndim else x * y


FUNCTIONS[np.outer] = lambda a, b: as_array(a).ravel()[:, None] * as_array(b).ravel()
FUNCTIONS[np.linalg.outer] = FUNCTIONS[np.outer]
FUNCTIONS[np.linalg.matmul] = lambda x1, x2: as_array(x1) @ x2
FUNCTIONS[np.vdot] = lambda a, b: dot(as_array(a).ravel().conj(), as_array(b).ravel())


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    """Multiply in NumPy's order, the cheapest. For symbolic sizes it is that of the traced call, so
    halves are widened, to stay in range in any order."""
    factors, trace = [as_array(array) for array in arrays], current()
    if len(factors) < 3:
        return dot(*factors)
    first, *others = (x.memory.shape for x in factors)
    seams = [(1, *first)[-2], *(shape[0] for shape in others), (*others[-1], 1)[1]]
    sizes = [1 if trace.depends_on_data(size) else trace.hint(size) for size in seams]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of the product of some factors, and where to split it."""
        area = sizes[start] * sizes[stop]
        splits = range(start + 1, stop)
        costs = (cheapest(start, n)[0] + cheapest(n, stop)[0] + area * sizes[n] for n in splits)
        return min(zip(costs, splits), default=(0, stop))

    def product(start: int, stop: int) -> Any:
        if (split := cheapest(start, stop)[1]) == stop:
            return factors[start].astype(widened(factors[start].dtype))
        return dot(product(start, split), product(split, stop))

    return product(0, len(factors)).astype(np.result_type(*(x.dtype for x in factors)))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Any:
    x, y = (moveaxis(operand, axis, -1) for operand in (x1, x2))
    return (x.conj()[..., None, :] @ y[..., None])[..., 0, 0][()]


FUNCTIONS[np.matvec] = lambda x1, x2: (x1 @ as_array(x2)[..., None])[..., 0]
FUNCTIONS[np.vecmat] = lambda x1, x2: (as_array(x1).conj()[..., None, :] @ x2)[..., 0, :]


@implements(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return as_array(a).diagonal(offset, axis1, axis2).sum(-1, dtype)


FUNCTIONS[np.linalg.trace] = lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype)


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if x.shape[-1] not in (2, 3) or y.shape[-1] not in (2, 3):
        raise ValueError("a cross product takes vectors of 2 or 3 components")

    def term(i: int, j: int) -> Any:
        return x[..., i] * y[..., j] if i < x.shape[-1] and j < y.shape[-1] else 0

    if x.shape[-1] == y.shape[-1] == 2:
        return call(np.asarray, term(0, 1) - term(1, 0))
    return call(np.stack, [term(i, j) - term(j, i) for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


FUNCTIONS[np.linalg.cross] = lambda x1, x2, *, axis=-1: cross(x1, x2, axis=axis)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    x, y = (call(np.array, as_array(operand), ndmin=rank) for operand in (a, b))
    odd, even = (tuple(range(first, 2 * rank, 2)) for first in (1, 0))
    product = np.expand_dims(x, odd) * np.expand_dims(y, even)
    return product.reshape([m * n for m, n in zip(x.shape, y.shape)])


def _sliding_products(a: Any, v: Any, mode: str, flipped: bool) -> Any:
    """`np.convolve` if the kernel is `flipped`, and otherwise `np.correlate`."""
    expect("mode", mode, "full", "same", "valid")
    x, kernel = promoted(*(np.atleast_1d(as_array(operand)) for operand in (a, v)))
    if x.rank > 1 or kernel.rank > 1:
        raise ValueError("both arrays must have one axis")
    (n,), (m,) = x.shape, kernel.shape
    short, long = dims.minimum(n, m), dims.maximum(n, m)
    x.graph.require_at_most(1, short, "neither array may be empty")
    # Where the result lies in the full one. NumPy mirrors a correlation with a longer kernel.
    mirrored = 0 if flipped else dims.is_negative(n - m)
    start, length = {
        "full": (0, n + m - 1),
        "same": ((short - 1 + mirrored) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    before, after = m - 1 - start, start + length - n

    def windows(signal: Tensor) -> Any:
        position, tap = maps.identity((length, m))
        return Tracer.owning(fn.pad(signal, [before], [after]).view((length, m), [position + tap]))

    weights = kernel.slice(0, None, None, -1) if flipped else fn.conj(kernel)
    wide, known = widened(x.dtype), kernel.constant
    terms = windows(x.astype(wide)) * Tracer.owning(weights.astype(wide))
    may_be_infinite = x.dtype in INEXACT and (known is None or not np.isfinite(known).all())
    # NumPy has no padding, whose zeros would turn such a weight into NaN.
    exist = windows(x.graph.constant(True).broadcast_to([n])) if may_be_infinite else True
    return terms.sum(1, wide, where=True if before == after == 0 else exist).astype(x.dtype)


FUNCTIONS[np.convolve] = lambda a, v, mode="full": _sliding_products(a, v, mode, flipped=True)
FUNCTIONS[np.correlate] = lambda a, v, mode="valid": _sliding_products(a, v, mode, flipped=False)


def _subscripts(labels: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in labels)


def _takes_steps(subscripts: str) -> bool:
    """Whether an einsum is more than one sum or one matrix product, and so has partial results."""
    inputs, arrow, output = subscripts.partition("->")
    if len(terms := inputs.split(",")) != 2:
        return len(terms) > 2
    unshared = filter(str.isalpha, set(terms[0]) ^ set(terms[1]))
    return any(label not in output if arrow else inputs.count(label) > 1 for label in unshared)


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Tracer:
    if isinstance(operands[0], str):
        subscripts, *arrays = operands
    else:  # Each array is followed by its labels, and the result's may come last.
        arrays = list(operands[:-1:2])
        subscripts = ",".join(map(_subscripts, operands[1::2]))
        subscripts += f"->{_subscripts(operands[-1])}" if len(operands) % 2 else ""
    # NumPy checks the syntax and the casts.
    tensors = [as_tensor(array) for array in arrays]
    samples = [np.zeros((1,) * x.rank, x.dtype) for x in tensors]
    sample = np.einsum(subscripts, *samples, dtype=dtype)
    working = INT64 if sample.dtype == BOOL else sample.dtype
    working = widened(working) if _takes_steps(subscripts) else working
    product = linalg.einsum(subscripts, [x.astype(working) for x in tensors])
    result = Tracer.result(product.astype(sample.dtype))
    if isinstance(arrays[0], Tracer) and np.may_share_memory(sample, samples[0]):
        result.memory.storage.may_alias(arrays[0].memory.storage)
    return result
