"""usage: python -m tests.emulate SCRIPT [ARG...]

Runs a Python script, or `-m MODULE` or `-c CODE`, with the stand-in CUDA driver. Processes that it
starts find the stand-in too."""

import os
import sys
from pathlib import Path

from tests.emulate import environment, modules_folder

if sys.argv[1:] in ([], ["-h"], ["--help"]):
    print(__doc__, file=sys.stderr)
    sys.exit(0 if sys.argv[1:] else 2)

# What was compiled without the emulator can still run, if its IR was dumped.
if dump := os.environ.get("TENJIT_DUMP"):
    from tests.emulate.modules import admit

    for ptx in Path(dump).glob("*.ptx"):
        admit(ptx.with_suffix(".ll").read_text(), ptx.read_text())

# The usual cache may hold models whose kernels the emulator has never seen.
variables = {"TENJIT_CACHE_DIR": str(modules_folder() / "cache")} | environment()
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
