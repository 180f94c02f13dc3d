"""Loads object code into this process, through LLVM's ORC."""

import ctypes
import itertools
import os
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from tenjit.runtime.locks import new_lock

_library_numbers = itertools.count()  # ORC refuses a name that was ever used.
_lock = new_lock()

# A fork waits until no thread is inside LLVM, whose own locks would stay closed in the child.
_in_llvm = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release
)


def keep_forever(value: object) -> None:
    """Leak a reference, so that not even the interpreter's exit frees what threads still use."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@cache
def _engine() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    keep_forever(engine)
    return engine


def load_object(code: bytes, symbols: Iterable[str]) -> llvm.ResourceTracker:
    """Link `code` against this process. `result[symbol]` is an address while the result lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    with _lock:
        return builder.link(_engine(), f"tenjit{next(_library_numbers)}")


@cache
def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
