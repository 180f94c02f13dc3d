"""Element-wise functions that are not ufuncs, and products of matrices."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOATS
from tenjit.frontends.numpy.context import unsupported
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axis,
    as_sequence,
    as_tensor,
    example,
    implements,
    promoted,
    store,
)
from tenjit.frontends.numpy.values import Traced, call, is_python_number


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Traced:
    dtype = np.result_type(example(x), example(y))
    # Unlike a ufunc, `where` lets a Python integer wrap around.
    x, y = (np.array(v).astype(dtype) if isinstance(v, int) else v for v in (x, y))
    return Traced.owning(
        fn.where(as_tensor(condition, BOOL), as_tensor(x, dtype), as_tensor(y, dtype))
    )


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = fn.where(as_tensor(condition), choice, result)
    return Traced.owning(result)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    sample = example(src)
    np.copyto(
        np.zeros((), dst.dtype), sample if is_python_number(src) else np.zeros((), sample), casting
    )
    value = Traced.owning(as_tensor(src, dst.dtype))
    store(dst, value if where is True else call(np.where, where, value, dst))


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = as_array(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # A Python integer beyond the type's range is no bound at all.
        low = None if isinstance(low, int) and low <= np.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high >= np.iinfo(x.dtype).max else high
    bounds = [(pick, b) for pick, b in ((fn.maximum, low), (fn.minimum, high)) if b is not None]
    result, *limits = promoted(x, *(bound for _, bound in bounds))
    for (pick, _), limit in zip(bounds, limits):
        result = pick(result, limit)
    return Traced.result(result)


@implements(np.round, np.around)
def around(a: Any, decimals: Any = 0) -> Any:
    x, digits = as_array(a), operator.index(decimals)
    if digits >= 0 and x.dtype.kind in "iu":
        return +x
    if digits == 0:
        return np.rint(x)
    scale = 10.0 ** abs(digits)
    return (np.rint(x * scale) / scale if digits > 0 else np.rint(x / scale) * scale).astype(
        x.dtype
    )


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    tensor = result = as_tensor(x)
    if tensor.dtype in FLOATS:
        limits = np.finfo(tensor.dtype)
        for found, value in (
            (fn.isnan(tensor), nan),
            (tensor.equal(np.inf), limits.max if posinf is None else posinf),
            (tensor.equal(-np.inf), limits.min if neginf is None else neginf),
        ):
            result = fn.where(found, as_tensor(value, tensor.dtype), result)
    return Traced.result(result)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = map(Traced.result, promoted(a, b, 1.0)[:2])
    close = (np.abs(x - y) <= atol + rtol * np.abs(y)) & np.isfinite(y) | (x == y)
    return close | np.isnan(x) & np.isnan(y) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, *tolerances: Any, **options: Any) -> Any:
    return isclose(a, b, *tolerances, **options).all().item()


def _contract(
    x: Tensor, y: Tensor, left: Sequence[int], right: Sequence[int], batch: int
) -> Tensor:
    """Sum products over the paired axes. The first `batch` axes of the two broadcast."""
    rows = [axis for axis in range(batch, x.rank) if axis not in left]
    columns = [axis for axis in range(batch, y.rank) if axis not in right]
    message = f"the summed axes of {x.type} and {y.type} differ"
    for a, b in zip(left, right, strict=True):
        x.graph.require(x.shape[a] - y.shape[b], message)

    def matrix(t: Tensor, first: Sequence[int], second: Sequence[int]) -> Tensor:
        sizes = (dims.product(t.shape[axis] for axis in axes) for axes in (first, second))
        return t.transpose([*range(batch), *first, *second]).reshape((*t.shape[:batch], *sizes))

    product = fn.matmul(matrix(x, rows, left), matrix(y, right, columns))
    kept = (*(x.shape[axis] for axis in rows), *(y.shape[axis] for axis in columns))
    return product.reshape((*product.shape[:batch], *kept))


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    x, y = promoted(as_array(a), as_array(b))
    if not isinstance(axes, list | tuple):
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = ([as_axis(n, t.rank) for n in as_sequence(s)] for t, s in zip((x, y), axes))
    return Traced.owning(_contract(x, y, left, right, batch=0))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    x, y = as_array(a), as_array(b)
    if not x.ndim or not y.ndim:
        return x * y
    return x @ y if y.ndim <= 2 else tensordot(x, y, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    x, y = as_array(a), as_array(b)
    return Traced.result(tensordot(x, y, (-1, -1)).tensor) if x.ndim and y.ndim else x * y


FUNCTIONS[np.outer] = lambda a, b: as_array(a).ravel()[:, None] * as_array(b).ravel()
FUNCTIONS[np.vdot] = lambda a, b: as_array(a).ravel() @ as_array(b).ravel()
FUNCTIONS[np.trace] = lambda a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2).sum(-1)


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes and of the result's. An ellipsis becomes "1", "0"."""

    def spell(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(n) for n in reversed(range(hidden)) if dots), *after]

    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return list(map(spell, terms, hidden)), spell(output, max(hidden))


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Traced:
    """Contracts from left to right."""
    if not isinstance(subscripts, str):
        raise unsupported("only subscripts in a string can be traced")
    tensors = promoted(*map(as_array, operands))
    np.einsum(subscripts, *(np.zeros((1,) * t.rank) for t in tensors))  # NumPy checks the syntax.
    terms, output = _labels(subscripts, [t.rank for t in tensors])
    if any(len(set(term)) < len(term) for term in terms):
        raise unsupported(
            "a label that repeats within an operand cannot be traced: use np.diagonal"
        )
    x, labels = tensors[0], terms[0]
    for n, (y, others) in enumerate(zip(tensors[1:], terms[1:]), 2):
        shared = [label for label in labels if label in others]
        batch = [c for c in shared if any(c in term for term in (output, *terms[n:]))]
        summed = [label for label in shared if label not in batch]
        rows, columns = ([c for c in term if c not in shared] for term in (labels, others))
        x = x.transpose([labels.index(label) for label in (*batch, *summed, *rows)])
        y = y.transpose([others.index(label) for label in (*batch, *summed, *columns)])
        front = shapes.broadcast(x.graph, x.shape[: len(shared)], y.shape[: len(shared)])
        x, y = (t.broadcast_to((*front, *t.shape[len(shared) :])) for t in (x, y))
        axes = range(len(batch), len(shared))
        x, labels = _contract(x, y, axes, axes, len(batch)), [*batch, *rows, *columns]
    unused = [axis for axis, label in enumerate(labels) if label not in output]
    x = fn.reduce(x, "max" if x.dtype == BOOL else "sum", unused)
    kept = [label for label in labels if label in output]
    result = Traced.result(x.transpose([kept.index(label) for label in output]))
    if len(operands) == 1 and not unused and isinstance(operands[0], Traced):
        result.memory.buffer.may_alias(operands[0].memory.buffer)
    return result
