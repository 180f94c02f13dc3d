"""The engine that `tenjit bench --against` compares with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenjit.errors import Error


class OnnxRuntime:
    """A CPU session with the threads and the pinned sizes that tenjit has."""

    def __init__(self, path: Path, threads: int, pinned: Mapping[str, int]) -> None:
        try:
            import onnxruntime  # type: ignore[import-untyped]
        except ImportError:
            raise Error("--against onnxruntime needs `pip install onnxruntime`") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Errors come as exceptions.
        for name, size in pinned.items():
            options.add_free_dimension_override_by_name(name, size)
        with _reported():
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        with _reported():
            return self._session.run(None, feeds)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions share no other base.
        raise Error(f"onnxruntime failed: {error}") from None
