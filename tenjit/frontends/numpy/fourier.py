"""`np.fft`, and the same functions of `scipy.fft`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, fourier, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BFLOAT16, COMPLEXES, FLOAT32, FLOAT64, INEXACT
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import as_array, as_axis_list, as_sequence, as_tensor
from tenjit.frontends.numpy.tracers import FUNCTIONS, SymInt, Tracer, as_dim, call, implements

#: For each `norm`, the power of the length that the forward transform divides by.
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _transform(name: str, a: Any, s: Any, axes: Any, norm: Any) -> Tensor:
    """The transform that `np.fft` calls `name`, along several axes."""
    if norm not in _POWERS:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", got {norm!r}')
    x, power = as_tensor(a), 1 - _POWERS[norm] if name.startswith("i") else _POWERS[norm]
    # A Hermitian signal has a real spectrum: these are the real transforms, conjugated.
    kind: ops.FftKind = {"hfft": "irfft", "ihfft": "rfft"}.get(name, name)  # type: ignore[assignment]
    if kind == "rfft" and x.dtype in COMPLEXES:
        raise TypeError(f"{name} takes real numbers, and not {x.dtype}")
    if x.dtype == BFLOAT16:  # The precision that NumPy takes for it varies with the function.
        raise unsupported(f"{name} of bfloat16 cannot be traced: convert it to float32 first")
    sizes = None if s is None else as_sequence(s)
    axes = as_axis_list(range(-len(sizes), 0) if axes is None and sizes else axes, x.rank)
    if sizes is not None and len(sizes) != len(axes):
        raise ValueError("the shape and the axes have different lengths")
    lengths = [x.shape[axis] for axis in axes]
    if kind == "irfft":
        lengths[-1] = 2 * (lengths[-1] - 1)
    for number, size in enumerate(sizes or ()):
        lengths[number] = lengths[number] if size is None else as_dim(size)
    x = x if x.dtype in INEXACT or not axes else x.astype(FLOAT64)
    y = fourier.transform_axes(fn.conj(x) if name == "hfft" else x, kind, axes, lengths, power)
    return fn.conj(y) if name == "ihfft" else y


def _whole_axes(a: Any, s: Any, axes: Any) -> Any:
    """`s`, in which -1 stands for the size of the axis."""
    if s is None:
        return None
    sizes, shape = as_sequence(s), as_array(a).shape
    axes = as_axis_list(range(-len(sizes), 0) if axes is None else axes, len(shape))
    is_whole = (isinstance(size, int | np.integer) and size == -1 for size in sizes)
    return [shape[axes[n]] if whole else sizes[n] for n, whole in enumerate(is_whole)]


def _result(y: Tensor, a: Any, keeps_halves: bool) -> Tracer:
    """NumPy's real result has the precision of the argument. SciPy's is never a half."""
    dtype = as_array(a).dtype
    return Tracer.owning(
        y.astype(dtype) if keeps_halves and y.dtype == FLOAT32 and dtype.kind == "f" else y
    )


def _functions(name: str, is_numpy: bool) -> dict[str, Callable[..., Tracer]]:
    """The transform `name` along one, two and any number of axes."""

    def one(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Tracer:
        return _result(_transform(name, a, None if n is None else [n], [axis], norm), a, is_numpy)

    def many(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Tracer:
        y = _transform(name, a, _whole_axes(a, s, axes), axes, norm)
        return _result(y, a, is_numpy and len(as_axis_list(axes, y.rank)) == 1)

    def two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Tracer:
        return many(a, s, axes, norm)

    return {name: one, f"{name}2": two, f"{name}n": many}


def _with_scipys_options(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
    """Drop `overwrite_x` and `workers`, which change no result."""

    def wrapper(
        x: Any, *args: Any, overwrite_x: Any = False, workers: Any = None, **options: Any
    ) -> Any:
        return function(x, *args[:3], **options)

    return wrapper


#: The functions of `scipy.fft`, by name.
SCIPY: dict[str, Callable[..., Tracer]] = {}
for _kind in "fft", "ifft", "rfft", "irfft", "hfft", "ihfft":
    for _name, _function in _functions(_kind, is_numpy=True).items():
        if hasattr(np.fft, _name):
            FUNCTIONS[getattr(np.fft, _name)] = _function
    for _name, _function in _functions(_kind, is_numpy=False).items():
        SCIPY[_name] = _with_scipys_options(_function)


def _shift(sign: int, x: Any, axes: Any = None) -> Any:
    x = as_array(x)
    axes = as_axis_list(axes, x.ndim)
    return call(np.roll, x, [sign * (x.shape[axis] // 2) for axis in axes], axes) if axes else +x


FUNCTIONS[np.fft.fftshift] = SCIPY["fftshift"] = partial(_shift, 1)
FUNCTIONS[np.fft.ifftshift] = SCIPY["ifftshift"] = partial(_shift, -1)


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Any:
    count = as_dim(n)
    k = fn.iota(current().graph, count)
    return Tracer.owning(fn.where(k < (count + 1) // 2, k, k - count)) * (1.0 / (n * d))


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0) -> Any:
    return call(np.arange, SymInt.of(dims.floordiv(as_dim(n), 2) + 1)) * (1.0 / (n * d))


SCIPY |= {"fftfreq": fftfreq, "rfftfreq": rfftfreq}
