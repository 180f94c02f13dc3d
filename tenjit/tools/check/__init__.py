"""Compares a compiled model with the interpreter, and finds the kernel or the pass that differs.

Each launch is held against the interpreter on the very inputs that it had, so one kernel's rounding
is never blamed on the next. Then the outputs are held against the graph as it was imported.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tenjit.compiler import progress
from tenjit.compiler.pipeline import PASS_NAMES, run_passes
from tenjit.compiler.reproducer import Settings, written_on_failure
from tenjit.dialect import Graph
from tenjit.dialect.interpreter import Interpreter, interpret
from tenjit.dialect.types import Array
from tenjit.errors import InputError
from tenjit.options import Options
from tenjit.tools.check.rounding import Difference, Reference
from tenjit.tools.check.taps import Sighting, TappedProgram


@dataclass(frozen=True)
class Fault:
    #: "kernel", "pass", or "host" for the program between the kernels.
    kind: str
    name: str | None
    detail: str
    #: For a kernel.
    launch: int | None = None
    ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    fault: Fault | None
    #: How many launches there are, and how many ran and agree.
    launches: int
    launches_checked: int
    #: The passes that change the numbers on purpose, and so are taken on trust.
    lossy_passes: list[str]
    #: The outputs of the compiled model, and those of the interpreter for the imported graph.
    got: Sequence[Array]
    want: Sequence[Array]


@dataclass(frozen=True)
class _Stage:
    """The graph after a pass that changed it."""

    name: str
    text: str
    weights: dict[str, Array]

    def graph(self) -> Graph:
        graph = Graph(self.text)
        graph.weights = self.weights
        return graph


def check(graph: Graph, inputs: Sequence[Array], options: Options) -> Outcome:
    """Compile `graph`, which is used up, and call it once."""
    settings, names = Settings.chosen(options), graph.output_names
    with written_on_failure(str(graph), settings):
        stretches = _exact_stretches(graph, settings)
        progress.step("generate code")
        program = TappedProgram(graph, settings)
    kernels, checked = program.artifact.kernels, set()
    faults: list[Fault] = []

    def watch(seen: Sighting) -> bool:
        kernel = kernels[seen.number]
        progress.step(f"compare launch {seen.number}")
        try:
            difference = _difference_in(seen)
        except InputError:  # A bad index, which the call reports if a result needs it.
            return True
        if difference:
            checked.discard(seen.number)
            faults.append(
                Fault("kernel", kernel.name, difference.description, seen.number, kernel.ops)
            )
        else:
            checked.add(seen.number)
        return not faults

    got = program.run(inputs, watch)
    progress.step("compare the outputs")
    seed = program.seed
    references = [Reference(s[0].graph(), seed, lambda x: x.run(inputs)) for s in stretches]

    def outputs_after(stage: _Stage) -> list[Array]:
        return interpret(stage.graph(), inputs, seed)

    def described(difference: Difference) -> str:
        return f"in the output {names[difference.number]!r}, {difference.description}"

    def other_faults() -> Iterator[Fault]:
        for stages, reference in zip(stretches, references):
            last = got if stages is stretches[-1] else outputs_after(stages[-1])
            if difference := reference.difference(last):
                for stage in stages[1:]:
                    if earlier := reference.difference(outputs_after(stage)):
                        yield Fault("pass", stage.name, described(earlier))
                yield Fault("host", None, described(difference))

    fault = faults[0] if faults else next(other_faults(), None)
    lossy = [stages[0].name for stages in stretches[1:]]
    return Outcome(fault, len(kernels), len(checked), lossy, got, references[0].results)


def _exact_stretches(graph: Graph, settings: Settings) -> list[list[_Stage]]:
    """Run the passes. One that rounds weights or activations on purpose starts a new stretch."""
    lossy = {"quantize-weights", "pack-quantized"}
    lossy |= {"narrow-weights"} if settings.options.weights else set()

    def snapshot(name: str) -> _Stage:
        text = graph.module.operation.get_asm(assume_verified=True)
        return _Stage(name, text, dict(graph.weights))

    stretches = [[snapshot("import")]]
    for name in PASS_NAMES:
        progress.step(name)
        run_passes(graph, [name], settings.processor, settings.options)
        if (stage := snapshot(name)).text != stretches[-1][-1].text:
            stretches += [[]] if name in lossy else []
            stretches[-1].append(stage)
    return stretches


def _difference_in(seen: Sighting) -> Difference | None:
    group, got = seen.group, [seen.arrays[result] for result in seen.group.results]
    if not any(array.size for array in got):
        return None

    def run(interpreter: Interpreter) -> list[Array]:
        interpreter.sizes.update(seen.sizes)
        for tensor in group.inputs:
            interpreter.values[tensor.value] = seen.arrays.get(tensor, tensor.constant)
        return interpreter._block(group.operation.regions[0].blocks[0])

    return Reference(group.graph, seen.seed, run).difference(got)
