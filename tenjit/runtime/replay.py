"""Repeats a call on other arrays of the same types and shapes, without running any Python.

`replay(recipe, inputs)` is generated code that Python calls as a built-in function. It checks the
inputs, makes the outputs, fills a frame and runs it. It returns the list of outputs; the frame, as
a `bytearray`, if the run failed; or None if it has done nothing, and Python has to make the call.
"""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tenjit.runtime.memory import keep_forever
from tenjit.runtime.usage import Usage

Replay: TypeAlias = Callable[[Sequence[Any]], list[Any] | bytearray | None]

REPLAY_SYMBOL = "tenjit_replay"
#: What it needs of the interpreter. It gets their addresses, as exported libraries hold it too.
PYTHON_API = (
    *("Py_IncRef", "Py_DecRef", "PyErr_Occurred", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PySequence_Tuple", "PyTuple_Size", "PyTuple_GetItem", "PyList_New", "PyList_SetItem"),
    *("PyByteArray_FromStringAndSize", "PyByteArray_AsString", "PyList_Size"),
    *("PyList_Append", "PyObject_CallObject", "PyObject_RichCompareBool"),
)
_METH_O = 8


class Recipe(IntEnum):
    """The first words of a recipe. Then come the dtype, rank and sizes of each input; for each
    output the function that makes it, or `~n` if it overwrites input n; and the frame."""

    API = 0
    RUN = 1
    # Python's objects.
    NONE = 2
    NDARRAY = 3
    ARENAS = 4
    TAKE_ARENA = 5
    # Counts, and places in the recipe.
    INPUT_COUNT = 6
    OUTPUT_COUNT = 7
    FRAME_WORDS = 8
    OUTPUTS_AT = 9
    FRAME_AT = 10
    # The words of the model's `Usage`, and the bytes of the outputs that a call makes.
    USAGE = 11
    OUTPUT_BYTES = 12
    INPUTS = 13


class _Words(np.ndarray[Any, Any]):
    #: All that the words point to.
    referents: Any


def no_replay(given: Sequence[Any]) -> None:
    return None


def new_replay(
    function: int,
    run: int,
    header: Sequence[int],
    inputs: Sequence[np.ndarray[Any, Any]],
    outputs: Sequence[Callable[[], Any] | int],
    output_bytes: int,
    arenas: list[Any],
    usage: Usage,
) -> Replay:
    """`function` is the address of `replay`. `header` is the frame up to its addresses. An output
    is a function that makes it, or the number of an input."""
    dtypes = [array.dtype for array in inputs]
    objects = [None, np.ndarray, arenas, arenas.pop]
    checks = [word for t, x in zip(dtypes, inputs) for word in (id(t), x.ndim, *x.shape)]
    makers = [~output if isinstance(output, int) else id(output) for output in outputs]
    frame = [*header, *[0] * (len(inputs) + len(outputs))]
    start = Recipe.INPUTS + len(checks)
    counts = len(inputs), len(outputs), len(frame), start, start + len(makers)
    words = [ctypes.addressof(_api()), run, *map(id, objects), *counts]
    words += ctypes.addressof(usage.words), output_bytes, *checks, *makers, *frame
    recipe = np.array(words, np.int64).view(_Words)
    recipe.referents = objects, dtypes, tuple(outputs), usage
    return _new_builtin(_definition(function), recipe, None)


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition(function: int) -> int:
    keep_forever(definition := _PyMethodDef(b"replay", function, _METH_O, None))
    return ctypes.addressof(definition)


@cache
def _api() -> "ctypes.Array[ctypes.c_void_p]":
    addresses = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in PYTHON_API]
    keep_forever(table := (ctypes.c_void_p * len(addresses))(*addresses))
    return table
