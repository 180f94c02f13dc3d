"""Loads and calls compiled code. Nothing here imports MLIR, ONNX or PyTorch.

A `Model` (model.py) is a `Signature` over an `Executable` (executable.py). The executable is either
an `Artifact` that `link` has put into this process (linked.py, cpu.py, cuda.py), or an exported
library (loaded.py).
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenjit.runtime.artifact import Artifact
    from tenjit.runtime.linked import LinkedExecutable


def link(artifact: "Artifact", threads: int | None = None) -> "LinkedExecutable":
    """Link an artifact into this process, as the executable for its device."""
    if artifact.device == "cpu":
        from tenjit.runtime.cpu import CpuExecutable

        return CpuExecutable(artifact, threads)
    from tenjit.runtime.cuda import CudaExecutable

    return CudaExecutable(artifact)
