"""The process's thread pool, and how many threads a model gets."""

import math
import os
import threading
from pathlib import Path

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import MAX_THREADS, PARALLEL_SYMBOL, POOL_BYTES
from tenjit.runtime.loader import keep_forever, load_object
from tenjit.runtime.memory import address, allocate

_lock = threading.Lock()
_pool = 0


def pool_address(code: bytes) -> int:
    """The one pool's state. Workers sleep inside its code and memory, so neither is ever freed."""
    global _pool
    with _lock:
        if not _pool:
            library, state = (
                load_object(code, [PARALLEL_SYMBOL]),
                allocate(POOL_BYTES).view(np.int64),
            )
            keep_forever((library, state))
            state[:] = 0
            state[0] = library[PARALLEL_SYMBOL]
            _pool = address(state)
        return _pool


def thread_count(requested: int | None) -> int:
    if requested is None and (setting := os.environ.get("TENJIT_NUM_THREADS")):
        if not setting.isdecimal() or int(setting) < 1:
            raise Error(f"TENJIT_NUM_THREADS must be a number of at least 1, got {setting!r}")
        requested = int(setting)
    return min(requested or min(len(os.sched_getaffinity(0)), cpu_quota()), MAX_THREADS)


def cpu_quota(root: Path = Path("/sys/fs/cgroup")) -> int:
    """How many cores the container may keep busy, under either version of cgroups."""
    for files in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        if all((root / file).exists() for file in files):
            quota, period = " ".join((root / file).read_text() for file in files).split()
            if quota.isdecimal():  # Without a limit it is "max" or -1.
                return math.ceil(int(quota) / int(period))
    return MAX_THREADS
