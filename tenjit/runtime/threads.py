"""How many threads a model gets, and locks that survive a `fork`."""

import contextlib
import itertools
import math
import os
import threading
import weakref
from pathlib import Path, PurePosixPath
from typing import Any

from tenjit.errors import Error
from tenjit.runtime.artifact import MAX_THREADS

#: The files that hold the quota and the period, by folder, for cgroups v2 and v1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def thread_count(requested: int | None) -> int:
    """`requested`, or else TENJIT_NUM_THREADS, or else the cores that the process may use."""
    if requested is None and (setting := os.environ.get("TENJIT_NUM_THREADS")):
        if not setting.isdecimal() or int(setting) < 1:
            raise Error(f"TENJIT_NUM_THREADS must be a number of at least 1, got {setting!r}")
        requested = int(setting)
    return min(requested or min(len(os.sched_getaffinity(0)), cpu_quota()), MAX_THREADS)


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """How many cores the process's control group and its ancestors allow it to keep busy."""
    groups = {PurePosixPath("/")}
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    limits = [MAX_THREADS]
    for group, (folder, files) in itertools.product(groups, _QUOTA_FILES.items()):
        with contextlib.suppress(OSError):
            texts = (Path(f"{root}/{folder}{group}/{file}").read_text() for file in files)
            quota, period = " ".join(texts).split()
            if quota.isdecimal():  # Without a limit it is "max" or -1.
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """A reentrant lock that the child of a `fork` finds released, if another thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_all() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()  # As `logging` does.


os.register_at_fork(after_in_child=_release_all)
