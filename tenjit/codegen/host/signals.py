"""Lets Ctrl-C stop a long call: the generated half of `runtime/signals.py`."""

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import INTERRUPTED, Frame
from tenjit.runtime.signals import PYTHON_API, Signals

#: Taking the GIL from a busy thread costs 5 ms, which a shorter call never pays.
POLL_NANOSECONDS = 100_000_000
_CLOCK_MONOTONIC_COARSE = 6


def nanoseconds(program: b.Program, clock: int) -> Value:
    time = b.stack_array(INT64, 2)
    program.libc("clock_gettime", b.constant(clock, INT32), time)
    return time[0] * 10**9 + time[1]


def is_interrupted(frame: Pointer) -> Value:
    return frame[Frame.FAULT].eq(INTERRUPTED)


def poll(program: b.Program, frame: Pointer) -> None:
    """Every `POLL_NANOSECONDS`, on the main thread, ask Python whether a signal stops the call."""
    program.shared("poll", [INT64], lambda frame: _poll(program, frame))(frame)


def _poll(program: b.Program, frame: Pointer) -> None:
    b.mark_cold()
    table = Pointer.at(frame[Frame.SIGNALS], INT64)
    with (
        b.when(table.address.ne(0) & ~is_interrupted(frame)),
        b.when(program.libc("pthread_self", returns=INT64).eq(table[Signals.MAIN_THREAD])),
    ):
        now = nanoseconds(program, _CLOCK_MONOTONIC_COARSE)
        with b.when(frame[Frame.NEXT_POLL].eq(0)):
            frame[Frame.NEXT_POLL] = now + POLL_NANOSECONDS
        with b.when(now > frame[Frame.NEXT_POLL]):
            frame[Frame.NEXT_POLL] = 0
            with b.when(_ask_python(table, frame)):
                frame[Frame.FAULT] = INTERRUPTED


def _ask_python(table: Pointer, frame: Pointer) -> Value:
    """Take the GIL, and return whether the call must stop. While the undo log holds rows, no Python
    handler may run, so only Ctrl-C is looked for."""

    def python(name: str, *arguments: b.Argument) -> Value:
        function = Pointer.at(table[Signals.API + PYTHON_API.index(name)], b.BYTE)
        return b.call_pointer(function, *arguments).astype(INT32)

    gil, stops = python("PyGILState_Ensure"), b.Alloca(b.constant(0, INT32))
    with b.when(frame[Frame.LOGGED].ne(0)):
        stops.value = python("PyOS_InterruptOccurred")
    with b.when(frame[Frame.LOGGED].eq(0)):
        stops.value = python("PyErr_CheckSignals")
        with b.when(stops.value.ne(0)):
            python("PyErr_Fetch", *(table + (Signals.EXCEPTION + n) for n in range(3)))
    python("PyGILState_Release", gil)
    return stops.value.ne(0)
