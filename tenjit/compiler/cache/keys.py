"""Cache keys: hashes of everything that an artifact depends on."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from blake3 import blake3

from tenjit.options import Options
from tenjit.runtime.pickling import source_digest
from tenjit.target import find_target

if TYPE_CHECKING:
    from tenjit.dialect import Graph

_PACKAGE = Path(__file__).parents[2]
#: NumPy folds constants, and ONNX defines some ops by function bodies.
_TOOLCHAIN = re.compile(r"(tenjit|xtc_\w+|llvmlite|numpy|ml_dtypes|onnx)-.*\.dist-info")


def digest(*parts: Any) -> str:
    """A cryptographic hash, so that no model can be made to take another's entry."""
    return blake3(ascii(_canonical(parts)).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    """`value` as nested lists of plain values, with mappings and sets in sorted order."""
    match value:
        case None | str() | bool() | float():
            return value
        case Integral():
            return int(value)
        case bytes():
            return blake3(value).digest()
        case np.ndarray():
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return [str(value.dtype), value.shape, blake3(content.data).digest()]
        case Mapping():
            return sorted(map(_canonical, value.items()))
        case Set():
            return sorted(map(_canonical, value))
        case Sequence():
            return list(map(_canonical, value))
    return [_canonical(getattr(value, field.name)) for field in dataclasses.fields(value)]


def of_compiler() -> str:
    """A hash of tenjit's source and the toolchain's versions, as they are on disk now."""
    return digest(source_digest(_PACKAGE), sys.version, _toolchain())


def _toolchain() -> set[str]:
    """The installed versions. Asking `importlib.metadata` would add a tenth to a cached start."""
    found: set[str] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            found.update(filter(_TOOLCHAIN.fullmatch, os.listdir(folder)))
    return found


#: The compiler that this process runs, whatever is installed later.
COMPILER = of_compiler()


def of_graph(graph: "Graph") -> str:
    """A hash of a graph. Names and source locations count, as messages and profiles show them."""
    text = graph.module.operation.get_asm(enable_debug_info=True)
    labels = {symbol.name: label for symbol, label in graph.labels.items()}
    return digest(text.encode(), labels, graph.weights)


def of_compilation(source: str, options: Options) -> str:
    """`source` is the digest of what is compiled."""
    relevant = dataclasses.replace(options, threads=None)
    return digest(COMPILER, source, relevant, find_target(options.target))
