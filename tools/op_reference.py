"""Writes docs/ops.md from the op classes: `python -m tools.op_reference`."""

import inspect
from pathlib import Path

from tenjit.dialect import ops

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
HEADINGS = {
    "data": "Data, views and control flow",
    "elementwise": "Element-wise",
    "reductions": "Reductions and products",
    "fourier": "The Fourier transform",
    "sorting": "Sorting",
    "linalg": "Linear algebra",
    "gradients": "Gradients",
    "composites": "Composites",
    "quantized": "Block-quantized matrices",
    "scaled_rows": "Quantized activations",
}
INTRODUCTION = """# The ops of `tj`

`python -m tools.op_reference` writes this page from the op classes. [The IR](ir.md) describes the
types and the syntax.

Every op has one result, except `require` and `bind`, which have none. The operands of an
element-wise op have one shape, though any of them may be a scalar. A composite is defined by its
expansion into the other ops.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for module, heading in HEADINGS.items():
        lines += [f"## {heading}\n", "| op | attributes | meaning |", "| --- | --- | --- |"]
        for name, op in ops.OPS.items():
            if op.__module__.endswith(module):
                attributes = ", ".join(f"`{field}`" for field in op.attribute_types)
                meaning = " ".join((inspect.getdoc(op) or "").split()).replace("|", r"\|")
                lines.append(f"| `{name}({', '.join(op.operands)})` | {attributes} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
