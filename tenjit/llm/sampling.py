"""Chooses the next token."""

import math
import random
from numbers import Integral, Real
from typing import TypedDict

import numpy as np

import tenjit
from tenjit.llm.decoder import Array


class Sampling(TypedDict, total=False):
    """The arguments of `Sampler`."""

    temperature: float
    top_k: int
    top_p: float
    seed: int | None


class Sampler:
    """The temperature applies first, then `top_k`, then `top_p` among those that are left."""

    def __init__(
        self,
        temperature: float = 0.7,
        top_k: int = 40,
        top_p: float = 0.95,
        seed: int | None = None,
    ) -> None:
        valid = isinstance(temperature, Real) and 0 <= temperature < math.inf
        check("temperature", temperature, valid, "0 or more")
        check("top_k", top_k, is_count(top_k), "a count, or 0 for all")
        check("top_p", top_p, isinstance(top_p, Real) and 0 < top_p <= 1, "above 0 and at most 1")
        check("seed", seed, seed is None or isinstance(seed, Integral), "an integer")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = random.Random(seed if seed is None else int(seed))

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise tenjit.Error(f"the model gave a logit of {logits[best]}: its weights are damaged")
        if not self._temperature:
            return best
        # Only the top k go through the costlier steps.
        k = self._top_k
        floor = np.partition(logits, -k)[-k] if 0 < k < len(logits) else -np.inf
        tokens = np.flatnonzero(logits >= floor)
        with np.errstate(over="ignore"):
            odds = np.exp((logits[tokens] - logits[best]) / np.float64(self._temperature))
        enough = self._top_p * odds.sum()
        if self._top_p < 1:
            # All the tokens below this bound weigh less than what top_p leaves out: none is sorted.
            likely = np.flatnonzero(odds >= (odds.sum() - enough) / len(odds))
            order = likely[np.argsort(-odds[likely], kind="stable")]
            tokens, odds = tokens[order], odds[order]
        totals = np.cumsum(odds)
        totals = totals[: np.searchsorted(totals, enough) + 1]
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1])])


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def check(name: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise tenjit.InputError(f"{name} must be {expected}, got {value!r}")
