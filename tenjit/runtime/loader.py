"""Loads object code into this process, through LLVM's ORC."""

import os
import weakref
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from tenjit.errors import Error

# A fork waits until no thread is inside LLVM, whose own locks would stay closed in the child.
_in_llvm = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release
)


class LoadedObject:
    """`loaded[symbol]` is an address, for as long as this lives."""

    def __init__(self, library: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
        self._library = library
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, _unload, library, engine).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return self._library[symbol]


def _unload(library: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
    library.close()
    engine.close()


def load_object(code: bytes, symbols: Iterable[str]) -> LoadedObject:
    """Link `code` against this process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    # An engine of its own, because one never forgets a library that it has held.
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    try:
        return LoadedObject(builder.link(engine, "tenjit"), engine)
    except RuntimeError as error:
        raise Error(f"cannot load the model's code: {error}") from None


@cache
def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
