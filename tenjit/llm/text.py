"""From text and conversations to tokens, and back."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import tokenizers

import tenjit
from tenjit.llm.lexicon import Lexicon

Message = Mapping[str, Any]

#: Special tokens that end an answer, although a file may name only one of them.
_ENDS = {"</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
#: GPT-2 spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))


class Vocabulary(NamedTuple):
    lexicon: Lexicon
    template: str | None
    bos: str
    eos: str
    #: The tokens that the file says end an answer.
    ends: list[int]


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        lexicon, self.template, self._bos, self._eos, ends = vocabulary
        self._lexicon = Lexicon(*lexicon)
        self._bare = tokenizers.Tokenizer.from_str(self._lexicon.bare)
        self._added = self._bare.get_added_tokens_decoder()
        self._is_bytes = isinstance(self._bare.decoder, tokenizers.decoders.ByteLevel)
        known = (n for n, token in self._added.items() if token.special and token.content in _ENDS)
        self.ends = frozenset([*ends, *known])

    def encode(self, text: str, start: bool = True) -> list[int]:
        """With `start`, a BOS token comes first if the model wants one and the text has none."""
        if not isinstance(text, str):
            raise tenjit.InputError(f"expected text, got {type(text).__name__}")
        if broken := re.search("[\ud800-\udfff]", text):
            raise tenjit.InputError(f"the text is not valid Unicode at character {broken.start()}")
        start = start and not (self._bos and text.startswith(self._bos))
        tokenizer = self._lexicon.tokenizer_for("".join(self._bare.encode(text).tokens))
        return tokenizer.encode(text, add_special_tokens=start).ids

    def piece(self, token: int) -> bytes:
        """What a token adds to the text, which may be a part of a character."""
        if added := self._added.get(token):
            return b"" if added.special else added.content.encode()
        spelling = self._lexicon.spelling(token)
        if self._is_bytes:
            return spelling.translate(_BYTES).encode("latin-1", "replace")
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation as the model knows it, up to where the assistant speaks."""
        if not self.template:
            raise tenjit.UnsupportedError("the model has no chat template: it only continues text")
        is_list = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        if not (is_list and messages and all({"role", "content"} <= m.keys() for m in messages)):
            raise tenjit.InputError("expected a list of messages, each with a role and a content")
        marks = {"bos_token": self._bos, "eos_token": self._eos, "add_generation_prompt": True}
        try:
            return _compiled(self.template).render(messages=messages, tools=None, **marks)
        except Exception as error:  # A template is a program, and may raise anything.
            raise tenjit.InputError(f"the chat template failed: {error}") from None


@lru_cache(8)
def _compiled(template: str) -> Any:
    """With the settings and helpers that templates are written for."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    helpers = {"raise_exception": raise_exception, "strftime_now": time.strftime}
    return sandbox.from_string(template, helpers)
