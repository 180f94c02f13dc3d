"""The machine code of one function, which traces with equal graphs share."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import xxhash

from tenjit.compiler import driver
from tenjit.dialect import Graph, ops
from tenjit.dialect.types import Array
from tenjit.jit.specialization import remember
from tenjit.options import Options
from tenjit.runtime.executable import Executable

_KEPT = 256


def _structure_digest(graph: Graph, renames: bool) -> bytes:
    """Equal for graphs that differ only in their constants' elements, or with `renames` also in
    what their symbols are called."""
    text = re.sub(r"dense<[^>]*>", "", graph.module.operation.get_asm(enable_debug_info=True))
    if renames and (symbols := [x.name for x in (*graph.symbols, *graph.data_dependent_symbols)]):
        numbers: dict[str, str] = {}
        pattern = rf"\b({'|'.join(symbols)})\b"
        text = re.sub(pattern, lambda found: numbers.setdefault(found[0], f"${len(numbers)}"), text)
    return xxhash.xxh3_128_digest(text.encode())


class _ExecutableCache:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._compiled: dict[Hashable, Executable] = {}
        #: For each skeleton: a digest of each constant, or None once that has varied.
        self._constants: dict[bytes, list[bytes | None]] = {}

    def get(
        self,
        graph: Graph,
        origin: str,
        examples: Sequence[Any],
        hoists: bool,
        renames: bool = False,
    ) -> tuple[Executable, list[Array], bool]:
        """The executable, its further inputs, and whether it is new. If `hoists`, the constants
        that have varied become those inputs. `graph` is used up."""
        structure = _structure_digest(graph, renames)
        tensors = [x for x in graph.tensors() if isinstance(x.op, ops.Constant | ops.Weight)]
        arrays: list[Any] = [tensor.constant for tensor in tensors]
        digests: list[bytes | None] = [xxhash.xxh3_128_digest(x.tobytes()) for x in arrays]
        if hoists:
            earlier = self._constants.get(structure, digests)
            digests = [now if now == then else None for now, then in zip(digests, earlier)]
        remember(
            self._constants,
            structure,
            digests if hoists else self._constants.get(structure, digests),
            _KEPT,
        )
        varying = [n for n, digest in enumerate(digests) if digest is None]
        key, extra = (structure, *digests), [arrays[n] for n in varying]
        if executable := self._compiled.get(key):
            return executable, extra, False
        inputs = (
            graph.add_inputs({f"constant.{n}": tensors[n].type for n in varying}) if varying else {}
        )
        for n, tensor in zip(varying, inputs.values()):
            graph.replace(tensors[n], tensor)
        executable = driver.compile_graph(graph, origin, self._options, examples)
        return remember(self._compiled, key, executable, _KEPT), extra, True
