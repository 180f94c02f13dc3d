"""Living in a server: threads, forks, quotas, long lives, memory that runs out, and Ctrl-C."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import resource
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

import tenjit
from tenjit.compiler import pipeline
from tenjit.runtime.threads import cpu_quota, thread_count
from tests.support.export_tools import IDS, SAMPLES, TABLE, assert_same_bits, lookup, on_the_host
from tests.support.harness import assert_close, random

X, W = random(700, 300), random(300, 200)


def network(x, w):
    hidden = np.tanh(x @ w)
    return hidden - hidden.mean(axis=1, keepdims=True), hidden.sum(axis=0), (x * x).sum()


def in_a_process(script):
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def at_once(function, count):
    """`function(n)` on a thread each, with the interpreter switching between them all the time."""
    barrier, interval = threading.Barrier(count), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(lambda n: (barrier.wait(), function(n))[1], range(count)))
    finally:
        sys.setswitchinterval(interval)


# Threads


def test_every_thread_count_gives_the_same_bits():
    models = [tenjit.compile(network, X, W, threads=count) for count in (1, 2, 3, 16)]
    assert_close(models[0](X, W)[0], network(X, W)[0], 1e-4)
    for pause in 0, 0, 0.05:  # After a pause, the workers are asleep.
        for model in models:
            time.sleep(pause)
            assert_same_bits(model(X, W), models[0](X, W))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_the_same_bits_from_every_schedule(name):
    model, calls = on_the_host(name)
    for threads in 1, 3, 7, 64:
        other = type(model.executable)(model.executable.artifact, threads)
        for inputs, outputs in calls:
            assert_same_bits(other.execute(inputs), outputs)


def test_calls_from_many_threads_do_not_mix(tmp_path):
    model = tenjit.compile(network, X, W, threads=2, dynamic={"x": {0: "n"}})
    model.export(tmp_path / "net.so")
    inputs = [X[: 700 >> 2 * (n % 3)] * n for n in range(6)]
    expected = [model(x, W) for x in inputs]
    for shared in model, tenjit.load(tmp_path / "net.so", threads=2):

        def call(n, shared=shared):
            for _ in range(20):
                assert_same_bits(shared(inputs[n], W), expected[n])

        at_once(call, len(inputs))


def test_a_bad_index_fails_only_the_call_that_has_it():
    model, x = lookup(), random(3, 4)

    def call(n):
        for _ in range(300):
            if n % 2:
                with pytest.raises(tenjit.InputError, match=f"index {10 + n} is"):
                    model(np.array([0, 10 + n, 0]), x)
            else:
                np.testing.assert_array_equal(
                    model(IDS // (n + 1), x)[0], TABLE[IDS // (n + 1)] + x
                )

    at_once(call, 4)


def test_threads_that_share_a_session_take_turns():
    def count(total):
        total += 1
        return total * 1

    session = tenjit.compile(count, np.zeros(1)).session({"total": "total.updated"})
    seen = at_once(lambda _: [session().item() for _ in range(500)], 4)
    assert sorted(np.ravel(seen)) == list(range(1, 2001))


def test_first_calls_from_many_threads_compile_once(monkeypatch):
    builds, build = [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *args: builds.append(0) or build(*args))
    jitted = tenjit.jit(lambda x: np.tanh(x) + W[0], cache=False)
    for n, got in enumerate(at_once(lambda n: jitted(W[n]), 6)):
        assert_close(got, np.tanh(W[n]) + W[0])
    assert len(builds) == 1


def test_compiles_in_many_threads_of_a_new_process():
    """New, because then they also race to import the compiler and to fill its tables."""
    in_a_process("""
        import sys, numpy as np, tenjit
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-4)
        TEXT = '''<ir_version: 10, opset_import: ["" : 20]>
            net (float[n, 4] x) => (float[n, 4] y) { y = Softmax(x) }'''
        shared = tenjit.jit(lambda x: np.cumsum(x, 0) * 2)

        def work(n):
            x = np.random.default_rng(n).random((n + 2, 4), np.float32)
            if n % 3 == 0:
                import onnx
                got = tenjit.compile(onnx.parser.parse_model(TEXT))(x)
                want = np.exp(x) / np.exp(x).sum(1, keepdims=True)
            elif n % 3 == 1:
                got, want = tenjit.compile(lambda x: x.T @ x + n, x)(x), x.T @ x + n
            else:
                got, want = shared(x), np.cumsum(x, 0) * 2
            np.testing.assert_allclose(got, want, rtol=1e-5)

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
    """)


# Forks and exits


def test_a_fork_in_the_middle_of_calls_and_compiles():
    """The process also ends with daemon threads inside calls, and workers outlive their model."""
    in_a_process("""
        import gc, os, signal, threading, numpy as np, tenjit
        from tenjit.codegen import native
        x = np.ones((256, 256), np.float32)
        count_threads = lambda: len(os.listdir("/proc/self/task"))
        model = tenjit.compile(lambda x: x @ x, x, threads=3)
        session = model.session({})
        jitted = tenjit.jit(lambda x: x + 1, cache=False)

        def call():
            while True:
                session(x)

        def in_a_child():
            if (child := os.fork()) == 0:
                signal.alarm(300)
                before = count_threads()
                assert (model(x) == 256).all() and count_threads() == before + 2
                assert (session(x) == 256).all() and (jitted(x) == 2).all()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        in_llvm, forked, emit = threading.Event(), threading.Event(), native._Job.emit

        def held_up(*arguments):
            native._Job.emit = emit
            in_llvm.set()
            code = emit(*arguments)
            forked.wait()
            return code

        native._Job.emit = held_up
        threading.Thread(target=call, daemon=True).start()
        threading.Thread(target=jitted, args=(x,), daemon=True).start()
        in_llvm.wait()
        in_a_child()
        forked.set()
        assert (jitted(x) == 2).all()
        other = tenjit.compile(lambda x: x @ x, x, threads=4)
        assert (other(x) == 256).all()
        del other
        gc.collect()
        assert (model(x) == 256).all()
    """)


# Quotas


def test_the_default_thread_count(monkeypatch):
    monkeypatch.setenv("TENJIT_NUM_THREADS", "5")
    assert (thread_count(None), thread_count(3)) == (5, 3)
    monkeypatch.setenv("TENJIT_NUM_THREADS", "many")
    with pytest.raises(tenjit.Error, match="TENJIT_NUM_THREADS"):
        thread_count(None)
    monkeypatch.delenv("TENJIT_NUM_THREADS")
    monkeypatch.setattr("tenjit.runtime.threads.cpu_quota", lambda: 3)
    for cores, threads in ({3}, 1), (range(64), 3):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: cores)
        assert thread_count(None) == threads


def test_the_quota_in_python_and_in_a_library(tmp_path):
    root, membership = tmp_path / "groups", tmp_path / "membership"
    (tmp_path / "cores.c").write_text(f"""
        #define _GNU_SOURCE
        #include <sched.h>
        #include <string.h>
        #define sched_getaffinity(process, size, sets) (memset(sets, 255, size), 0)
        #define CGROUPS "{root}"
        #define MEMBERSHIP "{membership}"
        #include "{resources.files("tenjit.compiler.export") / "c" / "machine.h"}"
        int cores(void) {{ return usable_cores(); }}""")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "cores.c", "-o", "cores.so"], cwd=tmp_path, check=True
    )
    library = ctypes.CDLL(tmp_path / "cores.so")

    def version_1(group, quota):
        return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}

    for groups, files, cores in [
        ("", {}, 256),
        ("0::/", {"cpu.max": "max 100000"}, 256),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "10000 100000"}, 1),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "500000 100000"}, 3),
        ("0::/a/b:c", {"a/cpu.max": "max 100000", "a/b:c/cpu.max": "500000 100000"}, 5),
        ("1:cpu:/", version_1("", -1), 256),
        ("1:cpu:/docker/1f", version_1("", 400000), 4),
        ("2:cpuset:/x\n1:cpu,cpuacct:/a", version_1("a", 600000) | version_1("x", 100000), 6),
    ]:
        membership.write_text(groups and f"{groups}\n")
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        assert (cpu_quota(root, membership), min(library.cores(), 256)) == (cores, cores), groups
        for name in files:
            (root / name).unlink()


# Memory


def footprint():
    """Resident bytes, open files, threads and mappings."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as sizes, open("/proc/self/maps") as maps:
        resident, mappings = int(sizes.read().split()[1]) * resource.getpagesize(), len([*maps])
    counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))
    return np.array([resident, *counts, mappings])


def growth(work, warm_up, rounds):
    for n in range(warm_up):
        work(n)
    before = footprint()
    for n in range(warm_up, warm_up + rounds):
        work(n)
    return footprint() - before


def test_no_growth_over_100_000_calls():
    def step(x, scale, total):
        total += x.sum()
        return x * scale

    total, model = np.zeros((), np.float32), lookup()
    jitted, inputs = tenjit.jit(step), [random(n, 4) for n in range(2, 5)]
    session = tenjit.compile(step, inputs[0], 1.0, total).session({"total": "total.updated"})

    def calls(n):
        jitted(inputs[n % 3], n * 0.5, total)
        session(inputs[0], np.array(2.0))
        model(IDS, inputs[1])

    assert (growth(calls, 1000, 100_000) <= [1 << 20, 0, 0, 2]).all()


@pytest.mark.slow
def test_no_growth_over_ever_new_shapes_and_failing_calls(tmp_path):
    model, x = tenjit.compile(lambda x, i: x[i] * 2, X[0], IDS, dynamic={"x": {0: "n"}}), X.ravel()
    model.export(tmp_path / "net.so")
    loaded = tenjit.load(tmp_path / "net.so")

    def calls(n):
        for each in model, loaded:
            each(x[: 10 + n // 3], IDS)
            with pytest.raises(tenjit.InputError):
                each(x[:5], IDS)

    assert (growth(calls, 5000, 100_000) <= [2 << 20, 0, 0, 2]).all()


@pytest.mark.slow
def test_no_growth_over_200_models():
    def cycle(n):
        w = np.full((300, 1000), n, np.float32)
        model = tenjit.compile(lambda x: (x @ w).max(axis=1), X, threads=2, cache=n % 2 == 0)
        for _ in range(3):
            assert_close(model(X), X.sum(axis=1) * n, 1e-4)

    # Each has 1.2 MB of weights and an arena of 2.8. Its LLVM IR is 90 KB.
    assert (growth(cycle, 20, 200) <= [6 << 20, 0, 0, 4]).all()


def test_a_library_goes_with_its_last_model(tmp_path):
    w = random(300, 4000)
    tenjit.compile(lambda x: (x @ w).max(axis=1), X).export(built := tmp_path / "built.so")
    path, want = tmp_path / "net.so", (X @ w).max(axis=1)

    def release(n):
        os.replace(shutil.copy(built, tmp_path / "next.so"), path)
        first, second = tenjit.load(path, threads=3), tenjit.load(path, threads=2)
        assert_close(first(X), want, 1e-4)
        del first
        copy = pickle.loads(pickle.dumps(second))
        for model in second, copy:
            assert_close(model(X), want, 1e-4)
        time.sleep(n % 2 * 0.05)  # The workers are spinning, or asleep.

    assert (growth(release, 2, 8)[:3] <= [4 << 20, 0, 0]).all()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


SPIKES = {
    "arena": lambda x: np.cumsum(np.cumsum(x, 0), 1).max(),
    "output": lambda x: x + 1,
    "grown arena": lambda x: np.cumsum(x[x > 0]).max(),
    "data-dependent output": lambda x: x[x > 0],
}


@contextlib.contextmanager
def small_pages():
    """The kernel would fill out huge pages in the background, anywhere in the process."""
    prctl, set_thp_disable = ctypes.CDLL(None).prctl, 41
    prctl(set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        yield
    finally:
        prctl(set_thp_disable, *map(ctypes.c_ulong, (0, 0, 0, 0)))


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("kind", SPIKES)
def test_memory_is_given_back_after_a_spike_but_not_between_spikes(kind, loaded, tmp_path):
    """In a process of its own, whose size no earlier test can move."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(check_spikes, kind, loaded, tmp_path).result()


def check_spikes(kind, loaded, tmp_path):
    small, large = np.ones((3, 1000)), np.ones((5000, 1000))
    model = tenjit.compile(function := SPIKES[kind], small, dynamic={"x": {0: "n"}})
    if loaded:
        model.export(tmp_path / "net.so")
        model = tenjit.load(tmp_path / "net.so")

    def calls(x, count):
        want = function(x)
        for _ in range(count):
            np.testing.assert_array_equal(model(x), want)

    calls(small, 3)
    with small_pages():
        before = footprint()[0]
        for _ in range(2):
            calls(large, 3)
            at_once(lambda _: model(large), 2)
            held = model(large)
            calls(small, 300)
            del held
            assert footprint()[0] - before < 8 << 20

    def alternate(count):
        for x in [large, *[small] * 40] * count:
            model(x)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    assert -alternate(3) + alternate(4) < 40  # A block of 40 MB is 20 huge pages.


@pytest.mark.parametrize("kind", SPIKES)
def test_jit_gives_back_the_memory_of_a_compilation_that_is_not_called_again(kind):
    small, large, function = np.ones((3, 1000)), np.ones((5000, 1000)), SPIKES[kind]
    tenjit.jit(function)(large)  # The compiler's own memory is not to count.
    jitted = tenjit.jit(function)
    jitted(small)
    before = footprint()[0]
    for x in large, *[small] * 100:
        np.testing.assert_array_equal(jitted(x), function(x))
    assert footprint()[0] - before < 20 << 20  # Half of one large block.


def test_so_does_a_torch_function():
    torch = pytest.importorskip("torch")
    small, large = torch.ones(3, 64), torch.ones(200_000, 64)
    jitted = tenjit.jit(lambda x: (y := x.exp()).T @ (y @ (y.T @ y)))
    jitted(large)
    jitted(small)
    held = footprint()[0]
    for _ in range(100):
        jitted(small)
    assert held - footprint()[0] > large.nbytes // 2


@pytest.mark.parametrize("kind", ["arena", "grown arena"])
def test_a_gpu_gets_its_memory_back_after_a_spike(kind, emulator):
    small, large, function = np.ones((2, 100)), np.ones((6000, 100)), SPIKES[kind]
    model = tenjit.compile(function, small, dynamic={"x": {0: "n"}}, device="cuda")
    assert model(small) == 200
    gc.collect()
    before = emulator.allocated_bytes
    assert model(large) == 600_000
    assert [model(small) for _ in range(40)] == [200] * 40
    assert emulator.allocated_bytes > before + large.nbytes
    assert [model(small) for _ in range(100)] == [200] * 100
    assert emulator.allocated_bytes < before + (1 << 20)


def test_large_results_are_aligned_and_their_memory_is_used_again():
    x = np.arange(10 << 20, dtype=np.float32)
    model = tenjit.compile(lambda x: x + 1, x, dynamic={"x": {0: "n"}})
    assert [model(x[:n]).ctypes.data % 64 for n in (1 << 14, 100_001, 1 << 20)] == [0, 0, 0]
    views = [model(x[:300_000] * n)[5:].reshape(-1, 5).T for n in range(4)]
    assert [view[0, 0] for view in views] == [1, 6, 11, 16]
    for _ in range(4):
        result = model(x)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        result = model(x)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 20
    np.testing.assert_array_equal(result, x + 1)


def test_running_out_of_memory_is_an_error():
    printed = in_a_process("""
        import resource, numpy as np, tenjit
        x, n = np.ones(4, np.float32), {"x": {0: "n"}}
        outer = tenjit.compile(lambda x: x[:, None] * x, x, dynamic=n, threads=200)
        scan = tenjit.compile(lambda x: np.cumsum(x[:, None] * x, 1).max(0), x, dynamic=n)
        masked = tenjit.compile(lambda x: x[x > 0][:, None] * x, x, dynamic=n)
        many, huge = np.ones(20_000, np.float32), np.broadcast_to(x[0], 1 << 28)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), -1))
        for attempt in [
            lambda: outer(many),
            lambda: outer(huge),
            lambda: scan(many),
            lambda: masked(many),
            lambda: scan.session({"x": "output"})(x=huge),
            lambda: tenjit.compile(lambda x: x[0] * np.array(huge), x),
            lambda: tenjit.jit(lambda x: x[0] * np.array(huge))(x),
        ]:
            for _ in range(3):
                try:
                    attempt()
                except tenjit.Error as error:
                    print(error)
        assert outer(x).sum() == masked(x).sum() == 16 and scan(x).tolist() == [1, 2, 3, 4]
        assert outer(many[:2000]).min() == 1  # The stacks of all threads do not fit.
    """)
    assert ["cannot allocate" in line for line in printed.splitlines()] == [True] * 21, printed


# Ctrl-C

INTERRUPTED = """
    import signal, sys, numpy as np, tenjit
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    function = lambda x: np.tanh(x * 2).sum(1)

    def calls_until(stop, jitted):
        count = 0

        def hook(frame, event, _):
            nonlocal count
            count += event == "call" and frame.f_code.co_name.endswith("{name}")
            if count == stop:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(hook)
        try:
            jitted(x)
        finally:
            sys.setprofile(None)
        return count

    # Python itself drops an exception that is raised in a finalizer.
    dropped = []
    sys.unraisablehook = dropped.append
    tenjit.jit(function, cache=False)(x)
    total = calls_until(-1, tenjit.jit(function, cache=False))
    for stop in range(1, total * 9 // 10, total // {points}):
        jitted = tenjit.jit(function, cache=False)
        try:
            calls_until(stop, jitted)
            assert dropped.pop().exc_type is KeyboardInterrupt, stop
        except KeyboardInterrupt:
            pass
        np.testing.assert_allclose(jitted(x), function(x), rtol=1e-6)
    assert not dropped
"""


@pytest.mark.parametrize(
    ("points", "name"), [(7, ""), (12, "__exit__"), pytest.param(150, "", marks=pytest.mark.slow)]
)
def test_ctrl_c_anywhere_in_a_compile_leaves_a_process_that_can_compile(points, name):
    in_a_process(INTERRUPTED.format(points=points, name=name))
