"""Compares a jitted function with the same function run by NumPy."""

import copy
import dataclasses
import functools
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np

import tenjit
from tenjit.compiler import driver
from tenjit.dialect.interpreter import interpret
from tenjit.jit.numpy.tracing import FunctionTrace, stable_trace
from tenjit.jit.specialization import Specializer, ValueHistory
from tenjit.passes.differentiate import Differentiate

#: A few units in the last place, and room for sums in another order.
TOLERANCE = {np.float16: 4e-3, np.float32: 4e-6, np.float64: 2e-14}


def sample(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.issubdtype(dtype, np.floating):
        return rng.standard_normal(shape).astype(dtype)
    if np.issubdtype(dtype, np.complexfloating):
        return (rng.standard_normal((*shape, 2)) @ [1, 1j]).astype(dtype)
    if dtype is bool:
        return rng.random(shape) < 0.5
    return rng.integers(0 if np.dtype(dtype).kind == "u" else -9, 10, shape).astype(dtype)


def assert_same(got, want, exact=False, where="result"):
    """Structure, types, dtypes, shapes and values. `exact` includes the signs of zeros."""
    assert type(got) is type(want), f"{where}: {type(got)} is not {type(want)}"
    if dataclasses.is_dataclass(want):
        got, want = vars(got), vars(want)
    if isinstance(want, dict):
        assert list(got) == list(want), where
        for key in want:
            assert_same(got[key], want[key], exact, f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for place, pair in enumerate(zip(got, want)):
            assert_same(*pair, exact, f"{where}[{place}]")
    elif isinstance(want, np.ndarray | np.generic | float | complex):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        if exact and want.dtype.kind == "c":
            assert_same((got.real, got.imag), (want.real, want.imag), exact, where)
        elif exact or want.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, want, err_msg=where)
            zeros = want == 0
            assert (np.signbit(got[zeros]) == np.signbit(want[zeros])).all(), f"{where}: zeros"
        else:
            tolerance = TOLERANCE[want.real.dtype.type]
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=where)
    else:
        assert got == want, where


class Interpreted:
    """Stands in for a jitted function: traces it, and has the dialect's interpreter run the graph.

    That costs no compilation. With `symbolic`, every axis that the function allows is a symbol.
    """

    compile = None

    def __init__(self, function, symbolic=False):
        self.__wrapped__, self._symbolic = function, symbolic

    def __call__(self, *args, **kwargs):
        specializer = Specializer(self.__wrapped__, tenjit.Options(), snapshot=False)
        arguments, leaves = specializer.parameters.split(args, kwargs)
        axes = {(n, axis) for n, s in enumerate(arguments.avals) for axis in range(len(s.sizes))}
        trace = functools.partial(
            FunctionTrace, self.__wrapped__, leaves=leaves, history=ValueHistory()
        )
        with stable_trace(
            trace, specializer, arguments, axes if self._symbolic else set()
        ) as tracing:
            self.graph = tracing.graph
            return tracing.program.run(SimpleNamespace(execute=self._execute), tracing.values)

    def _execute(self, inputs):
        Differentiate().run(self.graph)
        return [np.array(output) for output in interpret(self.graph, inputs)]


def check(function, *args, exact=False, **kwargs):
    """Call `function` both ways, and compare the results and what became of the arguments."""
    jitted = function if hasattr(function, "compile") else tenjit.jit(function)
    theirs = copy.deepcopy((args, kwargs))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        want = jitted.__wrapped__(*theirs[0], **theirs[1])
    assert_same(jitted(*args, **kwargs), want, exact)
    assert_same((args, kwargs), theirs, exact, "arguments")
    return jitted


def agree(story, warns=0, compilations=None):
    """`story(jit)` yields what it observes, which is the same with `jit` as without. It gets so
    many warnings, and makes at most so many compilations."""
    want = [copy.deepcopy(seen) for seen in story(lambda function, **_: function)]
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        mock.patch.object(driver, "compile_graph", wraps=driver.compile_graph) as compiling,
    ):
        got = [copy.deepcopy(seen) for seen in story(tenjit.jit)]
    assert want
    assert_same(got, want)
    ours = [str(w.message) for w in warned if "tenjit" in w.filename]
    assert len(ours) == warns, ours
    assert compilations is None or compiling.call_count <= compilations
    return ours
