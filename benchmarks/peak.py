"""A loop of nothing but independent FMAs: the most that one core can do."""

import ctypes
from collections.abc import Callable

import numpy as np

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen import native
from tenjit.compiler.target import host
from tenjit.dialect.types import FLOAT32
from tenjit.runtime.loader import keep_forever, load_object

CHAINS = 12
TURNS = 2_000_000


def fma_loop() -> tuple[Callable[[], object], int]:
    """A function to time, and the floating-point operations in a call of it."""
    target, program = host(), b.Program()
    lanes = target.lanes(FLOAT32)

    def body(data: b.Pointer) -> None:
        factor, *starts = [(data + n * lanes).load(lanes) for n in range(CHAINS + 1)]
        with b.loop(0, TURNS, carry=starts) as turn:
            turn.carry = [b.fma(factor, factor, chain) for chain in turn.carry]
        data.store(sum(turn.carry, factor))

    program.define("fmas", [FLOAT32], body, exported=True)
    library = load_object(native.to_object(native.to_llvm_ir(program), target), ["fmas"])
    data = np.zeros((CHAINS + 1) * lanes, np.float32)

    keep_forever(library)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["fmas"])
    return lambda: function(data.ctypes.data), 2 * lanes * CHAINS * TURNS
