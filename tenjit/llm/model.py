"""Chooses the next token.

A compiled decoder with its cache and its tokenizer.
"""

import codecs
import math
import random
import threading
import warnings
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import TypedDict, Unpack

import numpy as np

import tenjit
from tenjit.llm.decoder import Array
from tenjit.llm.tokenizer import Message, Tokenizer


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


#: How many tokens of a prompt one call takes.
_BATCH = 256


class LanguageModel:
    def __init__(self, decoder: tenjit.Model, tokenizer: Tokenizer, context: int) -> None:
        self.decoder, self.tokenizer, self.context = decoder, tokenizer, context
        caches = [info.name for info in decoder.inputs[3:]]
        self._step = decoder.session({name: f"{name}.updated" for name in caches})
        #: The tokens whose keys and values the caches hold.
        self._seen: list[int] = []
        self._lock = threading.Lock()

    def generate(
        self, prompt: str, max_tokens: int | None = None, **sampling: Unpack[Sampling]
    ) -> "Answer":
        """The text that follows `prompt`."""
        return Answer(self, self.tokenizer.encode(prompt), max_tokens, Sampler(**sampling))

    def chat(
        self,
        messages: Sequence[Message],
        max_tokens: int | None = None,
        **sampling: Unpack[Sampling],
    ) -> "Answer":
        """The assistant's next turn, after messages like `{"role": "user", "content": "Hi"}`."""
        prompt = self.tokenizer.encode_chat(messages)
        return Answer(self, prompt, max_tokens, Sampler(**sampling), indent=False)

    def logits(self, tokens: Sequence[int], last: int | None = None) -> Array:
        """A row for each token, or for the `last` few, with the scores of the token after it.

        Whatever else the tokens share with the start of the previous call's is not computed again.
        """
        tokens = list(tokens)
        self._check_length(tokens)
        last = len(tokens) if last is None else last
        check("last", last, is_count(last) and 0 < last <= len(tokens), f"1 to {len(tokens)}")
        first, rows = len(tokens) - last, []
        with self._lock:
            # Forgotten first and noted afterwards, so that Ctrl-C may come at any point.
            del self._seen[_shared(self._seen, tokens[:first]) :]
            for start in range(len(self._seen), len(tokens), _BATCH):
                batch = tokens[start : start + _BATCH]
                positions = np.arange(start, start + len(batch))
                wanted = np.arange(max(first - start, 0), len(batch))
                rows.append(self._step(np.array(batch), positions, wanted))
                self._seen += batch
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def _check_length(self, tokens: list[int]) -> None:
        if not tokens:
            raise tenjit.InputError("the prompt is empty")
        if len(tokens) > self.context:
            lengths = f"{len(tokens)} tokens, but the context holds {self.context}"
            raise tenjit.InputError(f"the prompt has {lengths}")


class Answer(Iterator[str]):
    """Text in pieces of whole characters. A piece is computed when it is asked for."""

    def __init__(
        self,
        model: LanguageModel,
        prompt: list[int],
        max_tokens: int | None,
        sample: Sampler,
        indent: bool = True,
    ) -> None:
        """Without `indent`, the space that SentencePiece puts before a first word is dropped."""
        model._check_length(prompt)
        check("max_tokens", max_tokens, max_tokens is None or is_count(max_tokens), "a count")
        self.tokens: list[int] = []
        #: Why it is over, once it is: "end", "max_tokens" or "context".
        self.reason: str | None = None
        tokens = self._continue(model, prompt, max_tokens, sample)
        pieces = (
            piece if n or indent else piece.removeprefix(b" ")
            for n, piece in enumerate(map(model.tokenizer.piece, tokens))
        )
        self._text = codecs.iterdecode(pieces, "utf-8", "replace")

    def __next__(self) -> str:
        return next(self._text)

    def _continue(
        self, model: LanguageModel, prompt: list[int], max_tokens: int | None, sample: Sampler
    ) -> Iterator[int]:
        while len(self.tokens) != max_tokens:
            if len(prompt) + len(self.tokens) > model.context:
                self.reason = "context"
                full = f"the context of {model.context} tokens is full, so the answer ends here"
                return warnings.warn(full, RuntimeWarning, stacklevel=2)
            token = sample(model.logits(prompt + self.tokens, last=1)[0])
            if token in model.tokenizer.ends:
                self.reason = "end"
                return None
            self.tokens.append(token)
            yield token
        self.reason = "max_tokens"


def _shared(a: list[int], b: list[int]) -> int:
    """The length of the common prefix."""
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(n for n in range(length) if a[n] != b[n])
