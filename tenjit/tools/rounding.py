"""Tells a wrong number from one that was only rounded differently.

No fixed tolerance can do that: a sum may cancel, and a comparison or a cast turns an error in the
last bit into a whole step. So where two results are not within a few ulp, the interpreter runs
again with each inexact result perturbed by as much as docs/numerics.md allows. How far an element
then moves is its tolerance. This is known as Monte Carlo arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from tenjit.dialect import Graph, TensorType, dims, ops
from tenjit.dialect.composites import Composite
from tenjit.dialect.interpreter import Interpreter, evaluate, specialize
from tenjit.dialect.types import (
    COMPLEXES,
    FLOAT64,
    FLOATS,
    HALVES,
    INEXACT,
    INTEGERS,
    Array,
    DType,
    as_pairs,
    widened,
)
from tenjit.errors import InputError

#: The base tolerance, in ulp of the element's magnitude plus the tensor's median magnitude.
_CLOSE_ULP, _CLOSE_ULP_OF_HALVES = 64, 2
_PERTURBATION_ULP = 4
_NOISE_SEEDS = [sign * seed for seed in range(1, 9) for sign in (1, -1)]
#: A few runs do not reach every result that rounding can, so this many spreads are added each way.
_SPREADS = 4

_ROUNDED = ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Math


@dataclass(frozen=True)
class Difference:
    """The first tensor that differs by more than rounding, and its first such element."""

    number: int
    description: str


class PerturbingInterpreter(Interpreter):
    """Moves each inexact result up or down at random, by the most that rounding could.

    A `noise_seed` and its negative make opposite moves, so a pair of runs tries both directions.
    """

    def __init__(self, graph: Graph, seed: int, noise_seed: int) -> None:
        super().__init__(graph, seed)
        self._generator, self._sign = np.random.default_rng(abs(noise_seed)), np.sign(noise_seed)

    def _op(self, op: ops.Op, operands: list[Array]) -> Any:
        if isinstance(op, Composite):
            return self._expanded(specialize(op, self.sizes), operands)
        if isinstance(op, ops.Cast) and op.dtype in INTEGERS and operands[0].dtype in FLOATS:
            limits, x = np.iinfo(op.dtype), np.trunc(operands[0].astype(FLOAT64))
            anything = op.dtype.type(limits.min if self._sign < 0 else limits.max)
            fits = (x >= limits.min) & (x < limits.max + 1)
            return np.where(fits, super()._op(op, operands), anything)
        result = super()._op(op, operands)
        sums = isinstance(op, ops.Combining) and op.kind in ("sum", "prod")
        inexact = sums or isinstance(op, _ROUNDED | ops.Matmul | ops.Conv | ops.Fft)
        if not inexact or result.dtype not in INEXACT or not result.size:
            return result
        with np.errstate(all="ignore"):
            return self._perturbed(specialize(op, self.sizes), operands, result)

    def _expanded(self, op: Any, operands: list[Array]) -> Array:
        """Interpret a composite op by its expansion, so that each step of it is perturbed."""
        graph = Graph()
        types = (TensorType(array.shape, array.dtype) for array in operands)
        graph.set_outputs({"result": op.expand(*map(graph.add_input, op.operands, types))})
        noise_seed = self._sign * self._generator.integers(1, 2**62)
        return PerturbingInterpreter(graph, self.seed, noise_seed).run(operands)[0]

    def _perturbed(self, op: ops.Op, operands: list[Array], result: Array) -> Array:
        dtype, wide = result.dtype, widened(result.dtype)
        value = result.astype(wide)
        if isinstance(op, ops.Fft):  # Each result takes in the errors of its whole row.
            size = (
                np.hypot(*operands).sum(op.axis, keepdims=True)
                / dims.estimate(op.length) ** op.power
            )
            size = 2 * size if op.kind == "irfft" else size[..., None]
        elif isinstance(op, ops.Elementwise):
            size = abs(value)
            if not isinstance(op, ops.Math):  # Small whole numbers, such as sizes, are exact.
                size = np.where((value == np.rint(value)) & (size * _ulp(dtype) < 1), 0, size)
        else:  # A sum's error bound is relative to the magnitudes of its terms.
            size = evaluate(op, *(abs(x.astype(wide)) for x in operands))
        if isinstance(op, ops.Combining):  # NumPy's own order may be the less accurate.
            value = evaluate(op, operands[0].astype(np.result_type(wide, FLOAT64)))
        size = np.where(np.isfinite(value), np.nan_to_num(size), 0)
        shift = size * (_PERTURBATION_ULP * _ulp(wide))
        if dtype in HALVES:
            shift = shift + np.minimum(size, np.nan_to_num(abs(value))) * _ulp(dtype)
        move: Array = self._directions(result.shape) * shift
        if dtype in COMPLEXES:  # Each part's error is relative to the whole number.
            move = move + 1j * self._directions(result.shape) * shift
        return np.asarray(np.where(shift == 0, value, value + move), dtype)

    def _directions(self, shape: tuple[int, ...]) -> Array:
        return (self._generator.integers(0, 2, shape, bool) ^ (self._sign < 0)) * np.int8(2) - 1


class Reference:
    """The interpreter's results, to compare others with. `run` computes them with the interpreter
    of `graph` that it is given, so that it can be repeated with perturbations."""

    def __init__(
        self, graph: Graph, seed: int, run: Callable[[Interpreter], Sequence[Array]]
    ) -> None:
        self._graph, self._seed, self._run = graph, seed, run
        self._perturbed: dict[int, Sequence[Array] | None] = {}

    @cached_property
    def results(self) -> Sequence[Array]:
        return self._run(Interpreter(self._graph, self._seed))

    def difference(self, results: Sequence[Array]) -> Difference | None:
        with np.errstate(all="ignore"):
            for number, got in enumerate(results):
                if description := self._describe(number, got):
                    return Difference(number, description)
        return None

    def _describe(self, number: int, got: Array) -> str | None:
        """Say how `got` differs from result `number`, or return None if rounding explains it."""
        got, want = _real(got), _real(self.results[number])
        runs = map(self._perturbed_run, _NOISE_SEEDS)
        others = (_real(run[number]) for run in runs if run is not None)
        if got.shape != want.shape:
            is_stable = all(other.shape == want.shape for other in others)
            return f"its shape is {list(got.shape)}, not {list(want.shape)}" if is_stable else None
        tolerance = _base_tolerance(want)
        suspects = np.flatnonzero(~_close(got, want, tolerance))
        seen = [want]
        while suspects.size and (other := next(others, None)) is not None:
            if other.shape != want.shape:  # Rounding decides a size, so nothing lines up.
                return None
            seen.append(other)
            columns = (x.flat[suspects].astype(np.longdouble) for x in [got, tolerance, *seen])
            suspects = suspects[~_within_spread(*columns)]
        if not suspects.size:
            return None
        index = tuple(map(int, np.unravel_index(suspects[0], got.shape)))
        return (
            f"{suspects.size} of {got.size} elements differ, and the one at {list(index)} is"
            f" {got[index]!s}, not {want[index]!s}"
        )

    def _perturbed_run(self, noise_seed: int) -> Sequence[Array] | None:
        if noise_seed not in self._perturbed:
            interpreter = PerturbingInterpreter(self._graph, self._seed, noise_seed)
            try:
                self._perturbed[noise_seed] = self._run(interpreter)
            except InputError:  # An index or a size was perturbed out of range.
                self._perturbed[noise_seed] = None
        return self._perturbed[noise_seed]


def _real(array: Array) -> Array:
    return as_pairs(array) if array.dtype in COMPLEXES else array


def _ulp(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _base_tolerance(want: Array) -> Array:
    """How far each element may be off before any perturbed run is needed."""
    if want.dtype not in FLOATS:
        return np.zeros(want.shape)
    size = np.nan_to_num(abs(want.astype(FLOAT64)), posinf=0)
    # A mask may be mostly huge numbers, whose median must not hide errors in the rest.
    typical = np.minimum(np.median(size) if size.size else 0, size + 1)
    ulp = _CLOSE_ULP_OF_HALVES if want.dtype in HALVES else _CLOSE_ULP
    tiny = float(ml_dtypes.finfo(want.dtype).smallest_normal)
    return np.asarray((size + typical + tiny) * (ulp * _ulp(want.dtype)))


def _close(got: Array, want: Array, tolerance: Array) -> Array:
    if want.dtype not in FLOATS:
        return np.asarray(got == want)
    got, want = got.astype(FLOAT64), want.astype(FLOAT64)
    return (got == want) | (abs(got - want) <= tolerance) | (np.isnan(got) & np.isnan(want))


def _within_spread(got: Array, tolerance: Array, *seen: Array) -> Array:
    low, high, nans = np.min(seen, 0), np.max(seen, 0), np.isnan(seen)
    margin = _SPREADS * (high - low) + tolerance
    # Where rounding decides whether a result is finite, any value is possible.
    is_unstable = (nans.any(0) & ~nans.all(0)) | ((np.isinf(low) | np.isinf(high)) & (low != high))
    return is_unstable | ((low - margin <= got) & (got <= high + margin))
