"""An executable whose CUDA artifact is linked into this process."""

import ctypes
import itertools
import weakref
from collections.abc import Mapping, Sequence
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
from tenjit.runtime.cuda_tensors import Buffer, Placement
from tenjit.runtime.linked import (
    ENTRY,
    LOGGED,
    NO_STATE,
    Commit,
    LinkedExecutable,
    Plan,
    load_object,
)
from tenjit.runtime.memory import address, keep_forever, take

_CALL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_DELIVER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 4)


class _Runtime:
    def __init__(self, code: bytes) -> None:
        library = load_object(code, [ATTACH_SYMBOL, CALL_SYMBOL, DELIVER_SYMBOL, DETACH_SYMBOL])
        keep_forever(library)
        self.attach, self.detach = ENTRY(library[ATTACH_SYMBOL]), ENTRY(library[DETACH_SYMBOL])
        self.call, self.deliver = _CALL(library[CALL_SYMBOL]), _DELIVER(library[DELIVER_SYMBOL])


_runtime = cache(_Runtime)


class _Queue:
    """A stream, an arena and graphs, for one call at a time."""

    def __init__(self, runtime: _Runtime, device: "ctypes.Array[ctypes.c_int64]") -> None:
        self._runtime = runtime
        self._words = words = (ctypes.c_int64 * Queue.SIZE)(ctypes.addressof(device))
        self._check(runtime.attach(words))
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, _detach, runtime, words, device).atexit = False

    def call(self, frame: Any, placement: Placement) -> None:
        self._words[Queue.STREAM], self._words[Queue.WAIT] = placement.stream, placement.must_wait
        self._check(self._runtime.call(self._words, frame))

    def deliver(self, to: Buffer, source: int) -> None:
        self._check(self._runtime.deliver(self._words, to.address, to.on_gpu, source, to.nbytes))

    def _check(self, status: int) -> None:
        if status:
            message = ctypes.string_at(ctypes.addressof(self._words) + 8 * Queue.MESSAGE)
            raise abi.error(status, message)


def _detach(runtime: _Runtime, queue: Any, device: Any) -> None:
    """`device` is an argument so that it lives until now."""
    runtime.detach(queue)


class CudaExecutable(LinkedExecutable):
    """The driver is first needed by the first call."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, DESCRIBE_SYMBOL)
        #: For each GPU: the model's state there, and the queues that no call is using.
        self._gpus: dict[int, tuple[Any, list[_Queue]]] = {}

    def _run(
        self,
        given: Sequence[Any],
        clocks: int = 0,
        state: Mapping[int, int] = NO_STATE,
        commit: Commit = id,
    ) -> tuple[list[Any], Plan]:
        placement = Placement(self.inputs, given, kept=state.values())
        plan = self.plan(placement.shapes)
        device, idle = self._gpus.get(placement.gpu) or self._add_gpu(placement.gpu)
        queue = take(idle, 0) or _Queue(_runtime(self.artifact.runtime_code), device)

        def new_output(number: int, shape: tuple[int, ...]) -> Buffer:
            if (number, state.get(number)) in self._in_place:
                return placement.inputs[state[number]]
            return placement.new_output(self.outputs[number], shape, kept=number in state)

        try:
            outputs = list(itertools.starmap(new_output, enumerate(plan.output_shapes)))
            buffers = placement.inputs + outputs
            room = max(plan.arena_bytes, self._room)
            words = self._header(0, room, clocks) + plan.symbols
            words += [buffer.address for buffer in buffers]
            words += [buffer.nbytes for buffer in buffers]
            words += [buffer.on_gpu for buffer in buffers]
            frame = (ctypes.c_int64 * len(words))(*words)
            owners = [output.owner for output in outputs]
            try:
                queue.call(frame, placement)
            finally:
                if frame[LOGGED]:
                    commit(owners)
            while self._must_retry(frame):
                room = frame[Frame.ARENA_BYTES]
                queue.call(frame, placement)
                self._room = room
            if self._room and self._usage.has_shrunk(room, frame[Frame.ARENA_BYTES]):
                self._room = 0
            if self.artifact.data_dependent_symbols:
                plan = self._plan_for(self._symbols_in(frame))
                for number, shape, source in self._late_outputs(frame, plan):
                    queue.deliver(output := new_output(number, shape), source)
                    owners[number] = output.owner
        finally:
            idle.append(queue)
        return owners, plan

    def _add_gpu(self, gpu: int) -> tuple[Any, list[_Queue]]:
        device = (ctypes.c_int64 * Device.SIZE)()
        device[Device.ORDINAL], device[Device.HOST_WEIGHTS] = gpu, address(self.artifact.weights)
        self._entry(device)
        return self._gpus.setdefault(gpu, (device, []))
