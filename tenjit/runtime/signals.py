"""Lets Ctrl-C stop a native call, without installing a signal handler.

Python only records a signal, and runs its handler later on the main thread. So a long call on that
thread takes the GIL now and then, and lets the pending handlers run. If one raises, the call stops.

No handler may see a session's state while it is partly overwritten. From the first write on, the
call polls for SIGINT alone, and undoes its writes before the handler runs.
"""

import ctypes
import os
import signal
import sys
import threading
from enum import IntEnum

from tenjit.runtime.memory import keep_forever

PYTHON_API = (
    *("PyGILState_Ensure", "PyGILState_Release"),
    *("PyErr_CheckSignals", "PyOS_InterruptOccurred", "PyErr_Fetch"),
)


class Signals(IntEnum):
    """The layout of the words at `TABLE`. Exported libraries read them, so it must not change."""

    MAIN_THREAD = 0
    #: The type, value and traceback of what a handler has raised.
    EXCEPTION = 1
    #: From here on, the addresses of `PYTHON_API`.
    API = 4


_words = (ctypes.c_int64 * (Signals.API + len(PYTHON_API)))()
_words[Signals.MAIN_THREAD] = threading.main_thread().ident or 0
_words[Signals.API :] = [
    ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in PYTHON_API
]
keep_forever(_words)
TABLE = ctypes.addressof(_words)
os.register_at_fork(
    after_in_child=lambda: _words.__setitem__(Signals.MAIN_THREAD, threading.get_ident())
)
_raise = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))


def handle_interrupt() -> None:
    """Raise the exception that stopped a call, or run the SIGINT handler that it put off. If this
    returns, the call must start again."""
    fields = slice(Signals.EXCEPTION, Signals.API)
    exception, _words[fields] = _words[fields], [0, 0, 0]
    if exception[0]:
        _raise(*exception)
    elif callable(handler := signal.getsignal(signal.SIGINT)):
        handler(signal.SIGINT, sys._getframe(1))
