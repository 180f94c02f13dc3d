"""`tenjit.QuantizedArray`: weights in GGUF's block formats, for NumPy functions."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from tenjit.dialect import Graph, TensorType
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.quantized import BLOCK, Planes
from tenjit.dialect.types import FLOAT32, UINT8, Array
from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.decompositions.quantization import FORMATS
from tenjit.frontends.numpy.context import current
from tenjit.frontends.numpy.memory import Storage, StorageView
from tenjit.frontends.numpy.tracers import Tracer

#: How many bytes are unpacked at a time, so that the steps in between stay in the cache.
_CHUNK = 1 << 20


class QuantizedArray:
    """A constant float32 array whose last axis is stored in blocks of one of GGUF's formats.

    In a traced function, `x @ q.T` and `q[indices]` read it as it is stored. The product rounds `x`
    to 8 bits, with a scale for each 32 elements. Anything else dequantizes it first.
    """

    dtype = FLOAT32

    def __init__(self, data: Any, format: str, shape: Sequence[int] | None = None) -> None:
        """`data` holds the blocks as GGUF does, and must not change afterwards. `shape` is that of
        the values; without it, each row of `data` holds one row of values."""
        self.format = str(getattr(format, "name", format)).lower()
        if (layout := FORMATS.get(self.format)) is None:
            raise UnsupportedError(f"the format {format!r} is not among {', '.join(FORMATS)}")
        data = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data)
        if data.dtype != np.uint8 or not data.ndim:
            raise InputError(
                f"the blocks must be an array of uint8, got {data.dtype}{[*data.shape]}"
            )
        if shape is None:
            shape = (*data.shape[:-1], data.shape[-1] // layout.nbytes * layout.elements)
        self.shape = _whole_blocks(shape, layout.elements)
        if data.size != self.nbytes:
            wanted = f"{self.nbytes} bytes for {list(self.shape)} in {self.format}"
            raise InputError(f"expected {wanted}, got {data.size}")
        self._blocks = data.reshape(-1, layout.nbytes)

    @classmethod
    def quantize(cls, values: Any, format: str = "q8_0") -> Self:
        """`values`, rounded to "q8_0" or "q4_0"."""
        if format not in ("q8_0", "q4_0"):
            raise UnsupportedError(f"can quantize to 'q8_0' and 'q4_0', got {format!r}")
        self, values = cls.__new__(cls), np.asarray(values)
        self.format, self.shape = format, _whole_blocks(values.shape, BLOCK)
        self._planes = Planes.rounded(values, format)
        return self

    @classmethod
    def join(cls, matrices: Sequence["QuantizedArray"]) -> Self:
        """Matrices of one format, or stacks of them, with their rows one after another."""
        kinds = {(x.format, x.shape[:-2], x.shape[-1], x.ndim > 1) for x in matrices}
        if len(kinds) != 1 or matrices[0].ndim < 2:
            raise InputError(f"expected matrices that differ only in their rows, got {matrices}")
        self, first = cls.__new__(cls), matrices[0]
        rows = sum(matrix.shape[-2] for matrix in matrices)
        self.format, self.shape = first.format, (*first.shape[:-2], rows, first.shape[-1])
        # Not through `_planes`, which would keep a second copy.
        parts = [vars(matrix).get("_planes") or matrix._unpacked() for matrix in matrices]
        arrays = {n: np.concatenate([p.arrays[n] for p in parts], -2) for n in parts[0].arrays}
        self._planes = replace(parts[0], arrays=arrays)
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        layout = FORMATS[self.format]
        return math.prod(self.shape) // layout.elements * layout.nbytes

    def __repr__(self) -> str:
        return f"<tenjit.QuantizedArray {self.format}{list(self.shape)}>"

    @cached_property
    def _planes(self) -> Planes:
        return self._unpacked()

    def _unpacked(self) -> Planes:
        layout, graph = FORMATS[self.format], _unpacker(self.format)
        planes: dict[str, Array] = {}
        count, step = len(self._blocks), _CHUNK // layout.nbytes
        for start in range(0, count, step):
            blocks = self._blocks[start : start + step]
            parts = dict(zip(graph.output_names, interpret(graph, [blocks])))
            for name, chunk in Planes.of(
                bits=layout.bits, zero=layout.zero, **parts
            ).arrays.items():
                if not start:
                    planes[name] = np.empty((count, chunk.shape[1]), chunk.dtype)
                planes[name][start : start + step] = chunk
        arrays = {name: array.reshape(*self.shape[:-1], -1) for name, array in planes.items()}
        return Planes(layout.bits, layout.zero, arrays)

    def _traced(self) -> Tracer:
        """The tracer that stands for this array, whose blocks are unpacked only if it is used."""
        whole = Storage(self.shape, FLOAT32, lambda: self._planes.trace(current().graph), True)
        return Tracer(StorageView(whole, lambda tensor: tensor, None, contiguous=True))

    # Outside a trace it acts as its values, so that the same function runs in plain NumPy.

    def dequantize(self) -> Array:
        graph = Graph()
        graph.set_outputs({"values": self._planes.trace(graph)})
        return np.array(interpret(graph, [])[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.dequantize().astype(dtype or FLOAT32, copy=False)

    @property
    def T(self) -> Array:
        return self.dequantize().T

    def __getitem__(self, key: Any) -> Any:
        return self.dequantize()[key]

    def __matmul__(self, other: Any) -> Any:
        return self.dequantize() @ other


@cache
def _unpacker(format: str) -> Graph:
    """The graph from blocks to their codes and scales. Building it takes longer than a matrix."""
    layout, graph = FORMATS[format], Graph()
    rows = TensorType((graph.symbol("blocks"), layout.nbytes), UINT8)
    graph.set_outputs(layout.parts(graph.add_input("rows", rows)))
    return graph


def _whole_blocks(shape: Sequence[int], block: int) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if not sizes or min(sizes) < 1 or sizes[-1] % block:
        raise InputError(f"expected rows of whole blocks of {block}, got the shape {list(sizes)}")
    return sizes
