"""Traces a call again until the trace assumes nothing that is false of it."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from tenjit.errors import Error
from tenjit.jit.arguments import AbstractCall
from tenjit.jit.numpy.inputs import Assumptions
from tenjit.jit.numpy.tracing import Impure, NeedsReferences, Tracing
from tenjit.jit.specialization import LeafAxis, Specializer


@contextmanager
def settled(
    trace: Callable[..., Tracing],
    specializer: Specializer,
    arguments: AbstractCall,
    changing: set[LeafAxis],
) -> Iterator[Tracing]:
    """With as much symbolic as the function allows, of the `changing` axes and captured values."""
    assumed = Assumptions()
    while True:
        request = specializer.request(arguments, changing)
        with ExitStack() as stack:
            tracing = stack.enter_context(closing(trace(request=request, assumptions=assumed)))
            try:
                tracing.run()
            except (Impure, NeedsReferences):
                raise
            except Exception as error:  # Constants either work, or give the error that NumPy would.
                if tracing.varying:
                    assumed.fixed = None
                elif changing:
                    changing = set()
                elif tracing.tries_libraries and _needs_real_values(tracing, error):
                    raise Impure from None
                else:
                    raise
                continue
            if pinned := tracing.pinned_names():
                changing = {
                    (n, axis) for n, axis in changing if request.sizes[n][axis] not in pinned
                }
                assumed.fixed = None if assumed.fixed is None else assumed.fixed | pinned
            elif not (_will_vary(tracing, assumed) or _shares_memory(tracing, assumed)):
                yield tracing
                return


def _needs_real_values(tracing: Tracing, error: Exception) -> bool:
    """What the function did before an error of its own stays done. And a refusal may be about an
    array that a library holds, which the user cannot pass in another way."""
    if not isinstance(error, Error):
        return not tracing.is_flat
    is_about_a_value = re.search("known only when|cannot (be )?trace|depends on the", str(error))
    return bool(is_about_a_value) and tracing.watcher.has_library_arrays


def _will_vary(tracing: Tracing, assumed: Assumptions) -> bool:
    """Such as a counter, which is not worth compiling in even once."""
    names = [name for name in tracing.rewritten if tracing.history.expect_change(name)]
    return bool(names) and assumed.fixed is not None


def _shares_memory(tracing: Tracing, assumed: Assumptions) -> bool:
    """Once two arrays are known to be one, a trace can show that more about them matters."""
    layout, values = tracing.program.layout, tracing.values
    merged = {id(values[n]) for group in (*layout.aliases, *layout.identical) for n in group}
    strided = {id(values[n]) for n in layout.strided}
    is_news = not (merged <= assumed.merged and strided <= assumed.strided)
    assumed.merged |= merged
    assumed.strided |= strided
    return is_news
