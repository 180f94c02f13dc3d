"""Finds the files of an ONNX model's external data, and keeps the model from reading others."""

import filecmp
import os
import posixpath
from pathlib import Path

from tenjit.errors import ModelError


def find_data_file(model: Path, location: str) -> Path:
    """The file at `location` from the model's folder or, if it is a link, from where that leads."""
    names = [model]
    while names[-1].is_symlink() and names[-1].exists():
        names.append(names[-1].parent / names[-1].readlink())
    owners = [name for name in names if os.path.isfile(name.parent / location)] or [model]
    if not all(_may_read(owner, location) for owner in owners):
        raise ModelError(f"the data file {location!r} must be inside the model's folder")
    path, *others = (owner.parent / location for owner in owners)
    if not os.path.isfile(path):
        raise ModelError(f"the data file {path} is missing")
    for other in others:
        if not (path.samefile(other) or filecmp.cmp(path, other, shallow=False)):
            raise ModelError(f"the model is a link, and its data may be {path} or {other}")
    return path


def leads_down(location: str) -> bool:
    return posixpath.normpath(location).split("/")[0] not in ("", ".", "..")


def _may_read(model: Path, location: str) -> bool:
    """A download cache links a model and its data into a store. A link that leads anywhere else
    would let a model read any of the user's files."""
    folder = model.parent.resolve()
    allowed = [folder]
    if leads_down(location):
        allowed += [model.resolve().parent, *_hub_stores(folder)]
    return any(map(Path(os.path.realpath(folder / location)).is_relative_to, allowed))


def _hub_stores(folder: Path) -> list[Path]:
    """For a folder in `CACHE/models--NAME/snapshots`, the repository's blobs and the cache's."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []
