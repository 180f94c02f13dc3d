"""`tenjit.jit`: the decorator, and the rules for when a call may reuse a compilation.

`function.py` keeps a function's compilations, `arguments.py` makes a call's cache key,
`specialization.py` chooses the symbolic sizes, and `signature.py` gives a `Model` the function's
parameters. `numpy` and `torch` do the tracing.

`import tenjit` loads this file, so it imports the rest only when that is needed.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tenjit.errors import Error


def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function or a module when it is called. `options` are `tenjit.Options`' fields."""
    from tenjit.jit.function import Jitted
    from tenjit.options import Options

    chosen = Options.from_keywords(options)
    if fn is None:
        return functools.partial(jit, **options)
    if not callable(fn):
        raise Error(f"jit takes a function, got {type(fn).__name__}")
    if isinstance(fn, getattr(sys.modules.get("torch.nn"), "Module", ())):
        from tenjit.jit.torch.module import jit_module

        return jit_module(fn, chosen)  # type: ignore[arg-type]
    return Jitted(fn, chosen)


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Any:
    """A compiled function that gives the gradient of the scalar that the NumPy function `fn`
    returns, by the arguments at `argnums`. With `has_aux`, `fn` returns `(value, aux)`, and the new
    function `(gradient, aux)`."""
    return _differentiated(fn, argnums, has_aux, False, options)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, **options: Any
) -> Any:
    """As `grad`, but the new function returns what `fn` does, and then the gradient."""
    return _differentiated(fn, argnums, has_aux, True, options)


def _differentiated(
    fn: Any, argnums: int | Sequence[int], has_aux: bool, with_value: bool, options: dict[str, Any]
) -> Any:
    from tenjit.jit.numpy.gradient import GradientFunction
    from tenjit.jit.numpy.tracing import is_tracing

    function = GradientFunction(fn, argnums, has_aux, with_value)
    if is_tracing():  # It becomes a part of the function that is being traced.
        return function
    return jit(functools.update_wrapper(function, fn, updated=()), **options)
