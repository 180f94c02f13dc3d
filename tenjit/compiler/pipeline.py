"""The passes for each target, in order, and `build`, which runs them and generates code."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

from tenjit.codegen.cpu import quantized_matmul as cpu_quantized
from tenjit.codegen.cuda import quantized_matmul as cuda_quantized
from tenjit.codegen.host.cpu import CpuHost
from tenjit.codegen.host.cuda import CudaHost
from tenjit.compiler import progress
from tenjit.compiler.reproducer import Settings, blamed, written_on_failure
from tenjit.dialect import Graph
from tenjit.errors import Error
from tenjit.options import Options
from tenjit.passes import Pass
from tenjit.passes.choose_layouts import ChooseLayouts
from tenjit.passes.compose_views import ComposeViews
from tenjit.passes.cse import Cse
from tenjit.passes.dce import Dce
from tenjit.passes.expand_composites import ExpandComposites
from tenjit.passes.fix_seed import FixSeed
from tenjit.passes.fold_constants import FoldConstants
from tenjit.passes.fold_into_weights import FoldIntoWeights
from tenjit.passes.fold_padding import FoldPadding
from tenjit.passes.fold_shapes import FoldShapes
from tenjit.passes.form_scale_bias import FormScaleBias
from tenjit.passes.fuse import Fuse
from tenjit.passes.limit_attention import LimitAttention
from tenjit.passes.materialize import Materialize
from tenjit.passes.narrow_integers import Dot4, NarrowIntegers
from tenjit.passes.narrow_keys import NarrowKeys
from tenjit.passes.narrow_weights import HalfFormat, NarrowWeights
from tenjit.passes.own_outputs import OwnOutputs
from tenjit.passes.pack_quantized import PackQuantized
from tenjit.passes.pack_weights import PackWeights
from tenjit.passes.plan_memory import PlanMemory
from tenjit.passes.quantize_weights import BlockFormat, QuantizeWeights
from tenjit.passes.raise_attention import RaiseAttention
from tenjit.passes.raise_gelu import RaiseGelu
from tenjit.passes.raise_norms import RaiseNorms
from tenjit.passes.raise_quantized import RaiseQuantized
from tenjit.passes.raise_softmax import RaiseSoftmax
from tenjit.passes.simplify import Simplify
from tenjit.passes.split_group_norm import SplitGroupNorm
from tenjit.passes.split_symmetric import SplitSymmetric
from tenjit.passes.unroll_reductions import UnrollReductions
from tenjit.runtime.artifact import Artifact
from tenjit.target import Gpu, Target


def cpu_pipeline(cpu: Target, options: Options) -> list[Pass]:
    dot4: Dot4 = "all" if cpu.has_quad_dot else "small" if cpu.has_small_quad_dot else "none"
    return [
        # Canonicalize: reach one spelling for what exporters write in many ways.
        FixSeed(options.seed),
        Dce(),
        Cse(),
        RaiseQuantized(),
        FoldConstants(),
        Simplify(),
        FoldShapes(),
        ComposeViews(),
        Cse(),
        # Raise: recognise composite ops from their primitives.
        RaiseSoftmax(),
        RaiseNorms(),
        RaiseGelu(),
        RaiseAttention(),
        FormScaleBias(),
        FoldIntoWeights(),
        SplitSymmetric(),
        # Choose layouts and storage types.
        SplitGroupNorm(),
        ExpandComposites(),
        ChooseLayouts(),
        UnrollReductions(),
        FoldConstants(),
        ComposeViews(),
        FoldPadding(),
        NarrowIntegers(dot4),
        NarrowWeights(_if_one_of(HalfFormat, options.weights)),
        QuantizeWeights(_if_one_of(BlockFormat, options.weights)),
        PackQuantized(cpu_quantized.panel_width(cpu)),
        Cse(),
        Materialize("cpu"),
        LimitAttention(),
        NarrowKeys(),
        Cse(),
        PackWeights("panels", cpu.vector_bytes, cpu.registers),
        OwnOutputs(),
        # Form the kernels, and give their results buffers.
        Fuse(cast_while_packing=True),
        PlanMemory(),
    ]


def gpu_pipeline(gpu: Gpu, options: Options) -> list[Pass]:
    """The stages of `cpu_pipeline`, without three of its passes.

    `raise-quantized` and `narrow-integers` prepare integer products, for which the GPU has no
    kernel. The blocks that `split-symmetric` makes are too small to fill a GPU.
    """
    return [
        # Canonicalize.
        FixSeed(options.seed),
        Dce(),
        Cse(),
        FoldConstants(),
        Simplify(),
        FoldShapes(),
        ComposeViews(),
        Cse(),
        # Raise.
        RaiseSoftmax(),
        RaiseNorms(),
        RaiseGelu(),
        RaiseAttention(),
        FormScaleBias(),
        FoldIntoWeights(),
        # Choose layouts and storage types.
        SplitGroupNorm(),
        ExpandComposites(),
        ChooseLayouts(),
        UnrollReductions(),
        FoldConstants(),
        ComposeViews(),
        FoldPadding(),
        NarrowWeights(_if_one_of(HalfFormat, options.weights)),
        QuantizeWeights(_if_one_of(BlockFormat, options.weights)),
        PackQuantized(cuda_quantized.PANEL_WIDTH),
        Cse(),
        Materialize("cuda"),
        LimitAttention(),
        NarrowKeys(),
        Cse(),
        PackWeights("padded", gpu.vector_bytes),
        OwnOutputs(),
        # Form the kernels, and give their results buffers.
        Fuse(cast_while_packing=False),
        PlanMemory(),
    ]


def _if_one_of(choices: Any, value: str | None) -> Any:
    return value if value in get_args(choices) else None


def pipeline_for(processor: Target | Gpu, options: Options | None = None) -> list[Pass]:
    if isinstance(processor, Gpu):
        return gpu_pipeline(processor, options or Options())
    return cpu_pipeline(processor, options or Options())


def run_passes(graph: Graph, passes: Iterable[Pass]) -> None:
    for step in passes:
        with blamed(f"the pass {step.name}"):
            step.run(graph)


def build(graph: Graph, options: Options) -> Artifact:
    """Compile `graph`, which is used up."""
    settings, imported = Settings.chosen(options), str(graph)
    with written_on_failure(imported, settings):
        return run_pipeline(graph, settings, imported)


def run_pipeline(graph: Graph, settings: Settings, imported: str) -> Artifact:
    _dump("00-imported.mlir", lambda: imported)
    for number, step in enumerate(pipeline_for(settings.processor, settings.options), 1):
        progress.step(step.name)
        run_passes(graph, [step])
        _dump(f"{number:02}-{step.name}.mlir", graph.__str__)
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
            return CudaHost(graph, settings.processor).compile(settings.cpu, imported)
        return CpuHost(graph, settings.cpu).compile(imported)


def _dump(name: str, text: Callable[[], str]) -> None:
    if folder := os.environ.get("TENJIT_DUMP"):
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).write_text(text())
        except OSError as error:
            raise Error(f"TENJIT_DUMP: cannot write to {folder}: {error.strerror}") from None
