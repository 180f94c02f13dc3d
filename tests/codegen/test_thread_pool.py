"""The pool on its own, driven by generated code so that jobs follow each other as closely as in a
model."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from tenjit.codegen import builder as b
from tenjit.codegen import native
from tenjit.codegen.builder import Pointer
from tenjit.codegen.host.thread_pool import PoolBuilder
from tenjit.dialect.types import INT64
from tenjit.runtime.cpu import cpu_runtime
from tenjit.runtime.linked import load_object
from tenjit.runtime.memory import address
from tenjit.target import baseline, host

#: A job's words: its threads, the delay of a task, what went wrong, and a tally for each task.
THREADS, DELAY, STRAYS, TALLIES = range(4)
SLOTS = 64


def task(job, number, thread):
    with b.when(thread >= job[THREADS]):
        (job + STRAYS).atomic("add", 1)
    with b.loop(0, b.variable(job[DELAY] * (number & 3))):
        (job + DELAY).atomic_load()
    (job + TALLIES + (number & SLOTS - 1)).atomic("add", 1)


@cache
def driver():
    """`drive(pool, jobs, counts, length)` runs the jobs in turn, and tells how many of them came
    back before all their tasks had run."""
    program = b.Program()
    function = program.define("task", [INT64, None, None], task)

    def drive(pool, jobs, counts, length):
        early = b.Alloca(b.number(0))
        with b.loop(0, b.variable(length)) as turn:
            job, count = jobs + turn.index * (TALLIES + SLOTS), counts[turn.index]
            parallel = Pointer.at(pool[0], b.BYTE)
            b.call_pointer(parallel, pool, function.pointer, job, count, job[THREADS])
            total = sum((job + TALLIES + n).atomic_load() for n in range(SLOTS))
            early.value += total.ne(count).astype(INT64)
        return early.value

    program.define("drive", [INT64, INT64, INT64, None], drive, exported=True)
    target = baseline(host())
    code, pool_code = (
        native.to_object(native.to_llvm_ir(p), target)
        for p in (program, PoolBuilder(target).program)
    )
    library = load_object(code, ["drive"])
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(library["drive"])
    return call, cpu_runtime(pool_code).pool, library


def check(counts, threads, delays):
    call, pool, _ = driver()
    jobs = np.zeros((len(counts), TALLIES + SLOTS), np.int64)
    jobs[:, THREADS], jobs[:, DELAY] = threads, delays
    assert call(pool, address(jobs), address(counts), len(counts)) == 0
    assert not jobs[:, STRAYS].any()
    expected = (counts[:, None] + np.arange(SLOTS)[::-1]) // SLOTS
    np.testing.assert_array_equal(jobs[:, TALLIES:], expected)


def random_jobs(seed, length=20_000):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, SLOTS + 1, length)
    check(counts, np.minimum(rng.integers(1, 7, length), counts), rng.choice([0, 0, 300], length))


def test_every_task_runs_once_on_a_thread_that_was_invited():
    random_jobs(0)


def test_callers_take_turns_with_the_workers():
    driver()
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(random_jobs, range(1, 4)))


@pytest.mark.parametrize("count", [(1 << 24) - 1, (1 << 24) + 5])
def test_more_tasks_than_a_range_can_number(count):
    check(np.array([count]), 2, 0)
