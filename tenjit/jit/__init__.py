"""`tenjit.jit`: the decorator, and the rules for when a call may reuse a compilation.

`function.py` keeps a function's compilations, `arguments.py` makes a call's cache key,
`specialization.py` chooses the symbolic sizes, and `signature.py` gives a `Model` the function's
parameters. `numpy` and `torch` do the tracing.

`import tenjit` loads this file, so it imports the rest only when that is needed.
"""

import functools
import sys
from collections.abc import Callable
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
