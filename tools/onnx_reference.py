"""Writes the generated parts of docs/onnx.md. Run as a module, it updates the table of ops."""

import re
from pathlib import Path

import onnx

from tenjit.frontends.onnx import ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.onnx.registry import DEFINITIONS

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
#: The tests with a verdict are listed by name if there are at most this many.
_NAMED = 16


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def op_table():
    domains = {}
    for domain, _, op_type in sorted(name.rpartition(".") for name in DEFINITIONS):
        domains.setdefault(f"`{domain}`" if domain else "Default", []).append(op_type)
    others = {
        schema.name: schema.has_function or schema.has_context_dependent_function
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain and schema.name not in DEFINITIONS
    }
    rows = list(domains.items())
    rows.insert(1, ("Default, by ONNX's own function bodies", sorted(filter(others.get, others))))
    lines = ["| domain | ops |", "| --- | --- |"]
    lines += [f"| {domain} | {_listed(names)} |" for domain, names in rows]
    missing = sorted(name for name, expands in others.items() if not expands)
    return "\n".join(
        [*lines, "", f"The rest of the default domain is refused: {_listed(missing)}."]
    )


def results(verdicts, kinds):
    lines = [
        f"| of {len(verdicts):,} in onnx {onnx.__version__} | tests | which |",
        "| --- | --- | --- |",
    ]
    for kind in kinds:
        names = [name.removeprefix("test_") for name, got in verdicts.items() if got == kind]
        which = _listed(names) if len(names) <= _NAMED else ""
        lines.append(f"| {kind} | {len(names):,} ({len(names) / len(verdicts):.1%}) | {which} |")
    return "\n".join(lines)


def filled(text, **parts):
    """`text` with each of `parts` put between `<!-- NAME -->` and `<!-- end of NAME -->`."""
    for name, part in parts.items():
        before, _, after = re.split(rf"<!-- (?:end of )?{name} -->", text)
        text = f"{before}<!-- {name} -->\n\n{part}\n\n<!-- end of {name} -->{after}"
    return text


def write(**parts):
    PAGE.write_text(filled(PAGE.read_text(), ops=op_table(), **parts))


if __name__ == "__main__":
    write()
