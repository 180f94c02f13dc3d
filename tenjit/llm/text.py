"""From text and conversations to tokens, and back."""

import json
import re
import time
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import tokenizers

import tenjit
from tenjit.llm.lexicon import BREAK, Lexicon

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
        lexicon, self._template, self._bos, self._eos, ends = vocabulary
        self._lexicon = Lexicon(*lexicon)
        self._bare = tokenizers.Tokenizer.from_str(self._lexicon.bare)
        self._added = self._bare.get_added_tokens_decoder()
        self._is_bytes = isinstance(self._bare.decoder, tokenizers.decoders.ByteLevel)
        self._special = {token.content: n for n, token in self._added.items() if token.special}
        self.ends = frozenset(
            [*ends, *(self._special[end] for end in _ENDS & self._special.keys())]
        )

    def encode(self, text: str) -> list[int]:
        """A special token's spelling is that token. A BOS comes first if the model wants one."""
        if not isinstance(text, str):
            raise tenjit.InputError(f"expected text, got {type(text).__name__}")
        return self._ids(_escaped(text), start=not (self._bos and text.startswith(self._bos)))

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant speaks. Only the template can write a special token."""
        if not self._template:
            raise tenjit.UnsupportedError("the model has no chat template: it only continues text")
        is_list = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        if not (is_list and messages and all({"role", "content"} <= m.keys() for m in messages)):
            raise tenjit.InputError("expected a list of messages, each with a role and a content")
        names = {"bos_token": self._bos, "eos_token": self._eos, "add_generation_prompt": True}
        plain = _escaped(messages, self._special)
        try:
            text = _compiled(self._template).render(messages=plain, tools=None, **names)
        except Exception as error:  # A template is a program, and may raise anything.
            raise tenjit.InputError(f"the chat template failed: {error}") from None
        return self._ids(text, start=False)

    def _ids(self, text: str, start: bool) -> list[int]:
        if broken := re.search("[\ud800-\udfff]", text):
            raise tenjit.InputError(f"the text is not valid Unicode: it has {broken[0]!a}")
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


def _escaped(value: Any, special: Collection[str] = ()) -> Any:
    """With all its text such that the tokenizer takes it as it stands, even these tokens."""
    match value:
        case str():
            starts = [f"(?={re.escape(token)})." for token in special if token in value]
            return re.sub("|".join([f"(?s){BREAK}+", *starts]), rf"\g<0>{BREAK}", value)
        case Mapping():
            return {_escaped(key, special): _escaped(x, special) for key, x in value.items()}
        case Sequence():
            return [_escaped(item, special) for item in value]
    return value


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
