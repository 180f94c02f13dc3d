"""`tenjit.compile`: tells what kind of source it was given, and hands it to the compiler."""

import os
from typing import Any

from tenjit.compiler import driver
from tenjit.compiler.garbage import rare_collections
from tenjit.compiler.interrupts import orderly_interrupts
from tenjit.compiler.sources import OnnxFile, OnnxProto, OnnxSource
from tenjit.errors import Error, UnsupportedError, ValuesNeeded, memory_for
from tenjit.jit.torch import is_exported, require_torch
from tenjit.options import Options
from tenjit.runtime.model import Model


@memory_for("compiling")
@orderly_interrupts()
@rare_collections()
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
    return _compile_onnx(source, example_inputs, chosen)


def _compile_onnx(model: Any, example_inputs: tuple[Any, ...], options: Options) -> Model:
    is_path = isinstance(model, str | os.PathLike)
    if not is_path and not _is_model_proto(model):
        raise UnsupportedError(
            f"cannot compile a {type(model).__name__}: give a path, an onnx.ModelProto, an"
            " ExportedProgram, a module or a function"
        )
    if example_inputs or options.dynamic or options.static:
        raise Error(
            "example inputs, dynamic and static are for functions: an ONNX model declares its own"
            " inputs, and dims pins their sizes"
        )
    source: OnnxSource = OnnxFile(model, options) if is_path else OnnxProto(model, options)
    try:
        return Model(driver.compile_source(source, options))
    except ValuesNeeded as need:
        from tenjit.compiler.by_value import ByValueExecutable

        return Model(ByValueExecutable(source.model, options, need))


def _is_model_proto(source: Any) -> bool:
    from onnx import ModelProto

    return isinstance(source, ModelProto)
