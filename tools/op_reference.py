"""Writes docs/ops.md from the op classes: `python -m tools.op_reference`."""

import inspect
from pathlib import Path

from tenjit.dialect import ops, tj

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
HEADINGS = {
    "data": "Data, views and control flow",
    "elementwise": "Element-wise",
    "reductions": "Reductions and products",
    "composites": "Composites",
    "quantized": "Block-quantized matrices",
}
INTRODUCTION = """# The ops of `tj`

`python -m tools.op_reference` writes this page from the op classes. Each op but `require` and
`bind` has one result. Element-wise operands have one shape or are scalars, and a composite is
defined by its expansion into the others. [Architecture](architecture.md) describes the types and
the syntax.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for module, heading in HEADINGS.items():
        lines += [f"## {heading}\n", "| op | attributes | meaning |", "| --- | --- | --- |"]
        for name, op in ops.OPS.items():
            if op.__module__.endswith(module):
                attributes = ", ".join(f"`{field.name}`" for field in tj.attribute_fields(op))
                meaning = " ".join((inspect.getdoc(op) or "").split()).replace("|", r"\|")
                lines.append(f"| `{name}({', '.join(op.operands)})` | {attributes} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
