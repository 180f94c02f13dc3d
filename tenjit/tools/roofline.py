"""Measures this machine's peak FLOP/s and memory bandwidth, with generated loops."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen import native
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect.types import FLOAT32
from tenjit.runtime.linked import load_object
from tenjit.runtime.memory import address, allocate
from tenjit.target import Target

#: A measurement is the best of `_TRIALS`, each of which takes a few milliseconds.
_TRIALS, _FMA_ITERATIONS, _BYTES_PER_TRIAL = 7, 2_000_000, 128 << 20
#: Working sets: one that fits any first-level cache, and one that fits no cache.
_SMALLEST, _LARGEST = 16 << 10, 512 << 20
_STREAMS, _VECTORS_PER_STREAM = 4, 2


class Roofline:
    """The peak rates of `threads` threads that run at once."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self._loops, self._threads = target, Loops(target), threads
        self._bandwidths: dict[int, float] = {}

    @cached_property
    def flops_per_second(self) -> float:
        return self._rate(self._loops.flops, lambda _: self._loops.multiply())

    def bytes_per_second(self, working_set: int) -> float:
        """The rate of reading `working_set` bytes repeatedly, from whichever cache holds them.

        The size is rounded down to a power of two, which errs on the side of a roof that is too
        high.
        """
        share = max(min(working_set, _LARGEST) // self._threads, _SMALLEST)
        share = 1 << share.bit_length() - 1
        if share not in self._bandwidths:
            blocks, times = allocate(share * self._threads), max(_BYTES_PER_TRIAL // share, 1)
            blocks[:] = 0  # Unwritten pages would all map to the one zero page.
            parts = blocks.reshape(self._threads, share)
            self._bandwidths[share] = self._rate(
                share * times, lambda thread: self._loops.read(parts[thread], times)
            )
        return self._bandwidths[share]

    def _rate(self, amount: int, work: Callable[[int], None]) -> float:
        """The best total rate, if each thread does `amount` in a call of `work`."""
        together = threading.Barrier(self._threads)

        def timed(thread: int) -> float:
            together.wait()
            start = time.thread_time()  # So that other processes do not lower the roof.
            work(thread)
            return time.thread_time() - start

        with ThreadPoolExecutor(self._threads) as pool:
            trials = [max(pool.map(timed, range(self._threads))) for _ in range(_TRIALS)]
        return amount * self._threads / min(trials)


class Loops:
    """Two microbenchmarks: a loop of independent FMAs, and a loop of loads."""

    def __init__(self, target: Target) -> None:
        self._lanes, self._chains = target.lanes(FLOAT32), target.registers - 4
        #: The operations in a call of `multiply`.
        self.flops = 2 * self._lanes * self._chains * _FMA_ITERATIONS
        program = b.Program()
        program.define("multiply", [FLOAT32], self._multiply, exported=True)
        program.define("stream", [FLOAT32, None, None], self._stream, exported=True)
        code = native.to_object(native.to_llvm_ir(program), target)
        self._library = load_object(code, ["multiply", "stream"])

    def multiply(self) -> None:
        zeros = np.zeros((self._chains + 1) * self._lanes, FLOAT32)
        self._call("multiply", address(zeros))

    def read(self, zeros: np.ndarray, times: int) -> None:
        self._call("stream", address(zeros), zeros.nbytes // 4 // _STREAMS, times)

    def _call(self, name: str, *words: int) -> None:
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(self._library[name])(*words)

    def _multiply(self, data: Pointer) -> None:
        lanes = self._lanes
        factor, *starts = [(data + n * lanes).load(lanes) for n in range(self._chains + 1)]
        with b.loop(0, _FMA_ITERATIONS, carry=starts) as loop:
            loop.carry = [b.fma(chain, factor, factor) for chain in loop.carry]
        data.store(sum(loop.carry, factor))

    def _stream(self, data: Pointer, length: Value, times: Value) -> None:
        """Read several streams at once, as a single one would leave the prefetcher idle."""
        lanes, width = self._lanes, self._lanes * _VECTORS_PER_STREAM
        starts = [data + length * s + v for s in range(_STREAMS) for v in range(0, width, lanes)]
        with b.loop(0, b.variable(times)):
            firsts = [start.load(lanes) for start in starts]
            with b.loop(1, b.variable(length / width), carry=firsts) as loop:
                loads = ((start + loop.index * width).load(lanes) for start in starts)
                loop.carry = [total + x for total, x in zip(loop.carry, loads)]
            data.store(sum(loop.carry[1:], loop.carry[0]))
