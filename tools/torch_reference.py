"""Writes docs/torch_ops.md from the definitions of ATen ops."""

import textwrap
from pathlib import Path

import torch

import tenjit.frontends.torch.ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.torch.registry import DEFINITIONS, OF_COMPLEX

PAGE = Path(__file__).parents[1] / "docs" / "torch_ops.md"
TEXT = """# PyTorch's ops

`python -m tools.torch_reference` writes this page from the definitions.

A program that uses only the ops below, and changes no shared tensor in place, is imported as it
is. PyTorch first decomposes any other program, which takes longer and covers most of `torch` and
`torch.nn.functional`. What is then still unknown is listed in one `UnsupportedError`, with file and
line. Sparse and quantized tensors, factorisations other than Cholesky's, and most of
`torch.special` are not supported.

Of Core ATen, only these are lacking:
{lacking}.

## Ops that are imported directly

{defined}

Some uses of them are refused: smooth interpolation of integers, `antialias` together with
`align_corners`, and an embedding's `max_norm`.

## Ops on complex tensors

Complex tensors can be constants and live inside a function, as in `torch.fft`, `stft` and rotary
embeddings. They cannot be its arguments or results: use `torch.view_as_real` there.

{of_complex}

## Where results differ from eager PyTorch

- Random ops draw from tenjit's own generator: the distributions agree, and the numbers do not.
- Attention with a mask gives zeros for a query that sees no key, as PyTorch does, but also for one
  whose scores hold a NaN.
- Dividing an integer by zero gives 0, where PyTorch raises an error on a CPU.
- `empty` gives zeros, sorting is always stable, and `topk` is always sorted.
- An int that comes from a tensor, as with `item`, must lie within 2**48 of zero.
- `as_strided` counts in the layout that its tensor had when the program was exported.

## How it is checked

`python -m tests.e2e.opinfo` runs a seeded draw of PyTorch's own `OpInfo` samples through export,
the importer and the interpreter, and `make test-slow` fails if one gives a wrong value.
Random and recurrent ops have tests of their own. Names that PyTorch uses only inside, such as
`_softmax` and `_unsafe_view`, share the definitions of the public ones, which the samples reach.
"""


def _listed(names) -> str:
    ordered = sorted(set(names), key=lambda name: (name.strip("_"), name))
    return textwrap.fill(", ".join(f"`{name}`" for name in ordered), 100)


def lacking_core_ops() -> list[str]:
    """Those that have no definition, and that PyTorch does not decompose either."""
    table, lacking = torch.export.default_decompositions().materialize(), []
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            known = op in DEFINITIONS | OF_COMPLEX or op in table or op._schema.is_mutable
            if torch.Tag.core in op.tags and not known:
                lacking.append(packet)
    return lacking


def _names(table) -> str:
    ops = [op for op in table if getattr(op, "namespace", None) in ("aten", "higher_order")]
    return _listed(op.__name__.partition(".")[0] for op in ops)


def page() -> str:
    lacking = _listed(lacking_core_ops())
    return TEXT.format(lacking=lacking, defined=_names(DEFINITIONS), of_complex=_names(OF_COMPLEX))


if __name__ == "__main__":
    PAGE.write_text(page())
