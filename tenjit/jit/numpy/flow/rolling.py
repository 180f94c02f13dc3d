"""Rolls a loop: traces its body once for all iterations, with what it changes as the carries.

Those are found by trying. The first attempt carries nothing, and each later one what the one before
it changed, in types that are general enough for both ends of the body, until nothing is new.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tenjit.dialect import Tensor, control, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.module import CONTROL_FLOW
from tenjit.dialect.types import INT64
from tenjit.frontends.numpy.context import unsupported
from tenjit.frontends.numpy.memory import Storage
from tenjit.jit.numpy.flow import merging
from tenjit.jit.numpy.flow.heap import Heap, Place
from tenjit.jit.numpy.flow.liveness import LoopLive
from tenjit.jit.numpy.flow.merging import Array, Key, Number, Path, State, Tag
from tenjit.jit.numpy.flow.regions import (
    CONTROL_FLOW_COST,
    Block,
    Effects,
    active,
    conjunction,
    make_checks,
)
from tenjit.jit.numpy.flow.variables import Variables

#: Runs the iteration of this number, and returns whether another may follow.
Step = Callable[[Dim], bool | Tensor]


@dataclass
class Plan:
    """What a loop carries."""

    places: dict[Place, None] = field(default_factory=dict)
    storages: dict[Storage, None] = field(default_factory=dict)
    #: The leaves of those, as earlier attempts have seen them.
    leaves: State = field(default_factory=dict)
    stale: dict[Storage, str] = field(default_factory=dict)
    #: The arrays that only change places with one another, as two buffers do, and are written to.
    rotating: frozenset[Path] = frozenset()
    #: What tells apart the varying sizes that start equal, and do not stay so.
    labels: dict[tuple[Key, int], Hashable] = field(default_factory=dict)

    def for_reuse(self) -> "Plan":
        """The part that is likely to hold when an outer loop traces this one again."""
        places = {place: None for place in self.places if self._holds_only_numbers(place)}
        return Plan(places, self.storages, _only(self.leaves, places))

    def _holds_only_numbers(self, place: Place) -> bool:
        tag: Any = self.leaves.get((place,))
        if not tag or tag.kept or not all(isinstance(kind, type) for kind in tag.kinds):
            return False
        return not self.leaves[place, "number"].kept

    def foresee(self, place: Place, number: Any) -> None:
        """Carry the variable that now holds `number`."""
        if place not in self.places:
            self.places[place] = None
            self.leaves[place,] = Tag(None, {merging.number_type(number): None})
            self.leaves[place, "number"] = Number(None, None)

    def foresee_write(self, storage: Storage) -> None:
        if not (storage.twins or storage.neighbours or storage.stale_since):
            self.storages[storage] = None

    def within(self, heap: Heap) -> "Plan":
        places = {place: None for place in self.places if place.owner_id in heap.seen}
        storages = {x: None for x in self.storages if x.region.is_open and not x.twins}
        return Plan(places, storages, _only(self.leaves, places))


def _widened(state: State) -> State:
    return {path: x.widened() if isinstance(x, Number) else x for path, x in state.items()}


def _only(state: State, roots: Iterable[Any]) -> State:
    kept = set(roots)
    return {path: leaf for path, leaf in state.items() if path[0] in kept}


class Attempt(Block):
    """One trace of a loop's body."""

    def __init__(
        self, heap: Heap, plan: Plan, variables: Variables, live: LoopLive, count: Dim | None
    ) -> None:
        self._loop = loop = control.Loop(active().graph, [], [], count)
        super().__init__(heap, loop.block, loop.iteration)
        self._plan, self._variables, self._live = plan, variables, live
        self._first_serial = next(self.trace.serials)
        self._symbols: dict[Hashable, Dim] = {}

    def _add_carries(self) -> None:
        plan, variables = self._plan, self._variables
        self._entry = merging.capture(self, {x: x.get() for x in plan.places}, plan.storages)
        self._carried = _widened(merging.join(self._entry, plan.leaves))
        variables.check_bound(self._carried)
        firsts = merging.flatten(self._carried, self._entry)
        self._arguments = {
            key: self._carry(key, firsts.get(key) or merging.blank(type), type)
            for key, type in merging.types_of(self._carried).items()
        }

    def _carry(self, key: Key, first: Tensor, type: Any) -> Tensor:
        labels = [(n, self._plan.labels.get((key, axis))) for axis, n in enumerate(first.shape)]
        return self._loop.carry(first, merging.symbolic_type(type, labels, self._symbols))

    def run(self, step: Step) -> Plan | None:
        """Trace the body. Returns a better plan, or None if this one has proved right."""
        plan, variables, live, held = self._plan, self._variables, self._live, self._variables.held
        self._add_carries()
        with self.entered():
            self._install()
            writes = {storage: len(storage.writes) for storage in plan.storages}
            variables.held |= live.at_entry
            try:
                self._goes_on = step(self._loop.iteration)
                self._changed = [*dict.fromkeys([*plan.places, *self.heap.changes()])]
                is_live = variables.liveness(live.between_iterations)
                values = {place: place.get() for place in filter(is_live, self._changed)}
            finally:
                variables.held = held
            effects = self.effects()
            self._written = [x for x in effects.written if len(x.writes) > writes.get(x, -1)]
            self._exit = merging.capture(self, values, plan.storages)
            return self._revised(effects)

    def _install(self) -> None:
        """Give the variables and the storages the body's arguments."""
        built = merging.Rebuilder(self._carried, self._arguments)
        for storage in self._plan.storages:
            storage.replace(self._arguments[(storage,), "elements"])
        for storage, line in self._plan.stale.items():
            storage.make_stale(line)
        self._variables.give_merged(self._plan.places, self._carried, built)
        self._arrays = built.storages
        for path, storage in self._arrays.items():
            storage.is_leading, storage.choices = path in self._plan.rotating, frozenset([storage])

    def _permuted(self) -> dict[Path, Storage]:
        """The carried arrays that each iteration leaves in some order of the same storages."""
        leaves: Any = self._carried, self._exit
        found = {
            path: storage
            for path, storage in self._arrays.items()
            if all(path in x and not (x[path].siblings or x[path].overlaps) for x in leaves)
            if None not in leaves[0][path].shape
        }
        while others := [x for x in found if not leaves[1][x].roots <= {*found.values()}]:
            del found[others[0]]
        return found

    def _revised(self, effects: Effects) -> Plan | None:
        plan, variables = self._plan, self._variables
        carried = (x for x in self._changed if variables.is_carried(x, self._live.at_entry))
        places = dict.fromkeys(x for x in carried if x in plan.places or (x,) in self._exit)
        leaves = _widened(merging.join(self._carried, _only(self._exit, [*places, *plan.storages])))
        permuted = self._permuted()

        def is_permuted(storage: Storage) -> bool:
            return {*(storage.choices or [None])} <= {*permuted.values()}

        is_written = any(x.is_leading and is_permuted(x) for x in self.region.chosen)
        followers = effects.followers.items()
        dragged = [storage for storage, leaders in followers if not all(map(is_permuted, leaders))]
        # A write to an array that will be carried under its name is then no write to the storage.
        new = [x for path, x in leaves.items() if isinstance(x, Array) and path not in self._arrays]
        renamed = {twin for leaf in new if not leaf.kept for twin in leaf.twins}
        written = [x for x in effects.written if x not in renamed]
        self._written += dragged
        revised = Plan(
            places,
            plan.storages | dict.fromkeys([*written, *dragged]),
            leaves,
            {**effects.stale, **plan.stale},
            plan.rotating | frozenset(permuted if is_written else ()),
            self._split_labels(),
        )
        return None if revised == replace(plan, leaves=self._carried) else revised

    def _split_labels(self) -> dict[tuple[Key, int], Hashable]:
        """Give other labels to the axes that share a symbol, but end the body with other sizes."""
        labels, ends = {**self._plan.labels}, dict[Dim, list[Dim]]()
        for key, argument in self._arguments.items():
            tensor = getattr(self._exit.get(key[0]), "tensor", None)
            for axis, symbol in enumerate(argument.shape):
                if symbol in self._symbols.values():
                    sizes = ends.setdefault(symbol, [])
                    sizes += [size := tensor.shape[axis] if tensor else 0]
                    if number := sizes.index(size):
                        labels[key, axis] = labels.get((key, axis)), number
        return labels

    @property
    def changes_kind(self) -> bool:
        """Whether a variable becomes an array or a record, which the first iteration alone does."""
        tags: Any = [
            (x, self._exit.get(path, x)) for path, x in self._entry.items() if type(x) is Tag
        ]
        new = (kind for first, last in tags for kind in last.kinds if kind not in first.kinds)
        return any(isinstance(kind, merging.ArrayKind | merging.RecordKind) for kind in new)

    @property
    def is_pure(self) -> bool:
        """Whether the body only computes with constant numbers."""
        has_arrays = any(isinstance(leaf, Array) for leaf in self._exit.values())
        return not (self.region.reads_data or self._written or has_arrays)

    def finish(self, condition: Tensor | None) -> None:
        """Build the loop, and give the variables and the storages what it leaves."""
        trace, plan, variables, count = self.trace, self._plan, self._variables, self._loop.count
        always_runs = condition is None and (count is None or dims.is_nonnegative(count - 1))
        places = [x for x in self._changed if self._is_read_later(x)]
        places += [x for path in plan.rotating if (x := path[0]) not in places]
        last = _only(self._exit, [*places, *plan.storages])
        first: State = {}
        if not always_runs:
            values = {x: x.get() for x in places if not variables.is_result(x)}
            first = merging.capture(self, values, plan.storages)
        general = merging.join(first, last)
        for path in general.keys() & self._carried.keys():  # Its size is the carry's.
            if isinstance(leaf := general[path], merging.Content):
                general[path] = replace(leaf, shape=self._carried[path].shape)  # type: ignore[attr-defined]
        variables.check_bound(general)
        arrays = [x for x in general.values() if isinstance(x, Array) and not x.kept]
        if trace.is_live and not trace.is_in_region and any(len(x.types()) > 1 for x in arrays):
            raise unsupported("a live call cannot tell which array a loop leaves")
        types, firsts = merging.types_of(general), merging.flatten(general, first)
        with self.entered():
            nexts = merging.flatten(self._carried, self._exit)
            lasts = merging.flatten(general, last)
            yields = {key: self._next(key, nexts.get(key)) for key in self._arguments}
            lasts |= {key: merging.blank(types[key]) for key in types if key not in lasts}
            failures = self._accumulate_checks(yields)
        results = self._results(types, firsts, lasts, yields, condition, always_runs)
        for message in failures:
            trace.region.checks.setdefault(message, []).append(results[(), message] < 1)
        for storage in plan.storages:
            if storage in self._written:
                storage.replace(results[(storage,), "elements"])
        for storage, line in plan.stale.items():
            storage.make_stale(line)
        variables.give_merged(self._changed, general, built := merging.Rebuilder(general, results))
        origins = [self._entry[path].roots for path in plan.rotating]  # type: ignore[attr-defined]
        for path, storage in built.storages.items():
            storage.is_leading = path in plan.rotating
            roots = frozenset().union(*origins) if storage.is_leading else frozenset([None])
            storage.choices = roots
        trace.operations += CONTROL_FLOW_COST
        trace.flow.rolled += 1

    def _accumulate_checks(self, yields: dict[Key, Tensor]) -> list[str]:
        """Make the body's checks, or else carry whether each has failed, and return their messages.
        That suits a plain loop, which ends in any case, and may then be vectorised."""
        names = {op.operation.name for op in self.block.operations}
        is_plain = names.isdisjoint(["tj.bind", *CONTROL_FLOW]) and self._goes_on is True
        if self._loop.count is None or not is_plain:
            make_checks()
        for message, conditions in self.region.checks.items():
            zero = self.trace.graph.constant(0, INT64)
            has_failed = (~conjunction(conditions)).astype(INT64)
            yields[(), message] = fn.maximum(self._loop.carry(zero, zero.type), has_failed)
        return [*self.region.checks]

    def _is_read_later(self, place: Place) -> bool:
        variables, live = self._variables, self._live
        is_ours = place == variables.jump_place or variables.is_result(place)
        return is_ours or variables.is_carried(place, live.at_exit) or variables.is_held(place)

    def _next(self, key: Key, tensor: Tensor | None) -> Tensor:
        if tensor is None:
            return self._arguments[key]
        if key[1] == "identity":  # Each iteration's arrays are new, but have the same serials.
            return fn.where(tensor < self._first_serial, tensor, self._arrays[key[0]].serial)
        return tensor

    def _results(
        self,
        types: dict[Key, Any],
        firsts: dict[Key, Tensor],
        lasts: dict[Key, Tensor],
        yields: dict[Key, Tensor],
        condition: Tensor | None,
        always_runs: bool,
    ) -> dict[Key, Tensor]:
        """End the loop. What only the code after it reads is carried too, if it has to be."""
        results, graph, count = dict[Key, Tensor](), self.trace.graph, self._loop.count
        for key, type in types.items():
            last, first = lasts[key], firsts.get(key)
            if self.defines(last) or (first and last.rank):
                if key not in yields:
                    first = first or merging.blank(type)
                    labels = [(key, axis) for axis in range(first.rank)]
                    self._loop.carry(first, merging.symbolic_type(type, labels, {}))
                    yields[key] = last
            elif always_runs or first is None:
                results[key] = last
            else:
                has_run = condition or fn.sizes(graph, [count or 0]).squeeze(0) > 0
                results[key] = fn.where(has_run, last, first)
        goes_on = self._goes_on
        goes_on = goes_on if isinstance(goes_on, Tensor) else graph.constant(goes_on)
        self.is_consumed = True
        iteration = control.Iteration([*yields.values()], condition=goes_on)
        return dict(zip(yields, self._loop.finish(iteration, condition)[0])) | results
