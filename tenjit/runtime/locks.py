"""Locks that the child of a `fork` finds open, although the thread that held them is gone."""

import os
import threading
import weakref
from typing import Any

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _open_all() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()  # As `logging` does.


os.register_at_fork(after_in_child=_open_all)
