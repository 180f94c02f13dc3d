"""Holds a case's graph against NumPy: as traced, after each pass, and as compiled code."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np

import tenjit
from tenjit.compiler.pipeline import generate, pipeline_for, run_passes
from tenjit.compiler.reproducer import Settings
from tenjit.dialect import ops
from tenjit.dialect.interpreter import Interpreter
from tenjit.dialect.verifier import verify
from tenjit.jit.numpy.tracing import SnapshotTrace, stable_trace
from tenjit.jit.specialization import CapturedHistory, Specializer
from tenjit.runtime import link
from tenjit.target import host
from tests.fuzz import oracle
from tests.fuzz.cases import LAYOUTS
from tests.fuzz.extensions import IN_DIALECT
from tests.support.harness import GPU, GuardedExecutable, cpu


class Failure(AssertionError):
    """Its arguments are the stage that went wrong, and how."""

    @property
    def stage(self):
        return self.args[0]

    def __str__(self):
        return ": ".join(self.args)


@contextmanager
def _stage(name):
    try:
        yield
    except Failure as failure:
        raise Failure(name, *failure.args) from None
    except Exception as error:
        raise Failure(f"{name}, {type(error).__name__}", str(error)) from error


def check(case):
    """Raises `Failure`, or gives counts of what was compared."""
    try:
        return _check(case)
    except Failure as failure:
        # The front end may refuse a function, or hold for only some sizes, as long as it says so.
        error = failure.__cause__
        untraced = failure.stage == "tracing, UnsupportedError"
        if untraced or (isinstance(error, tenjit.InputError) and "was traced for" in str(error)):
            return Counter(refused=1)
        raise


def _check(case):
    with oracle.quietly():
        calls = [_Call(case, number) for number in case.calls]
        with _stage("tracing"):
            tracing = _trace(case)
        graph = tracing.graph

        def compare(run, calls=calls):
            for call in calls:
                call.compare(tracing.program, run)

        target = {"host": host(), "cuda": GPU}.get(case.target) or cpu(case.target)
        checked, counts, evaluated = None, Counter(), {}
        for step in None, *pipeline_for(target):
            name = step and step.name
            with _stage(f"after {name or 'tracing'}"):
                run_passes(graph, [step] if step else [])
                if (text := graph.module.operation.get_asm(assume_verified=True)) != checked:
                    verify(graph)
                    # The interpreter has no arena, so a plan for it would show nothing.
                    compare(partial(_interpret, graph, evaluated), calls * (name != "plan-memory"))
                    counts.update([f"pass {name}"] if name else [])
                    checked = text
        with _stage("compiled"):
            options = tenjit.Options(cuda_arch=GPU.arch if target is GPU else None)
            settings = Settings(options, host() if target is GPU else target)
            artifact = generate(graph, settings)
            # Guards need copies of the inputs, which would leave no strides to the runtime.
            if target is GPU or any(x.layout in list(LAYOUTS)[1:] for x in case.inputs):
                compare(link(artifact, 2).execute)
            if target is not GPU:
                compare(GuardedExecutable(artifact, 2).execute)
    counts.update(f"kernel {kernel.name.rpartition('_')[0]}" for kernel in artifact.kernels)
    return sum((call.counts() for call in calls), counts)


def _interpret(graph, evaluated, arrays):
    """An op that the last pass left alone, on the same arrays, is not evaluated again."""
    interpreter = Interpreter(graph)
    evaluate = interpreter._op

    def once(op, operands):
        if op.result != "tensor" or isinstance(op, ops.Weight):
            return evaluate(op, operands)
        # The graph decodes equal ops to one object, and tells 0.0 from -0.0 where `==` does not.
        key = id(op), *map(id, operands), *interpreter.sizes.items()
        if key not in evaluated:
            evaluated[key] = evaluate(op, operands), op, operands
        return evaluated[key][0]

    interpreter._op = once
    return interpreter.run(arrays)


def _trace(case):
    """As `tenjit.compile` would."""
    arrays = case.arrays(0)
    scope = IN_DIALECT | {name.upper(): array for name, array in arrays.items()}
    exec(case.source, scope)
    options = tenjit.Options(dynamic={x.name: x.symbols for x in case.arguments})
    specializer = Specializer(scope["program"], options, snapshot=True)
    arguments, leaves = specializer.parameters.split([arrays[x.name] for x in case.arguments], {})
    trace = partial(
        SnapshotTrace, scope["program"], leaves=leaves, history=CapturedHistory(), for_model=True
    )
    with stable_trace(trace, specializer, arguments, set()) as tracing:
        return tracing


class _Call:
    def __init__(self, case, number):
        self.case, self.number, self.expected = case, number, oracle.expected(case, number)
        self.inputs = self._arguments()

    def _arguments(self):
        arrays = self.case.arrays(self.number)
        return [arrays[x.name] for x in self.case.arguments]

    def compare(self, program, run):
        inputs = program.arrays(self.inputs)
        outputs = [np.array(output) for output in run(inputs)]
        given = self._arguments() if program.updates else self.inputs
        results = [*program.finish(outputs, given, inputs), *given]
        for got, (name, want) in zip(results, self.expected, strict=True):
            if complaint := oracle.complaint(got, want):
                raise Failure(f"in call {self.number}, {name} {complaint}")

    def counts(self):
        """Of the results, those compared bit for bit, and those mostly left open."""
        doubts = [want.doubt for _, want in self.expected[: len(self.case.outputs)]]
        return Counter(
            {
                "results": len(doubts),
                "results exact": sum(bool((doubt < 1e-320).all()) for doubt in doubts),
                "results open": sum(bool(np.isinf(x).sum() > x.size / 2) for x in doubts),
            }
        )
