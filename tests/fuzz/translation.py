"""Translates a case's NumPy steps for another front end.

A step's text is evaluated on `Proxy` objects, which record each NumPy call in a `Builder`. A proxy
also holds the array that NumPy computes, which gives the builder every type and rank.
"""

import operator
from functools import partial, partialmethod
from types import SimpleNamespace

import numpy as np

from tests.fuzz import oracle
from tests.fuzz.bounds import Approx
from tests.fuzz.cases import LETTERS, Block
from tests.fuzz.extensions import IN_NUMPY


class Inexpressible(ValueError):
    """The front end has no op that means what the step does."""


class Proxy(np.lib.mixins.NDArrayOperatorsMixin):
    """A value of the translated program. The `example` of an axis's size is a Python int."""

    def __init__(self, builder, name, example):
        self.builder, self.name, self.example = builder, name, example
        self.is_size = type(example) is int
        self.dtype, self.ndim = np.asarray(example).dtype, np.ndim(example)

    def __repr__(self):
        return self.name

    def __array_function__(self, function, types, args, kwargs):
        return self.builder.record(function.__name__, function, *args, **kwargs)

    def __array_ufunc__(self, ufunc, method, *args, out=None):
        if method != "__call__":
            return self.builder.record(f"{ufunc.__name__}_{method}", getattr(ufunc, method), *args)
        if ufunc is np.power and self.dtype == bool:
            raise Inexpressible("NumPy squares bools in another type than it raises them")
        examples = _examples(args)
        kinds = [type(x) if type(x) in (int, float) else x.dtype for x in examples]
        example, dtypes = ufunc(*examples), ufunc.resolve_dtypes((*kinds, None))
        if {np.dtype(np.int64), np.dtype(np.uint64)} <= set(dtypes):
            raise Inexpressible("only NumPy compares int64 with uint64")
        if all(kind is int for kind in kinds):
            example = int(example)
        operands = list(map(self.builder.converted, args, dtypes))
        if out:
            ufunc(*examples, out=out[0].example)
            return self.builder.in_place(ufunc.__name__, *operands, out[0])
        return self.builder.proxy(self.builder.ufunc(ufunc.__name__, *operands), example)

    def _method(self, name, *args, **kwargs):
        def function(x, *args, **kwargs):
            return getattr(x, name)(*args, **kwargs)

        return self.builder.record(name.strip("_"), function, self, *args, **kwargs)

    def astype(self, dtype):
        return self.builder.record("astype", lambda x, t: np.asarray(x).astype(t), self, dtype)

    @property
    def shape(self):
        sizes = enumerate(self.example.shape)
        return [self.builder.proxy(self.builder.size(self, axis), n) for axis, n in sizes]

    @property
    def mT(self):
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    T = mT


for _name in "__getitem__ __setitem__ all any copy max mean reshape sum transpose view".split():  # noqa: SIM905
    setattr(Proxy, _name, partialmethod(Proxy._method, _name))


def _examples(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_examples, x))
    return x.example if isinstance(x, Proxy) else x


class Builder:
    """A subclass has a method for each function that it can express, named as in NumPy or in
    `extensions.py`. The method returns the result's name; `self.example` is its NumPy value."""

    def __init__(self):
        ours = {name: f for name, f in IN_NUMPY.items() if callable(f) and f is not int}
        self.functions = IN_NUMPY | {k: partial(self.record, k, f) for k, f in ours.items()}
        self.functions |= {
            "np": SimpleNamespace(
                **vars(np) | {"arange": partial(self.record, "arange", np.arange)}
            ),
            "baked": lambda x: x,
            "sign": np.sign,
            "unwidened": self.unwidened,
        }

    def unwidened(self, name, x, y):
        return getattr(operator, name)(x, y if isinstance(y, Proxy) else x.dtype.type(y))

    def proxy(self, name, example):
        return Proxy(self, name, example)

    def record(self, name, function, *args, **kwargs):
        if not hasattr(self, name):
            raise Inexpressible(name)
        self.example = example = function(*_examples(args), **kwargs)
        return self.proxy(getattr(self, name)(*args, **kwargs), example)

    def converted(self, x, dtype):
        """`x`, a proxy or a Python number, as an operand of `dtype`."""
        if not isinstance(x, Proxy):
            return self.number(np.dtype(dtype).type(x))
        return x if x.dtype == dtype else x.astype(dtype)

    def widened(self, x):
        """`x` in the type of the result that is being recorded."""
        example = self.example
        x = self.converted(x, example.dtype)
        self.example = example
        return x

    def translate(self, steps, scope):
        """Record `steps`, and add a proxy for each result to `scope`."""
        for step in steps:
            if isinstance(step, Block):
                scope[step.name] = self.block(step, scope)
                continue
            operands = [scope.get(x, x) for x in step.operands]
            names = self.functions | dict(zip(LETTERS, operands))
            if not step.name:
                exec(step.text, names)
            elif step.single_op:
                example = eval(step.text, IN_NUMPY | dict(zip(LETTERS, _examples(operands))))
                single_ops = {
                    name: getattr(self, name) for name in SINGLE_OPS if hasattr(self, name)
                }
                known = step.single_op.partition("(")[0] in single_ops
                result = eval(step.single_op if known else step.text, names | single_ops)
                scope[step.name] = self.proxy(str(result), example)
            else:
                scope[step.name] = eval(step.text, names)

    def example_of(self, block, scope):
        arrays = {name: Approx.exactly(x.example) for name, x in scope.items()}
        return oracle.evaluate(block, arrays).value

    def block(self, block, scope):
        raise Inexpressible("control flow")

    def in_place(self, name, x, y, out):
        raise Inexpressible("an update in place")


#: The functions that a step's `single_op` may call.
SINGLE_OPS = ("softmax", "log_softmax", "layer_norm", "rms_norm", "gelu", "attention", "dequantize")


def as_axes(axis, x):
    return list(range(x.ndim)) if axis is None else np.atleast_1d(axis).tolist()


def keys_by_axis(key, x):
    """An index of slices, integers and `None`, as pairs of the axis that each acts on and itself.
    They are to be applied in order."""
    keys, axis = list(key) if isinstance(key, tuple) else [key], 0
    for each in keys:
        if each is ...:
            axis += x.ndim - sum(k is not None and k is not ... for k in keys)
            continue
        if not (isinstance(each, slice) and each == slice(None)):
            yield axis, each
        axis += not isinstance(each, int)
