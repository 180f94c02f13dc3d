"""The host program for a CPU, in which a launch hands a kernel's tasks to the thread pool."""

from collections.abc import Iterable, Sequence
from functools import cache

from tenjit.codegen import builder as b
from tenjit.codegen import native
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import SCHEDULES
from tenjit.codegen.cpu import kernel as abi
from tenjit.codegen.cpu.kernel import CpuKernel
from tenjit.codegen.cpu.scatter import undo_log
from tenjit.codegen.host import Address, Host, KernelCall
from tenjit.codegen.host.run import RunBuilder, is_interrupted, poll
from tenjit.codegen.host.thread_pool import PoolBuilder
from tenjit.codegen.sizes import buffer_bytes
from tenjit.dialect import Graph, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import Group
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import RUN_SYMBOL, Artifact, Frame
from tenjit.target import Target, baseline

#: Below this much work (FLOPs, plus 4 for each byte), waking threads costs more than it saves.
PARALLEL_WORK = 400_000
_CLOCK_MONOTONIC = 1


def generate(graph: Graph, target: Target, imported: str) -> Artifact:
    """Compile a fused graph to an artifact. `imported` is the IR before the passes, for display."""
    return finish(CpuHost(graph, target), imported)


def finish(host: "CpuHost", imported: str) -> Artifact:
    target = host.target
    fused, lowered = str(host.graph), host.program.module.operation.get_asm(assume_verified=True)
    llvm_ir = native.to_llvm_ir(host.program)
    stages = {
        "imported": lambda: imported,
        "fused": lambda: fused,
        "lowered": lambda: lowered,
        "llvm": lambda: llvm_ir,
        "asm": lambda: native.to_assembly(llvm_ir, target),
    }
    code = native.to_object(llvm_ir, target)
    return host.artifact("cpu", target, code, _runtime_code(baseline(target)), stages)


class CpuHost(Host[CpuKernel]):
    schedules = SCHEDULES
    schedule_undo_log = staticmethod(undo_log)

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        super().__init__(graph)
        self.program.define(RUN_SYMBOL, [INT64], self._run, exported=True)

    def _new_kernel(self, name: str, group: Group) -> CpuKernel:
        return CpuKernel(name, group, self.program, self.target, self.symbols, self.weights.size)

    def _run(self, frame: Pointer) -> Value:
        flow = RunBuilder(self, frame)
        flow.run()
        status = frame[Frame.FAULT]
        if self.logs:
            with b.when(status.ne(0)):
                frame[Frame.FAULT] = 0
                flow.undo()
                frame[Frame.FAULT] = status
        return status

    def _scratch(self, launches: Sequence[KernelCall[CpuKernel]]) -> tuple[Value, Value]:
        """The bytes of scratch that threads share, which come first, and those of each thread."""
        shared = buffer_bytes(launch.kernel.shared_scratch for launch in launches)
        return shared, buffer_bytes(launch.kernel.own_scratch for launch in launches)

    def scratch_bytes(self, frame: Pointer, launches: Sequence[KernelCall[CpuKernel]]) -> Value:
        shared, own = self._scratch(launches)
        return shared + own * frame[Frame.THREADS]

    def launch(
        self,
        frame: Pointer,
        launches: Sequence[KernelCall[CpuKernel]],
        to_emit: Iterable[KernelCall[CpuKernel]],
        address: Address,
        scratch: Value,
    ) -> None:
        shared, own = self._scratch(launches)
        most = max(len(x.group.inputs) + len(x.group.results) for x in launches)
        arguments = b.stack_array(INT64, abi.BUFFERS + most)
        arguments[abi.FRAME], arguments[abi.SCRATCH_STRIDE] = frame.address, own
        arguments[abi.SHARED_SCRATCH], arguments[abi.OWN_SCRATCH] = scratch, scratch + shared
        start = self.program.shared("launch", [INT64, b.BYTE, None, None], self._start)
        for launch in to_emit:
            buffers = [*launch.group.inputs, *launch.group.results]
            for place, tensor in enumerate(buffers, abi.BUFFERS):
                arguments[place] = address(tensor)
            if launch.first_check is not None:
                arguments[abi.FIRST_CHECK] = launch.first_check
            for step, phase in enumerate(launch.kernel.phases):
                count = launch.tasks(step, phase.count, address)
                start(arguments, phase.function.pointer, count, self._cost(launch.kernel))

    def _cost(self, kernel: CpuKernel) -> Dim:
        operations, traffic = self.work[kernel]
        return operations + 4 * traffic

    def _start(self, arguments: Pointer, task: Pointer, count: Value, work: Value) -> None:
        """The body of `launch`: run `count` tasks, on the pool if their `work` is worth it."""
        frame, is_long = Pointer.at(arguments[abi.FRAME], INT64), work >= PARALLEL_WORK
        # Polling would add a quarter to the time that a tiny model takes to compile.
        if not all(dims.is_nonnegative(PARALLEL_WORK - self._cost(x)) for x in self.work):
            polling = self.program.define("polling", [INT64, None, None], self._polling).pointer
            arguments[abi.TASK] = task.address
            task = Pointer.at(b.select(is_long, polling.address, task.address), b.BYTE)
        count = b.select(is_interrupted(frame), 0, count)
        threads = b.smaller(frame[Frame.THREADS], count)
        parallel = (threads > 1) & is_long
        with b.when(parallel):
            pool = Pointer.at(frame[Frame.POOL], INT64)
            b.call_pointer(Pointer.at(pool[0], b.BYTE), pool, task, arguments, count, threads)
        with b.when(~parallel), b.loop(0, b.variable(count)) as iteration:
            b.call_pointer(task, arguments, iteration.index, 0)

    def _polling(self, arguments: Pointer, number: Value, thread: Value) -> None:
        """Wraps each task of a long launch, so that the calling thread polls for signals first."""
        frame = Pointer.at(arguments[abi.FRAME], INT64)
        with b.when(thread.eq(0)):
            poll(self.program, frame)
        with b.when(~is_interrupted(frame)):
            b.call_pointer(Pointer.at(arguments[abi.TASK], b.BYTE), arguments, number, thread)

    def is_launching(self, frame: Pointer) -> Value:
        return ~is_interrupted(frame)

    def read(self, frame: Pointer, destination: Pointer, source: Value, size: int) -> None:
        self.program.libc("memcpy", destination, source, size, returns=INT64)

    def tick(self, frame: Pointer, clock: Pointer) -> None:
        time = b.stack_array(INT64, 2)
        self.program.libc("clock_gettime", b.constant(_CLOCK_MONOTONIC, INT32), time)
        clock[0] = time[0] * 10**9 + time[1]


@cache
def _runtime_code(target: Target) -> bytes:
    """The object code that is the same for every model."""
    return native.to_object(native.to_llvm_ir(PoolBuilder(target).program), target)
