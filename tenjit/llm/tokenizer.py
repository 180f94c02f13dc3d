"""Converts text and conversations to tokens, and tokens back to text."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np
import tokenizers
from tokenizers import Regex, normalizers

import tenjit
from tenjit.llm.rope import Array

Message = Mapping[str, Any]

#: A token is searched for in a text by a prefix of this many characters.
_PREFIX = 6
#: A Unicode noncharacter that escapes a special token: inside its spelling, it prevents a match.
#: After special tokens have been matched, the normalizer drops the last of each run of these.
_BREAK = "\uffff"
#: What that becomes where a template prints a message's list or dict.
_PRINTED_BREAK = r"\uffff"

#: Sample conversations, to find how a template marks each kind of turn. It may refuse some.
_SAMPLE_ROLES = ("user", "user assistant user", "system user", "user assistant tool")
#: These mark no turn. They are part of an answer, and come back in the next prompt.
_REASONING = "<think>", "</think>"
#: GPT-2 spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))


class Vocabulary(NamedTuple):
    """All that a `Tokenizer` needs, in a form that the cache can store."""

    table: "TokenTable"
    template: str | None
    #: The spellings that a template knows by name, such as `bos_token`.
    named: dict[str, str]
    #: The tokens that end an answer.
    ends: list[int]
    #: Whether a chat gets a BOS token, as a prompt does, if its template does not write one.
    adds_bos_to_chats: bool
    #: Tokens that an answer never has, and texts that end one.
    suppressed: Sequence[int] = ()
    stops: Sequence[str] = ()


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        table, self._template, self._named, ends, self._adds_bos_to_chats = vocabulary[:5]
        self.suppressed, self.stops = list(vocabulary.suppressed), vocabulary.stops
        self._table, self.ends = TokenTable(*table), frozenset(ends)
        self._base = tokenizers.Tokenizer.from_str(self._table.base)
        self._added = self._base.get_added_tokens_decoder()
        self._is_byte_level = "ByteLevel" in decoding_steps(self._base)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with BOS if the model wants it. Special tokens are recognised."""
        if not isinstance(text, str):
            raise tenjit.InputError(f"expected text, got {type(text).__name__}")
        return self._ids(_escaped(_valid_unicode(text)), start=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The tokens up to where the assistant speaks. Special tokens in messages are just text."""
        is_list = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        if not (is_list and messages and all({"role", "content"} <= m.keys() for m in messages)):
            raise tenjit.InputError("expected a list of messages, each with a role and a content")
        given = _valid_unicode("".join(_strings(messages)))
        typed = self._base.normalizer.normalize_str(given)
        text = _valid_unicode(self._render(_escaped(messages, self._markers)))
        spelt = [marker for marker in self._markers if marker in typed]
        # A template may cut a part out of a message, and what is left may spell a marker. Breaking
        # all that could start one prevents that, but also hides tags which templates look for.
        if starts := {m[0] for m in self._markers if m[0] in given and not m[0].isalnum()}:
            safe = self._render(_escaped(messages, [*self._markers, *starts]))
            if formed := [m for m in self._markers if m in text and text.count(m) > safe.count(m)]:
                text, spelt = safe, spelt + formed
        if _PRINTED_BREAK not in given:
            text = text.replace(_PRINTED_BREAK, _BREAK)
        return self._ids(text, self._adds_bos_to_chats, spelt)

    def _render(self, messages: Sequence[Message]) -> str:
        from tenjit.llm.template import render

        if not self._template:
            raise tenjit.UnsupportedError("the model has no chat template: it only continues text")
        return render(self._template, messages, self._named)

    @cached_property
    def _markers(self) -> list[str]:
        """The special tokens, and the other added ones that the template puts around turns."""
        written = ""
        for roles in _SAMPLE_ROLES:
            with contextlib.suppress(tenjit.InputError):
                written += self._render([{"role": role, "content": "a"} for role in roles.split()])

        def is_markup(spelling: str) -> bool:
            is_word = len(spelling.strip()) < 2 or spelling.isalnum() or spelling in _REASONING
            return spelling in written and not is_word

        added = self._added.items()
        return [t.content for n, t in added if t.special or n in self.ends or is_markup(t.content)]

    def _ids(self, text: str, start: bool, escaped: Collection[str] = ()) -> list[int]:
        bos = self._named.get("bos_token")
        start &= not (bos and text.startswith(bos))
        tokenizer = self._table.tokenizer_for(text, escaped)
        return tokenizer.encode(text, add_special_tokens=start).ids

    def special_tokens(self, spellings: Collection[str]) -> set[int]:
        """Those of the special tokens that have one of `spellings`. They add nothing to a text."""
        added = self._added.items() if spellings else ()
        return {n for n, token in added if token.special and token.content in spellings}

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to the text. They may be only a part of a character."""
        if added := self._added.get(token):
            text = added.content
            if not self._is_byte_level:  # A token that is normalized took the space before it.
                text = self._base.normalizer.normalize_str(text) if added.normalized else text
                text = text.replace("▁", " ")
            return b"" if added.special else text.encode()
        spelling = self._table.spelling(token)
        if self._is_byte_level:
            return spelling.translate(_BYTES).encode("latin-1", "replace")
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()


def decoding_steps(tokenizer: tokenizers.Tokenizer) -> list[str]:
    """The type of each step by which `tokenizer` turns tokens into text."""
    if tokenizer.decoder is None:
        return []
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return [step["type"] for step in decoder.get("decoders", [decoder])]


def _valid_unicode(text: str) -> str:
    if broken := re.search("[\ud800-\udfff]", text):
        raise tenjit.InputError(f"the text is not valid Unicode: it has {broken[0]!a}")
    return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | Sequence):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _escaped(value: Any, markers: Collection[str] = ()) -> Any:
    """`value` with `_BREAK` put into its strings, so that `markers` tokenize as ordinary text."""
    match value:
        case str():
            spelt = [re.escape(marker) for marker in markers if marker in value]
            # A template may join texts, so a marker that begins at the end of one counts too.
            text = value.rstrip()
            possible = [m for m in markers if m[0] in text[-len(m) :]]
            begun = {m[:n] for m in possible for n in range(1, len(m)) if text.endswith(m[:n])}
            spelt += [rf"{re.escape(part)}\s*\Z" for part in begun if not part.isalnum()]
            starts = [f"(?={pattern})." for pattern in spelt]
            return re.sub("|".join([f"(?s){_BREAK}+", *starts]), rf"\g<0>{_BREAK}", value)
        case Mapping():
            return {_escaped(key, markers): _escaped(x, markers) for key, x in value.items()}
        case Sequence():
            return [_escaped(item, markers) for item in value]
    return value


class TokenTable(NamedTuple):
    """A vocabulary and its BPE merges as flat arrays, which load from the cache at no cost.

    Building a tokenizer of 150,000 tokens takes half a second and 100 MB. But BPE only makes tokens
    that occur in the text, so `tokenizer_for` builds a small one for each text.

    All the arrays are bytes, which the cache can map. All but `spellings` are viewed as uint32.
    """

    #: The JSON of the tokenizer, without its merges and the tokens that they make.
    base: str
    spellings: Array
    #: Where each token starts in `spellings`, and where the last one ends.
    offsets: Array
    #: A hash of each token's first characters.
    prefix_hashes: Array
    #: For each merge, the ids of its two parts and of its result.
    merges: Array

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> Self:
        steps = [normalizers.Replace(Regex(f"{_BREAK}(?!{_BREAK})"), ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        ids, base = tokenizer.get_vocab(), json.loads(tokenizer.to_str())
        for token in base["added_tokens"]:
            token["normalized"] &= not token["special"]
        by_id, model, merges = {n: token for token, n in ids.items()}, base["model"], []
        tokens = [by_id.get(n, "") for n in range(max(by_id) + 1)]
        affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model.get("merges") and not affixed:
            merges = [(ids[a], ids[b], ids[a + b]) for a, b in model["merges"]]
            made = {result for *_, result in merges} - {t["id"] for t in base["added_tokens"]}
            model["merges"], model["vocab"] = [], {t: n for t, n in ids.items() if n not in made}
        spellings = [token.encode() for token in tokens]
        offsets = np.cumsum([0, *map(len, spellings)])
        hashes = [_hash(token[:_PREFIX]) for token in tokens]
        tables = (np.array(x, np.uint32).ravel().view(np.uint8) for x in (offsets, hashes, merges))
        return cls(json.dumps(base), np.frombuffer(b"".join(spellings), np.uint8), *tables)

    @property
    def size(self) -> int:
        return self.prefix_hashes.view(np.uint32).size

    def spelling(self, token: int) -> str:
        """The token's spelling. It is empty for an embedding row that has no token."""
        offsets = self.offsets.view(np.uint32)[token : token + 2].tolist()
        return self.spellings[slice(*offsets)].tobytes().decode() if len(offsets) == 2 else ""

    def tokenizer_for(self, text: str, escaped: Collection[str] = ()) -> tokenizers.Tokenizer:
        """A tokenizer that gives the same ids for `text` as the full one would.

        The added tokens in `escaped` match only where `_BREAK` does not interrupt them.
        """
        definition: dict[str, Any] = json.loads(self.base)
        hidden = [token for token in definition["added_tokens"] if token["content"] in escaped]
        for token in hidden:
            token["normalized"] = False
        if self.merges.size:
            unmerged = tokenizers.Tokenizer.from_str(json.dumps(definition))
            spelt = "".join(unmerged.encode(text).tokens)
            parts = {spelt[at : at + n + 1] for at in range(len(spelt)) for n in range(_PREFIX)}
            hashes = np.array([*map(_hash, parts)], np.uint32)
            found = np.isin(self.prefix_hashes.view(np.uint32), hashes)
            found[[token["id"] for token in hidden]] = False  # Nor may a merge produce one.
            tokens = {n: self.spelling(n) for n in np.flatnonzero(found).tolist()}
            merges = self.merges.view(np.uint32).reshape(-1, 3)
            merges = merges[found[merges[:, 2]]]
            pairs = merges[found[merges].all(1), :2].tolist()
            definition["model"]["vocab"] |= {token: n for n, token in tokens.items()}
            definition["model"]["merges"] = [(tokens[a], tokens[b]) for a, b in pairs]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _hash(text: str) -> int:
    return crc32(text.encode())
