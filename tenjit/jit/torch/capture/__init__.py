"""Turns a call of a torch function into a `tj` graph, by way of `torch.export`.

The parts mirror those of the NumPy front end, so that one `jit` drives both.
"""

from tenjit.jit.torch.capture.captures import TorchCaptures, stamp
from tenjit.jit.torch.capture.exported import Exported, load_program
from tenjit.jit.torch.capture.floats import ValueNeeded
from tenjit.jit.torch.capture.program import TorchProgram, is_numpy
from tenjit.jit.torch.capture.tensors import from_array, spec_of, to_array
from tenjit.jit.torch.capture.tracing import TorchTracing, Updated, is_tracing

__all__ = [
    "Exported",
    "TorchCaptures",
    "TorchProgram",
    "TorchTracing",
    "Updated",
    "ValueNeeded",
    "from_array",
    "is_numpy",
    "is_tracing",
    "load_program",
    "spec_of",
    "stamp",
    "to_array",
]
