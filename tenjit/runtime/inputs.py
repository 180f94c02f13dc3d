"""Checks a call's arguments against the signature, before any native code sees them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.errors import InputError, memory_for
from tenjit.runtime.artifact import TensorInfo

Array = np.ndarray[Any, Any]
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


class Binder:
    """Matches a call's positional and keyword arguments to the model's inputs."""

    def __init__(self, inputs: Sequence[TensorInfo]) -> None:
        self._inputs, self._names = inputs, [info.name for info in inputs]

    def bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        names = self._names
        if len(args) + len(named) == len(names):
            if not named:
                return args
            if all(map(named.__contains__, rest := names[len(args) :])):
                return (*args, *map(named.__getitem__, rest))
        if len(args) > len(names):
            problem = f"got {len(args)} inputs"
        elif unknown := [name for name in named if name not in names]:
            problem = f"there is no input {unknown[0]!r}"
        elif repeated := [name for name in names[: len(args)] if name in named]:
            problem = f"the input {repeated[0]!r} is given twice"
        else:
            missing = next(name for name in names[len(args) :] if name not in named)
            problem = f"the input {missing!r} is missing"
        expected = ", ".join(f"{info.name!r} ({info})" for info in self._inputs) or "none"
        raise InputError(f"{problem}: the model takes {expected}")


def as_arrays(inputs: Sequence[TensorInfo], given: Sequence[Any]) -> list[Array]:
    return [as_array(*pair) for pair in zip(inputs, given, strict=True)]


def as_array(info: TensorInfo, given: Any) -> Array:
    """Convert `given` to a row-major array of the input's type. Raises if a value could change."""
    if type(given) is np.ndarray and given.dtype == info.dtype:
        flags = given.flags
        if flags.c_contiguous and flags.aligned:
            return given
    if is_on_gpu(given):
        raise InputError(
            f"the input {info.name!r} is on a GPU, and the model is for the CPU: copy it, or"
            " compile with device='cuda'"
        )
    if isinstance(given, np.ma.MaskedArray):
        raise InputError(f"the input {info.name!r} is a masked array, whose mask would be lost")
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the input {info.name!r} must be {info}: {error}") from None
    # Python's numbers have no width, so they may take any type of their kind that holds them.
    plain = isinstance(given, list | tuple | int | float | complex) and not isinstance(
        given, np.generic
    )
    if not (_holds_values(info.dtype, array) if plain else _holds_type(info.dtype, array.dtype)):
        raise InputError(
            f"the input {info.name!r} must be {info.dtype}, and converting {array.dtype} could"
            f" lose values: if that is fine, cast it with .astype({str(info.dtype)!r})"
        )
    with memory_for(f"a copy of {info.name!r}"):
        return np.require(array, info.dtype, ["C", "A", "E"])


def bind_sizes(inputs: Sequence[TensorInfo], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Check the inputs' shapes, and return the size of each symbol."""
    sizes: dict[str, int] = {}
    origin: dict[str, str] = {}
    for info, shape in zip(inputs, shapes):
        problem = f"the input {info.name!r} must be {info}, got shape {list(shape)}"
        if len(shape) != len(info.shape):
            raise InputError(f"{problem}, of rank {len(shape)} and not {len(info.shape)}")
        for expected, size in zip(info.shape, shape):
            if isinstance(expected, int):
                if size != expected:
                    raise InputError(problem)
            elif sizes.setdefault(expected, size) != size:
                earlier = f"{expected} is {sizes[expected]} in {origin[expected]!r}"
                raise InputError(f"{problem}, while {earlier}")
            else:
                origin.setdefault(expected, info.name)
    return sizes


def is_on_gpu(given: Any) -> bool:
    if type(given) is np.ndarray or isinstance(given, type):
        return False
    if hasattr(type(given), "is_cuda"):  # torch has no DLPack device for some of its tensors.
        return bool(given.is_cuda)
    if hasattr(type(given), "__dlpack_device__"):
        return given.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    return hasattr(given, "__cuda_array_interface__")


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name == "bfloat16"


def _holds_type(wanted: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Whether `wanted` can represent every value of the type `given`."""
    # NumPy calls int64 to float64 safe, which it is not.
    part = wanted.itemsize // (2 if wanted.kind == "c" else 1)
    too_wide = given.kind in "iu" and _is_float(wanted) and given.itemsize >= part
    return np.can_cast(given, wanted, "safe") and not too_wide


def _holds_values(wanted: np.dtype[Any], array: Array) -> bool:
    """Whether `wanted` can represent `array`. Floats may round, but not overflow."""
    if wanted.kind == "c" and array.dtype.kind in "biufc":
        part = np.finfo(wanted).dtype
        return _holds_values(part, array.real) and _holds_values(part, array.imag)
    if array.dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        if array.dtype.kind == "f" and _is_float(wanted):
            return np.array_equal(np.isfinite(converted), np.isfinite(array))
        same_signs = np.array_equal(converted < 0, array < 0)
        return same_signs and np.array_equal(converted.astype(array.dtype), array)
