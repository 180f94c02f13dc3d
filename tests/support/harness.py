"""Compiles traced graphs and runs them between guards, so that no stray access goes unseen."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from tenjit.codegen.host.cpu import CpuHost
from tenjit.codegen.host.cuda import CudaHost
from tenjit.compiler.pipeline import pipeline_for, run_passes
from tenjit.dialect import Graph, TensorType, composites, ops
from tenjit.dialect.verifier import verify
from tenjit.options import Options
from tenjit.runtime import link
from tenjit.runtime.artifact import Frame
from tenjit.runtime.cpu import CpuExecutable
from tenjit.runtime.memory import address
from tenjit.runtime.model import Model
from tenjit.target import AMX, TARGETS, Gpu, host

POISON = 0xFF  # NaN as any float, so reading what was never written shows in the result.


def cpu(name):
    """The schedules of a named target, in instructions that this machine has: LLVM splits vectors
    that are too wide. A small cache makes small problems use every level of blocking."""
    model = TARGETS[name]
    code = model if model.features <= host().features else host()
    return replace(code, vector_bytes=model.vector_bytes, registers=model.registers, l2_bytes=32768)


def with_unit(name):
    """This machine as a CPU whose fastest narrow products are those of `name`, or else a skip."""
    needs = {"amx": AMX, "zen4": {"avx512bf16"}, "vnni": {"avx512vnni"}, "avx2": {"avx2"}}[name]
    if missing := needs - host().features:
        pytest.skip(f"this CPU lacks {', '.join(sorted(missing))}")
    if name == "avx2":
        return cpu("x86-64-v3")
    hidden = {"amx": set(), "zen4": AMX, "vnni": AMX | {"avx512bf16"}}[name]
    features, unused = host().features - hidden, host().unused | hidden
    model = "znver4" if name == "zen4" else host().cpu
    return replace(host(), cpu=model, features=features, unused=unused, l2_bytes=65536)


CPUS = ["x86-64", "x86-64-v3", "x86-64-v4"]
GPU = Gpu("sm_80")


class Guarded:
    """Bytes that end where an unreadable page starts, and come after bytes that must not change."""

    def __init__(self, size):
        page = mmap.PAGESIZE
        end = (size // page + 2) * page
        memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
        memory[:end] = POISON
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address(memory) + end), page, 0) == 0
        self.before, self.data = memory[: end - size], memory[end - size : end]
        self.unreadable = memory[end + page // 2 :]

    def array(self, shape, dtype):
        if not self.data.size:  # An empty slice would point at the start of the memory.
            return np.ndarray(shape, dtype, self.unreadable)
        return self.data.view(dtype).reshape(shape)


class GuardedExecutable(CpuExecutable):
    def execute(self, given):
        self.guards = []
        copies = [self._guarded(np.shape(x), info.dtype) for x, info in zip(given, self.inputs)]
        for copy, x in zip(copies, given):
            copy[...] = x
        plan = self.plan(tuple(copy.shape for copy in copies))
        outputs = [self._guarded(s, x.dtype) for s, x in zip(plan.output_shapes, self.outputs)]

        def new_output(number, shape):
            outputs[number] = array = self._guarded(shape, self.outputs[number].dtype)
            return address(array), array.nbytes

        self.launch(plan, map(address, copies + outputs), new_output)
        outputs = [output.copy() for output in outputs]
        assert len(self.guards) > len(copies) + len(outputs), "a buffer or the arena has no guard"
        assert all((guard.before == POISON).all() for guard in self.guards), "wrote before a buffer"
        for copy, x in zip(copies, given):
            assert copy.tobytes() == np.asarray(x).tobytes(), "wrote to an input"
        return outputs

    def _guarded(self, shape, dtype):
        self.guards.append(Guarded(int(np.prod(shape)) * dtype.itemsize))
        return self.guards[-1].array(shape, dtype)

    def _take_arena(self, frame):
        arena = self._guarded((frame[Frame.ARENA_BYTES],), np.dtype(np.uint8))
        frame[Frame.ARENA] = address(arena)
        return arena, address(arena)


def trace(function, *types):
    """The graph of `function`. A type is `(shape, dtype)`, and a size may be a symbol's name."""
    graph = Graph()
    inputs = []
    for number, (shape, dtype) in enumerate(types):
        sizes = tuple(graph.symbol(size) if isinstance(size, str) else size for size in shape)
        inputs.append(graph.add_input(f"x{number}", TensorType(sizes, np.dtype(dtype))))
    results = function(*inputs)
    results = results if isinstance(results, list | tuple) else [results]
    graph.set_outputs({f"y{number}": result for number, result in enumerate(results)})
    return graph


def compile_graph(graph, target=None, threads=2, after_pass=lambda name: None, **options):
    """A guarded model; on a GPU the stand-in driver guards. Each pass's result is verified."""
    target = target or host()
    for step in pipeline_for(target, Options(**options)):
        run_passes(graph, [step])
        verify(graph)
        after_pass(step.name)
    if isinstance(target, Gpu):
        return Model(link(CudaHost(graph, target).compile(host())))
    artifact = CpuHost(graph, target).compile()
    weights = Guarded(artifact.weights.size).array(artifact.weights.shape, np.uint8)
    weights[:] = artifact.weights
    return Model(GuardedExecutable(replace(artifact, weights=weights), threads))


def random(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(
            -9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 9, shape
        ).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def assert_close(got, want, tolerance=1e-5):
    """Equal shapes, NaNs and infinities; floats within `tolerance` of the largest finite value."""
    want = np.asarray(want)
    assert got.shape == want.shape
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
        return
    got, want = got.astype(np.float64), want.astype(np.float64)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def math_ops():
    """An instance of each math function, and both forms of GELU."""
    classes = {*ops.Math.__subclasses__(), *ops.Analytic.__subclasses__()}
    plain = sorted(classes - {ops.Analytic, composites.Gelu}, key=lambda cls: cls.name)
    return [*(cls() for cls in plain), composites.Gelu(False), composites.Gelu(True)]
