"""Fetches `hf://OWNER/REPO/PATH` from the Hugging Face Hub, into its client's cache."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tenjit.errors import ModelError
from tenjit.frontends.data_files import leads_down
from tenjit.hub_address import Address, parse_address
from tenjit.lfs import reject_pointer

#: Most of a model's messages are of these kinds.
_WITHOUT_TENSORS = ("ValueInfoProto", "StringStringEntryProto")


def is_remote(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).startswith("hf://")


def resolve(source: str | os.PathLike[str]) -> Path:
    """The local file that `source` names. An ONNX model's data files are fetched with it."""
    path = fetch(source)
    if is_remote(source) and path.suffix == ".onnx":
        fetch_data(source, path)
    return path


def fetch(source: str | os.PathLike[str]) -> Path:
    """The local file that `source` names, and no other."""
    if not is_remote(source):
        reject_pointer(source)
        return Path(source)
    return _download(source, _address(source).path)


def fetch_data(source: str | os.PathLike[str], model: Path) -> list[str]:
    """The data files that `model` names. They are fetched if it came from the Hub."""
    from tenjit.frontends.onnx import load_model

    locations = data_locations(load_model(model))
    for location in locations if is_remote(source) else ():
        if not leads_down(location):
            raise ModelError(f"{source}: the data file {location!r} must be in the model's folder")
        _download(source, posixpath.normpath(posixpath.join(_address(source).path, "..", location)))
    return locations


def _address(source: str | os.PathLike[str]) -> Address:
    if (address := parse_address(os.fspath(source))) is None or not address.path:
        raise ModelError(f"{source}: expected hf://OWNER/REPO/PATH")
    return address


def _download(source: str | os.PathLike[str], path: str) -> Path:
    import huggingface_hub

    repo, revision, _ = _address(source)
    try:
        return Path(huggingface_hub.hf_hub_download(repo, path, revision=revision))
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(f"{source}: cannot fetch {path}: {reason}") from None


def data_locations(model: Any) -> list[str]:
    return list(dict.fromkeys(_locations(model)))


def _locations(message: Any) -> Iterator[str]:
    """Tensors stand in initializers, attributes, subgraphs and functions, so look everywhere."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            named = (entry.value for entry in message.external_data if entry.key == "location")
            # The importer rejects the others.
            yield from (name for name in named if isinstance(name, str) and "\0" not in name)
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.message_type.name not in _WITHOUT_TENSORS:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(part)
