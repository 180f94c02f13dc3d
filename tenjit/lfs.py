"""Tells the pointer that Git LFS leaves in place of a file which it has not fetched."""

import os

from tenjit.errors import Error, ModelError

_POINTER = b"version https://git-lfs."


def reject_pointer(path: str | os.PathLike[str], error: type[Error] = ModelError) -> None:
    """Any other fault of the file is for its reader to report."""
    try:
        if not os.path.isfile(path):  # Reading a pipe would use it up.
            return
        with open(path, "rb") as file:
            start = file.read(len(_POINTER))
    except OSError:
        return
    if start == _POINTER:
        raise error(f"{path}: this is a Git LFS pointer; fetch the file with `git lfs pull`")
