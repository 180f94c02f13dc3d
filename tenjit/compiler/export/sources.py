"""The files that a library is built from, and those that go with it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from string import Template
from typing import Any

from tenjit.compiler.export import c_text
from tenjit.compiler.export.c_text import escaped, string
from tenjit.compiler.export.features import place_of
from tenjit.runtime import abi, memory
from tenjit.runtime import artifact as convention
from tenjit.runtime.abi import LibraryManifest
from tenjit.runtime.artifact import Artifact, Frame, TensorInfo
from tenjit.runtime.cuda_driver import LEGACY_STREAM

_C = resources.files("tenjit.compiler.export") / "c"
_FIXED = ("library.c", "machine.h", "data.s", "layout.ld")
_DEVICE_PARTS = {"cpu": "on_cpu.h", "cuda": "on_gpu.h"}


def manifest_of(artifact: Artifact, name: str) -> LibraryManifest:
    return LibraryManifest(
        abi=abi.VERSION,
        name=name,
        prefix=c_text.symbol_prefix(name),
        architecture=abi.architecture(artifact.code),
        device=artifact.device,
        features=tuple(sorted(artifact.features)),
        inputs=artifact.inputs,
        outputs=artifact.outputs,
        kernels=artifact.kernels,
    )


class PublicSources:
    """Those that go with a library."""

    def __init__(self, manifest: LibraryManifest) -> None:
        self.manifest = manifest

    def _fill(self, template: str, **values: object) -> str:
        name, prefix = string(self.manifest.name), self.manifest.prefix
        return Template((_C / template).read_text()).substitute(values, name=name, prefix=prefix)

    def header(self) -> str:
        def places(role: str, tensors: Sequence[TensorInfo]) -> str:
            names = c_text.identifiers(f"{self.manifest.prefix}_{role}_", (t.name for t in tensors))
            notes = (f"{string(t.name)}: {escaped(str(t))}" for t in tensors)
            return "".join(f"    {name}, /* {note} */\n" for name, note in zip(names, notes))

        return self._fill(
            "header.h.in",
            abi=self.manifest.abi,
            architecture=self.manifest.architecture,
            device=self.manifest.device,
            inputs=places("in", self.manifest.inputs),
            outputs=places("out", self.manifest.outputs),
        )

    def example(self) -> str:
        header = f"{self.manifest.name}.h"
        # #include has no escapes, so a header that it cannot name is written out in place.
        nameable = re.fullmatch(r"[\w .,+=@()-]+", header)
        arguments = (string(f"{label}: {info}") for label, info in self._ports())
        return self._fill(
            "example.c.in",
            include=f'#include "{header}"' if nameable else self.header(),
            arguments="".join(f"    {argument},\n" for argument in arguments),
        )

    def _ports(self) -> Iterator[tuple[str, TensorInfo]]:
        for role, tensors in ("input", self.manifest.inputs), ("output", self.manifest.outputs):
            yield from ((f"the {role} {info.name!r}", info) for info in tensors)


class Sources(PublicSources):
    def __init__(self, artifact: Artifact, manifest: LibraryManifest) -> None:
        super().__init__(manifest)
        self.artifact = artifact

    def files(self) -> dict[str, Any]:
        """The bytes of each file, by the name that the others know it by."""
        public = [f"{self.manifest.prefix}_{verb}" for verb in abi.FUNCTIONS]
        texts = {
            "model.h": self.header(),
            "tables.h": self._tables(),
            "manifest.json": self.manifest.to_json(),
            "symbols.map": f"{{ global: {'; '.join(public)}; tenjit_manifest; local: *; }};\n",
        }
        return {
            **{name: (_C / name).read_bytes() for name in _FIXED},
            **{name: text.encode() for name, text in texts.items()},
            "device.h": (_C / _DEVICE_PARTS[self.artifact.device]).read_bytes(),
            "model.o": self.artifact.code,
            "runtime.o": self.artifact.runtime_code,
            "weights.bin": self.artifact.weights,
        }

    def _tables(self) -> str:
        artifact = self.artifact
        constants = {
            **{f"FRAME_{word.name}": word.value for word in Frame},
            **{f"DEVICE_{word.name}": word.value for word in convention.Device},
            **{f"QUEUE_{word.name}": word.value for word in convention.Queue},
            "LEGACY_STREAM": LEGACY_STREAM,
            "ALIGNMENT": convention.ALIGNMENT,
            "MAX_THREADS": convention.MAX_THREADS,
            "POOL_BYTES": convention.POOL_BYTES,
            "SYMBOL_COUNT": len(artifact.symbols) + len(artifact.data_dependent_symbols),
            "GIVEN_SYMBOLS": len(artifact.symbols),
            "LATE_OUTPUTS": len(artifact.data_dependent_outputs),
            "ARENA_TOO_SMALL": convention.ARENA_TOO_SMALL,
            "INTERRUPTED": convention.INTERRUPTED,
            "OPTION_SIGNALS": abi.OPTION_SIGNALS,
            "STATUS_INTERRUPTED": abi.Status.INTERRUPTED.value,
            "SLACK": memory.SLACK,
            "WORTH_FREEING": memory.WORTH_FREEING,
            "PATIENCE": memory.PATIENCE,
            "OUTPUT_AXES": sum(len(info.shape) for info in artifact.outputs),
            "WORK_WORDS": 2 * len(artifact.kernels),
        }

        def port(number: int, label: str, info: TensorInfo) -> str:
            shape = info.shape if number < len(artifact.inputs) else ()
            sizes = _listed(n if isinstance(n, int) else ~artifact.symbols.index(n) for n in shape)
            late = int(number - len(artifact.inputs) in artifact.data_dependent_outputs)
            return (
                f"{{{string(label)}, {string(str(info))}, {{{_listed(abi.dtype_of(info.dtype))}}},"
                f" {len(info.shape)}, (const int64_t[]){{{sizes} 0}}, {late}}}"
            )

        return self._fill(
            "tables.h.in",
            plan=convention.PLAN_SYMBOL,
            run=convention.RUN_SYMBOL,
            parallel=convention.PARALLEL_SYMBOL,
            dismiss=convention.DISMISS_SYMBOL,
            describe=convention.DESCRIBE_SYMBOL,
            attach=convention.ATTACH_SYMBOL,
            call=convention.CALL_SYMBOL,
            deliver=convention.DELIVER_SYMBOL,
            detach=convention.DETACH_SYMBOL,
            constants=_listed(f"{name} = {value}" for name, value in constants.items()),
            ports=_listed(port(number, *pair) for number, pair in enumerate(self._ports())),
            features=_listed(f"{{{string(f)}, {place_of(f)}}}" for f in self.manifest.features),
            symbols=_listed(map(string, artifact.symbols + artifact.data_dependent_symbols)),
            requirements=_listed(map(string, artifact.requirements)),
            index_checks=_listed(map(string, artifact.index_checks)),
        )


def _listed(items: Iterable[object]) -> str:
    return " ".join(f"{item}," for item in items)
