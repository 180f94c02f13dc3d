"""`tenjit.load`: a model that calls an exported library, as a C program would."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NoReturn

from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.runtime import abi, inputs
from tenjit.runtime.abi import Mode, Status
from tenjit.runtime.artifact import MAX_THREADS, TensorInfo
from tenjit.runtime.inputs import Array
from tenjit.runtime.library import Library, open_library
from tenjit.runtime.memory import address, new_arrays
from tenjit.runtime.model import Model

_ERRORS: dict[int, type[Error]] = {
    Status.BAD_TENSOR: InputError,
    Status.UNSUPPORTED: UnsupportedError,
}


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """The model in a library that `Model.export` wrote. Loading a library runs its code, so trust
    it as you would a program."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes the path of a library, got {type(path).__name__}")
    if threads is not None:
        if not isinstance(threads, Integral) or isinstance(threads, bool) or threads < 1:
            raise Error(f"threads must be at least 1, got {threads!r}")
        threads = min(int(threads), MAX_THREADS)
    return LoadedModel(open_library(Path(path)), threads)


class LoadedModel(Model):
    def __init__(self, library: Library, threads: int | None) -> None:
        manifest = library.manifest
        super().__init__(manifest.inputs, manifest.outputs, manifest.kernels)
        self._library, self._threads = library, threads
        #: The contexts that no call is using. Making the first checks the CPU.
        self._idle = [_Context(library, threads)]

    def execute(self, given: Sequence[Any]) -> list[Array]:
        arrays = inputs.as_arrays(self.inputs, given)
        try:
            context = self._idle.pop()
        except IndexError:
            context = _Context(self._library, self._threads)
        try:
            return context.run(arrays)
        finally:
            self._idle.append(context)

    def ir(self, stage: str) -> NoReturn:
        _lacks("has no IR")

    def profile(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        _lacks("cannot time its kernels")

    def export(self, path: str | os.PathLike[str]) -> NoReturn:
        _lacks("cannot be exported again")


def _lacks(what: str) -> NoReturn:
    raise UnsupportedError(f"a model loaded from a library {what}: compile its source for that")


class _Context:
    """A context of the library, with tensors that describe the shapes of its last call."""

    def __init__(self, library: Library, threads: int | None) -> None:
        self._library, self._handle = library, ctypes.c_void_p()
        manifest = library.manifest
        self._inputs, self._outputs = _tensors(manifest.inputs), _tensors(manifest.outputs)
        self._tensors = [*self._inputs, *self._outputs]
        self._input_shapes: list[tuple[int, ...]] | None = None
        self._output_shapes: list[tuple[int, ...]] = []
        options = (abi.Option(abi.OPTION_THREADS, threads), 1) if threads else (None, 0)
        status = library.create(self._handle, manifest.abi, *options)
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, library.destroy, self._handle).atexit = False
        self._check(status)

    def run(self, arrays: list[Array]) -> list[Array]:
        if (shapes := [array.shape for array in arrays]) != self._input_shapes:
            self._reshape(shapes)
        outputs = new_arrays(self._library.manifest.outputs, self._output_shapes)
        for tensor, array in zip(self._tensors, arrays + outputs):
            tensor.data = address(array)
        self._call(Mode.CALLER_BUFFERS)
        return outputs

    def _reshape(self, shapes: list[tuple[int, ...]]) -> None:
        inputs.bind_sizes(self._library.manifest.inputs, shapes)
        self._input_shapes = None  # In case the library refuses the new ones.
        for tensor, shape in zip(self._inputs, shapes):
            for axis, size in enumerate(shape):
                tensor.shape[axis] = size
        self._call(Mode.SHAPES_ONLY)
        self._output_shapes = [tuple(tensor.shape[: tensor.ndim]) for tensor in self._outputs]
        self._input_shapes = shapes

    def _call(self, mode: Mode) -> None:
        ins, outs = self._inputs, self._outputs
        self._check(self._library.run(self._handle, ins, len(ins), outs, len(outs), mode))

    def _check(self, status: int) -> None:
        if status:
            message = ctypes.c_char_p()
            self._library.error(self._handle, message)
            raise _ERRORS.get(status, Error)((message.value or b"").decode(errors="replace"))


def _tensors(infos: Sequence[TensorInfo]) -> "ctypes.Array[abi.Tensor]":
    def tensor(info: TensorInfo) -> abi.Tensor:
        shape = (ctypes.c_int64 * len(info.shape))()
        return abi.Tensor(None, abi.CPU, 0, len(shape), *abi.dtype_of(info.dtype), shape)

    return (abi.Tensor * len(infos))(*map(tensor, infos))
