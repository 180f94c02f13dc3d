"""Shows on a terminal that a long compile is under way, and which step it has reached."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

#: A compile that is over sooner shows nothing, and does not load rich.
DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.1

#: There is one line to draw on, so of several compiles at once the first has it.
_line = threading.Lock()
_shown: ContextVar["_Painter | None"] = ContextVar("shown", default=None)


@contextlib.contextmanager
def shown(title: str) -> Iterator[None]:
    """While the block runs, show a spinner with `title` and the latest `step`."""
    if not (_on_terminal() and _line.acquire(blocking=False)):
        yield
        return
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(_line.release)
        painter = _Painter(title)
        afterwards.callback(_shown.reset, _shown.set(painter))
        painter.start()
        afterwards.callback(painter.stop)
        yield


def step(name: str) -> None:
    if painter := _shown.get():
        painter.step = name


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None, a stand-in, or closed.
        return False


class _Painter(threading.Thread):
    """Draws the line from a thread of its own, because one step inside LLVM can take seconds."""

    def __init__(self, title: str) -> None:
        super().__init__(daemon=True)
        self.step = "import"
        self._title, self._since, self._done = title, time.monotonic(), threading.Event()

    def stop(self) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        if self._done.wait(DELAY_SECONDS):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        console, spinner = Console(stderr=True), Spinner("dots")
        if not console.is_interactive:
            return
        with Live(
            spinner,
            console=console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as live:
            while not self._done.is_set():
                seconds = time.monotonic() - self._since
                spinner.update(text=Text(f"Compiling {self._title}, {seconds:.0f} s: {self.step}"))
                live.refresh()
                self._done.wait(_REFRESH_SECONDS)
