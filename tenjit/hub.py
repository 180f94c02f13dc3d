"""Fetches `hf://OWNER/REPO[@REVISION]/PATH` from the Hugging Face Hub, into its client's cache."""

import os
import posixpath
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tenjit.errors import ModelError
from tenjit.files import is_subpath, reject_lfs_pointer

#: A slash in a revision is spelt `%2F`, but the Hub's own refs may be written out.
_ADDRESS = re.compile(
    r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/\w+|[^/]+))?(?:/(.*))?", re.DOTALL
)


class Address(NamedTuple):
    repository: str
    revision: str | None
    #: Empty for the whole repository.
    path: str


def parse_address(text: str) -> Address | None:
    found = _ADDRESS.fullmatch(text)
    return found and Address(found[1], found[2] and unquote(found[2]), found[3] or "")


def is_remote(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).startswith("hf://")


def fetch(source: str | os.PathLike[str]) -> Path:
    """The local file that `source` names: a path as it is, or an address after downloading it."""
    if not is_remote(source):
        reject_lfs_pointer(source)
        return Path(source)
    return _download(source, _address(source).path)


def fetch_beside(source: str | os.PathLike[str], location: str) -> None:
    """Download the data file at `location` from the folder of the model at the address `source`."""
    if not is_subpath(location):
        raise ModelError(f"{source}: the data file {location!r} must be in the model's folder")
    _download(source, posixpath.normpath(posixpath.join(_address(source).path, "..", location)))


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
