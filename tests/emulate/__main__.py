"""usage: python -m tests.emulate SCRIPT [ARG...]

Runs a Python script, or `-m MODULE` or `-c CODE`, with the stand-in CUDA driver. Processes that it
starts find the stand-in too."""

import os
import sys

from tests.emulate import environment, modules_folder

if sys.argv[1:] in ([], ["-h"], ["--help"]):
    print(__doc__, file=sys.stderr)
    sys.exit(0 if sys.argv[1:] else 2)

# The usual cache may hold models whose kernels the emulator has never seen.
variables = {"TENJIT_CACHE_DIR": str(modules_folder() / "cache")} | environment()
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
