"""The executable for a GPU. artifact.py describes the entry points that it calls."""

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

from tenjit.runtime import abi
from tenjit.runtime.artifact import (
    ATTACH_SYMBOL,
    CALL_SYMBOL,
    DELIVER_SYMBOL,
    DESCRIBE_SYMBOL,
    DETACH_SYMBOL,
    Artifact,
    Device,
    Frame,
    Queue,
)
from tenjit.runtime.cuda_driver import primary_context
from tenjit.runtime.cuda_tensors import Placement, TensorRef
from tenjit.runtime.linked import (
    ENTRY,
    LOGGED,
    Commit,
    LinkedExecutable,
    LoadedObject,
    RunResult,
    Shape,
    State,
    load_object,
)
from tenjit.runtime.memory import Usage, address, keep_forever, take

_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_DELIVER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 4)


class CudaExecutable(LinkedExecutable):
    """Runs an artifact on a GPU. Nothing needs the CUDA driver before the first call."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        """`threads` is ignored."""
        super().__init__(artifact, DESCRIBE_SYMBOL)
        #: For each GPU: the model's `Device` there, and the queues that no call is using.
        self._gpus: dict[int, tuple[Any, list[_Queue]]] = {}
        self._usage = Usage()

    def _run(self, given: Sequence[Any], clocks: int, state: State, commit: Commit) -> RunResult:
        placement = Placement(self.inputs, given, kept=state.values())
        plan = self.plan(placement.shapes)
        device, idle = self._gpus.get(placement.gpu) or self._add_gpu(placement.gpu)
        queue = take(idle, 0) or _Queue(_link_runtime(self.artifact.runtime_code), device)

        def new_output(number: int, shape: Shape) -> TensorRef:
            if (number, state.get(number)) in self._in_place:
                return placement.inputs[state[number]]
            return placement.new_output(self.outputs[number], shape, kept=number in state)

        def copy_out(number: int, shape: Shape, source: int) -> None:
            queue.deliver(output := new_output(number, shape), source)
            results[number] = output.owner

        try:
            outputs = list(itertools.starmap(new_output, enumerate(plan.output_shapes)))
            results = [output.owner for output in outputs]
            tensors = placement.inputs + outputs
            words = self._frame_header(plan, clocks)
            words += [tensor.address for tensor in tensors]
            words += [tensor.nbytes for tensor in tensors]
            words += [tensor.on_gpu for tensor in tensors]
            frame = (ctypes.c_int64 * len(words))(*words)
            try:
                self._launch(queue, frame, placement)
            finally:
                if frame[LOGGED]:
                    commit(results)
            return results, self._finish(frame, plan, copy_out)
        finally:
            idle.append(queue)

    def _launch(self, queue: "_Queue", frame: Any, placement: Placement) -> None:
        """Call until the arena is large enough. The queue allocates what the frame asks for."""
        held = frame[Frame.ARENA_BYTES]
        queue.call(frame, placement)
        while self._must_retry(frame):
            held = frame[Frame.ARENA_BYTES]
            queue.call(frame, placement)
            self.grown_arena_bytes = held
        if self.grown_arena_bytes and self._usage.has_shrunk(held, frame[Frame.ARENA_BYTES]):
            self.grown_arena_bytes = 0

    def _add_gpu(self, gpu: int) -> tuple[Any, list["_Queue"]]:
        device = (ctypes.c_int64 * Device.SIZE)()
        device[Device.ORDINAL], device[Device.HOST_WEIGHTS] = gpu, address(self.artifact.weights)
        self._entry(device)
        return self._gpus.setdefault(gpu, (device, []))


@cache
def _link_runtime(code: bytes) -> LoadedObject:
    """Link an artifact's `runtime_code`, which a process does only once."""
    library = load_object(code, [ATTACH_SYMBOL, CALL_SYMBOL, DELIVER_SYMBOL, DETACH_SYMBOL])
    keep_forever(library)
    return library


class _Queue:
    """A `Queue`: a stream, an arena and CUDA graphs, which serve one call at a time."""

    def __init__(self, runtime: LoadedObject, device: "ctypes.Array[ctypes.c_int64]") -> None:
        self._call, self._deliver = _CALL(runtime[CALL_SYMBOL]), _DELIVER(runtime[DELIVER_SYMBOL])
        self._words = words = (ctypes.c_int64 * Queue.SIZE)(ctypes.addressof(device))
        words.device = device  # type: ignore[attr-defined]  # It must outlive the queue.
        self._check(ENTRY(runtime[ATTACH_SYMBOL])(words))
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, ENTRY(runtime[DETACH_SYMBOL]), words).atexit = False
        primary_context(device[Device.ORDINAL])

    def call(self, frame: Any, placement: Placement) -> None:
        self._words[Queue.STREAM], self._words[Queue.WAIT] = placement.stream, placement.must_wait
        self._check(self._call(self._words, frame))

    def deliver(self, to: TensorRef, source: int) -> None:
        self._check(self._deliver(self._words, to.address, to.on_gpu, source, to.nbytes))

    def _check(self, status: int) -> None:
        if status:
            message = ctypes.string_at(ctypes.addressof(self._words) + 8 * Queue.MESSAGE)
            raise abi.error(status, message)
