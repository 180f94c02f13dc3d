"""Keeps a file as private as it was when a new one is renamed over it."""

import contextlib
import os
import shutil
import stat
from pathlib import Path


def inherit_permissions(new: Path, old: Path) -> None:
    """Give `new` the owner, group, mode and ACL of `old`, if that exists."""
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
