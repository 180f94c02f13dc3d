"""Generates the C files of an exported library: its header, example program and tables."""

import ctypes
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from string import Template
from typing import Any, NamedTuple

from tenjit.errors import UnsupportedError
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
        prefix=symbol_prefix(name),
        architecture=abi.architecture(artifact.runtime_code),
        device=artifact.device,
        features=tuple(sorted(artifact.features)),
        inputs=artifact.inputs,
        outputs=artifact.outputs,
        kernels=artifact.kernels,
    )


def header_of(manifest: LibraryManifest) -> str:
    def enumerators(role: str, tensors: Sequence[TensorInfo]) -> str:
        names = _unique_identifiers(f"{manifest.prefix}_{role}_", (t.name for t in tensors))
        notes = (f"{_literal(t.name)}: {_escaped(str(t))}" for t in tensors)
        return "".join(f"    {name}, /* {note} */\n" for name, note in zip(names, notes))

    return _fill(
        manifest,
        _C / "header.h.in",
        abi=manifest.abi,
        architecture=manifest.architecture,
        device=manifest.device,
        inputs=enumerators("in", manifest.inputs),
        outputs=enumerators("out", manifest.outputs),
    )


class Example(NamedTuple):
    """The template of an example program, and the values of its own placeholders."""

    template: Traversable
    values: Mapping[str, object]


def example_of(manifest: LibraryManifest, example: Example | None = None) -> str:
    """By default, the program that runs a model on .npy files."""
    template, values = example or (_C / "example.c.in", {})
    header = f"{manifest.name}.h"
    # #include has no escapes, so a header that it cannot name is written out in place.
    nameable = re.fullmatch(r"[\w .,+=@()-]+", header)
    arguments = (_literal(f"{label}: {info}") for label, info in _ports(manifest))
    return _fill(
        manifest,
        template,
        **values,
        include=f'#include "{header}"' if nameable else header_of(manifest),
        arguments="".join(f"    {argument},\n" for argument in arguments),
    )


def _ports(manifest: LibraryManifest) -> Iterator[tuple[str, TensorInfo]]:
    """Each input and output, with the label that messages give it."""
    for role, tensors in ("input", manifest.inputs), ("output", manifest.outputs):
        yield from ((f"the {role} {info.name!r}", info) for info in tensors)


def build_files(artifact: Artifact, manifest: LibraryManifest) -> dict[str, Any]:
    """The content of each file that the C compiler needs, by its name."""
    public = [f"{manifest.prefix}_{verb}" for verb in abi.FUNCTIONS]
    texts = {
        "model.h": header_of(manifest),
        "tables.h": _tables(artifact, manifest),
        "manifest.json": manifest.to_json(),
        "symbols.map": f"{{ global: {'; '.join(public)}; tenjit_manifest; local: *; }};\n",
    }
    return {
        **{name: (_C / name).read_bytes() for name in _FIXED},
        **{name: text.encode() for name, text in texts.items()},
        "device.h": (_C / _DEVICE_PARTS[artifact.device]).read_bytes(),
        **{f"model{number}.o": file for number, file in enumerate(artifact.code)},
        "runtime.o": artifact.runtime_code,
        "weights.bin": artifact.weights,
    }


def _tables(artifact: Artifact, manifest: LibraryManifest) -> str:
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
        "DATA_DEPENDENT_OUTPUTS": len(artifact.data_dependent_outputs),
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
        is_dependent = int(number - len(artifact.inputs) in artifact.data_dependent_outputs)
        updates = dict(artifact.in_place).get(number - len(artifact.inputs), -1)
        dtype = _listed(abi.dtype_of(info.dtype))
        return (
            f"{{{_literal(label)}, {_literal(str(info))}, {{{dtype}}},"
            f" {len(info.shape)}, (const int64_t[]){{{sizes} 0}}, {is_dependent}, {updates}}}"
        )

    return _fill(
        manifest,
        _C / "tables.h.in",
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
        ports=_listed(port(number, *pair) for number, pair in enumerate(_ports(manifest))),
        features=_listed(f"{{{_literal(f)}, {feature_bit(f)}}}" for f in manifest.features),
        symbols=_listed(map(_literal, artifact.symbols + artifact.data_dependent_symbols)),
        requirements=_listed(map(_literal, artifact.requirements)),
        index_checks=_listed(map(_literal, artifact.index_checks)),
    )


def _fill(manifest: LibraryManifest, template: Traversable, **values: object) -> str:
    name, prefix = _literal(manifest.name), manifest.prefix
    return Template(template.read_text()).substitute(values, name=name, prefix=prefix)


def _listed(items: Iterable[object]) -> str:
    return " ".join(f"{item}," for item in items)


#: What could end a string or a comment, start a comment, form a trigraph, or is not plain ASCII.
_UNSAFE = re.compile(rb'[^ -~]|["\\?]|(?<=\*)/|/(?=\*)')


def _escaped(text: str) -> str:
    """Escape `text` for a C string literal or a comment."""
    encoded = text.encode(errors="backslashreplace")
    return _UNSAFE.sub(lambda match: b"\\%03o" % ord(match[0]), encoded).decode()


def _literal(text: str) -> str:
    return f'"{_escaped(text)}"'


def _identifier(name: str) -> str:
    """Spell `name` in ASCII letters, digits and `_`. Other scripts become code points."""
    spelt = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):04x}", name)
    return re.sub(r"\W", "_", spelt)


def _unique_identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """A different identifier for each name."""
    taken: list[str] = []
    for name in names:
        identifier = stem = prefix + _identifier(name)
        number = 1
        while identifier in taken:
            identifier = f"{stem}_{(number := number + 1)}"
        taken.append(identifier)
    return taken


def symbol_prefix(name: str) -> str:
    """The prefix of a model's public C names.

    It avoids the C library's names: a model called timer must not replace `timer_create` for a
    whole process.
    """
    word, libc = _identifier(name), ctypes.CDLL("libc.so.6")
    reserved = word == "tenjit" or any(hasattr(libc, f"{word}_{verb}") for verb in abi.FUNCTIONS)
    return f"model_{word}" if reserved or not word[0].isalpha() else word


_FEATURE_BITS = {
    # cpuid's leaf, subleaf, register and bit; then the registers that the OS must save.
    "sse2": "1, 0, EDX, 26, XMM",
    "sse4.2": "1, 0, ECX, 20, XMM",
    "movbe": "1, 0, ECX, 22, XMM",
    "popcnt": "1, 0, ECX, 23, XMM",
    "lzcnt": "0x80000001, 0, ECX, 5, XMM",
    "bmi": "7, 0, EBX, 3, XMM",
    "bmi2": "7, 0, EBX, 8, XMM",
    "gfni": "7, 0, ECX, 8, XMM",
    "fma": "1, 0, ECX, 12, YMM",
    "avx": "1, 0, ECX, 28, YMM",
    "f16c": "1, 0, ECX, 29, YMM",
    "avx2": "7, 0, EBX, 5, YMM",
    "avxvnni": "7, 1, EAX, 4, YMM",
    "avx512f": "7, 0, EBX, 16, ZMM",
    "avx512dq": "7, 0, EBX, 17, ZMM",
    "avx512cd": "7, 0, EBX, 28, ZMM",
    "avx512bw": "7, 0, EBX, 30, ZMM",
    "avx512vl": "7, 0, EBX, 31, ZMM",
    "avx512vbmi": "7, 0, ECX, 1, ZMM",
    "avx512vnni": "7, 0, ECX, 11, ZMM",
    "avx512bf16": "7, 1, EAX, 5, ZMM",
    "amx-bf16": "7, 0, EDX, 22, TMM",
    "amx-tile": "7, 0, EDX, 24, TMM",
    "amx-int8": "7, 0, EDX, 25, TMM",
    # The entry of the auxiliary vector, and its bit.
    "neon": "AT_HWCAP, 1",
}


def feature_bit(feature: str) -> str:
    """Where a CPU reports `feature`, as the fields of a `struct feature` of machine.h."""
    if feature not in _FEATURE_BITS:
        raise UnsupportedError(f"a library cannot check for {feature}: export for a named target")
    return _FEATURE_BITS[feature]
