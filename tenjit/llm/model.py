"""A compiled decoder with its cache and its tokenizer."""

import codecs
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Unpack

import numpy as np

import tenjit
from tenjit.llm.decoder import Array
from tenjit.llm.sampling import Sampler, Sampling, check, is_count
from tenjit.llm.text import Message, Tokenizer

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
