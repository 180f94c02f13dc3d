"""`LanguageModel`, which runs a compiled decoder to generate text, and its `Sampler`."""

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

#: How many tokens of a prompt go through the decoder in one call.
_PREFILL_BATCH = 256


class Sampling(TypedDict, total=False):
    """The arguments of `Sampler`."""

    temperature: float
    top_k: int
    top_p: float
    seed: int | None


class LanguageModel:
    """A compiled decoder, with its KV cache and its tokenizer."""

    def __init__(self, decoder: tenjit.Model, tokenizer: Tokenizer, context: int) -> None:
        self.decoder, self.tokenizer, self.context = decoder, tokenizer, context
        caches = [info.name for info in decoder.inputs[3:]]
        self._step = decoder.session({name: f"{name}.updated" for name in caches})
        #: The tokens whose keys and values the caches hold.
        self._cached_tokens: list[int] = []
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
        return Answer(self, prompt, max_tokens, Sampler(**sampling), keep_leading_space=False)

    def logits(self, tokens: Sequence[int], last: int | None = None) -> Array:
        """The scores of the next token, in a row for each of `tokens` or for the `last` few.

        Earlier tokens that form a common prefix with those of the previous call are taken from the
        KV cache.
        """
        tokens = list(tokens)
        self._check_length(tokens)
        last = len(tokens) if last is None else last
        valid = is_count(last) and 0 < last <= len(tokens)
        check_argument("last", last, valid, f"1 to {len(tokens)}")
        first, rows = len(tokens) - last, []
        with self._lock:
            # List a token only while the cache holds it, so that Ctrl-C is safe at any point.
            del self._cached_tokens[_common_prefix_length(self._cached_tokens, tokens[:first]) :]
            for start in range(len(self._cached_tokens), len(tokens), _PREFILL_BATCH):
                batch = tokens[start : start + _PREFILL_BATCH]
                positions = np.arange(start, start + len(batch))
                wanted = np.arange(max(first - start, 0), len(batch))
                rows.append(self._step(np.array(batch), positions, wanted))
                self._cached_tokens += batch
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def _check_length(self, tokens: list[int]) -> None:
        if not tokens:
            raise tenjit.InputError("the prompt is empty")
        if len(tokens) > self.context:
            lengths = f"{len(tokens)} tokens, but the context holds {self.context}"
            raise tenjit.InputError(f"the prompt has {lengths}")


class Answer(Iterator[str]):
    """An iterator of generated text, in whole characters. It computes each piece on demand."""

    def __init__(
        self,
        model: LanguageModel,
        prompt: list[int],
        max_tokens: int | None,
        sample: "Sampler",
        keep_leading_space: bool = True,
    ) -> None:
        """SentencePiece puts a space before the first word. `keep_leading_space` keeps it."""
        model._check_length(prompt)
        valid = max_tokens is None or is_count(max_tokens)
        check_argument("max_tokens", max_tokens, valid, "a count")
        self.tokens: list[int] = []
        #: Why the answer ended, once it has: "end", "max_tokens" or "context".
        self.reason: str | None = None
        tokens = self._generate(model, prompt, max_tokens, sample)
        pieces = (
            piece if n or keep_leading_space else piece.removeprefix(b" ")
            for n, piece in enumerate(map(model.tokenizer.piece, tokens))
        )
        self._text = codecs.iterdecode(pieces, "utf-8", "replace")

    def __next__(self) -> str:
        return next(self._text)

    def _generate(
        self, model: LanguageModel, prompt: list[int], max_tokens: int | None, sample: "Sampler"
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


class Sampler:
    """Draws a token from logits. The temperature applies first, then `top_k`, then `top_p`."""

    def __init__(
        self,
        temperature: float = 0.7,
        top_k: int = 40,
        top_p: float = 0.95,
        seed: int | None = None,
    ) -> None:
        valid = isinstance(temperature, Real) and 0 <= temperature < math.inf
        check_argument("temperature", temperature, valid, "0 or more")
        check_argument("top_k", top_k, is_count(top_k), "a count, or 0 for all")
        valid = isinstance(top_p, Real) and 0 < top_p <= 1
        check_argument("top_p", top_p, valid, "above 0 and at most 1")
        check_argument("seed", seed, seed is None or isinstance(seed, Integral), "an integer")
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
            # Tokens below this bound together weigh less than top_p discards, so skip sorting them.
            likely = np.flatnonzero(odds >= (odds.sum() - enough) / len(odds))
            order = likely[np.argsort(-odds[likely], kind="stable")]
            tokens, odds = tokens[order], odds[order]
        totals = np.cumsum(odds)
        totals = totals[: np.searchsorted(totals, enough) + 1]
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1])])


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def check_argument(name: str, value: object, valid: bool, expected: str) -> None:
    if not valid:
        raise tenjit.InputError(f"{name} must be {expected}, got {value!r}")


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(n for n in range(length) if a[n] != b[n])
