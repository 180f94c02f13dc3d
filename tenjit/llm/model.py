"""`LanguageModel`, which runs a compiled decoder to generate text, and its `Answer`."""

import codecs
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np

import tenjit
from tenjit.llm.rope import Array
from tenjit.llm.sampling import Sampler, Sampling, check_argument, is_count, until_stop
from tenjit.llm.tokenizer import Message, Tokenizer

#: How many tokens of a prompt go through the decoder in one call.
_PREFILL_BATCH = 256


class LanguageModel:
    """A compiled decoder, with its KV cache and its tokenizer."""

    def __init__(
        self,
        decoder: tenjit.Model,
        tokenizer: Tokenizer,
        context: int,
        short_length: int | None = None,
    ) -> None:
        """`context` and `short_length` are those of the `Decoder` that was compiled."""
        self.decoder, self.tokenizer, self.context = decoder, tokenizer, context
        self._caches = [info for info in decoder.inputs if info.name.startswith("caches")]
        self._step = decoder.session({x.name: f"{x.name}.updated" for x in self._caches})
        self._short_length = short_length
        #: The tokens whose keys and values the caches hold, and whether those are a long text's.
        self._cached_tokens: list[int] = []
        self._is_long = False
        self._lock = threading.Lock()

    def generate(self, prompt: str, max_tokens: int | None = None, **sampling: Any) -> "Answer":
        """The text that follows `prompt`. The keywords are the fields of `Sampling`."""
        return Answer(self, self.tokenizer.encode(prompt), max_tokens, Sampling(**sampling))

    def chat(
        self, messages: Sequence[Message], max_tokens: int | None = None, **sampling: Any
    ) -> "Answer":
        """The assistant's next turn, after messages like `{"role": "user", "content": "Hi"}`."""
        prompt = self.tokenizer.encode_chat(messages)
        return Answer(self, prompt, max_tokens, Sampling(**sampling), keep_leading_space=False)

    def logits(self, tokens: Sequence[int], last: int | None = None) -> Array:
        """The scores of the next token, in a row for each of `tokens` or for the `last` few.

        Earlier tokens that form a common prefix with those of the previous call are taken from the
        KV cache.
        """
        tokens = list(tokens)
        self._check_length(tokens)
        if (lowest := min(tokens)) < 0:  # The decoder would count it from the vocabulary's end.
            raise tenjit.InputError(f"a token cannot be negative, got {lowest}")
        last = len(tokens) if last is None else last
        valid = is_count(last) and 0 < last <= len(tokens)
        check_argument("last", last, valid, f"1 to {len(tokens)}")
        first, rows = len(tokens) - last, []
        length = [np.array([len(tokens)])] if self._short_length else []
        with self._lock:
            if self._short_length and self._is_long != (len(tokens) > self._short_length):
                self._cached_tokens, self._is_long = [], not self._is_long
            # List a token only while the cache holds it, so that Ctrl-C is safe at any point.
            del self._cached_tokens[_common_prefix_length(self._cached_tokens, tokens[:first]) :]
            for start in range(len(self._cached_tokens), len(tokens), _PREFILL_BATCH):
                batch = tokens[start : start + _PREFILL_BATCH]
                positions = np.arange(start, start + len(batch))
                wanted = np.arange(max(first - start, 0), len(batch))
                rows.append(self._step(np.array(batch), positions, wanted, *length))
                self._cached_tokens += batch
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the decoder as the library `NAME.so`, with `NAME.h` and a program that decodes."""
        from tenjit.compiler.export import Example, export

        cache, artifact = self._caches[0], self.decoder.executable.artifact
        values = {
            "context": self.context,
            "vocabulary": self.decoder.outputs[0].shape[-1],
            "layers": len(self._caches),
            "batch": _PREFILL_BATCH,
            "short_length": self._short_length or 0,
            "cache_shape": ", ".join(map(str, cache.shape)),
            "cache_bits": 8 * cache.dtype.itemsize,
            "ends": "".join(f"{token}, " for token in sorted(self.tokenizer.ends)),
        }
        assert artifact
        export(artifact, path, Example(resources.files("tenjit.llm") / "example.c.in", values))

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
        how: Sampling,
        keep_leading_space: bool = True,
    ) -> None:
        """SentencePiece puts a space before the first word. `keep_leading_space` keeps it."""
        model._check_length(prompt)
        valid = max_tokens is None or is_count(max_tokens)
        check_argument("max_tokens", max_tokens, valid, "a count")
        self.tokens: list[int] = []
        #: Why the answer ended, once it has: "end", "stop", "max_tokens" or "context".
        self.reason: str | None = None
        how = replace(how, stop=(*how.stops, *model.tokenizer.stops))
        tokens = self._generate(model, prompt, max_tokens, how)
        pieces = (
            piece if n or keep_leading_space else piece.removeprefix(b" ")
            for n, piece in enumerate(map(model.tokenizer.piece, tokens))
        )
        self._text = self._until(codecs.iterdecode(pieces, "utf-8", "replace"), how.stops)

    def __next__(self) -> str:
        return next(self._text)

    def _until(self, text: Iterator[str], stops: Sequence[str]) -> Iterator[str]:
        if (yield from until_stop(text, stops)):
            self.reason = "stop"

    def _generate(
        self, model: LanguageModel, prompt: list[int], max_tokens: int | None, how: Sampling
    ) -> Iterator[int]:
        sample, stop_tokens = Sampler(how, prompt), model.tokenizer.special_tokens(how.stops)
        while len(self.tokens) != max_tokens:
            if len(prompt) + len(self.tokens) > model.context:
                self.reason = "context"
                full = f"the context of {model.context} tokens is full, so the answer ends here"
                return warnings.warn(full, RuntimeWarning, stacklevel=2)
            [logits] = model.logits(prompt + self.tokens, last=1)
            logits[model.tokenizer.suppressed] = -np.inf
            token = sample(logits)
            if token in model.tokenizer.ends or token in stop_tokens:
                self.reason = "stop" if token in stop_tokens else "end"
                return None
            self.tokens.append(token)
            yield token
        self.reason = "max_tokens"


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next(n for n in range(length) if a[n] != b[n])
