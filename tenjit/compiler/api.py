"""`tenjit.compile`."""

import os
from typing import Any

from tenjit.compiler.options import Options
from tenjit.compiler.pipeline import build
from tenjit.errors import Error, UnsupportedError
from tenjit.runtime.model import Model


def compile(source: Any, *example_inputs: Any, **options: Any) -> Model:
    """Compile an ONNX model (a path, `hf://OWNER/REPO/PATH` or an `onnx.ModelProto`), or a NumPy
    function for arguments like `example_inputs`. `options` are the fields of `tenjit.Options`."""
    chosen = Options.from_keywords(options)
    # Each front end is imported only when it is needed: onnx alone takes longer than a small compile.
    if callable(source):
        from tenjit.compiler.jit import compile_function

        return compile_function(source, example_inputs, chosen)

    from onnx import ModelProto

    from tenjit.frontends.hub import resolve
    from tenjit.frontends.onnx import import_onnx

    if not isinstance(source, str | os.PathLike | ModelProto):
        raise UnsupportedError(
            f"cannot compile a {type(source).__name__}: give a path, an onnx.ModelProto or a function"
        )
    if example_inputs or chosen.dynamic or chosen.static:
        raise Error(
            "example inputs, dynamic and static are for functions: an ONNX model declares its own"
            " inputs, and dims pins their sizes"
        )
    graph = import_onnx(source if isinstance(source, ModelProto) else resolve(source), chosen.dims)
    return Model(build(graph, chosen), chosen.threads)
