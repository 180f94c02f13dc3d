"""What compiling gives: object code, packed weights and a signature.

The object code has two entry points. Both take a *frame*, an array of int64 that `Frame` lays out.

    plan(frame) -> status    From the symbols, works out the outputs' sizes and the arena's.
    run(frame) -> status     Launches every kernel.

A status is 0, or 1 + the number of the requirement (`plan`) or index check (`run`) that failed.
`run` gives the status of a requirement negated, `ARENA_TOO_SMALL` or `INTERRUPTED`. If it fails,
it first puts back what it has overwritten of inputs that are updated in place.

A *late* symbol gets its value in `run`, and starts as 0. An output whose shape has one is late too:
`run` leaves it in the arena and puts its address in the frame, and `plan` then tells its shape.
For a GPU, `cuda/convention.py` says what takes the place of `run`.

How a CUDA artifact is called. Its `plan` is the CPU's, with the arena on the GPU.

The caller owns two kinds of state, both arrays of int64 that start as zeros: a *device* for each
GPU that the model runs on, and a *queue* for each call that may be under way at one time.

    describe(device)                 In the model's code. Says what the model needs.
    attach(queue) -> status          The first queue of a device loads the module and the weights.
    call(queue, frame) -> status     Runs the model.
    deliver(queue, destination, on_gpu, source, bytes) -> status
                                     Copies a late output from the arena, where the call left it.
    detach(queue)                    The last queue of a device frees them.

A status is an `abi.Status`, with a message in the queue. A bad index leaves it 0, and sets the
frame's fault. The frame of a call is the CPU's without the arena's address, followed by the
bytes of each tensor (0 for a late output), and then by whether each is on the GPU.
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
ARENA_TOO_SMALL = -(1 << 30)
#: A signal has stopped `run`; see `signals.py`.
INTERRUPTED = ARENA_TOO_SMALL - 1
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
    ARENA_BYTES = 4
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
    data_dependent_symbols: tuple[str, ...]
    data_dependent_outputs: tuple[int, ...]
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


DESCRIBE_SYMBOL = "tenjit_describe"
ATTACH_SYMBOL = "tenjit_attach"
CALL_SYMBOL = "tenjit_call"
DELIVER_SYMBOL = "tenjit_deliver"
DETACH_SYMBOL = "tenjit_detach"
#: What the model's code finds in the words of its frame that only a CPU needs: the queue, and the
#: address on the GPU where kernels report a bad index.
QUEUE, FAULT_RECORD = Frame.POOL, Frame.THREADS

MESSAGE_BYTES = 512


class Device(IntEnum):
    #: From the caller: which GPU, and where the weights are on the host.
    ORDINAL = 0
    HOST_WEIGHTS = 1
    #: From `describe`. Each function has a name, ended by a zero, and its bytes of shared memory.
    PTX = 2
    CAPABILITY = 3
    WEIGHT_BYTES = 4
    NAMES = 5
    SHARED_BYTES = 6
    FUNCTION_COUNT = 7
    #: Whether the launches follow from the frame alone, and are enough to be worth a graph.
    REPLAYS = 8
    LOG_COUNT = 9
    SYMBOL_COUNT = 10
    INPUT_COUNT = 11
    TENSOR_COUNT = 12
    CHECKS_INDICES = 13
    #: `run(frame)` launches every kernel, for a frame of addresses on the GPU. After a failure,
    #: `undo(frame)` launches those that restore what was updated in place.
    RUN = 14
    UNDO = 15
    #: The rest is the runtime's own.
    QUEUES = 16
    HANDLE = 17
    CONTEXT = 18
    MODULE = 19
    FUNCTIONS = 20
    WEIGHTS = 21
    PROCESS = 22
    MUTEX = 24
    DRIVER = 32
    SIZE = 96


class Queue(IntEnum):
    #: From the caller: its device, and for each call the stream, or 0 for the queue's own.
    DEVICE = 0
    STREAM = 1
    #: Whether a call that could return before the GPU has finished must wait for it all the same.
    WAIT = 2
    #: For the model's code: `launch(queue, function, blocks, threads, shared_bytes, parameters)`,
    #: `read(queue, destination, source, bytes)`, `tick(queue, clock)` and
    #: `settle(queue, clocks, count)`.
    LAUNCH = 3
    READ = 4
    TICK = 5
    SETTLE = 6
    #: The rest is the runtime's own.
    STATUS = 7
    ATTACHED = 8
    OWN_STREAM = 9
    TARGET_STREAM = 10
    DONE = 11
    PENDING = 12
    ARENA = 13
    ARENA_BYTES = 14
    FRAMES = 15
    OLDEST = 16
    SMALL_CALLS = 17
    MESSAGE = 18
    SIZE = MESSAGE + MESSAGE_BYTES // 8
