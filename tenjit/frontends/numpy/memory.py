"""NumPy's mutable, aliasing memory on top of a functional graph.

A `Storage` holds the tensor that is an array's present content, and a write replaces that tensor. A
`StorageView` knows how to read its part of its parent and how to put it back, so a write through
any view is seen by all the others.

Memory that depends on no input is *constant*: it is a real array, on which NumPy itself works until
a run-time value is written into it.

Where paths meet, a variable may hold one array or another, and then gets a *chosen* storage. Each
storage that it may turn out to be is its *twin*, and their identities tell at run time if it is. A
write goes through to the newer twins at once. The older ones *follow* when they are read, so that a
loop that swaps two buffers does not copy them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenjit.dialect import Tensor, TensorType, dims, indexing
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.types import INT64, Array, DType, bits_of
from tenjit.files import MappedWeights
from tenjit.frontends.numpy.context import ACTIVE, Region, current, unsupported, user_line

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


class Saved(NamedTuple):
    """A storage as a region found it."""

    attributes: dict[str, Any]
    writes: int
    #: A copy of its constant, which NumPy may write to.
    elements: Array | None


def _open(storages: Iterable[Storage]) -> list[Storage]:
    return [storage for storage in storages if storage.region.is_open]


class Storage:
    """The memory that an array owns."""

    #: For a Python int: the least and the greatest value that it can have, if that is known.
    bounds: tuple[int, int] | None = None
    #: For a chosen storage: the `serial` of the twin that it is, or minus that of the storage that
    #: it is a view of, or else another number. A view's `layout` is its offset and its strides.
    identity: Tensor | None = None
    layout: Tensor | None = None
    #: For a chosen storage: whether it does share memory with one of its `overlaps`.
    is_overlapping: Tensor | None = None
    #: For a chosen storage: the others that it is one of, with None for any that is not known.
    choices: frozenset[Storage | None] | None = None
    #: Whether its older twins have to follow it.
    is_leading = False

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
        self.region, self.serial = (trace := current()).region, next(trace.serials)
        self._twins: list[Storage] = []
        self._overlaps: list[Storage] = []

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
        if not isinstance(self._content, np.ndarray) or self.twins or self.overlaps:
            return None
        self._save()
        return self._content

    def may_alias(self, other: Storage) -> None:
        """Record that NumPy may or may not have copied `other` to make this, depending on strides.
        A write to either then makes the other stale, and using that is refused."""
        self.aliases = other.aliases
        self.aliases.append(self)

    def check_fresh(self) -> None:
        if self.stale_since:
            raise unsupported(
                f"cannot tell whether the update at {self.stale_since} reaches another array, "
                "because a reshape may or may not have copied it, or a branch or a loop has chosen "
                "it: call .copy() before updating"
            )
        if not self.region.is_open:
            raise unsupported("this value was kept from a loop or a branch, where it cannot leave")

    def read(self) -> Tensor:
        self.check_fresh()
        return self.content()

    def content(self) -> Tensor:
        """`read`, even if it is stale."""
        tensor = self._own_content()
        for leader in self.leaders:
            tensor = fn.where(leader.is_same_as(self), leader._own_content(), tensor)
        return tensor

    def _own_content(self) -> Tensor:
        if isinstance(content := self._content, np.ndarray):
            if self._snapshot is None or not _is_same(self._snapshot[0], content):
                with current().outermost():
                    self._snapshot = _frozen(content)
            return self._snapshot[1]
        if callable(content):
            if not self.load:
                self._save()
            self._content = content = content()
        if (trace := ACTIVE.get()) and trace.region is not self.region:
            trace.region.reads_data = True
        return content

    def write(self, value: Tensor) -> None:
        self.check_fresh()
        for storage in self, *self.twins:
            if isinstance(content := storage._content, np.ndarray) and not content.flags.writeable:
                raise unsupported("the array is read-only, as all that `compile` captures are")
        if self.dtype_was_read:
            raise unsupported(
                "the array is in the other byte order: convert it with astype() first"
            )
        for twin in self.twins:
            if twin.serial > self.serial:
                twin.replace(fn.where(twin.is_same_as(self), value, twin.content()))
        self.is_leading = True
        self.replace(value)

    def replace(self, value: Tensor) -> None:
        """`write`, for a caller that sees to the twins itself."""
        self._save()
        self._content = value
        self.writes.append(None)
        for other in self.neighbours:
            other.make_stale(user_line())

    def make_stale(self, line: str) -> None:
        self._save()
        self.stale_since = line

    # Storages that a branch or a loop has chosen

    @property
    def twins(self) -> list[Storage]:
        return self._twins and _open(self._twins)

    @property
    def overlaps(self) -> list[Storage]:
        """The storages that may share memory with it in some other way, as through a view."""
        return self._overlaps and _open(self._overlaps)

    @property
    def leaders(self) -> list[Storage]:
        return [twin for twin in self.twins if twin.serial > self.serial and twin.is_leading]

    @property
    def neighbours(self) -> list[Storage]:
        """The storages that a write to it makes stale."""
        aliases = (x for each in (self, *self.twins) for x in each.aliases if x is not each)
        return [*_open(aliases), *self.overlaps]

    def identify(self) -> Tensor:
        return self.identity or current().graph.constant(self.serial, INT64)

    def is_same_as(self, twin: Storage) -> Tensor:
        return self.identify().equal(twin.identify())

    def link(self, other: Storage, is_twin: bool) -> None:
        for a, b in (self, other), (other, self):
            (a._twins if is_twin else a._overlaps).append(b)

    # Undoing what a region did

    def _save(self) -> None:
        if not (trace := ACTIVE.get()) or not trace.is_in_region:
            return
        if trace.region is not self.region and self not in trace.region.saved:
            if self.load and callable(self._content):
                self._content = self._content()  # An input is added only once.
            content = self._content
            elements = None
            if isinstance(content, np.ndarray) and content.flags.writeable:
                elements = np.copy(content)
            trace.region.saved[self] = Saved({**vars(self)}, len(self.writes), elements)

    def has_changed(self, saved: Saved) -> bool:
        return len(self.writes) > saved.writes or not self._has_elements(saved)

    @staticmethod
    def _has_elements(saved: Saved) -> bool:
        if (old := saved.elements) is None:
            return True
        new = saved.attributes["_content"]
        return _is_same(old, new) if old.dtype.kind in "biufc" else old.tobytes() == new.tobytes()

    def restore(self, saved: Saved) -> None:
        if not self._has_elements(saved):
            saved.attributes["_content"][...] = saved.elements
        lasting = {"reshaped": self.reshaped, "is_leading": self.is_leading}
        vars(self).update(saved.attributes, **lasting)
        del self.writes[saved.writes :]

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
        self.region: Region = current().region
        #: The storage's content at the last read, this view of it, and where that was.
        self._last: tuple[Tensor, Tensor, Region] | None = None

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
            if view._last and view._last[2].is_open and view._last[0] == content:
                tensor = view._last[1]
                break
            outdated.append(view)
            view = view.parent
        for view in reversed(outdated):
            tensor = view._get(tensor)
            view._last = content, tensor, current().region
        return tensor

    def _chain(self) -> list[StorageView]:
        chain = [self]
        while isinstance(parent := chain[-1].parent, StorageView):
            chain.append(parent)
        return chain

    def _part(self, whole: Tensor) -> Tensor:
        return reduce(lambda tensor, view: view._get(tensor), reversed(self._chain()), whole)

    def _is_plain(self) -> bool:
        """Whether an index map is all that it is."""
        return self.storage.content().base == self.read().base

    def layout(self) -> list[Dim] | None:
        """Its offset and strides among the storage's row-major elements, if those are certain."""
        if self.storage.reshaped or not (self._is_plain() and all(x._put for x in self._chain())):
            return None
        shape = self.storage.shape
        positions = self._part(fn.iota(current().graph, dims.product(shape)).reshape(shape))
        axes = indexing.identity(positions.shape)
        strides: list[Any] = [indexing.stride(positions.locate(axes)[1], axis) for axis in axes]
        return None if None in strides else [positions.locate((0,) * len(axes))[1], *strides]

    def write(self, value: Tensor) -> None:
        if not all(view._put for view in self._chain()):
            raise ValueError("assignment destination is read-only")
        # A region stores in place. Straight-line code concatenates the parts, which fuses better.
        if current().is_in_region and self._is_plain():
            self.storage.write(fn.update(self.storage.read(), self._part, value))
            return
        for view in self._chain():
            value = view._put(view.parent.read(), value)  # type: ignore[misc]
        self.storage.write(value)
