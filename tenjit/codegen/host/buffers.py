"""Where each tensor lies while `run` runs: in the caller's memory, in the arena or in variables.

`plan-memory` has given each intermediate tensor a *slot*. `run` cuts the slots from the arena as
each segment needs them, and a slot that a later iteration outgrows is cut again, twice as large. In
a program of one segment, `plan` has measured the arena exactly. Any other may run out of it. A CPU
then goes on in *overflow blocks* from the heap, and the next call gets a larger arena. On a GPU the
call stops, and the caller starts it again.

In a CPU's program with loops, the slot of small tensors is a local variable, which LLVM keeps in
registers. A kernel that is launched gets a copy of it on the stack, its *spill*.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.elementwise import storage_dtype
from tenjit.codegen.host import Host, KernelCall
from tenjit.codegen.sizes import buffer_bytes
from tenjit.dialect import Tensor, dims
from tenjit.dialect.groups import NO_SLOT, buffer_of, forwarded_operands
from tenjit.dialect.module import Segment, all_segments, blocks_of
from tenjit.dialect.slots import swaps
from tenjit.dialect.types import INT64
from tenjit.runtime.artifact import ALIGNMENT, ARENA_TOO_SMALL, Frame


@dataclass
class _OpenLoop:
    """A loop that is being emitted, in front of which the addresses that it keeps are loaded."""

    depth: int
    moving_slots: set[int]
    addresses: dict[Hashable, Value] = field(default_factory=dict)


class Buffers:
    """Emits the code that allocates and finds the buffers, into the function being built."""

    def __init__(
        self, host: Host[Any], frame: Pointer, shared: Mapping[Tensor, Value] | None = None
    ) -> None:
        """A thread of a parallel loop is given the addresses of the tensors that are `shared`."""
        self.host, self.frame, graph = host, frame, host.graph
        first = Frame.SYMBOLS + len(host.symbols)
        #: The word of the frame that holds the address of each input and output.
        self._io_words = list(enumerate([*graph.inputs, *map(buffer_of, graph.outputs)], first))
        self._callers = {
            self._home(tensor): word
            for word, tensor in self._io_words
            if tensor not in host.slot_of or host.slot_of[tensor] in (NO_SLOT, *host.output_slots)
        }
        self._scratch_slot = max(host.slot_of.values(), default=NO_SLOT) + 1
        #: The allocator's state: the bytes taken, then the address and capacity of each slot.
        self._table = b.stack_array(INT64, words := 2 * self._scratch_slot + 3)
        host.program.libc("memset", self._table, 0, 8 * words, returns=INT64)
        self._variables = {slot: _variable(t) for slot, t in host.local_slots.items()}
        self._spills: dict[Hashable, Pointer] = {}
        self._loops: list[_OpenLoop] = []
        self._shared = {self._home(tensor): address for tensor, address in (shared or {}).items()}
        for tensor, address in (shared or {}).items():
            if variable := self.variable(tensor):
                _copy(Pointer.at(address, variable.dtype), variable, tensor)

    # Addresses

    def _home(self, tensor: Tensor) -> Hashable:
        """The tensor's slot, or the tensor itself if it has none."""
        slot = self.host.slot_of.get(tensor, NO_SLOT)
        return tensor if slot == NO_SLOT else slot

    def _entry(self, slot: int) -> Pointer:
        return self._table + (1 + 2 * slot)

    @property
    def scratch(self) -> Value:
        return self._entry(self._scratch_slot)[0]

    def variable(self, tensor: Tensor) -> Pointer | None:
        return self._variables.get(self._home(tensor))  # type: ignore[call-overload]

    def pointers(self, tensors: Sequence[Tensor]) -> dict[Tensor, Pointer]:
        """The buffers for an inline kernel. Tensors that share a buffer get the same object."""
        by_home = {self._home(tensor): tensor for tensor in tensors}
        found = {
            home: self.variable(t) or Pointer.at(self.address(t), storage_dtype(t.dtype))
            for home, t in by_home.items()
        }
        return {
            t: p if (p := found[self._home(t)]).dtype == (d := storage_dtype(t.dtype)) else p.to(d)
            for t in tensors
        }

    def address(self, tensor: Tensor) -> Value:
        """The address for a launch. That of a variable is its spill's."""
        home = self._home(tensor)
        if home in self._variables:
            return self._spill(tensor).address
        for loop in self._loops:
            if home not in loop.moving_slots:
                if home not in loop.addresses:
                    with b.hoisted(loop.depth):
                        loop.addresses[home] = self._load_address(home)
                return loop.addresses[home]
        return self._load_address(home)

    def _load_address(self, home: Any) -> Value:
        if home in self._shared:
            return self._shared[home]
        if home in self._callers:
            return self.frame[self._callers[home]]
        if isinstance(home, int):
            return self._entry(home)[0]
        return self.frame[Frame.WEIGHTS] + self.host.weights.offsets[home]

    @contextmanager
    def in_loop(self, loop: ir.Operation) -> Iterator[None]:
        """Emit `loop` inside this, so that it loads each address that stays the same only once."""
        inside = [segment for block in blocks_of(loop) for segment in all_segments(block)]
        moving = self.swapped_in(inside)
        for segment in inside:
            moving.update(self.host.arena_sizes(self.host.segments[segment.end]))
        self._loops.append(_OpenLoop(b.depth(), moving))
        yield
        self._loops.pop()

    # Variables

    def _spill(self, tensor: Tensor) -> Pointer:
        if (home := self._home(tensor)) not in self._spills:
            self._spills[home] = _variable(tensor)
        return self._spills[home]

    def spill(self, tensors: Sequence[Tensor], reload: bool = False) -> None:
        """Copy those of `tensors` that are variables to their spills, or else back."""
        for tensor in tensors:
            if variable := self.variable(tensor):
                spill = self._spill(tensor)
                _copy(spill, variable, tensor) if reload else _copy(variable, spill, tensor)

    # Control flow

    def _swaps(self, terminator: ir.Operation) -> list[tuple[int, int]]:
        yielded = map(buffer_of, forwarded_operands(self.host.graph, terminator))
        targets = list(terminator.parent.attributes["tj.slots"])
        return swaps([self.host.slot_of[tensor] for tensor in yielded], targets)

    def swapped_in(self, segments: Iterable[Segment]) -> set[int]:
        ends = (segment.end for segment in segments if segment.end.name == "scf.yield")
        return {slot for end in ends for pair in self._swaps(end) for slot in pair}

    def hand_over(self, terminator: ir.Operation) -> None:
        """Bring the buffers that a block yields into the slots of its branch or loop."""
        for pair in self._swaps(terminator):
            if small := self.host.local_slots.get(pair[0]):
                (one, other), count = map(self._variables.__getitem__, pair), small.size
            else:
                (one, other), count = map(self._entry, pair), 2
            for number in range(dims.estimate(count)):
                one[number], other[number] = other[number], one[number]

    # The arena

    def reserve(self, launches: Sequence[KernelCall[Any]], on_growth: Callable[[], None]) -> None:
        """Grow the slots that `launches` write. `on_growth` follows that, which may fail."""
        host, frame = self.host, self.frame
        if host.logs:
            self._table[0] = b.number(host.log_bytes)
        least = [1] if self._loops else []  # Then a slot that is large enough has an address.
        wanted = host.arena_sizes(launches).items()
        sizes = {slot: buffer_bytes([*each, *least]) for slot, each in wanted}
        if not self._loops or any(host.has_scratch(launch.kernel) for launch in launches):
            sizes[self._scratch_slot] = host.scratch_bytes(frame, launches)
        for slot, size in sizes.items():
            entry = self._entry(slot)
            with b.when(size > entry[1]) if self._loops else nullcontext():
                host.program.call("reserve", self._grow, frame, self._table, entry, size)
                on_growth()

    def _grow(self, frame: Pointer, taken: Pointer, slot: Pointer, size: Value) -> None:
        """Make a slot hold `size` bytes. A slot that grows at least doubles, to bound the waste."""
        b.mark_cold()
        with b.when((size > slot[1]) | slot[0].eq(0)):
            slot[0], slot[1] = frame[Frame.ARENA] + taken[0], b.larger(size, 2 * slot[1])
            taken[0] += slot[1]
            with b.when((taken[0] > frame[Frame.ARENA_BYTES]) & frame[Frame.FAULT].eq(0)):
                block = b.number(0)
                if self.host.overflows:
                    size = slot[1] + ALIGNMENT  # It starts with the address of the block before.
                    block = self.host.program.libc("aligned_alloc", ALIGNMENT, size, returns=INT64)
                    with b.when(block.ne(0)):
                        Pointer.at(block, INT64)[0] = frame[Frame.OVERFLOW]
                        frame[Frame.OVERFLOW], slot[0] = block, block + ALIGNMENT
                with b.when(block.eq(0)):
                    frame[Frame.FAULT] = ARENA_TOO_SMALL

    @property
    def taken(self) -> Value:
        """How many bytes of the arena have been used, or would have been."""
        return self._table[0]

    def count_as_taken(self, size: Value) -> None:
        self._table[0] += size

    def finish(self) -> None:
        """Tell the caller how much was used, and where the outputs are that it did not allocate."""
        frame, failed = self.frame, self.frame[Frame.FAULT].ne(0)
        frame[Frame.ARENA_BYTES] = self.taken
        kept = [(word, t) for word, t in self._io_words if self._home(t) not in self._callers]
        for word, tensor in kept:
            with b.when(~failed):
                frame[word] = self.address(tensor)
        if self.host.overflows:
            with b.when(failed) if kept else nullcontext():
                self.free_overflow()

    def free_overflow(self) -> None:
        with b.loop_while(lambda: self.frame[Frame.OVERFLOW].ne(0)):
            block = self.frame[Frame.OVERFLOW]
            self.frame[Frame.OVERFLOW] = Pointer.at(block, INT64)[0]
            self.host.program.libc("free", block)


def _copy(source: Pointer, destination: Pointer, tensor: Tensor) -> None:
    for number in range(dims.estimate(tensor.size)):
        destination[number] = source[number]


def _variable(tensor: Tensor) -> Pointer:
    return b.stack_array(storage_dtype(tensor.dtype), max(dims.estimate(tensor.size), 1))
