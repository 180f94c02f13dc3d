"""Finds a C compiler, and links a library with it."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from tenjit.errors import Error

#: library.c checks the CPU's features, so it must run on any CPU, whatever the compiler's default.
_BASELINE = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}

_INPUTS = ["library.c", "data.s"]
_FLAGS = [
    *("-shared", "-fPIC", "-std=gnu11", "-O1"),
    "-fno-stack-protector",  # On AArch64 it would make the dynamic loader a dependency.
    "-Wl,-T,layout.ld,--version-script=symbols.map",
    "-Wl,--build-id=none",  # Hashing the weights would double the time that linking takes.
    "-Wl,-z,noexecstack,-z,defs,-z,relro,-z,now,--as-needed",
    *("-pthread", "-ldl", "-lm"),
]


def find_compiler(architecture: str) -> list[str]:
    """The command that compiles C for `architecture`: `$CC`, or else the usual name."""
    native = architecture == platform.machine()
    usual = "cc" if native else f"{architecture}-linux-gnu-gcc"
    package = "gcc" if native else f"gcc-{architecture.replace('_', '-')}-linux-gnu"
    advice = f"install one (on Debian or Ubuntu, `apt install {package}`), or name one in $CC"
    try:
        program, *arguments = shlex.split(os.environ.get("CC", "")) or [usual]
    except ValueError as error:
        raise Error(f"$CC is not a command: {error}") from None
    if (found := shutil.which(program)) is None:
        raise Error(
            f"export needs a C compiler for {architecture}, and {program} is none: {advice}"
        )
    command = [os.path.abspath(found), *arguments]
    machine = _call([*command, "-dumpmachine"]).strip()
    if not machine.startswith(architecture):
        raise Error(
            f"export needs a C compiler for {architecture}, and {program} is for"
            f" {machine or 'an unknown machine'}: {advice}"
        )
    return [*command, _BASELINE[architecture]]


def link(compiler: list[str], folder: Path, output: str, soname: str) -> None:
    """Build `output` from the sources and object files in `folder`."""
    inputs = [*_INPUTS, *sorted(file.name for file in folder.glob("*.o"))]
    command = [*compiler, *inputs, *_FLAGS, "-Xlinker", f"-soname={soname}", "-o", output]
    # The compiler's own temporary files hold the weights, and /tmp may be small.
    _call(command, folder, TMPDIR=".")
    if not (folder / output).is_file():
        raise Error(f"{compiler[0]} wrote no library")


def _call(command: list[str], folder: Path | None = None, **variables: str) -> str:
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    except OSError as error:
        raise Error(f"cannot run the C compiler {command[0]}: {error.strerror}") from None
    if result.returncode:
        problem = f"the C compiler {command[0]} failed with status {result.returncode}"
        raise Error(f"{problem}\n{result.stderr}".strip())
    return result.stdout
