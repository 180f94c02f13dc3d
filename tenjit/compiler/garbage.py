"""Makes Python's collector of cycles run less often during a compilation.

A compilation builds millions of small objects that it keeps, so the collector would search them
again and again, and all that a framework such as PyTorch has loaded too: a tenth of the time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

#: How many new objects start a collection. Python's default is 700 or 2,000.
_THRESHOLD = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Of several blocks at once, the first sets the threshold and puts it back."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _THRESHOLD:
        yield
        return
    try:
        gc.set_threshold(_THRESHOLD)
        yield
    finally:
        if gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(usual)
