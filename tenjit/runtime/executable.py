"""`Executable`, which runs a compiled graph on a flat list of tensors, and its `Profile`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tenjit.errors import printable
from tenjit.runtime.artifact import Artifact, Kernel, TensorInfo
from tenjit.runtime.memory import Workspace


class Executable(ABC):
    """Runs a compiled graph. It may be called from many threads.

    Its subclasses run linked code or a loaded library, on a CPU or a GPU, or choose another
    executable at each call by the inputs' sizes or values.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: One entry for each launch, in order.
    kernels: tuple[Kernel, ...]
    #: None for a loaded library.
    artifact: Artifact | None = None

    @abstractmethod
    def execute(self, given: Sequence[Any]) -> list[Any]:
        """Return the outputs for inputs in the graph's order."""

    def advance(self, given: Sequence[Any], state: Mapping[int, int], done: list[Any]) -> list[Any]:
        """`execute` for a session. `state` maps outputs to the inputs that they become.

        Such an output may overwrite its input, and may stay on the device. If this raises, the
        inputs are unchanged, unless a signal came between the end of the work and the return. In
        that case the list of outputs is the last item of `done`.
        """
        return self.execute(given)

    def use_workspace(self, workspace: Workspace) -> None:  # noqa: B027
        """Before the first call, share the CPU's memory with other compilations of one source."""

    @abstractmethod
    def ir(self, stage: str) -> str: ...

    @abstractmethod
    def profile(self, given: Sequence[Any]) -> "Profile": ...

    @abstractmethod
    def export(self, path: str | os.PathLike[str]) -> None: ...


@dataclass(frozen=True)
class KernelProfile:
    """The time and the work of one launch, over all its iterations in one call."""

    name: str
    ops: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops(self) -> float:
        return self.flops / max(self.seconds, 1e-9) / 1e9

    @property
    def gbps(self) -> float:
        return self.bytes / max(self.seconds, 1e-9) / 1e9


class Profile(tuple[KernelProfile, ...]):
    """An entry for each launch, in order. It prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self)

    def __str__(self) -> str:
        lines = [f"{'kernel':<16}{'ms':>9}{'GFLOP/s':>9}{'GB/s':>8}  ops"]
        for k in self:
            ops = printable(" ".join(op.split(" ")[0] for op in k.ops))
            lines.append(f"{k.name:<16}{k.seconds * 1e3:9.3f}{k.gflops:9.1f}{k.gbps:8.1f}  {ops}")
        return "\n".join([*lines, f"{'total':<16}{self.seconds * 1e3:9.3f}"])
