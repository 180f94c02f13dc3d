"""The options of `compile` and `jit`."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

from tenjit.errors import Error, require_linux
from tenjit.target import CUDA_ARCHS, TARGETS, present_arch

WEIGHTS = ("f16", "bf16", "q8_0", "q4_0")
PRECISIONS = ("bf16", "int8")


@dataclass(frozen=True)
class Options:
    #: Where the model runs: "cpu", "cuda", or "auto" to choose for each call.
    device: str = "cpu"
    #: By default `TENJIT_NUM_THREADS`, or what CPU affinity and the container's quota allow.
    threads: int | None = None
    #: The instruction set: "host", "x86-64", "x86-64-v3", "x86-64-v4" or "aarch64".
    target: str = "host"
    #: Such as "sm_90". By default that of the GPU present, or else "sm_80".
    cuda_arch: str | None = None
    #: Pins symbols to sizes. The others take any size without compiling again.
    dims: Mapping[str, int] = field(default_factory=dict)
    #: Makes axes of example inputs symbolic: `{"x": {0: "batch"}}`.
    dynamic: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    #: The arguments of a function whose values select a compilation.
    static: Sequence[str] = ()
    #: How constant matmul weights are stored: one of `WEIGHTS`. By default, as they are given.
    weights: str | None = None
    #: What products may round their operands to, where that is faster: one of `PRECISIONS`.
    precision: str | None = None
    #: For a graph's random ops, which then give the same at each call. By default, a fresh one.
    seed: int | None = None
    #: Whether compilations are looked for in, and saved to, `TENJIT_CACHE_DIR`.
    cache: bool = True

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        names = [option.name for option in dataclasses.fields(cls)]
        for name in keywords.keys() - names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(names)}"
            raise Error(f"unknown option {name!r}: {hint}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        require_linux()
        if isinstance(self.static, str):
            object.__setattr__(self, "static", (self.static,))
        targets = ["host", *TARGETS]
        self._check("device", self.device in ("cpu", "cuda", "auto"), "cpu, cuda or auto")
        known = self.cuda_arch is None or self.cuda_arch in CUDA_ARCHS
        self._check("cuda_arch", known, f"one of {', '.join(CUDA_ARCHS)}")
        self._check("threads", self.threads is None or _is_count(self.threads, 1), "at least 1")
        self._check("target", self.target in targets, f"one of {', '.join(targets)}")
        self._check("dims", _maps(self.dims, str, _is_count), "a mapping from names to sizes")
        self._check(
            "dynamic",
            _maps(self.dynamic, str, lambda axes: _maps(axes, int, lambda n: isinstance(n, str))),
            "like {'x': {0: 'batch'}}",
        )
        names = isinstance(self.static, Sequence) and all(isinstance(n, str) for n in self.static)
        self._check("static", names, "a list of argument names")
        self._check("weights", self.weights in (None, *WEIGHTS), f"one of {', '.join(WEIGHTS)}")
        self._check("precision", self.precision in (None, *PRECISIONS), " or ".join(PRECISIONS))
        valid = self.seed is None or (_is_count(self.seed, -(2**63)) and self.seed < 2**64)
        self._check("seed", valid, "an integer of 64 bits")
        self._check("cache", isinstance(self.cache, bool), "True or False")

    def on(self, device: str) -> Self:
        return dataclasses.replace(self, device=device)

    def resolved(self) -> Self:
        """With `cuda_arch` filled in for a GPU, and cleared for a CPU."""
        arch = (self.cuda_arch or present_arch()) if self.device == "cuda" else None
        return dataclasses.replace(self, cuda_arch=arch)

    def _check(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise Error(f"the option {name} must be {expected}, got {getattr(self, name)!r}")


def _is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _maps(mapping: object, key: type, is_value: Any) -> bool:
    return isinstance(mapping, Mapping) and all(
        isinstance(k, key) and is_value(v) for k, v in mapping.items()
    )
