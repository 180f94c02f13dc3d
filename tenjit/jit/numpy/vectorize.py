"""`np.vectorize`, as a loop over the elements that is traced like the user's own code."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tenjit.frontends.numpy.context import ACTIVE, Abort


class Vectorized(np.vectorize):
    """The class that traced code sees in place of `np.vectorize`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is None or self.pyfunc is np._NoValue:
            return super().__call__(*args, **kwargs)
        return call_vectorized(self, args, kwargs)


def call_vectorized(instance: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace a call of a vectorized function. If that fails, NumPy makes the call, live."""
    trace: Any = ACTIVE.get()
    if instance.signature is None and not trace.is_live:
        excluded = [key for key in (*range(len(args)), *kwargs) if key in instance.excluded]
        loop, refusals = trace.watcher.wrap_constant(_each_element), len(trace.refusals)
        with suppress(*(Exception, Abort) * trace.tries_libraries):
            result = loop(instance.pyfunc, instance.otypes, excluded, args, kwargs)
            if len(trace.refusals) == refusals or not trace.tries_libraries:
                return result
    return trace.graph_break(np.vectorize.__call__, (instance, *args), kwargs)


def _each_element(
    function: Callable[..., Any],
    otypes: Any,
    excluded: Sequence[int | str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    keys = [key for key in given if key not in excluded]
    if not keys:
        return function(*args, **kwargs)
    arrays = np.broadcast_arrays(*[np.asarray(given[key]) for key in keys])
    flat = [array.ravel() for array in arrays]

    def apply(elements: Sequence[Any]) -> tuple[Any, ...]:
        values = {**given, **dict(zip(keys, elements))}
        result = function(*[values[n] for n in range(len(args))], **{k: values[k] for k in kwargs})
        return result if isinstance(result, tuple) else (result,)

    # As in NumPy, a trial on the first elements gives the types, and the rest are Python's numbers.
    types = otypes or [np.asarray(result).dtype for result in apply([x[0] for x in flat])]
    outputs = [np.empty(len(flat[0]), dtype) for dtype in types]
    for index in range(len(flat[0])):
        for output, result in zip(outputs, apply([x[index].item() for x in flat]), strict=True):
            output[index] = result
    results = tuple(output.reshape(arrays[0].shape) for output in outputs)
    return results if len(results) > 1 else results[0]
