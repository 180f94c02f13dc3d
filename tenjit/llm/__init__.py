"""Runs Llama-style language models, using only tenjit's public interface and its cache."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tenjit
from tenjit.compiler.driver import compile_derived
from tenjit.files import reject_lfs_pointer
from tenjit.hub import parse_address
from tenjit.llm import hugging_face
from tenjit.llm.decoder import compile_decoder
from tenjit.llm.model import Answer, LanguageModel, check_argument, is_count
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
    valid = context is None or (is_count(context) and 0 < context <= _MAX_CONTEXT)
    check_argument("context", context, valid, f"1 to {_MAX_CONTEXT}")
    if fixed := options.keys() & {"dims", "dynamic", "static"}:
        raise tenjit.Error(f"the option {min(fixed)} does not apply to a language model")
    source = os.fspath(source)
    with _reading(source):
        files = _files(source)

    def build(paths: list[Path], options: dict[str, Any]) -> tuple[tenjit.Model, Any]:
        from tenjit.llm import gguf_file

        for path in paths:
            reject_lfs_pointer(path)
        with _reading(source):
            is_folder = paths[0].name == "config.json"
            checkpoint = hugging_face.read(paths) if is_folder else gguf_file.read(paths)
        length = int(context or min(checkpoint.context, _DEFAULT_CONTEXT))
        architecture, weights = checkpoint.architecture, checkpoint.weights
        try:
            decoder = compile_decoder(architecture, weights, length, **options)
        except MemoryError:
            raise tenjit.Error(f"{source}: out of memory, with a context of {length}") from None
        return decoder, (length, checkpoint.vocabulary)

    decoder, (length, vocabulary) = compile_derived(files, ("llm", context), build, options)
    return LanguageModel(decoder, Tokenizer(Vocabulary(*vocabulary)), length)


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
