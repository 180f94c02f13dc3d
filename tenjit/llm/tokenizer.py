"""A tokenizer that is ready at once.

Building one of 150,000 tokens takes half a second and 100 MB. But byte-pair encoding only ever
makes tokens that stand somewhere in the text, so each text gets a tokenizer of just those.

From text and conversations to tokens, and back.
"""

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
from tenjit.llm.decoder import Array

#: A token is looked for by this many of its first characters.
_START = 6
#: A noncharacter. The last of each run of them is dropped once the special tokens have been found,
#: so one inside a special token's spelling makes that ordinary text.
BREAK = "\uffff"


class Lexicon(NamedTuple):
    """The arrays are bytes, which the cache maps as they are. All but the first hold uint32."""

    #: The JSON of the tokenizer, without its merges and the tokens that they make.
    bare: str
    spellings: Array
    #: Where each token's spelling starts, and where the last ends.
    bounds: Array
    #: A hash of each token's first characters.
    starts: Array
    #: The two parts and the result of each merge.
    merges: Array

    @classmethod
    def of(cls, tokenizer: tokenizers.Tokenizer) -> Self:
        steps = [normalizers.Replace(Regex(f"{BREAK}(?!{BREAK})"), ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        ids, bare = tokenizer.get_vocab(), json.loads(tokenizer.to_str())
        for token in bare["added_tokens"]:
            token["normalized"] &= not token["special"]
        by_id, model, merges = {n: token for token, n in ids.items()}, bare["model"], []
        tokens = [by_id.get(n, "") for n in range(max(by_id) + 1)]
        affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model.get("merges") and not affixed:
            merges = [(ids[a], ids[b], ids[a + b]) for a, b in model["merges"]]
            made = {result for *_, result in merges} - {t["id"] for t in bare["added_tokens"]}
            model["merges"], model["vocab"] = [], {t: n for t, n in ids.items() if n not in made}
        spellings = [token.encode() for token in tokens]
        bounds, starts = np.cumsum([0, *map(len, spellings)]), [_hash(t[:_START]) for t in tokens]
        tables = (np.array(x, np.uint32).ravel().view(np.uint8) for x in (bounds, starts, merges))
        return cls(json.dumps(bare), np.frombuffer(b"".join(spellings), np.uint8), *tables)

    @property
    def size(self) -> int:
        return self.starts.view(np.uint32).size

    def spelling(self, token: int) -> str:
        """Empty for a row of the model that is no token's."""
        bounds = self.bounds.view(np.uint32)[token : token + 2].tolist()
        return self.spellings[slice(*bounds)].tobytes().decode() if len(bounds) == 2 else ""

    def tokenizer_for(self, text: str, escaped: Collection[str] = ()) -> tokenizers.Tokenizer:
        """One that is right for `text`, and finds the `escaped` tokens only if they are whole."""
        definition: dict[str, Any] = json.loads(self.bare)
        hidden = [token for token in definition["added_tokens"] if token["content"] in escaped]
        for token in hidden:
            token["normalized"] = False
        if self.merges.size:
            spelt = "".join(
                tokenizers.Tokenizer.from_str(json.dumps(definition)).encode(text).tokens
            )
            parts = {spelt[at : at + n + 1] for at in range(len(spelt)) for n in range(_START)}
            found = np.isin(self.starts.view(np.uint32), np.array([*map(_hash, parts)], np.uint32))
            found[[token["id"] for token in hidden]] = False  # No merge may make one either.
            tokens = {n: self.spelling(n) for n in np.flatnonzero(found).tolist()}
            merges = self.merges.view(np.uint32).reshape(-1, 3)
            merges = merges[found[merges[:, 2]]]
            pairs = merges[found[merges].all(1), :2].tolist()
            definition["model"]["vocab"] |= {token: n for n, token in tokens.items()}
            definition["model"]["merges"] = [(tokens[a], tokens[b]) for a, b in pairs]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _hash(text: str) -> int:
    return crc32(text.encode())


Message = Mapping[str, Any]

#: Conversations that show how a template marks each kind of turn. It may refuse some of them.
_SAMPLE_ROLES = ("user", "user assistant user", "system user", "user assistant tool")
#: GPT-2 spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))


class Vocabulary(NamedTuple):
    lexicon: Lexicon
    template: str | None
    #: The spellings that a template knows by name, such as `bos_token`.
    named: dict[str, str]
    #: The tokens that end an answer.
    ends: list[int]
    #: Whether a chat gets the BOS that a prompt gets, should its template not write one.
    starts_chats: bool


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        lexicon, self._template, self._named, ends, self._starts_chats = vocabulary
        self._lexicon, self.ends = Lexicon(*lexicon), frozenset(ends)
        self._bare = tokenizers.Tokenizer.from_str(self._lexicon.bare)
        self._added = self._bare.get_added_tokens_decoder()
        self._is_bytes = isinstance(self._bare.decoder, tokenizers.decoders.ByteLevel)

    def encode(self, text: str) -> list[int]:
        """A special token's spelling is that token. A BOS comes first if the model wants one."""
        if not isinstance(text, str):
            raise tenjit.InputError(f"expected text, got {type(text).__name__}")
        return self._ids(_escaped(_checked(text)), start=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant speaks. Only the template can write a turn marker."""
        is_list = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
        if not (is_list and messages and all({"role", "content"} <= m.keys() for m in messages)):
            raise tenjit.InputError("expected a list of messages, each with a role and a content")
        typed = self._bare.normalizer.normalize_str(_checked("".join(_strings(messages))))
        text = _checked(self._render(_escaped(messages, self._markers)))
        return self._ids(text, self._starts_chats, [m for m in self._markers if m in typed])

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
            return spelling in written and len(spelling.strip()) > 1 and not spelling.isalnum()

        added = self._added.items()
        return [t.content for n, t in added if t.special or n in self.ends or is_markup(t.content)]

    def _ids(self, text: str, start: bool, escaped: Collection[str] = ()) -> list[int]:
        bos = self._named.get("bos_token")
        start &= not (bos and text.startswith(bos))
        tokenizer = self._lexicon.tokenizer_for(text, escaped)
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


def _checked(text: str) -> str:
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
    """With all its text such that the tokenizer takes it as it stands, even these tokens."""
    match value:
        case str():
            spelt = [re.escape(marker) for marker in markers if marker in value]
            # A template may join texts, so a marker that begins at the end of one counts too.
            text = value.rstrip()
            possible = [m for m in markers if m[0] in text[-len(m) :]]
            begun = {m[:n] for m in possible for n in range(1, len(m)) if text.endswith(m[:n])}
            spelt += [rf"{re.escape(part)}\s*\Z" for part in begun if not part.isalnum()]
            starts = [f"(?={pattern})." for pattern in spelt]
            return re.sub("|".join([f"(?s){BREAK}+", *starts]), rf"\g<0>{BREAK}", value)
        case Mapping():
            return {_escaped(key, markers): _escaped(x, markers) for key, x in value.items()}
        case Sequence():
            return [_escaped(item, markers) for item in value]
    return value
