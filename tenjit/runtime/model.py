"""`tenjit.Model`: a `Signature` over an `Executable`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tenjit.errors import InputError
from tenjit.runtime.artifact import Kernel, TensorInfo
from tenjit.runtime.executable import Executable
from tenjit.runtime.inputs import Array, Binder
from tenjit.runtime.pickling import stamped
from tenjit.runtime.profile import Profile
from tenjit.runtime.session import Session


class Signature:
    """How Python's arguments become an executable's inputs, and its outputs a result.

    This one is flat: the inputs by position or by name, and the outputs bare or in a tuple.
    """

    def __init__(self, inputs: Sequence[TensorInfo]) -> None:
        self._bind = Binder(inputs).bind

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The executable's inputs for a call."""
        return self._bind(args, kwargs)

    def call(self, executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outputs = executable.execute(self._bind(args, kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, executable: Executable, feeds: Mapping[str, Any]) -> list[Any]:
        """The outputs for inputs by the executable's own names."""
        return executable.execute(self._bind((), feeds))


class Model:
    """Call it with its inputs, by position or by name. It may be called from many threads."""

    def __init__(self, executable: Executable, signature: Signature | None = None) -> None:
        self.executable, self.signature = executable, signature or Signature(executable.inputs)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.executable.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.executable.outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each launch, in order."""
        return self.executable.kernels

    def __repr__(self) -> str:
        ins, outs = (", ".join(f"{t.name}: {t}" for t in ts) for ts in (self.inputs, self.outputs))
        return f"<tenjit.Model ({ins}) -> ({outs}), {len(self.kernels)} kernels>"

    def __reduce__(self) -> tuple[Any, ...]:
        return stamped(Model, self.executable, self.signature)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.signature.call(self.executable, args, kwargs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"run takes a dictionary of inputs, got {type(feeds).__name__}")
        results = self.signature.run(self.executable, feeds)
        return {info.name: result for info, result in zip(self.outputs, results)}

    def execute(self, given: Sequence[Any]) -> list[Any]:
        """The outputs for inputs in the order of `inputs`."""
        return self.executable.execute(given)

    def session(self, state: Mapping[str, str]) -> Session:
        """A callable that keeps inputs between calls: each takes the output that `state` names."""
        return Session(self.executable, state)

    def ir(self, stage: str) -> str:
        """The program's text at a stage: "imported", "fused", "lowered", "llvm", and "asm" or
        "ptx"."""
        return self.executable.ir(stage)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Each kernel's median time over a few calls, with its GFLOP/s and GB/s."""
        return self.executable.profile(self.signature.tensors(args, kwargs))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the library `NAME.so`, with `NAME.h` and the example `NAME_main.c` beside it."""
        self.executable.export(path)
