"""Chooses how to trace a loop.

It is *rolled* into a loop of the graph unless it is short and Python knows its count. If that
fails, its first iteration is *peeled* off, as that one often differs. If it fails again, the loop
is *unrolled* where Python can run it, and otherwise refused.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from tenjit import limits
from tenjit.dialect import Tensor
from tenjit.dialect.dims import Dim
from tenjit.errors import ModelError
from tenjit.frontends.numpy.context import ACTIVE, Abort, unsupported, user_line
from tenjit.frontends.numpy.scalars import is_run_time
from tenjit.frontends.numpy.tracers import SymInt, Tracer
from tenjit.jit.numpy.flow import iterables
from tenjit.jit.numpy.flow.branches import branch, condition, truth
from tenjit.jit.numpy.flow.heap import Opaque, Place
from tenjit.jit.numpy.flow.iterables import Indexed
from tenjit.jit.numpy.flow.liveness import Live, LoopLive, Names
from tenjit.jit.numpy.flow.merging import number_type
from tenjit.jit.numpy.flow.regions import Block, active, failure_of, make_checks, snapshot
from tenjit.jit.numpy.flow.rolling import Attempt, Plan, Step
from tenjit.jit.numpy.flow.variables import Jump, Variables

#: A short loop has at most so many iterations, and NumPy calls in them all. It fuses once unrolled.
_SHORT, _FEW_CALLS = 32, 200
#: The calls of one that gains more: the sizes that it computes become constants, or the errors that
#: it handles arise while tracing.
_SOME_CALLS = 3000
#: The calls of a short `while`, which mostly counts by doubling or halving a size.
_WHILE_CALLS = 600
#: Python runs so many iterations of a loop on constant numbers.
_PURE = 10_000
_MAX_ATTEMPTS = 12


@dataclass(frozen=True, eq=False)
class Site:
    """A loop in the source."""

    live: LoopLive
    #: Whether it is a `while True` without a `break`.
    only_returns: bool
    #: Whether its body has an `except`, which only an error that arises while tracing can reach.
    catches: bool
    #: The names that its body binds, and those of the arrays that it seems to write to.
    bound: Names
    updated: Names


def unless_jumped(
    variables: Variables, run: Callable[[], Any], live: Live, roots: Iterable[Any] = ()
) -> None:
    def go_on() -> None:
        variables.jump = Jump.NONE
        run()

    if isinstance(holds := variables.has_jump(Jump.NONE), Tensor):
        skip = lambda: variables.rule_out(Jump.NONE)  # noqa: E731
        branch(holds, go_on, skip, [run, *roots], variables, live)
    elif holds:
        run()


class _PrefersUnrolling(Exception):
    pass


class _PrefersPeeling(Exception):
    pass


@dataclass
class _Failure:
    """Why a loop could not be rolled."""

    text: str
    give_up: Callable[[], NoReturn]


class Loop(Opaque):
    """One execution of a loop statement."""

    def __init__(
        self,
        variables: Variables,
        site: Site,
        body: Any,
        test: Any = None,
        roots: Iterable[Any] = (),
    ) -> None:
        """The body and the test change only what they and `roots` can reach."""
        self._variables, self._site, self._body, self._test = variables, site, body, test
        self._trace: Any = ACTIVE.get()
        self._roots = [body, test, *roots]
        self._live = site.live.between_iterations

    def run(self, otherwise: Any, *iterable: Any) -> None:
        """Run the whole statement: a `for` if it has an `iterable`, or else a `while`."""
        variables, live = self._variables, self._site.live.outer
        pending, variables.jump = variables.jump, Jump.NONE  # As in a `finally` after a `return`.
        if not iterable:
            self._while()
        elif self._trace and (items := iterables.indexed(*iterable)):
            self._counted(items)
        else:
            self._unroll(*iterable)
        if otherwise and Jump.NONE in variables.possible_jumps():
            self._else(otherwise, live)
        else:
            variables.land(Jump.BREAK)
        if self._site.only_returns or pending is not Jump.NONE:
            variables.jump = Jump.RETURN if self._site.only_returns else pending

    def _else(self, otherwise: Any, live: Live) -> None:
        variables = self._variables

        def run() -> None:
            variables.jump = Jump.NONE
            otherwise()

        def skip() -> None:
            if Jump.NONE in variables.possible_jumps():
                variables.rule_out(Jump.NONE)
            variables.land(Jump.BREAK)

        branch(variables.has_jump(Jump.NONE), run, skip, [otherwise], variables, live)

    def _iteration(self, *item: Any) -> None:
        self._body(*item)
        self._variables.land(Jump.CONTINUE)

    def _then(self, run: Callable[[], Any], *roots: Any) -> None:
        unless_jumped(self._variables, run, self._live, [*self._roots, *roots])

    # `for`

    def _counted(self, items: Indexed, may_peel: bool = True) -> None:
        trace, count, variables = self._trace, items.length, self._variables
        is_static = isinstance(count, int)
        if is_static and not self._may_roll(count):
            self._unroll(items)
            return

        def step(position: Dim) -> bool | Tensor:
            self._iteration(items.item(position))
            return variables.has_jump(Jump.NONE)

        def peeled() -> None:
            self._iteration(items.item(0))
            self._then(lambda: self._counted(items.rest(), may_peel=False))

        bounds = {bound for bound in items.bounds if isinstance(bound, int)}
        if is_static and not trace.is_in_region and count > _SHORT:  # type: ignore[operator]
            trace.note_counts(bounds)
        may_peel &= self._site not in trace.flow.unrollable
        is_on_data = count is not None and trace.depends_on_data(count) and not trace.knows_values
        try:
            failure = self._roll(step, count, None, may_peel)
        except _PrefersUnrolling:
            trace.flow.unrolled.add((self._site, count))
            self._unroll(items)
            return
        if failure is None:
            trace.flow.could_unroll |= is_static
            trace.flow.bounds |= {n for n in bounds if n > _SHORT or not trace.is_in_region}
        elif may_peel:
            has_items = count is None or SymInt.of(count) > 0
            branch(has_items, peeled, lambda: None, self._roots, variables, self._live)
        elif is_on_data:
            trace.flow.unrollable.add(self._site)
            failure.give_up()
        else:
            trace.flow.unrollable.add(self._site)
            if not (is_static or count is None or trace.is_live or trace.is_in_region):
                trace.specialize(count)
                trace.retrace()
            self._unroll(items, failure)

    def _may_roll(self, count: Any) -> bool:
        flow = self._trace.flow
        return count > 1 and flow.rolls_static_loops and (self._site, count) not in flow.unrolled

    def _unroll(self, iterable: Any, failure: _Failure | None = None) -> None:
        variables, budget = self._variables, _Budget(failure)
        count = getattr(iterable, "length", None) if type(iterable) is Indexed else None
        for done, item in enumerate(iterable, 1):
            if variables.jump is Jump.NONE:
                self._iteration(item)
            else:
                self._then(lambda: self._iteration(item), item)  # noqa: B023
            if Jump.NONE not in variables.possible_jumps():
                break
            if variables.jump is not Jump.NONE:
                if failure and count is None:
                    failure.give_up()
                if self._trace.knows_values:
                    if not condition(variables.has_jump(Jump.NONE)):
                        variables.rule_out(Jump.NONE)
                        break
                    variables.jump = Jump.NONE
                elif not iterables.is_private(iterable):
                    raise unsupported("how far this loop advances its iterator depends on the data")
            if failure and budget.is_spent(done, count):
                break

    # `while`

    def _while(self, may_peel: bool = True) -> None:
        trace, variables = self._trace, self._variables
        failure, budget = None, None
        for done in itertools.count():
            first = condition(self._test())
            if first is False:
                return
            is_on_data = bool(test := first if isinstance(first, Tensor) else None)
            if trace and not failure and (is_on_data or self._is_long(done)):
                if not (failure := self._roll(self._while_step, None, test, may_peel)):
                    trace.flow.could_unroll |= not is_on_data
                    trace.flow.bounds |= {x for x in self._compared() if type(x) is int}
                    return
                if may_peel and self._site not in trace.flow.unrollable:
                    branch(
                        first, self._peel_while, lambda: None, self._roots, variables, self._live
                    )
                    return
                trace.flow.unrollable.add(self._site)
                budget = _Budget(failure)
            if failure and is_on_data:
                failure.give_up()
            self._iteration()
            if budget and budget.is_spent(done + 1, None):
                return
            if Jump.NONE not in variables.possible_jumps():
                return
            if variables.jump is not Jump.NONE:
                if failure and not trace.knows_values:
                    failure.give_up()
                self._then(lambda: self._while(may_peel=False))
                return

    def _peel_while(self) -> None:
        self._iteration()
        self._then(lambda: self._while(may_peel=False))

    def _while_step(self, _: Dim) -> bool | Tensor:
        self._iteration()
        going, variables = self._variables.has_jump(Jump.NONE), self._variables
        test = lambda: truth(self._test())  # noqa: E731
        return condition(branch(going, test, lambda: truth(False), self._roots, variables))

    def _compared(self) -> list[Any]:
        """The values of the variables in the test."""
        return [Place.of(cell).get() for cell in self._test.__closure__ or ()]

    def _is_long(self, done: int) -> bool:
        """Whether to roll a `while` that Python has run `done` times, and can go on with."""
        trace, flow = self._trace, self._trace.flow
        if not flow.rolls_static_loops or done not in (0, 2 * _SHORT, _PURE):
            return False
        if done == 0:
            self._calls_before = trace.operations
            if self._site not in flow.long:
                is_symbolic = any(type(x) is SymInt and is_run_time(x) for x in self._compared())
                flow.long[self._site] = is_symbolic or not self._ends_soon()
            return flow.long[self._site]
        return done == _PURE or trace.operations > self._calls_before

    def _ends_soon(self) -> bool:
        """Try out whether Python can end the loop after a few iterations, or needs no data."""
        trace, variables = self._trace, self._variables
        refusals, calls, block = len(trace.refusals), trace.operations, None
        try:
            block = Block(snapshot([*self._roots, *variables.roots]), trace.graph.new_block())
            with block.entered():
                rolled = trace.flow.rolled
                for _ in range(_SHORT):
                    goes_on = self._while_step(0)
                    is_heavy = trace.operations - calls > _WHILE_CALLS or trace.flow.rolled > rolled
                    if goes_on is not True or is_heavy:
                        return goes_on is False and not is_heavy
                return trace.operations == calls and not block.effects().written
        except BaseException as error:
            if not (isinstance(error, Abort) or failure_of(error)):
                raise
            trace.retract(refusals)
            return True
        finally:
            trace.operations = calls
            if block:
                block.discard()

    # Rolling

    def _roll(
        self, step: Step, count: Dim | None, first: Tensor | None, may_peel: bool
    ) -> _Failure | None:
        trace = self._trace
        refusals, calls = len(trace.refusals), trace.operations
        try:
            self._attempts(step, count, first, may_peel)
            return None
        except _PrefersUnrolling:
            trace.operations = calls
            raise
        except (Abort, _PrefersPeeling):
            pass
        except (RecursionError, ModelError) as error:
            unsupported(f"the loop cannot be traced: {error}")
        except BaseException as error:
            if len(trace.refusals) == refusals and not trace.has_stopped:
                if not (message := failure_of(error)):
                    raise
                unsupported(f"an iteration cannot be traced: {message}")
        trace.operations = calls
        text = next(iter(trace.refusals[refusals:]), "its body has a graph break")
        return _Failure(text, trace.retract(refusals))

    def _attempts(
        self, step: Step, count: Dim | None, first: Tensor | None, may_peel: bool
    ) -> None:
        trace, flow, variables = self._trace, self._trace.flow, self._variables
        heap, calls = snapshot([*self._roots, *variables.roots]), trace.operations
        if count is None or trace.depends_on_data(count):
            make_checks()  # A value that is wrong might keep the loop from ending.
        if not trace.is_in_region:
            flow.plans.clear()
        plan = flow.plans[self._site].within(heap) if self._site in flow.plans else Plan()
        self._foresee(plan)
        sizes, rolled = trace.computed_sizes, flow.rolled
        for _ in range(_MAX_ATTEMPTS):
            trace.operations = calls
            attempt = Attempt(heap, plan, variables, self._site.live, count)
            try:
                revised = attempt.run(step)
                if isinstance(count, int) and flow.rolled == rolled:
                    total, has_sizes = (
                        count * (trace.operations - calls),
                        trace.computed_sizes > sizes,
                    )
                    is_short = count <= _SHORT and total <= (
                        _SOME_CALLS if has_sizes else _FEW_CALLS
                    )
                    is_constant = attempt.is_pure and count <= _PURE
                    if is_short or is_constant or (self._site.catches and total <= _SOME_CALLS):
                        raise _PrefersUnrolling
                if may_peel and attempt.changes_kind:
                    raise _PrefersPeeling
                if revised is None:
                    flow.plans[self._site] = plan.for_reuse()
                    attempt.finish(first)
                    return
            finally:
                attempt.discard()
            plan = revised
        raise unsupported("the types of the loop's variables keep changing")

    def _foresee(self, plan: Plan) -> None:
        """Add to `plan` what the source shows to change, which mostly saves an attempt."""
        site, body = self._site, self._body
        for name, cell in zip(body.__code__.co_freevars, body.__closure__ or ()):
            value = (place := Place.of(cell, None, name)).get()
            if number_type(value):
                if name in site.bound & site.live.at_entry and self._variables.owns(place):
                    plan.foresee(place, value)
            elif name in site.updated and issubclass(type(value), Tracer):
                plan.foresee_write(value.memory.storage)


class _Budget:
    """Counts the NumPy calls of a loop that is unrolled because it could not be rolled."""

    def __init__(self, failure: _Failure | None) -> None:
        if failure:
            self._trace, self._reason, self._has_warned = active(), failure.text, False
            self._start, self._refusals = self._trace.operations, len(self._trace.refusals)

    def is_spent(self, done: int, count: Any) -> bool:
        """Whether to stop after `done` iterations, as the trace has failed. Too many are refused
        as soon as that can be foreseen."""
        trace = self._trace
        if trace.is_live or len(trace.refusals) > self._refusals:
            return not trace.is_live
        calls = trace.operations - self._start
        if count is not None and (done >= _SHORT or calls > limits.UNROLLED_CALLS):
            calls = calls * trace.hint(count) // done
        if self._start + calls > limits.TRACED_CALLS * (0.9 if count is None else 1):
            raise unsupported(
                f"unrolled, this loop would make more than {limits.TRACED_CALLS:,} NumPy calls. It "
                f"cannot be rolled: {self._reason}"
            )
        if calls > limits.UNROLLED_CALLS and not self._has_warned:
            self._has_warned = True
            trace.flow.warnings.append(
                f"{user_line()}: this loop is unrolled, which is slow to compile: {self._reason}"
            )
        return False
