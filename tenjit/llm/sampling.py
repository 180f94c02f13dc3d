"""How an answer's tokens are drawn, and where its text stops."""

import math
import random
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

import tenjit
from tenjit.llm.rope import Array


@dataclass(frozen=True)
class Sampling:
    """The keywords of `generate` and `chat`. Those that change the logits apply in this order."""

    repetition_penalty: float = 1.0
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        def check(name: str, valid: bool, expected: str) -> None:
            check_argument(name, getattr(self, name), valid, expected)

        def number(value: float) -> float:
            return value if isinstance(value, Real) else math.nan

        check("repetition_penalty", 0 < number(self.repetition_penalty) < math.inf, "above 0")
        check("temperature", 0 <= number(self.temperature) < math.inf, "0 or more")
        check("top_k", is_count(self.top_k), "a count, or 0 for all")
        check("top_p", 0 < number(self.top_p) <= 1, "above 0 and at most 1")
        check("min_p", 0 <= number(self.min_p) <= 1, "from 0 to 1")
        check("seed", self.seed is None or isinstance(self.seed, Integral), "an integer")
        valid = isinstance(self.stop, Sequence | None)
        valid = valid and all(isinstance(stop, str) and stop for stop in self.stops)
        check("stop", valid, "a string or a list of strings, none of them empty")

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


class Sampler:
    """Draws the tokens that follow `prompt`, each from its logits."""

    def __init__(self, how: Sampling, prompt: Iterable[int] = ()) -> None:
        self._how, self._seen = how, set(prompt)
        self._random = random.Random(how.seed if how.seed is None else int(how.seed))

    def __call__(self, logits: Array) -> int:
        if (penalty := self._how.repetition_penalty) != 1:
            seen, logits = np.fromiter(self._seen, np.intp), logits.astype(np.float64)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        token = self._draw(logits)
        self._seen.add(token)
        return token

    def _draw(self, logits: Array) -> int:
        how, best = self._how, int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise tenjit.Error(f"the model gave a logit of {logits[best]}: its weights are damaged")
        if not how.temperature:
            return best
        # Only the top k go through the costlier steps.
        k = how.top_k
        floor = np.partition(logits, -k)[-k] if 0 < k < len(logits) else -np.inf
        tokens = np.flatnonzero(logits >= floor)
        with np.errstate(over="ignore"):
            odds = np.exp((logits[tokens] - logits[best]) / np.float64(how.temperature))
        if how.top_p < 1:
            # Tokens below this bound together weigh less than top_p discards, so skip sorting them.
            enough = how.top_p * odds.sum()
            likely = np.flatnonzero(odds >= (odds.sum() - enough) / len(odds))
            order = likely[np.argsort(-odds[likely], kind="stable")]
            order = order[: np.searchsorted(np.cumsum(odds[order]), enough) + 1]
            tokens, odds = tokens[order], odds[order]
        if how.min_p:
            tokens, odds = tokens[odds >= how.min_p], odds[odds >= how.min_p]
        totals = np.cumsum(odds)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1])])


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """The text before the first of `stops`, and whether there was one. The end of the text is held
    back for as long as it may be the start of a stop."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [at for at in map(held.find, stops) if at >= 0]:
            yield from filter(None, [held[: min(found)]])
            return True
        starts = (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in stops))
        if sure := next(starts, len(held)):
            yield held[:sure]
            held = held[sure:]
    yield from filter(None, [held])
    return False


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def check_argument(name: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise tenjit.InputError(f"{name} must be {expected}, got {value!r}")
