"""Fetches `hf://OWNER/REPO/PATH` from the Hugging Face Hub, into its client's cache."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tenjit.errors import ModelError

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<path>.+)")


def resolve(source: str | os.PathLike[str]) -> Path:
    """The local file that `source` names. An ONNX model's data files are fetched with it."""
    text = os.fspath(source)
    if not text.startswith("hf://"):
        return Path(text)
    if (address := _ADDRESS.fullmatch(text)) is None:
        raise ModelError(f"{text}: expected hf://OWNER/REPO/PATH")
    model = _download(address, address["path"])
    for location in _data_files(model) if model.suffix == ".onnx" else ():
        if posixpath.normpath(location).split("/")[0] in ("", ".", ".."):
            raise ModelError(f"{text}: the data file {location!r} must be in the model's folder")
        _download(address, posixpath.normpath(posixpath.join(address["path"], "..", location)))
    return model


def _download(address: re.Match[str], path: str) -> Path:
    import huggingface_hub

    repo, revision = address["repo"], address["revision"]
    try:
        return Path(huggingface_hub.hf_hub_download(repo, path, revision=revision))
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(f"{address[0]}: cannot fetch {path}: {reason}") from None


def _data_files(model: Path) -> list[str]:
    from tenjit.frontends.onnx import load_model

    return list(dict.fromkeys(_locations(load_model(model))))


def _locations(message: Any) -> Iterator[str]:
    """Tensors stand in initializers, attributes, subgraphs and functions, so look everywhere."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(part)
