"""What compiling gives: object code, packed weights and a signature.

The object code has two entry points. Both take a *frame*, an array of int64 that `Frame` lays out.

    plan(frame) -> status    From the symbols, works out the outputs' sizes and the arena's.
    run(frame) -> status     Launches every kernel.

A status is 0, or 1 + the number of the requirement (`plan`) or index check (`run`) that failed.
`run` gives the status of a requirement negated, `SHORT_OF_ROOM` or `INTERRUPTED`. If it fails,
it first puts back what it has overwritten of inputs that are updated in place.

A *late* symbol gets its value in `run`, and starts as 0. An output whose shape has one is late too:
`run` leaves it in the arena and puts its address in the frame, and `plan` then tells its shape.
For a GPU, `cuda/convention.py` says what takes the place of `run`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

PLAN_SYMBOL = "tenjit_plan"
RUN_SYMBOL = "tenjit_run"
#: `parallel(pool, task, arguments, count, threads)` runs `task(arguments, n, thread)` for each n.
PARALLEL_SYMBOL = "tenjit_parallel"
#: `dismiss(pool)` ends the workers for good, unless a job is under way.
DISMISS_SYMBOL = "tenjit_dismiss"
#: The pool's state: this many bytes, zero but for the address of `parallel` in the first eight.
#: The child of a fork must make it so again.
POOL_BYTES = 1 << 16
MAX_THREADS = 256
ALIGNMENT = 64
#: The arena is too small. `run` must start again, with at least the room that the frame now says.
SHORT_OF_ROOM = -(1 << 30)
#: A signal has stopped `run`; see `signals.py`.
INTERRUPTED = SHORT_OF_ROOM - 1
#: A launch's clock: when it last started, and its nanoseconds and runs in all.
CLOCK_WORDS = 3


class Frame(IntEnum):
    """The first words of a frame. Then come the symbols, then the addresses of the inputs and
    outputs (`run`) or the sizes of each output, and the work of each launch (`plan`)."""

    POOL = 0
    THREADS = 1
    WEIGHTS = 2
    #: The arena's address, and its size, which `plan` writes. `run` leaves how much it has used.
    ARENA = 3
    ROOM = 4
    #: 0, or the address of a clock for each launch and one more.
    CLOCKS = 5
    #: The status of `run`. For an index check, also the index and the axis's size.
    FAULT = 6
    FAULT_INDEX = 7
    FAULT_EXTENT = 8
    #: 0, or `signals.TABLE`; and when to look for signals next.
    SIGNALS = 9
    NEXT_POLL = 10
    #: How many undo logs are written. Once `run` is over, it is 0 unless that has succeeded.
    LOGGED = 11
    SYMBOLS = 12


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size is an integer, a symbol's name, or a formula of symbols."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Kernel:
    """One launch: the function that it calls, and the source ops fused into it."""

    name: str
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Artifact:
    #: "cpu" or "cuda".
    device: str
    code: bytes
    #: The thread pool and `replay`, or what calls the CUDA driver. A process loads it only once.
    runtime_code: bytes
    #: The CPU features that `code` needs.
    features: frozenset[str]
    #: One aligned block of bytes; the code knows where in it each weight is.
    weights: np.ndarray[Any, Any]
    symbols: tuple[str, ...]
    late_symbols: tuple[str, ...]
    late_outputs: tuple[int, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: The pairs of an output and an input that may be one buffer.
    in_place: tuple[tuple[int, int], ...]
    kernels: tuple[Kernel, ...]
    #: What to say when each condition on the symbols fails.
    requirements: tuple[str, ...]
    #: The source op behind each index check.
    index_checks: tuple[str, ...]
    #: Gives the text of each stage of the compilation.
    stages: Mapping[str, Callable[[], str]]
