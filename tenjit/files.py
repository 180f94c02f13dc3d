"""Guards for users' files: Git LFS pointers, permissions, and paths out of a model's folder."""

import contextlib
import filecmp
import mmap
import os
import posixpath
import shutil
import stat
from pathlib import Path
from typing import Self

from tenjit.errors import Error, ModelError

_POINTER = b"version https://git-lfs."


def reject_lfs_pointer(path: str | os.PathLike[str], error: type[Error] = ModelError) -> None:
    """Raise if `path` is the stub that Git LFS leaves for a file that it has not fetched.

    Any other fault of the file is for its reader to report.
    """
    try:
        if not os.path.isfile(path):  # Reading a pipe would use it up.
            return
        with open(path, "rb") as file:
            start = file.read(len(_POINTER))
    except OSError:
        return
    if start == _POINTER:
        raise error(f"{path}: this is a Git LFS pointer; fetch the file with `git lfs pull`")


def inherit_permissions(new: Path, old: Path) -> None:
    """Give `new` the owner, group, mode and ACL of `old`, which it is about to replace."""
    if not old.exists():
        return
    before = old.stat()
    for owner in (-1, before.st_gid), (before.st_uid, -1):
        with contextlib.suppress(OSError):  # Each takes rights that we may lack.
            os.chown(new, *owner)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != before.st_gid:
            new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)


def find_data_file(model: Path, location: str) -> Path:
    """An ONNX model's external data: beside the model or, if that is a link, beside its target."""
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


def is_subpath(location: str) -> bool:
    return posixpath.normpath(location).split("/")[0] not in ("", ".", "..")


def _may_read(model: Path, location: str) -> bool:
    """A download cache links a model and its data into a store. A link that leads anywhere else
    would let a model read any of the user's files."""
    folder = model.parent.resolve()
    allowed = [folder]
    if is_subpath(location):
        allowed += [model.resolve().parent, *_hub_stores(folder)]
    return any(map(Path(os.path.realpath(folder / location)).is_relative_to, allowed))


def _hub_stores(folder: Path) -> list[Path]:
    """For a folder in `CACHE/models--NAME/snapshots`, the repository's blobs and the cache's."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--"):
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []


class MappedWeights(mmap.mmap):
    """A read-only mapping of a model's file. Tracing does not copy the arrays that lie in one."""

    def __new__(cls, path: str | os.PathLike[str]) -> Self:
        with open(path, "rb") as file:
            return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    @classmethod
    def hold(cls, array: object) -> bool:
        while (base := getattr(array, "base", None)) is not None:
            array = base
        return isinstance(array.obj if isinstance(array, memoryview) else array, cls)
