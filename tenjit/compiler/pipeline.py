"""The whole road from an imported graph to an artifact."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from tenjit.compiler import progress
from tenjit.compiler.codegen.cpu.artifact import generate
from tenjit.compiler.codegen.cpu.tile import panel_width
from tenjit.compiler.options import Options
from tenjit.compiler.target import Target, find_target
from tenjit.dialect import Graph
from tenjit.passes.choose_layouts import choose_layouts
from tenjit.passes.compose_views import compose_views
from tenjit.passes.cse import cse
from tenjit.passes.dce import dce
from tenjit.passes.expand_composites import expand_composites
from tenjit.passes.fold_constants import fold_constants
from tenjit.passes.fold_into_weights import fold_into_weights
from tenjit.passes.fold_padding import fold_padding
from tenjit.passes.fold_shapes import fold_shapes
from tenjit.passes.form_scale_bias import form_scale_bias
from tenjit.passes.fuse import fuse
from tenjit.passes.materialize import materialize
from tenjit.passes.own_outputs import own_outputs
from tenjit.passes.pack_weights import pack_weights
from tenjit.passes.plan_memory import plan_memory
from tenjit.passes.raise_attention import raise_attention
from tenjit.passes.raise_gelu import raise_gelu
from tenjit.passes.raise_norms import raise_norms
from tenjit.passes.raise_softmax import raise_softmax
from tenjit.passes.simplify import simplify
from tenjit.runtime.artifact import Artifact

PIPELINE: list[Callable[..., None]] = [
    # Reach one spelling for what exporters write in many ways.
    dce,
    cse,
    fold_constants,
    simplify,
    fold_shapes,
    compose_views,
    cse,
    # Recognise the whole behind the parts.
    raise_softmax,
    raise_norms,
    raise_gelu,
    raise_attention,
    form_scale_bias,
    fold_into_weights,
    # Decide how tensors lie in memory.
    expand_composites,
    choose_layouts,
    fold_constants,
    compose_views,
    fold_padding,
    cse,
    materialize,
    cse,
    pack_weights,
    own_outputs,
    # Decide what the kernels are.
    fuse,
    plan_memory,
]

PASSES = {step.__name__.replace("_", "-"): step for step in PIPELINE}
PASS_NAMES = [step.__name__.replace("_", "-") for step in PIPELINE]


def run_passes(graph: Graph, names: Iterable[str], target: Target) -> None:
    for step in map(PASSES.__getitem__, names):
        if step is pack_weights:
            pack_weights(graph, partial(panel_width, target))
        else:
            step(graph)


def build(graph: Graph, options: Options) -> Artifact:
    """Compile `graph`, which is used up."""
    target, imported = find_target(options.target), str(graph)
    _dump("00-imported.mlir", lambda: imported)
    for number, name in enumerate(PASS_NAMES, 1):
        progress.step(name)
        run_passes(graph, [name], target)
        _dump(f"{number:02}-{name}.mlir", graph.__str__)
    progress.step("generate code")
    artifact = generate(graph, target, imported)
    for stage, file in ("lowered", "lowered.mlir"), ("llvm", "llvm.ll"), ("asm", "asm.s"):
        _dump(file, artifact.stages[stage])
    return artifact


def _dump(name: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("TENJIT_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / name).write_text(text())
