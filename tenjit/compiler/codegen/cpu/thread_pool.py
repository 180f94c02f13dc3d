"""The thread pool, as generated code, so that neither the JIT nor its users need a C compiler.

A job's tasks are dealt out as one contiguous range for each thread, which keeps a thread's data in
its own cache. Whoever finishes early takes tasks from the others' ranges. The caller works too,
and waits only for workers that have joined, so a worker that has lost its core holds nobody up.
"""

from enum import IntEnum

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.target import Target
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import MAX_THREADS, PARALLEL_SYMBOL, POOL_BYTES


class Pool(IntEnum):
    """The words of the pool's state. Those that different threads write lie in different lines."""

    #: The id of the process that is using the pool, or 0. A lock held before a fork is stale.
    LOCK = 1
    #: The process in which the workers were started, and how many there are.
    PROCESS = 2
    WORKERS = 3
    #: `job number << 32 | threads invited << 16 | workers inside`.
    STATE = 16
    TASK = 17
    ARGUMENTS = 18
    THREADS = 19
    SEATS = 32


class Seat(IntEnum):
    """The words of each thread's own state."""

    NEXT = 0
    END = 1
    ASLEEP = 8
    NUMBER = 9
    HANDLE = 10
    SEMAPHORE = 12
    SIZE = 24


assert (Pool.SEATS + MAX_THREADS * Seat.SIZE) * 8 <= POOL_BYTES

#: How often a worker looks for a job before it sleeps: a few hundred microseconds.
SPINS = 1 << 14
#: A thread that waits offers its core to others after every so many looks.
YIELD_EVERY = 1 << 9
_INVITED = 0xFFFF << 16


def _seat(pool: Pointer, number: Value) -> Pointer:
    return pool + (number * Seat.SIZE + Pool.SEATS)


class PoolBuilder:
    def __init__(self, target: Target) -> None:
        self.target, self.program = target, b.Program()
        define = self.program.define
        self.work = define("pool_work", [INT64, None], self._work)
        self.worker = define("pool_worker", [INT64], self._worker)
        define(PARALLEL_SYMBOL, [INT64, b.BYTE, INT64, None, None], self._parallel, exported=True)

    def _relax(self, spins: Value) -> None:
        if self.target.architecture == "x86_64":
            b.intrinsic("llvm.x86.sse2.pause")
        else:
            b.intrinsic("llvm.aarch64.hint", b.constant(1, INT32))
        with b.when((spins % YIELD_EVERY).eq(YIELD_EVERY - 1)):
            self.program.libc("sched_yield")

    def _work(self, pool: Pointer, me: Value) -> None:
        task, arguments = (
            Pointer.at(pool[Pool.TASK], b.BYTE),
            Pointer.at(pool[Pool.ARGUMENTS], INT64),
        )
        threads = pool[Pool.THREADS]
        with b.loop(0, b.variable(threads)) as other:
            seat = _seat(pool, (me + b.number(other.index)) % threads)
            claim, end = seat + Seat.NEXT, seat[Seat.END]
            with b.loop_while(lambda number: number < end, [claim.atomic("add", 1)]) as turn:
                b.call_pointer(task, arguments, turn.carry[0], me)
                turn.carry = [claim.atomic("add", 1)]

    def _worker(self, seat: Pointer) -> None:
        me = seat[Seat.NUMBER]
        pool = seat + -(me * Seat.SIZE + Pool.SEATS)
        state, asleep = pool + Pool.STATE, seat + Seat.ASLEEP
        done, spins = b.Cell(b.number(0)), b.Cell(b.number(0))

        def invited(word: Value) -> Value:
            return (word >> 32).ne(done.value) & (me < (word & _INVITED) >> 16)

        with b.loop_while(lambda: me.eq(me)):
            word = state.atomic_load()
            with b.when(invited(word)), b.when(state.compare_and_swap(word, word + 1)):
                self.work(pool, me)
                state.atomic("add", -1)
                done.value, spins.value = word >> 32, b.number(0)
            self._relax(spins.value)
            spins.value += 1
            with b.when(spins.value > SPINS):
                asleep.atomic("swap", 1)
                # A job may have come meanwhile. Whoever clears the flag owes the wake-up.
                missed = b.Cell(invited(state.atomic_load()))
                with b.when(missed.value):
                    missed.value = asleep.atomic("swap", 0).eq(1)
                with b.when(~missed.value):
                    self.program.libc("sem_wait", seat + Seat.SEMAPHORE)
                spins.value = b.number(0)

    def _parallel(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> None:
        process, lock = self.program.libc("getpid").astype(INT64), pool + Pool.LOCK
        holder = lock.atomic_load()
        ours = b.Cell(holder.ne(process))
        with b.when(ours.value):
            ours.value = lock.compare_and_swap(holder, process)
        with b.when(ours.value):
            self._hire(pool, process, threads)
            self._share_out(
                pool, task, arguments, count, b.smaller(threads, pool[Pool.WORKERS] + 1)
            )
            lock.atomic("swap", 0)
        # Another call has the workers, so the cores are busy anyway.
        with b.when(~ours.value), b.loop(0, b.variable(count)) as turn:
            b.call_pointer(task, arguments, turn.index, 0)

    def _hire(self, pool: Pointer, process: Value, threads: Value) -> None:
        """Start the workers that are missing. If the system refuses one, the rest do its share."""
        with b.when(pool[Pool.PROCESS].ne(process)):
            pool[Pool.PROCESS], pool[Pool.WORKERS], pool[Pool.STATE] = process, 0, 0
        with b.loop(b.variable(pool[Pool.WORKERS] + 1), b.variable(threads)):
            number = pool[Pool.WORKERS] + 1
            seat, zero = _seat(pool, number), b.constant(0, INT32)
            seat[Seat.NUMBER], seat[Seat.ASLEEP] = number, 0
            self.program.libc("sem_init", seat + Seat.SEMAPHORE, zero, zero)
            status = self.program.libc(
                "pthread_create", seat + Seat.HANDLE, 0, self.worker.pointer, seat
            )
            pool[Pool.WORKERS] += status.eq(0).astype(INT64)

    def _share_out(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> None:
        state = pool + Pool.STATE
        pool[Pool.TASK], pool[Pool.ARGUMENTS] = task.address, arguments.address
        pool[Pool.THREADS] = threads
        with b.loop(0, b.variable(threads)) as turn:
            number = b.number(turn.index)
            seat = _seat(pool, number)
            seat[Seat.NEXT], seat[Seat.END] = (
                count * number / threads,
                count * (number + 1) / threads,
            )
        state.atomic("add", (threads << 16) + (1 << 32))
        with b.loop(1, b.variable(threads)) as turn:
            seat = _seat(pool, b.number(turn.index))
            asleep = seat + Seat.ASLEEP
            with b.when(asleep.atomic_load().ne(0)), b.when(asleep.atomic("swap", 0).ne(0)):
                self.program.libc("sem_post", seat + Seat.SEMAPHORE)
        self.work(pool, 0)
        state.atomic("and", ~_INVITED)
        with b.loop_while(lambda _: (state.atomic_load() & 0xFFFF).ne(0), [b.number(0)]) as wait:
            self._relax(wait.carry[0])
            wait.carry = [wait.carry[0] + 1]
