"""Rotary position embeddings, and the ways to stretch them beyond the trained context."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Rope:
    #: The angle by which each pair of features rotates per position. A head's others do not.
    frequencies: tuple[float, ...]
    #: Whether it pairs adjacent features, rather than one from each half.
    interleaved: bool = False
    #: A factor on the rotated features.
    magnitude: float = 1
    #: For LongRoPE: all positions of a text longer than `short_length` take other frequencies.
    short_length: int | None = None
    long_frequencies: tuple[float, ...] = ()

    def at(self, positions: Array, length: Array | None = None) -> Callable[[Array], Array]:
        """The function that rotates `[positions, heads, features]`, in a text of `length`."""
        frequencies, width = self._per_feature(self.frequencies), 2 * len(self.frequencies)
        if length is not None and self.short_length:
            long = self._per_feature(self.long_frequencies)
            frequencies = np.where(length > self.short_length, long, frequencies)
        angle = positions.astype(np.float32)[:, None, None] * frequencies
        cos, sin = np.cos(angle) * self.magnitude, np.sin(angle) * self.magnitude
        axis, split = (-1, (width // 2, 2)) if self.interleaved else (-2, (2, width // 2))

        def rotate(x: Array) -> Array:
            if x.shape[-1] > width:
                return np.concatenate([rotate(x[..., :width]), x[..., width:]], -1)
            return x * cos + np.flip(x.reshape(*x.shape[:-1], *split), axis).reshape(x.shape) * sin

        return rotate

    def _per_feature(self, frequencies: tuple[float, ...]) -> Array:
        """The first of each pair has a negated angle, which gives its sine the right sign."""
        per_pair = np.array(frequencies, np.float32)
        return np.stack([-per_pair, per_pair], -1 if self.interleaved else 0).ravel()


def plain_frequencies(width: int, base: float) -> Array:
    return float(base) ** (-np.arange(0, width, 2) / width)


def llama3_stretch(
    frequencies: Array, factor: float, trained: int, low: float, high: float
) -> Array:
    """What Llama 3 multiplies frequencies by. Pairs with many cycles in `trained` keep theirs."""
    kept = np.interp(frequencies * trained / math.tau, [low, high], [0, 1])
    return kept + (1 - kept) / factor


def yarn_stretch(
    width: int,
    base: float,
    factor: float,
    trained: int,
    cycles: tuple[float, float] = (32, 1),
    truncates: bool = True,
) -> Array:
    """What YaRN multiplies frequencies by. It ramps from 1 to `1 / factor`, between the pairs that
    make so many `cycles` in the `trained` context."""
    first, last = (width / 2 * math.log(trained / (n * math.tau), base) for n in cycles)
    if truncates:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    ramp = np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)
    return 1 - ramp + ramp / factor


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope_magnitude(factor: float, trained: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), trained))
