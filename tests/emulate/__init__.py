"""A stand-in CUDA driver that runs kernels on the host. See docs/emulation.md."""

import ctypes
import hashlib
import importlib
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

KNOBS = ("devices", "driver_version", "capability", "memory_limit")


class State(ctypes.Structure):
    """The driver's knobs and counters, as in c/driver.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for names in (
            *KNOBS,
            "allocations allocated_bytes handles context_references",
            "launches graph_launches captures module_loads",
            "uploads uploaded_bytes downloads error",
        )
        for name in names.split()
    ]


@contextmanager
def appearing(path):
    """A place to write `path`, which other processes see whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield Path(scratch) / path.name
        os.replace(Path(scratch) / path.name, path)


def _version(*files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@cache
def modules_folder():
    """Where the kernels are kept that were compiled for the host."""
    sources = HERE / "translate.py", HERE / "modules.py", HERE / "ptxas.py"
    return ROOT / "build" / "emulator" / f"modules-{_version(*sources)}"


@cache
def library_path():
    """The stand-in, which is built if its sources have changed."""
    sources = sorted(HERE.glob("c/*"))
    path = modules_folder() / f"driver-{_version(*sources)}" / "libcuda.so.1"
    if not path.exists():
        flags = "-O3 -march=native -shared -fPIC -pthread -fvisibility=hidden -fno-strict-aliasing"
        flags += " -fcf-protection=none -Wall -Wl,-soname,libcuda.so.1,-z,nodelete,-z,noexecstack"
        with appearing(path) as output:
            files = [source for source in sources if source.suffix == ".c"]
            command = [
                "cc",
                *flags.split(),
                f'-DMODULES="{modules_folder()}"',
                *files,
                "-ldl",
                "-lm",
            ]
            subprocess.run([*command, "-o", output], check=True)
    return path


@cache
def driver():
    """Load the stand-in. From then on it is what `libcuda.so.1` means in this process."""
    library = ctypes.CDLL(library_path())
    library.emulator_hash.restype = ctypes.c_uint64
    return library


def state():
    return State.in_dll(driver(), "emulator_state")


def calls(name):
    """How often the driver's function `name` has been called."""
    return driver().emulator_calls(name.encode())


def install():
    """Put this process under the emulator, and those that it starts."""
    assert "tenjit.codegen.native" not in sys.modules, "it is too late to watch it"
    os.environ.update(environment())
    driver()
    if not any(getattr(finder, "__name__", "") == "Watcher" for finder in sys.meta_path):
        importlib.import_module("tests.emulate.startup.sitecustomize")


@contextmanager
def knobs(**settings):
    """Change fields of `State` for a while."""
    before = {name: getattr(state(), name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(state(), name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(state(), name, value)


def _search_paths():
    return {"LD_LIBRARY_PATH": library_path().parent, "PYTHONPATH": HERE / "startup"}


def environment(present=True, **knobs):
    """The variables for a process that finds the stand-in, or with `present=False` does not."""
    variables = os.environ | {f"EMULATOR_{name.upper()}": str(n) for name, n in knobs.items()}
    for name, folder in _search_paths().items():
        others = [
            path for path in variables.get(name, "").split(":") if path not in ("", str(folder))
        ]
        variables[name] = ":".join([str(folder)] * present + others)
    return variables
