"""Runs language models, using only tenjit's public interface, its cache and its exporter."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tenjit
from tenjit.compiler.driver import compile_derived
from tenjit.files import reject_lfs_pointer
from tenjit.hub import fetch, parse_address
from tenjit.llm import hugging_face
from tenjit.llm.checkpoint import Checkpoint
from tenjit.llm.decoder import Decoder
from tenjit.llm.model import Answer, LanguageModel
from tenjit.llm.sampling import check_argument, is_count
from tenjit.llm.tokenizer import Tokenizer, Vocabulary

__all__ = ["Answer", "LanguageModel", "load"]

#: The default context length is the model's own, up to this many tokens.
_DEFAULT_CONTEXT = 8192
#: Beyond this, float32 cannot tell one position from the next.
_MAX_CONTEXT = 1 << 24


def load(
    source: str | os.PathLike[str], *, context: int | None = None, **options: Any
) -> LanguageModel:
    """Load a GGUF file, `hf://OWNER/REPO/FILE.gguf`, a Hugging Face model's name, or a folder.

    `context` is how many tokens the model can hold. `options` are the fields of `tenjit.Options`.
    """
    _check_context(context)
    if fixed := options.keys() & {"dims", "dynamic", "static"}:
        raise tenjit.Error(f"the option {min(fixed)} does not apply to a language model")
    source = os.fspath(source)
    with _reading(source):
        files = _files(source)

    def build(paths: list[Path], options: dict[str, Any]) -> tuple[tenjit.Model, Any]:
        checkpoint = _read(source, paths)
        length = int(context or min(checkpoint.context, _DEFAULT_CONTEXT))
        try:
            decoder = checkpoint.decoder(length, options)
            compiled = decoder.compile()
        except MemoryError:
            raise tenjit.Error(f"{source}: out of memory, with a context of {length}") from None
        return compiled, (checkpoint.vocabulary, length, decoder.short_length)

    compiled, (vocabulary, *lengths) = compile_derived(files, ("llm", context), build, options)
    return LanguageModel(compiled, Tokenizer(Vocabulary(*vocabulary)), *lengths)


def download(source: str) -> list[Path]:
    """The local files of a model that `load` takes. Those on the Hub are downloaded."""
    with _reading(source):
        files = _files(source)
    return list(map(fetch, files))


def read_decoder(source: str, context: int, **options: Any) -> Decoder:
    """The network of a model that `load` takes, not yet compiled, for `explain` and `check`."""
    _check_context(context)
    return _read(source, download(source)).decoder(context, options)


def _check_context(context: int | None) -> None:
    valid = context is None or (is_count(context) and 0 < context <= _MAX_CONTEXT)
    check_argument("context", context, valid, f"1 to {_MAX_CONTEXT}")


def _read(source: str, paths: list[Path]) -> Checkpoint:
    from tenjit.llm import gguf_file

    for path in paths:
        reject_lfs_pointer(path)
    with _reading(source):
        return (hugging_face.read if paths[0].name == "config.json" else gguf_file.read)(paths)


def _files(source: str) -> Sequence[str | Path]:
    """The files that make up the model `source`. Those of a model on the Hub are downloaded."""
    if os.path.isdir(source):
        return hugging_face.in_folder(Path(source))
    if split := re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", source):
        return [f"{split[1]}-{n:05}{split[2]}" for n in range(1, max(int(split[3]), 1) + 1)]
    address = parse_address(f"hf://{source.removeprefix('hf://')}")
    is_name = address and not address.path and re.fullmatch(r"\w[\w.-]*/[\w.-]+", address[0])
    if address and is_name and not source.endswith(".gguf") and not os.path.exists(source):
        return hugging_face.on_hub(address.repository, address.revision)
    return [source]


@contextmanager
def _reading(source: str) -> Iterator[None]:
    """Report any exception of the block as an `Error` about the files of `source`."""
    try:
        yield
    except tenjit.Error as error:
        raise type(error)(f"{source}: {error}") from None
    except KeyError as error:
        raise tenjit.Error(f"{source}: the model does not give {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # `tokenizers` raises plain `Exception`s.
        raise tenjit.Error(f"cannot read {source}: {error}") from error
