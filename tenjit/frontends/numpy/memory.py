"""NumPy's mutable, aliasing memory on top of a functional graph.

A `Storage` holds the tensor that is an array's present content, and a write replaces that tensor. A
`StorageView` knows how to read its part of its parent and how to put it back, so a write through
any view is seen by all the others.

Memory that depends on no input is *constant*: it is a real array, on which NumPy itself works until
a run-time value is written into it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenjit.dialect import Tensor, TensorType
from tenjit.dialect.dims import Shape
from tenjit.dialect.types import Array, DType, bits_of
from tenjit.files import MappedWeights
from tenjit.frontends.numpy.context import current, unsupported, user_line

Memory: TypeAlias = "Storage | StorageView"


def as_constant(array: Array) -> Tensor:
    """A graph constant with a copy of `array`. A splat, as from `np.zeros`, is stored once."""
    return _frozen(array)[1]


def _frozen(array: Array) -> tuple[Array, Tensor]:
    """`as_constant`, and first the copy that it holds."""
    graph, shape = current().graph, TensorType(array.shape, array.dtype).shape
    if array.size > 1:
        bits = bits_of(array)
        if bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all():
            first = array.flat[:1].reshape(())
            return np.broadcast_to(first, array.shape), graph.constant(first).broadcast_to(shape)
    copy = array if MappedWeights.hold(array) else array.copy()
    return copy, graph.constant(copy)


def _is_same(a: Array, b: Array) -> bool:
    return a is b or (a.dtype == b.dtype and np.array_equal(bits_of(a), bits_of(b)))


class ViewCall(NamedTuple):
    """The call that made a view, which can be repeated on the real array."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Which of several results it is.
    item: int | None


class IndexedWrite(NamedTuple):
    """A write that can be repeated on the real array, as `target[key] = value`."""

    target: Any
    key: Any
    value: Tensor
    #: Whether `key` is a mask, and `value` has all of the target's elements.
    is_masked: bool = False


class Storage:
    """The memory that an array owns."""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        content: Tensor | Array | Callable[[], Tensor],
        contiguous: bool = False,
    ) -> None:
        """`content` may be a function, which is called when the content is first read."""
        self._shape, self.dtype, self._content = shape, dtype, content
        #: Whether NumPy's array would certainly be row-major.
        self.contiguous = contiguous
        #: Whether a reshape of it was taken for a view, which holds only if it is row-major.
        self.reshaped = False
        #: Each write so far. None stands for one that cannot be repeated by indexing.
        self.writes: list[IndexedWrite | None] = []
        #: The source of the real array, if there is one.
        self.source: Any = None
        #: Whether that is in the other byte order, and whether the function read our dtype.
        self.is_swapped = self.dtype_was_read = False
        self.load = content if callable(content) else None
        #: The storages that may be this same memory, itself included.
        self.aliases = [self]
        #: The line of a write to an alias, which may or may not have changed this too.
        self.stale_since: str | None = None
        self._snapshot: tuple[Array, Tensor] | None = None

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def rank(self) -> int:
        return len(self._shape)

    @property
    def storage(self) -> Storage:
        return self

    @property
    def constant(self) -> Array | None:
        self.check_fresh()
        return self._content if isinstance(self._content, np.ndarray) else None

    def may_alias(self, other: Storage) -> None:
        """Record that NumPy may or may not have copied `other` to make this, depending on strides.
        A write to either then makes the other stale, and using that is refused."""
        self.aliases = other.aliases
        self.aliases.append(self)

    def check_fresh(self) -> None:
        if self.stale_since:
            raise unsupported(
                f"cannot tell whether the update at {self.stale_since} reaches another array, "
                "because a reshape may or may not have copied it: call .copy() before updating"
            )

    def read(self) -> Tensor:
        if (constant := self.constant) is not None:
            if self._snapshot is None or not _is_same(self._snapshot[0], constant):
                self._snapshot = _frozen(constant)
            return self._snapshot[1]
        if callable(self._content):
            self._content = self._content()
        assert isinstance(self._content, Tensor)
        return self._content

    def write(self, value: Tensor) -> None:
        if (constant := self.constant) is not None and not constant.flags.writeable:
            raise unsupported("the array is read-only, as all that `compile` captures are")
        if self.dtype_was_read:
            raise unsupported(
                "the array is in the other byte order: convert it with astype() first"
            )
        self._content = value
        self.writes.append(None)
        for alias in self.aliases:
            if alias is not self:
                alias.stale_since = user_line()

    def restart(self) -> None:
        """Forget the graph at a graph break, which has made the writes in the real array."""
        self.writes, self._snapshot = [], None
        if self.load and not isinstance(self._content, np.ndarray):
            self._content = self.load
            self._shape = self.source.value.shape if self.source else self._shape


class StorageView:
    """A part or a rearrangement of a storage, or of another view."""

    def __init__(
        self,
        parent: Memory,
        get: Callable[[Tensor], Tensor],
        put: Callable[[Tensor, Tensor], Tensor] | None,
        contiguous: bool = False,
    ) -> None:
        """`get(whole)` reads the part. `put(whole, part)` returns `whole` with the part replaced,
        and is None for a read-only view."""
        self.parent, self._get, self._put = parent, get, put
        self.storage: Storage = parent.storage
        self.dtype: DType = parent.dtype
        self.contiguous: bool = contiguous and parent.contiguous
        #: NumPy's own view, if the parent was constant.
        self.array: Array | None = None
        #: The storage's content at the last read, and this view of it.
        self._last: tuple[Tensor, Tensor] | None = None

    @property
    def constant(self) -> Array | None:
        return None if self.storage.constant is None else self.array

    @property
    def shape(self) -> Shape:
        return self.read().shape if self.array is None else self.array.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def read(self) -> Tensor:
        # This and `write` are loops, as a chain of views may be longer than Python's stack.
        content = tensor = self.storage.read()
        outdated: list[StorageView] = []
        view: Memory = self
        while isinstance(view, StorageView):
            if view._last and view._last[0] == content:
                tensor = view._last[1]
                break
            outdated.append(view)
            view = view.parent
        for view in reversed(outdated):
            tensor = view._get(tensor)
            view._last = content, tensor
        return tensor

    def write(self, value: Tensor) -> None:
        view: Memory = self
        while isinstance(view, StorageView):
            if view._put is None:
                raise ValueError("assignment destination is read-only")
            value = view._put(view.parent.read(), value)
            view = view.parent
        view.write(value)
