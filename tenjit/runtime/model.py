"""A compiled model, ready to call."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.runtime import inputs
from tenjit.runtime.artifact import PLAN_SYMBOL, RUN_SYMBOL, Artifact, Frame, Kernel, TensorInfo
from tenjit.runtime.inputs import Array
from tenjit.runtime.loader import host_features, load_object
from tenjit.runtime.memory import address, allocate
from tenjit.runtime.profile import KernelProfile, Profile
from tenjit.runtime.threads import pool_address, thread_count

#: Through ctypes, a call releases the GIL.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
#: How many sets of input shapes a model remembers the plan for.
_PLANS = 256
_PROFILE_RUNS = 5


@dataclass(frozen=True)
class _Plan:
    """What follows from the shapes of the inputs."""

    symbols: list[int]
    output_shapes: list[tuple[int, ...]]
    arena_bytes: int
    #: The operations and then the bytes of each launch.
    work: list[int]


class Model:
    """Call it with its inputs, by position or by name. It may be called from many threads."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        self._artifact = artifact
        self._threads = thread_count(threads)
        self._plans: dict[tuple[tuple[int, ...], ...], _Plan] = {}
        #: Arenas that no call is using, with their addresses.
        self._arenas: list[tuple[Array, int]] = []
        # A model for another CPU can still show its IR.
        self._missing = sorted(artifact.features - host_features())
        if not self._missing:
            self._library = load_object(artifact.code, [PLAN_SYMBOL, RUN_SYMBOL])
            self._native_plan = _ENTRY(self._library[PLAN_SYMBOL])
            self._native_run = _ENTRY(self._library[RUN_SYMBOL])
            self._header = [
                pool_address(artifact.pool_code),
                self._threads,
                address(artifact.weights),
            ]

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._artifact.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._artifact.outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each launch, in order."""
        return self._artifact.kernels

    def __repr__(self) -> str:
        ins, outs = (", ".join(f"{t.name}: {t}" for t in ts) for ts in (self.inputs, self.outputs))
        return f"<tenjit.Model ({ins}) -> ({outs}), {len(self.kernels)} kernels>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._structure(self.execute(self._bind(args, kwargs)))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"run takes a dictionary of inputs, got {type(feeds).__name__}")
        results = self.execute(inputs.in_order(self.inputs, (), feeds))
        return {info.name: result for info, result in zip(self.outputs, results)}

    def ir(self, stage: str) -> str:
        """The program's text at a stage: "imported", "fused", "lowered", "llvm" or "asm"."""
        stages = self._artifact.stages
        if stage not in stages:
            raise Error(f"this model has no stage {stage!r}: there are {', '.join(stages)}")
        return stages[stage]()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Each kernel's median time over a few calls, with its GFLOP/s and GB/s."""
        arrays, plan = self._prepare(self._bind(args, kwargs))
        clocks = np.zeros((_PROFILE_RUNS, len(self.kernels) + 1, 2), np.int64)
        for run in clocks:
            self._launch(plan, arrays, self._new_outputs(plan), clocks=address(run))
        seconds = np.median(np.diff(clocks[..., 0] * 10**9 + clocks[..., 1]), axis=0) / 1e9
        entries = zip(self.kernels, seconds.tolist(), plan.work[::2], plan.work[1::2])
        return Profile(KernelProfile(kernel.name, kernel.ops, *rest) for kernel, *rest in entries)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The arguments of a call, in the order of the inputs."""
        if not kwargs and len(args) == len(self.inputs):
            return args
        return inputs.in_order(self.inputs, args, kwargs)

    def _structure(self, outputs: list[Array]) -> Any:
        """What a call returns."""
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def execute(self, given: Sequence[Any]) -> list[Array]:
        """The outputs for inputs in signature order."""
        arrays, plan = self._prepare(given)
        outputs = self._new_outputs(plan)
        self._launch(plan, arrays, outputs)
        return outputs

    def _prepare(self, given: Sequence[Any]) -> tuple[list[Array], _Plan]:
        arrays = [inputs.as_array(*pair) for pair in zip(self._artifact.inputs, given, strict=True)]
        shapes = tuple([array.shape for array in arrays])
        if (plan := self._plans.get(shapes)) is None:
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            plan = self._plans[shapes] = self._plan(shapes)
        return arrays, plan

    def _plan(self, shapes: Sequence[tuple[int, ...]]) -> _Plan:
        if self._missing:
            missing = ", ".join(self._missing)
            raise UnsupportedError(f"this CPU cannot run the model's target: it lacks {missing}")
        sizes = inputs.bind_sizes(self.inputs, shapes)
        symbols = [sizes[name] for name in self._artifact.symbols]
        ranks = [len(info.shape) for info in self.outputs]
        start = Frame.SYMBOLS + len(symbols)
        frame = (ctypes.c_int64 * (start + sum(ranks) + 2 * len(self.kernels)))(*self._header)
        frame[Frame.SYMBOLS : start] = symbols
        if status := self._native_plan(frame):
            values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise InputError(f"{self._artifact.requirements[status - 1]}, with {values}")
        answers = iter(frame[start:])
        output_shapes = [tuple(itertools.islice(answers, rank)) for rank in ranks]
        return _Plan(symbols, output_shapes, frame[Frame.ARENA], list(answers))

    def _new_outputs(self, plan: _Plan) -> list[Array]:
        try:
            return [
                np.empty(s, o.dtype) for s, o in zip(plan.output_shapes, self._artifact.outputs)
            ]
        except (MemoryError, ValueError) as error:
            raise Error(f"cannot allocate the outputs: {error}") from None

    def _take_arena(self, size: int) -> tuple[Array, int]:
        try:
            arena = self._arenas.pop()
            if arena[0].size >= size:
                return arena
        except IndexError:
            pass
        block = allocate(size)
        return block, address(block)

    def _launch(
        self, plan: _Plan, arrays: list[Array], outputs: list[Array], clocks: int = 0
    ) -> None:
        arena = self._take_arena(plan.arena_bytes)
        words = [*self._header, arena[1], clocks, 0, 0, 0, *plan.symbols]
        words += map(address, arrays + outputs)
        frame = (ctypes.c_int64 * len(words))(*words)
        status = self._native_run(frame)
        self._arenas.append(arena)
        if status:
            raise InputError(
                f"{self._artifact.index_checks[status - 1]}: index {frame[Frame.FAULT_INDEX]} is"
                f" out of range for an axis of size {frame[Frame.FAULT_EXTENT]}"
            )
