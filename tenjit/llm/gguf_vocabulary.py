"""Builds a tokenizer from the vocabulary in a GGUF file."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from tenjit.llm.checkpoint import supported
from tenjit.llm.lexicon import Lexicon
from tenjit.llm.text import Vocabulary

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: The patterns by which each pre-tokenizer cuts text into words, one after another.
_WORDS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2": [_GPT2],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "smollm": [r"\p{N}", _GPT2],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
#: Converters often miss these, so llama.cpp ends an answer at them whatever type a file gives them.
_END_SPELLINGS = """
    </s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <turn|> <end_of_turn> <end_of_utterance> <|end|>
    <|endoftext|> <|end_of_text|> <|im_end|> <|ifm|im_end|> <|eot|> <|eot_id|> <|eom_id|>
    <|return|> <|call|> <|calls|> <|flush|> <|tool_response> <\uff5cend▁of▁sentence\uff5c>
"""
#: The same for code models' tokens, each unless the file gives its id.
_FILL_IN_ENDS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    def setting(name: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    kind, tokens = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
    supported("the tokenizer", kind, "gpt2", "llama")
    roles = list(setting("token_type", [TokenType.NORMAL] * len(tokens)))
    ends = _ends_by_spelling(tokens, metadata)
    for end in ends:
        roles[end] = TokenType.CONTROL
    ids = {token: n for n, token in enumerate(tokens) if roles[n] != TokenType.UNUSED}
    if kind == "llama":
        unknown, prefix = tokens[setting("unknown_token_id", 0)], setting("add_space_prefix", True)
        tokenizer = _sentencepiece(ids, metadata["tokenizer.ggml.scores"], unknown, prefix)
        bos, eos, wants_bos = setting("bos_token_id", 1), setting("eos_token_id", 2), True
    else:
        pre = _ALIASES.get(pre := setting("pre", "default"), pre)
        tokenizer = _byte_pairs(ids, metadata["tokenizer.ggml.merges"], pre)
        bos, eos, wants_bos = setting("bos_token_id"), setting("eos_token_id"), pre == "llama-bpe"
        if setting("normalizer.nfc", pre == "qwen2"):
            tokenizer.normalizer = normalizers.NFC()

    # Phi-3's markers take the white space after them. llama.cpp too tells it by its name.
    is_phi3 = re.search("phi-?3", metadata.get("general.name", ""), re.IGNORECASE)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=role != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, role in zip(tokens, roles)
            if role in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    if bos is not None and setting("add_bos_token", wants_bos):
        start = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
    given = [eos, *(setting(f"{name}_token_id") for name in ("eot", "eom", *_FILL_IN_ENDS))]
    ends += [n for n in given if n is not None]
    named = {
        f"{name}_token": tokens[n] for name, n in [("bos", bos), ("eos", eos)] if n is not None
    }
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(Lexicon.of(tokenizer), template, named, ends, starts_chats=True)


def _ends_by_spelling(tokens: list[str], metadata: Mapping[str, Any]) -> list[int]:
    spellings = set(_END_SPELLINGS.split())
    for name, usual in _FILL_IN_ENDS.items():
        if f"tokenizer.ggml.{name}_token_id" not in metadata:
            spellings.update(usual.split())
    found = {token: n for n, token in enumerate(tokens) if token in spellings}
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)  # There it ends only a part of an answer.
    if "<|tool_response>" in found:
        found.pop("</s>", None)  # There it is HTML.
    return list(found.values())


def _byte_pairs(ids: dict[str, int], merges: list[str], pre: str) -> Tokenizer:
    supported("the pre-tokenizer", pre, *_WORDS)
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre == "llama-bpe"))
    cuts = [Split(Regex(pattern), "isolated") for pattern in _WORDS[pre]]
    tokenizer.pre_tokenizer = Sequence([*cuts, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    ids: dict[str, int], scores: list[float], unknown: str, prefix: bool
) -> Tokenizer:
    """It merges the two neighbours that give the token of the highest score."""
    ranked = sorted(ids, key=lambda token: -scores[ids[token]])
    halves = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token), 0, -1))
    pairs = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, pairs, unk_token=unknown, byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer
