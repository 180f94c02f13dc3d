"""Compares a case's results with NumPy's: as imported, after each pass, and as compiled code."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

import tenjit
from tenjit.codegen.cpu import winograd
from tenjit.compiler.pipeline import generate, pipeline_for, run_passes
from tenjit.compiler.reproducer import Settings
from tenjit.dialect import ops
from tenjit.dialect.interpreter import Interpreter
from tenjit.dialect.verifier import verify
from tenjit.runtime import link
from tenjit.target import host
from tests.fuzz import oracle, philox
from tests.fuzz.cases import LAYOUTS
from tests.fuzz.frontends import IMPORTERS, Retraced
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
    """Turn any exception into a `Failure` of this stage."""
    try:
        yield
    except Failure as failure:
        raise Failure(name, *failure.args) from None
    except Exception as error:
        raise Failure(f"{name}, {type(error).__name__}", str(error)) from error


def check(case, after_each_pass=True):
    """Raises `Failure`, or returns counts of what was compared.

    Without `after_each_pass` only the compiled code is compared, which is quicker.
    """
    try:
        with oracle.quietly():
            return _check(case, after_each_pass)
    except Failure as failure:
        if _is_refusal(case, failure):
            return Counter(refused=1, **{f"refused by {case.frontend}": 1})
        raise


def _is_refusal(case, failure):
    """A front end may refuse a program, or hold for only some sizes, as long as it says so."""
    error = failure.__cause__
    if failure.stage.startswith("the oracle"):
        return "Place(" in case.source  # Joining cases changes what their random ops draw.
    if isinstance(error, tenjit.InputError):
        return "was traced for" in str(error) or "was exported for" in str(error)
    is_unsupported = isinstance(error, tenjit.UnsupportedError)
    return isinstance(error, Retraced) or (is_unsupported and failure.stage.startswith("tracing"))


def _check(case, after_each_pass):
    with _stage("the oracle"):
        expected = [oracle.expected(case, number) for number in case.calls]
    with _stage("tracing"):
        graph, call = IMPORTERS[case.frontend](case)

    def compare(run):
        def execute(inputs):
            return [np.array(output, order="C") for output in run(inputs)]

        for number, wanted in enumerate(expected):
            for got, (name, want) in zip(call(execute, number), wanted, strict=True):
                if complaint := oracle.complaint(got, want):
                    raise Failure(f"in call {number}, {name} {complaint}")

    counts = _sharpness([want for wanted in expected for _, want in wanted[: len(case.outputs)]])
    if graph is None:
        with _stage("after tracing"):
            compare(None)
        return counts
    target = {"host": host(), "cuda": GPU}.get(case.target) or cpu(case.target)
    arch = GPU.arch if target is GPU else None
    options = tenjit.Options(cuda_arch=arch, weights=case.weights, seed=philox.SEED)
    checked, evaluated = None, {}
    for step in None, *pipeline_for(target, options):
        name = step and step.name
        with _stage(f"after {name or 'tracing'}"):
            run_passes(graph, [step] if step else [])
            if not after_each_pass:
                continue
            if (text := graph.module.operation.get_asm(assume_verified=True)) != checked:
                verify(graph)
                if name != "plan-memory":  # The interpreter has no arena to plan.
                    compare(partial(_interpret, graph, evaluated))
                counts.update([f"pass {name}"] if name else [])
                checked = text
    with _stage("compiled"):
        with _counting_winograd(counts):
            artifact = generate(graph, Settings(options, host() if target is GPU else target))
        # Guards need copies of the inputs, which would leave no strides to the runtime.
        if target is GPU or any(x.layout in list(LAYOUTS)[1:] for x in case.inputs):
            compare(link(artifact, 2).execute)
        if target is not GPU:
            compare(GuardedExecutable(artifact, 2).execute)
    counts.update(f"kernel {kernel.name.rpartition('_')[0]}" for kernel in artifact.kernels)
    return counts


def _counting_winograd(counts):
    """Counts the convolutions that take Winograd's method, which a kernel's name does not show."""
    is_profitable = winograd.is_profitable

    def counted(product, lanes):
        is_input = product.anchor.operands[1].unview()[0].constant is None
        kind = f"winograd by {'input' if is_input else 'constant'} filters"
        counts[kind] += (takes_it := is_profitable(product, lanes))
        return takes_it

    return mock.patch.object(winograd, "is_profitable", counted)


def _sharpness(results):
    """Counts the results that are compared bit for bit, and those that are mostly unbounded."""
    bounds = [result.bound for result in results]
    return Counter(
        {
            "results": len(bounds),
            "results exact": sum(bool((x < 1e-320).all()) for x in bounds),
            "results unbounded": sum(bool(np.isinf(x).sum() > x.size / 2) for x in bounds),
        }
    )


def _interpret(graph, evaluated, arrays):
    """Interpret `graph`. An op that the last pass left alone takes its result from `evaluated`."""
    interpreter = Interpreter(graph, philox.SEED)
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
