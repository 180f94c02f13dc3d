"""A work-stealing thread pool, as generated code, so that nobody needs a C compiler.

A *job* is the tasks of one launch. They are dealt out as one contiguous range for each thread,
always in the same order, which keeps a thread's data in its own cache from one job to the next. A
thread works through its range from the front. A thread that finishes early steals from the back of
the other ranges, so that their owners keep streaming through memory.

The caller works too, and waits only for tasks that were taken: a worker that loses its core between
two tasks holds nobody up. No word is written by every thread, and no system call is made unless a
thread has had to wait. The owner of the pool's state zeroes it in the child of a fork.

A pool may borrow the threads of an OpenMP runtime instead of starting its own. Those spin for
milliseconds after each parallel region, and would take the cores from ours.
"""

from enum import IntEnum

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value, attribute, create
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import (
    DISMISS_SYMBOL,
    MAX_THREADS,
    PARALLEL_SYMBOL,
    POOL_BYTES,
    POOL_OPENMP,
)
from tenjit.target import Target


class PoolState(IntEnum):
    """The words of the pool's state."""

    BUSY = 1
    WORKERS = 2
    #: The address of `GOMP_parallel`, or 0. Then the threads of its job, and how many have joined.
    OPENMP, WANTED, JOINED = POOL_OPENMP, 4, 5
    THREADS = 16


class ThreadState(IntEnum):
    """The words of each thread's own state, in three cache lines."""

    #: `threads << 48 | end << 24 | next`, in batches of tasks. The rest of the line is the job, and
    #: stays as it is until every batch that was taken has been reported.
    RANGE = 0
    TASK = 1
    ARGUMENTS = 2
    COUNT = 3
    STOP = 4
    #: How many batches the thread has ever finished.
    DONE = 8
    ASLEEP = 16
    NUMBER = 17
    HANDLE = 18
    SEMAPHORE = 20
    SIZE = 24


assert (PoolState.THREADS + MAX_THREADS * ThreadState.SIZE) * 8 <= POOL_BYTES

#: How long a worker spins for a job before it sleeps: a few hundred microseconds.
SPINS = 1 << 14
#: A thread that waits offers its core to others after every so many spins.
YIELD_EVERY = 1 << 9
_BITS = 24
_MASK = (1 << _BITS) - 1
_RELEASE, _SEQUENTIAL = "5", "7"


def _state_of(pool: Pointer, number: Value) -> Pointer:
    return pool + (number * ThreadState.SIZE + PoolState.THREADS)


def _batch_size(count: Value) -> Value:
    """Tasks are taken in batches of this many: 1, unless `count` overflows a range's fields."""
    return (count >> _BITS) + 1


def _has_work_for(word: Value, me: Value) -> Value:
    """Whether thread `me` may take from the range in `word`. A thread left over from an earlier job
    has no scratch memory in a job with fewer threads."""
    return ((word & _MASK) < (word >> _BITS & _MASK)) & (me < word >> 2 * _BITS)


def _store_release(word: Pointer, value: Value) -> None:
    """Whoever reads `value` sees all earlier writes. Unlike an atomic update, this store does not
    wait for the cache line."""
    order = {"alignment": attribute("8 : i64"), "ordering": attribute(_RELEASE)}
    create("llvm.store", [], [value.ssa, word.ssa], **order)


class PoolBuilder:
    """Builds the pool's functions. Most methods are the body of one, or a part of a body."""

    def __init__(self, target: Target) -> None:
        self.target, self.program = target, b.Program()
        define = self.program.define
        self.work = define("pool_work", [INT64, None, None], self._work)
        self.worker = define("pool_worker", [INT64], self._worker)
        self.guest = define("pool_guest", [INT64], self._guest)
        define(PARALLEL_SYMBOL, [INT64, b.BYTE, INT64, None, None], self._parallel, exported=True)
        define(DISMISS_SYMBOL, [INT64], self._shut_down, exported=True)

    def _pause(self, spins: Value) -> None:
        if self.target.architecture == "x86_64":
            b.intrinsic("llvm.x86.sse2.pause")
        else:
            b.intrinsic("llvm.aarch64.hint", b.constant(1, INT32))
        with b.when((spins & YIELD_EVERY - 1).eq(YIELD_EVERY - 1)):
            self.program.libc("sched_yield")

    def _work(self, pool: Pointer, me: Value, threads: Value) -> None:
        """Drain this thread's own range, and then steal from each of the others."""
        done = _state_of(pool, me) + ThreadState.DONE
        with b.loop(0, b.variable(threads)) as iteration:
            other = me + b.number(iteration.index)
            state = _state_of(pool, b.select(other < threads, other, other - threads))
            with b.when((finished := self._drain(state, me, other.eq(me))) > 0):
                _store_release(done, done.atomic_load() + finished)

    def _drain(self, state: Pointer, me: Value, from_front: Value) -> Value:
        """Run batches from one thread's range until it is empty. Returns how many were run."""
        range, finished = state + ThreadState.RANGE, b.Alloca(b.number(0))
        with b.loop_while(lambda word: _has_work_for(word, me), [range.atomic_load()]) as iteration:
            (word,) = iteration.carry
            with b.when(range.compare_and_swap(word, word + b.select(from_front, 1, -1 << _BITS))):
                batch = b.select(from_front, word, (word >> _BITS) - 1) & _MASK
                size = _batch_size(state[ThreadState.COUNT])
                end = b.smaller((batch + 1) * size, state[ThreadState.COUNT])
                task = Pointer.at(state[ThreadState.TASK], b.BYTE)
                with b.loop(b.variable(batch * size), b.variable(end)) as number:
                    arguments = Pointer.at(state[ThreadState.ARGUMENTS], INT64)
                    b.call_pointer(task, arguments, number.index, me)
                finished.value += 1
            iteration.carry = [range.atomic_load()]
        return finished.value

    def _worker(self, state: Pointer) -> None:
        """The main loop of a worker thread: spin while jobs keep coming, and otherwise sleep."""
        me, spins = state[ThreadState.NUMBER], b.Alloca(b.number(0))
        pool = state + -(me * ThreadState.SIZE + PoolState.THREADS)
        range, asleep = state + ThreadState.RANGE, state + ThreadState.ASLEEP
        with b.loop_while(lambda: (state + ThreadState.STOP).atomic_load().eq(0)):
            word = range.atomic_load()
            with b.when(_has_work_for(word, me)):
                self.work(pool, me, word >> 2 * _BITS)
                spins.value = b.number(0)
            self._pause(spins.value)
            spins.value += 1
            with b.when(spins.value > SPINS):
                asleep.atomic("swap", 1)
                # A job may have come meanwhile. Whoever clears the flag owes the wake-up.
                missed = b.Alloca(_has_work_for(range.atomic_load(), me))
                with b.when(missed.value):
                    missed.value = asleep.atomic("swap", 0).eq(1)
                with b.when(~missed.value):
                    self.program.libc("sem_wait", state + ThreadState.SEMAPHORE)
                spins.value = b.number(0)

    def _guest(self, pool: Pointer) -> None:
        """What each thread of an OpenMP team runs."""
        me, threads = (pool + PoolState.JOINED).atomic("add", 1), pool[PoolState.WANTED]
        with b.when(me < threads):
            self.work(pool, me, threads)

    def _parallel(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> None:
        """The entry point: run `task(arguments, number, thread)` for each number below `count`."""
        ours = (pool + PoolState.BUSY).compare_and_swap(0, 1)
        with b.when(ours):
            openmp = pool[PoolState.OPENMP]
            with b.when(openmp.eq(0)):
                self._spawn_workers(pool, threads)
                available = b.smaller(threads, pool[PoolState.WORKERS] + 1)
                self._run_job(pool, task, arguments, count, available)
            with b.when(openmp.ne(0)):
                self._deal(pool, task, arguments, count, threads)
                pool[PoolState.WANTED], pool[PoolState.JOINED] = threads, 0
                # The whole team, as OpenMP would end the threads that a smaller one leaves out.
                b.call_pointer(Pointer.at(openmp, b.BYTE), self.guest.pointer, pool, 0, 0)
            _store_release(pool + PoolState.BUSY, b.number(0))
        # Another call has the workers, so the cores are busy anyway.
        with b.when(~ours), b.loop(0, b.variable(count)) as iteration:
            b.call_pointer(task, arguments, iteration.index, 0)

    def _spawn_workers(self, pool: Pointer, threads: Value) -> None:
        """Start the workers that are missing. If the system refuses one, the rest do its share."""
        with b.loop(b.variable(pool[PoolState.WORKERS] + 1), b.variable(threads)):
            number = pool[PoolState.WORKERS] + 1
            state, zero = _state_of(pool, number), b.constant(0, INT32)
            state[ThreadState.NUMBER] = number
            self.program.libc("sem_init", state + ThreadState.SEMAPHORE, zero, zero)
            handle = state + ThreadState.HANDLE
            status = self.program.libc("pthread_create", handle, 0, self.worker.pointer, state)
            pool[PoolState.WORKERS] += status.eq(0).astype(INT64)

    def _shut_down(self, pool: Pointer) -> None:
        """Join the workers. The pool stays busy, so a call that arrives while the process exits
        runs on its own thread."""
        ours = (pool + PoolState.BUSY).compare_and_swap(0, 1)
        with b.when(ours), b.loop(0, b.variable(pool[PoolState.WORKERS])) as worker:
            state = _state_of(pool, b.number(worker.index + 1))
            _store_release(state + ThreadState.STOP, b.number(1))
            self.program.libc("sem_post", state + ThreadState.SEMAPHORE)
            self.program.libc("pthread_join", state[ThreadState.HANDLE], 0)

    def _deal(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> Value:
        """Give each thread its range. Returns how many batches there are."""
        batches = (count + _batch_size(count) - 1) / _batch_size(count)
        with b.loop(0, b.variable(threads)) as iteration:
            number = b.number(iteration.index)
            state = _state_of(pool, number)
            state[ThreadState.TASK], state[ThreadState.ARGUMENTS] = task.address, arguments.address
            state[ThreadState.COUNT] = count
            first, end = batches * number / threads, batches * (number + 1) / threads
            _store_release(state + ThreadState.RANGE, threads << 2 * _BITS | end << _BITS | first)
        return batches

    def _run_job(
        self, pool: Pointer, task: Pointer, arguments: Pointer, count: Value, threads: Value
    ) -> None:
        """Deal out the ranges, wake the sleepers, work, and wait until every batch is done."""
        goal = self._finished(pool, threads) + self._deal(pool, task, arguments, count, threads)
        create("llvm.fence", [], [], ordering=attribute(_SEQUENTIAL))
        with b.loop(1, b.variable(threads)) as iteration:
            state = _state_of(pool, b.number(iteration.index))
            asleep = state + ThreadState.ASLEEP
            with b.when(asleep.atomic_load().ne(0)), b.when(asleep.atomic("swap", 0).ne(0)):
                self.program.libc("sem_post", state + ThreadState.SEMAPHORE)
        self.work(pool, 0, threads)
        with b.loop_while(lambda _: self._finished(pool, threads) < goal, [b.number(0)]) as wait:
            self._pause(wait.carry[0])
            wait.carry = [wait.carry[0] + 1]

    def _finished(self, pool: Pointer, threads: Value) -> Value:
        with b.loop(0, b.variable(threads), [b.number(0)]) as iteration:
            done = _state_of(pool, b.number(iteration.index)) + ThreadState.DONE
            iteration.carry = [iteration.carry[0] + done.atomic_load()]
        return iteration.carry[0]
