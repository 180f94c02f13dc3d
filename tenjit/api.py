"""`tenjit.compile`."""

import os
from typing import Any

from tenjit.compiler.cache import lookup
from tenjit.compiler.interrupts import orderly_interrupts
from tenjit.errors import Error, UnsupportedError, ValuesNeeded, memory_for
from tenjit.jit.torch import is_exported, require_torch
from tenjit.options import Options
from tenjit.runtime.executable import Executable
from tenjit.runtime.linked import link
from tenjit.runtime.model import Model


@memory_for("compiling")
@orderly_interrupts()
def compile(source: Any, *example_inputs: Any, **options: Any) -> Model:
    """Compile an ONNX model (a path, `hf://OWNER/REPO/PATH` or an `onnx.ModelProto`), a torch
    program (a `.pt2` path or an `ExportedProgram`), or a function or `nn.Module` for arguments like
    `example_inputs`. `options` are the fields of `tenjit.Options`."""
    chosen = Options.from_keywords(options)
    # Front ends are imported only when needed: onnx alone takes longer than a small compile.
    if is_exported(source):
        require_torch(source)
        from tenjit.jit.torch.snapshot import compile_exported

        return compile_exported(source, example_inputs, chosen)
    if callable(source):
        from tenjit.jit.function import compile_function

        return compile_function(source, example_inputs, chosen)

    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not _is_model_proto(source):
        raise UnsupportedError(
            f"cannot compile a {type(source).__name__}: give a path, an onnx.ModelProto, an"
            " ExportedProgram, a module or a function"
        )
    if example_inputs or chosen.dynamic or chosen.static:
        raise Error(
            "example inputs, dynamic and static are for functions: an ONNX model declares its own"
            " inputs, and dims pins their sizes"
        )
    try:
        return Model(_compile_onnx(source, is_path, chosen))
    except ValuesNeeded as need:
        from tenjit.compiler.by_value import ByValueExecutable

        local = lookup.download(source, chosen) if is_path else source
        return Model(ByValueExecutable(local, chosen, need))


def _compile_onnx(source: Any, is_path: bool, chosen: Options) -> Executable:
    find = lookup.for_file if is_path else lookup.for_proto
    if chosen.device != "auto":
        return link(find(source, chosen), chosen.threads)
    from tenjit.compiler import auto

    if not auto.has_gpu(chosen):
        return auto.AutoExecutable.of(find(source, auto.on("cpu", chosen)), chosen)
    from tenjit.frontends.onnx import import_onnx
    from tenjit.frontends.onnx.files import Source

    # The second device may be compiled for much later, when the source has changed or gone.
    model = lookup.download(source, chosen) if is_path else source
    title = model.name if is_path else "a model"
    graph = import_onnx(Source.read(model).in_memory(), chosen.dims)
    return auto.for_graph(graph, title, chosen)


def _is_model_proto(source: Any) -> bool:
    from onnx import ModelProto

    return isinstance(source, ModelProto)
