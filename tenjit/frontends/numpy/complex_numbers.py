"""The parts of complex numbers. Their arithmetic is that of any other type."""

import math
from typing import Any

import numpy as np

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.dialect.types import COMPLEXES, real_dtype
from tenjit.frontends.decompositions import arithmetic
from tenjit.frontends.numpy.conversion import as_array, as_tensor
from tenjit.frontends.numpy.tracers import FUNCTIONS, Form, Tracer, call, implements


def _part(z: Tracer, is_real: bool) -> Tracer:
    """`z.real` or `z.imag`, which for an array is a view that can be written to."""
    get = fn.real if is_real else fn.imag
    if z.form is not Form.ARRAY:
        return Tracer.owning(get(z.tensor), z.form)

    def put(whole: Tensor, part: Tensor) -> Tensor:
        return fn.from_parts(*((part, fn.imag(whole)) if is_real else (fn.real(whole), part)))

    view = z.viewed(get, put)
    view.memory.dtype = real_dtype(z.dtype)
    return view


def _as_tracer(value: Any) -> Tracer:
    return value if isinstance(value, Tracer) else as_array(value)


@implements(np.real)
def real(val: Any) -> Any:
    return _part(_as_tracer(val), is_real=True) if np.iscomplexobj(val) else val


@implements(np.imag)
def imag(val: Any) -> Any:
    if np.iscomplexobj(val):
        return _part(_as_tracer(val), is_real=False)
    return Tracer(call(np.zeros_like, val).memory, _as_tracer(val).form)


@implements(np.ndarray.conj, np.ndarray.conjugate)
def conjugate(val: Tracer) -> Tracer:
    return Tracer.owning(fn.conj(val.tensor), val.form) if val.dtype in COMPLEXES else val


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Tracer:
    x = as_tensor(z)
    x = x.astype(np.angle(np.zeros((), x.dtype)).dtype) if x.dtype not in COMPLEXES else x
    radians = arithmetic.angle(x)
    return Tracer.result(radians * (180 / math.pi) if deg else radians)


FUNCTIONS[np.iscomplexobj] = lambda x: as_array(x).dtype in COMPLEXES
FUNCTIONS[np.isrealobj] = lambda x: as_array(x).dtype not in COMPLEXES
FUNCTIONS[np.iscomplex] = lambda x: imag(as_array(x)) != 0
FUNCTIONS[np.isreal] = lambda x: imag(as_array(x)) == 0
