"""The thread pool, as generated code, so that neither the JIT nor its users need a C compiler.

A job's tasks are dealt out as one contiguous range for each thread, always in the same order, which
keeps a thread's data in its own cache from one job to the next. A thread works through its range
from the front. Whoever finishes early takes tasks from the back of the others' ranges, so that
their streams through memory run on.

The caller works too, and waits only for tasks that were taken: a worker that has lost its core
between two tasks holds nobody up. No word is written by every thread, and no system call is made
unless a thread has had to wait. Whoever owns the pool's state zeroes it in the child of a fork.
"""

from enum import IntEnum

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value, attribute, create
from tenjit.codegen.cpu.replay import define_replay
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import DISMISS_SYMBOL, MAX_THREADS, PARALLEL_SYMBOL, POOL_BYTES
from tenjit.target import Target


class PoolState(IntEnum):
    """The words of the pool's state."""

    BUSY = 1
    WORKERS = 2
    SEATS = 16


class Seat(IntEnum):
    """The words of each thread's own state, in three cache lines."""

    #: `threads << 48 | end << 24 | next`, in batches of tasks. The rest of the line is the job, and
    #: stays as it is until every batch that was taken has been reported.
    RANGE = 0
    TASK = 1
    ARGUMENTS = 2
    COUNT = 3
    DISMISSED = 4
    #: How many batches the thread has ever finished.
    DONE = 8
    ASLEEP = 16
    NUMBER = 17
    HANDLE = 18
    SEMAPHORE = 20
    SIZE = 24


assert (PoolState.SEATS + MAX_THREADS * Seat.SIZE) * 8 <= POOL_BYTES

#: How often a worker looks for a job before it sleeps: a few hundred microseconds.
SPINS = 1 << 14
#: A thread that waits offers its core to others after every so many looks.
YIELD_EVERY = 1 << 9
_BITS = 24
_MASK = (1 << _BITS) - 1
_RELEASE, _SEQUENTIAL = "5", "7"


def _seat(pool: Pointer, number: Value) -> Pointer:
    return pool + (number * Seat.SIZE + PoolState.SEATS)


def _batch_size(count: Value) -> Value:
    """1, unless there are more tasks than a range can number."""
    return (count >> _BITS) + 1


def _offers_work(word: Value, me: Value) -> Value:
    """A thread that is late from an earlier job has no scratch memory in one with fewer threads."""
    return ((word & _MASK) < (word >> _BITS & _MASK)) & (me < word >> 2 * _BITS)


def _publish(word: Pointer, value: Value) -> None:
    """Whoever reads `value` sees all earlier writes. Unlike an update, it waits for no cache."""
    order = {"alignment": attribute("8 : i64"), "ordering": attribute(_RELEASE)}
    create("llvm.store", [], [value.ssa, word.ssa], **order)


class PoolBuilder:
    def __init__(self, target: Target) -> None:
        self.target, self.program = target, b.Program()
        define = self.program.define
        self.work = define("pool_work", [INT64, None, None], self._work)
        self.worker = define("pool_worker", [INT64], self._worker)
        define(PARALLEL_SYMBOL, [INT64, b.BYTE, INT64, None, None], self._parallel, exported=True)
        define(DISMISS_SYMBOL, [INT64], self._dismiss, exported=True)
        define_replay(self.program)

    def _relax(self, spins: Value) -> None:
        if self.target.architecture == "x86_64":
            b.intrinsic("llvm.x86.sse2.pause")
        else:
            b.intrinsic("llvm.aarch64.hint", b.constant(1, INT32))
        with b.when((spins & YIELD_EVERY - 1).eq(YIELD_EVERY - 1)):
            self.program.libc("sched_yield")

    def _work(self, pool: Pointer, me: Value, threads: Value) -> None:
        done = _seat(pool, me) + Seat.DONE
        with b.loop(0, b.variable(threads)) as turn:
            other = me + b.number(turn.index)
            seat = _seat(pool, b.select(other < threads, other, other - threads))
            with b.when((finished := self._drain(seat, me, other.eq(me))) > 0):
                _publish(done, done.atomic_load() + finished)

    def _drain(self, seat: Pointer, me: Value, from_front: Value) -> Value:
        """Run batches of a seat's range until it is empty, and tell how many."""
        range, finished = seat + Seat.RANGE, b.Alloca(b.number(0))
        with b.loop_while(lambda word: _offers_work(word, me), [range.atomic_load()]) as turn:
            (word,) = turn.carry
            with b.when(range.compare_and_swap(word, word + b.select(from_front, 1, -1 << _BITS))):
                batch = b.select(from_front, word, (word >> _BITS) - 1) & _MASK
                size = _batch_size(seat[Seat.COUNT])
                end = b.smaller((batch + 1) * size, seat[Seat.COUNT])
                task = Pointer.at(seat[Seat.TASK], b.BYTE)
                with b.loop(b.variable(batch * size), b.variable(end)) as number:
                    b.call_pointer(task, Pointer.at(seat[Seat.ARGUMENTS], INT64), number.index, me)
                finished.value += 1
            turn.carry = [range.atomic_load()]
        return finished.value

    def _worker(self, seat: Pointer) -> None:
        me, spins = seat[Seat.NUMBER], b.Alloca(b.number(0))
        pool = seat + -(me * Seat.SIZE + PoolState.SEATS)
        range, asleep = seat + Seat.RANGE, seat + Seat.ASLEEP
        with b.loop_while(lambda: (seat + Seat.DISMISSED).atomic_load().eq(0)):
            word = range.atomic_load()
            with b.when(_offers_work(word, me)):
                self.work(pool, me, word >> 2 * _BITS)
                spins.value = b.number(0)
            self._relax(spins.value)
            spins.value += 1
            with b.when(spins.value > SPINS):
                asleep.atomic("swap", 1)
                # A job may have come meanwhile. Whoever clears the flag owes the wake-up.
                missed = b.Alloca(_offers_work(range.atomic_load(), me))
                with b.when(missed.value):
                    missed.value = asleep.atomic("swap", 0).eq(1)
                with b.when(~missed.value):
                    self.program.libc("sem_wait", seat + Seat.SEMAPHORE)
                spins.value = b.number(0)

    def _parallel(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> None:
        ours = (pool + PoolState.BUSY).compare_and_swap(0, 1)
        with b.when(ours):
            self._hire(pool, threads)
            self._share_out(
                pool, task, arguments, count, b.smaller(threads, pool[PoolState.WORKERS] + 1)
            )
            _publish(pool + PoolState.BUSY, b.number(0))
        # Another call has the workers, so the cores are busy anyway.
        with b.when(~ours), b.loop(0, b.variable(count)) as turn:
            b.call_pointer(task, arguments, turn.index, 0)

    def _hire(self, pool: Pointer, threads: Value) -> None:
        """Start the workers that are missing. If the system refuses one, the rest do its share."""
        with b.loop(b.variable(pool[PoolState.WORKERS] + 1), b.variable(threads)):
            number = pool[PoolState.WORKERS] + 1
            seat, zero = _seat(pool, number), b.constant(0, INT32)
            seat[Seat.NUMBER] = number
            self.program.libc("sem_init", seat + Seat.SEMAPHORE, zero, zero)
            status = self.program.libc(
                "pthread_create", seat + Seat.HANDLE, 0, self.worker.pointer, seat
            )
            pool[PoolState.WORKERS] += status.eq(0).astype(INT64)

    def _dismiss(self, pool: Pointer) -> None:
        """The pool stays busy, so a call that comes as the process exits runs on its own thread."""
        ours = (pool + PoolState.BUSY).compare_and_swap(0, 1)
        with b.when(ours), b.loop(0, b.variable(pool[PoolState.WORKERS])) as worker:
            seat = _seat(pool, b.number(worker.index + 1))
            _publish(seat + Seat.DISMISSED, b.number(1))
            self.program.libc("sem_post", seat + Seat.SEMAPHORE)
            self.program.libc("pthread_join", seat[Seat.HANDLE], 0)

    def _share_out(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> None:
        batches = (count + _batch_size(count) - 1) / _batch_size(count)
        goal = self._finished(pool, threads) + batches
        with b.loop(0, b.variable(threads)) as turn:
            number = b.number(turn.index)
            seat = _seat(pool, number)
            seat[Seat.TASK], seat[Seat.ARGUMENTS] = task.address, arguments.address
            seat[Seat.COUNT] = count
            first, end = batches * number / threads, batches * (number + 1) / threads
            _publish(seat + Seat.RANGE, threads << 2 * _BITS | end << _BITS | first)
        create("llvm.fence", [], [], ordering=attribute(_SEQUENTIAL))
        with b.loop(1, b.variable(threads)) as turn:
            seat = _seat(pool, b.number(turn.index))
            asleep = seat + Seat.ASLEEP
            with b.when(asleep.atomic_load().ne(0)), b.when(asleep.atomic("swap", 0).ne(0)):
                self.program.libc("sem_post", seat + Seat.SEMAPHORE)
        self.work(pool, 0, threads)
        with b.loop_while(lambda _: self._finished(pool, threads) < goal, [b.number(0)]) as wait:
            self._relax(wait.carry[0])
            wait.carry = [wait.carry[0] + 1]

    def _finished(self, pool: Pointer, threads: Value) -> Value:
        with b.loop(0, b.variable(threads), [b.number(0)]) as turn:
            done = _seat(pool, b.number(turn.index)) + Seat.DONE
            turn.carry = [turn.carry[0] + done.atomic_load()]
        return turn.carry[0]
