"""The whole road from an imported graph to an artifact."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from tenjit.codegen.cpu import quantized_matmul as cpu_quantized
from tenjit.codegen.cpu.microkernel import panel_width
from tenjit.codegen.cuda import quantized_matmul as cuda_quantized
from tenjit.codegen.cuda.tiles import padded_columns
from tenjit.codegen.host import cpu as cpu_artifact
from tenjit.codegen.host import cuda as cuda_artifact
from tenjit.compiler import progress
from tenjit.compiler.reproducer import Settings, blamed, written_on_failure
from tenjit.dialect import Graph
from tenjit.dialect.types import BFLOAT16, FLOAT16, DType
from tenjit.errors import Error
from tenjit.options import Options
from tenjit.passes.choose_layouts import choose_layouts
from tenjit.passes.compose_views import compose_views
from tenjit.passes.cse import cse
from tenjit.passes.dce import dce
from tenjit.passes.expand_composites import expand_composites
from tenjit.passes.fix_seed import fix_seed
from tenjit.passes.fold_constants import fold_constants
from tenjit.passes.fold_into_weights import fold_into_weights
from tenjit.passes.fold_padding import fold_padding
from tenjit.passes.fold_shapes import fold_shapes
from tenjit.passes.form_scale_bias import form_scale_bias
from tenjit.passes.fuse import fuse
from tenjit.passes.limit_attention import limit_attention
from tenjit.passes.materialize import materialize
from tenjit.passes.narrow_integers import Quads, narrow_integers
from tenjit.passes.narrow_keys import narrow_keys
from tenjit.passes.narrow_weights import narrow_weights
from tenjit.passes.own_outputs import own_outputs
from tenjit.passes.pack_quantized import pack_quantized
from tenjit.passes.pack_weights import pack_weights
from tenjit.passes.plan_memory import plan_memory
from tenjit.passes.quantize_weights import quantize_weights
from tenjit.passes.raise_attention import raise_attention
from tenjit.passes.raise_gelu import raise_gelu
from tenjit.passes.raise_norms import raise_norms
from tenjit.passes.raise_quantized import raise_quantized
from tenjit.passes.raise_softmax import raise_softmax
from tenjit.passes.simplify import simplify
from tenjit.passes.split_group_norm import split_group_norm
from tenjit.passes.split_symmetric import split_symmetric
from tenjit.passes.unroll_reductions import unroll_reductions
from tenjit.runtime.artifact import Artifact
from tenjit.target import Gpu, Target

Pass = Callable[..., None]

PIPELINE: list[Pass] = [
    # Reach one spelling for what exporters write in many ways.
    fix_seed,
    dce,
    cse,
    raise_quantized,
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
    split_symmetric,
    # Decide how tensors lie in memory.
    split_group_norm,
    expand_composites,
    choose_layouts,
    unroll_reductions,
    fold_constants,
    compose_views,
    fold_padding,
    narrow_integers,
    narrow_weights,
    quantize_weights,
    pack_quantized,
    cse,
    materialize,
    limit_attention,
    narrow_keys,
    cse,
    pack_weights,
    own_outputs,
    # Decide what the kernels are.
    fuse,
    plan_memory,
]

PASSES = {step.__name__.replace("_", "-"): step for step in PIPELINE}
PASS_NAMES = [step.__name__.replace("_", "-") for step in PIPELINE]

_HALVES: dict[str | None, DType] = {"f16": FLOAT16, "bf16": BFLOAT16}


def run_passes(
    graph: Graph, names: Iterable[str], target: Target | Gpu, options: Options | None = None
) -> None:
    given = _with_settings(target, options or Options())
    for name in names:
        step = PASSES[name]
        with blamed(f"the pass {name}"):
            given.get(step, step)(graph)


def _with_settings(target: Target | Gpu, options: Options) -> dict[Pass, Pass]:
    """The passes that depend on more than the graph."""
    common: dict[Pass, Pass] = {
        fix_seed: partial(fix_seed, seed=options.seed),
        narrow_weights: partial(narrow_weights, storage=_HALVES.get(options.weights)),
        quantize_weights: partial(quantize_weights, format=options.weights),
    }
    if isinstance(target, Gpu):
        return common | {
            raise_quantized: lambda _: None,  # It has no kernel for products of integers.
            narrow_integers: lambda _: None,
            split_symmetric: lambda _: None,  # The blocks are too small to fill it.
            pack_quantized: partial(pack_quantized, panel_width=cuda_quantized.PANEL_WIDTH),
            materialize: partial(materialize, for_gpu=True),
            pack_weights: partial(pack_weights, panel_width=padded_columns),
            fuse: partial(fuse, for_gpu=True),
        }
    quads: Quads = (
        "all" if target.has_quad_dot else "small" if target.has_small_quad_dot else "none"
    )
    return common | {
        narrow_integers: partial(narrow_integers, quads=quads),
        pack_quantized: partial(pack_quantized, panel_width=cpu_quantized.panel_width(target)),
        pack_weights: partial(pack_weights, panel_width=partial(panel_width, target)),
    }


def build(graph: Graph, options: Options) -> Artifact:
    """Compile `graph`, which is used up."""
    settings, imported = Settings.chosen(options), str(graph)
    with written_on_failure(imported, settings):
        return run_pipeline(graph, settings, imported)


def run_pipeline(graph: Graph, settings: Settings, imported: str) -> Artifact:
    _dump("00-imported.mlir", lambda: imported)
    for number, name in enumerate(PASS_NAMES, 1):
        progress.step(name)
        run_passes(graph, [name], settings.processor, settings.options)
        _dump(f"{number:02}-{name}.mlir", graph.__str__)
    progress.step("generate code")
    artifact = generate(graph, settings, imported)
    if artifact.device == "cuda":
        # Named by content, so that one folder can hold every module that a driver is given.
        stem = hashlib.sha256(artifact.stages["ptx"]().encode()).hexdigest()[:16]
        files = {"llvm": f"{stem}.ll", "ptx": f"{stem}.ptx"}
    else:
        files = {"llvm": "llvm.ll", "asm": "asm.s"}
    for stage, file in {"lowered": "lowered.mlir", **files}.items():
        _dump(file, artifact.stages[stage])
    return artifact


def generate(graph: Graph, settings: Settings, imported: str = "") -> Artifact:
    with blamed("code generation"):
        if isinstance(settings.processor, Gpu):
            return cuda_artifact.generate(graph, settings.processor, settings.cpu, imported)
        return cpu_artifact.generate(graph, settings.cpu, imported)


def _dump(name: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("TENJIT_DUMP"):
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).write_text(text())
        except OSError as error:
            raise Error(f"TENJIT_DUMP: cannot write to {folder}: {error.strerror}") from None
