"""Turns a crash of the compiler into an `InternalError`, and a reproducer for `tenjit opt`.

A reproducer is the imported IR, below a first line of settings. It holds neither the model's
weights nor the names of its ops.
"""

import dataclasses
import json
import os
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.types import BYTES, FLOATS, Array
from tenjit.errors import Error, InternalError, ModelError
from tenjit.options import Options
from tenjit.target import Gpu, Target, find_target

_HEADER = "// tenjit reproducer "
#: The options that bear on a graph once it is imported.
_OPTIONS = ("device", "cuda_arch", "weights", "precision", "seed")


@contextmanager
def blamed(stage: str) -> Iterator[None]:
    """Turn any unexpected exception into an `InternalError` that names `stage`."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
        raise InternalError(f"internal compiler error in {stage}: {summary}") from error


@dataclass(frozen=True)
class Settings:
    """Everything besides the graph that decides what the compiler does."""

    options: Options
    #: Spelt out, since "host" means another CPU where the file is read.
    cpu: Target

    @classmethod
    def chosen(cls, options: Options) -> Self:
        return cls(options.resolved(), find_target(options.target))

    @property
    def processor(self) -> Target | Gpu:
        """The CPU or the GPU that runs the kernels."""
        return Gpu(self.options.cuda_arch) if self.options.cuda_arch else self.cpu

    def __str__(self) -> str:
        options = {name: getattr(self.options, name) for name in _OPTIONS}
        fields = {"options": options, "cpu": dataclasses.asdict(self.cpu)}
        return _HEADER + json.dumps(fields, default=_plain)

    @classmethod
    def read(cls, text: str) -> Self | None:
        """The settings in the first line of `text`, or None if it is not a reproducer."""
        if not text.startswith(_HEADER):
            return None
        try:
            fields = json.loads(text.partition("\n")[0].removeprefix(_HEADER))
            cpu: dict[str, Any] = {
                k: frozenset(v) if isinstance(v, list) else v for k, v in fields["cpu"].items()
            }
            return cls(Options(**fields["options"]), Target(**cpu))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError("the first line does not hold a reproducer's settings") from None


def _plain(value: Any) -> int | list[str]:
    return int(value) if isinstance(value, np.integer) else sorted(value)


@contextmanager
def written_on_failure(imported: str, settings: Settings) -> Iterator[None]:
    """On an `InternalError`, write a reproducer and add its path to the message."""
    try:
        yield
    except InternalError as error:
        try:
            advice = f"Please report it with {_write(imported, settings, error)}"
            advice += ", which `tenjit opt` replays. That file holds no weights"
        except (OSError, Error) as problem:
            advice = f"No reproducer could be written: {problem}"
        error.args = (f"{error}\nThis is a bug in tenjit. {advice}.",)
        error.is_reported = True
        raise


def make_up_weights(graph: Graph) -> None:
    """Give each `tj.weight` random values, as a reproducer has none."""
    for tensor in graph.tensors():
        if isinstance(tensor.op, ops.Weight):
            graph.weights[tensor.op.key] = _made_up(tensor, len(graph.weights))


def _made_up(tensor: Tensor, seed: int) -> Array:
    """Random values, so that nothing folds. Wide integers are 0 or 1, as they may be indices."""
    generator, shape = np.random.default_rng(seed), tuple(map(dims.estimate, tensor.shape))
    if tensor.dtype in FLOATS:
        return (generator.random(shape, np.float32) + 0.5).astype(tensor.dtype)
    values = generator.integers(0, 256 if tensor.dtype in BYTES else 2, shape, np.uint8)
    return values.astype(tensor.dtype)


def _write(imported: str, settings: Settings, error: InternalError) -> str:
    """Write the reproducer, and return its path."""
    graph = Graph(imported)
    for number, tensor in enumerate(graph.tensors()):
        # Small constants, such as biases, are weights too, and must not leak. Scalars stay,
        # since passes match on them.
        inline = isinstance(tensor.op, ops.Constant) and tensor.dtype in FLOATS
        if inline and len(np.unique(tensor.constant)) > 1:  # type: ignore[arg-type]
            tensor.operation.attributes["value"] = graph.codec.encode(_made_up(tensor, number))
    frames = traceback.extract_tb(error.__cause__.__traceback__ if error.__cause__ else None)
    stack = [f"  {'/'.join(Path(f.filename).parts[-2:])}:{f.lineno} in {f.name}" for f in frames]
    comments = (f"// {line}" for line in [*str(error).splitlines(), *stack])
    folder = os.environ.get("TENJIT_DUMP") or None
    handle, path = tempfile.mkstemp(".mlir", "tenjit-reproducer-", folder)
    try:
        with open(handle, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write("\n".join([str(settings), *comments, str(graph)]))
    except OSError:
        os.unlink(path)
        raise
    return path
