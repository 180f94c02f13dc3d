"""What the host programs of all devices share: the kernels to launch, the arena, and `plan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import Generic, Protocol, TypeVar

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.elements import index_checks
from tenjit.compiler.codegen.weights import Weights
from tenjit.compiler.codegen.work import bytes_moved, flops
from tenjit.compiler.target import Target
from tenjit.dialect import Graph, Tensor, dims
from tenjit.dialect.dims import Call, Dim, Symbol
from tenjit.dialect.groups import NO_SLOT, Group, groups, is_free
from tenjit.dialect.types import FLOAT64, INT64
from tenjit.errors import ModelError
from tenjit.runtime.artifact import ALIGNMENT, PLAN_SYMBOL, Artifact, Frame, Kernel, TensorInfo

#: No memory holds more elements, and below this a sum of many sizes in bytes cannot overflow.
MAX_ELEMENTS = 1 << 48
TOO_LARGE = "a tensor would have more than 2**48 elements"
#: LLVM's time grows with the square of a block's length, so an inlined branch ends each early.
LAUNCHES_IN_BLOCK = 64


def aligned(size: Dim) -> Dim:
    return dims.ceildiv(size, ALIGNMENT) * ALIGNMENT


def bind_symbols(frame: Pointer, symbols: Sequence[Symbol]) -> None:
    for number, symbol in enumerate(symbols):
        b.bind(symbol, frame[Frame.SYMBOLS + number])


def largest(sizes: Iterable[Dim]) -> Value:
    sizes = set(sizes)
    value = b.number(max((size for size in sizes if isinstance(size, int)), default=0))
    for size in sorted((size for size in sizes if not isinstance(size, int)), key=str):
        value = b.larger(size, value)
    return value


def room_for(sizes: Iterable[Dim]) -> Value:
    return b.number(aligned(b.variable(largest(sizes))))


def has_work(group: Group) -> Dim:
    """0 or 1. An empty result needs no work, and its inputs may have no element to read."""
    return dims.minimum(dims.total(result.size for result in group.results), 1)


class _Named(Protocol):
    name: str


_Kernel = TypeVar("_Kernel", bound=_Named)


class Host(ABC, Generic[_Kernel]):
    """A device's subclass schedules the kernels, and adds the code that launches them."""

    #: By the type of a group's anchor. Each takes the kernel, and the anchor if there is one.
    schedules: Mapping[type | None, Callable[..., None]]
    #: What to say when each of `_beyond_limits` holds.
    limits: tuple[str, ...] = ()

    def __init__(self, graph: Graph) -> None:
        self.graph, self.weights, self.program = graph, Weights(graph), b.Program()
        sizes = (size for tensor in graph.inputs for size in tensor.shape)
        self.symbols = list(dict.fromkeys(size for size in sizes if isinstance(size, Symbol)))

        kernels: dict[Hashable, _Kernel] = {}
        self.launches: list[tuple[Group, _Kernel]] = []
        #: The operations and the bytes of each distinct kernel.
        self.work: dict[_Kernel, tuple[Dim, Dim]] = {}
        #: The symbolic sizes of all that kernels touch, for the call to check.
        self.sizes: set[Dim] = set()
        for group in groups(graph):
            if (key := group.key()) not in kernels:
                for tensor in group.members:
                    if not isinstance(tensor.size, int):
                        self.sizes.add(tensor.size)
                    elif tensor.size > MAX_ELEMENTS:
                        raise ModelError(f"{TOO_LARGE}: {tensor.type}")
                kernels[key] = self._schedule(group, len(kernels))
                self.work[kernels[key]] = flops(group), bytes_moved(group)
            self.launches.append((group, kernels[key]))

        tenants: dict[int, set[Dim]] = {}
        for group, _ in self.launches:
            for slot, result in zip(group.slots, group.results):
                if slot != NO_SLOT:
                    tenants.setdefault(slot, set()).add(result.type.nbytes)
        self.slots = [tenants[slot] for slot in sorted(tenants)]
        self.index_checks = [index_checks(group) for group, _ in self.launches]
        self.program.define(PLAN_SYMBOL, [INT64], self._plan, exported=True)

    def _schedule(self, group: Group, number: int) -> _Kernel:
        anchors = [group.anchor] if group.anchor else []
        schedule = self.schedules[type(anchors[0].op) if anchors else None]
        kernel = self._new_kernel(f"{schedule.__name__}_{number}", group)
        if has_work(group) != 0:
            schedule(kernel, *anchors)
        return kernel

    @abstractmethod
    def _new_kernel(self, name: str, group: Group) -> _Kernel: ...

    @abstractmethod
    def _scratch_bytes(self, frame: Pointer) -> Value:
        """What the arena holds after the slots."""

    def _beyond_limits(self) -> list[Value]:
        return []

    def _plan(self, frame: Pointer) -> Value:
        bind_symbols(frame, self.symbols)
        frame[Frame.ARENA] = sum(map(room_for, self.slots), self._scratch_bytes(frame))
        answers = [size for output in self.graph.outputs for size in output.shape]
        first = Frame.SYMBOLS + len(self.symbols)
        for number, answer in enumerate(answers, first):
            frame[number] = answer
        # Through calls: LLVM takes quadratic time to schedule a long run of stores.
        write_pair = self.program.define("write_pair", [INT64, None, None], _write_pair)
        for number, (_, kernel) in enumerate(self.launches):
            write_pair(frame + (first + len(answers) + 2 * number), *self.work[kernel])
        failures = [b.number(condition.zero).ne(0) for condition, _ in self.graph.requirements()]
        most = reduce(b.larger, map(_bound, sorted(self.sizes, key=str)), _bound(0))
        failures += [most > MAX_ELEMENTS, *self._beyond_limits()]
        status = b.number(0)
        for number, failed in reversed(list(enumerate(failures, 1))):
            status = b.select(failed, number, status)
        return status

    def _memory(self, frame: Pointer) -> tuple[Callable[[Tensor], Value], Value]:
        """For `run`: what gives the address of a tensor, and the address of the scratch."""
        bind_symbols(frame, self.symbols)
        starts = list(accumulate(map(room_for, self.slots), initial=frame[Frame.ARENA]))
        first = Frame.SYMBOLS + len(self.symbols)
        given = {t: first + n for n, t in enumerate([*self.graph.inputs, *self.graph.outputs])}
        slot_of = {t: slot for g, _ in self.launches for t, slot in zip(g.results, g.slots)}

        def address(tensor: Tensor) -> Value:
            if tensor in given:
                return frame[given[tensor]]
            if tensor in slot_of:
                return starts[slot_of[tensor]]
            return frame[Frame.WEIGHTS] + self.weights.offsets[tensor]

        return address, starts[-1]

    def _each_launch(self, frame: Pointer) -> Iterator[tuple[Group, _Kernel, int | None]]:
        """With the number of its first index check, if it has any. The clock ticks around each."""

        def tick_if_asked(frame: Pointer, number: Value) -> None:
            with b.when(frame[Frame.CLOCKS].ne(0)):
                self._tick(frame, Pointer.at(frame[Frame.CLOCKS], INT64) + number * 2)

        tick = self.program.define("tick", [INT64, None], tick_if_asked)
        tick(frame, first := 0)
        for number, ((group, kernel), checks) in enumerate(zip(self.launches, self.index_checks)):
            yield group, kernel, first if checks else None
            first += len(checks)
            (tick if number % LAUNCHES_IN_BLOCK else tick_if_asked)(frame, b.number(number + 1))

    @abstractmethod
    def _tick(self, frame: Pointer, clock: Pointer) -> None: ...

    def artifact(
        self,
        device: str,
        target: Target,
        code: bytes,
        runtime_code: bytes,
        stages: Mapping[str, Callable[[], str]],
    ) -> Artifact:
        graph = self.graph

        def describe(size: Dim) -> int | str:
            return size if isinstance(size, int) else graph.labels.get(size, str(size))  # type: ignore[call-overload]

        def signature(names: Iterable[str], tensors: Iterable[Tensor]) -> tuple[TensorInfo, ...]:
            pairs = zip(names, tensors)
            return tuple(TensorInfo(n, t.dtype, tuple(map(describe, t.shape))) for n, t in pairs)

        return Artifact(
            device=device,
            code=code,
            runtime_code=runtime_code,
            features=target.features,
            weights=self.weights.data,
            symbols=tuple(str(describe(symbol)) for symbol in self.symbols),
            inputs=signature(graph.input_names, graph.inputs),
            outputs=signature(graph.output_names, graph.outputs),
            kernels=tuple(Kernel(kernel.name, _sources(group)) for group, kernel in self.launches),
            requirements=(
                *(": ".join([*sources[:1], op.message]) for op, sources in graph.requirements()),
                TOO_LARGE,
                *self.limits,
            ),
            index_checks=tuple(
                next(iter(check.sources), "a gather")
                for checks in self.index_checks
                for check in checks
            ),
            stages=stages,
        )


def _sources(group: Group) -> tuple[str, ...]:
    computed = (member for member in group.members if not is_free(member))
    return tuple(dict.fromkeys(source for member in computed for source in member.sources))


def _write_pair(place: Pointer, first: Value, second: Value) -> None:
    place[0], place[1] = first, second


def _bound(size: Dim) -> Value:
    """At least `size`, worked out in floats, which do not wrap around."""
    if isinstance(size, Symbol):
        return b.number(size).astype(FLOAT64)
    if isinstance(size, Call):
        # While its arguments have not overflowed, its integer value is right.
        arguments = reduce(b.larger, map(_bound, size.args))
        return b.select(arguments < 2.0**62, abs(b.number(size).astype(FLOAT64)), arguments)
    total = b.constant(0, FLOAT64)
    for monomial, scale in dims.terms(size).items():
        total += reduce(Value.__mul__, map(_bound, monomial), b.constant(abs(scale), FLOAT64))
    return total
