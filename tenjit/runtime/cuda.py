"""The executable for a GPU. artifact.py describes the entry points that it calls."""

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from functools import cache
from operator import call
from struct import Struct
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
from tenjit.runtime.cuda_tensors import Allocator, Placement, TensorRef, accessors_of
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
#: Plain integers index faster than an enum's members.
_ARENA_BYTES, _FAULT = int(Frame.ARENA_BYTES), int(Frame.FAULT)
_STREAM, _WAIT = int(Queue.STREAM), int(Queue.WAIT)


class CudaExecutable(LinkedExecutable):
    """Runs an artifact on a GPU. Nothing needs the CUDA driver before the first call."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        """`threads` is ignored."""
        super().__init__(artifact, DESCRIBE_SYMBOL)
        #: For each GPU: the model's `Device` there, and the queues that no call is using.
        self._gpus: dict[int, tuple[Any, list[_Queue]]] = {}
        self._usage = Usage()
        self._latest: _Recipe | None = None

    def _run(self, given: Sequence[Any], clocks: int, state: State, commit: Commit) -> RunResult:
        recipe = self._latest
        if recipe and recipe.fits(given, state):
            inputs, stream = given, recipe.stream()
            addresses = list(map(call, recipe.input_addresses, given))
        else:
            placement = Placement(self.inputs, given, kept=state.values())
            recipe = self._latest = _Recipe(self, placement, given, state)
            inputs, stream = [tensor.owner for tensor in placement.inputs], placement.stream
            addresses = [tensor.address for tensor in placement.inputs]
        device, idle = self._gpus.get(recipe.gpu) or self._add_gpu(recipe.gpu)
        queue = take(idle, 0) or _Queue(_link_runtime(self.artifact.runtime_code), device)
        try:
            results, frame = recipe.prepare(inputs, addresses)
            if clocks or self.grown_arena_bytes:
                header = self._frame_header(recipe.plan, clocks)
                frame[: len(header)] = array("q", header)
            try:
                self._launch(queue, frame, stream, recipe.must_wait)
            finally:
                if frame[LOGGED]:
                    commit(results)
            if not self.artifact.data_dependent_symbols:
                return results, recipe.plan

            def copy_out(number: int, shape: Shape, source: int) -> None:
                output = placement.allocator(self.outputs[number], shape, number in state).new_ref()
                queue.deliver(output, source)
                results[number] = output.owner

            return results, self._finish(frame, recipe.plan, copy_out)
        finally:
            idle.append(queue)

    def _launch(self, queue: "_Queue", frame: Any, stream: int, must_wait: bool) -> None:
        """Call until the arena is large enough. The queue allocates what the frame asks for."""
        held = frame[_ARENA_BYTES]
        queue.call(frame, stream, must_wait)
        while frame[_FAULT] and self._must_retry(frame):
            held = frame[_ARENA_BYTES]
            queue.call(frame, stream, must_wait)
            self.grown_arena_bytes = held
        if self.grown_arena_bytes and self._usage.has_shrunk(held, frame[_ARENA_BYTES]):
            self.grown_arena_bytes = 0

    def _add_gpu(self, gpu: int) -> tuple[Any, list["_Queue"]]:
        device = (ctypes.c_int64 * Device.SIZE)()
        device[Device.ORDINAL], device[Device.HOST_WEIGHTS] = gpu, address(self.artifact.weights)
        self._entry(device)
        return self._gpus.setdefault(gpu, (device, []))


class _Recipe:
    """All of a call but its tensors' addresses. The next call uses it again, if it `fits`."""

    def __init__(
        self, model: CudaExecutable, placement: Placement, given: Sequence[Any], state: State
    ) -> None:
        self.plan = plan = model.plan(placement.shapes)
        self.gpu, self.must_wait, self._state = placement.gpu, placement.must_wait, state
        self.stream = placement.stream_finder()

        self._allocators: list[Allocator] = []
        #: For each output, its place among the inputs followed by the new tensors.
        self._places: list[int] = []
        for number, (info, shape) in enumerate(zip(model.outputs, plan.output_shapes)):
            if (number, state.get(number)) in model._in_place:
                self._places.append(state[number])
            else:
                self._places.append(len(given) + len(self._allocators))
                self._allocators.append(placement.allocator(info, shape, kept=number in state))

        distinct: list[TensorRef | Allocator] = [*placement.inputs, *self._allocators]
        tensors = [*placement.inputs, *map(distinct.__getitem__, self._places)]
        words = model._frame_header(plan)
        words[_ARENA_BYTES] = plan.arena_bytes  # A grown arena may be freed later.
        self._write_addresses = Struct(f"{len(tensors)}q").pack_into
        self._addresses_at = 8 * len(words)
        words += [0] * len(tensors) + [x.nbytes for x in tensors] + [x.on_gpu for x in tensors]
        self._frame = array("q", words)

        # Only inputs that were used as they came say anything about the next ones.
        as_given = (x for x, tensor in zip(given, placement.inputs) if tensor.owner is x)
        accessors = list(filter(None, map(accessors_of, as_given)))
        repeats = len(accessors) == len(given) and not model.artifact.data_dependent_outputs
        self._types = list(map(type, given)) if repeats else None
        self._layout_getters = [each.layout for each in accessors] if repeats else []
        self._layouts = list(map(call, self._layout_getters, given))
        self.input_addresses = [each.address for each in accessors]

    def fits(self, given: Sequence[Any], state: State) -> bool:
        if state is not self._state or list(map(type, given)) != self._types:
            return False
        try:
            return list(map(call, self._layout_getters, given)) == self._layouts
        except RuntimeError:  # From a sparse tensor, which `Placement` refuses by name.
            return False

    def prepare(self, inputs: Sequence[Any], addresses: list[int]) -> tuple[list[Any], Any]:
        """Allocate the outputs, and return them with the frame. `addresses` are the inputs'."""
        tensors, every = [*inputs], addresses[:]
        for new, address_of, _, _, _ in self._allocators:
            tensors.append(tensor := new())
            every.append(address_of(tensor))
        results, frame = [], self._frame[:]
        for place in self._places:
            results.append(tensors[place])
            addresses.append(every[place])
        self._write_addresses(frame, self._addresses_at, *addresses)
        return results, frame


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

    def call(self, frame: Any, stream: int, must_wait: bool) -> None:
        words = self._words
        words[_STREAM], words[_WAIT] = stream, must_wait
        if status := self._call(words, frame.buffer_info()[0]):
            self._check(status)

    def deliver(self, to: TensorRef, source: int) -> None:
        self._check(self._deliver(self._words, to.address, to.on_gpu, source, to.nbytes))

    def _check(self, status: int) -> None:
        if status:
            message = ctypes.string_at(ctypes.addressof(self._words) + 8 * Queue.MESSAGE)
            raise abi.error(status, message)
