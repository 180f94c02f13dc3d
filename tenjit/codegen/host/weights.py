"""The block that holds a model's weights, which a thread fills while code is being generated."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.types import Array, bits_of
from tenjit.runtime.artifact import ALIGNMENT
from tenjit.runtime.memory import HUGE_PAGE, allocate

#: Takes a block's size and its bytes, piece by piece. Returns the block, or None to decline.
Storage = Callable[[int, Iterable[Array]], Array | None]

#: After each piece, the thread may wait 5 ms for the GIL.
_PIECE_BYTES = 8 * HUGE_PAGE

_storage: ContextVar[Storage | None] = ContextVar("storage", default=None)


@contextmanager
def weights_kept_in(storage: Storage) -> Iterator[None]:
    """Inside the `with`, a `WeightBlock` is offered to `storage` before it takes any memory."""
    token = _storage.set(storage)
    try:
        yield
    finally:
        _storage.reset(token)


class WeightBlock:
    """All the constants that kernels read, each aligned. Their offsets are available at once."""

    def __init__(self, graph: Graph) -> None:
        self.offsets: dict[Tensor, int] = {}
        self.size, arrays, storage = 0, [], _storage.get()
        for tensor in graph.tensors():
            if (array := tensor.constant) is not None:
                self.offsets[tensor] = self.size
                self.size += _padded_bytes(array)
                arrays.append(array)

        def fill() -> Array:
            stored = storage(self.size, _in_pieces(arrays)) if storage else None
            return _joined(arrays) if stored is None else stored

        worker = ThreadPoolExecutor(1)
        self._block = worker.submit(fill)
        worker.shutdown(wait=False)

    @property
    def data(self) -> Array:
        return self._block.result()


def _padded_bytes(array: Array) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT


def _joined(arrays: Sequence[Array]) -> Array:
    block, offset = allocate(sum(map(_padded_bytes, arrays))), 0
    for array in arrays:
        bits = bits_of(array)  # NumPy has fast loops only for its own types.
        block[offset : offset + bits.nbytes].view(bits.dtype).reshape(bits.shape)[...] = bits
        offset += _padded_bytes(array)
    return block


def _in_pieces(arrays: Iterable[Array]) -> Iterator[Array]:
    """`_joined(arrays)`, cut between huge pages. A file gets those only from whole writes."""
    waiting, size = [], 0
    for array in arrays:
        waiting.append(array)
        if (size := size + _padded_bytes(array)) >= _PIECE_BYTES:
            piece, whole = _joined(waiting), size - size % HUGE_PAGE
            yield piece[:whole]
            waiting, size = [piece[whole:]], size - whole
    yield _joined(waiting)
