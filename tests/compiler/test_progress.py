"""What a compile shows on standard error."""

import contextlib
import os
import pty
import select
from subprocess import PIPE

import pytest

from tests.support.cache_tools import python, saved

#: With a delay of 0, the compile is long: it stands still in its last step until told to go on.
PROGRAM = """
import sys, tenjit
from tenjit.compiler import progress
from tenjit.codegen.host.cpu import CpuHost
progress.DELAY_SECONDS, generate = float(sys.argv[2]), CpuHost.compile

def slow(*arguments):
    if sys.stdin.read() == "fail":
        raise tenjit.Error
    return generate(*arguments)

CpuHost.compile = slow
try:
    tenjit.compile(sys.argv[1])
finally:
    print("rich" in sys.modules)
"""
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


def on_a_terminal(path, delay, wait_for="", then=""):
    """What the terminal got, and whether rich was imported."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "TTY_INTERACTIVE": ""}
    process = python(PROGRAM, path, delay, stdin=PIPE, stderr=terminal, env=environment)
    os.close(terminal)
    seen = b""
    while wait_for.encode() not in seen and select.select([screen], [], [], 60)[0]:
        seen += os.read(screen, 1 << 16)
    process.stdin.write(then)
    process.stdin.close()
    with contextlib.suppress(OSError):  # That is how a terminal ends.
        while more := os.read(screen, 1 << 16):
            seen += more
    os.close(screen)
    with process:
        return seen.decode(), process.stdout.read() == "True\n"


@pytest.mark.parametrize("then", ["", "fail"])
def test_a_long_compile_shows_its_step_and_cleans_up(tmp_path, then):
    seen, _ = on_a_terminal(saved(tmp_path / "[b]m.onnx"), 0, "generate code", then)
    shown, _, error = seen.partition("Traceback")
    assert "Compiling [b]m.onnx" in shown and "generate code" in shown
    assert shown.rindex(SHOW_CURSOR) > shown.rindex(HIDE_CURSOR) and shown.endswith(ERASE_LINE)
    assert bool(error) == bool(then)


def test_a_short_compile_and_a_hit_show_nothing(tmp_path):
    path = saved(tmp_path / "m.onnx")
    assert on_a_terminal(path, 1000) == ("", False)
    assert on_a_terminal(path, 0) == ("", False)


def test_a_pipe_gets_nothing(tmp_path):
    process = python(PROGRAM, saved(tmp_path / "m.onnx"), 0, stdin=PIPE)
    assert process.communicate("") == ("False\n", "")
