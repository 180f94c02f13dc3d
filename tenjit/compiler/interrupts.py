"""Delays Ctrl-C while a `with` block is being entered or left.

A `KeyboardInterrupt` there skips the block's cleanup. MLIR's stack of insertion points would then
be unbalanced, which fails later compiles and aborts the process when it exits.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def orderly_interrupts() -> Iterator[None]:
    with handling_interrupts(_on_interrupt):
        yield


@contextmanager
def handling_interrupts(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Have `handler` take Ctrl-C meanwhile. A handler of the program's own is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _on_interrupt(_: int, frame: FrameType | None) -> None:
    if not _in_enter_or_exit(frame):
        raise KeyboardInterrupt
    sys.setprofile(_raise_at_next_call)


def _raise_at_next_call(frame: FrameType, event: str, _: Any) -> None:
    if event == "call" and not _in_enter_or_exit(frame):
        raise KeyboardInterrupt  # Python then removes this hook.


def _in_enter_or_exit(frame: FrameType | None) -> bool:
    frames = filter(None, (frame, frame and frame.f_back))
    return any(each.f_code.co_name in ("__enter__", "__exit__") for each in frames)
