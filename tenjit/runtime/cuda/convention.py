"""How a CUDA artifact is called. Its `plan` is the CPU's, with the arena on the GPU.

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

from enum import IntEnum

from tenjit.runtime.artifact import Frame

DESCRIBE_SYMBOL = "tenjit_describe"
ATTACH_SYMBOL = "tenjit_attach"
CALL_SYMBOL = "tenjit_call"
DELIVER_SYMBOL = "tenjit_deliver"
DETACH_SYMBOL = "tenjit_detach"
#: What the model's code finds in the words of its frame that only a CPU needs: the queue, and the
#: address on the GPU where kernels report a bad index.
QUEUE, FAULT_RECORD = Frame.POOL, Frame.THREADS

DRIVER_LIBRARY = "libcuda.so.1"
#: As `cuDriverGetVersion` spells 11.8.
OLDEST_DRIVER = 11080
#: The attributes of a device that make up its compute capability.
MAJOR, MINOR = 75, 76
#: The handle of the default stream, to the driver and to both protocols of exchange.
LEGACY_STREAM = 1
MESSAGE_BYTES = 512


class Code(IntEnum):
    """The driver's results that have a message of their own."""

    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    UNSUPPORTED_PTX_VERSION = 222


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
