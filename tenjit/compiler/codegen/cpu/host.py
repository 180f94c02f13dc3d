"""The host program for a CPU: `run` hands every kernel's tasks to the thread pool."""

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu import kernel as abi
from tenjit.compiler.codegen.cpu.kernel import Kernel
from tenjit.compiler.codegen.cpu.schedules import SCHEDULES
from tenjit.compiler.codegen.host import Host, has_work, room_for
from tenjit.compiler.target import Target
from tenjit.dialect import Graph
from tenjit.dialect.groups import Group
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import RUN_SYMBOL, Frame

#: Below this, in operations plus four for each byte, waking other threads costs more than it saves.
PARALLEL_WORK = 400_000
_CLOCK_MONOTONIC = 1


class CpuHost(Host[Kernel]):
    schedules = SCHEDULES

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        super().__init__(graph)
        self.program.define(RUN_SYMBOL, [INT64], self._run, exported=True)

    def _new_kernel(self, name: str, group: Group) -> Kernel:
        return Kernel(name, group, self.program, self.target, self.symbols)

    def _scratch(self) -> tuple[Value, Value]:
        """The bytes that threads share, which come first, and those of each thread's own."""
        shared = room_for(kernel.shared_scratch for kernel in self.work)
        return shared, room_for(kernel.own_scratch for kernel in self.work)

    def _scratch_bytes(self, frame: Pointer) -> Value:
        shared, own = self._scratch()
        return shared + own * frame[Frame.THREADS]

    def _run(self, frame: Pointer) -> Value:
        address, scratch = self._memory(frame)
        shared, own = self._scratch()
        most = max((len(g.inputs) + len(g.results) for g, _ in self.launches), default=0)
        arguments = b.stack(INT64, abi.BUFFERS + most)
        arguments[abi.FRAME], arguments[abi.SCRATCH_STRIDE] = frame.address, own
        arguments[abi.SHARED_SCRATCH], arguments[abi.OWN_SCRATCH] = scratch, scratch + shared
        launch = self.program.define("launch", [INT64, b.BYTE, None, None], _launch)
        for group, kernel, first_check in self._each_launch(frame):
            for place, tensor in enumerate([*group.inputs, *group.results], abi.BUFFERS):
                arguments[place] = address(tensor)
            if first_check is not None:
                arguments[abi.FIRST_CHECK] = first_check
            operations, traffic = self.work[kernel]
            for phase in kernel.phases:
                count = phase.count * has_work(group)
                launch(arguments, phase.function.pointer, count, operations + 4 * traffic)
        return frame[Frame.FAULT]

    def _tick(self, frame: Pointer, clock: Pointer) -> None:
        self.program.libc("clock_gettime", b.constant(_CLOCK_MONOTONIC, INT32), clock)


def _launch(arguments: Pointer, task: Pointer, count: Value, work: Value) -> None:
    frame = Pointer.at(arguments[abi.FRAME], INT64)
    threads = b.smaller(frame[Frame.THREADS], count)
    parallel = (threads > 1) & (work >= PARALLEL_WORK)
    with b.when(parallel):
        pool = Pointer.at(frame[Frame.POOL], INT64)
        b.call_pointer(Pointer.at(pool[0], b.BYTE), pool, task, arguments, count, threads)
    with b.when(~parallel), b.loop(0, b.variable(count)) as turn:
        b.call_pointer(task, arguments, turn.index, 0)
