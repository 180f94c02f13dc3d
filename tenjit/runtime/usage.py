"""When to give back the memory that is kept between calls.

A call is *small* if it needs a fraction of what is kept. Only a run of them frees it, so calls that
alternate in size fault no pages. `replay`, the CUDA runtime and library.c follow the same rule.
"""

import ctypes

#: A small call needs less than one part in so many, of at least so many bytes.
SLACK, WORTH_FREEING = 4, 4 << 20
#: How many must come in a row.
PATIENCE = 64
#: The words of a `Usage`.
PEAK, SMALL_CALLS = range(2)


class Usage:
    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * 2)()

    def has_shrunk(self, held: int, needed: int) -> bool:
        """Note the bytes of a call, and tell whether to free all that is kept."""
        words = self.words
        words[PEAK] = peak = max(words[PEAK], held)
        is_small = peak >= WORTH_FREEING and needed < peak // SLACK
        words[SMALL_CALLS] = count = words[SMALL_CALLS] + 1 if is_small else 0
        if count > PATIENCE:
            words[PEAK] = words[SMALL_CALLS] = 0
        return count > PATIENCE
