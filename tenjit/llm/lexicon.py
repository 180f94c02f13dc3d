"""A tokenizer that is ready at once.

Building one of 150,000 tokens takes half a second and 100 MB. But byte-pair encoding only ever
makes tokens that stand somewhere in the text, so each text gets a tokenizer of just those.
"""

import json
from collections.abc import Collection
from typing import Any, NamedTuple, Self
from zlib import crc32

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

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
    def of(cls, tokenizer: Tokenizer) -> Self:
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

    def tokenizer_for(self, text: str, escaped: Collection[str] = ()) -> Tokenizer:
        """One that is right for `text`, and finds the `escaped` tokens only if they are whole."""
        definition: dict[str, Any] = json.loads(self.bare)
        hidden = [token for token in definition["added_tokens"] if token["content"] in escaped]
        for token in hidden:
            token["normalized"] = False
        if self.merges.size:
            spelt = "".join(Tokenizer.from_str(json.dumps(definition)).encode(text).tokens)
            parts = {spelt[at : at + n + 1] for at in range(len(spelt)) for n in range(_START)}
            found = np.isin(self.starts.view(np.uint32), np.array([*map(_hash, parts)], np.uint32))
            found[[token["id"] for token in hidden]] = False  # No merge may make one either.
            tokens = {n: self.spelling(n) for n in np.flatnonzero(found).tolist()}
            merges = self.merges.view(np.uint32).reshape(-1, 3)
            merges = merges[found[merges[:, 2]]]
            pairs = merges[found[merges].all(1), :2].tolist()
            definition["model"]["vocab"] |= {token: n for n, token in tokens.items()}
            definition["model"]["merges"] = [(tokens[a], tokens[b]) for a, b in pairs]
        return Tokenizer.from_str(json.dumps(definition))


def _hash(text: str) -> int:
    return crc32(text.encode())
