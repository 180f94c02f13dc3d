"""The process's thread pool, and how many threads a model gets."""

import contextlib
import itertools
import math
import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import MAX_THREADS, PARALLEL_SYMBOL, POOL_BYTES
from tenjit.runtime.loader import load_object
from tenjit.runtime.locks import new_lock
from tenjit.runtime.memory import address, allocate, keep_forever
from tenjit.runtime.replay import REPLAY_SYMBOL


class Runtime(NamedTuple):
    """The addresses of the pool's state and of `replay`."""

    pool: int
    replay: int


#: Under versions 2 and 1 of cgroups.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
_lock = new_lock()
_runtime: Runtime | None = None


def cpu_runtime(code: bytes) -> Runtime:
    """A process has one. Workers sleep inside its code and memory, so neither is ever freed."""
    global _runtime
    with _lock:
        if _runtime is None:
            library = load_object(code, [PARALLEL_SYMBOL, REPLAY_SYMBOL])
            state = allocate(POOL_BYTES).view(np.int64)
            keep_forever((library, state))
            state[0], state[1:] = library[PARALLEL_SYMBOL], 0
            os.register_at_fork(after_in_child=lambda: state[1:].fill(0))
            _runtime = Runtime(address(state), library[REPLAY_SYMBOL])
        return _runtime


def thread_count(requested: int | None) -> int:
    if requested is None and (setting := os.environ.get("TENJIT_NUM_THREADS")):
        if not setting.isdecimal() or int(setting) < 1:
            raise Error(f"TENJIT_NUM_THREADS must be a number of at least 1, got {setting!r}")
        requested = int(setting)
    return min(requested or min(len(os.sched_getaffinity(0)), cpu_quota()), MAX_THREADS)


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """How many cores the process's control group, and each one around it, may keep busy."""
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
